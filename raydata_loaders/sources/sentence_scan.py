"""Scanning a corpus: parse and split, count, and then turn tokens and labels into numbers."""

from __future__ import annotations

import functools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.columns import Column, Ragged, bounds, ranges
from raydata_loaders.errors import BadData, LoaderError, some
from raydata_loaders.files import records
from raydata_loaders.files.listing import composed
from raydata_loaders.index import FileRef, Part, digest
from raydata_loaders.options import Limits
from raydata_loaders.sources import labels
from raydata_loaders.sources.scanning import Call, Draft, Found, PartWriter, Piece, Runner, Scanner, bundle
from raydata_loaders.sources.subwords import Subwords
from raydata_loaders.sources.vocab import (
    Vocab,
    WordRules,
    add_counts,
    as_json,
    most_common,
    split_words,
    vocab_digest,
)
from raydata_loaders.store.cache import Cache

PIECE_BYTES = 4 << 20
ROW_NUMBER = "#row"


def batch_key(column: str) -> str:
    """Every batch has `id` and `valid`, so a column of such a name gets an underscore."""
    return f"{column}_" if column in ("id", "valid") else column


@dataclass(frozen=True)
class Corpus:
    """How to read a corpus. `rules` is None if the user gave no `tokenizer=` dict."""

    text: tuple[str, ...]
    columns: tuple[str, ...]
    names: tuple[str, ...] | None
    encoding: str | None
    rules: WordRules | None
    subwords: Subwords | None
    vocab: Vocab | None
    labels: Mapping[str, list[str]]


class _Chunk:
    """Rows that wait to be tokenized together."""

    def __init__(self, corpus: Corpus, lowercase: bool, typed: bool) -> None:
        self._corpus, self._lowercase, self._typed = corpus, lowercase, typed
        self._frozen = {name: set(classes) for name, classes in corpus.labels.items()}
        self.examples: dict[str, dict[str, tuple[int, str]]] = {name: {} for name in corpus.text + corpus.columns}
        self.counts: Counter[str] = Counter()
        self.rows: list[list[Any]] = []
        self.size = 0

    def _text(self, name: str, value: Any) -> tuple[Any, str]:
        if isinstance(value, str):
            return value, "text"
        if value is None or value == []:
            return None, ""
        if isinstance(value, list):
            kinds = set(map(type, value))
            if kinds == {int} and min(value) >= -(1 << 31) and max(value) < 1 << 31:
                return value, "ids"
            if kinds == {str} and self._corpus.subwords is None:
                return [composed(word.lower() if self._lowercase else word) for word in value], "tokens"
        raise BadData(f"{name} is {value!r:.40}, not text, a list of tokens or a list of 32-bit ids", "Mend it")

    def add(self, number: int, values: Sequence[Any]) -> None:
        corpus = self._corpus
        cells = [self._text(name, value) for name, value in zip(corpus.text, values, strict=False)]
        for name, value in zip(corpus.columns, values[len(corpus.text) :], strict=True):
            cells.append(labels.spell(name, value, self._typed))
            if name in self._frozen and cells[-1][0] not in self._frozen[name]:
                raise BadData(f"{name} is {cells[-1][0]!r:.60}, which labels= does not list", "Add it to labels=")
        if self._typed:
            try:
                "".join(str(value) if kind == "tokens" else value for value, kind in cells if kind in _STRINGS).encode()
            except UnicodeEncodeError:
                raise BadData("it has half of a surrogate pair, which is not text", "Mend it") from None
        for (value, kind), seen in zip(cells, self.examples.values(), strict=True):
            if kind and kind not in seen:
                seen[kind] = (number, str(value)[:60])
            self.size += len(value or ()) + 16
        self.rows.append([number, *(value for value, _ in cells)])

    def _tokens(self, name: str, values: Sequence[Any]) -> pa.Array:
        kinds = set(self.examples[name])
        if len(kinds) > 1:
            raise BadData(f"{name} is a mixture of {' and '.join(sorted(kinds))}", "Use one kind")
        self.counts["empty_texts"] += sum(not value or (isinstance(value, str) and value.isspace()) for value in values)
        if kinds != {"text"}:
            item = pa.int32() if kinds == {"ids"} else pa.large_string()
            return pa.array([value or [] for value in values], pa.large_list(item))
        texts = [value or "" for value in values]
        if self._corpus.subwords is not None:
            return pa.array(self._corpus.subwords.encode(texts), pa.large_list(pa.int32()))
        return split_words(texts, self._lowercase)

    def take(self) -> pa.Buffer:
        numbers, *values = zip(*self.rows, strict=True)
        self.rows, self.size = [], 0
        arrays = {ROW_NUMBER: pa.array(numbers, pa.int64())}
        for name, column in zip(self.examples, values, strict=True):
            arrays[name] = (
                self._tokens(name, column) if name in self._corpus.text else pa.array(column, pa.large_string())
            )
        table, sink = pa.table(arrays), pa.BufferOutputStream()
        with pa.ipc.new_stream(
            sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        ) as writer:
            writer.write_table(table)
        return sink.getvalue()


