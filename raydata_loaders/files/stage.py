"""A node's copies of remote data: whole files that cannot be done without, and regions that are copied meanwhile."""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import shutil
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import bounds
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError, StorageError
from raydata_loaders.files import disk, memory
from raydata_loaders.files.listing import File
from raydata_loaders.files.location import Location, Stat
from raydata_loaders.files.locks import local_lock
from raydata_loaders.files.maps import any_cut_short, check_unchanged, map_local
from raydata_loaders.files.outages import waiting_at_most
from raydata_loaders.files.prefetch import REQUEST_BYTES, blocks
from raydata_loaders.files.regions import Checker, Regions, checksums, count_pieces
from raydata_loaders.files.requests import each
from raydata_loaders.options import Limits

_PIECE = 4096
_DOWNLOADS = 16
_THREADS = 8  # few, so that the ranged reads that serve the first batches come first
_FILLERS = 4  # so many stages at a time
_ROUND = 64  # chunks between two looks at the free space
_RETRY_SECONDS = 5
_IN_MEMORY_BYTES = 256 << 20  # Each process would hold its own.
_ALWAYS_CHECKED_BYTES = 8 << 20


def _write(path: str, parts: Iterable[tuple[int, Any]]) -> None:
    with open(path, "r+b") as file:
        for offset, data in parts:
            file.seek(offset)
            file.write(data)


def _map_claimed(copy: Location) -> np.ndarray:
    """The copy is not deleted to make room while the map lives."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(disk.claimed(copy))
        data = map_local(copy.path)
        weakref.finalize(data, stack.pop_all().close).atexit = False
    return data


@contextlib.contextmanager
def local_copy(file: File) -> Iterator[str]:
    """A local path to `file`, for libraries that want one. A remote file is fetched for the while."""
    if file.location.remote is None:
        file.location.read(0, 1)  # A file that cannot be opened is an I/O error, not bad data.
        yield file.location.path
    elif file.location.copy:
        yield file.location.copy
    else:
        folder = disk.staging_folder() / f"{uuid.uuid4().hex}{disk.PARTIAL}"
        copy = folder / f"copy{file.suffix}"
        copy.retry("write", lambda: disk.make_room(folder.parent, file.size, sys.maxsize))
        with disk.claimed(folder):
            try:
                copy.write(lambda: blocks(file, _DOWNLOADS))
                yield copy.path
            finally:
                shutil.rmtree(folder.path, ignore_errors=True)


_sound: set[tuple[str, Stat | None]] = set()


def _if_sound(location: Location, data: np.ndarray, checksum: int) -> np.ndarray | None:
    """A small file is checked once in each process. A large one is on each node, once a day or after a change."""
    version = location.path, location.stat()
    note = None
    if len(data) > _ALWAYS_CHECKED_BYTES and version not in _sound:
        with contextlib.suppress(OSError, StorageError):
            note = Path(disk.staging_folder().path, f"{digest(version)}{disk.NOTE}")
            if time.time() < note.stat().st_mtime + disk.NOTE_SECONDS:
                return data
    if version not in _sound and crc32(data) != checksum:
        return None
    _sound.add(version)
    if note:
        with contextlib.suppress(OSError):
            note.touch()
    return data


def _staged_whole(file: File, checksum: int, limits: Limits) -> np.ndarray | None:
    """None if there is no room for a sound copy."""
    folder, key = disk.staging_folder(), digest([str(file.location), file.stat])
    copy = folder / f"{key}{disk.COPY}"
    with local_lock(folder, f"{key[:2]}.lock"), disk.claimed(copy):
        if copy.stat() and (data := _if_sound(copy, _map_claimed(copy), checksum)) is not None:
            return data
        copy.delete()
        disk.make_room(folder, file.size, limits.staged_bytes)
        if disk.spare_bytes(folder) < file.size <= _IN_MEMORY_BYTES:
            return None
        with local_copy(file) as path:
            os.replace(path, copy.path)
        return _if_sound(copy, _map_claimed(copy), checksum)


def mapped(file: File, checksum: int, limits: Limits) -> np.ndarray | None:
    """All of a file that cannot be done without, such as an index, as read-only `[size]` uint8.

    None if it does not have the CRC-32 `checksum`.
    """
    if file.location.remote is None:
        check_unchanged(file)
        return _if_sound(file.location, map_local(file.location.path), checksum)
    try:
        if (data := _staged_whole(file, checksum, limits)) is not None:
            return data
    except (OSError, StorageError) as error:
        if isinstance(error, StorageError) and not getattr(error.__cause__, "errno", None):  # It is not the disk's.
            raise
    data = np.frombuffer(b"".join(blocks(file, _DOWNLOADS)), np.uint8)
    return data if crc32(data) == checksum else None


def staged_size(sizes: np.ndarray) -> int:
    """The room that a `StagedCopy` of regions of these sizes takes, at most."""
    return int((-(-sizes // _PIECE)).sum()) * (_PIECE + 5)


class SparseCopy(NamedTuple):
    """A file in the node's folder that its processes fill bit by bit, and its map `data`."""

    location: Location
    data: np.ndarray

    @classmethod
    def open(cls, key: str, size: int, flag_bytes: int, limits: Limits) -> SparseCopy | None:
        """`size` bytes of holes and then `flag_bytes` zeros, unless it is there already. None if it has no room."""
        folder = disk.staging_folder()
        copy = folder / f"{key}{disk.COPY}"
        with local_lock(folder, ".lock"), disk.claimed(copy):
            if (stat := copy.stat()) is None or stat.size != size + flag_bytes:
                copy.delete()
                if not disk.make_room(folder, size + flag_bytes, limits.staged_bytes):
                    return None
                Path(copy.path).touch(0o600)
                _write(copy.path, [(size, bytes(flag_bytes))])  # On a full tmpfs, reading a hole kills the process.
            os.utime(copy.path)
            data = _map_claimed(copy)
        memory.no_read_ahead(data)
        return cls(copy, data)

    def has_room(self, size: int) -> bool:
        """Whether `size` more bytes of it may be filled."""
        stat = os.stat(self.location.path)
        return disk.spare_bytes(self.location.parent) >= min(size, stat.st_size - 512 * stat.st_blocks)

    def write(self, parts: Iterable[tuple[int, Any]]) -> None:
        """Each buffer at its offset, in this order."""
        _write(self.location.path, parts)


