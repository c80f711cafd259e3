"""A block: the finished batches of one task, still in their narrow form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raydata_loaders.arrays import Column, bounds, computable, groups, narrow, widen
from raydata_loaders.batches.drafts import BatchDraft
from raydata_loaders.errors import Skipped
from raydata_loaders.files.requests import Traffic
from raydata_loaders.options import Limits
from raydata_loaders.transforms.padding import fill_of, padded, padded_batch


@dataclass
class Stack:
    """Batches with the same keys and dtypes, end to end. Batch b has `sizes[b]` rows."""

    columns: dict[str, Column]
    sizes: np.ndarray
    flat_lengths: np.ndarray | None = None  # each row's tokens, if a batch has all its rows end to end

    @classmethod
    def of(cls, batches: Sequence[Mapping[str, np.ndarray]]) -> Stack:
        columns = {}
        for name in batches[0]:
            arrays = [batch[name] for batch in batches]
            by_row = all(values.shape[:1] == batch["id"].shape for values, batch in zip(arrays, batches, strict=True))
            if not any(values.ndim for values in arrays):
                columns[name] = Column.numbers(np.stack(arrays))
            elif by_row and len({values.shape[1:] for values in arrays}) == 1:
                columns[name] = narrow(np.concatenate(arrays))
            else:
                columns[name] = Column.flat(np.concatenate([a.ravel() for a in arrays]), [a.shape for a in arrays])
        return cls(columns, np.array([len(batch["id"]) for batch in batches]))

    def edges(self, column: Column) -> np.ndarray:
        """Where each batch begins in the column's values."""
        return bounds(self.sizes if column.shapes is None else [math.prod(shape) for shape in column.shapes])

    @property
    def by_row(self) -> bool:
        """Whether the first axis of every key is as long as its batch."""
        rows = [(size,) for size in self.sizes.tolist()]
        flat = (column.shapes for column in self.columns.values() if column.shapes is not None)
        return all([shape[:1] for shape in shapes] == rows for shapes in flat)

    def rows(self, start: int, stop: int) -> Stack:
        """A slice of its one batch."""
        columns = {}
        for name, column in self.columns.items():
            if column.shapes is None:
                columns[name] = Column(column.values[start:stop], column.coding)
            else:
                values = column.values.reshape(column.shapes[0])[start:stop]
                columns[name] = Column(values.reshape(-1), column.coding, [values.shape])
        return Stack(columns, np.array([stop - start]))

    def count_valid(self) -> np.ndarray:
        return np.add.reduceat(self.columns["valid"].values, bounds(self.sizes)[:-1], dtype=np.int64)

    def arrays(self) -> Iterator[dict[str, np.ndarray]]:
        """Each batch as new NumPy arrays."""
        edges = {name: self.edges(column) for name, column in self.columns.items()}
        for at in range(len(self.sizes)):
            batch = {}
            for name, column in self.columns.items():
                values = widen(column.values[edges[name][at] : edges[name][at + 1]], column.coding)
                batch[name] = computable(
                    values.reshape(column.shapes[at]) if column.shapes else values, column.coding.dtype
                )
            yield batch


