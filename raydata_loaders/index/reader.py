"""The reading half of a source: from ids to finished rows."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Column, bounds, carrier
from raydata_loaders.errors import Skipped
from raydata_loaders.files.listing import composed
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.metadata import Beside, SampleColumn
from raydata_loaders.pickling import WithoutCaches
from raydata_loaders.plan.batching import Batching
from raydata_loaders.plan.state import Identity, earlier_records
from raydata_loaders.transforms.draws import hashes, key, uniform
from raydata_loaders.transforms.padding import Rectangles, repadded

# Rows that were found bad while reading, by their place among the ids.
BadRows = dict[int, Skipped]


@dataclass(frozen=True)
class Request:
    """The samples of many batches, end to end: `ids` `[N]`, their `epochs` `[N]`, and the batches' `sizes`."""

    ids: np.ndarray
    epochs: np.ndarray
    sizes: np.ndarray
    seed: int
    gather: Gatherer

    def draws(self, transform: str) -> np.ndarray:
        return uniform(self.seed, self.epochs, self.ids, transform)


@dataclass
class Read:
    """Finished batches. Whoever asked for them calls `blank`."""

    columns: dict[str, Column]
    bad: BadRows = field(default_factory=dict)
    real: np.ndarray | int = 0  # for each batch, how many items are not padding
    padded: np.ndarray | int = 0  # and how many there are in all
    lengths: dict[str, np.ndarray] = field(default_factory=dict)  # of padded rows, if not those in `<key>_lengths`
    flat_lengths: np.ndarray | None = None  # each row's tokens, if a batch has all its rows end to end

    def count_padding(self, lengths: np.ndarray, widths: np.ndarray | int, sizes: np.ndarray) -> None:
        self.real = self.real + np.add.reduceat(lengths.astype(np.int64), bounds(sizes)[:-1])
        self.padded = self.padded + widths * sizes

    def add_ragged(
        self, name: str, lengths: np.ndarray, request: Request, item: np.ndarray, dtype: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add a column that is all `item`, its padding, and its `lengths`. Gives its items, and where each row starts.

        So a reader copies each row once, straight into its batch. `dtype` is the final one, if that is not `item`'s.
        """
        sizes, boxes = request.sizes, Rectangles.around(lengths, request.sizes)
        item_bytes = item.size * carrier(dtype or item.dtype.name).itemsize
        request.gather.catalog.limits.check_batch(int((boxes.widths * sizes).max()) * item_bytes)
        items = np.zeros((boxes.starts[-1], *item.shape), item.dtype)
        if item.any():
            items[:] = item
        self.columns[name] = Column.flat(items, boxes.shapes(sizes, *item.shape), dtype)
        self.columns.setdefault(f"{name}_lengths", Column.of(lengths, "int64"))
        self.lengths[name] = lengths
        self.count_padding(lengths, boxes.widths, sizes)
        return items, boxes.starts[:-1]

    def repad(self, name: str, fill: float) -> None:
        """Pad a column with `fill`, if it is padded at all. A bad row is all padding."""
        if name in self.lengths:
            lengths = self.lengths[name].astype(np.int64)
        elif f"{name}_lengths" in self.columns and self.columns[name].shapes:
            lengths = self.columns[f"{name}_lengths"].wide()
        else:
            return
        lengths[list(self.bad)] = 0
        self.columns[name] = repadded(self.columns[name], lengths, fill)

    def blank(self, sizes: np.ndarray) -> None:
        """Zero the bad rows, in each column that has a row for each sample."""
        for column in self.columns.values() if self.bad else ():
            if column.shapes is None:
                column.values[list(self.bad)] = 0
            elif [shape[:1] for shape in column.shapes] == [(size,) for size in sizes.tolist()]:
                starts = bounds(np.repeat([math.prod(shape[1:]) for shape in column.shapes], sizes))
                for row in self.bad:
                    column.values[starts[row] : starts[row + 1]] = 0


def _hashed(names: Sequence[str]) -> np.ndarray:
    return np.array([key(name.encode("utf-8", "surrogateescape").hex()) for name in names], np.uint64)


class Reader(WithoutCaches, abc.ABC):
    """Turns ids into batches. It is pickled to tasks, so large values stay behind `catalog`.

    It is `GivingBatches`, unless its samples are packed. `protocols.py` has that, and what else it may offer.
    """

    batching = Batching()
    groupings: tuple[str, ...] = ("file",)  # what `split(by=)` takes besides columns
    beside: Beside | None = None  # if its input is a dict
    runs_users_code = False  # in `read`
    of_records = False  # Whether its files are tables or text.
    derived: tuple[str, ...] = ()  # the keys of `options` that change when files are added
    lengths_keys: Mapping[str, str] = {}  # for a padded key, the one with its lengths, unless that is `<key>_lengths`

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog

    @abc.abstractmethod
    def row_bytes(self) -> int:
        """About how large a finished row is, and no more than the largest."""

    def options(self) -> dict[str, Any]:
        """All that shapes the stream, besides the files and the shared keywords. JSON-able and small."""
        return {}

    def padding(self) -> dict[str, float | None]:
        """For each key that is padded with anything but 0: its value, or None for each row's own least."""
        return {}

    def ragged_keys(self) -> Sequence[str]:
        """The padded keys that the user's data has named."""
        return ()

    def without_augmentation(self) -> Reader:
        """A reader of the same samples that adds no noise, masks or distortions to them."""
        return self

    def lengths(self, ids: np.ndarray | None, key: str | None = None) -> np.ndarray:
        """For a `batching` that goes by length: those of `ids` or of all, in the column `key` or else the longest.

        It raises a `LookupError` if the index has no such lengths.
        """
        return self.catalog.index_column(f"{key}/length", ids)

    def length_options(self) -> Any:
        """All that `lengths` depends on besides the data, or more. JSON-able."""
        return self.options()

    def locate(self, sample: int) -> dict[str, Any]:
        files, rows = self.catalog.index.find(np.array([sample]))
        return {"file": self.catalog.shown(int(files[0])), **self.place(sample, int(rows[0]))}

    def place(self, sample: int, row: int) -> dict[str, Any]:
        """Where a sample is in its file, given its row there."""
        return {"row": row}

    def counts(self) -> dict[str, int]:
        return dict(self.catalog.about.counts)

    def metadata(self) -> dict[str, SampleColumn]:
        """What samples can be chosen by, besides `id` and `file`. A key of a batch means the same here."""
        return {}

    def across_files(self, pad_values: Mapping[str, float] | None) -> Reader:
        """If its batches are `ByFile`: a reader whose batches may mix files."""
        return self

    def check_split(self, by: str | None) -> None:
        """Raise if the groups `by` are too doubtful to hold any out."""

    def groups(self, by: str, ids: np.ndarray) -> np.ndarray:
        """For each of `ids`, a number that it shares with those in the same group."""
        return self.catalog.index.find(ids)[0]

    def group_names(self, by: str) -> Sequence[str]:
        """The name of each number that `groups` gives."""
        return self._file_names()

    def _file_names(self) -> list[str]:
        """Data from memory is named without its hash."""
        return [re.sub(r"^(memory-\d+)-\w+", r"\1", composed(name)) for name in self.catalog.index.names()]

    def file_hashes(self) -> np.ndarray:
        return _hashed(self._file_names())

    def keys(self, ids: np.ndarray) -> np.ndarray | None:
        """The hashes of the samples' own names, if they have any besides their file and row."""
        return None

    def names(self, by: str | None, ids: np.ndarray) -> np.ndarray:
        """For a stable split: a uint64 for each sample or its group, which no other sample or file changes."""
        if by is None and (keys := self.keys(ids)) is not None:
            return keys
        of_group = _hashed(self.group_names(by or "file"))[self.groups(by or "file", ids)]
        return of_group if by else hashes(of_group, self.catalog.index.find(ids)[1])

    def as_saved(self, saved: Mapping[str, Any]) -> Reader:
        """The reader that gives the values which a run with the fingerprint `saved` has had so far."""
        return self

    def earlier_defaults(self, saved: Identity, now: Identity) -> str:
        """For a refused state: how to get the samples of a release that read the same files in another way."""
        return earlier_records(saved, now) if self.of_records else ""

    def id_tables(self) -> dict[str, Sequence[str]]:
        """What the ids in a batch stand for, such as words or speakers. A model depends on their order."""
        return {}

    def tables(self) -> dict[str, Any]:
        """What only some recipes have, by the name of the loader's property, such as `vocab`."""
        return {}

    # For `prepare` with steps

    def _own_options(self, *derived: str) -> list[Any]:
        """Without those that follow from the files."""
        own = {name: value for name, value in self.options().items() if name not in (*self.derived, *derived)}
        return [self.catalog.about.options, own]

    def settings(self) -> Any:
        """All that every row depends on, besides its own file. JSON-able, and seldom changed by another file."""
        return [self._own_options(), self.id_tables()]

    def stamps(self, ids: np.ndarray, gather: Gatherer) -> np.ndarray | None:
        """`[N]` uint64: a hash of whatever else each of these rows depends on, such as a file that it names."""
        if self.catalog.bulk is None:
            return None
        bulk, own = self.catalog.payloads(ids)
        return functools.reduce(hashes, bulk.index.arrays["stats"][bulk.index.find(own)[0]].T, np.zeros(1, np.uint64))

    def sorting_lengths(self, ids: np.ndarray) -> np.ndarray | None:
        """Samples with about the same share a batch. None if the index has no lengths."""
        with contextlib.suppress(LookupError):
            return self.lengths(ids)
        return None

    def row_numbers(self, ids: np.ndarray) -> np.ndarray:
        """Which sample of its file each is, from 0."""
        return self.catalog.index.find(ids)[1]

    def dialect(self) -> Dialect | None:
        """How `Records` reads its inputs, if each sample is a row of them."""
        about = self.catalog.about
        return Dialect.among(about.options) if self.of_records and not about.prepared else None

    def record_numbers(self, ids: np.ndarray) -> np.ndarray | None:
        """The numbers that `Records` gives those rows."""
        return None

    def originals(self, ids: np.ndarray, gather: Gatherer, names: Collection[str] | None = None) -> dict[str, pa.Array]:
        """Of the input's columns that the index has as they were, all or at least those with these `names`."""
        return {}
