"""Joining nearby byte ranges into fewer requests."""

from __future__ import annotations

import numpy as np

from raydata_loaders.arrays import bounds


def join_ranges(
    regions: np.ndarray, low: np.ndarray, high: np.ndarray, bases: np.ndarray | int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Join the ranges of a region that touch, and bridge its smallest gaps while that adds under a tenth to the bytes.

    Returns which joined range holds each given one, and the region, first and last offset of each, plus `bases`.
    """
    order = np.lexsort((low, regions))
    regions, low, high = regions[order], (low + bases)[order], (high + bases)[order]
    same = regions[1:] == regions[:-1]
    # A running maximum within each region: the ranges are laid on one line, region after region.
    starts = np.flatnonzero(np.concatenate([[True], ~same]))
    counts = np.diff([*starts, len(low)])
    edges = bounds(np.maximum.reduceat(high, starts) - low[starts])
    shift = np.repeat(edges[:-1] - low[starts], counts)
    reach = np.maximum.accumulate(high + shift) - shift
    gaps = np.maximum(low[1:] - reach[:-1], 0)[same]
    by_size, bridged = np.argsort(gaps, kind="stable"), np.zeros(len(gaps), bool)
    wanted = edges[-1] - gaps.sum()
    bridged[by_size] = np.cumsum(gaps[by_size]) * 10 <= wanted
    opens = np.ones(len(low), bool)
    opens[1:][same] = ~bridged
    joined = np.empty(len(low), np.int64)
    joined[order] = np.cumsum(opens) - 1
    return joined, regions[opens], low[opens], reach[np.concatenate([opens[1:], [True]])]
