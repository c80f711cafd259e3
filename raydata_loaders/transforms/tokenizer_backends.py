"""The two ways to run a Hugging Face tokenizer: through the `tokenizers` library, or by calling it."""

from __future__ import annotations

import bisect
import copy
import functools
import hashlib
import itertools
import operator
import os
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydata_loaders.arrays import Ragged
from raydata_loaders.user_code import fingerprint_of

Texts = Sequence[str] | Sequence[list[str]]  # or lists of words
Spans = Sequence[Sequence[tuple[int, int]]]  # for each text, some stretches of its characters or of its tokens


class Native:
    """A process's own copy of a tokenizer, of `tokenizers` 0 or 1. `exact` stands for all that decides its ids."""

    def __init__(self, pickled: bytes, specials_as_text: bool, truncation: bool) -> None:
        own = pickle.loads(pickled)
        if hasattr(own, "no_truncation"):
            if not truncation:
                own.no_truncation()
            own.no_padding()
            own.encode_special_tokens = specials_as_text
            self._encode = getattr(own, "encode_batch_fast", own.encode_batch)  # It works out no offsets.
            pickled = own.to_str().encode()
        else:
            own = own.compile() if hasattr(own, "compile") else own
            uncut = {} if truncation else {"truncation": None}
            self._encode = functools.partial(own.encode_batch, padding=None, **uncut)
        self.tokenizer = own
        self.added_tokens = own.get_added_tokens_decoder()
        self._truncation = truncation
        self.exact = [hashlib.sha256(pickled).hexdigest(), specials_as_text, truncation]

    def encode(self, texts: Texts, marked: bool, words: bool = False) -> tuple[Ragged, int]:
        """The ids, and how many texts were cut."""
        encodings = self._encode(texts, add_special_tokens=marked, **({"is_pretokenized": True} if words else {}))
        return _ids(encodings), sum(bool(each.overflowing) for each in encodings) if self._truncation else 0

    def encode_spans(self, texts: Sequence[str], spans: Spans) -> tuple[Ragged, Spans]:
        encodings = self.tokenizer.encode_batch(texts, add_special_tokens=False)
        return _ids(encodings), list(map(_overlapping, texts, (each.offsets for each in encodings), spans))


def _overlapping(text: str, offsets: list[tuple[int, int]], spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    found = []
    for start, stop in spans:
        first = bisect.bisect_right(offsets, start, key=operator.itemgetter(1))
        # A special token may have swallowed the blanks after it.
        if first < len(offsets) and text[offsets[first][0] : start].strip():
            first += text[start : offsets[first][1]].isspace()
        found.append((first, bisect.bisect_left(offsets, stop, key=operator.itemgetter(0))))
    return found


native = functools.lru_cache(maxsize=2)(Native)


def _ids(encodings: list[Any]) -> Ragged:
    if encodings and hasattr(encodings[0], "ids_dlpack"):
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
        return Ragged(np.concatenate([np.from_dlpack(each.ids_dlpack) for each in encodings]), lengths)
    return _ragged([each.ids for each in encodings])


def _ragged(rows: Sequence[list[int]]) -> Ragged:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return Ragged(np.fromiter(itertools.chain.from_iterable(rows), np.int32, lengths.sum()), lengths)


def _is_trace(name: str, value: Any) -> bool:
    """Whether a tokenizer's attribute only remembers its earlier calls."""
    return isinstance(value, dict) and name.lstrip("_").startswith(("cache", "deprecation_warnings"))


class Called:
    """A copy of a tokenizer of `transformers` that encodes with Python code, or encodes a translation's `target`."""

    def __init__(self, tokenizer: Any, target: bool) -> None:
        self.tokenizer = copy.deepcopy(tokenizer)  # Each call changes a tokenizer's settings.
        self.added_tokens = self.tokenizer.added_tokens_decoder
        self._keyword = "text_target" if target else "text"
        self.encode([""], marked=True)  # This call's settings replace those of the user's last.
        settings = {name: value for name, value in vars(self.tokenizer).items() if not _is_trace(name, value)}
        self.exact = [fingerprint_of([type(self.tokenizer), settings]), target]

    def encode(self, texts: Texts, marked: bool, words: bool = False) -> tuple[Ragged, int]:
        options = {"add_special_tokens": marked, "is_split_into_words": words, "return_attention_mask": False}

        def call(given: Any) -> Any:
            return self.tokenizer(**{self._keyword: given}, **options, verbose=False)["input_ids"]

        if self.tokenizer.is_fast and texts:
            return _ragged(call(texts)), 0
        return _ragged([call(text or "") for text in texts]), 0

    def encode_spans(self, texts: Sequence[str], spans: Spans) -> tuple[Ragged, Spans]:
        """It gives no offsets, so the text up to each edge is encoded too."""

        def tokens_before(text: str, ids: list[int], edge: int) -> int:
            return len(os.path.commonprefix([ids, self.encode([text[:edge]], marked=False)[0].values.tolist()]))

        found = self.encode(texts, marked=False)[0]
        return found, [
            [(tokens_before(text, ids, start), tokens_before(text, ids, stop)) for start, stop in own]
            for text, ids, own in zip(texts, map(np.ndarray.tolist, found.split()), spans, strict=True)
        ]