@dataclass
class Block:
    """Step s is the next batch of `stacks[order[s]]`. Most blocks have one stack.

    While maps are still to run, it has no stacks, and its steps are the batches of `drafts`.
    """

    stacks: list[Stack]
    order: np.ndarray
    padding: np.ndarray  # [steps, 2]: the items that are not padding, and all items
    bad: dict[int, dict[Any, Skipped]] = field(default_factory=dict)  # by step, then by id or by (dataset, id)
    seconds: float = 0.0
    stage_seconds: float = 0.0  # in the stages, after its `seconds` in the task
    earlier_bytes: int = 0  # of the blocks that the stages made it from
    cpu_seconds: float = 0.0
    first: bool = False  # in its process, so that its time includes imports and opening files
    traffic: Traffic = field(default_factory=Traffic)
    drafts: list[BatchDraft] = field(default_factory=list)
    passes: np.ndarray | None = None  # for the maps: what each row draws by, if not by its step's epoch

    def __len__(self) -> int:
        return len(self.order)

    @property
    def nbytes(self) -> int:
        stacked = sum(column.values.nbytes for stack in self.stacks for column in stack.columns.values())
        return stacked + sum(draft.nbytes for draft in self.drafts)

    def count_valid(self) -> np.ndarray:
        if self.drafts:
            batches = (batch for draft in self.drafts for batch in draft.batches())
            return np.array([batch.own_rows().marks.valid.sum() for batch in batches])
        if len(self.stacks) == 1:
            return self.stacks[0].count_valid()
        counts = np.empty(len(self), np.int64)
        counts[np.argsort(self.order, kind="stable")] = np.concatenate([stack.count_valid() for stack in self.stacks])
        return counts

    def arrays(self) -> Iterator[dict[str, np.ndarray]]:
        batches = [stack.arrays() for stack in self.stacks]
        return (next(batches[number]) for number in self.order.tolist())

    def flat_lengths(self) -> Iterator[np.ndarray | None]:
        """Those of each step."""
        by_batch = [
            itertools.repeat(None)
            if stack.flat_lengths is None
            else iter(np.split(stack.flat_lengths, bounds(stack.sizes)[1:-1]))
            for stack in self.stacks
        ]
        return (next(by_batch[number]) for number in self.order.tolist())

    def with_drafts(self, drafts: list[BatchDraft]) -> Block:
        return replace(self, stacks=[], drafts=drafts)

    def at(self, steps: slice) -> Block:
        """Those steps of a block of drafts. What it cost goes with its first step."""
        numbers = range(len(self))[steps]
        drafts = [batch for draft in self.drafts for batch in draft.batches()][steps]
        bad = {at - numbers.start: found for at, found in self.bad.items() if at in numbers}
        part = Block([], self.order[steps], self.padding[steps]) if numbers.start else self
        return replace(part, order=self.order[steps], padding=self.padding[steps], bad=bad, drafts=drafts)

    def finished(self, limits: Limits) -> Block:
        """With its drafts padded."""
        if not self.drafts:
            return self
        padding = self.padding + np.concatenate([draft.count_padding(limits) for draft in self.drafts])
        stacks: list[Stack] = []
        orders = []
        for stacks_of_run, order in map(_stacked_run, itertools.groupby(self.drafts, _is_plain)):
            orders.append(len(stacks) + order)
            stacks += stacks_of_run
        return replace(self, stacks=stacks, order=np.concatenate(orders), padding=padding, drafts=[])


def _is_plain(draft: BatchDraft) -> bool:
    """Whether it is one whole batch with no narrow column, and so can share a stack with its neighbours."""
    narrow = any(isinstance(values, Column) for values in draft.final().values())
    return len(draft.sizes) == 1 and draft.kept is None and not narrow


def _stack(draft: BatchDraft) -> Stack:
    columns = {
        name: padded(name, values, draft.sizes, fill_of(name, draft.pad_values))
        for name, values in draft.final().items()
    }
    stack = Stack(columns, draft.sizes)
    return stack if draft.kept is None else stack.rows(draft.kept.start, draft.kept.stop)


def _padded_arrays(draft: BatchDraft) -> dict[str, np.ndarray]:
    return {name: padded_batch(name, rows, fill_of(name, draft.pad_values)) for name, rows in draft.marked().items()}


def _stacked_run(run: tuple[bool, Iterator[BatchDraft]]) -> tuple[list[Stack], np.ndarray]:
    plain, drafts = run
    if plain:
        return stacked(list(map(_padded_arrays, drafts)))
    stacks = list(map(_stack, drafts))
    return stacks, np.repeat(np.arange(len(stacks)), [len(stack.sizes) for stack in stacks])


def joined(blocks: Sequence[Block]) -> Block:
    """The steps of `blocks`, one after the other."""
    first_stacks = bounds([len(block.stacks) for block in blocks]).tolist()
    first_steps = bounds([len(block) for block in blocks]).tolist()
    return Block(
        [stack for block in blocks for stack in block.stacks],
        np.concatenate([first + block.order for first, block in zip(first_stacks, blocks, strict=False)]),
        np.concatenate([block.padding for block in blocks]),
        {first + at: bad for first, block in zip(first_steps, blocks, strict=False) for at, bad in block.bad.items()},
        drafts=[draft for block in blocks for draft in block.drafts],
    )


def stacked(batches: Sequence[Mapping[str, np.ndarray]]) -> tuple[list[Stack], np.ndarray]:
    """Any batches as a block's `stacks` and `order`."""
    forms: dict[object, int] = {}
    order = np.array([forms.setdefault(tuple((k, v.dtype) for k, v in b.items()), len(forms)) for b in batches])
    return [Stack.of([batches[at] for at in places.tolist()]) for _, places in groups(order)], order