_STRINGS = ("text", "tokens", "word")


def _load(cache: Cache, ref: FileRef) -> dict[str, pa.Array]:
    batch = pa.ipc.open_stream(cache.file(ref).location.read()).read_next_batch()
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def _count(cache: Cache, refs: Sequence[FileRef], words: Sequence[str], classes: Sequence[str]) -> Any:
    """The counts of the tokens in the columns `words`, and the distinct values of each of `classes`."""
    tables, seen = [], {name: set[str]() for name in classes}
    for ref in refs:
        chunk = _load(cache, ref)
        for name in words:
            found = pc.value_counts(chunk[name].flatten())
            tables.append(pa.table({"token": found.field(0), "count": found.field(1)}))
        for name in classes:
            seen[name].update(chunk[name].unique().to_pylist())
    return add_counts(tables) if tables else None, seen


@dataclass(frozen=True)
class _Encoding:
    """All that the second pass needs. `tokens` is the vocabulary, as a file in the cache."""

    cache: Cache
    limits: Limits
    words: list[str]
    ids: list[str]
    tokens: FileRef | None
    start_end: bool
    dtypes: dict[str, str]
    classes: dict[str, list[str]]

    def __call__(self, chunks: Sequence[tuple[FileRef, int]]) -> tuple[list[Part], list[FileRef], Counter[str]]:
        out, counts = PartWriter(self.cache, self.limits), Counter[str]()
        table = self.tokens and pa.array(json.loads(self.cache.file(self.tokens).location.read()), pa.large_string())
        for ref, rows_before in chunks:
            chunk = _load(self.cache, ref)
            columns: dict[str, Column | Ragged] = {ROW_NUMBER: Column.of(chunk[ROW_NUMBER].to_numpy() + rows_before)}
            for name in self.words + self.ids:
                lengths, flat = np.diff(chunk[name].offsets.to_numpy()), chunk[name].flatten()
                if name in self.words:
                    flat = pc.index_in(flat, table)
                    counts["unknown_tokens"] += flat.null_count
                ids = flat.cast(pa.int32()).fill_null(Vocab.unknown_id).to_numpy()
                marked = name in self.words and self.start_end
                columns[batch_key(name)] = tokens = _marked(ids, lengths) if marked else Ragged(ids, lengths)
                counts["tokens"] += len(tokens.values)
            for name, dtype in self.dtypes.items():
                columns[batch_key(name)] = Column.of(labels.encode(chunk[name], dtype, self.classes.get(name)))
            out.add(columns)
        out.flush()
        return [part for _, part in out.parts], out.files, counts


def _marked(ids: np.ndarray, lengths: np.ndarray) -> Ragged:
    edges = bounds(lengths + 2)
    out = np.empty(edges[-1], np.int32)
    out[edges[:-1]], out[edges[1:] - 1] = 2, 3
    out[ranges(edges[:-1] + 1, lengths)] = ids
    return Ragged(out, lengths + 2)


