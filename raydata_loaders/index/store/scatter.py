"""Bringing samples into another order through files, so that their input is read once and in its own order.

Each piece of the input is written as one file, with a slice for each of some ranges of slots. If there are too many
shards for a slice each, the slices of a range are merged and divided again, until a range is one shard.
"""

from __future__ import annotations

import functools
import itertools
import math
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import Column, groups
from raydata_loaders.errors import StorageError
from raydata_loaders.files.location import Location
from raydata_loaders.files.requests import each
from raydata_loaders.index.scanner import Call, Runner
from raydata_loaders.index.store import checked_shards, shards
from raydata_loaders.index.store.folder import delete_files
from raydata_loaders.index.store.shards import Samples

_MOST_SLICES = 256  # in a file
_SLOT = "#slot"
_SLICE = np.dtype([("file", "S32"), ("offset", "<i8"), ("size", "<i8"), ("checksum", "<u4")])


class Range(NamedTuple):
    """The shards from `first` up to `stop`, and the slices that hold their samples."""

    first: int
    stop: int
    slices: np.ndarray


def spill(scratch: Location, samples: Samples, slots: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Write a file with a slice for the slots between each two `edges`. A slice that has none has no size."""
    slices, blocks = np.zeros(len(edges) - 1, _SLICE), list[pa.Buffer]()
    name, offset = uuid.uuid4().hex, 0
    found = groups(edges.searchsorted(slots, side="right") - 1)
    parts = shards.divide({**samples, _SLOT: Column.of(slots)}, [at for _, at in found])
    for (number, _), part in zip(found, parts, strict=True):
        blocks.append(data := shards.encode(part))
        slices[number] = name, offset, data.size, crc32(data)
        offset += data.size
    (scratch / f"{name}.bin").write(lambda: blocks)
    return slices


def checked_scratch(data: Any, checksum: int, location: Location) -> Any:
    """`data`, which was read back from the temporary file at `location`."""
    if crc32(data) != checksum:
        raise StorageError(f"{location}: this temporary file is damaged. Run prepare again.")
    return data


def _read(scratch: Location, where: np.void) -> Samples:
    location = scratch / f"{where['file'].decode()}.bin"
    data = location.get(int(where["offset"]), int(where["size"]))
    return checked_shards.decode(pa.py_buffer(checked_scratch(data, where["checksum"], location)))


def _merged(scratch: Location, slices: np.ndarray) -> tuple[Samples, np.ndarray]:
    samples = dict(shards.concatenate(each(functools.partial(_read, scratch), slices, 32 if scratch.remote else 1)))
    return samples, samples.pop(_SLOT).values


def collect(scratch: Location, slices: np.ndarray) -> Samples:
    """The samples of a shard, in the order of their slots."""
    samples, slots = _merged(scratch, slices)
    return next(shards.divide(samples, [slots.argsort()]))


def _spill_again(scratch: Location, slices: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return spill(scratch, *_merged(scratch, slices), edges)


class Scatter:
    """For shards that lie between the slots `edges`. A task holds about `task_bytes` of samples."""

    def __init__(self, scratch: Location, edges: np.ndarray, task_bytes: int) -> None:
        self._scratch = scratch
        self._edges = edges
        self._task_bytes = task_bytes
        count = len(edges) - 1
        passes = max(1, math.ceil(math.log(count, _MOST_SLICES)))
        self._ways = math.ceil(count ** (1 / passes))
        self._first_cuts = self._cuts(0, count)
        self.first_edges = edges[self._first_cuts]  # for the pieces of the input to `spill` by

    def _cuts(self, first: int, stop: int) -> np.ndarray:
        return np.unique(first + np.arange(self._ways + 1) * (stop - first) // self._ways)

    @staticmethod
    def _ranges(cuts: np.ndarray, spilled: Iterable[np.ndarray]) -> list[Range]:
        by_range = np.array(list(spilled), _SLICE).reshape(-1, len(cuts) - 1).T
        pairs = zip(itertools.pairwise(cuts.tolist()), by_range, strict=True)
        return [Range(*shards, slices[slices["size"] > 0]) for shards, slices in pairs if slices["size"].any()]

    def _divided(self, ranges: Sequence[Range], run: Runner) -> list[Range]:
        cuts = [self._cuts(first, stop) for first, stop, _ in ranges]
        tasks = [groups((slices["size"].cumsum() - slices["size"]) // self._task_bytes) for _, _, slices in ranges]
        calls = [
            Call(functools.partial(_spill_again, self._scratch, slices[at], self._edges[own]), [str(self._scratch)])
            for (_, _, slices), own, some in zip(ranges, cuts, tasks, strict=True)
            for _, at in some
        ]
        spilled = iter(list(run("Shuffling", calls)))
        used = {name for _, _, slices in ranges for name in slices["file"].tolist()}
        delete_files(self._scratch, [f"{name.decode()}.bin" for name in used])
        pairs = zip(cuts, tasks, strict=True)
        return [part for own, some in pairs for part in self._ranges(own, itertools.islice(spilled, len(some)))]

    def by_shard(self, spilled: Iterable[np.ndarray], run: Runner) -> dict[int, np.ndarray]:
        """From what `spill` gave for each piece of the input: the slices of each shard that has any, for `collect`."""
        ranges = self._ranges(self._first_cuts, spilled)
        while any(stop - first > 1 for first, stop, _ in ranges):
            ranges = self._divided(ranges, run)
        return {first: slices for first, _, slices in ranges}
