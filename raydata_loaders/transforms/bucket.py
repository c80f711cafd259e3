"""Bucketing for plain Datasets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from raydata_loaders.options import whole
from raydata_loaders.transforms.draws import Drawing, column


@dataclass(frozen=True)
class Bucket(Drawing):
    """Reorder rows so that each run of `batch_size` has similar lengths in `key`. The runs are shuffled.

    Give `map_batches` a multiple of `batch_size`, so that runs stay aligned with the trainer's batches:

        ds = ds.map_batches(Bucket("text", 32), batch_size=32 * 128)
        ds.iter_torch_batches(batch_size=32, collate_fn=collate)
    """

    key: str
    batch_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("batch_size", self.batch_size)

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        lengths = np.array([len(row) for row in column(batch, self.key)])
        order = np.lexsort((self._draw(batch, len(lengths), "bucket"), lengths))
        full = len(order) - len(order) % self.batch_size
        runs = order[:full].reshape(-1, self.batch_size)
        turns = np.argsort(self._draw(batch, len(lengths), "bucket order")[runs[:, 0]])
        order = np.concatenate([runs[turns].ravel(), order[full:]])
        return {name: values[order] for name, values in batch.items()}
