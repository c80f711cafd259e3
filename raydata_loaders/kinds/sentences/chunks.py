"""The first pass over a corpus: its rows are checked, split into tokens and saved in chunks."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.arrays import bounds
from raydata_loaders.columns import labels
from raydata_loaders.columns.arrow_types import canonical
from raydata_loaders.columns.codebook import save_table
from raydata_loaders.columns.texts import Tokenizing, count_blank, notice_lists
from raydata_loaders.columns.vocab import normalized
from raydata_loaders.errors import BadData
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.formats.rows import RecordBlock
from raydata_loaders.index.parts import FileRef
from raydata_loaders.index.scanner import PartWriter

ROW_NUMBER = "#row"
# What a text column may hold
_TYPES = {"text": pa.large_string(), "tokens": pa.large_list(pa.large_string()), "ids": pa.large_list(pa.int32())}
_KINDS = {arrow_type: kind for kind, arrow_type in _TYPES.items()}


@dataclass(frozen=True)
class Corpus:
    """The keywords that say how to read a corpus."""

    text: tuple[str, ...]
    columns: tuple[str, ...]
    dialect: Dialect
    tokenizing: Tokenizing
    labels: Mapping[str, list[str]]
    lists_as_text: bool = False
    target: Tokenizing | None = None  # If there is one, the second of two texts is a decoder's.
    prefix: str = ""  # goes before the first text

    def tokenizing_of(self, name: str) -> Tokenizing:
        return self.target if self.target and name == self.text[1] else self.tokenizing

    def prefix_of(self, name: str) -> str:
        return self.prefix if name == self.text[0] else ""


def _columns(block: RecordBlock, width: int) -> tuple[np.ndarray, Sequence[Any], dict[int, BadData]]:
    """The rows' numbers, their columns as Arrow arrays or else as lists, and by place the rows that are bad."""
    if batch := block.batch():
        return batch.numbers, list(map(canonical, batch.columns.columns)), {}
    rows = list(block.rows())
    bad = {at: values for at, (_, values) in enumerate(rows) if isinstance(values, BadData)}
    cells = ([None] * width if isinstance(values, BadData) else values for _, values in rows)
    return np.array([number for number, _ in rows], np.int64), list(zip(*cells, strict=True)), bad


def _one_kind(name: str, kinds: Sequence[str]) -> pa.DataType:
    if len(kinds) > 1:
        raise BadData(f"{name} is a mixture of {' and '.join(sorted(kinds))}", "Use one kind")
    return _TYPES[kinds[0]] if kinds else pa.null()


