"""Scanning a corpus: parse and split, count, and then turn tokens and labels into numbers."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Column, Ragged
from raydata_loaders.columns import labels
from raydata_loaders.columns.codebook import Codebook, ValueCounts, contradictions, label_dtypes, load_table
from raydata_loaders.columns.schema import batch_key
from raydata_loaders.columns.texts import as_ragged
from raydata_loaders.columns.vocab import WordRules
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import File
from raydata_loaders.files.maps import check_unchanged
from raydata_loaders.formats.dialect import EXTENSIONS
from raydata_loaders.formats.records import Records
from raydata_loaders.formats.rows import RecordBlock
from raydata_loaders.index.cache import Cache
from raydata_loaders.index.parts import FileRef
from raydata_loaders.index.scanner import Call, Draft, Found, PartWriter, Piece, Runner, Scanner
from raydata_loaders.index.second_pass import second_pass
from raydata_loaders.index.tasks import bundle
from raydata_loaders.kinds.sentences.aligned import aligned_blocks
from raydata_loaders.kinds.sentences.chunks import ROW_NUMBER, ChunkWriter, Corpus

PIECE_BYTES = 4 << 20
_VERSION = 6  # Raise it when this scan alone would give another result for the same files.


class _Saved(NamedTuple):
    """A chunk, which follows `rows_before` rows of the input `file`."""

    ref: FileRef
    rows_before: int
    file: str


def _count(cache: Cache, words: Sequence[str], classes: Sequence[str], chunks: Sequence[_Saved]) -> ValueCounts:
    tally = ValueCounts()
    for chunk in chunks:
        table = load_table(cache, chunk.ref)
        tally.add(
            ValueCounts.of((table[name].combine_chunks() for name in words), {name: table[name] for name in classes})
        )
    return ValueCounts([tally.token_counts()] if words else [], tally.values)


def _encode(
    text: Sequence[str], empty: Mapping[str, pa.Array], codebook: Codebook, chunks: list[_Saved], out: PartWriter
) -> Found:
    """`empty` has the tokens of an empty text, for each of the `text` columns whose input was not ids.

    The result's `info` gives each chunk's number of rows, and the texts that got such tokens in place of only nulls.
    """
    counts = Counter[str]()
    filled: list[tuple[int, list[str]]] = []
    for chunk in chunks:
        table = load_table(out.cache, chunk.ref)
        columns: dict[str, Column | Ragged] = {ROW_NUMBER: Column.of(table[ROW_NUMBER].to_numpy() + chunk.rows_before)}
        nulls = [name for name in empty if table[name].type != empty[name].type]
        filled.append((table.num_rows, nulls))
        for name in text:
            tokens = table[name].combine_chunks()
            if name in nulls:
                tokens = empty[name].take(np.zeros(len(tokens), np.int64))
            tokenizing = codebook.tokenizing if name in empty else None
            columns[batch_key(name)] = ids = tokenizing.encode(tokens, counts) if tokenizing else as_ragged(tokens)
            counts["tokens"] += len(ids.values)
        for name in codebook.dtypes:
            columns[batch_key(name)] = Column.of(codebook.encode_label(name, table[name], counts))
        out.add(columns)
    return Found(0, filled, counts)


def _null_rows(chunks: Iterable[tuple[int, list[str]]]) -> dict[str, list[tuple[int, int]]]:
    found = defaultdict(list)
    start = 0
    for rows, names in chunks:
        for name in names:
            found[batch_key(name)].append((start, start + rows))
        start += rows
    return dict(found)


class SentenceScanner(Scanner):
    recipe = "sentences"
    extensions = EXTENSIONS
    natural = True
    task_bytes = PIECE_BYTES

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    def __getstate__(self) -> dict[str, Any]:
        """Tasks of the first pass have no use for a frozen vocabulary, which can be large."""
        given = self._corpus.tokenizing
        rules = replace(given.rules or WordRules(), lowercase=given.lowercase)
        small, target = replace(given, rules=rules, vocab=None), self._corpus.target
        corpus = replace(self._corpus, tokenizing=small, target=small if target is given else target)
        return {**vars(self), "_corpus": corpus}

    def options(self) -> dict[str, Any]:
        corpus = self._corpus
        subwords, rules = corpus.tokenizing.subwords, corpus.tokenizing.rules
        targets = corpus.target and corpus.target.subwords
        pairs = {"target": corpus.text[-1], "prefix": corpus.prefix or None} if corpus.target else {}
        return {
            **pairs,
            **({"target's tokenizer": targets.summary} if targets else {}),
            "text": None if corpus.text == ("text",) else list(corpus.text),
            "columns": list(corpus.columns) or None,
            "names": None,
            "encoding": None,
            **corpus.dialect.options(),
            "tokenizer": subwords.summary_for_rows if subwords else rules and rules.option(),
        }

    def identity(self) -> Any:
        corpus = self._corpus
        return [
            self.options(),
            corpus.tokenizing.identity(),
            corpus.target and corpus.target.identity(),
            corpus.labels,
            corpus.lists_as_text,
            PIECE_BYTES,
            _VERSION,
        ]

    def contradictions(self, manifest: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        corpus = self._corpus
        found = super().contradictions(manifest)
        if corpus.tokenizing.rules == WordRules() and manifest["options"]["tokenizer"] is None:
            del found["tokenizer"]
        return found | contradictions(corpus.tokenizing, corpus.labels, manifest["tables"])

    def pieces(self, name: str, size: int) -> list[tuple[int, int]]:
        return self._corpus.dialect.pieces(name, size, PIECE_BYTES)

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        corpus = self._corpus
        records = Records(piece.file, corpus.dialect, out.limits, out.notice)
        found = self._chunks(records.blocks(corpus.text + corpus.columns, piece.start, piece.stop), records.typed, out)
        return found._replace(counts={**found.counts, **records.counts}, lines=records.count)

    def _chunks(self, blocks: Iterable[RecordBlock], typed: bool, out: PartWriter) -> Found:
        writer = ChunkWriter(self._corpus, typed, out)
        refs = []
        for block in blocks:
            writer.add(block)
            if writer.size >= 2 * PIECE_BYTES:
                refs.append(writer.save())
        if writer.size:
            refs.append(writer.save())
        return Found(writer.rows, {"chunks": refs, "examples": writer.examples}, writer.counts)

    def _survey(self, draft: Draft) -> tuple[list[list[_Saved]], dict[str, labels.Examples]]:
        """The chunks in bundles for one task each, and an example of each kind of value in each column."""
        chunks = []
        examples: dict[str, labels.Examples] = {name: {} for name in self._corpus.text + self._corpus.columns}
        for number, before, found in draft.pieces():
            name = draft.listing.names[number]
            for ref in map(FileRef._make, found.info["chunks"]):
                chunks.append((_Saved(ref, before, name), ref.name, ref.size + 4096))
            for column, seen in found.info["examples"].items():
                for kind, (row, value) in seen.items():
                    if kind not in examples[column]:
                        examples[column][kind] = (f"{draft.shown(number)}, {self.place(name, before + row)}", value)
        return bundle(chunks, 2 * PIECE_BYTES), examples

    def merge(self, draft: Draft, run: Runner) -> None:
        corpus, tokenizing = self._corpus, self._corpus.tokenizing
        bundles, examples = self._survey(draft)
        shares = [(chunks, sorted({each.file for each in chunks})) for chunks in bundles]
        empty = {}
        for name in corpus.text:
            if len(kinds := examples.pop(name)) > 1:
                mixture = " and ".join(f"{kind} ({where})" for kind, (where, _) in kinds.items())
                raise LoaderError(f"The column {name!r} holds {mixture}. Use one kind throughout.")
            if "ids" not in kinds:
                empty[name] = corpus.tokenizing_of(name).split(pa.array([""], pa.large_string()), Counter())
        words = [] if tokenizing.subwords else list(empty)
        dtypes = label_dtypes(examples, corpus.labels)
        unlisted = [name for name, dtype in dtypes.items() if dtype == "class" and name not in corpus.labels]
        uncounted = words if tokenizing.builds_vocab else []
        tally = ValueCounts()
        calls = [
            Call(functools.partial(_count, draft.cache, uncounted, unlisted, each), files) for each, files in shares
        ]
        for counted in run("Counting", calls) if uncounted or unlisted else ():
            tally.add(counted)
        codebook = Codebook.build(draft, tokenizing if words else None, corpus.labels, examples, tally)
        filled = second_pass(draft, run, functools.partial(_encode, corpus.text, empty), codebook, shares)
        codebook.finish(draft)
        draft.index_columns = [ROW_NUMBER, *map(batch_key, corpus.columns)]
        closing = {name: (codebook.tokenizing or corpus.tokenizing_of(name)).closing for name in empty}
        draft.meta = {
            "text": [batch_key(name) for name in corpus.text],
            "labels": [batch_key(name) for name in corpus.columns],
            "vocab_size": len(draft.tables["vocab"]["tokens"]) if words else 0,
            "encoding": digest([draft.tables, dtypes, tokenizing.subwords and tokenizing.subwords.summary_for_rows]),
            "closing": {batch_key(name): ids for name, ids in closing.items() if ids},
        }
        if tokenizing.subwords and (null_rows := _null_rows(itertools.chain.from_iterable(filled))):
            draft.meta["null_rows"] = null_rows


class AlignedScanner(SentenceScanner):
    """Aligned files, one for each column. The listing has only the first, and its scan reads them all."""

    def __init__(self, corpus: Corpus, files: Mapping[str, File]) -> None:
        super().__init__(corpus)
        self._files = files

    def identity(self) -> Any:
        return [super().identity(), repr(self._files), "all contents"]

    def pieces(self, name: str, size: int) -> list[tuple[int, int]]:
        return [(0, size)]

    def cost(self, name: str, size: int) -> int:
        return super().cost(name, sum(file.size for file in self._files.values()))

    def reads_all(self, file: File) -> bool:
        """That would put only the first file into the fingerprint, so `scan` notes them all."""
        return False

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        found = self._chunks(aligned_blocks(self._files, self._corpus.dialect, out.limits), False, out)
        for file in self._files.values():
            for block in file.location.blocks(0, file.size):
                out.note_contents(np.frombuffer(block, np.uint8))
            check_unchanged(file)
        return found
