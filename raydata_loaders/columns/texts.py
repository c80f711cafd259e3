"""Columns of text as token ids: words, characters or a Hugging Face tokenizer's pieces.

Texts are first split into tokens. Once the whole corpus is counted, a vocabulary turns those into ids.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.arrays import Ragged, bounds, ranges
from raydata_loaders.columns.cells import bytes_of
from raydata_loaders.columns.labels import KEEP_LISTS, LIST_AS_TEXT
from raydata_loaders.columns.vocab import (
    Vocab,
    WordRules,
    as_json,
    has_only_characters,
    normalized,
    split_characters,
    split_words,
)
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError
from raydata_loaders.formats.rows import Notify
from raydata_loaders.options import check_choice, from_keywords
from raydata_loaders.transforms.tokenizer import NO_TRUNCATION, Tokenizer


class Bytes:
    """As a `Tokenizer`, whose ids are UTF-8 bytes."""

    table, size, eos = "UTF-8 bytes", 257, 256
    marks: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())

    def encode(self, texts: pa.LargeStringArray) -> Ragged:
        return Ragged(*bytes_of(texts))

    def decode(self, ids: list[int]) -> str:
        return b"".join(bytes([at]) if at < 256 else b"<end>" for at in ids).decode(errors="backslashreplace")


def count_blank(texts: pa.Array) -> int:
    return pc.equal(pc.binary_length(pc.utf8_trim_whitespace(texts)), 0).true_count


def notice_lists(name: str, texts: pa.Array, numbers: np.ndarray, notice: Notify) -> None:
    """Ask about `texts` if most of them spell a list. `numbers` are those of their rows."""
    listed = pc.match_substring_regex(texts, LIST_AS_TEXT)
    if 2 * listed.true_count > len(texts):
        row = int(numbers[pc.index(listed, True).as_py()])
        fix = f"{KEEP_LISTS}. If brackets and commas belong to the text, pass lists_as_text=True"
        notice("lists_as_text", f"{name} holds lists that were typed as text", fix, row, listed.true_count)


def as_ragged(ids: pa.LargeListArray) -> Ragged:
    return Ragged(ids.flatten().cast(pa.int32()).to_numpy(), np.diff(ids.offsets.to_numpy()))


def _means_characters(vocab: Vocab | None, has_rules: bool) -> bool:
    """Whether transcripts are split into characters, if the keywords do not say."""
    if vocab is None:
        return not has_rules
    if vocab.characters is not None:
        return vocab.characters
    return has_only_characters(vocab) and (not has_rules or " " in vocab.tokens)


@dataclass(frozen=True)
class Tokenizing:
    """The keywords `tokenizer=` and `vocab=`. `rules` is None if the user gave no dict."""

    characters: bool = False
    rules: WordRules | None = None
    subwords: Tokenizer | None = None
    vocab: Vocab | None = None

    @classmethod
    def checked(cls, tokenizer: Any, vocab: Any, *, transcripts: bool = False, truncation: bool = False) -> Tokenizing:
        """Only `transcripts` can be split into characters, and they are unless the keywords point to words."""
        check_choice("truncation", truncation, (True, False))
        if tokenizer is not None and not isinstance(tokenizer, Mapping):
            if vocab is not None:
                raise LoaderError("A Hugging Face tokenizer has its own vocabulary. Drop vocab=.")
            return cls(subwords=Tokenizer(tokenizer, truncation))
        if truncation:
            raise LoaderError(NO_TRUNCATION)
        given = dict(tokenizer or {})
        vocab = vocab if isinstance(vocab, Vocab | None) else Vocab.load(vocab)
        characters = False
        if transcripts:
            characters = given.pop("characters", _means_characters(vocab, tokenizer is not None))
            check_choice("characters", characters, (True, False))
        rules = None if tokenizer is None else from_keywords(WordRules, "tokenizer option", given)
        for name in ("lowercase", "start_end"):
            if vocab and name in given and given[name] != getattr(vocab, name):
                raise LoaderError(f"The vocabulary was built with {name}={getattr(vocab, name)}. Drop tokenizer=.")
        return cls(characters, rules, None, vocab)

    @property
    def lowercase(self) -> bool:
        return (self.vocab or self.rules or WordRules()).lowercase

    @property
    def builds_vocab(self) -> bool:
        return self.subwords is None and self.vocab is None

    @property
    def closing(self) -> list[int]:
        """The special tokens after every text."""
        if self.subwords:
            return self.subwords.closing
        return [self.vocab.tokens.index("</s>")] if self.vocab and self.vocab.start_end else []

    def identity(self) -> Any:
        """All that decides the ids, for the cache's keys."""
        rules = self.rules and self.rules.option()
        return [
            self.characters,
            rules,
            self.subwords and self.subwords.exact,
            self.vocab and digest(as_json(self.vocab)),
        ]

    def split(self, texts: pa.LargeStringArray, counts: Counter[str]) -> pa.LargeListArray:
        """The tokens of each text: strings, or a Hugging Face tokenizer's ids with its special tokens."""
        if self.subwords:
            return self.subwords.encode_marked(normalized(texts, lowercase=False), counts)
        if self.characters:
            return split_characters(texts, self.lowercase)
        return split_words(texts, self.lowercase, bool(self.rules and self.rules.split_unk))

    @functools.cached_property
    def _known(self) -> pa.Array:
        return pa.array(self.vocab.tokens if self.vocab else (), pa.large_string())

    def encode(self, tokens: pa.LargeListArray, counts: Counter[str]) -> Ragged:
        """The int32 ids of what `split` gave. Any vocabulary has been built by now."""
        if self.vocab is None:
            return as_ragged(tokens)
        found = pc.index_in(tokens.flatten(), self._known)
        counts["unknown_tokens"] += found.null_count
        ids = found.fill_null(Vocab.unknown_id).to_numpy()
        lengths = np.diff(tokens.offsets.to_numpy())
        if not self.vocab.start_end:
            return Ragged(ids, lengths)
        edges = bounds(lengths + 2)
        marked = np.full(edges[-1], self.vocab.tokens.index("</s>"), np.int32)
        marked[edges[:-1]] = self.vocab.tokens.index("<s>")
        marked[ranges(edges[:-1] + 1, lengths)] = ids
        return Ragged(marked, lengths + 2)
