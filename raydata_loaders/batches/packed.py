"""The batches of a language model, in which a sample is a row that was packed from documents."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raydata_loaders.arrays import NO_LABEL, bounds
from raydata_loaders.batches import packed_rows
from raydata_loaders.batches.planned import Scanned
from raydata_loaders.batches.runs import LISTED_ORDER, Runs, StoredPacking
from raydata_loaders.batches.selection import Selection
from raydata_loaders.errors import LoaderError, Skipped, enforce_budget
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.reader import Read
from raydata_loaders.kinds.tokens.reader import TokenReader
from raydata_loaders.notices import Notice
from raydata_loaders.options import Options
from raydata_loaders.plan.external_sort import parts
from raydata_loaders.plan.packing import PACKINGS, TABLES_VERSION, Packing, Pieces
from raydata_loaders.plan.sketch import FLOATS

_ROW_BYTES = 24  # for each token, in three tensors of int64
_REQUEST_TOKENS = 1 << 19  # From about here on, a request's bytes cost more than its latency.


class _Skipped(Sequence[Skipped]):
    """What the scan skipped, and the documents that are `too_long`. Those may be many, so each is named on request."""

    def __init__(self, reader: TokenReader, too_long: np.ndarray, seq_len: int) -> None:
        self._reader = reader
        self._scanned = reader.catalog.index.skipped
        self._too_long = too_long
        self._seq_len = seq_len

    def __len__(self) -> int:
        return len(self._scanned) + len(self._too_long)

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        return self._reader.lengths(self._too_long)

    @functools.cached_property
    def _fix(self) -> str:
        return f"Raise seq_len to {self._lengths.max()}, which holds them all"

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[number] for number in range(len(self))[at]]
        at = range(len(self))[at] - len(self._scanned)
        if at < 0:
            return self._scanned[at]
        reason = f"its {self._lengths[at]:,} tokens do not fit in seq_len={self._seq_len}"
        return self._reader.skipped(
            int(self._too_long[at]), f"{reason}, and a prompt or a chat is never cut", self._fix
        )


class Packed(Scanned):
    reader: TokenReader
    derived = ("data", "contents", FLOATS, LISTED_ORDER, "samples", "tokens")

    def __init__(self, selection: Selection, seq_len: int, packing: str, flatten: bool, options: Options) -> None:
        """`selection` has the documents."""
        assert isinstance(selection.reader, TokenReader) and options.batch_size
        self.selection, self.reader, self.catalog = selection, selection.reader, selection.reader.catalog
        self.seq_len, self.packing, self.by_row = seq_len, packing, not flatten
        options.limits.check_batch(_ROW_BYTES * seq_len * options.batch_size)
        if self.reader.meta.masked and packing == "concat":
            raise LoaderError('Prompts and chats are never cut, and packing="concat" would cut them. Drop packing=.')
        if flatten and packing == "none":
            raise LoaderError('flatten=True joins all documents of a batch, and packing="none" joins none. Drop one.')
        self.row_form: packed_rows.Form = packed_rows.unpacked if packing == "none" else packed_rows.padded
        self.batching_name = f"{packing} {seq_len}"
        runs = Runs.of(self.catalog, options, self.batching_name)
        self._stored = StoredPacking.of(selection, seq_len) if runs.as_stored else None
        runs = Runs.of(self.catalog, options, None) if runs.as_stored and not self._stored else runs
        self._by_slot = packing != "best_fit" and runs.length > 1 and self.catalog.layout is not None
        self._order = selection.buckets(self._by_slot, "order")[1]
        name = f"{PACKINGS[packing].__name__}(seq_len={seq_len})"  # Stores carry their tables under it.
        key = [name, self._by_slot and self.catalog.about.shuffle, TABLES_VERSION]
        self._tables = None if self._stored else selection.cached("packing", key, self._pack, portable=True)
        self.options = options
        enforce_budget(self.skipped(), options.on_error, options.max_errors)
        self.totals = (self._stored or self._rows).totals
        if not self.totals.rows:
            raise LoaderError(f"Every document is longer than seq_len={seq_len}, as is {self.skipped()[-1]}. Raise it.")
        self.varies = packing == "best_fit" and options.shuffle and not self._stored
        self.rows = self.batch_size = options.batch_size
        super().__init__(options, np.array([self.totals.rows]), np.array([options.batch_size]), runs=runs)
        self.num_files = self.catalog.about.used_files

    def documents(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and lengths of all, a chunk at a time."""
        for part in parts(len(self.selection)):
            ids = self._ids(np.arange(part.start, part.stop))
            yield ids, self.reader.lengths(ids)

    def _pack(self) -> dict[str, Any]:
        masked, seq_len = self.reader.meta.masked, self.seq_len

        def fitting() -> Iterator[np.ndarray]:
            return (lengths * (lengths <= seq_len) if masked else lengths for _, lengths in self.documents())

        too_long = [ids[lengths > seq_len] for ids, lengths in self.documents()] if masked else []
        tables = PACKINGS[self.packing].tables(fitting, seq_len)
        return {**tables, "too_long": np.concatenate([np.zeros(0, np.int64), *too_long])}

    @functools.cached_property
    def _rows(self) -> Packing:
        assert self._tables is not None
        return PACKINGS[self.packing](self._tables.open(), self.seq_len)

    def too_long(self) -> np.ndarray:
        """The ids of the documents that are never cut, and fit no row."""
        if self._stored:
            return self._stored.too_long
        assert self._tables is not None
        return self._tables.open()["too_long"]

    def pieces(self, ids: np.ndarray, epochs: np.ndarray, seed: int | None = None) -> Pieces:
        """Those of the rows `ids`, with the ids of their documents. `seed` stands in for that of the options."""
        if self._stored:
            return self._stored.pieces(ids)
        seed = self.options.seed if seed is None else seed
        strided = self.options.bucket_ties == "order"
        counts, documents, skips, lengths = self._rows.pieces(
            ids, epochs, seed if self.options.shuffle else None, strided
        )
        return Pieces(counts, self._ids(documents), skips, lengths)

    def _padding_as_read(self) -> dict[str, float | None]:
        return {"labels": NO_LABEL}

    def read(self, ids: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, valid: np.ndarray) -> Read:
        form, pieces = self.row_form if self.by_row else packed_rows.flattened, self.pieces(ids, epochs)
        fill = functools.partial(self.reader.tokens, Gatherer(self.catalog), pieces)
        return form(fill, pieces.counts, pieces.lengths, self.seq_len, sizes, valid)

    def padded(self, pieces: Pieces, gather: Gatherer) -> Read:
        """These rows as one batch, even of a loader that flattens."""
        fill, rows = functools.partial(self.reader.tokens, gather, pieces), len(pieces.counts)
        return self.row_form(fill, pieces.counts, pieces.lengths, self.seq_len, np.array([rows]), np.ones(rows, bool))

    def _batching_fingerprint(self) -> dict[str, Any]:
        return {
            "tokens": self.totals.tokens,
            "seq_len": self.seq_len,
            "packing": self.packing,
            "flatten": not self.by_row,
            **({"bucket_ties": "random"} if self.varies and self.options.bucket_ties == "random" else {}),
        }

    def files_of(self, ids: np.ndarray, epochs: np.ndarray) -> Sequence[str]:
        return super().files_of(self.pieces(ids, epochs).documents, epochs)

    def with_options(self, options: Options) -> Packed:
        return Packed(self.selection, self.seq_len, self.packing, not self.by_row, options)

    def with_selection(self, selection: Selection) -> Packed:
        return Packed(selection, self.seq_len, self.packing, not self.by_row, self.options)

    def locate(self, sample: int, epoch: int) -> dict[str, Any]:
        if sample >= self.num_samples:
            raise LoaderError(f"There is no row {sample:,}: ids end at {self.num_samples - 1:,}.")
        _, ids, skips, lengths = self.pieces(np.array([sample]), np.array([epoch]))
        pieces = zip(ids.tolist(), bounds(lengths).tolist(), skips.tolist(), lengths.tolist(), strict=False)
        return {
            "documents": [
                {"document": id_, **self.reader.locate(id_), "skip": skip, "start": start, "stop": start + length}
                for id_, start, skip, length in pieces
            ]
        }

    def summary(self, epoch: int, world_size: int) -> dict[str, Any]:
        summary = super().summary(epoch, world_size)
        if self.totals.cut:
            summary["counts"] = summary["counts"] | {"cut_documents": self.totals.cut}
        return summary | {"documents": self.totals.documents, "tokens": self.totals.tokens}

    @property
    def _mostly_in_order(self) -> bool:
        return 2 * self.totals.in_order > self.totals.rows

    def helpful_run(self) -> int | None:
        if self.catalog.access == "local" or not (self.options.shuffle and self._mostly_in_order):
            return None
        return self._run_up_to(_REQUEST_TOKENS // self.seq_len)

    def skipped(self) -> Sequence[Skipped]:
        return _Skipped(self.reader, self.too_long(), self.seq_len)

    def notices(self) -> Sequence[Notice]:
        notices = list(self.catalog.notices)
        if self.runs.length > 1 and not self._mostly_in_order:
            problem = "with best-fit packing, a shuffle_run saves few requests and puts rows of like documents together"
            fix = 'Pass packing="concat", or drop shuffle_run and prepare this loader with shuffle=True'
            notices.append(Notice("runs_of_packed_rows", "", problem, fix))
        return notices

    def packings(self) -> set[str]:
        return {self.packing if self.totals.documents > 1 else "none"}
