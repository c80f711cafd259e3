"""What a task does: make the batches of some steps, and run the chain of maps on them."""

from __future__ import annotations

import copy
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from raydata_loaders.arrays import bounds
from raydata_loaders.batches.base import Batches
from raydata_loaders.batches.blocks import Block, joined
from raydata_loaders.batches.drafts import BatchDraft
from raydata_loaders.batches.generators import again_if_torch_arrives
from raydata_loaders.batches.maps import Map
from raydata_loaders.batches.planned import Planned
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.files.requests import metering
from raydata_loaders.options import Limits
from raydata_loaders.pickling import WithoutCaches
from raydata_loaders.plan.ranks import Steps
from raydata_loaders.transforms import MaskTokens, SpecAugment
from raydata_loaders.transforms.draws import Draws, drawing
from raydata_loaders.transforms.padding import LABEL_PADDING


def _seeded(maps: Sequence[Map], work: Callable[[], Block]) -> Block:
    return work() if all(each.ours for each in maps) else again_if_torch_arrives(work)


def _check_padded_keys(batches: Batches, block: Block) -> None:
    """Where no map can add a key, one that the batches lack is misspelt. A mixture's datasets may differ in theirs."""
    for stack in block.stacks if batches.datasets == 1 else ():
        if unknown := sorted({*(batches.options.pad_values or ())} - {*stack.columns, *LABEL_PADDING}):
            raise LoaderError(
                f"pad_values names {first_few(unknown)}, and a batch has {first_few(list(stack.columns))}."
            )


@dataclass(frozen=True)
class Chain:
    """A loader's maps from the place `first` on, as far as one process runs them. Then it pads, unless `ragged`."""

    maps: tuple[Map, ...]
    first: int
    seed: int
    limits: Limits
    ragged: bool

    def run(self, block: Block) -> Block:
        for number, each in enumerate(self.maps if block.drafts else (), self.first):
            block = block.with_drafts(each.apply(block.drafts, self.seed, number))
        return block if self.ragged else block.finished(self.limits)

    def advance(self, block: Block) -> Block:
        """Run as a stage. The maps get a copy, as they may write to it and may have to run again."""
        began, cpu = time.perf_counter(), time.process_time()
        made = _seeded(self.maps, lambda: self.run(copy.deepcopy(block)))
        made.stage_seconds += time.perf_counter() - began
        made.cpu_seconds += time.process_time() - cpu
        made.earlier_bytes += block.nbytes
        return made

    def led_by(self, first: Map) -> Chain:
        return replace(self, maps=(first, *self.maps[1:]))


