"""Random draws as hashes of (seed, epoch, sample id, transform), so that a task may run twice.

Stored loader states depend on these exact values.
"""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.options import check_int

T = TypeVar("T")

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


def column(batch: Mapping[str, T], name: str) -> T:
    if name not in batch:
        raise LoaderError(f"This transform needs the column {name!r}, and the batch has {first_few(list(batch))}.")
    return batch[name]


@dataclass(frozen=True)
class Draws:
    """What transforms draw by while a map runs on the samples `ids`, each in its entry of `epochs`."""

    seed: int
    epochs: np.ndarray
    ids: np.ndarray
    drawn: dict[str, np.ndarray]  # how often each transform has drawn for each of them

    def take(self, ids: np.ndarray | None, rows: int, transform: str) -> np.ndarray:
        """A transform's first draw for a sample is its loader's. A second one, as for another view, differs."""
        counts = self.drawn.get(transform, np.zeros(len(self.ids), np.int64))
        if ids is None and rows != len(self.ids):
            return np.random.random(rows)  # Nothing tells which samples these are. The chain has seeded this.
        if ids is None or np.array_equal(ids, self.ids):
            ids, places = self.ids, np.arange(rows)
        else:
            places = (np.asarray(ids)[:, None] == self.ids).argmax(axis=1)
        times = int(counts[places].max(initial=0))
        self.drawn[transform] = counts.copy()
        self.drawn[transform][places] = times + 1
        return uniform(
            self.seed, self.epochs[places], np.asarray(ids), f"{transform} {times + 1}" if times else transform
        )


_current: contextvars.ContextVar[Draws | None] = contextvars.ContextVar("draws", default=None)


@contextlib.contextmanager
def drawing(draws: Draws) -> Iterator[None]:
    token = _current.set(draws)
    try:
        yield
    finally:
        _current.reset(token)


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """Base of the transforms that draw."""

    seed: int | None = None
    epoch: int | None = None

    def __post_init__(self) -> None:
        if (self.seed is None) != (self.epoch is None):
            raise LoaderError("seed= and epoch= pin the draws together. Pass both, or neither for fresh draws.")
        if self.seed is not None:
            check_int("seed", self.seed, None)
            check_int("epoch", self.epoch, 0)

    def _draw(self, batch: Mapping[str, np.ndarray], rows: int, transform: str) -> np.ndarray:
        if self.seed is not None:
            return uniform(self.seed, np.full(rows, self.epoch), column(batch, "id"), transform)
        if draws := _current.get():
            return draws.take(batch.get("id"), rows, transform)
        return np.random.default_rng().random(rows)
