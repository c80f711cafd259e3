"""Padding and widening a Dataset's batches, for Ray's own iterator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.collate_fn import ArrowBatchCollateFn

from raydata_loaders.arrays import widen
from raydata_loaders.datasets.arrow import columns_of
from raydata_loaders.transforms.narrow import arriving
from raydata_loaders.transforms.padding import fill_of, padded_batch


class Collate(ArrowBatchCollateFn):
    """Pads ragged columns and widens narrow ones, for Ray's own `iter_torch_batches(collate_fn=collate)`.

    Every axis is padded to the batch's largest: `labels` and `label_ids` with -100, and all else with zeros.
    The `read_*` functions give `<name>_lengths` beside a ragged column, so the keys are the same whether or not a
    batch's rows happen to match.
    """

    def __call__(self, batch: pa.Table | Mapping[str, np.ndarray]) -> Any:
        import torch

        columns = columns_of(batch) if isinstance(batch, pa.Table) else batch
        tensors = {}
        for label, rows in columns.items():
            name, coding = arriving(label)
            values = padded_batch(name, rows, fill_of(name))
            tensors[name] = torch.from_numpy(values.copy() if coding is None else widen(values, coding))
            if coding and coding.dtype == "bfloat16":
                tensors[name] = tensors[name].view(torch.bfloat16)
        return tensors


collate = Collate()
