"""The default tokenizer and its vocabulary."""

from __future__ import annotations

import json
import os
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.arrays import bounds
from raydata_loaders.columns.cells import bytes_of
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.location import refuse_scratch, resolve
from raydata_loaders.options import check_choice, check_int

_FORMAT = "raydata-loaders vocabulary"
_VERSION = 1
_SPECIAL = ("<pad>", "<unk>", "<s>", "</s>")
# A word is a run of letters, marks, digits, underscores and joiners. Any other character is a token by
# itself, and so is each Chinese character, since that script has no spaces.
_TOKEN = r"\p{Han}\p{M}*|[^\p{L}\p{M}\p{N}\p{Z}\s_\x{200C}\x{200D}]\p{M}*"
_INVISIBLE = r"[\p{Z}\p{Cc}\x{200B}\x{FEFF}]+"
_ODD_SPACE = r"[^\P{Z} ]|[\p{Cc}\x{200B}\x{FEFF}]"  # any of those but the plain space


@dataclass(frozen=True)
class WordRules:
    """The keys of a `tokenizer=` dict."""

    lowercase: bool = False
    start_end: bool = False
    min_count: int = 1
    max_size: int | None = None
    split_unk: bool = False

    def __post_init__(self) -> None:
        for name in ("lowercase", "start_end", "split_unk"):
            check_choice(name, getattr(self, name), (True, False))
        object.__setattr__(self, "min_count", check_int("min_count", self.min_count))
        if self.max_size is not None:
            object.__setattr__(
                self, "max_size", check_int("max_size", self.max_size, len(_special(self.start_end)) + 1)
            )

    def option(self) -> dict[str, Any]:
        """As states and stores record them. Those that lack `split_unk` must compare equal."""
        return {name: value for name, value in asdict(self).items() if value or name != "split_unk"}


def _special(start_end: bool) -> tuple[str, ...]:
    return _SPECIAL if start_end else _SPECIAL[:2]


def normalized(texts: pa.Array, lowercase: bool) -> pa.Array:
    """Strings with composed accents. Arrow's tables of Unicode are not Python's, so it does only what is ASCII."""
    others = pc.invert(pc.string_is_ascii(texts))
    plain = pc.ascii_lower(texts) if lowercase else texts
    if not pc.any(others).as_py():
        return plain
    distinct = texts.filter(others).dictionary_encode()
    done = [
        unicodedata.normalize("NFC", text.lower() if lowercase else text) for text in distinct.dictionary.to_pylist()
    ]
    return pc.replace_with_mask(plain, others, pa.array(done, texts.type).take(distinct.indices))


def split_words(texts: pa.LargeStringArray, lowercase: bool, split_unk: bool = False) -> pa.LargeListArray:
    """The tokens of each text, as a list of strings. Corpora such as WikiText write the unknown token as <unk>."""
    array = normalized(texts, lowercase)
    spaced = pc.replace_substring_regex(array, f"({_TOKEN})" if split_unk else f"(<unk>|{_TOKEN})", r" \1 ")
    has_odd_spaces = pc.match_substring_regex(array, _ODD_SPACE).true_count
    # Splitting at every space leaves empty strings, which costs less than a second pass to avoid.
    pieces = pc.split_pattern_regex(spaced, _INVISIBLE) if has_odd_spaces else pc.split_pattern(spaced, " ")
    keep = pc.greater(pc.binary_length(pieces.flatten()), 0)
    kept = bounds(keep.to_numpy(zero_copy_only=False))
    return pa.LargeListArray.from_arrays(kept[pieces.offsets.to_numpy()], pieces.flatten().filter(keep))


def split_characters(texts: pa.LargeStringArray, lowercase: bool) -> pa.LargeListArray:
    """The code points of each text, as a list of strings."""
    texts = normalized(texts, lowercase)
    data = bytes_of(texts)[0]
    starts = np.flatnonzero(data >> 6 != 0b10)  # In UTF-8, the other bytes continue a character.
    characters = pa.LargeStringArray.from_buffers(len(starts), *map(pa.py_buffer, (np.append(starts, len(data)), data)))
    return pa.LargeListArray.from_arrays(bounds(pc.utf8_length(texts).to_numpy()), characters)


