"""A few numbers that tell whether a table's floats have changed by more than a model's noise."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.digests import digest
from raydata_loaders.transforms.draws import hashes

FLOATS = "floats"  # Its key in a store's tables, and in a fingerprint.

_STEP = 1 << 17
_TOLERANCE = 0.01  # Of the values' size. bfloat16 rounds by 0.004.


class Sketch(NamedTuple):
    """Of one column. It is a sum over the rows, so it does not depend on how they are cut into shards."""

    sums: np.ndarray  # [4] float64: of the values, each with weights in [-1, 1) that follow from its place
    squares: float
    whole: bool

    @classmethod
    def of(cls, values: np.ndarray, edges: np.ndarray, seeds: np.ndarray) -> Sketch:
        """Row r has `values[edges[r] : edges[r + 1]]`, and `seeds[r]` stands for its key."""
        sketch = cls(np.zeros(4), 0.0, True)
        for start in range(0, len(values), _STEP):
            part = np.nan_to_num(values[start : start + _STEP].astype(np.float64), posinf=0, neginf=0)
            counts = np.diff(edges.clip(start, start + len(part)))
            places = np.arange(start, start + len(part)) - np.repeat(edges[:-1], counts)
            weights = hashes(np.repeat(seeds, counts), places + 1).view(np.int16).reshape(-1, 4)
            with np.errstate(over="ignore", invalid="ignore"):
                more = cls(part @ weights / 2**15, float(part @ part), bool((part == part.round()).all()))
                sketch = sketch.plus(more)
        return sketch

    def plus(self, other: Sketch) -> Sketch:
        return Sketch(self.sums + other.sums, self.squares + other.squares, self.whole and other.whole)


def summarize(sketches: Mapping[str, Sketch], checksums: Mapping[str, Any]) -> list[Any]:
    """Whole numbers, such as labels, have no noise and count exactly. Each other column counts as much as the next."""
    noisy = {name: each for name, each in sketches.items() if not each.whole and 0 < each.squares < math.inf}
    sums = sum((each.sums / math.sqrt(each.squares * len(noisy)) for each in noisy.values()), np.zeros(4))
    return [digest({name: checksums[name] for name in sketches if name not in noisy}), *sums.round(5).tolist()]


def alike(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two results of `summarize` may be of the same values."""
    return one[0] == other[0] and math.dist(one[1:], other[1:]) < _TOLERANCE
