"""A file, or a stretch of one, as a seekable stream, for other libraries' parsers."""

from __future__ import annotations

import contextlib
import io
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO

from raydata_loaders.errors import StorageError
from raydata_loaders.files.listing import File
from raydata_loaders.files.location import Location, held_from
from raydata_loaders.files.requests import Traffic

_REQUEST_BYTES = 1 << 19
_KEPT = 3


class Stretch(io.RawIOBase):
    """`size` bytes of `file` from `offset` on, such as a member of an archive, or else all of it.

    It reads at least `ahead` bytes at a time and keeps the last few of those. C libraries swallow errors from their
    read callbacks, so `readinto` keeps one in `failure` for later.
    """

    def __init__(self, file: File, offset: int = 0, size: int | None = None, ahead: int = _REQUEST_BYTES) -> None:
        self.file, self.offset, self.size, self.ahead = file, offset, file.size if size is None else size, ahead
        self.traffic = Traffic()
        self.failure: StorageError | None = None
        self._at, self._kept = 0, deque[tuple[int, memoryview]](maxlen=_KEPT)

    @property
    def path(self) -> str | None:
        """For a library that is faster with one: the local path of a file that is this and no more."""
        location = self.file.location
        return None if location.remote or location.held or self.size != self.file.size else location.path

    def _at_hand(self, at: int, size: int) -> memoryview:
        return held_from((*self._kept, *self.file.location.held), self.offset + at, size)

    def _some(self, at: int, size: int) -> memoryview:
        if not (data := self._at_hand(at, size)):
            fetched = self.file.location.get(self.offset + at, min(max(size, self.ahead), self.size - at))
            self._kept.appendleft((self.offset + at, data := memoryview(fetched).cast("B")))
            self.traffic.add(Traffic(1, len(data)))
        return data[:size]

    def keep(self, at: int, size: int) -> None:
        """Fetch these bytes now, in one request."""
        if size > len(data := self._at_hand(at, size := min(size, self.size - at))):
            self._some(at + len(data), size - len(data))

    def get(self, at: int = 0, size: int | None = None) -> bytes:
        """Up to `size` bytes from `at` on."""
        parts, stop = [], self.size if size is None else min(self.size, at + size)
        while at < stop and (data := self._some(at, stop - at)):
            parts.append(data)
            at += len(data)
        return b"".join(parts)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self.size)[whence])
        return self._at

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self._at)) or b""

    def readinto(self, buffer: Any) -> int:
        done, wanted = 0, min(len(buffer), self.size - self._at)
        try:
            while done < wanted and not self.failure and (data := self._some(self._at + done, wanted - done)):
                buffer[done : done + len(data)] = data
                done += len(data)
        except StorageError as error:
            self.failure = error
        self._at += done
        return done

    @contextlib.contextmanager
    def parsed(self) -> Iterator[Stretch]:
        """Itself, from the top. If reading it fails, that error replaces whatever the parser made of it."""
        self._at = 0
        try:
            yield self
        finally:
            if self.failure:
                raise self.failure


def in_memory(data: Any, name: str) -> Stretch:
    return Stretch(File(Location(name), name, len(data), 0).holding([(0, data)]))


@contextlib.contextmanager
def open_binary(file: File) -> Iterator[BinaryIO]:
    """`file`, seekable. If reading it fails, that error replaces whatever the parser made of it."""
    if file.location.remote is None:
        with file.location.retry("read", lambda: open(file.location.path, "rb")) as stream:
            yield stream
        return
    with Stretch(file).parsed() as raw:
        yield io.BufferedReader(raw)
