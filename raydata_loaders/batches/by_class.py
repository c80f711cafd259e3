"""Batches that are drawn class by class, as `resample` and `batch_by` make them."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import bounds, groups
from raydata_loaders.batches.base import Batches
from raydata_loaders.batches.blocks import Block
from raydata_loaders.batches.classes import Classes
from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.packed import Packed
from raydata_loaders.batches.packed_classes import PackedClasses
from raydata_loaders.batches.planned import Planned
from raydata_loaders.batches.selection import Opens
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError, Skipped, first_few
from raydata_loaders.notices import Notice
from raydata_loaders.options import Options
from raydata_loaders.plan.batches import Plan
from raydata_loaders.plan.batching import ByFile
from raydata_loaders.plan.classes import Grouping, Resampling, apportion, capped
from raydata_loaders.plan.external_sort import parts
from raydata_loaders.plan.ranks import Position
from raydata_loaders.plan.shuffle import permute_many
from raydata_loaders.transforms.draws import hashes, key

_CLASSES = "classes"  # in a fingerprint
_EXACT_BITS = 40  # Processors differ in the last bits of a power, and all ranks must have the same shares.


@dataclass(frozen=True)
class Shares:
    """The arguments of `resample`. `weights` go by the classes' names as text."""

    power: float = 0.0
    weights: Mapping[str, float] | None = None
    epoch_samples: int | None = None

    def of(self, column: str, names: Sequence[Any], sizes: np.ndarray) -> np.ndarray:
        if self.weights is not None:
            weights = np.array([self.weights[str(name)] for name in names], float)
        else:
            fractions, exponents = np.frexp((sizes / (sizes.max() if self.power > 0 else sizes.min())) ** self.power)
            weights = np.ldexp(np.rint(np.ldexp(fractions, _EXACT_BITS)), exponents - _EXACT_BITS)
        if not weights.any():
            raise LoaderError(f"Every class of {column!r} has the weight 0. Give at least one a weight above 0.")
        return weights / weights.max()

    def __str__(self) -> str:
        if self.weights is None:
            how = f"power={self.power!r}"
        else:
            shown = [f"{name}: {weight!r}" for name, weight in sorted(self.weights.items())]
            how = f"weights={{{first_few(shown, 4)}}}" + f" ({digest(shown)})" * (len(shown) > 4)
        return how + (f", epoch_samples={self.epoch_samples}" if self.epoch_samples else "")


class Groups(NamedTuple):
    """The arguments of `batch_by`."""

    groups: int
    each: int


class _Cells(NamedTuple):
    """As `Classes.cells` gives them, with the place in `ids` where each begins. Packed rows need no `ids`."""

    buckets: np.ndarray
    classes: np.ndarray
    sizes: np.ndarray
    starts: np.ndarray
    ids: np.ndarray | None


def by_class(
    source: Planned, classes: Classes, shares: Shares | None, groups: Groups | None, options: Options
) -> ByClass:
    """`source` has each sample once, and `classes` are those of its samples."""
    if groups is not None:
        return Grouped(source, classes, shares, groups, options)
    assert shares is not None
    return Resampled(source, classes, shares, None, options)


