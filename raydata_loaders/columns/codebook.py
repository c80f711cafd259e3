"""How the texts and labels of a corpus become numbers. That is decided once, when all of its rows have been seen.

A scan saves its rows in chunks, counts what those hold in a `ValueCounts`, builds a `Codebook`, and encodes each chunk.
"""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.columns import labels
from raydata_loaders.columns.texts import Tokenizing
from raydata_loaders.columns.vocab import WordRules, as_json, most_common
from raydata_loaders.errors import first_few
from raydata_loaders.index.cache import Cache
from raydata_loaders.index.parts import FileRef
from raydata_loaders.index.scanner import Draft, PartWriter

Classes = Mapping[str, list[str]]

_UNSUMMED_TABLES = 8
_NANS = "nulls_as_nan"


def save_table(out: PartWriter, table: pa.Table) -> FileRef:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return out.save(sink.getvalue(), ".rows")


def load_table(cache: Cache, ref: FileRef) -> pa.Table:
    return pa.ipc.open_stream(cache.read(ref)).read_all()


def packed_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def unpacked_schema(packed: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(packed)))


@dataclass
class ValueCounts:
    """How often each token occurs in some rows, and the distinct `values` of their columns of classes."""

    tokens: list[pa.Table] = field(default_factory=list)
    values: dict[str, set[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, tokens: Iterable[pa.LargeListArray], classes: Mapping[str, pa.Array | pa.ChunkedArray]) -> ValueCounts:
        counted = (pc.value_counts(lists.flatten()) for lists in tokens)
        tables = [pa.table({"token": each.field(0), "count": each.field(1)}) for each in counted]
        return cls(tables, {name: set(spelt.unique().to_pylist()) for name, spelt in classes.items()})

    def add(self, other: ValueCounts) -> None:
        self.tokens += other.tokens
        if len(self.tokens) > _UNSUMMED_TABLES:
            self.tokens = [self.token_counts()]
        for name, values in other.values.items():
            self.values.setdefault(name, set()).update(values)

    def token_counts(self) -> pa.Table:
        summed = pa.concat_tables(self.tokens).group_by("token", use_threads=False).aggregate([("count", "sum")])
        return pa.table({"token": summed["token"], "count": summed["count_sum"]})


def label_dtypes(examples: Mapping[str, labels.Examples], listed: Classes) -> dict[str, str]:
    return {name: "class" if name in listed else labels.decide(name, seen) for name, seen in examples.items()}


@dataclass(frozen=True)
class Codebook:
    """`tokenizing` has its vocabulary, and is None if no text needs it. `dtypes` and `classes` are by label column."""

    tokenizing: Tokenizing | None
    dtypes: dict[str, str]
    classes: dict[str, list[str]]

    @classmethod
    def build(
        cls,
        draft: Draft,
        tokenizing: Tokenizing | None,
        listed: Classes,
        examples: Mapping[str, labels.Examples],
        tally: ValueCounts,
    ) -> Codebook:
        """`listed` has the user's own classes. `draft` is told what is doubtful about the others."""
        if tokenizing and tokenizing.builds_vocab:
            vocab = most_common(tally.token_counts(), tokenizing.rules or WordRules())
            tokenizing = replace(tokenizing, vocab=vocab)
        dtypes = label_dtypes(examples, listed)
        classes = dict(listed)
        where = draft.shown(0) if len(draft.listing.names) == 1 else str(draft.listing.base)
        for name, dtype in dtypes.items():
            if dtype == "class" and name not in listed:
                classes[name] = labels.class_table(name, tally.values[name], examples[name])
                draft.notices += [(None, notice) for notice in labels.review_classes(where, name, classes[name])]
        return cls(tokenizing, dtypes, classes)

    def encode_label(self, name: str, spelt: pa.ChunkedArray, counts: Counter[str]) -> np.ndarray:
        if name in self.classes:
            return labels.class_ids(name, spelt.combine_chunks(), labels.numbered(self.classes[name]), {})
        values = labels.numbers(spelt.combine_chunks(), self.dtypes[name])
        counts[_NANS] += int(np.isnan(values).sum())
        return values

    def finish(self, draft: Draft) -> None:
        """Once `draft` has the counts of all chunks, give it the vocabulary and the classes."""
        vocab = self.tokenizing and self.tokenizing.vocab
        draft.tables |= {"vocab": vocab and as_json(vocab), "labels": self.classes}
        if missing := draft.counts.pop(_NANS, 0):
            fix = "Fill them in, or replace them in map_batches"
            draft.notice(_NANS, "", "some labels are marked as missing, and arrive as NaN", fix, missing)


def contradictions(tokenizing: Tokenizing, listed: Classes, tables: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Where the `tables` of a store differ from the user's `vocab=` and `labels=`, as (stored, given)."""
    found: dict[str, tuple[Any, Any]] = {}
    if tokenizing.vocab is not None and as_json(tokenizing.vocab) != tables.get("vocab"):
        found["vocab"] = ("another vocabulary", tokenizing.vocab)
    for name, classes in listed.items():
        if classes != (stored := tables.get("labels", {}).get(name)):
            found[f"labels[{name!r}]"] = (stored and first_few(stored), first_few(classes))
    return found
