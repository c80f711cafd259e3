"""Batches that follow a `Plan`: all but mixtures."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydata_loaders.arrays import Column, bounds, groups
from raydata_loaders.batches.base import Batches, DrawnRows
from raydata_loaders.batches.blocks import Block, Stack
from raydata_loaders.batches.runs import Runs
from raydata_loaders.batches.selection import Choosable, Selection
from raydata_loaders.errors import LoaderError, enforce_budget
from raydata_loaders.index.array_file import Arrays
from raydata_loaders.index.catalog import Catalog, check_indexes
from raydata_loaders.index.reader import BadRows, Read, Reader
from raydata_loaders.options import Options
from raydata_loaders.plan.batches import Plan
from raydata_loaders.plan.ranks import Position, Steps
from raydata_loaders.transforms.padding import LABEL_PADDING


class Planned(Batches):
    """A subclass says what the plan's places stand for, and how to read those samples."""

    by_row = True  # Whether every key has an entry for each row, so that a mixture can put rows together.
    catalog: Catalog | None = None
    selection: Choosable

    def __init__(
        self, options: Options, sizes: np.ndarray, rows: np.ndarray, sync: int = 1, runs: Runs | None = None
    ) -> None:
        """Bucket b has `sizes[b]` samples, `rows[b]` to a batch."""
        self.options = options
        self.runs = runs = runs or Runs(options.run)
        # Where buckets take turns, a longer run than a batch would only cut batches in two.
        run = np.minimum(runs.length, rows) if runs.shift and not self.batch_size else runs.length
        self.plan = Plan(
            sizes,
            rows,
            seed=options.seed,
            shuffle=options.shuffle,
            run=run,
            shift=runs.shift,
            drop_last=options.drop_last,
            sync=sync,
        )
        self.num_samples, self.num_batches = self.plan.num_samples, self.plan.num_batches
        if not self.num_batches:
            raise LoaderError(
                f"With drop_last=True, {self.num_samples:,} samples make no full batch. "
                "Pass drop_last=False, or make batches smaller."
            )

    @functools.cached_property
    def only_fetches(self) -> bool:
        """Whether `read` may wait for requests, and runs none of the user's code, so that any thread can call it."""
        return self.reader is not None and self.reader.catalog.access != "local" and not self.reader.runs_users_code

    def padding(self) -> dict[str, float | None]:
        """For each key that is padded with anything but 0: its value, or None for each row's own least."""
        return {**LABEL_PADDING, **self._padding_as_read(), **self._other_padding()}

    def _padding_as_read(self) -> dict[str, float | None]:
        """As `padding`, for what `read` gives."""
        return {}

    def _other_padding(self) -> dict[str, float]:
        """What takes the place of that."""
        return dict(self.options.pad_values or {})

    def ids_at(self, places: np.ndarray) -> np.ndarray:
        return places

    @abc.abstractmethod
    def block(self, ids: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, valid: np.ndarray) -> Block:
        """Batches of `sizes` rows, end to end. `epochs` and `valid` have an entry for each of `ids`."""

    def _places(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        """The plan's places in `steps` end to end, and the size of each batch. The steps' epochs ascend."""
        epochs = self.options.drawn_epochs(steps.epochs)
        planned = [
            self.plan.batches(int(epochs[at[0]]), steps.ks[at], int(steps.offsets[at[0]]))
            for _, at in groups(steps.epochs - steps.epochs[0])
        ]
        places, sizes = map(np.concatenate, zip(*planned, strict=True))
        taken, sizes = steps.taken(sizes)
        return places[taken], sizes

    def planned(self, steps: Steps) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids of `steps` end to end, the pass of each, and the size of each batch."""
        places, sizes = self._places(steps)
        return *self.drawn(places, np.repeat(self.options.drawn_epochs(steps.epochs), sizes)), sizes

    def count_rows(self, steps: Steps) -> np.ndarray:
        return self._places(steps)[1]

    def make(self, steps: Steps) -> Block:
        if self.catalog:
            check_indexes([self.catalog])
        ids, passes, sizes = self.planned(steps)
        return self.block(ids, passes, sizes, np.repeat(~steps.filler, sizes))

    def empty_block(
        self, ids: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, valid: np.ndarray, bad: BadRows
    ) -> Block:
        """One that has only its passes and its account of the `bad` rows, whose `valid` this clears."""
        enforce_budget([bad[row] for row in sorted(bad)], self.options.on_error, None)
        block = Block([], np.zeros(len(sizes), np.int64), np.zeros((len(sizes), 2), np.int64), passes=epochs)
        edges = bounds(sizes)
        for row, skipped in sorted(bad.items()):
            valid[row] = False
            block.bad.setdefault(int(np.searchsorted(edges, row, side="right")) - 1, {})[int(ids[row])] = skipped
        return block

    @abc.abstractmethod
    def with_options(self, options: Options) -> Planned: ...

    def choices(self) -> Sequence[Mapping[str, Any]]:
        return self.selection.choices

    def drawn(self, places: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids at these places of the plan in these epochs, and the passes that their draws go by."""
        return self.ids_at(places), epochs

    def rows_of(self, steps: Steps) -> DrawnRows:
        ids, passes, _ = self.planned(steps)
        return DrawnRows(np.zeros_like(ids), ids, passes)

    @abc.abstractmethod
    def files_of(self, ids: np.ndarray, epochs: np.ndarray) -> Sequence[str]:
        """Where those samples lie. It reads none, since one of them may have crashed a worker."""

    def files(self, steps: Steps) -> Sequence[str]:
        ids, passes, _ = self.planned(steps)
        return self.files_of(ids, passes)

    def pass_between(self, first: Position, last: Position, dataset: int) -> int | None:
        low, high = self.options.drawn_epochs(np.array([first.epoch, last.epoch])).tolist()
        return low if low == high else None

    def dropped(self, epoch: int, world_size: int) -> int:
        """The samples that `drop_last` leaves out of an epoch."""
        if not self.options.drop_last:
            return 0
        trailing = np.arange(self.num_batches - self.num_batches % world_size, self.num_batches)
        return self.plan.in_short_batches + int(self.plan.batches(epoch, trailing)[1].sum())

    def plan_fingerprint(self) -> dict[str, Any]:
        """The part of a fingerprint that every plan has."""
        as_read = self._padding_as_read()
        changed = [f"{name}={fill}" for name, fill in self._other_padding().items() if fill != as_read.get(name, 0)]
        padding = {"pad_values": ", ".join(sorted(changed))} if changed else {}
        return {"samples": self.num_samples, **self.options.fingerprint(), "shuffle_run": self.runs.length, **padding}


class Scanned(Planned):
    """The batches of a reader. They have the same keys, so those of a block are read in one call."""

    reader: Reader
    catalog: Catalog
    selection: Selection
    batching_name: str  # How it forms batches, as the manifest of a store that is laid out for it says.
    _order: Arrays | None  # as `Selection.buckets` gives it
    _by_slot: bool  # Runs are of rows that lie side by side, which in a pre-shuffled store are not consecutive ids.

    @functools.cached_property
    def _members(self) -> np.ndarray | None:
        return None if self._order is None else self._order.open()["ids"]

    def _ids(self, places: np.ndarray) -> np.ndarray:
        """Of the samples or documents at these places of its order."""
        chosen = places if self._members is None else self._members[places]
        return self.catalog.layout.ids(chosen) if self._by_slot and self.catalog.layout else chosen

    @abc.abstractmethod
    def read(self, ids: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, valid: np.ndarray) -> Read:
        """The columns of a `block`."""

    def block(self, ids: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, valid: np.ndarray) -> Block:
        read = self.read(ids, epochs, sizes, valid)
        block = self.empty_block(ids, epochs, sizes, valid, read.bad)
        block.padding[:, 0], block.padding[:, 1] = read.real, read.padded
        read.blank(sizes)
        for name, fill in self._other_padding().items():
            read.repad(name, fill)
        columns = {**read.columns, "id": Column.of(ids), "valid": Column.of(valid)}
        block.stacks = [Stack(columns, sizes, read.flat_lengths)]
        return block

    def files_of(self, ids: np.ndarray, epochs: np.ndarray) -> Sequence[str]:
        numbers = np.unique(self.catalog.index.find(ids)[0])
        return [self.catalog.shown(number) for number in numbers.tolist()]

    def fingerprint(self) -> dict[str, Any]:
        about = self.catalog.about
        return {
            "recipe": about.recipe,
            "data": about.data,
            "contents": about.contents,
            **self.catalog.floats(),
            **self.selection.fingerprint(),
            **self.plan_fingerprint(),
            **self.runs.fingerprint(self.catalog, self._by_slot),
            **self._batching_fingerprint(),
            **self.reader.options(),
        }

    @abc.abstractmethod
    def _batching_fingerprint(self) -> dict[str, Any]:
        """What decides which samples share a batch or a row."""

    def as_saved(self, saved: Mapping[str, Any]) -> Batches:
        """Where a store has the say on `shuffle_run`, a run goes on with the one that it has had."""
        run, options = saved.get("shuffle_run"), self.options
        by_default = "run" in (self.catalog.about.shuffle or {}) and options.shuffle and options.shuffle_run is None
        if by_default and saved.get("shuffle") and type(run) is int and run > 0 and run != self.runs.length:
            return self.with_options(replace(options, shuffle_run=run)).as_saved(saved)
        return super().as_saved(saved)

    def summary(self, epoch: int, world_size: int) -> dict[str, Any]:
        files, dropped = self.catalog.index.num_files, self.dropped(epoch, world_size)
        return {"files": files, "dropped": dropped, "counts": self.reader.counts(), "access": self.catalog.access}

    def _run_up_to(self, most: int) -> int | None:
        """The longest run of at `most` rows that divides a batch, if it is far longer than the present one."""
        rows = self.options.batch_size or 1
        run = max(run for run in range(1, max(1, min(rows, most)) + 1) if rows % run == 0)
        return run if run >= 4 * self.runs.length else None

    def gains_by_layout(self) -> bool:
        if not self.options.shuffle or self.options.shuffle_run:
            return False
        return (self.catalog.about.shuffle or {}).get("batching") != self.batching_name