class StagedCopy:
    """Some remote regions end to end in one sparse file, which one process on the node fills.

    After them come checksums for the regions that have none of their own, and then a byte for each chunk, which is set
    once that is written. Whatever goes wrong here, a full disk or an outage, only leaves chunks unset for a while.
    Those are fetched by ranges.
    """

    def __init__(self, regions: Regions, chosen: np.ndarray, key: str, limits: Limits) -> None:
        self._regions, self._chosen, self._key, self._limits = regions, chosen, key, limits
        sizes = (regions.rows["stop"] - regions.rows["start"]) * chosen
        self._starts = bounds(-(-sizes // _PIECE) * _PIECE)
        self._chunks = bounds(-(-sizes // REQUEST_BYTES))
        self._summed = rows = regions.rows.copy()
        rows["piece"] = _PIECE * (chosen & (rows["piece"] == 0))
        pieces = bounds(count_pieces(rows))
        rows["mark"] = -1
        rows["first"] = rows["key"] = pieces[:-1]
        self._sums_at = int(self._starts[-1])
        self._flags_at = self._sums_at + 4 * int(pieces[-1])
        self._maps: list[np.ndarray] = []  # Outdated ones too, as another thread may be reading one.
        self._tried_at = -float("inf")
        self._complete = False
        self._filling_in: int | None = None  # the process whose queue has it

    def _is_whole(self) -> bool:
        return bool(self._maps) and not any_cut_short(self._maps[-1:])

    def _open(self) -> None:
        copy = SparseCopy.open(self._key, self._flags_at, int(self._chunks[-1]), self._limits)
        if copy is None:
            return
        data = copy.data
        sums = data[self._sums_at : self._flags_at].view(np.uint32)
        self._checker = Checker(Regions(self._summed, sums, self._regions.file))
        self._copy = copy
        self._maps.append(data)

    def _keep_filling(self) -> None:
        with contextlib.suppress(OSError, LoaderError):
            if not (self._is_whole() and self._copy.location.stat()):
                self._open()
        if self._is_whole() and self._filling_in != os.getpid():
            self._filling_in = os.getpid()
            _waiting_stages(os.getpid()).put(weakref.ref(self))

    def _chunks_of(self, regions: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return self._chunks[regions] + (offsets - self._regions.rows["start"][regions]) // REQUEST_BYTES

    def bases(self, regions: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """For each range that is staged, the address that offset 0 of its file would have. 0 for the others."""
        if not self._complete and time.monotonic() - self._tried_at > _RETRY_SECONDS:
            self._tried_at = time.monotonic()
            self._keep_filling()
        if not self._is_whole():
            self._complete = False
            return np.zeros(len(regions), np.int64)
        data, there = self._maps[-1], self._chosen[regions]
        if not self._complete:
            missing = bounds(data[self._flags_at :] == 0)
            first, last = (np.where(there, self._chunks_of(regions, at), 0) for at in (low, high - 1))
            there &= missing[last + 1] == missing[first]
            self._complete = not missing[-1]
        return (memory.address(data) + self._starts[regions] - self._regions.rows["start"][regions]) * there

    def unsound(self, regions: np.ndarray, low: np.ndarray, high: np.ndarray, bases: np.ndarray) -> np.ndarray:
        """As `Checker.unsound`, by the checksums that were noted when the regions were copied."""
        return self._checker.unsound(regions, low, high, bases) if self._maps else regions[:0]

    def copy_again(self, regions: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        """These ranges fail their checksums."""
        staged = self._chosen[regions]
        spans = self._regions.whole_pieces(regions, low, high)
        first, last = (self._chunks_of(regions, at)[staged].tolist() for at in (spans[0], spans[1] - 1))
        with contextlib.suppress(OSError):
            for start, end in set(zip(first, last, strict=True)):
                self._copy.write([(self._flags_at + start, bytes(1 + end - start))])
                self._complete = False

    def _copy_chunk(self, chunk: int) -> None:
        region = int(np.searchsorted(self._chunks, chunk, side="right")) - 1
        row, skip = self._summed[region], int(chunk - self._chunks[region]) * REQUEST_BYTES
        size = min(REQUEST_BYTES, int(row["stop"] - row["start"]) - skip)
        data = self._regions.file_of(region).location.get(int(row["start"]) + skip, size)
        parts = [(int(self._starts[region]) + skip, data)]
        if row["piece"]:
            parts.append((self._sums_at + 4 * (int(row["key"]) + skip // _PIECE), checksums(data, _PIECE)))
        self._copy.write([*parts, (self._flags_at + chunk, b"\1")])

    def fill_some(self) -> bool:
        """Copy a round of chunks, unless another process is at it. Returns whether to go on."""
        more = False
        with (
            contextlib.suppress(OSError, LoaderError, RuntimeError),  # The last is the interpreter's, at exit.
            local_lock(self._copy.location.parent, f"{self._key}.filling", wait=False) as mine,
            waiting_at_most(1),
        ):
            if mine and self._is_whole():
                chunks = np.flatnonzero(self._maps[-1][self._flags_at :] == 0)[:_ROUND].tolist()
                if chunks and self._copy.has_room(len(chunks) * REQUEST_BYTES):
                    each(self._copy_chunk, chunks, _THREADS)
                    more = bool(self._maps[-1][self._flags_at + chunks[0]])  # Or else the file is a new one.
        self._filling_in = os.getpid() if more else None
        return more


@functools.cache
def _waiting_stages(process: int) -> queue.SimpleQueue[weakref.ref[StagedCopy]]:
    """A stage is held only during a round, so its filling ends soon after its loader is dropped."""
    waiting = queue.SimpleQueue[weakref.ref[StagedCopy]]()

    def fill() -> None:
        while True:
            reference = waiting.get()
            if (stage := reference()) and stage.fill_some():
                waiting.put(reference)
            del stage

    for _ in range(_FILLERS):
        threading.Thread(target=fill, name="stage", daemon=True).start()
    return waiting
