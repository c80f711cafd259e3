"""Packing: which pieces of which documents form each row of `seq_len` tokens.

Documents are numbered from 0, and only their lengths matter. `tables` runs once, in bounded memory, and its arrays
go to the cache. After that any row of any epoch is a seek. Stored loader states depend on these exact values.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from raydata_loaders.arrays import Chunked, bounds, groups, ranges
from raydata_loaders.plan.external_sort import Columns, Sorted
from raydata_loaders.plan.shuffle import permute_many
from raydata_loaders.plan.templates import best_fit
from raydata_loaders.transforms.draws import hashes, key

TABLES_VERSION = 1  # Raise it when the tables get another layout, since the cache has old ones.

# Gives all documents' lengths as int64, a chunk at a time, as often as it is called. A length of 0 gets no place.
Lengths = Callable[[], Iterable[np.ndarray]]


class Pieces(NamedTuple):
    """Row r has the next `counts[r]` pieces. A piece is the `lengths` tokens of a document after its first `skips`."""

    counts: np.ndarray
    documents: np.ndarray
    skips: np.ndarray
    lengths: np.ndarray


class Totals(NamedTuple):
    """`cut` documents lie in more than one row. `in_order` rows hold tokens that follow those of the row before."""

    rows: int
    documents: int
    tokens: int
    cut: int
    in_order: int


def overlaps(edges: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Pieces:
    """The ranges from `starts` to `stops` as pieces of the documents that lie between `edges`."""
    first = edges.searchsorted(starts, side="right") - 1
    counts = edges.searchsorted(stops, side="left") - first
    documents = ranges(first, counts)
    begins = edges[documents]
    low = np.maximum(begins, starts.repeat(counts))
    return Pieces(counts, documents, low - begins, np.minimum(edges[documents + 1], stops.repeat(counts)) - low)


def _table(values: np.ndarray) -> Chunked:
    return Chunked(values.dtype.name, values.shape, lambda: [values])


def _edges(sizes: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """`bounds`, a chunk at a time."""
    edges = np.zeros(1, np.int64)
    yield edges
    for chunk in sizes:
        yield (edges := edges[-1] + chunk.cumsum())


class Packing(abc.ABC):
    """Rows of `seq_len` tokens, from the arrays that `tables` has described."""

    def __init__(self, tables: Mapping[str, np.ndarray], seq_len: int) -> None:
        self._tables, self._seq_len = tables, seq_len
        self.totals = Totals(*tables["totals"].tolist())

    @staticmethod
    @abc.abstractmethod
    def tables(lengths: Lengths, seq_len: int) -> dict[str, Chunked]: ...

    @abc.abstractmethod
    def pieces(self, rows: np.ndarray, epochs: np.ndarray, seed: int | None, strided: bool = False) -> Pieces:
        """The pieces of `rows`, each as it is in its entry of `epochs`. With no `seed`, all epochs are alike.

        If `strided`, the documents of one length follow each other at one stride through the files.
        """


class Concat(Packing):
    """The documents end to end, cut into rows. Only the last row has padding."""

    @staticmethod
    def tables(lengths: Lengths, seq_len: int) -> dict[str, Chunked]:
        documents = tokens = cut = 0
        for chunk in lengths():
            edges = tokens + bounds(chunk)
            cut += int(np.count_nonzero(edges[:-1] % seq_len + chunk > seq_len))
            documents, tokens = documents + len(chunk), int(edges[-1])
        rows = -(-tokens // seq_len)
        return {
            "totals": _table(np.array(Totals(rows, documents, tokens, cut, rows))),
            "edges": Chunked("int64", (documents + 1,), lambda: _edges(lengths())),
        }

    def pieces(self, rows: np.ndarray, epochs: np.ndarray, seed: int | None, strided: bool = False) -> Pieces:
        starts = rows * self._seq_len
        return overlaps(self._tables["edges"], starts, np.minimum(starts + self._seq_len, self.totals.tokens))


class Unpacked(Packing):
    """Each document begins a row, and takes as many as it needs. No row has two."""

    @staticmethod
    def tables(lengths: Lengths, seq_len: int) -> dict[str, Chunked]:
        count = documents = tokens = cut = rows = 0
        for chunk in lengths():
            count += len(chunk)
            documents += int(np.count_nonzero(chunk))
            tokens += int(chunk.sum())
            cut += int(np.count_nonzero(chunk > seq_len))
            rows += int((-(-chunk // seq_len)).sum())
        return {
            "totals": _table(np.array(Totals(rows, documents, tokens, cut, rows))),
            "edges": Chunked("int64", (count + 1,), lambda: _edges(lengths())),
            "row_starts": Chunked("int64", (count + 1,), lambda: _edges(-(-chunk // seq_len) for chunk in lengths())),
        }

    def pieces(self, rows: np.ndarray, epochs: np.ndarray, seed: int | None, strided: bool = False) -> Pieces:
        edges = self._tables["edges"]
        row_starts = self._tables["row_starts"]
        documents = row_starts.searchsorted(rows, side="right") - 1
        skips = (rows - row_starts[documents]) * self._seq_len
        left = edges[documents + 1] - edges[documents] - skips
        return Pieces(np.ones_like(rows), documents, skips, np.minimum(left, self._seq_len))


def _permutations(sizes: np.ndarray, seed: int | None, epoch: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `sizes`, a stride with no factor in common with it, and a shift: i goes to stride * i + shift."""
    if seed is None:
        return np.ones_like(sizes), np.zeros_like(sizes)
    draws = (hashes(key(seed, epoch, "packing"), np.arange(2 * len(sizes))) >> np.uint64(1)).astype(np.int64)
    strides = 1 + draws[::2] % np.minimum(sizes, (1 << 62) // sizes)
    unfit = np.arange(len(sizes))
    while len(unfit := unfit[np.gcd(strides[unfit], sizes[unfit]) > 1]):
        strides[unfit] -= 1
    return strides, draws[1::2] % sizes


class BestFit(Packing):
    """A document gives as many full rows as it can, and a rest. The rests share rows, after the full ones.

    A template is the lengths in a row, and serves a run of rows. Its slots take the rests of each length in turn,
    through a permutation that is new in each epoch.
    """

    def __init__(self, tables: Mapping[str, np.ndarray], seq_len: int) -> None:
        super().__init__(tables, seq_len)
        self._permutations = functools.lru_cache(4)(functools.partial(_permutations, tables["kind_sizes"]))

    @staticmethod
    def tables(lengths: Lengths, seq_len: int) -> dict[str, Chunked]:
        histogram = np.zeros(seq_len, np.int64)
        count = documents = tokens = cut = full = 0
        for chunk in lengths():
            whole, rests = np.divmod(chunk, seq_len)
            histogram += np.bincount(rests, minlength=seq_len)
            count, documents = count + len(chunk), documents + int(np.count_nonzero(chunk))
            tokens, full = tokens + int(chunk.sum()), full + int(whole.sum())
            cut += int(np.count_nonzero(chunk > seq_len))
        histogram[0] = 0
        small = BestFit._slots(histogram, full, seq_len)
        small["totals"] = np.array(Totals(int(small["row_starts"][-1]), documents, tokens, cut, full))
        dtype = "uint32" if count <= 1 << 32 else "int64"
        return {
            **{name: _table(values) for name, values in small.items()},
            "full_starts": Chunked("int64", (count + 1,), lambda: _edges(chunk // seq_len for chunk in lengths())),
            "members": Chunked(dtype, (int(histogram.sum()) + 1,), lambda: BestFit._members(lengths, seq_len, dtype)),
        }

    @staticmethod
    def _slots(histogram: np.ndarray, full: int, seq_len: int) -> dict[str, np.ndarray]:
        """In a template's row r, a slot takes number `first + r * step` of the rests of its kind, which is a length.

        The `full` rows are template 0, whose one slot is of the last kind.
        """
        rows, runs, lengths, repeats = map(np.append, (full, 1, seq_len, 1), best_fit(histogram))
        kinds = np.append(np.flatnonzero(histogram), seq_len)
        run_kinds, sizes = kinds.searchsorted(lengths), np.append(histogram[kinds[:-1]], 1)
        order, firsts = np.argsort(run_kinds, kind="stable"), np.empty(len(run_kinds), np.int64)
        firsts[order] = bounds((rows.repeat(runs) * repeats)[order])[:-1] - bounds(sizes)[run_kinds[order]]
        slot_starts = bounds(repeats)[bounds(runs)]
        return {
            "row_starts": bounds(rows),
            "slots": np.diff(slot_starts),
            "slot_starts": slot_starts,
            "slot_kinds": run_kinds.repeat(repeats),
            "slot_firsts": ranges(firsts, repeats),
            "slot_steps": repeats.repeat(repeats),
            "kinds": kinds,
            "kind_sizes": sizes,
            "kind_starts": bounds(sizes),
        }

    @staticmethod
    def _members(lengths: Lengths, seq_len: int, dtype: str) -> Iterator[np.ndarray]:
        """The documents in the order of their rests' lengths."""

        def rests() -> Iterator[Columns]:
            before = 0
            for chunk in lengths():
                rests = (chunk % seq_len).astype(np.min_scalar_type(seq_len))
                taken = np.flatnonzero(rests)
                yield rests[taken], (before + taken).astype(dtype)
                before += len(chunk)

        yield from (documents for _, documents in Sorted(rests()))
        yield np.zeros(1, dtype)  # What the slot of full rows points at.

    def pieces(self, rows: np.ndarray, epochs: np.ndarray, seed: int | None, strided: bool = False) -> Pieces:
        tables, full_starts = self._tables, self._tables["full_starts"]
        templates = tables["row_starts"].searchsorted(rows, side="right") - 1
        counts = tables["slots"][templates]
        slots = ranges(tables["slot_starts"][templates], counts)
        kinds, within = tables["slot_kinds"][slots], (rows - tables["row_starts"][templates]).repeat(counts)
        places, first = tables["slot_firsts"][slots] + within * tables["slot_steps"][slots], int(epochs.min())
        if strided or seed is None:
            later = (epochs - first).repeat(counts)
            for after, at in groups(later) if later.any() else [(0, slice(None))]:
                strides, shifts = self._permutations(seed, first + after)
                places[at] = strides[kinds[at]] * places[at] + shifts[kinds[at]]
        else:
            keys = hashes(hashes(key(seed, "packing"), epochs).repeat(counts), kinds)
            places = permute_many(places, tables["kind_sizes"][kinds], keys)
        documents = tables["members"][tables["kind_starts"][kinds] + places % tables["kind_sizes"][kinds]]
        documents, lengths = documents.astype(np.int64), tables["kinds"][kinds]
        full = lengths == self._seq_len
        documents[full] = full_starts.searchsorted(within[full], side="right") - 1
        rows_before = np.where(full, within, full_starts[documents + 1]) - full_starts[documents]
        return Pieces(counts, documents, rows_before * self._seq_len, lengths)


PACKINGS: dict[str, type[Packing]] = {"best_fit": BestFit, "concat": Concat, "none": Unpacked}
