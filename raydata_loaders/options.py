"""The keywords that all recipes share, declared and checked once."""

from __future__ import annotations

import dataclasses
import difflib
import enum
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict, TypeVar

import numpy as np

from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.groups import Group, group_of
from raydata_loaders.keys import withheld

T = TypeVar("T")

_REMOTE_ARGS = ("num_cpus", "num_gpus", "memory", "resources", "label_selector", "runtime_env", "enable_task_events")


def check_int(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if least is not None and int(value) < least:
        raise LoaderError(f"{name}={value} is too small. Pass {least} or more.")
    return int(value)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise LoaderError(f"{name}={value!r} is not known. Pass {' or '.join(map(repr, choices))}.")


def strings(name: str, value: Any) -> tuple[str, ...]:
    """One string or several, as a tuple. A set is sorted, as each process would give it another order."""
    values = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in values):
        raise TypeError(f"{name} must be a string or a sequence of strings, not {value!r}")
    return tuple(sorted(values)) if isinstance(value, set | frozenset) else values


def refuse_unknown(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(known)}."
            raise TypeError(f"unexpected {what} {name!r}. {hint}")


def from_keywords(cls: type[T], what: str, given: Mapping[str, Any] | None) -> T:
    """The dataclass `cls` from a user's dict, with a hint for a misspelt key."""
    if isinstance(given, cls):
        return given
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"expected a dict of {what}s, not {given!r}")
    refuse_unknown(what, given or {}, (f.name for f in dataclasses.fields(cls)))  # type: ignore[arg-type]
    return cls(**(given or {}))


@dataclass(frozen=True)
class Limits:
    """Bounds that turn a runaway input into a quick refusal, and the last two on what fetching may use."""

    line_length: int = 16 << 20
    json_depth: int = 100
    decompressed_bytes: int = 256 << 30
    compression_ratio: int = 200
    clip_seconds: int = 4 * 3600
    image_pixels: int = 1 << 27
    batch_bytes: int = 4 << 30
    staged_bytes: int = 32 << 30
    requests: int = 128

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, check_int(f"limits[{name!r}]", value))

    def check(self, name: str, amount: float, what: str) -> None:
        limit = getattr(self, name)
        if amount > limit:
            raise BadData(f"{what} is over the limit of {limit:,}", f'Raise limits={{"{name}": ...}}')

    def check_batch(self, size: int) -> None:
        if size > self.batch_bytes:
            raise LoaderError(
                f"A batch would take {size:,} bytes, over the limit of {self.batch_bytes:,}. "
                'Make batches smaller, or raise limits={"batch_bytes": ...}.'
            )


class SharedKeywords(TypedDict, total=False):
    """What loaders and `read_*` functions both take. `Options` has the defaults, and a test keeps the two alike."""

    shuffle: bool
    shuffle_run: int | None
    on_error: str
    max_errors: int | None
    cache_dir: str | os.PathLike[str] | None
    filesystem: Any
    ray_remote_args: Mapping[str, Any] | None
    limits: Mapping[str, int]
    natural_order: bool


class LoaderKeywords(SharedKeywords, total=False):
    seed: int
    drop_last: bool
    engine: str
    prefetch: int
    bucket_ties: str
    pad_values: Mapping[str, float] | None
    group: Any


class OptionKeywords(LoaderKeywords, total=False):
    batch_size: int | None


class ReaderKeywords(SharedKeywords, total=False):
    seed: int | None
    epoch: int | None
    include_paths: bool
    narrow: bool
    subset: Any


