"""Dividing samples into buckets of similar length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydata_loaders.arrays import bounds

_SHORTEST_SHARE = 0.95


class Buckets(NamedTuple):
    """Bucket b has `sizes[b]` samples, `rows[b]` to a batch or else `batch_size`. No batch mixes buckets.

    `order` lists the samples bucket by bucket. None means that they are in that order already.
    """

    order: np.ndarray | None
    sizes: np.ndarray
    rows: np.ndarray | None


def by_structure(lengths: Sequence[np.ndarray], structure: Sequence[int | Sequence[int]], order: np.ndarray) -> Buckets:
    """For each key's `lengths` in turn, sort each bucket and divide it.

    An int k cuts chunks of ceil(n / k) samples. A list gives inclusive upper bounds, and an overflow bucket.
    Equal lengths stay in the given `order`.
    """
    buckets = [order]
    for length, rule in zip(lengths, structure, strict=True):
        divided = []
        for bucket in buckets:
            bucket = bucket[np.argsort(length[bucket], kind="stable")]
            if isinstance(rule, int):
                chunk = -(-len(bucket) // rule)
                cuts = np.arange(chunk, len(bucket), chunk)
            else:
                cuts = np.searchsorted(length[bucket], rule, side="right")
            divided += [piece for piece in np.split(bucket, cuts) if len(piece)]
        buckets = divided
    return Buckets(np.concatenate(buckets), np.array([len(bucket) for bucket in buckets]), None)


def by_budget(lengths: np.ndarray, budget: int, order: np.ndarray | None = None) -> Buckets:
    """Buckets whose rows times longest length is at most `budget`, which no length may exceed.

    From the longest sample down, a bucket takes those within 5% of its longest, and then enough more to
    fill its last batch. So padding stays low, and only the shortest bucket has a short batch.
    Equal lengths stay in any given `order`.
    """
    order = np.argsort(lengths, kind="stable") if order is None else order[np.argsort(lengths[order], kind="stable")]
    ordered = lengths[order]
    sizes, rows = [], []
    end = len(order)
    while end:
        longest = int(ordered[end - 1])
        rows.append(budget // max(longest, 1))
        alike = end - int(np.searchsorted(ordered, ordered.dtype.type(np.ceil(longest * _SHORTEST_SHARE))))
        sizes.append(min(end, -(-alike // rows[-1]) * rows[-1]))
        end -= sizes[-1]
    return Buckets(order, np.array(sizes[::-1]), np.array(rows[::-1]))


def sort_each(members: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([np.sort(bucket) for bucket in np.split(members, bounds(sizes)[1:-1])])
