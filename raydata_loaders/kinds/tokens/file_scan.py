"""Scanning token files: their ids stay where they are, and the cache gets only where each document begins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raydata_loaders.arrays import Coding, bounds
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import File
from raydata_loaders.index.parts import FileRef, Span, Stored
from raydata_loaders.index.scanner import Draft, Found, PartWriter, Piece
from raydata_loaders.kinds.tokens import scan
from raydata_loaders.kinds.tokens.scan import CONTINUES, PADDING, TOKENS, Keywords, Seen, TokenMeta, TokenScanner
from raydata_loaders.kinds.tokens.text_scan import TextScanner
from raydata_loaders.kinds.tokens.token_files import MegatronIndex, NoDtype, TokenFile, open_tokens

# These three decide a fingerprint, through the number of samples and the ids that are looked at.
SEARCHED_BYTES = 32 << 20  # of a piece that is searched for end tokens
PIECE_BYTES = 1 << 30  # of any other
PROBED_TOKENS = 1 << 18  # at the top of such a piece. The others are checked when they are read.

_BLOCK_TOKENS = 1 << 16
_LARGEST_VOCABULARY = 1 << 22
_OTHER_DTYPE = 'Pass dtype="uint{}". If the ids really are like that, save them as .npy, which records their dtype'


def _distinct(ascending: np.ndarray) -> np.ndarray:
    """`np.unique` hashes, which takes a microsecond for each document."""
    return ascending[np.diff(ascending, prepend=-1) > 0]


def _leading_run(rows: np.ndarray) -> np.ndarray:
    """How many of each row's first ids are the same."""
    return np.logical_and.accumulate(rows == rows[:, :1], axis=1).sum(axis=1)


def _padding(rows: np.ndarray, eos: int, pad: int | None) -> np.ndarray:
    """`[N, T]` bool: a run of `pad` at either end of a row, and one id repeated from an end token to its end."""
    width, last = rows.shape[1], rows[:, -1]
    run = _leading_run(rows[:, ::-1])
    follows_eos = (run < width) & (rows[np.arange(len(rows)), np.maximum(width - run - 1, 0)] == eos)
    after = np.where(last == eos, run - (run < width), run * ((last == pad) | (follows_eos & (run > 1))))
    before = _leading_run(rows) * (rows[:, 0] == pad) * (pad != eos)
    return (np.arange(width) < before[:, None]) | (np.arange(width) >= width - after[:, None])


