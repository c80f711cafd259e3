"""A stable sort of more rows than memory holds: sorted runs wait in temporary files, and are merged by parts."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np

from raydata_loaders.files.spool import Spool

PART = 1 << 21  # About so many rows are in memory at once.

_MARKS_IN_A_PART = 1 << 10

# Arrays of one length. The first is the key.
Columns = Sequence[np.ndarray]


def parts(count: int) -> list[slice]:
    return [slice(start, min(count, start + PART)) for start in range(0, count, PART)]


def _sorted(columns: Columns) -> list[np.ndarray]:
    keys = columns[0]
    narrow = keys.dtype.kind in "iu" and len(keys) and keys.min() >= 0 and keys.max() < 1 << 16
    order = np.argsort(keys.astype(np.uint16) if narrow else keys, kind="stable")  # 16 bits sort by radix.
    return [column[order] for column in columns]


class Sorted:
    """It takes all of `chunks` at once, and yields their rows by key, a part at a time. Equal keys keep their order."""

    def __init__(self, chunks: Iterable[Columns]) -> None:
        self._only: list[np.ndarray] | None = None  # A single run needs no file.
        self._columns: list[Spool] = []
        self._edges = [0]
        self._marks: list[np.ndarray] = []  # of each run, the key of every `_step`th row
        self._step = max(1, PART // _MARKS_IN_A_PART)
        for chunk in chunks:
            if self._only is not None:
                self._spool(self._only)
            self._only = _sorted(chunk)
        if self._columns and self._only is not None:
            self._spool(self._only)
            self._only = None

    def _spool(self, run: Columns) -> None:
        self._columns = self._columns or [Spool(values.dtype) for values in run]
        for column, values in zip(self._columns, run, strict=True):
            column.append(values)
        self._edges.append(self._edges[-1] + len(run[0]))
        self._marks.append(run[0][:: self._step].copy())

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        if not self._columns:
            yield from [self._only] if self._only else []
            return
        keys = np.concatenate(self._marks)
        runs = np.repeat(np.arange(len(self._marks)), [len(marks) for marks in self._marks])
        rows = np.concatenate([np.arange(start, stop, self._step) for start, stop in itertools.pairwise(self._edges)])
        starts = self._edges[:-1]
        for mark in [*np.argsort(keys, kind="stable")[_MARKS_IN_A_PART::_MARKS_IN_A_PART].tolist(), None]:
            stops = self._edges[1:] if mark is None else self._before(keys[mark], int(runs[mark]), int(rows[mark]))
            spans = list(map(slice, starts, stops))
            yield _sorted([np.concatenate([column[span] for span in spans]) for column in self._columns])
            starts = stops

    def _before(self, key: np.generic, own_run: int, row: int) -> list[int]:
        """In each run, where the rows end that come before this one."""
        stops = []
        for run, (start, stop) in enumerate(itertools.pairwise(self._edges)):
            side: Literal["left", "right"] = "right" if run < own_run else "left"
            start += self._step * max(0, int(self._marks[run].searchsorted(key, side)) - 1)
            near = self._columns[0][start : min(stop, start + self._step)]
            stops.append(row if run == own_run else start + int(near.searchsorted(key, side)))
        return stops
