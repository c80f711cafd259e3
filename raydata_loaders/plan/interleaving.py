"""Interleaving datasets by weight: which one has place n of a mixture, and how many it had before.

It is integer arithmetic by position. Stored states depend on these exact values.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from raydata_loaders.transforms.draws import hashes

_HALF, _LOW = np.uint64(32), np.uint64(0xFFFFFFFF)


def _high_word(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The upper 64 bits of a * b."""
    if a.max() <= _LOW:
        return a * (b >> _HALF) + (a * (b & _LOW) >> _HALF) >> _HALF
    a1, a0, b1, b0 = a >> _HALF, a & _LOW, b >> _HALF, b & _LOW
    middle = a1 * b0 + (a0 * b0 >> _HALF)
    return a1 * b1 + (middle >> _HALF) + ((middle & _LOW) + a0 * b1 >> _HALF)


class Interleaving:
    """A Huffman tree over the weights, in which each node deals the places that reach it to its two children.

    The lighter child, of share p, gets one place in each stretch of 1 / p, picked by a hash. So it is never a whole
    place off its share, and yet no period ties it to a row or a rank. Leaves are numbered before the nodes.
    """

    def __init__(self, weights: Sequence[Fraction | int], key: int, exact: bool = False) -> None:
        """With `exact`, whole `weights` are just what each leaf has of the first `sum(weights)` places."""
        self._leaves = len(weights)
        heap = sorted((weight, leaf) for leaf, weight in enumerate(weights) if weight)
        shares, children = list[int](), []
        while len(heap) > 1:
            (light, lighter), (heavy, heavier) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, self._leaves + len(shares)))
            share, rest = divmod(light * 2**64, light + heavy)
            shares.append(max(2, share + (exact and rest > 0)))
            children.append((heavier, lighter))
        self._root = heap[0][1]
        self._shares, self._children = np.array(shares, np.uint64), np.array(children, np.int64).reshape(-1, 2)
        self._keys = hashes(key, np.arange(len(shares)))

    def _deal(self, nodes: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each node's lighter child gets that place, and how many it got before."""
        share = self._shares[nodes]
        stretch, fraction = _high_word(places, share), places * share
        within = fraction // share
        picked = hashes(self._keys[nodes], stretch) % (within + np.uint64(1) + ~fraction // share)
        return picked == within, stretch + (picked < within)

    def draws(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The dataset that has each of `places`, and how many places it had before."""
        datasets, numbers = np.empty((2, len(places)), np.int64)
        left, at, reaching = np.arange(len(places)), np.full(len(places), self._root), places.astype(np.uint64)
        while len(left):
            if at.min() < self._leaves:
                datasets[left], numbers[left] = at, reaching
                dealing = np.flatnonzero(at >= self._leaves)
                left, at, reaching = left[dealing], at[dealing], reaching[dealing]
                continue
            nodes = at - self._leaves
            lighter, before = self._deal(nodes, reaching)
            at = self._children.ravel()[2 * nodes + lighter]
            reaching -= before
            reaching += (before - reaching) * lighter  # np.where takes longer, as no branch can be foreseen.
        return datasets, numbers

    def counts(self, places: int) -> np.ndarray:
        """How many of the first `places` each dataset has."""
        counts = np.zeros(self._leaves + len(self._shares), np.uint64)
        at, counts[self._root] = np.array([self._root]), places
        while len(at := at[at >= self._leaves]):
            before, children = self._deal(at - self._leaves, counts[at])[1], self._children[at - self._leaves]
            counts[children[:, 0]], counts[children[:, 1]] = counts[at] - before, before
            at = children.ravel()
        return counts[: self._leaves].astype(np.int64)
