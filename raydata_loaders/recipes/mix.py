"""Weighted mixtures of loaders."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.batches.members import member, seeded_apart
from raydata_loaders.batches.mixture import Mixture
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.loader import Loader, maker_of
from raydata_loaders.options import check_int
from raydata_loaders.plan.timeline import Stage
from raydata_loaders.runtime.calls import runner

Weights = Mapping[str, float]


def _stage(start: Any, weights: Mapping[str, Any], names: Sequence[str]) -> Stage:
    if unknown := [name for name in weights if name not in names]:
        raise LoaderError(
            f"mix: there is a weight for {unknown[0]!r}, and the loaders are {first_few(names)}. Check the name."
        )
    for name, weight in weights.items():
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise LoaderError(f"mix: the weight of {name!r} is {weight!r}. Pass a finite number, 0 or more.")
    if not any(weights.values()):
        raise LoaderError("mix: all weights are zero. Give at least one dataset a weight above 0.")
    return Stage(check_int("from_sample", start, 0), tuple(float(weights.get(name, 0)) for name in names))


def mix(
    loaders: Mapping[str, Loader],
    weights: Weights | Sequence[tuple[int, Weights]],
    *,
    epoch_samples: int | None = None,
    seed: int = 0,
) -> Loader:
    """A loader that draws from named loaders by weight. Each goes through its own passes, with nothing repeated in one.

        mixed = mix({"web": web, "code": code}, {"web": 0.7, "code": 0.3})

    Weights are shares of the samples, and a list of `(from_sample, weights)` changes them in stages. A batch also has
    `dataset` `[B]` int64, an index into `mixed.datasets`, and `id` counts within that dataset. An epoch is
    `epoch_samples`, by default the datasets' sizes together. The engine and its settings are the first loader's.
    """
    if not isinstance(loaders, Mapping) or not loaders:
        raise TypeError(f"loaders must be a dict from name to loader, not {loaders!r}")
    if not all(isinstance(name, str) and isinstance(loader, Loader) for name, loader in loaders.items()):
        raise TypeError("loaders must be a dict from a string to a Loader")
    names = list(loaders)
    given: Sequence[Any] = [(0, weights)] if not isinstance(weights, list | tuple) else weights
    if not all(
        isinstance(stage, list | tuple) and len(stage) == 2 and isinstance(stage[1], Mapping) for stage in given
    ):
        raise TypeError(
            f"weights must be a dict from name to number, or a list of (from_sample, dict), not {weights!r}"
        )
    stages = [_stage(start, shares, names) for start, shares in given]
    starts = [stage.start for stage in stages]
    if starts[:1] != [0] or starts != sorted(set(starts)):
        raise LoaderError(f"mix: the stages begin at samples {starts}. Begin the first at 0, and each other later.")
    if unweighted := [name for name in names if not any(name in shares for _, shares in given)]:
        raise LoaderError(f"mix: {unweighted[0]!r} has no weight. Give it one, which may be 0.")
    members = seeded_apart([member(name, maker_of(loader)) for name, loader in loaders.items()])
    # Each dataset raises or skips as it was told to, and the mixture has all their budgets together.
    budgets: list[Any] = [
        each.batches.options.max_errors for each in members if each.batches.options.on_error == "skip"
    ]
    errors: Any = {"on_error": "skip", "max_errors": None if None in budgets else sum(budgets)} if budgets else {}
    options = dataclasses.replace(members[0].batches.options, seed=seed, drop_last=False, **errors)
    epoch_samples = None if epoch_samples is None else check_int("epoch_samples", epoch_samples)
    return Loader(BlockMaker(Mixture(members, stages, epoch_samples, options, runner)))
