"""From the pieces of packed rows to the columns that a language model takes, in their narrow form."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from raydata_loaders import buffers
from raydata_loaders.arrays import NO_LABEL, Coding, Column, bounds, counts_within, ranges
from raydata_loaders.index.reader import BadRows, Read
from raydata_loaders.kinds.tokens.reader import Tokens

_PLAIN, _LABELS = Coding("int64"), Coding("int64", "labels")

# As `TokenReader.tokens`, for the pieces of the rows: it gets `to`, `size` and `padding`.
Fill = Callable[[np.ndarray, int, np.ndarray], Tokens]

# One of the functions below, which lay out the pieces: it gets `counts`, `lengths`, `seq_len`, `sizes` and `valid`.
Form = Callable[[Fill, np.ndarray, np.ndarray, int, np.ndarray, np.ndarray], Read]


def _tokens(
    fill: Fill, counts: np.ndarray, to: np.ndarray, size: int, padding: np.ndarray
) -> tuple[np.ndarray, np.ndarray, BadRows]:
    """Flat ids and labels, and the rows that are bad. The labels are coded, so that 0 means none."""
    ids, labelled, bad_pieces = fill(to, size, padding)
    bad: BadRows = {}
    for piece, skipped in bad_pieces.items():
        bad.setdefault(int(bounds(counts).searchsorted(piece, side="right")) - 1, skipped)
    largest = int(ids.max()) - NO_LABEL
    labels = buffers.empty([size], "uint16" if largest < 1 << 16 else "int32" if largest < 1 << 31 else "int64")
    ids = ids.astype(labels.dtype) if ids.itemsize > labels.itemsize else ids
    np.add(ids, -NO_LABEL, out=labels, dtype=labels.dtype, casting="unsafe")
    if labelled is not None:
        labels *= labelled
    labels[to] = labels[padding] = 0
    return ids, labels, bad


def padded(
    fill: Fill, counts: np.ndarray, lengths: np.ndarray, seq_len: int, sizes: np.ndarray, valid: np.ndarray
) -> Read:
    """Rows `[N, seq_len]`. Row r has the next `counts[r]` pieces, which have these `lengths`."""
    rows, firsts, edges = len(counts), bounds(counts), bounds(lengths)
    row_edges, row_starts = edges[firsts], np.arange(0, rows * seq_len, seq_len)
    used, within = row_edges[1:] - row_edges[:-1], edges[:-1] - row_edges[:-1].repeat(counts)
    to = within + row_starts.repeat(counts)
    padding = ranges(row_starts + used, seq_len - used)
    ids, labels, bad = _tokens(fill, counts, to, rows * seq_len, padding)
    ids, labels = ids.reshape(rows, seq_len), labels.reshape(rows, seq_len)
    labels[~valid] = 0
    for row in bad:
        ids[row] = labels[row] = 0
    # The padding counts from 0 too.
    short = np.flatnonzero(used < seq_len)
    owner, place = np.append(to // seq_len, short), np.append(within, used[short])
    firsts = np.zeros((rows, -(-seq_len // 8)), np.uint8)
    np.bitwise_or.at(firsts, (owner, place >> 3), (128 >> (place & 7)).astype(np.uint8))
    positions = Column(firsts, Coding("int64", "positions", (seq_len,)))
    read = Read({"input_ids": Column(ids, _PLAIN), "labels": Column(labels, _LABELS), "position_ids": positions}, bad)
    read.lengths = {"input_ids": used, "labels": used}
    read.count_padding(used, seq_len, sizes)
    return read


def unpacked(
    fill: Fill, counts: np.ndarray, lengths: np.ndarray, seq_len: int, sizes: np.ndarray, valid: np.ndarray
) -> Read:
    """As `padded` for rows of one piece each, which have an `attention_mask` in place of positions."""
    read = padded(fill, counts, lengths, seq_len, sizes, valid)
    del read.columns["position_ids"]
    bits = np.packbits(np.arange(seq_len) < lengths[:, None], axis=1)
    read.columns["attention_mask"] = Column(bits, Coding("int64", "bits", (seq_len,)))
    return read


def flattened(
    fill: Fill, counts: np.ndarray, lengths: np.ndarray, seq_len: int, sizes: np.ndarray, valid: np.ndarray
) -> Read:
    """Each batch as `[1, total]` with no padding, and where its pieces begin, as flash attention takes them."""
    firsts, edges = bounds(counts), bounds(lengths)
    ids, labels, bad = _tokens(fill, counts, edges[:-1], int(edges[-1]), edges[:0])
    row_edges = edges[firsts]
    for row in (*np.flatnonzero(~valid).tolist(), *bad):
        labels[row_edges[row] : row_edges[row + 1]] = 0
    for row in bad:
        ids[row_edges[row] : row_edges[row + 1]] = 0
    positions = counts_within(edges[:-1], int(edges[-1]), seq_len)
    firsts = firsts[bounds(sizes)]
    counts, totals = np.diff(firsts) + 1, np.diff(edges[firsts])
    shapes: list[tuple[int, ...]] = [(1, total) for total in totals.tolist()]
    starts = (edges[ranges(firsts[:-1], counts)] - edges[firsts[:-1]].repeat(counts)).astype(np.int32)
    cumulative = Column.flat(starts, [(count,) for count in counts.tolist()])
    longest = Column.numbers(np.maximum.reduceat(lengths, firsts[:-1]))
    columns = {
        "input_ids": Column(ids, _PLAIN, shapes),
        "labels": Column(labels, _LABELS, shapes),
        "position_ids": Column(positions, _PLAIN, shapes),
        "cu_seq_lens_q": cumulative,
        "cu_seq_lens_k": cumulative,
        "max_length_q": longest,
        "max_length_k": longest,
    }
    return Read(columns, bad, totals, totals, flat_lengths=np.diff(row_edges))
