"""Reproducible, resumable PyTorch data loaders on Ray Data.

The names in `__all__`, here and in `transforms`, are public. Every other module is private.
"""

from typing import TYPE_CHECKING, Any

from raydata_loaders import transforms
from raydata_loaders.columns.vocab import Vocab
from raydata_loaders.errors import LoaderError
from raydata_loaders.kinds.audio.recipe import audio_loader, read_audio
from raydata_loaders.kinds.bytes.recipe import byte_loader, read_bytes
from raydata_loaders.kinds.images.recipe import image_loader, read_images
from raydata_loaders.kinds.sentences.recipe import build_vocab, read_sentences, sentence_loader
from raydata_loaders.kinds.sessions.recipe import read_sessions, session_loader
from raydata_loaders.kinds.tables.chess_recipe import chess_loader, read_chess
from raydata_loaders.kinds.tables.pgn_shards import convert_pgn
from raydata_loaders.kinds.tables.recipe import read_table, table_loader
from raydata_loaders.kinds.tokens.recipe import read_tokens, token_loader
from raydata_loaders.loader import Loader
from raydata_loaders.recipes.connection import connect
from raydata_loaders.recipes.items import dataset_loader
from raydata_loaders.recipes.mix import mix
from raydata_loaders.recipes.prepare import prepare
from raydata_loaders.runtime.valid_mean import valid_mean
from raydata_loaders.source import Source

__version__ = "0.2.0"

__all__ = [
    "DataConfig",
    "Loader",
    "LoaderError",
    "Source",
    "Vocab",
    "audio_loader",
    "build_vocab",
    "byte_loader",
    "chess_loader",
    "collate",
    "connect",
    "convert_pgn",
    "dataset_loader",
    "image_loader",
    "mix",
    "prepare",
    "read_audio",
    "read_bytes",
    "read_chess",
    "read_images",
    "read_sentences",
    "read_sessions",
    "read_table",
    "read_tokens",
    "sentence_loader",
    "session_loader",
    "table_loader",
    "token_loader",
    "transforms",
    "valid_mean",
]

# These derive from classes of Ray Data and Ray Train, which take a second to import.
if TYPE_CHECKING:
    from raydata_loaders.datasets.collate import collate
    from raydata_loaders.integrations.ray_train.config import DataConfig
else:  # A type checker that saw `__getattr__` would take any misspelt name for one of its answers.

    def __getattr__(name: str) -> Any:
        if name == "DataConfig":
            from raydata_loaders.integrations.ray_train.config import DataConfig

            return DataConfig
        if name == "collate":
            from raydata_loaders.datasets.collate import collate

            return collate
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
