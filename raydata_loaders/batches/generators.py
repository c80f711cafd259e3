"""Seeding the random generators that a user's code draws from."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np

from raydata_loaders.transforms.draws import key
from raydata_loaders.user_code import is_library, outer_values

T = TypeVar("T")

_MOST_MEMBERS = 1000  # A longer container holds data, and its first items stand for the rest.
_MOST_OBJECTS = 100_000

_turn = threading.RLock()  # A process has one set of generators, so its threads take turns.


def _renew_turn() -> None:
    """A child would wait for ever for a turn that another thread had at the fork."""
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_renew_turn)


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, np.random.Generator):
        return [value.bit_generator]
    if isinstance(value, dict | list | tuple):
        return itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_MEMBERS)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, type | FunctionType):
        if is_library(value.__module__ or "builtins"):
            return ()
        if isinstance(value, FunctionType):
            return outer_values(value)
        # Sorted, as pickling a class may change their order.
        return *(vars(value)[name] for name in sorted(vars(value))), *value.__bases__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return () if isinstance(value, ModuleType) else (type(value), *getattr(value, "__dict__", {}).values())


def _of_torch(gpus: bool) -> list[Any]:
    """Its global generators. A worker that has no use for torch is spared the import."""
    torch = sys.modules.get("torch")
    if not hasattr(torch, "default_generator"):
        return []
    assert torch is not None
    if gpus and torch.cuda.is_available():
        torch.cuda.init()
        return [torch.default_generator, *torch.cuda.default_generators]
    return [torch.default_generator]


def again_if_torch_arrives(work: Callable[[], T]) -> T:
    """If the user's code imports torch only as it runs, it has drawn from a generator that nobody seeded."""
    before = "torch" in sys.modules
    result = work()
    return result if before or "torch" not in sys.modules else work()


def held_by(*owners: Any) -> list[Any]:
    """The generators in the owners' attributes, at any depth, and among the globals that the user's code names."""
    of_torch = _of_torch(gpus=False)
    kinds = random.Random, np.random.RandomState, np.random.BitGenerator, *map(type, of_torch)
    objects = list(owners)
    # The global ones keep their own seeds.
    seen = {id(random.random.__self__), id(np.random.random.__self__), *map(id, of_torch)}  # type: ignore[attr-defined]
    for value in itertools.islice(objects, _MOST_OBJECTS):
        for member in _members(value):
            if not isinstance(member, str | int | float) and id(member) not in seen:
                seen.add(id(member))
                objects.append(member)
    return [each for each in objects if isinstance(each, kinds) and not isinstance(each, random.SystemRandom)]


def _seed(generator: Any, value: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(value).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed([value & 0xFFFFFFFF, value >> 32])
    elif isinstance(generator, random.Random):
        generator.seed(value)
    else:
        generator.manual_seed(value)


def _restorer(generator: Any) -> Callable[[], Any]:
    """A function that gives it back the state that it has now."""
    if isinstance(generator, np.random.BitGenerator):
        return functools.partial(setattr, generator, "state", generator.state)
    if hasattr(generator, "getstate"):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())


@contextlib.contextmanager
def seeding(held: Sequence[Any], gpus: bool = False) -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds Python's, NumPy's and torch's generators and those `held`. All are put back."""
    of_torch = _of_torch(gpus)

    def seed(value: int) -> None:
        random.seed(value)
        # Python has the same algorithm, so without the third word the two would draw the same numbers.
        np.random.seed([value & 0xFFFFFFFF, value >> 32, 1])
        for generator in of_torch:
            generator.manual_seed(value)  # `torch.manual_seed` would always seed the GPUs, also the trainer's.
        for number, generator in enumerate(held):
            _seed(generator, key(value, number))

    with _turn, contextlib.ExitStack() as afterwards:
        for generator in (random, np.random, *of_torch, *held):
            afterwards.callback(_restorer(generator))
        yield seed
