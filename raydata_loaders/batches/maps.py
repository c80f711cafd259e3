"""A map: one function of the chain that `map_batches` builds, on a loader or on a Dataset."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raydata_loaders.batches import generators
from raydata_loaders.batches.drafts import BatchDraft
from raydata_loaders.batches.views import View, Whole
from raydata_loaders.errors import LoaderError, StorageError, first_few
from raydata_loaders.pickling import WithoutCaches
from raydata_loaders.transforms import Crop, CutAndMask, LogMel, MaskTokens, Normalize, SpecAugment
from raydata_loaders.transforms.draws import Draws, drawing, key

# They treat each row on its own, and draw from no generator. A subclass may do neither.
OWN_TRANSFORMS = (Crop, CutAndMask, LogMel, MaskTokens, Normalize, SpecAugment)


@dataclass(frozen=True)
class Actors:
    """The pool that runs a map: from `min_size` to `max_size` actors, each with Ray's options `remote_args`."""

    min_size: int = 1
    max_size: int | None = None
    remote_args: Mapping[str, Any] = field(default_factory=dict)
    initial_size: int = 1

    @property
    def cpus(self) -> float:
        """What each actor reserves."""
        return self.remote_args.get("num_cpus", 0 if self.remote_args.get("num_gpus") else 1)

    @classmethod
    def asked_for(cls, fn: Any, compute: Any, remote_args: Mapping[str, Any]) -> Actors | None:
        """From Ray Data's keywords. A function that wants no more than a CPU needs none, and runs in the read task."""
        remote_args = {name: value for name, value in remote_args.items() if value is not None}
        if hasattr(compute, "min_size"):
            most = None if compute.max_size == math.inf else int(compute.max_size)
            return cls(int(compute.min_size), most, remote_args, int(compute.initial_size))
        if compute is not None and not hasattr(compute, "size"):
            raise TypeError(f"compute must be a ray.data.ActorPoolStrategy, not {compute!r}")
        most = None if compute is None else compute.size
        own_resources = any(value > 1 if name == "num_cpus" else value for name, value in remote_args.items())
        return cls(1, most, remote_args) if isinstance(fn, type) or most or own_resources else None


def about_samples(error: LoaderError, ids: np.ndarray) -> LoaderError:
    """With `sample_ids`, for a caller that can say where those lie."""
    vars(error)["sample_ids"] = ids.tolist()
    return error


def _blamed(error: Exception, message: str) -> LoaderError:
    """A LoaderError that is of `error`'s type too, so that the user's `except` still catches it."""
    with contextlib.suppress(TypeError):
        bases = (type(error),) if isinstance(error, LoaderError) else (LoaderError, type(error))
        plain = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__module__": LoaderError.__module__}
        kind = type("LoaderError", bases, plain)
        blamed = kind(message)
        vars(blamed).update(vars(error))
        return blamed
    return LoaderError(message)


@dataclass(frozen=True, eq=False)
class Map(WithoutCaches):
    """`fn` gets each batch as `view` shows it, in calls of up to `batch_size` rows. A class is made once a process."""

    fn: Callable[..., Any]
    view: View
    random: bool = False  # whether `fn` takes a generator too
    batch_size: int | None = None
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    constructor_args: Sequence[Any] = ()
    constructor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    actors: Actors | None = None

    @property
    def name(self) -> str:
        fn = self.fn.func if isinstance(self.fn, functools.partial) else self.fn
        return getattr(fn, "__name__", type(fn).__name__)

    @property
    def ours(self) -> bool:
        return type(self.fn) in OWN_TRANSFORMS or isinstance(self.view, Whole)

    def _construct(self) -> Any:
        """Seeded, so that all actors have the same model even if its weights are random."""
        with generators.seeding(()) as seed:
            seed(key("constructor"))
            try:
                return self.fn(*self.constructor_args, **self.constructor_kwargs)
            except Exception as error:
                raise _blamed(error, f"map_batches: {self.name}() raised {type(error).__name__}: {error}") from error

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """`fn`, or the instance of that class."""
        return generators.again_if_torch_arrives(self._construct) if isinstance(self.fn, type) else self.fn

    @functools.cached_property
    def _generators(self) -> list[Any]:
        return generators.held_by(self.function, self.args, self.kwargs)

    def model(self) -> Map:
        """What an actor holds. Maps that agree in this can share a pool, however they call it."""
        return replace(self, view=View(), random=False, batch_size=None, args=(), kwargs={})

    def without_model(self) -> Map:
        """The rest, which is small enough to send along with the work."""
        return replace(self, fn=type(None), constructor_args=(), constructor_kwargs={})

    def with_model(self, model: Map) -> Map:
        """Both together again, with the instance that `model` has made."""
        whole = replace(self, fn=model.fn)
        vars(whole)["function"] = model.function
        return whole

    def apply(self, drafts: Sequence[BatchDraft], seed: int, number: int) -> list[BatchDraft]:
        """`number` is its place in the chain."""
        ours = self.ours
        if isinstance(self.view, Whole):
            return [self._call(draft, seed) for draft in drafts]
        results = []
        with contextlib.nullcontext(None) if ours else generators.seeding(self._generators, self._gpus) as reseed:
            for batch in (batch for draft in drafts for batch in draft.batches()):
                value = key(seed, *batch.steps[0], "map", number)
                if reseed:
                    reseed(value)
                more = [np.random.default_rng(value)] if self.random else []
                results.append(self._batch(batch, seed, *more))
        return results

    @property
    def _gpus(self) -> bool:
        return bool(self.actors and self.actors.remote_args.get("num_gpus"))

    def _batch(self, batch: BatchDraft, seed: int, *more: Any) -> BatchDraft:
        chunks = [self._call(chunk, seed, *more) for chunk in self.view.chunks(batch, self.batch_size)]
        if len(chunks) == 1:
            return chunks[0]
        for chunk in chunks:
            if chunk.columns.keys() != chunks[0].columns.keys():
                error = LoaderError(
                    f"map_batches: {self.name} returned {first_few(list(chunk.columns))} for the ids {_ids(chunk)}, "
                    f"and {first_few(list(chunks[0].columns))} for others. Return the same columns from each call."
                )
                raise about_samples(error, chunk.ids)
        return batch.with_chunks(chunks)

    def _call(self, draft: BatchDraft, seed: int, *more: Any) -> BatchDraft:
        function, given = self.function, self.view.given(draft)
        draws = Draws(seed, draft.marks.epochs, draft.ids, dict(draft.marks.drawn))
        try:
            with drawing(draws):
                result = self.view.call(function, given, (*more, *self.args), self.kwargs)
        except (StorageError, MemoryError):
            raise
        except Exception as error:
            what = f"map_batches: {self.name} raised {type(error).__name__} for the ids {_ids(draft)}: {error}"
            raise about_samples(_blamed(error, what), draft.ids) from error
        if draws.drawn:
            draft = replace(draft, marks=draft.marks._replace(drawn=draws.drawn))
        try:
            return self.view.taken(result, draft)
        except ValueError as error:
            what = f"map_batches: for the ids {_ids(draft)}, {self.name} {error}."
            raise about_samples(LoaderError(what), draft.ids) from None


def _ids(draft: BatchDraft) -> str:
    return first_few(draft.ids.tolist())