def keywords_of(declared: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `keywords` that a TypedDict declares."""
    return {name: value for name, value in keywords.items() if name in declared.__annotations__}


class Scope(enum.Flag):
    """What an option has a say in, and how it is handed on. Every list of options derives from this."""

    # An option has exactly one of these.
    ORDER = enum.auto()  # which samples come when, and their draws
    CUTS = enum.auto()  # how that order is cut into batches
    BUCKETS = enum.auto()  # which samples share a bucket. A fingerprint has it only where buckets go by length.
    PADDING = enum.auto()  # what pads a batch. A fingerprint has it only where that is not 0.
    SCAN = enum.auto()  # how the files are opened, so it cannot change afterwards
    RUN = enum.auto()  # how the work is done, and never which samples a batch has
    ROWS = enum.auto()  # what a Dataset holds. No loader has it.

    # And any of these.
    MIXTURE = enum.auto()  # A mixture has its own, and does not hand it to its datasets.
    SECRET = enum.auto()  # It may hold credentials, which stay out of pickles and `repr`.

    PLAN = ORDER | CUTS  # in every fingerprint, so a state with another value is refused
    EFFECT = PLAN | BUCKETS | PADDING | SCAN | RUN | ROWS


def _option(default: Any, scope: Scope) -> Any:
    return field(default=default, repr=Scope.SECRET not in scope, metadata={"scope": scope})


def _pad_values(given: Any) -> dict[str, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and isinstance(value, numbers.Real) for name, value in given.items()
    ):
        raise TypeError(f'pad_values must be a dict from key to number, such as {{"tags": -100}}, not {given!r}')
    return {name: int(value) if float(value).is_integer() else float(value) for name, value in given.items()} or None


@dataclass(frozen=True)
class Options:
    """See `Loader` for what each means."""

    batch_size: int | None = _option(None, Scope.CUTS)
    seed: int = _option(0, Scope.ORDER | Scope.MIXTURE)
    shuffle: bool = _option(True, Scope.ORDER)
    shuffle_run: int | None = _option(None, Scope.ORDER)
    drop_last: bool = _option(False, Scope.CUTS | Scope.MIXTURE)
    on_error: str = _option("raise", Scope.RUN)
    max_errors: int | None = _option(100, Scope.RUN)
    engine: str = _option("ray", Scope.RUN | Scope.MIXTURE)
    cache_dir: str | os.PathLike[str] | None = _option(None, Scope.SCAN | Scope.SECRET)
    filesystem: Any = _option(None, Scope.SCAN | Scope.SECRET)
    prefetch: int = _option(2, Scope.RUN | Scope.MIXTURE)
    ray_remote_args: Mapping[str, Any] | None = _option(None, Scope.RUN | Scope.MIXTURE | Scope.SECRET)
    limits: Limits = _option(Limits(), Scope.SCAN)
    natural_order: bool = _option(True, Scope.SCAN)
    bucket_ties: str = _option("random", Scope.BUCKETS)
    pad_values: Mapping[str, float] | None = _option(None, Scope.PADDING)
    group: Group | None = _option(None, Scope.RUN | Scope.MIXTURE)

    @classmethod
    def names(cls, scope: Scope) -> list[str]:
        """Of the options that have any of `scope`, in the order above, which is also theirs in a state."""
        return [each.name for each in dataclasses.fields(cls) if each.metadata["scope"] & scope]

    def __post_init__(self) -> None:
        least = {"batch_size": 1, "seed": None, "shuffle_run": 1, "max_errors": 0, "prefetch": 0}
        for name, bound in least.items():
            value = getattr(self, name)
            if value is not None or name not in ("batch_size", "shuffle_run", "max_errors"):
                object.__setattr__(self, name, check_int(name, value, bound))
        for name in ("shuffle", "drop_last", "natural_order"):
            check_choice(name, getattr(self, name), (True, False))
            object.__setattr__(self, name, bool(getattr(self, name)))
        check_choice("on_error", self.on_error, ("raise", "skip"))
        check_choice("bucket_ties", self.bucket_ties, ("order", "random"))
        object.__setattr__(self, "group", None if self.group is None else group_of(self.group))
        object.__setattr__(self, "pad_values", _pad_values(self.pad_values))
        check_choice("engine", self.engine, ("ray", "inline"))
        refuse_unknown("ray_remote_args key", self.ray_remote_args or {}, _REMOTE_ARGS)
        object.__setattr__(self, "limits", from_keywords(Limits, "limit", self.limits))  # type: ignore[arg-type]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {name: withheld(getattr(self, name)) for name in self.names(Scope.SECRET)}

    @property
    def run(self) -> int:
        """How many adjacent rows are shuffled as one, unless a store has a default of its own."""
        return (self.shuffle_run or 1) if self.shuffle else 1

    def drawn_epochs(self, epochs: np.ndarray) -> np.ndarray:
        """The epochs whose order and draws these have."""
        return epochs

    def fingerprint(self) -> dict[str, Any]:
        """The options that shape every stream, as they take effect."""
        return {name: getattr(self, name) for name in self.names(Scope.PLAN)} | {"shuffle_run": self.run}


def shared(keywords: Mapping[str, Any], declared: type = OptionKeywords, **more: Any) -> Options:
    """The options among a loader's keywords, all of which the TypedDict `declared` must have."""
    refuse_unknown("keyword argument", keywords, declared.__annotations__)
    return Options(**keywords_of(OptionKeywords, keywords) | more)


@dataclass(frozen=True)
class DatasetOptions(Options):
    """Those of a `read_*` function. Unless it is `seeded`, each execution draws a seed of its own."""

    seeded: bool = _option(False, Scope.ROWS)
    local_shuffle: bool = _option(False, Scope.ROWS)  # Whether a shard's iterator asked for the shuffle.
    epoch: int | None = _option(None, Scope.ROWS)
    include_paths: bool = _option(False, Scope.ROWS)
    narrow: bool = _option(False, Scope.ROWS)
    subset: Any = _option(None, Scope.ROWS)  # a loader over the same data

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("include_paths", "narrow"):
            check_choice(name, getattr(self, name), (True, False))
        if self.epoch is not None:
            object.__setattr__(self, "epoch", check_int("epoch", self.epoch, 0))
            if not self.seeded:
                raise LoaderError("epoch= pins the order and the draws together with seed=. Pass both.")

    def drawn_epochs(self, epochs: np.ndarray) -> np.ndarray:
        return epochs if self.epoch is None else np.full_like(epochs, self.epoch)

    def fingerprint(self) -> dict[str, Any]:
        pinned = {} if self.epoch is None else {"epoch": self.epoch}
        return super().fingerprint() | pinned | ({"local_shuffle": True} if self.local_shuffle else {})


def shared_by_datasets(keywords: Mapping[str, Any], declared: type = ReaderKeywords) -> DatasetOptions:
    """As `shared`, for a `read_*` function."""
    refuse_unknown("keyword argument", keywords, declared.__annotations__)
    seed = keywords.get("seed")
    given = {"shuffle": False, **keywords_of(ReaderKeywords, keywords), "seed": 0 if seed is None else seed}
    return DatasetOptions(**given, seeded=seed is not None)
