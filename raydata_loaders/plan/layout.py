"""Where a pre-shuffled store keeps each sample."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from raydata_loaders.arrays import groups
from raydata_loaders.plan.shuffle import permute
from raydata_loaders.transforms.draws import key


@dataclass(frozen=True)
class Layout:
    """A permutation within each range between `edges`: all the data, or each file."""

    seed: int
    edges: np.ndarray

    def _permute(self, values: np.ndarray, inverse: bool) -> np.ndarray:
        out = np.empty(len(values), np.int64)
        for number, at in groups(np.searchsorted(self.edges, values, side="right") - 1):
            start, stop = self.edges[number : number + 2].tolist()
            out[at] = start + permute(values[at] - start, stop - start, key(self.seed, "store"), inverse)
        return out

    def ids(self, slots: np.ndarray) -> np.ndarray:
        return self._permute(slots, False)

    def slots(self, ids: np.ndarray) -> np.ndarray:
        return self._permute(ids, True)
