"""What a reader's Dataset was made from, and which seed and epoch each of its executions has."""

from __future__ import annotations

import enum
import functools
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from raydata_loaders.batches.base import Batches
from raydata_loaders.options import DatasetOptions


class Draw(NamedTuple):
    seed: int
    epoch: int


class Varies(enum.IntEnum):
    """What differs between two executions, besides the draws."""

    NOTHING = 0
    ORDER = 1
    ROWS = 2  # An id stands for other data, as with packed rows.


@dataclass(frozen=True, repr=False)
class DatasetOrigin:
    """What a reader's Dataset was made from: `batches(options)` gives the same rows under a loader's plan."""

    batches: Callable[[DatasetOptions], Batches]
    options: DatasetOptions
    packed: bool = False

    @property
    def varies(self) -> Varies:
        if not self.options.shuffle or self.options.epoch is not None:
            return Varies.NOTHING
        return Varies.ROWS if self.packed else Varies.ORDER


class Executions:
    """Counts a Dataset's executions, in the process that runs them."""

    def __init__(self, options: DatasetOptions) -> None:
        self._seed, self._epoch, self._count = options.seed if options.seeded else None, options.epoch, 0

    def take(self) -> Draw:
        self._count += 1
        seed = secrets.randbits(63) if self._seed is None else self._seed
        return Draw(seed, self._count - 1 if self._epoch is None else self._epoch)


class PendingDraw:
    """Stands for the `Draw` of one list of read tasks, and arrives in them as that.

    Ray asks for several lists while it plans an execution, and sends only one to the workers. So a list counts as an
    execution when it is first pickled.
    """

    def __init__(self, executions: Executions) -> None:
        self._executions = executions

    @functools.cached_property
    def _draw(self) -> Draw:
        return self._executions.take()

    def __reduce__(self) -> tuple[Any, ...]:
        return Draw, tuple(self._draw)
