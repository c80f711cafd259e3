"""Best-fit rows that lie side by side in a store.

A **group** is the documents that end in one row, and they have adjacent slots. Its rows are the full rows of each
document in turn, and then the row that their ends share. Groups lie in a random order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from raydata_loaders.arrays import bounds, ranges
from raydata_loaders.plan.packing import Pieces

# In the store's index, by slot: the rows so far, and for the last document of a group how many the group has.
ROW_ENDS = "sample/#rows"
GROUPS = "sample/#group"


def grouped(pieces: Pieces, lengths: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The groups of some rows: their documents, and for each its rows and its entry in `GROUPS`.

    `lengths` has the length of each piece's document. Long documents come first, so that most rows lie in one piece.
    """
    last = np.flatnonzero(pieces.skips + pieces.lengths == lengths)
    row = np.repeat(np.arange(len(pieces.counts)), pieces.counts)[last]
    last = last[np.lexsort((-pieces.skips[last], row))]
    counts = np.unique(row, return_counts=True)[1]
    sizes = np.zeros(len(last), np.int64)
    sizes[counts.cumsum() - 1] = counts
    return pieces.documents[last], pieces.skips[last] // seq_len + (sizes > 0), sizes


def stored_pieces(
    arrays: Mapping[str, np.ndarray], rows: np.ndarray, seq_len: int, lengths_of: Callable[[np.ndarray], np.ndarray]
) -> Pieces:
    """Those of `rows`, with slots for documents. `lengths_of` gives the lengths of the documents in some slots."""
    found = arrays[ROW_ENDS].searchsorted(rows, side="right")
    sizes = arrays[GROUPS][found].astype(np.int64)
    to_end = arrays[ROW_ENDS][found] - rows
    shared = (sizes > 0) & (to_end == 1)
    counts = np.where(shared, sizes, 1)
    slots = ranges(found - counts + 1, counts)
    lengths = lengths_of(slots)
    full_rows = (lengths - 1) // seq_len
    full_rows[bounds(counts)[:-1]] -= np.where(shared, 0, to_end - (sizes > 0))
    skips = full_rows * seq_len
    return Pieces(counts, slots, skips, np.minimum(lengths - skips, seq_len))
