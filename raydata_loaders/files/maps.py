"""Memory maps of local files, and noticing that a file has changed."""

from __future__ import annotations

import functools
import os
import random
import time
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from raydata_loaders.errors import StorageError
from raydata_loaders.files import memory
from raydata_loaders.files.listing import File
from raydata_loaders.files.location import Location, Stat

MOST_MAPS = 30_000  # Linux allows a process 65,530 by default.

_NETWORK_TYPES = ("nfs", "cifs", "smb", "lustre", "ceph", "gpfs", "beegfs", "wekafs", "fuse.")
_LOOK_SECONDS = 0.05
_LOOK_SHARE = 0.01
_REQUEST_SECONDS = 0.025
_chance = random.Random()

_maps: weakref.WeakValueDictionary[tuple[str, Stat], np.ndarray] = weakref.WeakValueDictionary()


def check_unchanged(file: File) -> Stat:
    stat = file.location.stat()
    if stat is None:
        raise file.location.gone()
    # A local file's mark also moves with its permissions and differs between copies, so it only keys the cache.
    if not (stat if file.location.remote else stat._replace(mark=0)).fits(file.stat):
        raise file.location.changed()
    return stat


def check_if_local(file: File) -> None:
    """For a file that is about to be read. Reading a remote one checks its version."""
    if file.location.remote is None:
        check_unchanged(file)


@functools.lru_cache(maxsize=256)
def _is_on_network(folder: str) -> bool:
    """By the type of the innermost mount that holds it."""
    try:
        with open("/proc/self/mounts", errors="surrogateescape") as file:
            mounts = [line.split()[1:3] for line in file]
    except OSError:
        return False
    inside = os.path.join(os.path.realpath(folder), "").replace(" ", "\\040")
    types = {len(point): kind for point, kind in mounts if inside.startswith(os.path.join(point, ""))}
    return bool(types) and types[max(types)].startswith(_NETWORK_TYPES)


def is_far(location: Location) -> bool:
    """Whether its bytes come over a network, so that a node should not read more of them than it needs."""
    return location.remote is not None or _is_on_network(location.parent.path)


def map_local(path: str) -> np.ndarray:
    """A whole local file as read-only `[size]` uint8. It holds no file descriptor."""
    return Location(path).retry("read", lambda: memory.map_file(path))


def map_for_gathering(location: Location, stat: Stat) -> np.ndarray | None:
    """As `map_local`, without read-ahead, and once in a process. None if that has too many maps already."""
    mapped = _maps.get((location.path, stat))
    if mapped is None and len(_maps) < MOST_MAPS:
        mapped = _maps[location.path, stat] = map_local(location.path)
        if len(mapped) != stat.size:
            raise StorageError(f"{location}: the file changed while it was opened. Make the loader again.")
        memory.no_read_ahead(mapped)
    return mapped


def any_cut_short(maps: Sequence[np.ndarray]) -> bool:
    """Whether a file has lost the end of its map, so that reading that would kill the process."""
    return not memory.can_read(np.array([memory.address(mapped) + mapped.nbytes - 1 for mapped in maps]))


class Watch:
    """Limits the time spent checking whether files changed, to about a hundredth of all time."""

    def __init__(self) -> None:
        self._credit, self._at = _LOOK_SECONDS, time.monotonic()

    def some(self, numbers: np.ndarray) -> Iterator[int]:
        """Some of `numbers`, while there is time. What the caller takes over each is charged."""
        now = time.monotonic()
        self._credit = min(_LOOK_SECONDS, self._credit + _LOOK_SHARE * (now - self._at))
        first = _chance.randrange(len(numbers)) if len(numbers) else 0
        for count in range(len(numbers)):
            if time.monotonic() - now >= self._credit:
                break
            yield int(numbers[count - first])
        self._at = time.monotonic()
        self._credit -= self._at - now

    def one(self, numbers: np.ndarray) -> int | None:
        """One of `numbers` if there is time, for a caller who then sends a request and does not wait for it."""
        number = next(self.some(numbers), None)
        if number is not None:
            self._at = time.monotonic()
            self._credit = -_REQUEST_SECONDS
        return number
