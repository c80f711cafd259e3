"""Memory that a trainer lends to a task on its node, so that a block reaches it with no copy.

A segment is a file with no name, which only exists while a process has it open or mapped. So no kill leaves one behind.
The task opens it through the trainer's entry in /proc. Where that fails, the block goes through the object store.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import secrets
import threading
import time
import weakref
from typing import NamedTuple

import numpy as np

from raydata_loaders.files.memory import address

SEGMENT_BYTES = 128 << 20  # Only the pages that a task writes to take memory.

_NAME = "raydata_loaders"
_MOST_MAPPED = 64  # in a worker
_SWEEP_SECONDS = 1
_MAP_FIXED = 0x10
_MADV_POPULATE_WRITE = 23

_mmap = ctypes.CDLL(None).mmap
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)


class Ticket(NamedTuple):
    """The `link` in /proc to a segment, and the `target` that it has while the trainer still holds that segment."""

    link: str
    target: str

    def holds(self) -> bool:
        try:
            return os.readlink(self.link) == self.target
        except OSError:
            return False


class Segment:
    """The trainer's side. Making one raises an OSError where the system has no such files."""

    def __init__(self) -> None:
        if not hasattr(os, "memfd_create"):
            raise OSError("this system has no memfd_create")
        self._file = os.memfd_create(f"{_NAME}-{secrets.token_hex(8)}")
        weakref.finalize(self, os.close, self._file).atexit = False
        os.ftruncate(self._file, SEGMENT_BYTES)
        self._memory = np.frombuffer(mmap.mmap(self._file, SEGMENT_BYTES), np.uint8)
        link = f"/proc/{os.getpid()}/fd/{self._file}"
        self.ticket = Ticket(link, os.readlink(link))
        self.shared = True
        self._contents: weakref.ref[np.ndarray] | None = None

    @property
    def in_use(self) -> bool:
        """Whether any array or tensor still refers to its `contents`."""
        return self._contents is not None and self._contents() is not None

    def contents(self) -> np.ndarray:
        """`[SEGMENT_BYTES]` uint8, for when the task has ended."""
        # Through a memoryview, so that views refer to `contents` and not past it.
        contents = np.frombuffer(self._memory.data, np.uint8)
        self._contents = weakref.ref(contents)
        _read[id(contents)] = self
        weakref.finalize(contents, _read.pop, id(contents)).atexit = False
        return contents

    def make_private(self) -> None:
        """From now on a write is seen by the writing process only. No task can be given this segment again."""
        self.shared = False
        access = mmap.PROT_READ | mmap.PROT_WRITE
        _mmap(address(self._memory), SEGMENT_BYTES, access, mmap.MAP_PRIVATE | _MAP_FIXED, self._file, 0)


_read: dict[int, Segment] = {}  # those that are in use


def count_in_use() -> int:
    return len(_read)


def _before_fork() -> None:
    """Parent and child each get their own copy of the batches that they hold, as with any other memory."""
    for segment in _read.copy().values():
        if segment.shared:
            segment.make_private()


os.register_at_fork(before=_before_fork)


class SegmentMap(mmap.mmap):
    """A segment in a worker."""

    _ready = 0

    def prepare(self, size: int) -> None:
        """Map its first `size` bytes in one call, where the kernel can. A fault for each page costs more."""
        if size > self._ready:
            start = self._ready - self._ready % mmap.PAGESIZE
            self._ready = size
            with contextlib.suppress(OSError):
                self.madvise(_MADV_POPULATE_WRITE, start, size - start)


class _Mapped:
    """A worker's maps. Mapping a segment costs more than filling it, so it stays until its trainer drops it or dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._maps: dict[Ticket, SegmentMap] = {}  # The most recently used is last.
        self._watched = False

    def get(self, ticket: Ticket) -> SegmentMap | None:
        with self._lock:
            if ticket in self._maps:
                self._maps[ticket] = self._maps.pop(ticket)
                return self._maps[ticket]
            self._sweep()
            with contextlib.suppress(OSError):
                self._maps[ticket] = _map(ticket)
                if not self._watched:
                    threading.Thread(target=self._watch, name="segments", daemon=True).start()
                    self._watched = True
            return self._maps.get(ticket)

    def _sweep(self) -> None:
        held = [ticket for ticket in self._maps if ticket.holds()]
        self._maps = {ticket: self._maps[ticket] for ticket in held[-_MOST_MAPPED:]}

    def _watch(self) -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            with self._lock:
                self._sweep()
                if not self._maps:
                    self._watched = False
                    return


def _map(ticket: Ticket) -> SegmentMap:
    """The trainer may have given that number to another file by now, so it is opened for writing only once checked."""
    handle = os.open(ticket.link, os.O_PATH)
    try:
        own = ticket._replace(link=f"/proc/self/fd/{handle}")
        if not own.holds():
            raise FileNotFoundError(ticket.target)
        with open(own.link, "r+b", buffering=0) as file:
            return SegmentMap(file.fileno(), SEGMENT_BYTES)
    finally:
        os.close(handle)


open_segment = _Mapped().get


def span_within(data: np.ndarray, memory: np.ndarray) -> slice | None:
    """Where the bytes `data` lie in `memory`, if they do."""
    start = address(data) - address(memory)
    return slice(start, start + len(data)) if 0 <= start < len(memory) else None
