"""Documents by id. A document's id is that of its first stored sample, and most have no other."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders import buffers
from raydata_loaders.arrays import Chunked, Column, Ragged, bounds
from raydata_loaders.errors import LoaderError, Skipped
from raydata_loaders.formats.records import counted_in
from raydata_loaders.index.array_file import Arrays
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Fetched, Gatherer, ItemRange, copy_all
from raydata_loaders.index.metadata import SampleColumn
from raydata_loaders.index.protocols import Rows, Storage
from raydata_loaders.index.reader import BadRows, Reader, Request
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.kinds.tokens.scan import CONTINUES, LABELLED, PLACE, TOKENS, VERSION, TokenMeta, bad_rows
from raydata_loaders.plan.external_sort import parts
from raydata_loaders.plan.packing import Pieces, overlaps
from raydata_loaders.plan.state import Identity
from raydata_loaders.transforms.draws import hashes

_LENGTH = f"{TOKENS}/length"


class Tokens(NamedTuple):
    """Flat `ids`, which of them are `labelled` if there are masks, and the pieces that are `bad`."""

    ids: np.ndarray
    labelled: np.ndarray | None
    bad: BadRows


def copy_tokens(
    found: Sequence[tuple[Fetched, np.ndarray]], size: int, dtype: np.dtype, masked: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Ids `[size]` with what readers fetched, and `labelled` if there are masks. Gaps hold anything."""
    fetched, to = [each for each, _ in found], np.concatenate([to for _, to in found])
    ids, labelled = buffers.empty([size], dtype), None
    copy_all(fetched, TOKENS, ids, to)
    if masked:
        copy_all(fetched, LABELLED, labelled := buffers.empty([size], np.uint8), to)
    return ids, labelled


