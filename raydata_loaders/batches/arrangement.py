"""Laying a store out for a loader: the order in which its batches are adjacent, and what the manifest says of that."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import Chunked, bounds, groups
from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.packed import Packed
from raydata_loaders.files.spool import Spool
from raydata_loaders.index.array_file import Arrays
from raydata_loaders.index.index import Index
from raydata_loaders.index.protocols import Storage
from raydata_loaders.index.store.writer import in_parts
from raydata_loaders.plan.external_sort import parts
from raydata_loaders.plan.layout import IDS, PLAIN, SLOTS, suited_run
from raydata_loaders.plan.shuffle import permute
from raydata_loaders.plan.stored_rows import GROUPS, ROW_ENDS, grouped
from raydata_loaders.transforms.draws import key

_CHUNK = 1 << 21
_INVERTED_AT_ONCE = 1 << 26
_LONG_TOKENS = 1 << 16


class Arrangement(NamedTuple):
    """A manifest's `shuffle`, and any `tables` with an entry for each sample that go into the store's index."""

    shuffle: dict[str, Any]
    tables: Arrays | None = None

    def arrays(self, index: Index) -> dict[str, np.ndarray]:
        """The tables. If there are none, an order that is listed is that of the input, whose `index` has them."""
        found = self.tables.open() if self.tables else index.arrays if "listed" in self.shuffle else {}
        return {name: found[name] for name in (IDS, SLOTS, ROW_ENDS, GROUPS) if name in found}


def _spans(total: int, step: int = _CHUNK) -> Iterator[np.ndarray]:
    return (np.arange(start, min(total, start + step)) for start in range(0, total, step))


class _Tables:
    """Arrays that grow on the disk. `ids` lists the samples in stored order."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._ids = Spool(np.dtype("uint32" if samples <= 1 << 32 else "int64"))
        self._spools = {IDS: self._ids}
        self.checksum = 0

    def add(self, name: str, values: np.ndarray) -> None:
        if name not in self._spools:
            self._spools[name] = Spool(values.dtype)
        self._spools[name].append(values)

    def add_ids(self, ids: np.ndarray) -> None:
        ids = ids.astype(self._ids.dtype)
        self._ids.append(ids)
        self.checksum = crc32(ids, self.checksum)

    def _slots(self) -> Iterator[np.ndarray]:
        """The inverse of the ids, for some of them in each pass."""
        for low in range(0, self._samples, _INVERTED_AT_ONCE):
            slots = np.empty(min(_INVERTED_AT_ONCE, self._samples - low), self._ids.dtype)
            for part in parts(self._samples):
                ids = self._ids[part]
                at = np.flatnonzero((ids >= low) & (ids <= low + len(slots) - 1))
                slots[ids[at] - low] = part.start + at
            yield slots

    def arrays(self) -> dict[str, Chunked]:
        assert all(spool.shape == (self._samples,) for spool in self._spools.values())
        tables = {name: in_parts(spool) for name, spool in self._spools.items()}
        return tables | {SLOTS: Chunked(self._ids.dtype.name, self._ids.shape, self._slots)}


def _list_buckets(batches: Indexed, tables: _Tables) -> dict[str, Any]:
    """Bucket after bucket, each in a random order."""
    plan = batches.plan
    starts = bounds(plan.sizes)
    for slots in _spans(plan.num_samples):
        for bucket, at in groups(starts.searchsorted(slots, side="right") - 1):
            size = int(plan.sizes[bucket])
            within = permute(slots[at] - starts[bucket], size, key(batches.options.seed, "store", bucket))
            slots[at] = starts[bucket] + within
        tables.add_ids(batches.ids_at(slots))
    return {"buckets": {"sizes": plan.sizes.tolist(), "rows": None if batches.rows else plan.rows.tolist()}}


def _list_rows(packed: Packed, tables: _Tables) -> dict[str, Any]:
    """The documents of the rows of epoch 0, then those that are too long, and then all other stored samples."""
    totals, reader, samples = packed.totals, packed.reader, packed.catalog.index.num_samples
    slots = rows = 0
    for turns in _spans(totals.rows, max(1, _CHUNK * totals.rows // (totals.rows + totals.documents))):
        pieces = packed.pieces(permute(turns, totals.rows, key(packed.options.seed, "store")), np.zeros_like(turns))
        ids, own_rows, sizes = grouped(pieces, reader.lengths(pieces.documents), packed.seq_len)
        tables.add_ids(ids)
        tables.add(ROW_ENDS, rows + own_rows.cumsum())
        tables.add(GROUPS, sizes.astype(np.int32))
        slots += len(ids)
        rows += int(own_rows.sum())

    def add_others(ids: np.ndarray) -> None:
        tables.add_ids(ids)
        tables.add(ROW_ENDS, np.full(len(ids), rows))
        tables.add(GROUPS, np.zeros(len(ids), np.int32))

    add_others(too_long := packed.too_long())
    documents = packed.selection.ids()
    for ids in _spans(samples) if slots + len(too_long) < samples else ():
        own = ids if documents is None else documents[slice(*documents.searchsorted([ids[0], ids[-1] + 1]))]
        add_others(np.setdiff1d(ids, own[reader.lengths(own) > 0], assume_unique=True))
    return {"rows": {"totals": totals._replace(in_order=rows), "of": len(packed.selection), "too long": len(too_long)}}


def _listed(batches: Any, shuffle: Mapping[str, Any], fill: Callable[[Any, _Tables], dict[str, Any]]) -> Arrangement:
    def build() -> dict[str, Any]:
        tables = _Tables(batches.catalog.index.num_samples)
        note = fill(batches, tables) | {"listed": f"{tables.checksum:08x}"}
        return {**tables.arrays(), "note": np.frombuffer(json.dumps(note).encode(), np.uint8)}

    depends_on = [shuffle["seed"], shuffle["batching"], batches.options.bucket_ties]
    cached = batches.selection.cached("layout", depends_on, build)
    return Arrangement({**shuffle, **json.loads(cached.open()["note"][:].tobytes())}, cached)


def _mostly_long(packed: Packed) -> bool:
    """Whether most tokens are in documents so long that adjacent rows would fill whole batches from one."""
    longest = max(_LONG_TOKENS, packed.seq_len * (packed.batch_size or 1))
    in_long = sum(int(lengths[lengths > longest].sum()) for _, lengths in packed.documents())
    return 2 * in_long > packed.totals.tokens


def arrange(batches: Indexed | Packed, storage: Storage) -> Arrangement:
    """For all of a reader's samples."""
    batches = batches.with_options(replace(batches.options, shuffle=True, shuffle_run=1, drop_last=False))
    run = suited_run(int(batches.plan.rows.max()), batches.num_samples, float(storage.file_bytes.sum()))
    shuffle = {
        "seed": batches.options.seed,
        "within": "all" if storage.files_mix else "file",
        "batching": batches.batching_name,
        "run": run,
    }
    if isinstance(batches, Indexed):
        return Arrangement(shuffle) if shuffle["batching"] == PLAIN else _listed(batches, shuffle, _list_buckets)
    if _mostly_long(batches):
        return Arrangement(shuffle | {"run": 1})
    return _listed(batches, shuffle, _list_rows) if batches.packing == "best_fit" else Arrangement(shuffle)
