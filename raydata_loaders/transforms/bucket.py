"""Bucketing for Datasets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.options import check_int
from raydata_loaders.transforms.draws import Drawing, column


@dataclass(frozen=True)
class Bucket(Drawing):
    """Reorder rows so that each run of `batch_size` has similar lengths in `key`. The runs are shuffled.

        ds = ds.map_batches(Bucket("text", 32), batch_format="pyarrow")
        ds.iter_torch_batches(batch_size=32, collate_fn=collate)

    Under `DataConfig` the plan has buckets in its place. On Ray's executor, the runs stay aligned with the trainer's
    batches if `batch_size` divides the rows that it is given at once. A block of `read_*` has a power of two. For
    another size, give `map_batches` a multiple of it as its own `batch_size`.
    """

    key: str
    batch_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("batch_size", self.batch_size)

    def _order(self, batch: Mapping[str, Any], lengths: np.ndarray) -> np.ndarray:
        order = np.lexsort((self._draw(batch, len(lengths), "bucket"), lengths))
        full = len(order) - len(order) % self.batch_size
        runs = order[:full].reshape(-1, self.batch_size)
        turns = np.argsort(self._draw(batch, len(lengths), "bucket order")[runs[:, 0]])
        return np.concatenate([runs[turns].ravel(), order[full:]])

    def __call__(self, batch: Mapping[str, np.ndarray] | pa.Table) -> Any:
        if not isinstance(batch, pa.Table):
            order = self._order(batch, np.array([len(row) for row in column(batch, self.key)]))
            return {name: values[order] for name, values in batch.items()}
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        rows: Any = column(columns, self.key)
        if isinstance(rows.type, pa.ListType | pa.LargeListType):
            lengths = pc.list_value_length(rows).fill_null(0).to_numpy()
        else:
            lengths = np.array([len(row) for row in rows.to_pylist()])
        return batch.take(self._order({"id": batch["id"].to_numpy()} if "id" in columns else {}, lengths))