class ChunkWriter:
    """Collects rows, to tokenize many at once. `examples` has the first row and value of each kind in each column."""

    def __init__(self, corpus: Corpus, typed: bool, out: PartWriter) -> None:
        self._corpus, self._typed, self._out = corpus, typed, out
        self._listed = {name: labels.numbered(classes) for name, classes in corpus.labels.items()}
        self._tables: list[pa.Table] = []
        self.examples: dict[str, dict[str, tuple[int, str]]] = {name: {} for name in corpus.text + corpus.columns}
        self.counts: Counter[str] = Counter()
        self.size = 0
        self.rows = 0

    def _kind(self, name: str, value: Any) -> str:
        items = set(map(type, value)) if isinstance(value, list) else set()
        if isinstance(value, str) or items == {str}:
            labels.check_text("".join(value) if items else value)
            return "tokens" if items else "text"
        if items == {int} and min(value) >= -(1 << 31) and max(value) < 1 << 31:
            return "ids"
        raise BadData(f"{name} is {value!r:.40}, not text, a list of tokens or a list of 32-bit ids", "Mend it")

    def _texts(self, name: str, values: Any, bad: dict[int, BadData]) -> pa.Array:
        """The column as one of `_TYPES`. Only if it does not fit one as it is, Python looks at each value."""
        if isinstance(values, pa.Array):
            is_full_lists = pa.types.is_large_list(values.type) and not values.values.null_count
            has_tokens = is_full_lists and values.type == _TYPES["tokens"]
            if values.type == _TYPES["text"] or has_tokens:
                return values
            if is_full_lists and pa.types.is_integer(values.type.value_type):
                with contextlib.suppress(pa.ArrowInvalid):
                    return values.cast(_TYPES["ids"])
            values = values.to_pylist()
        kinds = {}
        for at, value in enumerate(values):
            try:
                if at not in bad and value not in (None, []):
                    kinds[at] = self._kind(name, value)
            except BadData as fault:
                bad[at] = fault
        kept = [value if at in kinds else None for at, value in enumerate(values)]
        return pa.array(kept, _one_kind(name, list(set(kinds.values()))))

    def add(self, block: RecordBlock) -> None:
        corpus = self._corpus
        numbers, given, bad = _columns(block, len(self.examples))
        if not len(numbers):
            return
        columns = dict(zip(self.examples, given, strict=True))
        kinds = {}
        for name in corpus.columns:
            columns[name], kinds[name] = labels.spell_column(name, columns[name], self._typed, bad)
            if name in self._listed:
                labels.class_ids(name, columns[name], self._listed[name], bad)
        for name in corpus.text:
            columns[name] = self._texts(name, columns[name], bad)
        for at in sorted(bad):
            self._out.reject(int(numbers[at]), bad[at])
        if bad:
            good = np.delete(np.arange(len(numbers)), list(bad))
            numbers = numbers[good]
            columns = {name: values.take(good) for name, values in columns.items()}
            kinds = {name: values.take(good) for name, values in kinds.items()}
        for name, values in columns.items():
            if name in kinds:
                firsts = labels.first_of_each(values, kinds[name])
            else:
                is_filled = values.is_valid()
                if pa.types.is_large_list(values.type):
                    is_filled = pc.greater(pc.list_value_length(values), 0)
                first = pc.index(is_filled, True).as_py()
                firsts = {_KINDS[values.type]: (first, "")} if first >= 0 else {}
                columns[name] = values if firsts else pa.nulls(len(values))
            for kind, (at, value) in firsts.items():
                self.examples[name].setdefault(kind, (int(numbers[at]), value))
        self._tables.append(pa.table({ROW_NUMBER: numbers, **columns}))
        self.size += self._tables[-1].nbytes
        self.rows += len(numbers)

    def _from_lists(self, name: str, values: pa.Array) -> pa.Array:
        corpus, tokenizing = self._corpus, self._corpus.tokenizing_of(name)
        if corpus.prefix_of(name):
            raise BadData(f"{name} holds lists, and prefix= goes before a text", "Drop prefix=")
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        self.counts["empty_texts"] += int((lengths == 0).sum())
        if values.type == _TYPES["ids"]:
            return pa.LargeListArray.from_arrays(bounds(lengths), values.flatten())
        words = pa.LargeListArray.from_arrays(bounds(lengths), normalized(values.flatten(), tokenizing.lowercase))
        if not tokenizing.subwords:
            return words
        if len(corpus.text) > 1 and not corpus.target:
            problem = f"{name} holds lists of words, whose pieces would no longer line up with the other lists"
            raise BadData(problem, "Drop tokenizer=, or name only this column with text=")
        return tokenizing.subwords.encode_marked(words, self.counts)

    def _tokens(self, name: str, table: pa.Table) -> pa.Array:
        values, tokenizing = table[name].combine_chunks(), self._corpus.tokenizing_of(name)
        prefix = self._corpus.prefix_of(name)
        if values.type == pa.null() and not prefix:  # Only the second pass knows whether these are texts or ids.
            self.counts["empty_texts"] += len(values)
            return values.cast(_TYPES["tokens"]).fill_null([])
        if pa.types.is_large_list(values.type):
            return self._from_lists(name, values)
        texts = values.cast(_TYPES["text"]).fill_null("")
        self.counts["empty_texts"] += count_blank(texts)
        if not self._corpus.lists_as_text:
            notice_lists(name, texts, table[ROW_NUMBER].to_numpy(), self._out.notice)
        if prefix:
            texts = pc.binary_replace_slice(texts, 0, 0, prefix)
        return tokenizing.split(texts, self.counts)

    def save(self) -> FileRef:
        """The rows that wait, with their texts split into tokens."""
        for name in self._corpus.text:
            _one_kind(name, list(self.examples[name]))
        table = pa.concat_tables(self._tables, promote_options="default")
        self._tables = []
        self.size = 0
        tokens = {name: self._tokens(name, table) for name in self._corpus.text}
        return save_table(self._out, pa.table({name: tokens.get(name, table[name]) for name in table.column_names}))
