"""Train a small next-byte model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import raydata_loaders as rl
from jobs import flags, training


class ByteModel(nn.Module):
    """Predicts the target from the few bytes before it, with a table of embeddings for each distance."""

    def __init__(self, near: int = 6, width: int = 128) -> None:
        super().__init__()
        self.near = near
        self.tables = nn.EmbeddingBag(near * 256, width, mode="mean")
        self.head = nn.Sequential(nn.GELU(), nn.Linear(width, 256))

    def forward(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        back = torch.arange(self.near, device=batch["source"].device)
        before = batch["source"].gather(1, (batch["position"][:, None] - 1 - back) % batch["source"].shape[1])
        logits, target = self.head(self.tables(before + 256 * back)), batch["target"][:, 0]
        return {
            "loss": nn.functional.cross_entropy(logits, target, reduction="none"),
            "accuracy": logits.argmax(1) == target,
        }


def main() -> None:
    parser = flags.parser(__doc__, batch_size=128)
    parser.add_argument("--context-size", type=flags.count, default=128, help="bytes in a window")
    args = parser.parse_args()
    loader = rl.byte_loader(args.data, args.context_size, normalize=False, **flags.loader_options(args))

    def dataset(**shared: Any) -> Any:
        windows = rl.read_bytes(args.data, args.context_size, **shared)
        return windows.map_batches(rl.transforms.CutAndMask(normalize=False))

    training.fit(args, ByteModel, loader, training.HoldOut(0.05), dataset=dataset)


if __name__ == "__main__":
    flags.run(main)
