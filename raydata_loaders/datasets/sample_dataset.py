"""Ray Datasets with a row for each sample, in the order of the ids or in that of a loader's plan."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from raydata_loaders.batches.rows import RowBatches, named, rows_of
from raydata_loaders.batches.runs import Runs, slots_in_order
from raydata_loaders.batches.selection import Selection
from raydata_loaders.datasets.arrow import table_of
from raydata_loaders.datasets.executions import DatasetOrigin, Draw, Executions, PendingDraw
from raydata_loaders.datasets.functions import Makers, PerWorker, from_functions
from raydata_loaders.errors import enforce_budget
from raydata_loaders.index.array_file import Arrays
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.protocols import Rows
from raydata_loaders.index.reader import Request
from raydata_loaders.notices import warn_of
from raydata_loaders.options import DatasetOptions
from raydata_loaders.plan.batches import Plan
from raydata_loaders.plan.layout import PLAIN

_BLOCK_BYTES = 16 << 20
_MOST_ROWS = 1 << 16

# Gives the rows at some places `[N]` of all that there are.
MakeRows = Callable[[np.ndarray, Draw], Rows]


def _block(kept: PerWorker, number: int, draw: Any) -> pa.Table:
    make, count, step, shuffle, runs, narrow = kept.get()
    plan = Plan(np.array([count]), np.array([step]), seed=draw.seed, shuffle=shuffle, run=runs.length, shift=runs.shift)
    places = plan.batches(draw.epoch, np.array([number]))[0]
    return table_of(named(make(places, draw), narrow))


def _makers(kept: PerWorker, blocks: int, executions: Executions) -> Makers:
    draw = PendingDraw(executions)
    return [functools.partial(_block, kept, number, draw) for number in range(blocks)]


def dataset_from(
    name: str, make: MakeRows, count: int, row_bytes: int, origin: DatasetOrigin, runs: Runs
) -> ray.data.Dataset:
    """`count` rows of about `row_bytes` each. A shuffled block is a stretch of the permutation, read where it lies."""
    options = origin.options
    # A power of two, so that usual batch sizes divide it, and enough blocks for every CPU to have some.
    spread = count // int(2 * ray.cluster_resources().get("CPU", 1) or 1)
    step = 1 << max(1, min(_BLOCK_BYTES // max(1, row_bytes), _MOST_ROWS, spread)).bit_length() - 1
    rows = [min(step, count - start) for start in range(0, count, step)]
    kept = PerWorker((make, count, step, options.shuffle, runs, options.narrow))
    makers = functools.partial(_makers, kept, len(rows), Executions(options))
    return from_functions(name, makers, rows, origin, **(options.ray_remote_args or {}))


@dataclass(frozen=True)
class _Samples:
    """The rows of a selection. `members` lists its ids, or with runs its slots, unless those are all in order."""

    selection: Selection
    members: Arrays | None
    options: DatasetOptions
    runs: Runs

    def _ids(self, places: np.ndarray) -> np.ndarray:
        layout = self.selection.reader.catalog.layout if self.runs.length > 1 else None
        chosen = places if self.members is None else self.members.open()["ids"][places]
        return chosen if layout is None else layout.ids(chosen)

    def __call__(self, places: np.ndarray, draw: Draw) -> Rows:
        reader, options, ids = self.selection.reader, self.options, self._ids(places)
        gather = Gatherer(reader.catalog, stage=options.shuffle)
        request = Request(ids, np.full_like(ids, draw.epoch), np.array([len(ids)]), draw.seed, gather)
        rows, bad = rows_of(reader, request, options)
        enforce_budget([*reader.catalog.index.skipped, *bad.values()], options.on_error, options.max_errors)
        return rows


def dataset_of(selection: Selection, options: DatasetOptions) -> ray.data.Dataset:
    reader, members = selection.reader, selection.subset
    catalog = reader.catalog
    warn_of(catalog.index.skipped, catalog.notices)
    runs = Runs.of(catalog, options, PLAIN)
    if members is not None and runs.length > 1 and catalog.layout is not None:
        members = slots_in_order(selection)
    rows = _Samples(selection, members, options, runs)
    origin = DatasetOrigin(functools.partial(RowBatches, selection), options)
    return dataset_from(catalog.about.recipe.title(), rows, len(selection), reader.row_bytes(), origin, runs)
