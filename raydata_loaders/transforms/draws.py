"""Random draws as hashes of (seed, epoch, sample id, transform), so that a task may run twice.

Stored loader states depend on these exact values.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from raydata_loaders.errors import LoaderError, some
from raydata_loaders.options import whole

_ODD = np.uint64(0x9E3779B97F4A7C15)


def key(*parts: int | str) -> int:
    """64 bits that depend on every one of `parts`."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def hashes(keys: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Output number `counters` of the SplitMix64 generators seeded with `keys`: uint64."""
    x = counters.astype(np.uint64) * _ODD + np.asarray(keys, np.uint64)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def uniform(seed: int, epochs: np.ndarray, ids: np.ndarray, transform: str) -> np.ndarray:
    """One float64 in [0, 1) for each sample."""
    return (hashes(hashes(key(seed, transform), epochs), ids) >> np.uint64(11)) * 2.0**-53


def column(batch: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    if name not in batch:
        raise LoaderError(f"This transform needs the column {name!r}, and the batch has {some(list(batch))}.")
    return batch[name]


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """Base of the transforms that draw."""

    seed: int | None = None
    epoch: int | None = None

    def __post_init__(self) -> None:
        if (self.seed is None) != (self.epoch is None):
            raise LoaderError("seed= and epoch= pin the draws together. Pass both, or neither for fresh draws.")
        if self.seed is not None:
            whole("seed", self.seed, None)
            whole("epoch", self.epoch, 0)

    def _draw(self, batch: Mapping[str, np.ndarray], rows: int, transform: str) -> np.ndarray:
        if self.seed is None:
            return np.random.default_rng().random(rows)
        return uniform(self.seed, np.full(rows, self.epoch), column(batch, "id"), transform)
