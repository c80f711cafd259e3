"""From texts to ids, with a Hugging Face tokenizer. Every kind of data uses this adapter."""

from __future__ import annotations

import functools
import os
import pickle
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from raydata_loaders.arrays import Ragged, bounds
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError, first_few, need
from raydata_loaders.files.location import resolve
from raydata_loaders.options import check_int
from raydata_loaders.transforms.tokenizer_backends import Called, Native, Spans, native

ID_LIMIT = 1 << 31
NO_TRUNCATION = "truncation=True needs a `tokenizers` tokenizer that has truncation turned on. Pass max_length=."

_PROBE = "A Probe: naïve façades, 12,345 次 test!"
_END_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>")


def loaded(tokenizer: Any) -> Any:
    """The tokenizer in the tokenizer.json at a path. Anything else stays as it is."""
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    library = need("tokenizers", "tokenizers")
    location = resolve(tokenizer)
    try:
        return library.Tokenizer.from_str(location.read().decode())
    except Exception as error:  # The library raises plain `Exception`.
        raise LoaderError(
            f"{location}: it is not a tokenizer.json ({error}). For a model's name, pass "
            "tokenizer=tokenizers.Tokenizer.from_pretrained(name)."
        ) from None


@functools.lru_cache(maxsize=2)
def _vocabulary(backend: Native | Called) -> tuple[str, int]:
    """A digest, and the size."""
    vocab = backend.tokenizer.get_vocab()
    return digest(vocab), max(vocab.values(), default=-1) + 1


def _encodes_in_its_own_way(tokenizer: Any) -> bool:
    """Whether a class from outside `transformers` stands between a call and the backend."""
    methods = (getattr(tokenizer, name, None) for name in ("__call__", "_encode_plus", "_batch_encode_plus"))
    return any(method and not method.__module__.startswith("transformers.") for method in methods)


def has_target_language(tokenizer: Any) -> bool:
    """Whether it encodes a translation's target in another way than its source. Marian's has a model for each."""
    return bool(getattr(tokenizer, "tgt_lang", None)) or hasattr(tokenizer, "spm_target")


