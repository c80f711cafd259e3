"""Where a pre-shuffled store keeps each sample, and how long the runs are in which it is read."""

from __future__ import annotations

import abc
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_loaders.arrays import groups
from raydata_loaders.plan.shuffle import permute
from raydata_loaders.transforms.draws import key

# In the index of a store whose order is listed: the id in each slot, and the slot of each id.
IDS = "sample/#id"
SLOTS = "slots"

PLAIN = "plain"  # The `batching` of a store whose samples lie in a random order, and in no buckets or rows.

_RUN_BYTES = 1 << 20  # From about here on, a request's bytes cost more than its latency.
_REQUEST_BYTES = 4 << 20  # A longer range takes several requests anyway.
_LONGEST_RUN = 4096
_FEWEST_RUNS = 16
_REMEMBERED_CALLS = 8
_REMEMBERED_IDS = 1 << 20


class Layout(abc.ABC):
    """A permutation of all samples."""

    @abc.abstractmethod
    def ids(self, slots: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def slots(self, ids: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Computed(Layout):
    """A permutation within each range between `edges`: all the data, or each file."""

    seed: int
    edges: np.ndarray

    def _permute(self, values: np.ndarray, inverse: bool) -> np.ndarray:
        out = np.empty(len(values), np.int64)
        for number, at in groups(np.searchsorted(self.edges, values, side="right") - 1):
            start, stop = self.edges[number : number + 2].tolist()
            out[at] = start + permute(values[at] - start, stop - start, key(self.seed, "store"), inverse)
        return out

    def ids(self, slots: np.ndarray) -> np.ndarray:
        return self._permute(slots, False)

    def slots(self, ids: np.ndarray) -> np.ndarray:
        return self._permute(ids, True)


class Listed(Layout):
    """An order that follows from the samples' lengths, and so takes a table each way.

    Adjacent slots have ids from all over, so looking those up again would touch a page of the index for each. It
    remembers the last ids that it gave, since they are about to be read.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._ids = arrays[IDS]
        self._slots = arrays[SLOTS]
        self._given = deque[tuple[np.ndarray, np.ndarray]](maxlen=_REMEMBERED_CALLS)

    def ids(self, slots: np.ndarray) -> np.ndarray:
        ids = self._ids[slots]
        if 0 < len(ids) <= _REMEMBERED_IDS:
            self._given.appendleft((ids, slots.astype(np.int64)))
        return ids.astype(np.int64)

    def slots(self, ids: np.ndarray) -> np.ndarray:
        given = self._given.copy() if len(ids) <= _REMEMBERED_IDS else ()
        for known, slots in given:
            if np.array_equal(known, ids):
                return slots.copy()
        out, missing = np.empty(len(ids), np.int64), np.arange(len(ids))
        for known, slots in given:
            order = known.argsort()
            at = order[known[order].searchsorted(ids[missing]).clip(max=len(order) - 1)]
            found = known[at] == ids[missing]
            out[missing[found]] = slots[at[found]]
            if not len(missing := missing[~found]):
                return out
        out[missing] = self._slots[ids[missing]]
        return out


def layout_of(
    shuffled: Mapping[str, Any] | None, starts: np.ndarray, arrays: Mapping[str, np.ndarray]
) -> Layout | None:
    """From a manifest's `shuffle`, the first id of each file, and any tables. None if slots are ids."""
    if not shuffled or shuffled["within"] is None:
        return None
    if "listed" in shuffled:
        return Listed(arrays)
    return Computed(shuffled["seed"], starts[:] if shuffled["within"] == "file" else starts[[0, -1]])


def suited_run(batch_rows: int, rows: int, size: float) -> int:
    """For a store of `rows` rows and `size` bytes: a request's worth of whole batches, or a part of one."""
    row_bytes = max(1.0, size / rows)
    if batch_rows * row_bytes > _REQUEST_BYTES:
        parts = (run for run in range(2, batch_rows) if batch_rows % run == 0 and run * row_bytes >= _REQUEST_BYTES)
        return next(parts, max(2, batch_rows))
    batches = int(min(_RUN_BYTES / row_bytes, _LONGEST_RUN, rows / _FEWEST_RUNS) * 1.25 / batch_rows)
    return max(2, batch_rows << max(0, batches.bit_length() - 1))
