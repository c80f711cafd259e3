"""The trials in a file's arrays: which array a key names, and what its axes mean."""

from __future__ import annotations

import abc
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from raydata_loaders.errors import BadData, first_few
from raydata_loaders.kinds.sessions.array_files import Array, Hdf5Arrays, stacked

AXES = ("trial", "time", "neuron")
Axes = Sequence[str | None]


class Trials(abc.ABC):
    """One key of a session. `shape` is (trials, the longest's time steps, neurons), or less for a later key."""

    shape: tuple[int, ...]
    lengths: np.ndarray | None = None  # of each trial, unless all are equal
    offset: int | None = None  # where the values lie in the file, if they do so plainly

    @abc.abstractmethod
    def parts(self, cuts: Sequence[int]) -> Iterator[np.ndarray]:
        """The trials between each two cuts: stacked, or end to end as `[time, neurons]` if there are `lengths`."""


def _listed(arrays: Mapping[str, Array]) -> str:
    return first_few([f"{name or 'an array'} {list(array.shape)}" for name, array in arrays.items()], 30) or "no array"


def _pattern(key: str) -> re.Pattern[str]:
    return re.compile("([^/]*)".join(map(re.escape, key.strip("/").split("*"))))


def _matches(arrays: Mapping[str, Array], key: str) -> list[str]:
    """In the order of the numbers in their names."""
    if isinstance(arrays, Hdf5Arrays):
        found = arrays.matching(list(map(_pattern, key.strip("/").split("/"))))
    else:
        found = list(filter(_pattern(key).fullmatch, arrays))
    return sorted(found, key=lambda each: re.sub(r"\d+", _padded, each))


def _named(arrays: Mapping[str, Array], key: str) -> Array:
    """With `*` in the key, each array that matches is a trial."""
    if (name := key.strip("/")) in arrays:
        return arrays[name]
    if matches := _matches(arrays, key):
        return stacked([arrays[each] for each in matches])
    raise BadData(f"it has no numeric array {key!r}, only {_listed(arrays)}", "Pick one with key=")


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)


def _check_aligned(arrays: Mapping[str, Array], keys: Sequence[str]) -> None:
    """Keys whose `*` stand for some of the same numbers must have all alike, or other trials would be paired."""
    numbers = {
        key: {tuple(map(int, re.findall(r"\d+", _pattern(key).sub(_stars, name)))) for name in _matches(arrays, key)}
        for key in keys
        if "*" in key
    }
    for (key, own), (other, theirs) in itertools.combinations(numbers.items(), 2):
        if own & theirs and own != theirs:
            odd = first_few(["/".join(map(str, each)) for each in sorted(own ^ theirs)])
            raise BadData(
                f"only one of {key} and {other} has the trials {odd}", "Give each trial an array for each key"
            )


def _stars(match: re.Match[str]) -> str:
    return "/".join(match.groups())


def _default(arrays: Mapping[str, Array], axes: Axes) -> str:
    if isinstance(arrays, Hdf5Arrays) and arrays.is_nwb:  # Most of its arrays are not recordings.
        raise BadData(
            "it is an NWB file, which has spike times and not dense trials",
            "Bin the spikes with bin_seconds=, or name a dense array with key=",
        )
    # MATLAB's [] is 0 by 0, and stands for no value at all.
    fitting = [name for name, array in arrays.items() if len(array.shape) == len(axes) and array.shape != (0, 0)]
    choices = ["train_data"] if "train_data" in arrays else fitting or list(arrays)
    if len(choices) != 1:
        raise BadData(
            f"it has {_listed(arrays)}",
            'Pick an array with key= (or one for each trial, as in key="trial_*"), and name its axes with axes=',
        )
    return choices[0]


def choose(arrays: Mapping[str, Array], key: str | list[str] | None, axes: Axes) -> dict[str, tuple[str, Array]]:
    """For each key of a batch, the stored array and its name."""
    if key is None or (list(arrays) == [""] and isinstance(key, str)):
        key = _default(arrays, axes)
    names = {"data": key} if isinstance(key, str) else {name: name for name in key}
    chosen = {each: _named(arrays, name) for each, name in names.items()}
    if len(names) > 1:
        _check_aligned(arrays, list(names.values()))
    first = next(iter(chosen.values()))
    if first.in_lone_struct and axes[0] == "trial" and len(first.shape) == len(axes) - 1:  # The struct is one trial.
        chosen = {each: _alone(array) if array.in_lone_struct else array for each, array in chosen.items()}
    return {each: (names[each].strip("/"), array) for each, array in chosen.items()}


