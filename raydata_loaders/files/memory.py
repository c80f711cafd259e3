"""Copying between raw addresses, with no Python step for each range.

NumPy can gather from one array only. So the whole address space is viewed as one array whose items overlap, a byte
apart, and the ranges of any number of maps and buffers are gathered from it at once. Nothing here checks an address:
the fetcher bounds each range by its file. Outside `files/`, code has an `InMemory` and never an address.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import resource
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from raydata_loaders import buffers
from raydata_loaders.arrays import groups, ranges

_SPACE = 1 << 48
_WIDEST = 1 << 13  # A Python step for each is faster for wider ranges.
_STEP_BYTES = 1 << 18  # A copy goes through a temporary array, which should stay in the CPU's cache.
_TOUCHED_WIDTH = 1 << 10
_ASKED_BYTES = 1 << 17
_IOV_MAX = 1024

_libc = ctypes.CDLL(None, use_errno=True)
_mmap, _munmap, _madvise, _writev = _libc.mmap, _libc.munmap, _libc.madvise, _libc.writev
_mmap.restype = ctypes.c_ssize_t
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_writev.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int)


@functools.lru_cache(maxsize=64)
def _items(width: int) -> np.ndarray:
    """Item i has the `width` bytes at address i + 1. Never put it in a variable: printing it would crash."""
    layout = {"version": 3, "data": (1, False), "shape": (_SPACE,), "strides": (1,), "typestr": f"|V{width}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def address(buffer: Any) -> int:
    array = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
    return int(array.__array_interface__["data"][0])


def view(start: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(start)).cast("B")


def _copy_rows(items: np.ndarray, out: np.ndarray) -> None:
    width = out.shape[1]
    step = _STEP_BYTES // width
    ends = items[:, None] + [0, width - 1] if width >= _TOUCHED_WIDTH else None
    for at in range(0, len(items), step):
        if ends is not None:  # The CPU waits for many single bytes at once, and else for each row in turn.
            _items(1)[ends[at : at + step]]
        out[at : at + step] = _items(width)[items[at : at + step]].view(np.uint8).reshape(-1, width)


def _copy_each(sources: np.ndarray, targets: np.ndarray, sizes: np.ndarray) -> None:
    space = view(1, _SPACE)  # Its slices cost less than calls of `memmove` do.
    for source, target, size in zip((sources - 1).tolist(), (targets - 1).tolist(), sizes.tolist(), strict=True):
        space[target : target + size] = space[source : source + size]


def _copy_items(sources: np.ndarray, targets: np.ndarray, width: int) -> None:
    step = _STEP_BYTES // width
    for at in range(0, len(sources), step):
        _items(width)[targets[at : at + step] - 1] = _items(width)[sources[at : at + step] - 1]


class InMemory:
    """Where some ranges of bytes begin in memory. It keeps `owners`, which have that memory, alive.

    A range that is not there has the address 0.
    """

    def __init__(self, addresses: np.ndarray, owners: Any = None) -> None:
        self._addresses = addresses
        self._owners = owners

    @classmethod
    def within(cls, values: np.ndarray, offsets: np.ndarray) -> InMemory:
        """Ranges of a contiguous array, by their offsets in bytes."""
        return cls(address(values) + offsets, values)

    @classmethod
    def joined(cls, parts: Sequence[InMemory]) -> InMemory:
        return cls(np.concatenate([part._addresses for part in parts]), parts)

    def __getitem__(self, at: np.ndarray | slice) -> InMemory:
        return InMemory(self._addresses[at], self._owners)

    def after(self, skip: np.ndarray) -> InMemory:
        """The same ranges without their first `skip` bytes."""
        return InMemory(self._addresses + skip, self._owners)

    def view(self, number: int, size: int) -> memoryview | None:
        """One range with no copy, if it is there. It is good only while the owners live."""
        start = int(self._addresses[number])
        return view(start, size) if start else None

    def rows(self, width: int) -> np.ndarray:
        """The first `width` bytes of each, as a new array `[N, width]` uint8."""
        count = len(self._addresses)
        indexed = 0 < width <= _WIDEST
        if indexed and count * width <= _STEP_BYTES:
            return _items(width)[self._addresses - 1].view(np.uint8).reshape(-1, width)
        out = buffers.empty((count, width), np.uint8)
        if indexed:
            _copy_rows(self._addresses - 1, out)
        else:
            self.copy(np.full(count, width), out, np.arange(count) * width)
        return out

    def copy(self, sizes: np.ndarray, out: np.ndarray, offsets: np.ndarray) -> None:
        """Copy `sizes` bytes of each into the contiguous `out`, at the byte `offsets`."""
        if not len(sizes):
            return
        if (
            not (out.flags.c_contiguous and out.flags.writeable)
            or offsets.min() < 0
            or (offsets + sizes).max() > out.nbytes
        ):
            raise IndexError("a range lies outside the array that it is copied to")
        targets = offsets + address(out)
        for power, at in groups(np.frexp(np.minimum(sizes, _WIDEST))[1]):
            if not power:
                continue
            source, target, size, width = self._addresses[at], targets[at], sizes[at], 1 << power - 1
            if width == _WIDEST:
                _copy_each(source, target, size)
                continue
            # A range is as long as the shortest of its class, plus a tail that may overlap that.
            head = int(size.min())
            _copy_items(source, target, head)
            if tail := int(size.max()) - head:
                _copy_items(source + size - tail, target + size - tail, tail)


class _Map:
    def __init__(self, start: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (start, True), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _munmap, start, size).atexit = False


def map_file(path: str) -> np.ndarray:
    """Read-only `[size]` uint8. Python's own maps keep a file descriptor, and pyarrow's read megabytes ahead."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return np.frombuffer(b"", np.uint8)
        start = _mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if start == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Map(start, size))


@functools.cache
def _pipe(process: int) -> tuple[int, int]:
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    return reading, writing


def can_read(addresses: np.ndarray) -> bool:
    """Reading a map past the end of its file kills the process. A system call that reads it only fails."""
    vectors = np.ones((len(addresses), 2), np.int64)
    vectors[:, 0] = addresses
    reading, writing = _pipe(os.getpid())
    for at in range(0, len(vectors), _IOV_MAX):
        some = vectors[at : at + _IOV_MAX]
        written = _writev(writing, address(some), len(some))
        with contextlib.suppress(BlockingIOError):  # Another thread has emptied it.
            os.read(reading, 4 * _IOV_MAX)
        if written != len(some):
            return False
    return True


def no_read_ahead(mapped: np.ndarray) -> None:
    """Under a shuffle, the kernel's read-ahead would read hundreds of times what is used."""
    _madvise(address(mapped), len(mapped), mmap.MADV_RANDOM)


def ask_for_pages(addresses: np.ndarray, sizes: np.ndarray) -> None:
    """Start reading these ranges of maps from the disk, all at once."""
    starts = addresses - addresses % mmap.PAGESIZE
    stops = addresses + sizes
    # The kernel cuts a request to the device's read-ahead size, which is seldom less than this.
    counts = -((starts - stops) // _ASKED_BYTES)
    starts = np.repeat(starts, counts) + _ASKED_BYTES * ranges(np.zeros_like(counts), counts)
    sizes = np.minimum(np.repeat(stops, counts) - starts, _ASKED_BYTES)
    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
        _madvise(start, size, mmap.MADV_WILLNEED)


def disk_reads() -> int:
    """About how many pages this process has read from disks."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock // 8
