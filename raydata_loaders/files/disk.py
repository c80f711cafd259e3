"""A node's folder for copies, which all of its processes share. It leaves a fifth of the disk free."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator

from raydata_loaders.errors import StorageError
from raydata_loaders.files.location import Location
from raydata_loaders.files.private_folders import make_private, own_temporary_folder

COPY = ".staged"
PARTIAL = ".download"  # a folder
NOTE = ".checked"  # An empty file, whose time says when another was found sound.
NOTE_SECONDS = 24 * 3600

_FREE_SHARE = 0.2  # Kubernetes evicts pods well before a disk is full.

_claims: list[str] = []  # A process does not see its own locks.


def staging_folder() -> Location:
    if chosen := os.environ.get("RAYDATA_LOADERS_STAGING"):
        make_private(Location(chosen))
        return Location(chosen)
    default = os.path.join(tempfile.gettempdir(), f"raydata_loaders-{os.getuid()}")
    return own_temporary_folder(default, "RAYDATA_LOADERS_STAGING")


def spare_bytes(folder: Location) -> int:
    usage = shutil.disk_usage(folder.path)
    return usage.free - int(_FREE_SHARE * usage.total)


def _copies(folder: Location) -> dict[str, os.stat_result]:
    """The least recently used come first."""
    found = {}
    for name in os.listdir(folder.path):
        if name.endswith(COPY):
            with contextlib.suppress(FileNotFoundError):
                found[name] = os.stat((folder / name).path)
    return dict(sorted(found.items(), key=lambda item: item[1].st_mtime))


def _disk_room(folder: Location) -> int:
    """What all copies together may take. One that is still being filled has fewer blocks than bytes."""
    return spare_bytes(folder) + sum(min(512 * stat.st_blocks, stat.st_size) for stat in _copies(folder).values())


def could_hold(size: int, most: int) -> bool:
    """Whether this node has room for `size` bytes, if other copies give way. All together may take `most`."""
    try:
        return size <= most and (size <= spare_bytes(folder := staging_folder()) or size <= _disk_room(folder))
    except (OSError, StorageError):
        return False


@functools.cache
def _lock_file(path: str, inode: int) -> int:
    """It stays open, since closing any descriptor of a file ends all of the process's locks on it."""
    return os.open(path, os.O_RDWR)


def _lock(entry: Location, how: int) -> bool:
    """Lock the byte that stands for `entry` in one file, so that any number of copies cost one descriptor."""
    path = (entry.parent / ".claims").path
    try:
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666))
        fcntl.lockf(_lock_file(path, os.stat(path).st_ino), how, 1, zlib.crc32(entry.name.encode()))
    except OSError as error:  # Where there are no locks, nothing counts as locked.
        return not isinstance(error, BlockingIOError | PermissionError)
    return True


@contextlib.contextmanager
def claimed(entry: Location) -> Iterator[None]:
    """Keeps a copy or a download from being deleted. A process that dies gives up its claims."""
    _claims.append(entry.path)
    try:
        _lock(entry, fcntl.LOCK_SH)
        yield
    finally:
        _claims.remove(entry.path)
        if entry.path not in _claims:
            _lock(entry, fcntl.LOCK_UN)


def _delete_unclaimed(entry: Location) -> bool:
    if entry.path in _claims or not _lock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
        return False
    try:
        shutil.rmtree(entry.path, ignore_errors=True) if entry.name.endswith(PARTIAL) else entry.delete()
    finally:
        _lock(entry, fcntl.LOCK_UN)
    return True


def make_room(folder: Location, size: int, most: int) -> bool:
    """Whether `size` more bytes fit, once the least recently used copies are gone. All together may take `most`.

    It also deletes the downloads that killed processes left, and old notes.
    """
    for name in os.listdir(folder.path):
        if name.endswith(PARTIAL):
            _delete_unclaimed(folder / name)
        elif name.endswith(NOTE) and (note := (folder / name).stat()) and note.mtime / 1e9 + NOTE_SECONDS < time.time():
            (folder / name).delete()
    copies = _copies(folder)
    excess = size + sum(stat.st_size for stat in copies.values()) - min(most, _disk_room(folder))
    for name, stat in copies.items():
        if excess > 0 and _delete_unclaimed(folder / name):
            excess -= stat.st_size
    return excess <= 0
