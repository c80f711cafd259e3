"""The datasets of a mixture, and whether they can be mixed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raydata_loaders.arrays import groups
from raydata_loaders.batches.base import Batches
from raydata_loaders.batches.blocks import Block
from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.batches.planned import Planned
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.disk import could_hold
from raydata_loaders.files.requests import together
from raydata_loaders.index.scanner import Call, Runner
from raydata_loaders.options import Options, Scope
from raydata_loaders.plan.ranks import Steps

T = TypeVar("T")

_READERS = 32  # Each holds descriptors, and a task's rows from so many fill the requests in flight.
_TWIN_SEEDS = 1 << 64  # apart

# Opens a `Runner` on the engine of some options.
Runners = Callable[[Options], AbstractContextManager[Runner]]


class Drawn(NamedTuple):
    """One dataset's rows in some steps, with the pass and the step of each. It has the mixture's `places` there."""

    number: int
    ids: np.ndarray
    passes: np.ndarray
    steps: np.ndarray
    places: np.ndarray


@dataclass(frozen=True)
class Member:
    """One dataset, drawn from without end. A draw is a sample or, if the dataset has buckets, a batch."""

    name: str
    maker: BlockMaker
    batches: Planned
    twin: int = 0  # Among datasets that came with one seed, each has another number, and so another seed.

    @property
    def draws_a_pass(self) -> int:
        return self.batches.num_samples if self.batches.batch_size else self.batches.num_batches

    @property
    def mean_rows(self) -> float:
        """In a batch of its own."""
        batches = self.batches
        left_out = batches.plan.in_short_batches * batches.options.drop_last
        return batches.batch_size or (batches.num_samples - left_out) / batches.num_batches

    def fingerprint(self) -> dict[str, Any]:
        """Without what has no say in its draws."""
        ignored = Options.names(Scope.CUTS) if self.batches.batch_size else ()
        return {name: value for name, value in self.batches.identity.stream.items() if name not in ignored}

    def with_batches(self, batches: Batches) -> Member:
        return self if batches is self.batches else self.with_maker(replace(self.maker, batches=batches))

    def with_maker(self, maker: BlockMaker) -> Member:
        return replace(member(self.name, maker), twin=self.twin)

    def seed_of_twin(self, twin: int) -> int:
        return self.batches.options.seed + (twin - self.twin) * _TWIN_SEEDS

    def with_seed(self, seed: Any) -> Member:
        """As the twin that has that seed, if one has."""
        later, other = divmod(seed - self.batches.options.seed, _TWIN_SEEDS) if type(seed) is int else (0, 0)
        if other or not later or self.twin + later < 0:
            return self
        seeded = self.with_batches(self.batches.with_options(replace(self.batches.options, seed=seed)))
        return replace(seeded, twin=self.twin + later)

    def samples(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids of `draws`, which ascend, end to end, the pass of each, and how many each draw has."""
        plan, (passes, within) = self.batches.plan, np.divmod(draws, self.draws_a_pass)
        first, found = int(passes.min()), []
        for later, at in groups(passes - first):
            if self.batches.batch_size:
                found.append((plan.places(first + later, within[at]), np.ones(len(at), np.int64)))
            else:
                found.append(plan.batches(first + later, within[at]))
        places, sizes = map(np.concatenate, zip(*found, strict=True))
        return *self.batches.drawn(places, np.repeat(passes, sizes)), sizes

    def first_row(self) -> Block:
        ids, passes, sizes = self.samples(np.zeros(1, np.int64))
        return self.batches.block(ids, passes, sizes, np.ones(1, bool))

    def form(self, first_row: Block) -> Any:
        """What its rows must share with the others' to be in one batch."""
        (stack,) = self.maker.mapped(first_row, Steps.one(0, 0)).stacks
        padding, forms = self.batches.padding(), {}
        for key, values in next(stack.arrays()).items():
            ragged = f"{key}_lengths" in stack.columns or padding.get(key, 0) is None
            forms[key] = stack.columns[key].coding.dtype, values.shape[1 + ragged :], padding.get(key, 0)
        return forms


def member(name: str, maker: BlockMaker) -> Member:
    if not isinstance(maker.batches, Planned):
        raise LoaderError(f"mix: {name!r} is a mixture itself. Put its loaders in this one, with their weights scaled.")
    if maker.stages:
        raise LoaderError(
            f"mix: {name!r} runs {maker.maps[maker.stages[0]].name} in actors, which only a whole mixture can. "
            'Mix first, as in mix(...).map_batches(...), where batch["dataset"] tells the rows apart.'
        )
    return Member(name, maker, maker.batches)


def seeded_apart(members: Sequence[Member], taken: Collection[int] = ()) -> list[Member]:
    """With no seed twice, and none that is `taken`. Datasets with one seed would have the same orders and draws."""
    used, found = set(taken), []
    for each in members:
        seed = next(seed for seed in map(each.seed_of_twin, itertools.count()) if seed not in used)
        used.add(seed)
        found.append(each.with_seed(seed))
    return found


def read_all(members: Sequence[Member], reads: Sequence[Callable[[], T]]) -> list[T]:
    """The result of each member's read. The requests of many are in flight together."""
    remote = [at for at, each in enumerate(members) if each.batches.only_fetches]
    done = dict(zip(remote, together([reads[at] for at in remote], _READERS), strict=True))
    return [done[at] if at in done else read() for at, read in enumerate(reads)]


def fit_a_node(members: Sequence[Member]) -> bool:
    """Whether a node has room for all that each would stage by itself."""
    catalogs = [each.batches.catalog for each in members if each.batches.catalog]
    size = sum({name: size for catalog in catalogs for name, size in catalog.copies().items()}.values())
    return not size or could_hold(size, max(catalog.limits.staged_bytes for catalog in catalogs))


def _of_one_form(members: Sequence[Member]) -> bool:
    rows = read_all(members, [each.first_row for each in members])
    first, *others = (each.form(row) for each, row in zip(members, rows, strict=True))
    return all(form == first for form in others)


def share_batches(members: Sequence[Member], runners: Runners, options: Options) -> bool:
    """Whether their rows can be mixed within a batch. A task finds out, since making a row runs the user's code."""
    size = members[0].batches.batch_size
    if not size or not all(each.batches.by_row and each.batches.batch_size == size for each in members):
        return False
    call = Call(_of_one_form, [f"the dataset {each.name!r}" for each in members], cost=len(members))
    with runners(options) as run:
        (alike,) = run("Comparing datasets", [call], members)
    return alike


def common_tables(members: Sequence[Member]) -> Mapping[str, Sequence[str]]:
    """The tables of ids, which must be the same wherever two datasets have one."""
    tables: dict[str, tuple[str, Sequence[str]]] = {}
    for each in members:
        for what, entries in each.batches.id_tables().items():
            name, known = tables.setdefault(what, (each.name, entries))
            if list(known) != list(entries):
                raise LoaderError(
                    f"mix: {name!r} and {each.name!r} number their {what} differently, so an id would mean two things. "
                    "Give both the same tokenizer=, vocab=, labels= or speakers=, or put all sessions in one loader."
                )
    return {what: entries for what, (_, entries) in tables.items()}
