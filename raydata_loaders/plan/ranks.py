"""Dealing a plan's batches to ranks, in equal steps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raydata_loaders.arrays import bounds, ranges

_ALL_ROWS = 1 << 62


class Position(NamedTuple):
    """`batches` of `epoch` have been consumed, by all ranks together, and `offset` more samples.

    An offset is what a change of batch size leaves over. All later batches of that epoch begin as much later.
    """

    epoch: int
    batches: int
    offset: int = 0


class Steps(NamedTuple):
    """At each step, a rank takes batch `ks` of `epochs`, `offsets` samples later.

    It takes the rows from `starts` to `stops` of that batch, which are all unless the step is `sliced`. The row of a
    `filler` is not valid.
    """

    epochs: np.ndarray
    ks: np.ndarray
    offsets: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    filler: np.ndarray

    @classmethod
    def of_batches(cls, epochs: np.ndarray, ks: np.ndarray, offsets: np.ndarray) -> Steps:
        count = len(ks)
        return cls(epochs, ks, offsets, np.zeros(count, np.int64), np.full(count, _ALL_ROWS), np.zeros(count, bool))

    @classmethod
    def one(cls, epoch: int, k: int) -> Steps:
        return cls.of_batches(np.array([epoch]), np.array([k]), np.array([0]))

    def at(self, which: slice | np.ndarray) -> Steps:
        return Steps(*(values[which] for values in self))

    @property
    def sliced(self) -> np.ndarray:
        return self.stops != _ALL_ROWS

    def whole(self) -> Steps:
        """The batches that these steps take rows of."""
        return Steps.of_batches(self.epochs, self.ks, self.offsets)

    def taken(self, sizes: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray]:
        """Of their batches end to end, which have these `sizes`: the rows that they take, and how many each takes."""
        if not self.sliced.any():
            return slice(None), sizes
        counts = np.minimum(self.stops, sizes) - self.starts
        return ranges(bounds(sizes)[:-1] + self.starts, counts), counts


class Share(NamedTuple):
    """What a rank gets of a step that has fewer batches than ranks."""

    batch: int
    start: int
    stop: int
    filler: bool = False


def share_of(sizes: np.ndarray, rank: int, world_size: int) -> Share:
    """Cuts batches of `sizes` rows into a slice for each rank, in order and as evenly as their bounds allow."""
    rows = int(sizes.sum())
    if rank >= rows:  # It repeats the last row, which belongs to the same step and so was not consumed.
        return Share(len(sizes) - 1, int(sizes[-1]) - 1, int(sizes[-1]), filler=True)
    slices = np.ones_like(sizes)
    for _ in range(min(world_size, rows) - len(sizes)):
        slices[np.argmax(sizes / slices)] += 1
    first_ranks = bounds(slices)
    batch = int(np.searchsorted(first_ranks, rank, side="right")) - 1
    if slices[batch] == 1:
        return Share(batch, 0, _ALL_ROWS)
    edges = np.arange(slices[batch] + 1) * sizes[batch] // slices[batch]
    number = rank - first_ranks[batch]
    return Share(batch, int(edges[number]), int(edges[number + 1]))


def count_steps(batches: int, world_size: int, drop_last: bool) -> int:
    return batches // world_size if drop_last else -(-batches // world_size)


@dataclass(frozen=True)
class Schedule:
    """One rank's steps from `start` on, numbered from 0 and running through all later epochs."""

    num_batches: int
    rank: int
    world_size: int
    drop_last: bool
    repeat: bool
    start: Position
    first_batches: int  # in the start's epoch, from its offset on
    row_group: int = 1  # A slice has whole groups of this many rows, and so has a filler.

    @property
    def epoch_steps(self) -> int:
        return count_steps(self.num_batches, self.world_size, self.drop_last and not self.repeat)

    @functools.cached_property
    def first_steps(self) -> int:
        """The steps that are left of the start's epoch."""
        return count_steps(self.first_batches - self.start.batches, self.world_size, self.drop_last and not self.repeat)

    def position(self, step: int) -> Position:
        """The position after `step` steps. The end of an epoch is the top of the next."""
        consumed = self.start.batches + step * self.world_size
        if consumed < self.first_batches if self.repeat else step < self.first_steps:
            return Position(self.start.epoch, consumed, self.start.offset)
        if self.repeat:
            epochs, within = divmod(consumed - self.first_batches, self.num_batches)
            return Position(self.start.epoch + 1 + epochs, within)
        epochs, within = divmod(step - self.first_steps, self.epoch_steps)
        return Position(self.start.epoch + 1 + epochs, within * self.world_size)

    def last_batch(self, step: int) -> Position:
        """The last that any rank takes at that step."""
        first = self.position(step)
        later, k = divmod(first.batches + self.world_size - 1, self.num_batches)
        if later and not self.repeat:
            return first._replace(batches=self.num_batches - 1)
        return Position(first.epoch + later, k, 0 if later else first.offset)

    def steps(self, start: int, stop: int, count_rows: Callable[[Steps], np.ndarray]) -> Steps:
        """`count_rows` gives the sizes of whole batches."""
        step = np.arange(start, stop)
        ks = self.start.batches + step * self.world_size + self.rank
        if self.repeat:
            later = ks >= self.first_batches
            epochs, later_ks = np.divmod(ks - self.first_batches, self.num_batches)
        else:
            later = step >= self.first_steps
            epochs, within = np.divmod(step - self.first_steps, self.epoch_steps)
            later_ks = within * self.world_size + self.rank
        ks, counts = np.where(later, later_ks, ks), np.where(later, self.num_batches, self.first_batches)
        epochs = self.start.epoch + np.where(later, epochs + 1, 0)
        steps = Steps.of_batches(epochs, ks, np.where(later, 0, self.start.offset))
        firsts = ks - self.rank
        for at in () if self.repeat else np.flatnonzero(firsts + self.world_size > counts):
            left = np.arange(firsts[at], counts[at])
            batches = steps.at(np.full(len(left), at))._replace(ks=left)
            share = share_of(count_rows(batches) // self.row_group, self.rank, self.world_size)
            steps.ks[at] = left[share.batch]
            steps.starts[at] = share.start * self.row_group
            steps.stops[at] = min(share.stop * self.row_group, _ALL_ROWS)
            steps.filler[at] = share.filler
        return steps