def trials_of(name: str, array: Array, axes: Axes, extra: bool) -> Trials:
    """An `extra` key, which is any but the first, may hold less for each trial, such as its condition."""
    if array.refusal:
        raise array.refusal
    if array.items is not None and axes[0] == "trial":
        return _Uneven(name, array.items, axes, extra)
    return _Even(name, array, axes, extra)


class _Even(Trials):
    """A stored array as `[trials, time, neurons]`."""

    def __init__(self, name: str, array: Array, axes: Axes, extra: bool) -> None:
        self._array = array
        self._axis = axes.index("trial") if "trial" in axes else None
        self._order = list(range(len(array.shape)))
        stored = array.shape
        # MATLAB drops last axes of size 1. Only that of trials is put back: a lack of another suggests wrong `axes`.
        if array.of_matlab and not array.items and set(axes[len(stored) :]) <= {"trial", None}:
            stored += (1,) * (len(axes) - len(stored))
        if extra and self._axis == 0 and 0 < len(stored) < len(axes):
            self.shape = stored
        elif len(stored) != len(axes) or any(
            size != 1 for size, axis in zip(stored, axes, strict=True) if axis is None
        ):
            raise BadData(
                f"{name or 'its array'} has shape {list(stored)}, which does not fit axes={tuple(axes)}",
                'Name each stored axis, as in axes=("neuron", "time"), with None for an extra one of size 1',
            )
        else:
            self._order.sort(key=lambda at: (*AXES, None).index(axes[at]))
            self.shape = tuple(stored[axes.index(axis)] if axis in axes else 1 for axis in AXES)
        self.offset = array.offset if self._order == sorted(self._order) else None

    def read(self, start: int, stop: int) -> np.ndarray:
        at = tuple(slice(start, stop) if axis == self._axis else slice(None) for axis in range(len(self._order)))
        return np.asarray(self._array.read(at)).transpose(self._order).reshape(stop - start, *self.shape[1:])

    def parts(self, cuts: Sequence[int]) -> Iterator[np.ndarray]:
        return itertools.starmap(self.read, itertools.pairwise(cuts))


def _alone(item: Array) -> Array:
    """As a stack of one."""
    return Array((1, *item.shape), lambda at: np.asarray(item.read(at[1:]))[None], refusal=item.refusal)


class _Uneven(Trials):
    """A list of arrays that differ in their time steps."""

    def __init__(self, name: str, items: Sequence[Array], axes: Axes, extra: bool) -> None:
        # MATLAB's empty array is 0 by 0, whatever it stands in for.
        filled = [number for number, item in enumerate(items) if math.prod(item.shape)] or [0]
        self._trials = {number: _Even(name, _alone(items[number]), axes, extra) for number in filled}
        first, lengths = self._trials[filled[0]].shape, np.zeros(len(items), np.int64)
        for number, trial in self._trials.items():
            if trial.shape[2:] != first[2:] or len(trial.shape) < 2:
                raise BadData(
                    f"its trial {number + 1} has shape {list(items[number].shape)}, but trial {filled[0] + 1} has "
                    f"{list(items[filled[0]].shape)}, and they may differ in time only",
                    'Name the stored axes, as in axes=("trial", "neuron", "time"), or give all trials the same neurons',
                )
            lengths[number] = trial.shape[1]
        self.lengths = lengths
        self.shape = (len(items), int(lengths.max()), *first[2:])

    def parts(self, cuts: Sequence[int]) -> Iterator[np.ndarray]:
        for start, stop in itertools.pairwise(cuts):
            filled = [self._trials[number].read(0, 1)[0] for number in range(start, stop) if number in self._trials]
            yield np.concatenate([np.zeros((0, *self.shape[2:]), np.uint8), *filled])