@dataclass(frozen=True)
class BlockMaker(WithoutCaches):
    """A loader without its position. This is what is sent to the workers.

    Each map that has actors begins a stage, which has the plain maps after it too. Tasks do all before the first.
    The last of all these pads the block, unless it is to stay `ragged` for a `collate_fn`.
    """

    batches: Batches
    maps: tuple[Map, ...] = ()
    ragged: bool = False

    @functools.cached_property
    def _made(self) -> Iterator[int]:
        return itertools.count()

    @functools.cached_property
    def stages(self) -> list[int]:
        """The places in `maps` of those that have actors."""
        return [number for number, each in enumerate(self.maps) if each.actors]

    def before_stages(self) -> BlockMaker:
        """What the tasks do where actors do the rest. It holds no model."""
        return replace(self, maps=self.maps[: self.stages[0]], ragged=True) if self.stages else self

    def without_augmentation(self) -> BlockMaker:
        """Without what the reader and our own transforms add. A user's functions stay."""
        maps = tuple(each for each in self.maps if type(each.fn) is not SpecAugment)
        return replace(self, batches=self.batches.without_augmentation(), maps=maps)

    def chains(self) -> list[Chain]:
        """What each stage does."""
        return [self._chain(*span) for span in itertools.pairwise([*self.stages, len(self.maps)])]

    def _chain(self, first: int, stop: int) -> Chain:
        options = self.batches.options
        return Chain(self.maps[first:stop], first, options.seed, options.limits, self.ragged or stop < len(self.maps))

    def make(self, steps: Steps) -> Block:
        """All of it, in this process."""
        return self._make(functools.partial(self._read, steps))

    def make_of(self, ids: np.ndarray, sizes: np.ndarray) -> Block:
        """Batches of these `ids`, end to end, as in epoch 0. The maps' generators are seeded by each one's first id."""
        batches, zeros = self.batches, np.zeros_like(sizes)
        assert isinstance(batches, Planned)
        steps = Steps.of_batches(zeros, ids[bounds(sizes)[:-1]], zeros)
        epochs = batches.options.drawn_epochs(np.zeros_like(ids))
        return self._make(lambda: self._drafted(batches.block(ids, epochs, sizes, np.ones(len(ids), bool)), steps))

    def _make(self, read: Callable[[], Block]) -> Block:
        began, cpu = time.perf_counter(), time.process_time()
        chain = self._chain(0, min(self.stages, default=len(self.maps)))
        with metering() as traffic:
            block = _seeded(self.maps, lambda: chain.run(read()))
        if self.batches.options.pad_values and not self.maps:
            _check_padded_keys(self.batches, block)
        block.seconds = time.perf_counter() - began
        block.cpu_seconds = time.process_time() - cpu
        block.traffic = traffic
        block.first = not next(self._made)
        for chain in self.chains():
            block = chain.advance(block)
        return block

    def mapped(self, block: Block, steps: Steps) -> Block:
        """A mixture's `block` of these batches, after all maps."""
        return self._chain(0, len(self.maps)).run(self._drafted(block, steps))

    def _drafted(self, block: Block, steps: Steps) -> Block:
        """As drafts that know their steps, if maps are still to run."""
        passes, block.passes = block.passes, None
        if not (block.drafts or self.maps or self.ragged):
            return block
        epochs, drafts = self.batches.options.drawn_epochs(steps.epochs).tolist(), block.drafts
        if not drafts and self._only_masks:
            return self._masked(block, np.array(epochs), passes)
        if not drafts:
            batches = list(block.arrays())
            sizes = [len(batch["id"]) for batch in batches]
            by_row = np.split(np.repeat(epochs, sizes) if passes is None else passes, bounds(sizes)[1:-1])
            drafts = list(map(BatchDraft.of, batches, by_row, block.flat_lengths()))
        each = zip(epochs, steps.ks.tolist(), strict=True)
        pad_values = self.batches.options.pad_values
        return block.with_drafts(
            [replace(one, steps=list(itertools.islice(each, len(one.sizes))), pad_values=pad_values) for one in drafts]
        )

    @property
    def _only_masks(self) -> bool:
        return [type(each.fn) for each in self.maps] == [MaskTokens] and not (self.stages or self.ragged)

    def _masked(self, block: Block, epochs: np.ndarray, passes: np.ndarray | None) -> Block:
        """All batches in one call, since taking them apart for it would cost more than masking does."""
        masks = cast(MaskTokens, self.maps[0].fn)
        sizes = np.empty(len(block), np.int64)
        sizes[block.order.argsort(kind="stable")] = np.concatenate([stack.sizes for stack in block.stacks])
        passes = epochs.repeat(sizes) if passes is None else passes
        for number, stack in enumerate(block.stacks):
            by_row = passes[np.repeat(block.order == number, sizes)]
            with drawing(Draws(self.batches.options.seed, by_row, stack.columns["id"].wide(), {})):
                stack.columns = masks.columns(stack.columns)
        return block

    def _read(self, steps: Steps) -> Block:
        slices = np.flatnonzero(steps.sliced & ~steps.filler).tolist()
        if not slices:
            return self._drafted(self.batches.make(steps), steps)
        if len(steps.ks) == 1:
            return self._slice(steps)
        edges = sorted({0, *slices, *(at + 1 for at in slices), len(steps.ks)})
        return joined([self._read(steps.at(slice(*span))) for span in itertools.pairwise(edges)])

    def _slice(self, step: Steps) -> Block:
        """Rows of the finished batch, so that what a function draws or computes for a batch is as on one rank.

        Where a key has no rows to cut, as in flattened tokens, the slice's samples make a batch of their own. Only
        both sizes together show that: a `collate_fn` may put time first, and that may be as long as one of them.
        """
        own = self.batches.make(step)
        padded = any(column.shapes for stack in own.stacks for column in stack.columns.values())
        if isinstance(self.batches, Planned) and self.batches.by_row and not (padded or self.maps or self.ragged):
            return self._drafted(own, step)  # The other rows have no say in these, so they need not be read.
        whole = self.batches.make(step.whole())
        if not all(stack.by_row for stack in (*own.stacks, *whole.stacks)):
            return self._drafted(own, step)
        whole, kept = self._drafted(whole, step), slice(int(step.starts[0]), int(step.stops[0]))
        stacks = [stack.rows(kept.start, kept.stop) for stack in whole.stacks]
        return replace(own, stacks=stacks, drafts=[replace(draft, kept=kept) for draft in whole.drafts], passes=None)
