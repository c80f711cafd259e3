"""Dividing samples into buckets of similar length, by parts and so in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raydata_loaders.arrays import bounds
from raydata_loaders.plan.external_sort import Columns, Sorted

_SHORTEST_SHARE = 0.95
_LENGTH_BITS = 32


class Buckets(NamedTuple):
    """Bucket b has `sizes[b]` samples, `rows[b]` to a batch or else `batch_size`. No batch mixes buckets.

    `order` lists the samples bucket by bucket. None means that they are in that order already.
    """

    order: np.ndarray | None
    sizes: np.ndarray
    rows: np.ndarray | None


class Divided(NamedTuple):
    """As `Buckets`, with the `order` a part at a time."""

    order: Callable[[], Iterable[np.ndarray]]
    sizes: np.ndarray
    rows: np.ndarray | None

    def whole(self) -> Buckets:
        return Buckets(np.concatenate([np.zeros(0, np.int64), *self.order()]), self.sizes, self.rows)


class _Histogram:
    """The distinct first `values` of all chunks that have passed, sorted, and their `counts`."""

    def __init__(self) -> None:
        self.values = self.counts = np.zeros(0, np.int64)

    def passing(self, chunks: Iterable[Columns]) -> Iterator[Columns]:
        for chunk in chunks:
            values, counts = np.unique(chunk[0], return_counts=True)
            merged = np.union1d(self.values, values)
            totals = np.zeros(len(merged), np.int64)
            totals[merged.searchsorted(self.values)] = self.counts
            totals[merged.searchsorted(values)] += counts
            self.values, self.counts = merged, totals
            yield chunk


def _with_buckets(chunks: Iterable[Columns], sizes: np.ndarray) -> Iterator[tuple[np.ndarray, Columns]]:
    """Each chunk, and the bucket of each of its rows."""
    edges, start = bounds(sizes), 0
    for chunk in chunks:
        stop = start + len(chunk[0])
        yield np.repeat(np.arange(len(sizes)), np.diff(edges.clip(start, stop))), chunk
        start = stop


def _cut(sizes: np.ndarray, rule: int | Sequence[int], histogram: _Histogram) -> np.ndarray:
    edges = bounds(sizes)
    if isinstance(rule, int):
        cuts = [
            np.arange(start, stop, -((start - stop) // rule)) for start, stop in zip(edges, edges[1:], strict=False)
        ]
    else:
        longest = np.array([min(bound, (1 << _LENGTH_BITS) - 1) for bound in rule], np.int64)
        keys = (np.arange(len(sizes))[:, None] << _LENGTH_BITS | longest).reshape(-1)
        cuts = [bounds(histogram.counts)[histogram.values.searchsorted(keys, side="right")]]
    return np.diff(np.unique(np.concatenate([edges, *cuts])))


def by_structure(chunks: Iterable[Columns], count: int, structure: Sequence[int | Sequence[int]]) -> Divided:
    """For each key's lengths in turn, sort each bucket and divide it. A chunk has those lengths, and then the samples.

    An int k cuts chunks of ceil(n / k) samples. A list gives inclusive upper bounds, and an overflow bucket.
    Equal lengths stay in the given order.
    """
    sizes = np.array([count])
    for rule in structure:
        histogram = _Histogram()
        keyed = ([bucket << _LENGTH_BITS | chunk[0], *chunk[1:]] for bucket, chunk in _with_buckets(chunks, sizes))
        ordered = Sorted(histogram.passing(keyed))
        chunks = (chunk[1:] for chunk in ordered)
        sizes = _cut(sizes, rule, histogram)
    return Divided(lambda: (chunk[1] for chunk in ordered), sizes, None)


def by_budget_in_parts(chunks: Iterable[Columns], budget: int) -> Divided:
    """Buckets whose rows times longest length is at most `budget`, which no length may exceed.

    From the longest sample down, a bucket takes those within 5% of its longest, and then enough more to
    fill its last batch. So padding stays low, and only the shortest bucket has a short batch.
    A chunk has lengths and samples. Equal lengths stay in the given order.
    """
    histogram = _Histogram()
    ordered = Sorted(histogram.passing(chunks))
    lengths, edges = histogram.values, bounds(histogram.counts)
    sizes, rows = [], []
    end = int(edges[-1])
    while end:
        longest = int(lengths[edges.searchsorted(end) - 1])
        rows.append(budget // max(longest, 1))
        alike = end - int(edges[lengths.searchsorted(int(np.ceil(longest * _SHORTEST_SHARE)))])
        sizes.append(min(end, -(-alike // rows[-1]) * rows[-1]))
        end -= sizes[-1]
    return Divided(lambda: (chunk[1] for chunk in ordered), np.array(sizes[::-1]), np.array(rows[::-1]))


def by_budget(lengths: np.ndarray, budget: int) -> Buckets:
    return by_budget_in_parts([(lengths, np.arange(len(lengths)))], budget).whole()


def sort_each(members: Iterable[np.ndarray], sizes: np.ndarray, limit: int) -> Iterator[np.ndarray]:
    """The members of each bucket in ascending order. All are below `limit`."""
    keyed = ([bucket * limit + chunk[0]] for bucket, chunk in _with_buckets(([chunk] for chunk in members), sizes))
    return (chunk[0] % limit for chunk in Sorted(keyed))
