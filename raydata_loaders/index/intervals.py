"""Finding the file or part that each of many shuffled samples lies in."""

from __future__ import annotations

import functools

import numpy as np

_FEW = 1024
_MOST_CELLS = 1 << 18


class Intervals:
    """Interval i has the numbers from `starts[i]` up to the next start, and may be empty.

    A binary search for random numbers mispredicts a branch at every level, and among thousands of files it costs half
    as much as copying the row. So a coarse table answers first, and only the numbers that it gets wrong are searched.
    """

    def __init__(self, starts: np.ndarray) -> None:
        self._starts = starts
        self._shift = (int(starts[-1]) // min(32 * len(starts), _MOST_CELLS)).bit_length()

    def _search(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, numbers, side="right") - 1

    @functools.cached_property
    def _cells(self) -> np.ndarray:
        """The interval of each cell's first number."""
        return self._search(np.arange((int(self._starts[-1]) >> self._shift) + 1) << self._shift)

    def of(self, numbers: np.ndarray) -> np.ndarray:
        if np.size(numbers) < _FEW or not isinstance(self._starts, np.ndarray):  # The table would fetch all pages.
            return self._search(numbers)
        found = self._cells.take(numbers >> self._shift, mode="clip")
        wrong = self._starts.take(found + 1, mode="clip") <= numbers
        found[wrong] = self._search(numbers[wrong])
        return found
