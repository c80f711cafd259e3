"""Sentences: a sample is one row of a corpus, already turned into token ids by the scan."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import NO_LABEL, Column, Ragged, bounds, ranges
from raydata_loaders.columns.keys import keys_of
from raydata_loaders.columns.schema import KEY, batch_key
from raydata_loaders.columns.vocab import Vocab, vocab_from
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.formats.records import counted_in
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Fetched, Gatherer, ItemRange
from raydata_loaders.index.metadata import SampleColumn
from raydata_loaders.index.protocols import Description, Rows, Storage
from raydata_loaders.index.reader import BadRows, Read, Reader, Request
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.kinds.sentences.chunks import ROW_NUMBER
from raydata_loaders.options import check_int, strings
from raydata_loaders.plan.batching import Batching, Budget, ByLength
from raydata_loaders.plan.external_sort import parts

PAIR_KEYS = ("input_ids", "labels", "attention_mask")  # of a batch for an encoder and a decoder
_CLOSED = "cut rows keep their closing"


@dataclass(frozen=True)
class SentenceOptions:
    """The keywords that decide how rows are bucketed, cut and padded."""

    order: Sequence[str] = ()
    structure: Sequence[int | tuple[int, ...]] = ()
    max_tokens: int | None = None
    sync: int = 1
    max_length: int | dict[str, int] | None = None
    pad: int = 0

    @classmethod
    def checked(
        cls, order: Any, structure: Any, max_tokens: Any, sync: Any, max_length: Any, pad: Any
    ) -> SentenceOptions:
        order = [] if order is None else list(strings("bucket_order", order))
        if not isinstance(structure, Sequence | None) or len(order) != len(structure or ()):
            raise LoaderError(
                "bucket_order and bucket_structure need an entry for each key, as in "
                'bucket_order=("text",), bucket_structure=([10, 20],).'
            )
        rules: list[int | tuple[int, ...]] = []
        for rule in structure or ():
            if np.ndim(rule):
                rules.append(tuple(sorted({check_int("a bound in bucket_structure", bound, 0) for bound in rule})))
            else:
                rules.append(check_int("bucket_structure", rule))
        if order and max_tokens is not None:
            raise LoaderError("max_tokens picks its own buckets. Drop either it or bucket_order.")
        if check_int("pad", pad, -(1 << 31)) >= 1 << 31:
            raise LoaderError(f"pad={pad} does not fit in 32 bits. Pass a smaller number.")
        max_tokens = None if max_tokens is None else check_int("max_tokens", max_tokens)
        if isinstance(max_length, Mapping):
            max_length = {name: check_int(f"max_length[{name!r}]", most) for name, most in max_length.items()}
        elif max_length is not None:
            max_length = check_int("max_length", max_length)
        return cls(order, rules, max_tokens, check_int("sync_buckets", sync), max_length, int(pad))

    def batching(self) -> Batching:
        if self.max_tokens is not None:
            return Budget(self.max_tokens, "max_tokens", "Raise it, or cut rows with max_length=", sync=self.sync)
        return ByLength(tuple(self.order), tuple(self.structure), sync=self.sync) if self.order else Batching()


class CorpusMeta(NamedTuple):
    """The batch's keys for texts and labels, and a digest of all that turned them into numbers."""

    text: list[str]
    labels: list[str]
    vocab_size: int
    encoding: str
    closing: Mapping[str, list[int]] = {}  # the special tokens that end each row of a text
    null_rows: Mapping[str, Sequence[tuple[int, int]]] = {}  # the ids of chunks in which a text is null throughout


