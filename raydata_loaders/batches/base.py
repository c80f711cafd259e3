"""`Batches`: all that a loader and the runtime know of any data."""

from __future__ import annotations

import abc
import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.batches import appends
from raydata_loaders.batches.blocks import Block
from raydata_loaders.errors import LoaderError, Skipped
from raydata_loaders.index.reader import Reader
from raydata_loaders.notices import Notice, warn
from raydata_loaders.options import Options
from raydata_loaders.pickling import WithoutCaches
from raydata_loaders.plan import state
from raydata_loaders.plan.ranks import Position, Schedule, Steps
from raydata_loaders.plan.state import Identity, Saved


class DrawnRows(NamedTuple):
    """For each row of some steps: the number of its dataset, its id, and the pass that its draws go by."""

    datasets: np.ndarray
    ids: np.ndarray
    passes: np.ndarray


class Batches(WithoutCaches, abc.ABC):
    """The batches of every epoch, as a pure function of the step. It is immutable, and is pickled to tasks."""

    options: Options
    reader: Reader | None = None  # if one reader has all its samples
    num_samples: int
    num_batches: int
    num_files: int = 0  # of those that have samples
    datasets: int = 1  # A task has a fixed cost for each.
    rows: int | None = None  # in every full batch, if that is one number
    batch_size: int | None = None  # Set if the same samples can be cut into batches of any other size.
    row_group: int = 1  # So many adjacent rows belong together, and no slice parts them.
    varies: bool = False  # whether an id stands for other data in each pass
    derived: tuple[str, ...] = ()  # the keys of the fingerprint that change when files are added

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """All that shapes the stream, JSON-able and small. It has the key `recipe`."""

    @abc.abstractmethod
    def make(self, steps: Steps) -> Block:
        """Runs in a task. Every batch has `id` and `valid`, which is false in a filler."""

    @abc.abstractmethod
    def count_rows(self, steps: Steps) -> np.ndarray:
        """How many each step has. It reads no sample."""

    @abc.abstractmethod
    def files(self, steps: Steps) -> Sequence[str]:
        """What those steps read, for a message."""

    @abc.abstractmethod
    def with_options(self, options: Options) -> Batches: ...

    @abc.abstractmethod
    def locate(self, sample: int, epoch: int) -> dict[str, Any]:
        """`epoch` is the pass in which it was drawn."""

    @abc.abstractmethod
    def rows_of(self, steps: Steps) -> DrawnRows:
        """It reads no sample."""

    @abc.abstractmethod
    def pass_between(self, first: Position, last: Position, dataset: int) -> int | None:
        """The pass of all that a dataset has from the batch at `first` to that at `last`, if it is known to be one."""

    @abc.abstractmethod
    def choices(self) -> Sequence[Mapping[str, Any]]:
        """The note of each filter or list of ids that chose its samples."""

    @abc.abstractmethod
    def summary(self, epoch: int, world_size: int) -> dict[str, Any]:
        """For `stats()`: `files`, `dropped`, `counts`, `access`, and any keys of its own."""

    @property
    def shuffled(self) -> bool:
        return self.options.shuffle

    def without_augmentation(self) -> Batches:
        """The same samples, as they are evaluated."""
        return self

    def helpful_run(self) -> int | None:
        """A `shuffle_run` that would take far fewer requests where the data is not staged, if there is one."""
        return None

    def gains_by_layout(self) -> bool:
        """Whether it shuffles single rows only because no store was laid out for it."""
        return False

    def dataset_number(self, dataset: str | int | None) -> int:
        """Of the dataset that the user names."""
        if dataset is not None:
            raise LoaderError("dataset= is for mixtures. Leave it out.")
        return 0

    def part(self, number: int) -> Batches:
        """In a mixture, that dataset."""
        return self

    def progress(self, position: Position) -> dict[str, Any]:
        """For `stats()`: keys of its own that depend on the position."""
        return {}

    def skipped(self) -> Sequence[Skipped]:
        """Bad data that got no id."""
        return ()

    def notices(self) -> Sequence[Notice]:
        return ()

    def tables(self) -> dict[str, Any]:
        """What only some recipes have, by the name of the loader's property, such as `vocab`."""
        return self.reader.tables() if self.reader else {}

    def id_tables(self) -> dict[str, Sequence[str]]:
        """What the ids in a batch stand for, such as words or speakers. A model depends on their order."""
        return self.reader.id_tables() if self.reader else {}

    def packings(self) -> set[str]:
        """If its samples are rows of documents: how they are packed, with "none" where no two share a row."""
        return set()

    # Positions

    def batches_from(self, offset: int) -> int:
        """How many an epoch has if they begin `offset` samples into it."""
        if not (offset and self.batch_size):
            return self.num_batches
        left = self.num_samples - offset
        return left // self.batch_size if self.options.drop_last else -(-left // self.batch_size)

    def schedule(self, start: Position, repeat: bool = False, rank: int = 0, world_size: int = 1) -> Schedule:
        left, drop_last = self.batches_from(start.offset), self.options.drop_last
        return Schedule(self.num_batches, rank, world_size, drop_last, repeat, start, left, self.row_group)

    def _file_names(self) -> list[str]:
        """The names that a stable split goes by."""
        if self.reader is None:
            return []
        names = self.reader.group_names("file")
        firsts = np.unique(self.reader.catalog.index.starts)[:-1]
        return [names[number] for number in self.reader.groups("file", firsts).tolist()]

    @functools.cached_property
    def identity(self) -> Identity:
        stream = json.loads(json.dumps(self.fingerprint()))
        names = self._file_names() if any(not note.get("column") for note in stream.get("split") or ()) else []
        some_names = names[:: 1 + len(names) // 8]
        own = {"files": appends.record(self.reader)} if self.reader and appends.needed(self.reader, stream) else {}
        return Identity(stream, state.summarize(self.id_tables()), self.num_files, some_names, own)

    def identity_at(self, position: Position) -> Identity:
        return self.identity

    def as_saved(self, saved: Mapping[str, Any]) -> Batches:
        """A run whose buckets were filled in file order goes on with those buckets. `saved` is its fingerprint."""
        if self.identity.stream.get("bucket_ties") == "random" and saved.get("bucket_ties") != "random":
            return self.with_options(dataclasses.replace(self.options, bucket_ties="order"))
        return self

    def resume(self, saved: Saved, strict: bool) -> tuple[Batches, Position]:
        """The batches to go on with, and from where."""
        if (batches := self.as_saved(saved.identity.stream)) is not self:
            return batches.resume(saved, strict)
        found = state.differences(saved.identity.stream, self.identity.stream)
        if found.keys() <= ({"batch_size"} if self.batch_size else set()):
            return self, self.position_of(saved)
        self.check_growth(saved.identity, found, strict)
        warn(
            f"The stream has changed since the state was saved: {state.what_changed(saved.identity, self.identity)}. "
            f"Training goes on from the top of epoch {saved.epoch}."
        )
        return self, Position(saved.epoch, 0)

    def position_of(self, saved: Saved) -> Position:
        size = saved.identity.stream.get("batch_size")
        if self.batch_size is None or type(size) is not int or size < 1:
            if saved.batches >= self.num_batches or self.batch_size is not None:
                raise state.damaged()
            return Position(saved.epoch, saved.batches)
        # If `batches` and `samples` disagree, the first was changed by hand.
        samples = saved.batches * size
        samples = saved.samples if saved.samples and saved.samples // size == saved.batches else samples
        if samples >= self.num_samples:
            raise state.damaged()
        return Position(saved.epoch, *divmod(samples, self.batch_size))

    def check_growth(self, saved: Identity, found: dict[str, str], strict: bool) -> None:
        """Refuse the differences `found`, unless they come from other files and `strict` is off."""
        state.refuse_other_split(saved.stream, self.identity.stream)
        state.refuse_other_choice(saved.stream, self.identity.stream)
        found = {name: phrase for name, phrase in found.items() if name != "choice"}
        grown = not found.keys().isdisjoint(self.derived)
        # The counts of a split that is not stable follow the data too.
        others = found.keys() - {*self.derived, "batch_size", *(["split"] if grown and not saved.stable_splits else [])}
        if grown and not others and not strict:
            state.refuse_leaks(saved, self.identity, self.id_tables(), set(self._file_names()))
            if self.reader and "files" in self.identity.own:
                appends.refuse_edits(self.reader, saved.own.get("files", ""))
            return
        if not (others or grown or strict):
            return
        way_out = "Use the same data and options"
        if not (others or grown):
            way_out = "Its batches are drawn bucket by bucket, so another batch size gives other samples. Keep the size"
        if not others and not (grown and not saved.stable_splits):
            way_out += ", or pass strict=False to go on from the top of the epoch"
        if self.batch_size:
            found = {name: phrase for name, phrase in found.items() if name != "batch_size"}
        earlier = self.reader.earlier_defaults(saved, self.identity) if self.reader else ""
        raise LoaderError(f"The state is from another stream: {'; '.join(found.values())}. {way_out}.{earlier}")
