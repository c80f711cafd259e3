"""A mixture through its epochs, stages and changes: from places to each dataset's draws."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import groups
from raydata_loaders.pickling import WithoutCaches
from raydata_loaders.plan.interleaving import Interleaving
from raydata_loaders.transforms.draws import key


class Unit(NamedTuple):
    """What one place of a mixture takes from a dataset: about `rows` samples, in so many of its `draws`."""

    name: str
    rows: float
    draws: int


class Stage(NamedTuple):
    """From the mixture's sample `start` on. `weights` has one for each dataset."""

    start: int
    weights: tuple[float, ...]


@dataclass(frozen=True)
class Origin:
    """Where the mixture last changed at a resume: `place` of `epoch`, after `samples` samples in all.

    `cursors` has the draws that each dataset had then, and `retired` the fingerprints of those that were dropped.
    """

    epoch: int = 0
    place: int = 0
    samples: int = 0
    cursors: dict[str, int] = field(default_factory=dict)
    retired: dict[str, Any] = field(default_factory=dict)


class _Stretch(NamedTuple):
    """One interleaving, from the place `first` on, which counts through all epochs. `cursors` are the draws by then."""

    first: int
    stage: Stage
    dealt: Interleaving
    cursors: np.ndarray
    origin: Origin


@dataclass(frozen=True)
class Timeline(WithoutCaches):
    """Before its `origin`, it is as if the mixture had always had today's weights."""

    units: tuple[Unit, ...]
    stages: tuple[Stage, ...]
    epoch_samples: int
    seed: int
    origin: Origin = field(default_factory=Origin)

    def _shares(self, stage: Stage) -> list[Fraction]:
        """Each dataset's places for one sample of the mixture."""
        total = sum(map(Fraction, stage.weights))
        return [Fraction(w) / total / Fraction(unit.rows) for w, unit in zip(stage.weights, self.units, strict=True)]

    @functools.cached_property
    def _density(self) -> dict[tuple[float, ...], Fraction]:
        """For the weights of each stage, the places for one sample."""
        return {stage.weights: sum(self._shares(stage), Fraction()) for stage in self.stages}

    @functools.cached_property
    def places(self) -> int:
        """In an epoch."""
        return max(1, round(self.epoch_samples * self._density[self.stages[0].weights]))

    @functools.cached_property
    def _draws_a_place(self) -> np.ndarray:
        return np.array([unit.draws for unit in self.units])

    def _cursors(self, stretch: _Stretch, place: int) -> np.ndarray:
        return stretch.cursors + stretch.dealt.counts(place - stretch.first) * self._draws_a_place

    def _from(self, origin: Origin) -> list[_Stretch]:
        """A stretch for the stage that holds at `origin`, and for each later one."""
        current = [stage for stage in self.stages if stage.start <= origin.samples][-1]
        later = [stage for stage in self.stages if stage.start > origin.samples]
        first = origin.epoch * self.places + origin.place
        cursors = np.array([origin.cursors.get(unit.name, 0) for unit in self.units])
        found: list[_Stretch] = []
        for stage in (current._replace(start=origin.samples), *later):
            if found:
                before = found[-1]
                first += round((stage.start - before.stage.start) * self._density[before.stage.weights])
                cursors = self._cursors(before, first)
            dealt = Interleaving(self._shares(stage), key(self.seed, "mix", stage.start))
            found.append(_Stretch(first, stage, dealt, cursors, origin))
        return found

    @functools.cached_property
    def _stretches(self) -> list[_Stretch]:
        since = self._from(self.origin)
        earlier = self._from(Origin()) if since[0].first else []
        return [stretch for stretch in earlier if stretch.first < since[0].first] + since

    def draws(self, epochs: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The dataset at each place, and the number of its first draw there."""
        places = epochs * self.places + places
        datasets, draws = np.empty((2, len(places)), np.int64)
        for number, at in groups(np.searchsorted([each.first for each in self._stretches], places, side="right") - 1):
            stretch = self._stretches[number]
            found, before = stretch.dealt.draws(places[at] - stretch.first)
            datasets[at] = found
            draws[at] = stretch.cursors[found] + before * self._draws_a_place[found]
        return datasets, draws

    def reached(self, epoch: int, place: int) -> Origin:
        """The origin that a change there would have, but with its `place` in samples."""
        at = epoch * self.places + place
        stretch = [each for each in self._stretches if each.first <= at][-1]
        own = zip((unit.name for unit in self.units), self._cursors(stretch, at).tolist(), strict=True)
        samples = stretch.stage.start + round((at - stretch.first) / self._density[stretch.stage.weights])
        cursors = stretch.origin.cursors | dict(own)
        return Origin(epoch, place * self.epoch_samples // self.places, samples, cursors, stretch.origin.retired)

    def in_places(self, reached: Origin) -> Origin:
        """What another mixture `reached`, as an origin of this one. Past this one's epoch, it is the next one's top."""
        place = reached.place * self.places // self.epoch_samples
        over = place >= self.places
        return dataclasses.replace(reached, epoch=reached.epoch + over, place=0 if over else place)