class ByClass(Planned):
    """A class goes through passes of its own, which run on from one epoch into the next.

    A sample's draws go by its pass and not by the epoch, so one that comes twice in an epoch has two crops.
    `source` has each sample once. `reading` makes the rows, and differs from it if they are packed or mix sessions.
    """

    def __init__(
        self, source: Planned, classes: Classes, shares: Shares | None, groups: Groups | None, options: Options
    ) -> None:
        self.classes, self.shares, self.groups = classes, shares, groups
        rows = groups.groups * groups.each if groups else options.batch_size
        # The samples of a class do not lie side by side, so runs would save nothing.
        self.options = replace(options, batch_size=rows, shuffle_run=1)
        self.source = source.with_options(replace(self.options, drop_last=False))
        self.reading = reading = self._reads(self.source)
        self.catalog, self.by_row, self.num_files = reading.catalog, reading.by_row, reading.num_files
        self.selection = reading.selection
        self.reader = reading.reader
        self.varies = reading.varies
        self.derived = (*reading.derived, _CLASSES)
        self._stored_cells = self._sorted()
        self.class_sizes = reading.class_rows if isinstance(reading, PackedClasses) else classes.sizes
        self.weights = self._weights()
        self.plan = self._plan((shares and shares.epoch_samples) or int(self.class_sizes.sum()))
        self.num_samples, self.num_batches = self.plan.num_samples, self.plan.num_batches
        if not self.num_batches:
            raise LoaderError(f"With drop_last=True, epoch_samples={self.num_samples} makes no full batch. Raise it.")

    def _reads(self, source: Planned) -> Planned:
        return PackedClasses(source, self.classes) if isinstance(source, Packed) else source

    @abc.abstractmethod
    def _weights(self) -> np.ndarray:
        """Of the classes. It raises if they cannot be drawn so."""

    @abc.abstractmethod
    def _plan(self, epoch_samples: int) -> Plan:
        """Its places are those that `drawn` takes."""

    def _sorted(self) -> Opens | None:
        reading = self.reading

        def listing() -> Iterator[tuple[int, np.ndarray]]:
            for bucket, (start, size) in enumerate(zip(bounds(reading.plan.sizes), reading.plan.sizes, strict=False)):
                for part in parts(size):
                    yield bucket, reading.ids_at(start + np.arange(part.start, part.stop))

        if isinstance(reading, PackedClasses):
            return None
        buckets = [reading.plan.sizes.tolist(), self.options.bucket_ties]
        batching = [repr(reading.reader.batching)] if isinstance(reading, Indexed) else []
        return self.classes.cells(reading.selection, [*buckets, *batching], listing())

    @functools.cached_property
    def _cells(self) -> _Cells:
        if self._stored_cells is None:
            sizes = self.class_sizes
            return _Cells(np.zeros_like(sizes), np.arange(len(sizes)), sizes, bounds(sizes), None)
        arrays = self._stored_cells.open()
        buckets, classes, sizes = (np.array(arrays[name]) for name in ("buckets", "classes", "sizes"))
        return _Cells(buckets, classes, sizes, bounds(sizes), arrays["ids"])

    @functools.cached_property
    def _cell_keys(self) -> np.ndarray:
        return hashes(key(self.options.seed, "passes"), np.arange(len(self._cells.sizes)))

    def _ids(self, cells: np.ndarray, passes: np.ndarray, turns: np.ndarray) -> np.ndarray:
        """The samples that those passes through those cells have at these turns."""
        if self.options.shuffle:
            turns = permute_many(turns, self._cells.sizes[cells], hashes(self._cell_keys[cells], passes))
        places = self._cells.starts[cells] + turns
        return places if self._cells.ids is None else self._cells.ids[places]

    def pass_between(self, first: Position, last: Position, dataset: int) -> int | None:
        return None

    def block(self, ids: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, valid: np.ndarray) -> Block:
        return self.reading.block(ids, epochs, sizes, valid)

    def files_of(self, ids: np.ndarray, epochs: np.ndarray) -> Sequence[str]:
        return self.reading.files_of(ids, epochs)

    def fingerprint(self) -> dict[str, Any]:
        own = {"resample": self.shares and f"{self.classes.column!r}, {self.shares}"}
        own["batch_by"] = self.groups and f"{self.classes.column!r}, {self.groups.groups} x {self.groups.each}"
        sizes = {"samples": self.num_samples, "drop_last": self.options.drop_last, _CLASSES: self.classes.checksum}
        return self.reading.fingerprint() | {name: how for name, how in own.items() if how} | sizes

    def _over(self, source: Batches) -> ByClass:
        assert isinstance(source, Planned)
        options = replace(source.options, drop_last=self.options.drop_last)
        return self if source is self.source else by_class(source, self.classes, self.shares, self.groups, options)

    def with_options(self, options: Options) -> ByClass:
        return by_class(self.source, self.classes, self.shares, self.groups, options)

    def as_saved(self, saved: Mapping[str, Any]) -> Batches:
        return self._over(self.source.as_saved(saved)) if _CLASSES in saved else self

    def without_augmentation(self) -> ByClass:
        return self._over(self.source.without_augmentation())

    def summary(self, epoch: int, world_size: int) -> dict[str, Any]:
        shares = (self.weights / self.weights.sum()).tolist()
        classes = zip(self.classes.names, self.class_sizes.tolist(), shares, strict=True)
        return self.reading.summary(epoch, world_size) | {
            "dropped": self.dropped(epoch, world_size),
            "classes": {str(name): {"samples": size, "share": share} for name, size, share in classes},
        }

    # As for each sample once

    def padding(self) -> dict[str, float | None]:
        return self.reading.padding()

    def locate(self, sample: int, epoch: int) -> dict[str, Any]:
        return self.reading.locate(sample, epoch)

    def skipped(self) -> Sequence[Skipped]:
        return self.reading.skipped()

    def notices(self) -> Sequence[Notice]:
        return self.reading.notices()

    def packings(self) -> set[str]:
        return self.reading.packings()


