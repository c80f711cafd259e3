"""Named arrays in one file, as the cache and stores have them. docs/formats.md describes it.

A local file is one memory map. Of a remote one, a node fetches the pages that it uses.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import Chunked, ranges
from raydata_loaders.errors import StorageError
from raydata_loaders.files.listing import File
from raydata_loaders.files.maps import is_far
from raydata_loaders.files.pages import PAGE, Extent, PagedFile, PageSums
from raydata_loaders.files.stage import mapped
from raydata_loaders.index.paged import FENCE_EVERY, Paged
from raydata_loaders.options import Limits
from raydata_loaders.pickling import WithoutCaches

_ALIGN = 64
_SMALL_BYTES = 64 << 10  # A larger array begins a page, and is read by pages.
_WHOLE_BYTES = 512 << 10  # A file of this size takes hardly longer to fetch than a page.
_FENCES = "#fences"

# JSON-able: the file's `seed`, and of its `arrays` the offset, dtype, shape and any summary.
Contents = dict[str, Any]


class Summary(NamedTuple):
    least: int
    greatest: int
    mean: float


def _nbytes(dtype: Any, shape: Iterable[int]) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


class _Survey:
    """Learns of a column of integers what lets a reader do without all of it: its summary, and whether it is sorted."""

    def __init__(self) -> None:
        self.summary: list[int] | None = None
        self.fences: list[np.ndarray] | None = []
        self._count = 0

    def add(self, chunk: np.ndarray) -> None:
        least, greatest = int(chunk.min()), int(chunk.max())
        before = self.summary or [least, least, 0]
        if self.fences is not None and least >= before[1] and (chunk[1:] >= chunk[:-1]).all():
            self.fences.append(chunk[-self._count % FENCE_EVERY :: FENCE_EVERY].copy())
        else:
            self.fences = None
        total = before[2] + int(chunk.sum(dtype=np.float64))
        self.summary = [min(before[0], least), max(before[1], greatest), total]
        self._count += len(chunk)


class ArrayWriter:
    """`chunks` yields the file's bytes, as often as it is called. After that, `contents` says what they hold."""

    def __init__(self, arrays: Mapping[str, np.ndarray | Chunked]) -> None:
        self._arrays = arrays
        self._offset = 0
        self.contents: Contents = {"arrays": {}}

    def _array(self, name: str, array: np.ndarray | Chunked) -> Iterator[Any]:
        size = _nbytes(array.dtype, array.shape)
        large = size > _SMALL_BYTES
        yield bytes(-self._offset % (PAGE if large else _ALIGN))
        start = self._offset
        survey = _Survey() if large and len(array.shape) == 1 and np.dtype(array.dtype).kind in "iu" else None
        for given in array.chunks() if isinstance(array, Chunked) else [array]:
            chunk = np.ascontiguousarray(given, array.dtype).reshape(-1)
            if survey and len(chunk):
                survey.add(chunk)
            yield chunk.view(np.uint8).data
        if self._offset - start != size:
            raise ValueError(f"{name} has {self._offset - start:,} bytes, and its shape says {size:,}")
        shape = [int(side) for side in array.shape]
        self.contents["arrays"][name] = [start, str(array.dtype), shape, survey and survey.summary]
        if survey and survey.fences:
            yield from self._array(name + _FENCES, np.concatenate(survey.fences))

    def chunks(self) -> Iterator[Any]:
        sums, self._offset = PageSums(), 0
        for name, array in self._arrays.items():
            for chunk in self._array(name, array):
                sums.add(chunk)
                self._offset += len(chunk)
                yield chunk
        sums.add(end := bytes(1))  # So that even an empty array lies within the file.
        rest, self.contents["seed"] = sums.finish()
        yield end + rest


def discard(file: File) -> StorageError:
    """Delete a damaged file of the cache, so that the next loader builds it anew. Returns the error to raise."""
    with contextlib.suppress(StorageError):
        file.location.delete()
    return StorageError(
        f"{file.location}: this file of the cache is damaged. Make the loader again, which builds it anew."
    )


def damaged_index(file: File) -> StorageError:
    return StorageError(f"{file.location}: the store's index is missing or damaged. Run prepare again.")


def is_paged(file: File) -> bool:
    return file.size > _WHOLE_BYTES and is_far(file.location)


@dataclass(frozen=True)
class Arrays(WithoutCaches):
    """Named arrays in one file of the cache, or else of a store. This handle pickles in a few hundred bytes.

    A plan that a store can carry has a `key`, which is the same wherever its samples lie.
    """

    file: File
    checksum: int
    contents: Contents
    limits: Limits
    in_store: bool = False
    key: str | None = None

    @property
    def damaged(self) -> Callable[[], StorageError]:
        """Gives the error to raise."""
        return functools.partial(damaged_index if self.in_store else discard, self.file)

    def open(self) -> dict[str, np.ndarray]:
        """The large arrays of a remote file are `Paged`: index them, and do not read them whole."""
        found = self._paged if is_paged(self.file) else self._mapped()
        return {name: array for name, array in found.items() if not name.endswith(_FENCES)}

    def summary(self, name: str) -> Summary | None:
        """Of a large list of integers, without reading it."""
        _, _, shape, noted = self.contents["arrays"].get(name, [None] * 4)
        return noted and Summary(noted[0], noted[1], noted[2] / shape[0])

    def _mapped(self) -> dict[str, np.ndarray]:
        data = mapped(self.file, self.checksum, self.limits)
        if data is None:
            raise self.damaged()
        listed = self.contents["arrays"].items()
        return {name: np.ndarray(shape, dtype, data, offset) for name, (offset, dtype, shape, _) in listed}

    @functools.cached_property
    def _paged(self) -> dict[str, Any]:
        """The small arrays come at once, in one round trip."""
        file = PagedFile(self.file, self.contents["seed"], self.limits, self.damaged)
        listed = self.contents["arrays"]
        sizes = {name: _nbytes(dtype, shape) for name, (_, dtype, shape, _) in listed.items()}
        small = [(listed[name][0], size) for name, size in sizes.items() if size <= _SMALL_BYTES]
        starts, counts = np.array(small, np.int64).reshape(-1, 2).T
        pages = np.unique(ranges(starts // PAGE, (starts + counts) // PAGE - starts // PAGE + 1))
        data = file.read(pages).reshape(-1)
        data.flags.writeable = False
        found: dict[str, Any] = {}
        families: defaultdict[tuple[str, int], dict[Extent, int]] = defaultdict(dict)
        for name, (offset, dtype, shape, _) in reversed(listed.items()):  # Fences follow their array.
            if sizes[name] <= _SMALL_BYTES:
                found[name] = np.ndarray(shape, dtype, data, pages.searchsorted(offset // PAGE) * PAGE + offset % PAGE)
            else:
                family = families[name.partition("/")[0] if "/" in name else "", shape[0]]
                extent = Extent(file, offset // PAGE, sizes[name])
                found[name] = Paged(extent, dtype, tuple(shape), found.get(name + _FENCES), family)
        return {name: found[name] for name in listed}
