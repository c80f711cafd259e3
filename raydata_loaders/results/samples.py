"""A loader's samples in input order: what each depends on, where it lies, and which share a batch."""

from __future__ import annotations

import abc
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_loaders import user_code
from raydata_loaders.arrays import bounds, groups
from raydata_loaders.batches.base import Batches
from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.items import ItemBatches
from raydata_loaders.batches.packed import Packed
from raydata_loaders.batches.planned import Planned
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.linked_files import LINKED
from raydata_loaders.index.metadata import texts
from raydata_loaders.index.reader import Reader
from raydata_loaders.index.store.manifest import is_store, read_manifest
from raydata_loaders.plan.batching import Budget, ByFile
from raydata_loaders.plan.buckets import by_budget
from raydata_loaders.transforms.draws import hashes

_STAMPED_AT_ONCE = 1 << 16


class KeyedFile(NamedTuple):
    """The next `samples`, which come from one file. `key` covers all that their rows depend on."""

    key: str
    samples: int


def _even(count: int, rows: int) -> list[int]:
    return np.diff([*range(0, count, rows), count]).tolist()


class OrderedSamples(abc.ABC):
    """They have places from 0 on, which differ from their ids if the loader has only some of the data."""

    reader: Reader | None = None  # Set if the input's columns can be kept.
    lengths_keys: Mapping[str, str] = {}  # as `Reader.lengths_keys`
    by_file = False  # whether shapes differ from file to file, so that no batch may mix them

    def __init__(self, batches: Planned, chosen: np.ndarray | None = None, budget: int | None = None) -> None:
        """`chosen` has the sorted ids, unless those are all. `budget` bounds the rows times the length of a batch."""
        self._chosen = chosen
        self._budget = budget
        self.count = batches.num_samples
        self.batch_rows = batches.rows or -(-batches.num_samples // batches.num_batches)

    @abc.abstractmethod
    def inputs(self) -> list[KeyedFile]: ...

    @abc.abstractmethod
    def origins(self, ids: np.ndarray) -> dict[str, pa.Array]:
        """The columns `file` and `row`."""

    def ids(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) if self._chosen is None else self._chosen[start:stop].astype(np.int64)

    def row_bytes(self) -> int:
        return 1

    def _lengths(self, ids: np.ndarray) -> np.ndarray | None:
        return None

    def batched(self, ids: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """`ids` in batches of similar length, and their sizes. The longest come first, to show any lack of memory."""
        lengths = self._lengths(ids)
        if lengths is None:
            return ids, _even(len(ids), self.batch_rows)
        if self._budget is None:
            return ids[np.argsort(-lengths.astype(np.int64), kind="stable")], _even(len(ids), self.batch_rows)
        order, counts, rows = by_budget(lengths, self._budget)
        assert order is not None and rows is not None
        sizes = map(_even, counts[::-1].tolist(), rows[::-1].tolist())
        return ids[order[::-1]], list(itertools.chain.from_iterable(sizes))

    def shown(self, ids: np.ndarray) -> str:
        """Where they lie, for a message."""
        rows: dict[str, list[int]] = {}
        for each in pa.table(self.origins(np.sort(ids))).to_pylist():
            rows.setdefault(each["file"], []).append(each["row"])
        return first_few([f"{file} (row{'s' * (len(each) > 1)} {first_few(each)})" for file, each in rows.items()], 5)


def _skipped_records(catalog: Catalog) -> dict[str, list[int]]:
    """Their numbers, by the name that their file is `shown` by. A store shows only the end of the path."""
    known = set(catalog.index.names() if catalog.about.prepared else ())
    skipped: dict[str, list[int]] = {}
    for item in catalog.index.skipped:
        if found := re.search(r"[\d,]+$", item.place):
            endings = (item.file[slash.end() :] for slash in re.finditer("/", item.file))
            name = next(filter(known.__contains__, endings), item.file)
            skipped.setdefault(name, []).append(int(found[0].replace(",", "")))
    return skipped


def _origins(reader: Reader, ids: np.ndarray) -> dict[str, pa.Array]:
    """A row that the scan skipped has no id, but counts in its file."""
    catalog = reader.catalog
    files, rows = catalog.index.find(ids)[0], reader.row_numbers(ids)
    numbers, which = np.unique(files, return_inverse=True)
    names = [catalog.shown(number) for number in numbers.tolist()]
    if catalog.index.skipped and (records := reader.record_numbers(ids)) is not None:
        skipped = _skipped_records(catalog)
        for number, at in groups(which):
            rows[at] += np.searchsorted(sorted(skipped.get(names[number], ())), records[at])
    return {"file": texts(names).take(which), "row": pa.array(rows, pa.int64())}


def _settings(reader: Reader) -> str:
    catalog, base = reader.catalog, reader.catalog.places.base
    store = read_manifest(base).checksum if is_store(base) else None
    scan = [catalog.about.recipe, catalog.about.how, catalog.index.tables.get(LINKED)]
    return digest([scan, reader.settings(), store, base.endpoint])


class _OfFiles(OrderedSamples):
    reader: Reader

    def __init__(self, batches: Indexed) -> None:
        batching = batches.reader.batching
        super().__init__(batches, batches.selection.ids(), batching.budget if isinstance(batching, Budget) else None)
        self.reader = batches.reader
        self.lengths_keys = self.reader.lengths_keys
        self.by_file = isinstance(batching, ByFile)
        self._selection = batches.selection
        self._whole_files = batches.options.batch_size is None

    def _stamps(self) -> np.ndarray:
        """For each file, a hash of which of its samples were chosen, and of their stamps."""
        catalog = self.reader.catalog
        sums = np.zeros(catalog.index.num_files, np.uint64)
        for ids in self._selection.chunks(_STAMPED_AT_ONCE):
            stamps = self.reader.stamps(ids, Gatherer(catalog, stage=False))
            if stamps is None and self._selection.subset is None:
                break
            files, rows = catalog.index.find(ids)
            np.add.at(sums, files, hashes(1 if stamps is None else stamps, rows))
        return sums

    def inputs(self) -> list[KeyedFile]:
        catalog, settings = self.reader.catalog, _settings(self.reader)
        checksums = catalog.index.arrays["file_checksums"].tolist()
        stamps = self._stamps().tolist()

        def key(number: int) -> str:
            name, *stat = catalog.index.file(number)
            return digest([settings, str(catalog.places.base / name), stat, checksums[number], stamps[number]])

        return [
            KeyedFile(key(number), count) for number, count in enumerate(self._selection.per_file().tolist()) if count
        ]

    def origins(self, ids: np.ndarray) -> dict[str, pa.Array]:
        return _origins(self.reader, ids)

    def row_bytes(self) -> int:
        return max(1, self.reader.row_bytes())

    def _lengths(self, ids: np.ndarray) -> np.ndarray | None:
        return self.reader.sorting_lengths(ids)

    def _by_file(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, list[int]]]:
        for _, at in groups(self.reader.catalog.index.find(ids)[0]):
            yield (ids[at], [len(at)]) if self._whole_files else super().batched(ids[at])

    def batched(self, ids: np.ndarray) -> tuple[np.ndarray, list[int]]:
        if not self.by_file:
            return super().batched(ids)
        ordered, sizes = zip(*self._by_file(ids), strict=True)
        return np.concatenate(ordered), list(itertools.chain.from_iterable(sizes))


class _PackedRows(OrderedSamples):
    """Any document has a say in what shares a row, so all files are one input. A row lies where it begins."""

    def __init__(self, batches: Packed) -> None:
        super().__init__(batches)
        self._packed = batches

    def inputs(self) -> list[KeyedFile]:
        packed, catalog = self._packed, self._packed.catalog
        stream = packed.fingerprint() | {"batch_size": None}
        stats = catalog.index.arrays["stats"].tolist()
        return [KeyedFile(digest([_settings(packed.reader), stream, str(catalog.places.base), stats]), self.count)]

    def origins(self, ids: np.ndarray) -> dict[str, pa.Array]:
        pieces = self._packed.pieces(ids, self._packed.options.drawn_epochs(np.zeros_like(ids)))
        return _origins(self._packed.reader, pieces.documents[bounds(pieces.counts)[:-1]])

    def row_bytes(self) -> int:
        return 24 * self._packed.seq_len


class _Items(OrderedSamples):
    def __init__(self, batches: ItemBatches) -> None:
        super().__init__(batches, batches.items.ids, batches.items.max_tokens)
        self._items = batches.items

    def inputs(self) -> list[KeyedFile]:
        items = self._items
        return [KeyedFile(user_code.fingerprint_of([items.dataset, items.collate_fn, items.ids]), self.count)]

    def origins(self, ids: np.ndarray) -> dict[str, pa.Array]:
        return {"file": pa.repeat("dataset", len(ids)), "row": pa.array(ids, pa.int64())}

    def _lengths(self, ids: np.ndarray) -> np.ndarray | None:
        return None if self._items.item_lengths is None else self._items.item_lengths[ids]


def samples_of(batches: Batches) -> OrderedSamples:
    kinds: Sequence[tuple[type, Any]] = [(Indexed, _OfFiles), (Packed, _PackedRows), (ItemBatches, _Items)]
    for kind, samples in kinds:
        if isinstance(batches, kind):
            return samples(batches)
    raise LoaderError(
        "A mixture, resample and batch_by repeat some samples and leave others out. Prepare each of its loaders "
        "as it was before that."
    )