class Vocab:
    """The default tokenizer's table. `tokens[i]` has id `i`; 0 pads and 1 stands for an unknown token.

    vocab = build_vocab("train.txt")
    vocab.save("vocab.json")
    sentence_loader("valid.txt", vocab="vocab.json")
    """

    pad_id = 0
    unknown_id = 1

    def __init__(
        self, tokens: Iterable[str], *, lowercase: bool = False, start_end: bool = False, characters: bool | None = None
    ) -> None:
        """`characters` says whether the transcripts that it was counted from were split into those, or into words."""
        self.tokens = tuple(tokens)
        self.characters = characters
        self.lowercase, self.start_end = bool(lowercase), bool(start_end)
        special = _special(self.start_end)
        self._ids = {token: number for number, token in enumerate(self.tokens) if isinstance(token, str)}
        if self.tokens[: len(special)] != special or len(self._ids) < len(self.tokens):
            raise LoaderError(f"A vocabulary must start with {special} and go on with distinct strings.")

    def __len__(self) -> int:
        return len(self.tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocab) and as_json(self) == as_json(other)

    def __repr__(self) -> str:
        return f"<Vocab of {len(self):,} tokens>"

    def encode(self, text: str) -> list[int]:
        """The ids that a loader with this vocabulary gives `text`."""
        split = split_characters if self.characters else split_words
        words = split(pa.array([text], pa.large_string()), self.lowercase)[0].as_py()
        ids = [self._ids.get(word, self.unknown_id) for word in words]
        return [2, *ids, 3] if self.start_end else ids

    def decode(self, ids: Iterable[Any]) -> list[str]:
        """The tokens of `ids`, without padding."""
        return [self.tokens[number] for number in map(int, ids) if number > self.pad_id]

    def save(self, path: str | os.PathLike[str]) -> None:
        known = {} if self.characters is None else {"characters": self.characters}
        saved = {"format": _FORMAT, "version": _VERSION, **known, **as_json(self)}
        text = json.dumps(saved, ensure_ascii=False, indent=0)
        location = resolve(path)
        refuse_scratch(location)
        location.write_bytes(text.encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Vocab:
        location = resolve(path)
        data = location.read()
        try:
            saved = json.loads(data)
            if saved["format"] != _FORMAT:
                raise ValueError("it is another kind of JSON")
            if saved["version"] > _VERSION:
                raise ValueError(f"it has version {saved['version']}, so upgrade raydata-loaders")
            vocab = cls(saved["tokens"], lowercase=saved["lowercase"], start_end=saved["start_end"])
            # No word is a space, which tells the characters in a file that does not say.
            vocab.characters = saved.get("characters", (" " in vocab._ids and has_only_characters(vocab)) or None)
            return vocab
        except (ValueError, KeyError, TypeError, RecursionError, LoaderError) as error:
            raise LoaderError(
                f"{location}: this cannot be read as a vocabulary ({error}). Pass a file from Vocab.save()."
            ) from None


def has_only_characters(vocab: Vocab) -> bool:
    return all(len(token) == 1 for token in vocab.tokens[len(_special(vocab.start_end)) :])


def vocab_from(saved: Mapping[str, Any] | None, characters: bool | None) -> Vocab | None:
    return None if saved is None else Vocab(**saved, characters=characters)


def as_json(vocab: Vocab) -> dict[str, Any]:
    return {"lowercase": vocab.lowercase, "start_end": vocab.start_end, "tokens": list(vocab.tokens)}


def most_common(counts: pa.Table, rules: WordRules) -> Vocab:
    """By falling count and then by code point, so the result does not depend on how the text was split."""
    special = _special(rules.start_end)
    wanted = pc.and_not(
        pc.greater_equal(counts["count"], rules.min_count), pc.is_in(counts["token"], pa.array(special))
    )
    ranked = counts.filter(wanted).sort_by([("count", "descending"), ("token", "ascending")])["token"]
    tokens = [*special, *ranked[: rules.max_size].to_pylist()][: rules.max_size]
    return Vocab(tokens, lowercase=rules.lowercase, start_end=rules.start_end)
