"""What the scans of texts and of token files share: their keywords, and how documents become stored samples.

A stored sample is a document, or one stretch of a very long one. Where those are cut has no effect on the rows.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import Column, bounds, ranges
from raydata_loaders.errors import BadData
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.index.scanner import Draft, Runner, Scanner
from raydata_loaders.kinds.tokens.chats import Chats
from raydata_loaders.transforms.tokenizer import ID_LIMIT, Tokenizer

TOKENS = "tokens"
LABELLED = "labelled"  # for prompts, chats and rows with masks: 1 for each token that has a label
PLACE = "#place"  # a row's number in its table, or the number of the first token in a token file
CONTINUES = "#continues"  # 1 if the sample goes on with the document of the one before
PADDING = 2  # in that column: the sample pads a row of an array, and is in no document

LONGEST = 1 << 22  # The index counts in int32, and a shard of a store holds whole samples.

VERSION = 4  # Raise it when these scans alone would give another result for the same files.


@dataclass(frozen=True)
class Keywords:
    """What the user said of the documents. `eos` is the tokenizer's own unless it was given."""

    text: str
    prompt: tuple[str, ...]
    messages: str | None
    dialect: Dialect
    dtype: str | None
    tokenizer: Tokenizer | None
    chats: Chats | None
    eos: int | None
    train_on: str
    eos_first: bool | None
    lists_as_text: bool

    @property
    def masked(self) -> bool:
        return bool(self.prompt) or self.messages is not None


class TokenMeta(NamedTuple):
    """Ids are below `size`, and `table` stands for their meaning, if that is known."""

    table: str | None
    size: int
    eos: int | None
    masked: bool  # There is a column `LABELLED`, and no document may be cut.
    token_files: bool  # Their scan may not have seen every id.
    continued: int  # samples that begin no document
    indexed: bool = False  # The documents also depend on `.idx` files, which are not among the inputs.
    eos_first: bool = False


def stretches(lengths: np.ndarray, places: np.ndarray, continues: bool) -> tuple[np.ndarray, dict[str, Column]]:
    """The lengths and the index columns of the samples for some documents, of which the first perhaps `continues`."""
    counts = -(-lengths // LONGEST)
    before = ranges(np.zeros_like(counts), counts) * LONGEST
    goes_on = before > 0
    goes_on[0] = continues
    index_columns = {PLACE: Column.of(places.repeat(counts)), CONTINUES: Column.of(goes_on.view(np.uint8))}
    return np.minimum(lengths.repeat(counts) - before, LONGEST), index_columns


def outside(ids: np.ndarray, size: int) -> np.ndarray:
    """The places of the ids that are not in `range(size)`."""
    if not len(ids) or np.iinfo(ids.dtype).max < size and ids.dtype.kind == "u":
        return np.zeros(0, np.int64)
    # Read as unsigned, a negative id is a large one.
    unsigned, size = ids.view(f"u{ids.itemsize}"), min(size, np.iinfo(ids.dtype).max + 1)
    return np.flatnonzero(unsigned >= size) if int(unsigned.max()) >= size else np.zeros(0, np.int64)


def bad_id(value: int, size: int, where: str = "") -> BadData:
    if size < ID_LIMIT and value >= 0:
        problem = f"it has the id {value:,}{where}, and the tokenizer's ids end at {size - 1:,}"
        return BadData(problem, "Pass the tokenizer that made the ids, and for a bare file check dtype=")
    problem = f"it has the id {value:,}{where}, and ids must lie between 0 and {ID_LIMIT - 1:,}"
    return BadData(problem, "Mend it, and for a bare file check dtype=")


def bad_rows(ids: np.ndarray, starts: np.ndarray, size: int) -> dict[int, BadData]:
    """Of the rows that begin at `starts`, those with an id that is `outside`."""
    if not len(wrong := outside(ids, size)):
        return {}
    rows, firsts = np.unique(starts.searchsorted(wrong, side="right") - 1, return_index=True)
    return {row: bad_id(value, size) for row, value in zip(rows.tolist(), ids[wrong[firsts]].tolist(), strict=True)}


class TokenScanner(Scanner):
    """Its `Found.info` is a `Seen`."""

    recipe = "tokens"
    extensions = None
    task_bytes = 4 << 20

    def __init__(self, keywords: Keywords) -> None:
        self.keywords = keywords
        self.size = keywords.tokenizer.size if keywords.tokenizer else ID_LIMIT

    def options(self) -> dict[str, Any]:
        given = self.keywords
        return {
            "text": None if given.text == "text" else given.text,
            "prompt": list(given.prompt) if len(given.prompt) > 1 else next(iter(given.prompt), None),
            "messages": given.messages,
            **given.dialect.options(),
            "dtype": given.dtype,
            "tokenizer": given.tokenizer and given.tokenizer.summary,
            "chat template": given.chats and given.chats.summary,
            "eos": given.eos,
            **({} if given.train_on == "assistant" else {"train_on": given.train_on}),
            **({} if given.eos_first is None else {"eos_first": given.eos_first}),
        }

    def identity(self) -> Any:
        pad = self.keywords.tokenizer and self.keywords.tokenizer.pad
        exact = [each and each.exact for each in (self.keywords.tokenizer, self.keywords.chats)]
        return [self.options(), exact, pad, LONGEST, VERSION]

    @abc.abstractmethod
    def meta(self, draft: Draft, seen: Sequence[tuple[int, Seen]], continued: int) -> TokenMeta:
        """`seen` is of each piece that has samples, with the number of its file."""

    def merge(self, draft: Draft, run: Runner) -> None:
        seen = [(number, Seen(*found.info)) for number, _, found in draft.pieces() if found.samples]
        continued = sum(it.continued for _, it in seen)
        draft.meta, draft.index_columns = self.meta(draft, seen, continued)._asdict(), [PLACE, CONTINUES]
        # Each piece of a table numbers its rows from 1.
        draft.arrays["rows_before"] = np.array([before for _, before, _ in draft.pieces()], np.int64)
        draft.arrays["piece_starts"] = bounds([found.samples for _, _, found in draft.pieces()])


class Seen(NamedTuple):
    """Of one piece: its samples that continue a document, and whether it held texts, or ids."""

    continued: int
    texts: bool = False
    ids: bool = False
    ends: int = 0  # the end tokens that it found in a token file
    masks: bool = False  # whether a row's own mask takes a label from a token
    eos_first: bool = False