class SentenceReader(Reader):
    of_records = True
    derived = ("vocabulary and labels", "tokens")

    def __init__(self, catalog: Catalog, shaping: SentenceOptions) -> None:
        super().__init__(catalog)
        self._shaping, self.batching = shaping, shaping.batching()
        self._meta = CorpusMeta(**catalog.about.meta)
        self._text = self._meta.text
        self._closing = self._meta.closing
        self._emptied: Mapping[str, Sequence[tuple[int, int]]] = {}  # the ids whose texts have no tokens at all
        self._is_pair = "target" in catalog.about.options
        self._keys = dict(zip(self._text, PAIR_KEYS if self._is_pair else self._text, strict=False))  # in a batch
        most = shaping.max_length
        by_column = most if isinstance(most, dict) else dict.fromkeys(self._text if most else (), most or 0)
        for keyword, names in {"bucket_order": shaping.order, "max_length": by_column}.items():
            for name in names:
                if self._column(name) not in self._text:
                    raise LoaderError(f"{keyword} names {name!r}, and the text columns are {first_few(self._text)}.")
        self._most = {self._column(name): min(most, (1 << 31) - 1) for name, most in by_column.items()}
        self._cut = {name: self._count_cut(name, most) for name, most in self._most.items()}
        if 0 < shaping.pad < self._meta.vocab_size:
            raise LoaderError(f"pad={shaping.pad} is the id of a token. Use 0, or a number outside the vocabulary.")

    def _column(self, key: str) -> str:
        """A text goes by its own name, or by its key in a batch."""
        own = batch_key(key)
        return own if own in self._text else next((name for name in self._text if self._keys[name] == key), key)

    def _count_cut(self, name: str, most: int) -> int:
        """How many rows of a text are longer than `max_length`."""
        catalog, column = self.catalog, f"{name}/length"

        def count() -> dict[str, np.ndarray]:
            lengths = catalog.index.arrays[f"sample/{column}"]
            return {"rows": np.array([sum(np.count_nonzero(lengths[part] > most) for part in parts(len(lengths)))])}

        if catalog.summary(column).greatest <= most:
            return 0
        return int(catalog.derived("cut", [name, most], count, portable=True).open()["rows"][0])

    def as_saved(self, saved: Mapping[str, Any]) -> Reader:
        """A run whose cut rows lost their closing tokens goes on so, as does one whose `null_rows` had no tokens."""
        earlier = copy.copy(self)
        if _CLOSED not in saved and _CLOSED in self.options():
            earlier._closing = {}
            return earlier
        earlier._emptied = self._meta.null_rows
        return earlier if self._count_tokens() != saved.get("tokens") == earlier._count_tokens() else self

    def _count_tokens(self) -> int:
        count = self.catalog.about.counts.get("tokens", 0)
        for name, spans in self._emptied.items():
            starts, stops = np.array(spans).T
            count -= int((stops - starts) @ self.catalog.index_column(f"{name}/length", starts))
        return count

    def options(self) -> dict[str, Any]:
        meta, shaping, stored = self._meta, self._shaping, self.catalog.about.options
        return {
            **{name: stored[name] for name in ("target", "prefix", "target's tokenizer") if name in stored},
            **({_CLOSED: True} if any(self._cut.get(name) for name in self._closing) else {}),
            "text": self._text,
            "columns": meta.labels,
            "vocabulary and labels": meta.encoding,
            "tokens": self._count_tokens(),
            "bucket_order": shaping.order,
            "bucket_structure": shaping.structure,
            "max_tokens": shaping.max_tokens,
            "sync_buckets": shaping.sync,
            "max_length": shaping.max_length,
            "pad": shaping.pad,
        }

    def row_bytes(self) -> int:
        mean = self.catalog.about.counts.get("tokens", 0) // self.catalog.index.num_samples
        return 8 * min(mean, max(self._most.get(name, mean) for name in self._text))

    @functools.cached_property
    def _vocab(self) -> Vocab | None:
        return vocab_from(self.catalog.index.tables["vocab"], characters=None)

    def tables(self) -> dict[str, Any]:
        labels = self.catalog.index.tables["labels"]
        return {"vocab": self._vocab, "labels": {column: list(classes) for column, classes in labels.items()}}

    def padding(self) -> dict[str, float | None]:
        labels = {"labels": NO_LABEL} if self._is_pair else {}
        return {**dict.fromkeys(self._keys.values(), self._shaping.pad), **labels}

    def id_tables(self) -> dict[str, Sequence[str]]:
        tables, tokenizer = self.catalog.index.tables, self.catalog.about.options["tokenizer"]
        words = tables["vocab"]["tokens"] if tables["vocab"] else [str(tokenizer)]
        return {"tokens": words, **{f"{column!r} classes": classes for column, classes in tables["labels"].items()}}

    def counts(self) -> dict[str, int]:
        cut = sum(self._cut.values())
        return super().counts() | ({"cut_texts": cut} if cut else {})

    def keys(self, ids: np.ndarray) -> np.ndarray | None:
        return keys_of(self.catalog, ids)

    def place(self, sample: int, row: int) -> dict[str, int]:
        ids = np.array([sample])
        name = self.catalog.index.name(int(self.catalog.index.find(ids)[0][0]))
        return {counted_in(name): int(self.catalog.index_column(ROW_NUMBER, ids)[0])}

    def settings(self) -> Any:
        return [self._own_options(_CLOSED), self._closing, self.id_tables()]

    def record_numbers(self, ids: np.ndarray) -> np.ndarray:
        return self.catalog.index_column(ROW_NUMBER, ids)

    def _lengths(self, name: str, ids: np.ndarray | None) -> np.ndarray:
        lengths = self.catalog.index_column(f"{name}/length", ids)
        if name in self._emptied:
            edges_passed = np.ravel(self._emptied[name]).searchsorted(
                np.arange(len(lengths)) if ids is None else ids, side="right"
            )
            lengths = np.where(edges_passed % 2, 0, lengths)
        return np.minimum(lengths, self._most[name]) if name in self._most else lengths

    def lengths(self, ids: np.ndarray | None, key: str | None = None) -> np.ndarray:
        if key:
            return self._lengths(self._column(key), ids)
        return np.max([self._lengths(name, ids) for name in self._text], axis=0)

    def length_options(self) -> Any:
        return self._most

    def metadata(self) -> dict[str, SampleColumn]:
        classes = {batch_key(name): names for name, names in self.catalog.index.tables["labels"].items()}
        columns = {"length_" if "length" in self._meta.labels else "length": SampleColumn(self.lengths)}
        for name, key in self._keys.items():
            lengths = functools.partial(self._lengths, name)
            columns[f"{key}_lengths"] = SampleColumn(lengths, lengths, listed=len(self._keys) > 1)
        for name in self._meta.labels:
            columns[name] = SampleColumn.of_label(functools.partial(self.catalog.index_column, name), classes.get(name))
        return columns

    def _labels(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {name: self.catalog.index_column(name, ids) for name in self._meta.labels}

    def _fetch(self, ids: np.ndarray, gather: Gatherer) -> tuple[Fetched, dict[str, np.ndarray]]:
        lengths = {name: self._lengths(name, ids) for name in self._text}
        return gather.fetch(ids, {name: ItemRange(0, counts) for name, counts in lengths.items()}), lengths

    def _close(self, name: str, ids: np.ndarray, tokens: np.ndarray, starts: np.ndarray) -> None:
        """Put the closing tokens at the end of each row that was cut. Row r lies in `tokens` from `starts[r]` on."""
        if name in self._most and name in self._closing:
            most = self._most[name]
            closing = self._closing[name][-most:]
            ends = starts[self.catalog.index_column(f"{name}/length", ids) > most] + most
            tokens[ends[:, None] + np.arange(-len(closing), 0)] = closing

    def read(self, request: Request) -> Read:
        out, (fetched, all_lengths) = Read({}), self._fetch(request.ids, request.gather)
        for name, lengths in all_lengths.items():
            key = self._keys[name]
            tokens, starts = out.add_ragged(key, lengths, request, np.array(self.padding()[key], np.int32), "int64")
            fetched.copy(name, tokens, starts)
            self._close(name, request.ids, tokens, starts)
            if self._is_pair and key == "input_ids":
                mask = np.zeros(len(tokens), np.uint8)
                mask[ranges(starts, lengths)] = 1
                out.columns["attention_mask"] = replace(out.columns[key], values=mask)
                out.columns["attention_mask_lengths"] = Column.of(lengths, "int64")
        out.columns |= {name: Column.of(values) for name, values in self._labels(request.ids).items()}
        return out

    def storage(self) -> Storage:
        return Storage(self.catalog.index.arrays["sizes"], self.catalog.index.tables, self._meta.encoding)

    def samples(self, ids: np.ndarray, gather: Gatherer) -> tuple[Samples, BadRows]:
        keys = [KEY] if KEY in self.catalog.about.index_columns else []
        return gather.whole(ids, (ROW_NUMBER, *self._text, *self._meta.labels, *keys)), {}

    def rows(self, request: Request) -> tuple[Rows, BadRows]:
        ids, gather = request.ids, request.gather
        fetched, lengths = self._fetch(ids, gather)
        rows: dict[str, Any] = {}
        for name, key in self._keys.items():
            tokens = fetched.end_to_end(name)
            self._close(name, ids, tokens, bounds(lengths[name])[:-1])
            rows[key] = Ragged(tokens, lengths[name], "int64")
            if self._is_pair and key == "input_ids":
                rows["attention_mask"] = Ragged(np.ones(len(tokens), np.uint8), lengths[name], "int64")
        return rows | self._labels(ids), {}

    def describe(self, ids: np.ndarray) -> Description:
        labels = self.catalog.index.tables["labels"].items()
        classes = {
            name: [names[at] for at in self.catalog.index_column(batch_key(name), ids)] for name, names in labels
        }
        return Description("tokens", self.lengths(ids), classes)

    def preview(self, batch: Mapping[str, Any], row: int) -> str:
        texts = [batch[key][row, : batch[f"{key}_lengths"][row]].tolist() for key in self._keys.values()]
        known = self._vocab.tokens if self._vocab else ()
        return " | ".join(" ".join(known[at] if 0 <= at < len(known) else str(at) for at in ids) for ids in texts)
