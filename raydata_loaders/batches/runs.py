"""Reading in runs of adjacent samples: those that the user asks for, or those that a store was laid out for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_loaders.arrays import Chunked, bounds, sum_by_row
from raydata_loaders.batches.selection import Selection
from raydata_loaders.digests import digest
from raydata_loaders.index.array_file import Arrays
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.reader import Reader
from raydata_loaders.options import Options
from raydata_loaders.pickling import WithoutCaches
from raydata_loaders.plan.batching import Budget, ByLength
from raydata_loaders.plan.buckets import Buckets
from raydata_loaders.plan.layout import PLAIN
from raydata_loaders.plan.packing import Pieces, Totals
from raydata_loaders.plan.stored_rows import stored_pieces

LISTED_ORDER = "listed order"  # in a fingerprint. It follows from the data.

_CHUNK = 1 << 21
_CHUNK_ROWS = 1 << 16
_LEAST_FILL = 0.97  # Rows that a split has thinned out further would waste more on padding than requests cost.


@dataclass(frozen=True)
class Runs:
    """`length` adjacent rows are shuffled as one. In a store that was laid out, they `shift` with each epoch.

    With `as_stored`, the buckets or the packed rows are those that the store has.
    """

    length: int = 1
    shift: bool = False
    as_stored: bool = False

    @classmethod
    def of(cls, catalog: Catalog, options: Options, batching: str | None) -> Runs:
        """`batching` names how the loader forms its batches. A store's own runs are for those that it names."""
        shuffled = catalog.about.shuffle or {}
        if not (options.shuffle and "run" in shuffled):
            return cls(options.run)
        suits = shuffled["batching"] == batching
        length = options.shuffle_run or (shuffled["run"] if suits else 1)
        return cls(length, length > 1, length > 1 and suits and "listed" in shuffled)

    def fingerprint(self, catalog: Catalog, in_stored_order: bool) -> dict[str, Any]:
        shuffled = catalog.about.shuffle or {}
        if not self.shift:
            return {"store order": shuffled if in_stored_order else None}
        order = {"store order": {"seed": shuffled["seed"], "within": shuffled["within"], "runs": "shift"}}
        return order | ({LISTED_ORDER: [shuffled["listed"], self.as_stored]} if "listed" in shuffled else {})


def batching_name(reader: Reader, ties: str) -> str:
    """For a loader whose rows are samples. Equal names mean equal buckets."""
    batching = reader.batching
    if isinstance(batching, Budget):
        return f"budget {batching.budget}, {digest([ties, reader.length_options()])}"
    if isinstance(batching, ByLength):
        return f"buckets, {digest([batching.keys, batching.structure, ties, reader.length_options()])}"
    return PLAIN


def _chosen(selection: Selection, ids: np.ndarray) -> np.ndarray:
    """Whether the selection has each of `ids`."""
    members = selection.ids()
    assert members is not None
    return members[members.searchsorted(ids).clip(max=len(members) - 1)] == ids


def _chosen_by_slot(selection: Selection) -> Iterator[np.ndarray]:
    """For all slots of a pre-shuffled store, a chunk at a time."""
    catalog = selection.reader.catalog
    layout, total = catalog.layout, catalog.index.num_samples
    assert layout is not None
    for start in range(0, total, _CHUNK):
        ids = layout.ids(np.arange(start, min(total, start + _CHUNK)))
        order, chosen = ids.argsort(), np.empty(len(ids), bool)
        chosen[order] = _chosen(selection, ids[order])  # A search for sorted values is several times faster.
        yield chosen


def _in_stored_order(selection: Selection, what: str, key: Any, build: Callable[[], dict[str, Any]]) -> Arrays:
    return selection.cached(what, [key, selection.reader.catalog.about.shuffle], build, portable=True)


def slots_in_order(selection: Selection) -> Arrays:
    """As `ids`, the slots of a part of a pre-shuffled store."""

    def chunks() -> Iterator[np.ndarray]:
        return (number * _CHUNK + np.flatnonzero(chosen) for number, chosen in enumerate(_chosen_by_slot(selection)))

    return _in_stored_order(selection, "slots", None, lambda: {"ids": Chunked("int64", (len(selection),), chunks)})


