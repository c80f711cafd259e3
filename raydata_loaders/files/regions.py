"""Regions: the stretches of files that hold samples, and checking bytes against their checksums."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import ranges
from raydata_loaders.files import memory
from raydata_loaders.files.listing import File

MARK_BYTES = 8  # A checksum inside a piece is written as hexadecimal digits.

REGION = np.dtype(
    [
        ("file", "<i8"),
        ("start", "<i8"),
        ("stop", "<i8"),
        ("remote", "<i8"),
        ("piece", "<i8"),  # The bytes that one CRC-32 covers, counted from `start`. 0 means no checksums.
        ("first", "<i8"),  # The number of its first piece, among those of all regions
        ("mark", "<i8"),  # Where each piece has its own checksum, of the bytes after it, or else -1
        ("key", "<i8"),  # With a mark, what `piece_seeds` takes. Else where its checksums begin in the table.
    ]
)

_REMEMBERED_PIECES = 1 << 28
_DIGITS = np.zeros(256, np.int64)
_DIGITS[np.frombuffer(b"0123456789abcdef", np.uint8)] = np.arange(1, 17)


def piece_seeds(key: Any, offsets: np.ndarray) -> np.ndarray:
    """A checksum starts from the shard's key and the piece's offset, so that a sound piece from elsewhere fails."""
    return (key + offsets) & 0xFFFFFFFF


def checksums(data: Any, piece: int) -> np.ndarray:
    """The CRC-32 of each `piece` bytes of `data`: uint32."""
    view = memoryview(data).cast("B")
    return np.array([crc32(view[at : at + piece]) for at in range(0, len(view), piece)], np.uint32)


def count_pieces(rows: np.ndarray) -> np.ndarray:
    return -((rows["start"] - rows["stop"]) // np.maximum(rows["piece"], 1)) * (rows["piece"] > 0)


@dataclass(frozen=True)
class Regions:
    """`rows` `[regions]` has the dtype `REGION`, and `file` gives the file of that number."""

    rows: np.ndarray
    table: np.ndarray
    file: Callable[[int], File]

    def file_of(self, region: int) -> File:
        return self.file(int(self.rows["file"][region]))

    def whole_pieces(self, regions: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ranges, widened to what can be checked."""
        start, piece = self.rows["start"][regions], np.maximum(self.rows["piece"][regions], 1)
        return low - (low - start) % piece, np.minimum(high + (start - high) % piece, self.rows["stop"][regions])

    def pieces(self, regions: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each piece that a range touches: which range that is, and the piece's number in its region."""
        start, piece = self.rows["start"][regions], self.rows["piece"][regions]
        size = np.maximum(piece, 1)
        first = (low - start) // size
        counts = ((high - start - 1) // size - first + 1) * ((piece > 0) & (high > low))
        if (counts == 1).all():
            return np.arange(len(counts)), first
        return np.repeat(np.arange(len(counts)), counts), ranges(first, counts)

    def fetch_checksums(self, regions: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        """If the table is read by pages, have those of these ranges at hand."""
        if not isinstance(self.table, np.ndarray):
            owners, numbers = self.pieces(regions, low, high)
            rows = self.rows[regions[owners]]
            self.table[(rows["key"] + numbers)[rows["mark"] < 0]]

    def checksums_match(self, regions: np.ndarray, numbers: np.ndarray, bases: np.ndarray) -> np.ndarray:
        """Whether each piece fits its checksum. `bases` has the address that offset 0 of its file would have."""
        rows = self.rows[regions]
        offsets = rows["start"] + numbers * rows["piece"]
        starts, stops = bases + offsets, bases + np.minimum(offsets + rows["piece"], rows["stop"])
        marked = rows["mark"] >= 0
        expected, seeds = np.zeros(len(rows), np.int64), piece_seeds(rows["key"], offsets) * marked
        expected[~marked] = self.table[(rows["key"] + numbers)[~marked]]
        if marked.any():
            digits = _DIGITS[memory.InMemory((starts + rows["mark"])[marked]).rows(MARK_BYTES)] - 1
            expected[marked] = np.where(digits.min(axis=1) < 0, -1, digits @ 16 ** np.arange(MARK_BYTES)[::-1])
            starts = starts + (rows["mark"] + MARK_BYTES) * marked
        low = int(starts.min())
        spans = zip((starts - low).tolist(), (stops - low).tolist(), seeds.tolist(), strict=True)
        with memory.view(low, int(stops.max()) - low) as space:
            return np.array([crc32(space[start:stop], seed) for start, stop, seed in spans]) == expected


class Checker:
    """Checks the pieces of mapped regions, each once."""

    def __init__(self, regions: Regions) -> None:
        self._regions = regions
        self._left = count_pieces(regions.rows)
        pieces = int(self._left.sum())
        # Untouched pages of zeros take no memory.
        self._checked = np.zeros(pieces, bool) if pieces <= _REMEMBERED_PIECES else None
        self._turn = threading.Lock()

    def forget(self, region: int) -> None:
        row = self._regions.rows[region]
        self._left[region] = count_pieces(row)
        if self._checked is not None:
            self._checked[row["first"] : row["first"] + self._left[region]] = False

    def unsound(self, regions: np.ndarray, low: np.ndarray, high: np.ndarray, bases: np.ndarray) -> np.ndarray:
        """The places of the ranges that fail. `bases` has the address that offset 0 of each one's file would have."""
        due = np.flatnonzero(self._left[regions])
        if not len(due):
            return due
        owners, numbers = self._regions.pieces(regions[due], low[due], high[due])
        owners = due[owners]
        pieces = self._regions.rows["first"][regions[owners]] + numbers
        new = np.arange(len(pieces)) if self._checked is None else np.flatnonzero(~self._checked[pieces])
        if not len(new):
            return new
        distinct, first = np.unique(pieces[new], return_index=True)
        at = owners[new[first]]
        sound = self._regions.checksums_match(regions[at], numbers[new[first]], bases[at])
        if self._checked is not None and self._turn.acquire(blocking=False):  # No two threads may count one piece.
            try:
                fresh = sound & ~self._checked[distinct]
                self._checked[distinct[fresh]] = True
                np.subtract.at(self._left, regions[at[fresh]], 1)
            finally:
                self._turn.release()
        return owners[:0] if sound.all() else owners[np.isin(pieces, distinct[~sound])]
