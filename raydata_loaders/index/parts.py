"""Where stored arrays lie in their files."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import Coding
from raydata_loaders.files.listing import File
from raydata_loaders.files.location import Stat


class FileRef(NamedTuple):
    """A file as it was when indexed, named relative to the cache folder or else to the data's base.

    The cache notes the CRC-32 of what it writes.
    """

    name: str
    size: int
    mtime: int = 0
    mark: int = 0
    cached: bool = False
    checksum: int | None = None

    @classmethod
    def of(cls, file: File) -> FileRef:
        return cls(file.name, *file.stat)

    @property
    def stat(self) -> Stat:
        return Stat(self.size, self.mtime, self.mark)


class Span(NamedTuple):
    """An array that lies in a file, in C order. With a `stride`, each `group` rows begin that far after the last.

    `checksum` is the CRC-32 of a part of a file in the cache.
    """

    file: FileRef
    offset: int
    dtype: str
    shape: tuple[int, ...]
    group: int = 1
    stride: int = 0
    checksum: int | None = None

    @classmethod
    def parse(cls, value: Sequence[Any]) -> Span:
        return cls(FileRef(*value[0]), value[1], value[2], tuple(value[3]), *value[4:])

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes


class Checks(NamedTuple):
    """Bytes `start` to `stop` of a file have a CRC-32 for each `piece` bytes.

    Each piece holds its own at `mark`, seeded by `key`. With no mark they are in a table: the array `table`, or
    else the store's index.
    """

    start: int
    stop: int
    piece: int
    mark: int = -1
    key: int = 0
    table: Span | None = None


class Stored(NamedTuple):
    """One key of a part. If it is `ragged`, `offsets` `[rows + 1]` or else the store's index has its samples' ends."""

    values: Span
    coding: Coding
    ragged: bool = False
    offsets: Span | None = None
    checks: Checks | None = None

    @classmethod
    def parse(cls, value: Sequence[Any]) -> Stored:
        span, (dtype, codec, shape), ragged, offsets, checks = value
        checks = checks and Checks(*checks)._replace(table=checks[-1] and Span.parse(checks[-1]))
        return cls(
            Span.parse(span), Coding(dtype, codec, tuple(shape)), ragged, offsets and Span.parse(offsets), checks
        )


class Part(NamedTuple):
    """A run of consecutive stored samples."""

    rows: int
    columns: dict[str, Stored]

    @classmethod
    def parse(cls, value: Sequence[Any]) -> Part:
        return cls(value[0], {name: Stored.parse(stored) for name, stored in value[1].items()})