def stored_buckets(selection: Selection) -> tuple[Buckets, Arrays | None]:
    """As `Selection.buckets` with runs: what the selection has of each of the store's buckets."""
    catalog = selection.reader.catalog
    stored = (catalog.about.shuffle or {})["buckets"]
    sizes, members = np.array(stored["sizes"]), None
    if len(selection) < catalog.index.num_samples:
        members = slots_in_order(selection)
        sizes = np.diff(members.open()["ids"].searchsorted(bounds(sizes)))
    rows = None if stored["rows"] is None else np.array(stored["rows"])[sizes > 0]
    return Buckets(None, sizes[sizes > 0], rows), members


class StoredPacking(WithoutCaches):
    """The best-fit rows of a store that was laid out for them, without the documents that the selection lacks."""

    def __init__(self, selection: Selection, seq_len: int) -> None:
        self._selection = selection
        self._seq_len = seq_len
        self._kept: Arrays | None = None  # of a part of the store: the `rows` that are not empty, and their `totals`
        self._chosen: Arrays | None = None  # and by slot, whether the part has the document

    @classmethod
    def of(cls, selection: Selection, seq_len: int) -> StoredPacking | None:
        """None if too many documents are missing."""
        whole = cls(selection, seq_len)
        if len(selection) == whole._about["of"]:
            return whole
        if len(selection) < whole._about["of"] / 2:
            return None
        part = cls(selection, seq_len)
        chosen = Chunked("bool", (selection.reader.catalog.index.num_samples,), lambda: _chosen_by_slot(selection))
        part._chosen = whole._chosen = _in_stored_order(selection, "chosen", None, lambda: {"slots": chosen})
        part._kept = _in_stored_order(selection, "rows", seq_len, whole._without_the_missing)
        tokens, rows = part.totals.tokens, part.totals.rows
        return part if rows and tokens / rows >= _LEAST_FILL * whole.totals.tokens / whole.totals.rows else None

    @property
    def _about(self) -> dict[str, Any]:
        return (self._selection.reader.catalog.about.shuffle or {})["rows"]

    @functools.cached_property
    def _kept_arrays(self) -> dict[str, np.ndarray] | None:
        return None if self._kept is None else self._kept.open()

    @functools.cached_property
    def totals(self) -> Totals:
        kept = self._kept_arrays
        return Totals(*(self._about["totals"] if kept is None else kept["totals"].tolist()))

    def _ids(self, slots: np.ndarray) -> np.ndarray:
        layout = self._selection.reader.catalog.layout
        assert layout is not None
        return layout.ids(slots)

    def _lengths(self, slots: np.ndarray) -> np.ndarray:
        return self._selection.reader.lengths(self._ids(slots))

    @functools.cached_property
    def too_long(self) -> np.ndarray:
        """The ids of the documents that are never cut and fit no row. They follow those in rows."""
        first = Totals(*self._about["totals"]).documents
        ids = np.sort(self._ids(first + np.arange(self._about["too long"])))
        return ids if self._kept is None else ids[_chosen(self._selection, ids)]

    @functools.cached_property
    def _chosen_slots(self) -> np.ndarray:
        """Adjacent rows find theirs in one page, where a search by id would read one for each document."""
        assert self._chosen is not None
        return self._chosen.open()["slots"]

    def _chosen_pieces(self, rows: np.ndarray) -> Pieces:
        """Of rows as the store numbers them."""
        arrays = self._selection.reader.catalog.index.arrays
        counts, slots, skips, lengths = stored_pieces(arrays, rows, self._seq_len, self._lengths)
        if self._chosen is None:
            return Pieces(counts, self._ids(slots), skips, lengths)
        kept = self._chosen_slots[slots]
        return Pieces(sum_by_row(kept, counts), self._ids(slots[kept]), skips[kept], lengths[kept])

    def pieces(self, rows: np.ndarray) -> Pieces:
        """With the ids of their documents."""
        kept = self._kept_arrays
        return self._chosen_pieces(rows if kept is None else kept["rows"][rows])

    def _without_the_missing(self) -> dict[str, Any]:
        def chunks() -> Iterator[tuple[np.ndarray, Pieces]]:
            for start in range(0, self.totals.rows, _CHUNK_ROWS):
                rows = np.arange(start, min(self.totals.rows, start + _CHUNK_ROWS))
                pieces = self._chosen_pieces(rows)
                yield rows[pieces.counts > 0], pieces

        totals = np.zeros(len(Totals._fields), np.int64)
        for rows, (_, _, skips, lengths) in chunks():
            documents, cut = int((skips == 0).sum()), int((skips == self._seq_len).sum())
            totals += Totals(len(rows), documents, int(lengths.sum()), cut, len(rows))
        return {"totals": totals, "rows": Chunked("int64", (int(totals[0]),), lambda: (rows for rows, _ in chunks()))}