class Tokenizer:
    """A tokenizer from `transformers` or `tokenizers`, or the path of a tokenizer.json.

    Ids are below `size`, and `table` stands for their meaning. `marks` go before and after a document. It never pads.
    It cuts no text unless `truncation` is on, and then as its own settings say. With `target` it encodes as
    `text_target=` does.
    """

    def __init__(self, tokenizer: Any, truncation: bool = False, target: bool = False) -> None:
        tokenizer = loaded(tokenizer)
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        is_native = type(backend).__module__.partition(".")[0] == "tokenizers"
        of_transformers = hasattr(tokenizer, "added_tokens_decoder") and callable(tokenizer)
        if not (is_native or of_transformers):
            raise TypeError(
                "tokenizer must come from `transformers` or `tokenizers`, or be the path of a tokenizer.json, not "
                f"{tokenizer!r:.80}. For any other, pass the ids that it makes, and to MaskTokens mask_id= and "
                "vocab_size=."
            )
        # `transformers` leaves the settings of its last call in its backend, so those say nothing.
        if truncation and (of_transformers or not getattr(backend, "truncation", None)):
            raise LoaderError(NO_TRUNCATION)
        self._called = None
        if of_transformers and (target or not is_native or _encodes_in_its_own_way(tokenizer)):
            self._called = Called(tokenizer, target)
        else:
            backend = getattr(backend, "_tokenizer", backend)  # inside a class such as `ByteLevelBPETokenizer`
            as_text = getattr(tokenizer, "split_special_tokens", getattr(backend, "encode_special_tokens", False))
            self._recipe = (pickle.dumps(backend), bool(as_text), truncation)
        self.table, self.size = _vocabulary(self._own)
        if self.size > ID_LIMIT:
            raise LoaderError(f"The tokenizer has the id {self.size - 1:,}. Use one whose ids are below {ID_LIMIT:,}.")
        self._probed = self._own.encode([_PROBE], marked=True)[0].values.tolist()
        # `exact` keys the cache. `summary` goes into states and stores, so it must outlast library upgrades.
        self.exact = self._own.exact
        self.summary = digest([self.table, self._probed])
        self.specials = {token.content: at for at, token in self._own.added_tokens.items() if token.special}
        # A bare tokenizer does not say which token ends a text.
        ends = [self.specials[name] for name in _END_NAMES if name in self.specials]
        self.eos: int | None = getattr(tokenizer, "eos_token_id", ends[0] if len(ends) == 1 else None)
        self.pad: int | None = getattr(tokenizer, "pad_token_id", None)

    @property
    def _own(self) -> Native | Called:
        return self._called or native(*self._recipe)

    @functools.cached_property
    def summary_for_rows(self) -> str:
        """`summary`, as the states and stores of sentences and transcripts have it."""
        return digest([self._own.tokenizer.get_vocab(), [self._probed]])

    @functools.cached_property
    def marks(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        plain = self._own.encode([_PROBE], marked=False)[0].values.tolist()
        marked = self._probed
        at = next((at for at in range(len(marked) + 1) if marked[at : at + len(plain)] == plain), None)
        if at is None:
            raise LoaderError("The tokenizer's post-processor changes the text's own ids. Set it to None.")
        return tuple(marked[:at]), tuple(marked[at + len(plain) :])

    @property
    def closing(self) -> list[int]:
        """The special tokens after every text. Unlike `marks`, this asks nothing of a tokenizer that cuts texts."""
        around = self._own.encode([""], marked=True)[0].values.tolist()
        return around[len(os.path.commonprefix([around, self._probed])) :]

    def id_of(self, token: str) -> int | None:
        return self._own.tokenizer.get_vocab().get(token)

    def encode(self, texts: pa.LargeStringArray) -> Ragged:
        """With no special tokens around them."""
        return self._own.encode(texts.to_pylist(), marked=False)[0]

    def encode_marked(self, texts: pa.LargeStringArray | pa.LargeListArray, counts: Counter[str]) -> pa.LargeListArray:
        """Texts or lists of words with the special tokens around each. `counts` gets how many were cut."""
        ids, cut = self._own.encode(texts.to_pylist(), marked=True, words=pa.types.is_large_list(texts.type))
        counts["texts_cut_by_tokenizer"] += cut
        return pa.LargeListArray.from_arrays(bounds(ids.lengths), pa.array(ids.values, pa.int32()))

    def encode_spans(self, texts: Sequence[str], spans: Spans) -> tuple[Ragged, Spans]:
        """As `encode`, and the tokens that lie in each of the texts' `spans` of characters."""
        return self._own.encode_spans(texts, spans)

    def decode(self, ids: list[int]) -> str:
        return self._own.tokenizer.decode(ids, skip_special_tokens=False)


def end_token(eos: Any, tokenizer: Tokenizer | None) -> int | None:
    """The id that `eos=` names, or else the tokenizer's own."""
    if eos is None:
        return tokenizer.eos if tokenizer else None
    if isinstance(eos, str):
        if tokenizer is None:
            raise LoaderError(f"eos={eos!r} is a token's name, and there is no tokenizer. Pass its id.")
        if (found := tokenizer.id_of(eos)) is None:
            raise LoaderError(f"The tokenizer has no token {eos!r}. {name_the_end(tokenizer)}.")
        return found
    size = tokenizer.size if tokenizer else ID_LIMIT
    if check_int("eos", eos, 0) >= size:
        raise LoaderError(f"eos={eos} is no id, as those end at {size - 1:,}. Pass the end token's id.")
    return int(eos)


def name_the_end(tokenizer: Tokenizer) -> str:
    among = f" Its special tokens are {first_few(list(map(repr, tokenizer.specials)))}" if tokenizer.specials else ""
    return f"Pass eos= the token that ends a document, or its id{'.' * bool(among)}{among}"
