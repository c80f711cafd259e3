"""Disjoint, reproducible subsets of samples."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import numpy as np

from raydata_loaders.arrays import bounds
from raydata_loaders.errors import LoaderError
from raydata_loaders.plan.shuffle import permute
from raydata_loaders.transforms.draws import hashes, key

_CHUNK = 1 << 20


def _check_numbers(sizes: Sequence[float]) -> None:
    if not isinstance(sizes, Sequence) or not all(isinstance(size, numbers.Real) for size in sizes):
        raise TypeError(f"sizes must be a list of fractions or counts, such as [0.9, 0.1], not {sizes!r}")


def are_counts(sizes: Sequence[float]) -> bool:
    _check_numbers(sizes)
    return all(isinstance(size, numbers.Integral) for size in sizes)


def share_out(sizes: Sequence[float], total: int, unit: str) -> list[int]:
    """Counts that sum to `total`, from counts that do, or from fractions that sum to 1."""
    _check_numbers(sizes)
    if not sizes or not all(size > 0 for size in sizes) or len(sizes) > total:
        raise LoaderError(f"Cannot split {total:,} {unit} into {list(sizes)}: every part needs at least one.")
    if are_counts(sizes) and sum(sizes) == total:
        return [int(size) for size in sizes]
    if abs(sum(sizes) - 1) > 1e-6:
        raise LoaderError(f"sizes={list(sizes)} must be fractions that sum to 1, or counts of all {total:,} {unit}.")
    counts = np.diff(np.rint(np.cumsum([0, *sizes]) / sum(sizes) * total).astype(np.int64))
    for part in np.flatnonzero(counts == 0):
        counts[counts.argmax()] -= 1
        counts[part] = 1
    return counts.tolist()


def members(counts: Sequence[int], part: int, seed: int) -> np.ndarray:
    """`[sum(counts)]` bool: the places that fall to `part`."""
    edges = bounds(list(counts))
    chosen = np.zeros(edges[-1], bool)
    for start in range(edges[part], edges[part + 1], _CHUNK):
        places = np.arange(start, min(start + _CHUNK, edges[part + 1]))
        chosen[permute(places, len(chosen), key(seed, "split"))] = True
    return chosen


def fractions(sizes: Sequence[float]) -> list[float]:
    _check_numbers(sizes)
    if not all(size > 0 for size in sizes) or abs(sum(sizes) - 1) > 1e-6:
        raise LoaderError(f"A stable split takes fractions above 0 that sum to 1, not {list(sizes)}.")
    return list(map(float, sizes))


def parts_by_name(names: np.ndarray, shares: Sequence[float], seed: int, depth: int) -> np.ndarray:
    """The part of each of the hashed `names`, whatever the others are. `depth` counts the splits before this one."""
    draws = (hashes(key(seed, "stable split", depth), names) >> np.uint64(11)) * 2.0**-53
    return np.searchsorted(np.cumsum(shares)[:-1], draws, side="right")
