"""Permutations that are computed by position, and so take no memory.

Stored loader states and pre-shuffled stores depend on these exact values.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from raydata_loaders.arrays import groups
from raydata_loaders.transforms.draws import hashes

_SMALL = 4096  # A Feistel network mixes a tiny domain poorly, and sorting one costs nothing.
_ROUNDS = 6
_HALF = np.uint64(32)


def permute(places: np.ndarray, size: int, key: int, inverse: bool = False) -> np.ndarray:
    """The values at `places` of the permutation of `range(size)` that `key` picks: int64."""
    if size <= _SMALL:
        return _table(size, key, inverse)[places]
    return _walk(places, size, _grid(size), hashes(key, np.arange(1, _ROUNDS + 1)), inverse)


def permute_each(places: np.ndarray, which: np.ndarray, sizes: Sequence[int], keys: Sequence[int]) -> np.ndarray:
    """As `permute`, with the size and key number `which` for each place, at about the cost of one permutation."""
    out, size = np.empty(len(places), np.int64), np.array(sizes)[which]
    large = size > _SMALL
    for number, at in groups(which[~large]):
        at = np.flatnonzero(~large)[at]
        out[at] = _table(sizes[number], keys[number], False)[places[at]]
    rounds = hashes(np.array(keys, np.uint64), np.arange(1, _ROUNDS + 1)[:, None])
    sides = np.array(list(map(_grid, sizes))).T
    out[large] = _walk(places[large], size[large], sides[:, which[large]], rounds[:, which[large]], False)
    return out


def permute_many(places: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Another family than `permute`'s, for a different permutation at nearly every place.

    Each place has its own entry in `sizes` and in `keys`. The values lie in a grid whose last row is short,
    and rounds rotate its columns and its rows. So no value leaves the range, and the cost is the same for any size.
    """
    size = sizes.astype(np.uint64)
    width = np.ceil(np.sqrt(size)).astype(np.uint64)
    height, spare = np.divmod(size, width)
    row, column = np.divmod((places.astype(np.uint64) + (keys >> np.uint64(1))) % size, width)
    for turn in np.arange(2, dtype=np.uint64) << _HALF:
        row = _rotated(row, height + (column < spare), hashes(keys, ~(column + turn)))
        column = _rotated(column, spare + (width - spare) * (row < height), hashes(keys, row + turn))
    return (row * width + column).astype(np.int64)


def _rotated(values: np.ndarray, sides: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """It works in `draws`."""
    draws >>= _HALF
    draws *= sides
    draws >>= _HALF
    draws += values
    return np.minimum(draws, draws - sides, out=draws)


def _grid(size: int) -> np.ndarray:
    columns = math.isqrt(size - 1) + 1
    return np.array([-(-size // columns), columns], np.uint64)


def _walk(places: np.ndarray, size: int | np.ndarray, sides: np.ndarray, keys: np.ndarray, inverse: bool) -> np.ndarray:
    """The network permutes a slightly larger grid. Walking on from a value outside ends inside."""
    out = _feistel(places, sides, keys, inverse)
    while len(outside := np.flatnonzero(out >= size)):
        theirs = (sides, keys) if sides.ndim == 1 else (sides[:, outside], keys[:, outside])
        out[outside] = _feistel(out[outside], *theirs, inverse)
    return out


@functools.lru_cache(maxsize=256)
def _table(size: int, key: int, inverse: bool) -> np.ndarray:
    table = np.argsort(hashes(key, np.arange(size)), kind="stable")
    return np.argsort(table) if inverse else table


def _feistel(values: np.ndarray, sides: np.ndarray, keys: np.ndarray, inverse: bool) -> np.ndarray:
    halves = list(np.divmod(values.astype(np.uint64), sides[1]))
    for turn in reversed(range(_ROUNDS)) if inverse else range(_ROUNDS):
        this, side = turn % 2, sides[turn % 2]
        step = ((hashes(keys[turn], halves[1 - this]) >> _HALF) * side) >> _HALF
        moved = halves[this] + (side - step if inverse else step)
        halves[this] = np.minimum(moved, moved - side)  # modulo, as the subtraction wraps around
    return (halves[0] * sides[1] + halves[1]).astype(np.int64)


def permute_runs(places: np.ndarray, size: int, run: int, key: int) -> np.ndarray:
    """As `permute`, keeping runs of `run` adjacent values together."""
    if run == 1:
        return permute(places, size, key)
    runs, spare = divmod(size, run)
    # The short run is served last, so that no other straddles two batches. Where it is cut from varies,
    # or `drop_last` would drop the same rows in every epoch.
    gap = key % (runs + 1)
    number, within = np.divmod(places, run)
    out = gap * run + within
    full = number < runs
    moved = permute(number[full], runs, key)
    out[full] = moved * run + within[full] + spare * (moved >= gap)
    return out


def permute_shifted_runs(places: np.ndarray, size: int, run: int, key: int, shift: int) -> np.ndarray:
    """As `permute_runs`, with runs that begin `shift` values later. The last one goes on at 0.

    All of them lie on one grid, so another `shift` gives other batches.
    """
    run = min(run, size)
    runs, spare = divmod(size, run)
    shift %= run
    number, within = np.divmod(places, run)
    full = number < runs
    number[full] = permute(number[full], runs, key)
    # The spare values trade places with the first of some run, or `drop_last` would drop the same in every epoch.
    other = key % runs
    traded = (within < spare) & (~full | (number == other))
    number[traded] = runs + other - number[traded]
    out = number * run + within + shift
    # The values before the first run are off the grid. They alternate with the last ones, and so fit no other grid.
    width = min(shift, size - shift)
    around = (out >= size - width) & (out < size + width)
    turn, side = np.divmod(out[around] - (size - width), 2)
    out[around] = size - width + turn + side * width
    return out % size


@functools.lru_cache(maxsize=1024)
def shift_step(run: int) -> int:
    """By how much runs shift from one epoch to the next: as far as can be from a multiple of any divisor of `run`."""
    small = np.flatnonzero(run % np.arange(1, math.isqrt(run) + 1) == 0) + 1
    divisors = np.union1d(small, run // small)[1:]
    steps = np.arange(run // 3, run // 3 + min(run, 1024))
    if not len(divisors):
        return 0
    rests = steps[:, None] % divisors
    return int(steps[(np.minimum(rests, divisors - rests) / divisors).min(axis=1).argmax()])
