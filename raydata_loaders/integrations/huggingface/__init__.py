"""The Hugging Face `Trainer` for loaders, and its check of packed rows."""

from raydata_loaders.errors import need

need("transformers", "trainer")
need("accelerate", "trainer")

from raydata_loaders.integrations.huggingface.packing import check_packing  # noqa: E402
from raydata_loaders.integrations.huggingface.trainer import Trainer  # noqa: E402

__all__ = ["Trainer", "check_packing"]
