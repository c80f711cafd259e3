"""Drawing class by class: which class has each place of an epoch, and how many places it had before.

It is integer arithmetic by position. Stored states depend on these exact values.
"""

from __future__ import annotations

import functools

import numpy as np

from raydata_loaders.arrays import bounds, groups
from raydata_loaders.plan.interleaving import Interleaving
from raydata_loaders.plan.shuffle import permute_many
from raydata_loaders.transforms.draws import hashes, key

_BITS = 20  # A share of a round is counted in 2**-20 places.
_SPAN_BITS = 6


def apportion(weights: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers in proportion to `weights` that sum to `total`, by largest remainders."""
    exact = weights / weights.cumsum()[-1] * total
    counts = exact.astype(np.int64)
    largest = np.argsort(counts - exact, kind="stable")[: max(0, total - counts.sum())]
    counts[largest[weights[largest] > 0]] += 1
    counts[counts.argmax()] += total - counts.sum()  # Only a total beyond float64's integers leaves any.
    return counts


def capped(weights: np.ndarray, lanes: int) -> np.ndarray:
    """`weights`, with the largest lowered until none is more than one of `lanes` equal parts of the whole."""
    ordered = np.sort(weights)
    others = ordered.cumsum()[::-1][:lanes] / np.arange(lanes, 0, -1)
    return np.minimum(weights, others.min())


def _rounded(edges: np.ndarray, rounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[rounds, classes]` each: the places in those rounds and in all before them, of shares between these `edges`.

    A round rounds the edges down after a shift. Shifts follow the van der Corput sequence, so that a share of less than
    one place comes in its turn, and sums over rounds have a closed form.
    """
    whole, fractions = np.divmod(edges, 1 << _BITS)
    cycles, within = np.divmod(rounds[:, None], 1 << _BITS)
    before = whole * rounds[:, None] + fractions * cycles
    shifts = np.zeros_like(within)
    # The shifts of 2**bit rounds in a row are evenly spaced, and Hermite's identity sums them.
    for bit in reversed(range(int(within.max()).bit_length())):
        taken = (within >> bit) & 1
        before += taken * ((fractions + shifts) >> (_BITS - bit))
        shifts += taken << (_BITS - 1 - bit)
    return np.diff(whole + ((fractions + shifts) >> _BITS)), np.diff(before)


class Quotas:
    """The classes' places in rounds of `places` each. In every round, each class is within one place of its share."""

    def __init__(self, weights: np.ndarray, places: int) -> None:
        self._edges = bounds(apportion(weights, places << _BITS))

    def of(self, rounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`[rounds, classes]` each: the places in those rounds, and in all before them."""
        return _rounded(self._edges, rounds)


class _Epoch:
    """An interleaving in which the classes have exactly their `quotas`.

    Those with one quota are a single leaf of it, and take turns there, in a new order each time. So its tree stays low
    among many classes, and has only two leaves where shares are equal.
    """

    def __init__(self, quotas: np.ndarray, seed: int) -> None:
        distinct, self._counts = np.unique(quotas, return_counts=True)
        self._classes = quotas.argsort(kind="stable")
        self._firsts = bounds(self._counts)
        self._keys = hashes(key(seed, "turns"), distinct)
        self._leaves = Interleaving((distinct * self._counts).tolist(), seed, exact=True)

    def draws(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        leaves, before = self._leaves.draws(places)
        counts, ranks = self._counts[leaves], self._firsts[leaves]
        shared = slice(None) if counts.min() > 1 else np.flatnonzero(counts > 1)
        before[shared], within = np.divmod(before[shared], counts[shared])
        ranks[shared] += permute_many(within, counts[shared], hashes(self._keys[leaves[shared]], before[shared]))
        return self._classes[ranks], before


class Resampling:
    """Epochs of `places` each, in which every class is within one place of its share, and spread evenly."""

    def __init__(self, weights: np.ndarray, places: int, seed: int) -> None:
        self._quotas = Quotas(weights, places)
        self._seed = seed
        self._epoch = functools.lru_cache(4)(self._open)

    def _open(self, epoch: int) -> tuple[_Epoch, np.ndarray]:
        (quotas,), (before,) = self._quotas.of(np.array([epoch]))
        return _Epoch(quotas, key(self._seed, epoch)), before

    def draws(self, epochs: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The class at each place of its epoch, and how many places that class had before, in all epochs."""
        classes, turns = np.empty((2, len(places)), np.int64)
        first = int(epochs.min())
        for later, at in groups(epochs - first) if epochs.max() > first else [(0, slice(None))]:
            epoch, before = self._epoch(first + later)
            classes[at], within = epoch.draws(places[at])
            turns[at] = within + before[classes[at]]
        return classes, turns


class Grouping:
    """Batches of `lanes` different classes, without end. No weight may be more than one lane's part of the whole.

    A round is a grid with a row for each lane and a column for each batch, about as large as the classes are many. The
    classes fill it row by row, in a new order each time. None has more cells than a row, so no column has one twice.
    """

    def __init__(self, weights: np.ndarray, lanes: int, seed: int | None) -> None:
        self._lanes = lanes
        self._seed = seed
        self._width = -(-len(weights) // lanes)
        self._spans = Quotas(weights, (lanes * self._width) << _SPAN_BITS)
        self._classes = np.arange(len(weights))
        self._grids = functools.lru_cache(2)(self._fill)  # Among many classes, a round outlasts many tasks.

    def _orders(self, what: str, numbers: np.ndarray) -> np.ndarray:
        """An order of the classes for each of `numbers`."""
        if self._seed is None:
            return np.tile(self._classes, (len(numbers), 1))
        return hashes(hashes(key(self._seed, what), numbers)[:, None], self._classes).argsort(axis=1, kind="stable")

    def _quotas(self, rounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `Quotas.of`. Rounding in one order would keep some small classes apart for good, so it goes by spans."""
        spans, which = np.unique(rounds >> _SPAN_BITS, return_inverse=True)
        (totals, before), order = self._spans.of(spans), self._orders("span", spans)
        edges = np.pad(np.take_along_axis(totals, order, axis=1).cumsum(axis=1), [(0, 0), (1, 0)])
        found = _rounded(edges[which] << (_BITS - _SPAN_BITS), rounds % (1 << _SPAN_BITS))
        quotas, within = (np.take_along_axis(each, order.argsort(axis=1)[which], axis=1) for each in found)
        return quotas, before[which] + within

    def _fill(self, rounds: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The classes of these rounds in their orders, end to end: where each begins, which it is, and its turn."""
        (quotas, before), order = self._quotas(np.array(rounds)), self._orders("round", np.array(rounds))
        quotas, before = (np.take_along_axis(each, order, axis=1).ravel() for each in (quotas, before))
        return bounds(quotas), order.ravel(), before

    def draws(self, batches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`[batches, lanes]` each: their classes in ascending order, and in how many batches those were before."""
        width, columns = self._width, batches[:, None] % self._width
        rounds, which = np.unique(batches // width, return_inverse=True)
        edges, order, before = self._grids(tuple(rounds.tolist()))
        cells = (which[:, None] * self._lanes + np.arange(self._lanes)) * width + columns
        found = edges.searchsorted(cells, side="right") - 1
        first = edges[found] % width
        wrapped = np.maximum(0, first + edges[found + 1] - edges[found] - width)  # its cells in the next row
        classes = order[found]
        turns = before[found] + np.where(columns < first, columns, wrapped + columns - first)
        ascending = classes.argsort(axis=1)
        return np.take_along_axis(classes, ascending, axis=1), np.take_along_axis(turns, ascending, axis=1)