class TokenReader(Reader):
    of_records = True

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.meta = TokenMeta(**catalog.about.meta)
        self._columns = (TOKENS, LABELLED) if self.meta.masked else (TOKENS,)
        self.documents: Arrays | None = None  # their `ids`, unless every sample is one
        if self.meta.continued:
            self.documents = catalog.derived("documents", None, self._find_documents, portable=True)

    def _find_documents(self) -> dict[str, np.ndarray | Chunked]:
        """Also the `stretches` of all long documents, their `edges` end to end, and the `ends` of their documents."""
        catalog, total = self.catalog, self.catalog.index.num_samples

        def where(continues: int) -> Iterator[np.ndarray]:
            for part in parts(total):
                ids = np.arange(part.start, part.stop)
                yield ids[catalog.index_column(CONTINUES, ids) == continues]

        later = np.concatenate(list(where(1)))
        stretches = np.union1d(later - 1, later)
        edges, firsts = bounds(catalog.index_column(_LENGTH, stretches)), np.flatnonzero(~np.isin(stretches, later))
        counts = np.diff(firsts, append=len(stretches))
        return {
            "ids": Chunked("int64", (total - self.meta.continued,), lambda: where(0)),
            "stretches": stretches,
            "edges": edges,
            "ends": edges[firsts + counts].repeat(counts),
        }

    @functools.cached_property
    def _long(self) -> dict[str, np.ndarray] | None:
        found = None if self.documents is None else self.documents.open()
        return found if found and len(found["stretches"]) else None

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(self.catalog.index.form(TOKENS).dtype)

    def options(self) -> dict[str, Any]:
        stored = self.catalog.about.options
        named = ("text", "prompt", "messages", "tokenizer", "chat template")
        options = {**{name: stored[name] for name in named}, "eos": self.meta.eos}
        options |= {"eos_first": True} if self.meta.eos_first else {}
        if stored["prompt"] or stored["messages"]:
            return options | ({"train_on": stored["train_on"]} if "train_on" in stored else {})
        return options | ({"masks": True} if self.meta.masked else {})

    def earlier_defaults(self, saved: Identity, now: Identity) -> str:
        if now.stream.get("eos_first") and not saved.stream.get("eos_first"):
            return " Earlier releases ended each document with the end token, as with eos_first=False."
        if now.stream.get("masks") and not saved.stream.get("masks"):
            return ' Earlier releases passed over the masks of tokenized rows, as with train_on="all".'
        if now.stream["messages"] and now.stream["tokens"] != saved.stream.get("tokens"):
            return " Earlier releases gave the end token to just those chats that had none, as when eos= names it."
        return super().earlier_defaults(saved, now)

    def id_tables(self) -> dict[str, Sequence[str]]:
        return {"tokens": [self.meta.table, f"ending with {self.meta.eos}"]} if self.meta.table else {}

    def lengths(self, ids: np.ndarray | None, key: str | None = None) -> np.ndarray:
        """Of the documents `ids`, as int64."""
        assert ids is not None
        lengths, long = self.catalog.index_column(_LENGTH, ids).astype(np.int64), self._long
        if long is not None:
            at = np.minimum(long["stretches"].searchsorted(ids), len(long["stretches"]) - 1)
            lengths = np.where(long["stretches"][at] == ids, long["ends"][at] - long["edges"][at], lengths)
        return lengths

    def metadata(self) -> dict[str, SampleColumn]:
        lengths = SampleColumn(self.lengths, self.lengths, listed=False)
        return {"length": SampleColumn(self.lengths), "input_ids_lengths": lengths}

    def _places(self, ids: np.ndarray) -> np.ndarray:
        arrays, places = self.catalog.index.arrays, self.catalog.index_column(PLACE, ids)
        if self.catalog.about.prepared:
            return places
        return places + arrays["rows_before"][arrays["piece_starts"].searchsorted(ids, side="right") - 1]

    def place(self, sample: int, row: int) -> dict[str, int]:
        ids, index = np.array([sample]), self.catalog.index
        place = int(self._places(ids)[0])
        if self.meta.token_files:
            return {"token": place}
        return {counted_in(index.name(int(index.find(ids)[0][0]))): place} if place else {}

    def row_numbers(self, ids: np.ndarray) -> np.ndarray:
        firsts = ids - super().row_numbers(ids)
        documents = None if self._long is None else self._long["ids"]
        return ids - firsts if documents is None else documents.searchsorted(ids) - documents.searchsorted(firsts)

    def record_numbers(self, ids: np.ndarray) -> np.ndarray | None:
        return None if self.meta.token_files else self._places(ids)

    def names(self, by: str | None, ids: np.ndarray) -> np.ndarray:
        of_file = super().names("file", ids)
        return of_file if by else hashes(of_file, self._places(ids))

    def skipped(self, document: int, reason: str, fix: str) -> Skipped:
        where = self.locate(document)
        return Skipped(where.pop("file"), "".join(f"{name} {value:,}" for name, value in where.items()), reason, fix)

    def _in_samples(self, ids: np.ndarray, skips: np.ndarray, counts: np.ndarray, to: np.ndarray) -> list[np.ndarray]:
        """The same pieces of documents, as pieces of stored samples."""
        long = self._long
        if long is None or not (beyond := skips + counts > self.catalog.index_column(_LENGTH, ids)).any():
            return [ids, skips, counts, to]
        starts = long["edges"][long["stretches"].searchsorted(ids[beyond])] + skips[beyond]
        cut = overlaps(long["edges"], starts, starts + counts[beyond])
        cut_to = long["edges"][cut.documents] + cut.skips + (to[beyond] - starts).repeat(cut.counts)
        pairs = ((ids, long["stretches"][cut.documents]), (skips, cut.skips), (counts, cut.lengths), (to, cut_to))
        return [np.concatenate([given[~beyond], more]) for given, more in pairs]

    def fetch(
        self, gather: Gatherer, ids: np.ndarray, skips: np.ndarray, counts: np.ndarray, to: np.ndarray
    ) -> tuple[Fetched, np.ndarray]:
        """Pieces of documents that are to lie from `to` on, for `copy_tokens`."""
        ids, skips, counts, to = self._in_samples(ids, skips, counts, to)
        return gather.fetch(ids, dict.fromkeys(self._columns, ItemRange(skips, counts))), to

    def tokens(self, gather: Gatherer, pieces: Pieces, to: np.ndarray, size: int, padding: np.ndarray) -> Tokens:
        """Each piece from `to` on. `padding` lists all other places below `size`."""
        fetched = self.fetch(gather, pieces.documents, pieces.skips, pieces.lengths, to)
        ids, labelled = copy_tokens([fetched], size, self.dtype, self.meta.masked)
        ids[padding] = 0
        faults = bad_rows(ids, to, self.meta.size) if self.meta.token_files else {}
        bad = {at: self.skipped(int(pieces.documents[at]), *fault.args) for at, fault in faults.items()}
        return Tokens(ids, labelled, bad)

    def row_bytes(self) -> int:
        return int(8 * len(self._columns) * self.catalog.summary(_LENGTH).mean)

    def storage(self) -> Storage:
        tokens = self.catalog.sum_by_file(_LENGTH)
        key = [self.catalog.about.contents if self.meta.indexed else None, self.meta.masked, VERSION]
        return Storage(tokens * (self.dtype.itemsize + self.meta.masked), key=key)

    def samples(self, ids: np.ndarray, gather: Gatherer) -> tuple[Samples, BadRows]:
        return {PLACE: Column.of(self._places(ids)), **gather.whole(ids, (CONTINUES, *self._columns))}, {}

    def rows(self, request: Request) -> tuple[Rows, BadRows]:
        ids, lengths = request.ids, self.lengths(request.ids)
        if 8 * int(lengths.max()) > self.catalog.limits.batch_bytes:
            long = self.skipped(
                int(ids[lengths.argmax()]), f"a document of {lengths.max():,} tokens is too large a row", ""
            )
            raise LoaderError(f"{long}. Pass seq_len= for packed rows.")
        edges = bounds(lengths)
        whole = Pieces(np.ones_like(ids), ids, np.zeros_like(ids), lengths)
        tokens, labelled, bad = self.tokens(request.gather, whole, edges[:-1], int(edges[-1]), edges[:0])
        tokens = tokens.astype(np.int64)
        for row in bad:
            tokens[edges[row] : edges[row + 1]] = 0
        # A mask and not labels, since `collate` pads with 0, which is a label.
        mask = {} if labelled is None else {"label_mask": Ragged(labelled.astype(bool), lengths)}
        return {"input_ids": Ragged(tokens, lengths), **mask}, bad
