"""The rows that a `read_*` function gives, and their batches under a loader's plan."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np

from raydata_loaders.arrays import Column, Ragged
from raydata_loaders.batches.blocks import Block
from raydata_loaders.batches.drafts import BatchDraft, Marks
from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.selection import Selection
from raydata_loaders.errors import LoaderError
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.metadata import texts
from raydata_loaders.index.protocols import GivingRows, Rows, Storing
from raydata_loaders.index.reader import BadRows, Reader, Request
from raydata_loaders.options import DatasetOptions
from raydata_loaders.plan.batching import Batching, ByLength
from raydata_loaders.transforms.narrow import travelling
from raydata_loaders.transforms.padding import Values

_MOST_BUCKETS = 32


def named(rows: Rows, narrow: bool) -> dict[str, Values]:
    """Under their names in a Dataset, with the lengths of ragged ones. A `Column` that is left is yet to be widened."""
    columns: dict[str, Values] = {}
    for name, values in rows.items():
        if isinstance(values, Column) and (narrow or values.coding.dtype == "bfloat16"):
            name, values = travelling(name, values, narrow)
        columns[name] = values
        if isinstance(values, Ragged) and f"{name}_lengths" not in rows:
            columns[f"{name}_lengths"] = values.lengths.astype(np.int64)
    return columns


def _alike(reader: Reader, name: str, values: Any) -> Any:
    """Every block must have the same columns, so one stays narrow only if all of the data has it in one form."""
    index = reader.catalog.index
    if isinstance(values, Column) and f"part/{name}" in index.arrays:
        codings = {(index.forms[form].dtype, index.forms[form].coding) for form in set(index.parts(name)["form"])}
        return values if len(codings) == 1 else travelling(name, values, False)[1]
    return values


def rows_of(reader: Reader, request: Request, options: DatasetOptions) -> tuple[Rows, BadRows]:
    catalog, ids = reader.catalog, request.ids
    if isinstance(reader, GivingRows):
        rows, bad = reader.rows(request)
    else:
        assert isinstance(reader, Storing)
        rows, bad = reader.samples(ids, request.gather)
    if options.narrow:
        rows = {name: _alike(reader, name, values) for name, values in rows.items()}
    rows = {"id": ids, **rows}
    if options.include_paths:
        if "path" in rows:
            raise LoaderError("The data has a column called 'path' already. Drop include_paths=.")
        files, at = np.unique(catalog.index.find(ids)[0], return_inverse=True)
        rows["path"] = texts([catalog.shown(file) for file in files.tolist()]).take(at)
    return rows, bad


class RowBatches(Indexed):
    """Its blocks are drafts, with the columns that the Dataset has."""

    options: DatasetOptions
    by_row = False  # What keys a batch has is known only after the maps.

    def __init__(self, selection: Selection, options: DatasetOptions) -> None:
        super().__init__(selection, options)
        self.derived = (*self.derived, "buckets")  # Their number follows that of the samples.

    def fingerprint(self) -> dict[str, Any]:
        batching = self.reader.batching
        if not isinstance(batching, ByLength):
            return super().fingerprint()
        return super().fingerprint() | {"bucket key": batching.keys, "buckets": batching.structure}

    def block(self, ids: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, valid: np.ndarray) -> Block:
        request = Request(ids, epochs, sizes, self.options.seed, Gatherer(self.catalog))
        rows, bad = rows_of(self.reader, request, self.options)
        block = self.empty_block(ids, epochs, sizes, valid, bad)
        return block.with_drafts([BatchDraft(named(rows, self.options.narrow), Marks(ids, valid, epochs, {}), sizes)])

    def bucketed(self, key: str, batch_size: int) -> RowBatches | None:
        """In buckets by the lengths of `key`, if the index has those. Each bucket holds many batches to mix."""
        if type(self.reader.batching) is not Batching:
            return None
        try:
            self.reader.lengths(np.zeros(1, np.int64), key)
        except (LookupError, LoaderError):
            return None
        reader = copy.copy(self.reader)
        count = min(_MOST_BUCKETS, max(1, math.isqrt(self.num_samples // batch_size)))
        reader.batching = ByLength((key,), (count,))
        selection: Selection = replace(self.selection, reader=reader)
        return RowBatches(selection, self.options)