class FileScanner(TokenScanner):
    def __init__(self, keywords: Keywords, indexes: Mapping[str, File]) -> None:
        """`indexes` has the `.idx` of each file that has one."""
        super().__init__(keywords)
        self._indexes = indexes

    def for_stored_table(self) -> TextScanner:
        return TextScanner(self.keywords)

    def identity(self) -> Any:
        indexes = [(name, *index.stat) for name, index in self._indexes.items()]
        return [super().identity(), indexes, SEARCHED_BYTES, PIECE_BYTES, PROBED_TOKENS]

    def _searched(self, name: str) -> bool:
        return self.keywords.eos is not None and name not in self._indexes

    def reads_all(self, file: File) -> bool:
        return self._searched(file.name)

    def pieces(self, name: str, size: int) -> list[tuple[int, int]]:
        step = SEARCHED_BYTES if self._searched(name) else PIECE_BYTES
        return [(start, min(size, start + step)) for start in range(0, max(1, size), step)]

    def cost(self, name: str, size: int) -> int:
        return size * self.task_bytes // (SEARCHED_BYTES if self._searched(name) else PIECE_BYTES) + (64 << 10)

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        if index := self._indexes.get(piece.file.name):
            return self._scan_indexed(piece, MegatronIndex(piece.file, index, self.keywords.dtype), out)
        try:
            tokens = open_tokens(piece.file, self.keywords.dtype)
        except NoDtype as error:  # The file may be fine, so this is never skipped.
            raise LoaderError(f"{piece.file.location}: {error}") from None
        searched = self._searched(piece.file.name)
        tokens = tokens._replace(eos_first=searched and self._eos_is_first(tokens))
        start, stop, further = map(tokens.first_from, (piece.start, piece.stop, 2 * piece.stop - piece.start))
        by_rows = searched and 0 < tokens.width <= scan.LONGEST
        if by_rows:
            start, stop = (-(-at // tokens.width) * tokens.width for at in (start, stop))
        if start == stop:
            return Found(0, counts={"empty_documents": int(not tokens.count and not piece.start)})
        seen = self._checked(tokens, start, stop if searched else min(stop, start + PROBED_TOKENS), out)
        starts = self._starts(tokens, start, stop, seen)
        if by_rows:
            found = self._write_rows(tokens, start, seen, starts, out)
        else:
            # A piece has the documents that begin in it. One that spans a whole piece is cut at that piece's top.
            continues = not len(starts) and stop < tokens.count
            edges = np.append([start] if continues else starts, self._first_sample(tokens, stop, further))
            found = self._write(tokens, edges.astype(np.int64), continues, out)
        if tokens.width > 2 and not (searched or start):
            self._ask_about_padding(seen[: len(seen) // tokens.width * tokens.width].reshape(-1, tokens.width), out)
        ends = int(np.count_nonzero(seen == self.keywords.eos)) if searched else 0
        return found._replace(info=found.info._replace(ends=ends, eos_first=tokens.eos_first))

    def _eos_is_first(self, tokens: TokenFile) -> bool:
        """llm.c writes it before each document, so that a file of its own hardly ever stops with one."""
        if self.keywords.eos_first is not None:
            return self.keywords.eos_first
        is_llm_c = tokens.kind == "llm.c" and tokens.count > 0
        return is_llm_c and int(tokens.read(tokens.count - 1, tokens.count)[0]) != self.keywords.eos

    def _ask_about_padding(self, rows: np.ndarray, out: PartWriter) -> None:
        runs = _leading_run(rows[:, ::-1])
        lasts = rows[(runs > 1) & (runs < rows.shape[1]), -1]
        values, counts = np.unique(lasts, return_counts=True)
        if len(lasts) and 10 * counts.max() >= len(rows):
            problem = f"its rows end in runs of the id {values[counts.argmax()]}, which may be padding"
            out.notice("padded_rows", problem, "Pass eos= the id that ends a document, or else the id that pads")

    def _write_rows(self, tokens: TokenFile, start: int, ids: np.ndarray, starts: np.ndarray, out: PartWriter) -> Found:
        """Whole rows from `start` on. Each run of padding is a sample too, since samples lie end to end."""
        assert self.keywords.eos is not None
        pad = self.keywords.tokenizer.pad if self.keywords.tokenizer else None
        padding = _padding(ids.reshape(-1, tokens.width), self.keywords.eos, pad).ravel()
        begins = np.append(True, padding[1:] != padding[:-1])
        begins[starts - start] |= ~padding[starts - start]
        begins[:: tokens.width] = True
        edges = start + np.append(np.flatnonzero(begins), len(ids))
        return self._write(tokens, edges, False, out, padding[begins])

    def _scan_indexed(self, piece: Piece, index: MegatronIndex, out: PartWriter) -> Found:
        size = piece.file.size
        first, last = (index.documents * at // size if size else 0 for at in (piece.start, piece.stop))
        edges = index.edges(first, last if size else index.documents)
        out.note_contents(edges)
        self._checked(index.tokens, int(edges[0]), int(min(edges[-1], edges[0] + PROBED_TOKENS)), out)
        found = self._write(index.tokens, distinct := _distinct(edges), False, out)
        return found._replace(counts={**found.counts, "empty_documents": len(edges) - len(distinct)})

    def _checked(self, tokens: TokenFile, start: int, stop: int, out: PartWriter) -> np.ndarray:
        ids = tokens.read(start, stop)
        if len(bad := scan.outside(ids, self.size)):
            raise scan.bad_id(int(ids[bad[0]]), self.size, f" at token {start + bad[0]:,}")
        head = ids[:PROBED_TOKENS]
        out.note_contents(head)
        if tokens.kind == "bare" and not start and len(head) >= 64:
            # Ids that are wider than `dtype` leave their upper halves between them. Narrower ones pair up.
            if np.mean(head[1::2] < 4) > 0.95 > 0.5 > np.mean(head[::2] < 4) and tokens.itemsize < 8:
                problem = f"read as {tokens.dtype}, every second id is near 0, so the ids may be wider"
                out.notice("doubtful_dtype", problem, _OTHER_DTYPE.format(16 * tokens.itemsize))
            elif np.mean(head.astype(np.int64) > _LARGEST_VOCABULARY) > 0.1:
                problem = f"read as {tokens.dtype}, its ids reach {head.max():,}, so they may be narrower"
                out.notice("doubtful_dtype", problem, _OTHER_DTYPE.format(4 * tokens.itemsize))
        return ids

    def _starts(self, tokens: TokenFile, start: int, stop: int, ids: np.ndarray | None = None) -> np.ndarray:
        """The documents that begin from `start` to before `stop`. `ids` are those tokens, if they are at hand."""
        width, eos = tokens.width or tokens.count, self.keywords.eos
        starts = [np.arange(-(-start // width) * width, stop, width)]
        if eos is not None and tokens.eos_first:
            starts.append(start + np.flatnonzero((tokens.read(start, stop) if ids is None else ids) == eos))
        elif eos is not None:
            ids = tokens.read(start, stop) if ids is None else ids
            starts.append(start + 1 + np.flatnonzero(ids[:-1] == eos))
            if start and tokens.read(start - 1, start)[0] == eos:
                starts.append(np.array([start]))
        return _distinct(np.sort(np.concatenate(starts)))

    def _first_sample(self, tokens: TokenFile, start: int, stop: int) -> int:
        """Where the samples of the piece with these tokens begin."""
        step = max(1, stop - start) if self.keywords.eos is None else _BLOCK_TOKENS
        for at in range(start, stop, step):
            if len(starts := self._starts(tokens, at, min(stop, at + step))):
                return int(starts[0])
        return start if stop < tokens.count else stop

    def _write(
        self, tokens: TokenFile, edges: np.ndarray, continues: bool, out: PartWriter, padding: np.ndarray | None = None
    ) -> Found:
        if len(edges) < 2:
            return Found(0, Seen(0))
        lengths, index_columns = scan.stretches(np.diff(edges), edges[:-1], continues)
        if padding is not None:
            index_columns[CONTINUES].values[padding] = PADDING
        offsets, total = bounds(lengths), int(edges[-1] - edges[0])
        # Valid ids have the same bytes either way, so signed and unsigned files can share a loader.
        dtype = tokens.dtype.removeprefix("u") if tokens.itemsize > 2 else tokens.dtype
        values = Span(FileRef.of(tokens.file), tokens.offset + int(edges[0]) * tokens.itemsize, dtype, (total,))
        ends = Span(out.save(offsets.tobytes(), ".offsets"), 0, "int64", offsets.shape)
        out.write(len(lengths), index_columns, {TOKENS: Stored(values, Coding(dtype), True, ends)})
        return Found(len(lengths), Seen(int(np.count_nonzero(index_columns[CONTINUES].values))))

    def meta(self, draft: Draft, seen: Sequence[tuple[int, Seen]], continued: int) -> TokenMeta:
        tokenizer, eos = self.keywords.tokenizer, self.keywords.eos
        by_dtype = {part.columns[TOKENS].values.dtype: number for number, part in draft.parts if number in draft.found}
        if len(by_dtype) > 1:
            listed = ", and ".join(f"{draft.shown(n or 0)} has {dtype} ids" for dtype, n in list(by_dtype.items())[:2])
            raise LoaderError(f"{listed}. If one tokenizer made them all, make a loader of each kind and mix them.")
        unmarked = sorted({number for number, _ in seen})
        searched = all(self._searched(draft.listing.names[number]) for number in unmarked)
        if searched and not any(found.info and Seen(*found.info).ends for _, _, found in draft.pieces()):
            problem = f"the end token, {eos}, is nowhere in the file, so it marks no documents there"
            fix = "Pass eos= the id that lies between its documents, if there is one"
            draft.notice("files_without_end_token", draft.shown(unmarked[0]), problem, fix, len(unmarked))
        eos_first = any(it.eos_first for _, it in seen)
        table = tokenizer.table if tokenizer else None
        return TokenMeta(table, self.size, eos, False, True, continued, bool(self._indexes), eos_first)
