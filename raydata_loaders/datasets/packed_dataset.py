"""A Ray Dataset of packed rows."""

from __future__ import annotations

import functools

import numpy as np
import ray.data

from raydata_loaders.arrays import Column
from raydata_loaders.batches.packed import Packed
from raydata_loaders.datasets.executions import DatasetOrigin, Draw
from raydata_loaders.datasets.sample_dataset import dataset_from
from raydata_loaders.errors import enforce_budget
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.protocols import Rows
from raydata_loaders.notices import warn_of
from raydata_loaders.options import DatasetOptions


def _rows(packed: Packed, ids: np.ndarray, draw: Draw) -> Rows:
    options, pieces = packed.options, packed.pieces(ids, np.full_like(ids, draw.epoch), draw.seed)
    gather = Gatherer(packed.catalog, stage=options.shuffle)
    read = packed.padded(pieces, gather)
    if read.bad:
        enforce_budget([*packed.skipped(), *read.bad.values()], options.on_error, options.max_errors)
    # A Dataset's blocks must all have one schema, and a block's own narrow form depends on its ids.
    return {
        "id": ids,
        **{name: Column.of(each.wide().astype(np.int32), "int64") for name, each in read.columns.items()},
    }


def packed_dataset(packed: Packed, options: DatasetOptions) -> ray.data.Dataset:
    warn_of(packed.skipped(), packed.notices())
    row_bytes = packed.seq_len * (12 if options.narrow else 24)
    rows, origin = functools.partial(_rows, packed), DatasetOrigin(packed.with_options, options, packed=True)
    return dataset_from("Tokens", rows, packed.num_samples, row_bytes, origin, packed.runs)
