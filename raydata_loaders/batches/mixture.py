"""A weighted mixture of datasets, each of which goes through its own passes."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raydata_loaders.arrays import Column, groups, ranges
from raydata_loaders.batches import changeover, packed_mixture
from raydata_loaders.batches.base import Batches, DrawnRows
from raydata_loaders.batches.blocks import Block, Stack
from raydata_loaders.batches.members import (
    Drawn,
    Member,
    Runners,
    common_tables,
    fit_a_node,
    read_all,
    share_batches,
)
from raydata_loaders.batches.mixed_rows import merge
from raydata_loaders.batches.packed import Packed
from raydata_loaders.errors import LoaderError, Skipped, first_few
from raydata_loaders.index.catalog import check_indexes
from raydata_loaders.notices import Notice, merged, warn
from raydata_loaders.options import Options, Scope
from raydata_loaders.plan import state
from raydata_loaders.plan.batches import Plan
from raydata_loaders.plan.ranks import Position, Steps
from raydata_loaders.plan.state import Identity, Saved
from raydata_loaders.plan.timeline import Origin, Stage, Timeline, Unit

_DRAWS = "draws of maps"  # in a fingerprint


class Mixture(Batches):
    """A place in it is a sample where rows are mixed within a batch, and otherwise a batch."""

    def __init__(
        self,
        members: Sequence[Member],
        stages: Sequence[Stage],
        epoch_samples: int | None,
        options: Options,
        runners: Runners,
        draws_by_pass: bool = True,
    ) -> None:
        """Without `draws_by_pass`, its own maps draw the same for equal ids, all through an epoch."""
        self._draws_by_pass = draws_by_pass
        self.members, self._stages, self._epoch_samples = members, stages, epoch_samples
        self._runners = runners
        common_tables(members)
        self.by_row = share_batches(members, runners, options)
        sizes = {each.batches.rows for each in members}
        self.rows = sizes.pop() if len(sizes) == 1 else None
        self.options = dataclasses.replace(options, batch_size=self.rows)
        self.num_samples = epoch_samples or sum(each.batches.num_samples for each in members)
        self._sizes = np.array([each.batches.num_samples for each in members])
        self.datasets = len(members)
        self.num_files = sum(each.batches.num_files for each in members)
        units = [Unit(m.name, *((1, 1) if self.by_row else (m.mean_rows, m.batches.batch_size or 1))) for m in members]
        self.timeline = Timeline(tuple(units), tuple(stages), self.num_samples, options.seed)
        self.num_batches = places = self.timeline.places
        if self.by_row:
            self.batch_size = size = self.rows or 1
            self.num_batches = places // size if options.drop_last else -(-places // size)
        if not self.num_batches:
            raise LoaderError(f"With drop_last=True, epoch_samples={self.num_samples} makes no full batch. Raise it.")

    def drawn(self, steps: Steps) -> tuple[list[Drawn], np.ndarray]:
        """Each dataset's samples in `steps`, and the places in each step."""
        counts, firsts = np.ones(len(steps.ks), np.int64), steps.ks
        if self.batch_size:
            firsts = steps.ks * self.batch_size + steps.offsets
            counts = np.minimum(self.batch_size, self.timeline.places - firsts)
        in_epoch = ranges(firsts, counts)
        if self.by_row:
            taken, counts = steps.taken(counts)
            in_epoch = in_epoch[taken]
        step_of = np.repeat(np.arange(len(counts)), counts)
        datasets, draws = self.timeline.draws(steps.epochs[step_of], in_epoch)
        found = []
        if self.by_row:  # All at once, since there may be many datasets with a few rows each.
            passes, turns = np.divmod(draws, self._sizes[datasets])
            places = Plan.places_of_many([each.batches.plan for each in self.members], datasets, passes, turns)
            for number, at in groups(datasets):
                ids, own_passes = self.members[number].batches.drawn(places[at], passes[at])
                found.append(Drawn(number, ids, own_passes, step_of[at], at))
            return found, counts
        for number, at in groups(datasets):
            many = self.timeline.units[number].draws
            ids, passes, sizes = self.members[number].samples(ranges(draws[at], np.full(len(at), many)))
            taken, sizes = steps.at(at).taken(sizes.reshape(-1, many).sum(axis=1))
            found.append(Drawn(number, ids[taken], passes[taken], np.repeat(at, sizes), at))
        return found, counts

    def _in_order(self, found: Sequence[Drawn]) -> DrawnRows:
        datasets = np.repeat([drawn.number for drawn in found], [len(drawn.ids) for drawn in found])
        order = np.concatenate([drawn.places if self.by_row else drawn.steps for drawn in found]).argsort(kind="stable")
        ids, passes = np.concatenate([(drawn.ids, drawn.passes) for drawn in found], axis=1)[:, order]
        return DrawnRows(datasets[order], ids, passes)

    def rows_of(self, steps: Steps) -> DrawnRows:
        return self._in_order(self.drawn(steps)[0])

    def pass_between(self, first: Position, last: Position, dataset: int) -> int | None:
        each, after = self.members[dataset], self._place(last._replace(batches=last.batches + 1))
        before = self.timeline.reached(first.epoch, self._place(first)).cursors[each.name]
        drawn = self.timeline.reached(last.epoch, min(after, self.timeline.places)).cursors[each.name]
        low, high = (Position(draw // each.draws_a_pass, 0) for draw in (before, max(before, drawn - 1)))
        return each.batches.pass_between(low, high, 0)

    def choices(self) -> Sequence[Mapping[str, Any]]:
        return [{**note, "dataset": each.name} for each in self.members for note in each.batches.choices()]

    def count_rows(self, steps: Steps) -> np.ndarray:
        return np.bincount(np.concatenate([drawn.steps for drawn in self.drawn(steps)[0]]))

    @functools.cached_property
    def _packed(self) -> list[Packed] | None:
        return packed_mixture.alike(self.members) if self.by_row else None

    def _in_one_go(self, found: Sequence[Drawn], rows: DrawnRows, counts: np.ndarray, steps: Steps) -> Block | None:
        valid = np.repeat(~steps.filler, counts)
        if not self._packed or not (read := packed_mixture.read(self.members, self._packed, found, counts, valid)):
            return None
        own = {"id": Column.of(rows.ids), "valid": Column.of(valid), "dataset": Column.of(rows.datasets)}
        padding = np.column_stack([read.real, read.padded])
        return Block([Stack(read.columns | own, counts)], np.zeros(len(counts), np.int64), padding)

    def _read(self, drawn: Drawn, steps: Steps) -> Block:
        sizes = np.bincount(drawn.steps)
        return self.members[drawn.number].batches.block(
            drawn.ids, drawn.passes, sizes[sizes > 0], ~steps.filler[drawn.steps]
        )

    def make(self, steps: Steps) -> Block:
        check_indexes([each.batches.catalog for each in self.members if each.batches.catalog])
        found, counts = self.drawn(steps)
        rows = self._in_order(found)
        block = self._in_one_go(found, rows, counts, steps) or self._one_by_one(found, counts, steps)
        if self._draws_by_pass:
            block.passes = rows.passes * self.datasets + rows.datasets
        return block

    def _one_by_one(self, found: Sequence[Drawn], counts: np.ndarray, steps: Steps) -> Block:
        out = Block([], np.zeros(len(counts), np.int64), np.zeros((len(counts), 2), np.int64))
        blocks = read_all(
            [self.members[drawn.number] for drawn in found],
            [functools.partial(self._read, drawn, steps) for drawn in found],
        )
        for drawn, block in zip(found, blocks, strict=True):
            each, used = self.members[drawn.number], np.unique(drawn.steps)
            block = each.maker.mapped(block, steps.at(used))
            out.order[used] = len(out.stacks) + block.order
            out.stacks += [_labelled(stack, drawn.number, each.name) for stack in block.stacks]
            out.padding[used] += block.padding
            for step, bad in block.bad.items():
                out.bad.setdefault(int(used[step]), {}).update({(each.name, id_): why for id_, why in bad.items()})
        if self.by_row:
            if len(out.stacks) > len(found) or len({frozenset(stack.columns) for stack in out.stacks}) > 1:
                raise LoaderError(
                    "mix: a map_batches function gives other keys for some rows. Map the mixture instead."
                )
            before = sum(map(_padded_items, out.stacks))
            stack = merge(out.stacks, [drawn.places for drawn in found], counts, self.members[0].batches.padding())
            out.stacks, out.order[:] = [stack], 0
            # Each dataset counted its rows as wide as its own longest, and now they are as wide as the batch's.
            out.padding[:, 1] = np.rint(out.padding[:, 1] * (_padded_items(stack) / before if before else 1))
        return out

    def files(self, steps: Steps) -> Sequence[str]:
        found: list[str] = []
        for drawn in self.drawn(steps)[0]:
            each = self.members[drawn.number]
            found += each.batches.files_of(drawn.ids, drawn.passes) if each.batches.catalog else [each.name]
        return list(dict.fromkeys(found))

    @property
    def shuffled(self) -> bool:
        return any(each.batches.shuffled for each in self.members)

    def with_options(self, options: Options) -> Mixture:
        """Those that are not the mixture's own go to each dataset."""
        own = options.names(Scope.MIXTURE)
        changed = {
            name: value
            for name, value in vars(options).items()
            if value != getattr(self.options, name) and name not in own
        }
        members = [
            each.with_batches(each.batches.with_options(dataclasses.replace(each.batches.options, **changed)))
            if changed
            else each
            for each in self.members
        ]
        return self._with(members, options)

    def without_augmentation(self) -> Mixture:
        return self._with([each.with_maker(each.maker.without_augmentation()) for each in self.members], self.options)

    def _with(self, members: Sequence[Member], options: Options) -> Mixture:
        return Mixture(members, self._stages, self._epoch_samples, options, self._runners, self._draws_by_pass)

    def over(self, parts: Sequence[Batches]) -> Mixture:
        """With these batches for its datasets."""
        return self._with(list(map(Member.with_batches, self.members, parts)), self.options)

    def weighted(self, weights: Sequence[float], epoch_samples: int | None) -> Mixture:
        stages = [Stage(0, tuple(weights))]
        return Mixture(self.members, stages, epoch_samples or self._epoch_samples, self.options, self._runners)

    def dataset_number(self, dataset: str | int | None) -> int:
        names = [each.name for each in self.members]
        if dataset not in (*names, *range(len(names))):
            raise LoaderError(f"An id of a mixture counts within one dataset. Pass dataset= as one of {names}.")
        return names.index(dataset) if isinstance(dataset, str) else int(dataset or 0)

    def part(self, number: int) -> Batches:
        return self.members[number].batches

    def locate(self, sample: int, epoch: int) -> dict[str, Any]:
        return self.part(self.dataset_number(None)).locate(sample, epoch)

    def summary(self, epoch: int, world_size: int) -> dict[str, Any]:
        summaries, counts = [each.batches.summary(0, 1) for each in self.members], dict[str, int]()
        for name, count in (item for summary in summaries for item in summary["counts"].items()):
            counts[name] = counts.get(name, 0) + count
        access = max((summary["access"] for summary in summaries), key=["local", "staged", "ranged"].index)
        kept = self.num_batches - self.num_batches % world_size
        dropped = self.num_samples - (
            kept * self.batch_size if self.batch_size else self.num_samples * kept // self.num_batches
        )
        return {
            "files": sum(summary["files"] for summary in summaries),
            "dropped": dropped * self.options.drop_last,
            "counts": counts,
            "access": access if fit_a_node(self.members) else "ranged",
            "mixed": "rows" if self.by_row else "batches",
        }

    def helpful_run(self) -> int | None:
        """A mixture hands its `shuffle_run` to all of its datasets, so it must suit each."""
        runs = [run for each in self.members if (run := each.batches.helpful_run())]
        run = math.gcd(*runs, *(each.batches.rows or 0 for each in self.members))
        return run if runs and run >= 4 * self.options.run else None

    def gains_by_layout(self) -> bool:
        return any(each.batches.gains_by_layout() for each in self.members)

    def skipped(self) -> Sequence[Skipped]:
        return [item for each in self.members for item in each.batches.skipped()]

    def notices(self) -> Sequence[Notice]:
        return merged(notice for each in self.members for notice in each.batches.notices())

    def tables(self) -> dict[str, Any]:
        shared = {name: table for each in self.members for name, table in each.batches.tables().items()}
        return shared | {"datasets": [each.name for each in self.members]}

    def id_tables(self) -> dict[str, Sequence[str]]:
        return dict(common_tables(self.members))

    def packings(self) -> set[str]:
        return set().union(*(each.batches.packings() for each in self.members))

    def fingerprint(self) -> dict[str, Any]:
        own = self.options.names(Scope.MIXTURE)
        return {
            "recipe": "mixture",
            "datasets": [each.name for each in self.members],
            "weights": self._stages,
            "epoch_samples": self.num_samples,
            **{name: value for name, value in self.options.fingerprint().items() if name in own},
            "batch_size": self.batch_size or [each.batches.batch_size for each in self.members],
            **({_DRAWS: "by pass"} if self._draws_by_pass else {}),
        }

    def _place(self, position: Position) -> int:
        return position.batches * (self.batch_size or 1) + position.offset

    def identity_at(self, position: Position) -> Identity:
        reached = self.timeline.reached(position.epoch, self._place(position))
        return dataclasses.replace(self.identity, own=changeover.record(self.members, self.timeline.origin, reached))

    def _from(self, origin: Origin) -> Mixture:
        if origin == self.timeline.origin:
            return self
        moved = copy.copy(self)
        moved.timeline = dataclasses.replace(self.timeline, origin=origin)
        return moved

    def resume(self, saved: Saved, strict: bool) -> tuple[Batches, Position]:
        members, stream = changeover.as_saved(self.members, saved), saved.identity.stream
        by_pass = _DRAWS in stream or stream.get("recipe") != "mixture"
        if by_pass != self._draws_by_pass or any(map(operator.is_not, members, self.members)):
            as_saved = Mixture(members, self._stages, self._epoch_samples, self.options, self._runners, by_pass)
            return as_saved._resume(saved, strict)
        return self._resume(saved, strict)

    def _resume(self, saved: Saved, strict: bool) -> tuple[Batches, Position]:
        if saved.identity.stream.get("recipe") != "mixture":
            reached = changeover.after_one_loader(self.members, saved, strict)
        else:
            origin, reached = changeover.recall(self.members, saved)
            found = state.differences(saved.identity.stream, self.identity.stream)
            if self.batch_size and type(saved.identity.stream.get("batch_size")) is int:
                found.pop("batch_size", None)
            if not found:
                return self._from(origin), self.position_of(saved)
            if strict:
                raise LoaderError(
                    f"The state is from another mixture: {'; '.join(found.values())}. Pass strict=False to change "
                    "over here, with each dataset going on where it was."
                )
        known = saved.identity.tables or {}
        state.refuse_moved_ids(saved.identity, self.identity, {k: v for k, v in self.id_tables().items() if k in known})
        new = [repr(each.name) for each in self.members if each.name not in reached.cursors]
        news = f", and what is new begins at its top: {first_few(new)}" if new else ""
        warn(f"The mixture changes at its sample {reached.samples:,}. Each dataset goes on where it was{news}.")
        origin = self.timeline.in_places(reached)
        return self._from(origin), Position(origin.epoch, *divmod(origin.place, self.batch_size or 1))

    def progress(self, position: Position) -> dict[str, Any]:
        cursors = self.timeline.reached(position.epoch, self._place(position)).cursors
        rows = [cursors[m.name] * (1 if m.batches.batch_size else m.mean_rows) for m in self.members]
        return {
            "datasets": {
                each.name: {"share": count / (sum(rows) or 1), "passes": cursors[each.name] / each.draws_a_pass}
                for each, count in zip(self.members, rows, strict=True)
            }
        }


def _labelled(stack: Stack, number: int, name: str) -> Stack:
    if "dataset" in stack.columns:
        raise LoaderError(f'mix: {name!r} has the key "dataset", which a mixture adds. Rename it with map_batches.')
    columns = {**stack.columns, "dataset": Column.of(np.full(stack.sizes.sum(), number))}
    return Stack(columns, stack.sizes, stack.flat_lengths)


def _padded_items(stack: Stack) -> int:
    return sum(column.values.size for column in stack.columns.values() if column.shapes)