class SentenceScanner(Scanner):
    recipe = "sentences"
    extensions = records.EXTENSIONS
    task_bytes = PIECE_BYTES

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._lowercase = (corpus.vocab or corpus.rules or WordRules()).lowercase

    def __getstate__(self) -> dict[str, Any]:
        """Tasks of the first pass have no use for a frozen vocabulary, which can be large."""
        return {**vars(self), "_corpus": replace(self._corpus, vocab=None)}

    def options(self) -> dict[str, Any]:
        corpus = self._corpus
        return {
            "text": None if corpus.text == ("text",) else list(corpus.text),
            "columns": list(corpus.columns) or None,
            "names": corpus.names and list(corpus.names),
            "encoding": corpus.encoding,
            "tokenizer": corpus.subwords.summary if corpus.subwords else corpus.rules and asdict(corpus.rules),
        }

    def identity(self) -> Any:
        corpus = self._corpus
        frozen = corpus.vocab and vocab_digest(corpus.vocab)
        return [self.options(), corpus.subwords and corpus.subwords.exact, frozen, corpus.labels, PIECE_BYTES]

    def contradictions(self, manifest: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        corpus, tables = self._corpus, manifest["tables"]
        found = super().contradictions(manifest)
        if corpus.rules == WordRules() and manifest["options"]["tokenizer"] is None:
            del found["tokenizer"]
        if corpus.vocab is not None and as_json(corpus.vocab) != tables["vocab"]:
            found["vocab"] = ("another vocabulary", corpus.vocab)
        for name, classes in corpus.labels.items():
            if classes != (stored := tables["labels"].get(name)):
                found[f"labels[{name!r}]"] = (stored and some(stored), some(classes))
        return found

    def pieces(self, name: str, size: int) -> list[tuple[int, int]]:
        ending = records.format_of(name)
        if ending not in (*records.BY_LINE, ".parquet") or name.lower().endswith(".gz") or size <= PIECE_BYTES:
            return [(0, size)]
        return [(start, min(size, start + PIECE_BYTES)) for start in range(0, size, PIECE_BYTES)]

    def place(self, name: str, row: int) -> str:
        return f"{records.counted_in(name)} {row:,}"

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        corpus = self._corpus
        typed = records.format_of(piece.file.name) not in (".txt", ".tsv", ".csv")
        table = records.Records(piece.file, corpus.text + corpus.columns, corpus.names, corpus.encoding, out.limits)
        chunk, refs, samples = _Chunk(corpus, self._lowercase, typed), [], 0
        for number, values in table.rows(piece.start, piece.stop):
            try:
                if isinstance(values, BadData):
                    raise values
                chunk.add(number, values)
            except BadData as bad:
                out.reject(number, bad)
                continue
            samples += 1
            if chunk.size >= 2 * PIECE_BYTES:
                refs.append(out.save(chunk.take(), ".words"))
        if chunk.rows:
            refs.append(out.save(chunk.take(), ".words"))
        return Found(samples, {"chunks": refs, "examples": chunk.examples}, chunk.counts, table.count)

    def _survey(
        self, draft: Draft
    ) -> tuple[list[list[tuple[FileRef, int, str]]], dict[str, dict[str, tuple[str, str]]]]:
        """Bundles of (chunk, rows before its piece, file), and an example of each kind of value in each column."""
        chunks, examples = (
            [],
            {name: dict[str, tuple[str, str]]() for name in self._corpus.text + self._corpus.columns},
        )
        for number, pieces in draft.found.items():
            name, before = draft.listing.names[number], 0
            for found in pieces:
                for ref in map(FileRef._make, found.info["chunks"]):
                    chunks.append(((ref, before, name), ref.name, ref.size + 4096))
                for column, seen in found.info["examples"].items():
                    for kind, (row, value) in seen.items():
                        if kind not in examples[column]:
                            examples[column][kind] = (
                                f"{draft.shown(number)}, {self.place(name, before + row)}",
                                value,
                            )
                before += found.lines
        return bundle(chunks, 2 * PIECE_BYTES), examples

    def merge(self, draft: Draft, run: Runner) -> None:
        corpus, cache = self._corpus, draft.cache
        bundles, examples = self._survey(draft)

        def calls(task: Any) -> list[Call]:
            return [Call(task(chunks), sorted({name for _, _, name in chunks})) for chunks in bundles]

        for name in corpus.text:
            if len(examples[name]) > 1:
                mixture = " and ".join(f"{kind} ({where})" for kind, (where, _) in examples[name].items())
                raise LoaderError(f"The column {name!r} holds {mixture}. Use one kind throughout.")
        ids = [name for name in corpus.text if corpus.subwords or "ids" in examples[name]]
        words = [name for name in corpus.text if name not in ids]
        dtypes = {
            name: "class" if name in corpus.labels else labels.decide(name, examples[name]) for name in corpus.columns
        }
        unlisted = {
            name: set[str]() for name, dtype in dtypes.items() if dtype == "class" and name not in corpus.labels
        }
        vocab, uncounted = corpus.vocab, [] if corpus.vocab else words
        if uncounted or unlisted:
            tables: list[pa.Table] = []
            counting = calls(
                lambda chunks: functools.partial(_count, cache, [c[0] for c in chunks], uncounted, list(unlisted))
            )
            for table, seen in run("Counting", counting):
                tables += [] if table is None else [table]
                if len(tables) > 8:
                    tables = [add_counts(tables)]
                for name, values in seen.items():
                    unlisted[name] |= values
            if uncounted:
                vocab = most_common(add_counts(tables), corpus.rules or WordRules())
        classes = {
            **corpus.labels,
            **{name: labels.class_table(name, values, examples[name]) for name, values in unlisted.items()},
        }
        tokens = cache.write(lambda: [json.dumps(vocab.tokens).encode()], ".tokens") if vocab and words else None
        encode = _Encoding(cache, draft.limits, words, ids, tokens, bool(vocab and vocab.start_end), dtypes, classes)
        for parts, files, counts in run(
            "Encoding", calls(lambda chunks: functools.partial(encode, [c[:2] for c in chunks]))
        ):
            draft.parts += [(None, part) for part in parts]
            draft.files += files
            draft.counts += counts
        draft.tables = {"vocab": as_json(vocab) if vocab and words else None, "labels": classes}
        draft.meta = {
            "text": [batch_key(name) for name in corpus.text],
            "labels": [batch_key(name) for name in corpus.columns],
            "light": [ROW_NUMBER, *map(batch_key, corpus.columns)],
            "vocab_size": len(vocab) if vocab and words else 0,
            "encoding": digest([draft.tables, dtypes, corpus.subwords and corpus.subwords.summary]),
        }