class Resampled(ByClass):
    """Each bucket has the same places in every epoch, so that `len` is exact, and deals them to its own cells."""

    def _weights(self) -> np.ndarray:
        assert self.shares
        return self.shares.of(self.classes.column, self.classes.names, self.class_sizes)

    @functools.cached_property
    def _cell_weights(self) -> np.ndarray:
        cells = self._cells
        return self.weights[cells.classes] * (cells.sizes / self.class_sizes[cells.classes])

    def _plan(self, epoch_samples: int) -> Plan:
        reading, options = self.reading, self.options
        self.rows, self.batch_size = reading.rows, reading.batch_size
        weights = np.bincount(self._cells.buckets, self._cell_weights)
        self._buckets = used = np.flatnonzero(weights)
        if epoch_samples < len(used):
            raise LoaderError(f"epoch_samples={epoch_samples} is too few for {len(used)} buckets. Raise it.")
        sizes = apportion(weights[used], epoch_samples)
        if not sizes.all():
            sizes = 1 + apportion(weights[used], epoch_samples - len(used))
        rows = reading.plan.rows[used]
        if options.drop_last and (sizes < rows).any() and len(used) > 1:
            raise LoaderError(
                f"With drop_last=True, {(sizes < rows).sum()} buckets would never be seen, as resampling by "
                f"{self.classes.column!r} gives each less than a batch. Raise epoch_samples=, or pass drop_last=False."
            )
        sync = reading.reader.batching.sync if isinstance(reading, Indexed) else 1
        shuffle = options.shuffle and len(used) > 1  # The order of the batches. Within one bucket, it would mix passes.
        return Plan(sizes, rows, seed=options.seed, shuffle=shuffle, drop_last=options.drop_last, sync=sync)

    @functools.cached_property
    def _dealers(self) -> list[tuple[int, Resampling]]:
        """For each bucket of the plan, its first cell and what deals its places."""
        firsts, lasts = (self._cells.buckets.searchsorted(self._buckets + after).tolist() for after in (0, 1))
        return [
            (first, Resampling(self._cell_weights[first:last], size, key(self.options.seed, "resample", first)))
            for first, last, size in zip(firsts, lasts, self.plan.sizes.tolist(), strict=True)
        ]

    def drawn(self, places: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if len(self._dealers) == 1:
            first, dealer = self._dealers[0]
            cells, turns = dealer.draws(epochs, places)
            cells += first
        else:
            starts, (cells, turns) = bounds(self.plan.sizes), np.empty((2, len(places)), np.int64)
            for bucket, at in groups(starts.searchsorted(places, side="right") - 1):
                first, dealer = self._dealers[bucket]
                found, turns[at] = dealer.draws(epochs[at], places[at] - starts[bucket])
                cells[at] = first + found
        passes, turns = np.divmod(turns, self._cells.sizes[cells])
        return self._ids(cells, passes, turns), passes


class Grouped(ByClass):
    """A batch has `each` adjacent rows for each of its classes."""

    groups: Groups

    def _reads(self, source: Planned) -> Planned:
        if isinstance(source, Indexed) and isinstance(source.reader.batching, ByFile):
            reader = source.reader.across_files(self.options.pad_values)
            source = source.with_selection(replace(source.selection, reader=reader))
        if not source.batch_size:
            raise LoaderError(
                f"batch_by({self.classes.column!r}) decides which samples share a batch, and so do this loader's "
                "buckets. Make it without max_tokens=, max_frames= or bucket_order=."
            )
        return super()._reads(source)

    def _weights(self) -> np.ndarray:
        (lanes, each), sizes, column = self.groups, self.class_sizes, self.classes.column
        weights = self.shares.of(self.classes.column, self.classes.names, sizes) if self.shares else sizes.astype(float)
        if len(small := np.flatnonzero((sizes < each) & (weights > 0))):
            names = first_few([f"{self.classes.names[at]!r} ({sizes[at]:,})" for at in small[:1000].tolist()], 5)
            raise LoaderError(
                f"Some classes of {column!r} have fewer samples than each={each}: {names}. Lower each=, or leave "
                "those out with filter."
            )
        if (count := np.count_nonzero(weights)) < lanes:
            raise LoaderError(
                f"groups={lanes} is too many: of the classes of {column!r}, these samples have {count:,}. Lower it."
            )
        if self.shares and (share := weights.max() / weights.sum()) * lanes > 1 + 1e-9:
            raise LoaderError(
                f"resample gives the class {self.classes.names[weights.argmax()]!r} of {column!r} a share of "
                f"{share:.3g}, and with groups={lanes} none can have more than {1 / lanes:.3g}. Lower either."
            )
        return capped(weights, lanes)

    def _plan(self, epoch_samples: int) -> Plan:
        self.rows = rows = self.groups.groups * self.groups.each
        self.row_group = self.groups.each
        return Plan(np.array([-(-epoch_samples // rows) * rows]), np.array([rows]), seed=0, shuffle=False)

    def with_options(self, options: Options) -> ByClass:
        if options.batch_size != self.rows:
            raise LoaderError(
                f"batch_by makes batches of {self.groups.groups} x {self.groups.each} samples, so "
                f"batch_size={options.batch_size} does not fit. Leave it out, or change groups= or each=."
            )
        return super().with_options(options)

    @functools.cached_property
    def _dealer(self) -> Grouping:
        seed = key(self.options.seed, "batch_by") if self.options.shuffle else None
        return Grouping(self.weights, self.groups.groups, seed)

    def drawn(self, places: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lanes, each = self.groups
        ks, rows = np.divmod(places, lanes * each)
        batches, which = np.unique(epochs * self.num_batches + ks, return_inverse=True)
        classes, before = (found[which, rows // each] for found in self._dealer.draws(batches))
        sizes = self.class_sizes[classes]
        # A shuffled pass leaves out what does not fill a group, since the next pass might begin with the same samples.
        passes, turns = np.divmod(before * each + rows % each, sizes - sizes % each if self.options.shuffle else sizes)
        return self._ids(classes, passes, turns), passes
