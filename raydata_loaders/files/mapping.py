"""Bytes of a file in memory: a memory map, a staged copy of a remote file, or ranges of one."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
from filelock import FileLock

from raydata_loaders.errors import StorageError
from raydata_loaders.files.listing import File
from raydata_loaders.files.location import Location

_THREADS = 16


def check_unchanged(file: File) -> None:
    stat = file.location.stat()
    if stat is None:
        raise StorageError(
            f"{file.location}: the file was there for the scan, and is gone or not visible from this node. "
            "On several nodes, the data and cache_dir must be on shared storage. If it was deleted, "
            "make the loader again."
        )
    if stat != (file.size, file.mtime):
        raise StorageError(
            f"{file.location}: the file changed after the scan. Make the loader again, which scans it anew."
        )


def map_local(location: Location) -> np.ndarray:
    """A whole local file as read-only `[size]` uint8. It holds no file descriptor."""

    def action() -> np.ndarray:
        with pa.memory_map(os.fsencode(location.path)) as file:
            return np.frombuffer(file.read_buffer(), np.uint8)

    return location.retry("read", action)


@functools.lru_cache(maxsize=8192)
def _map_once(file: File) -> np.ndarray:
    return map_local(file.location)


def mapped(file: File, staged_bytes: int) -> np.ndarray:
    """A whole file as read-only `[size]` uint8. A remote one is copied to this node first, once."""
    check_unchanged(file)
    return _map_once(file) if file.location.remote is None else _staged(file, staged_bytes)


def staging_folder() -> str:
    folder = os.environ.get("RAYDATA_LOADERS_STAGING") or os.path.join(
        tempfile.gettempdir(), f"raydata_loaders-{os.getuid()}"
    )
    Location(folder).retry("write", lambda: os.makedirs(folder, mode=0o700, exist_ok=True))
    return folder


def _staged(file: File, most: int) -> np.ndarray:
    folder = staging_folder()
    key = hashlib.sha256(repr((file.location, file.size, file.mtime)).encode()).hexdigest()[:32]
    copy = Location(os.path.join(folder, f"{key}.staged"))
    with FileLock(os.path.join(folder, f"{key[:2]}.lock")):
        stat = copy.stat()
        if stat is None or stat.size != file.size:
            _evict(folder, most - file.size, key[:2])
            copy.write(lambda: file.location.blocks(0, file.size))
        os.utime(copy.path)
        return map_local(copy)


def _evict(folder: str, room: int, held: str) -> None:
    """Delete the least recently used copies until they fit in `room`. Maps of them stay valid."""
    copies = Location(folder).files(recursive=False)
    by_age = sorted((stat.mtime, stat.size, name) for name, stat in copies.items() if name.endswith(".staged"))
    used = sum(size for _, size, _ in by_age)
    for _, size, name in by_age:
        if used <= room:
            return
        lock = FileLock(os.path.join(folder, f"{name[:2]}.lock"), timeout=0)
        # A copy whose lock is taken is about to be mapped.
        with contextlib.suppress(TimeoutError), contextlib.nullcontext() if name[:2] == held else lock:
            Location(os.path.join(folder, name)).delete()
            used -= size


def read_ranges(file: File, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    """The (offset, size) `spans` of a remote file, end to end, as uint8."""
    check_unchanged(file)
    location = file.location
    with location.retry("read", location.open) as source, ThreadPoolExecutor(_THREADS) as pool:

        def fetch(span: tuple[int, int]) -> bytes:
            data = source.read_at(span[1], span[0]) if span[1] else b""
            if len(data) != span[1]:
                raise OSError(f"got {len(data):,} of {span[1]:,} bytes")
            return data

        return np.frombuffer(b"".join(pool.map(lambda s: location.retry("read", lambda: fetch(s)), spans)), np.uint8)


@contextlib.contextmanager
def local_copy(file: File) -> Iterator[str]:
    """A local path to `file`, for libraries that want one. A remote file is fetched for the while."""
    if file.location.remote is None:
        file.location.read(0, 1)  # A file that cannot be opened is an I/O error, not bad data.
        yield file.location.path
        return
    with tempfile.TemporaryDirectory(dir=staging_folder()) as folder:
        copy = Location(os.path.join(folder, f"copy{file.suffix}"))
        copy.write(lambda: file.location.blocks(0, file.size))
        yield copy.path
