"""What the first rows of a table say about its columns, and whether several files are one corpus."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_loaders.columns.numerals import is_number
from raydata_loaders.errors import BadData, LoaderError, Skipped, first_few
from raydata_loaders.files.listing import File, Listing
from raydata_loaders.formats.dialect import EXTENSIONS, Dialect
from raydata_loaders.formats.folders import of_its_kind
from raydata_loaders.formats.names import folded
from raydata_loaders.formats.records import Records
from raydata_loaders.kinds.kind import Guess, some_files
from raydata_loaders.options import Limits

_TEXT_NAMES = ("text", "sentence", "sentence1")
LABEL_NAMES = ("label", "category", "class", "target", "sentiment", "score")
PROMPT_NAMES = ("prompt", "instruction", "question")
_LISTED_FILES = 100


def _holds(cells: Sequence[Any]) -> str:
    """One of "number", "ids", "chat", "prose", "word" and "other"."""
    cells = [cell for cell in cells if cell is not None and not (isinstance(cell, str) and not cell.strip())]
    if not cells:
        return "other"
    if all(isinstance(cell, str) for cell in cells):
        if 2 * sum(map(is_number, cells)) > len(cells):
            return "number"
        # Chinese, Japanese and Thai put no spaces between words, and take 3 bytes for a letter.
        words = [max(len(cell.split()), (len(cell.encode(errors="replace")) - len(cell)) / 8) for cell in cells]
        return "prose" if np.mean(words) >= 2 else "word"
    if all(isinstance(cell, list) for cell in cells):
        firsts = [cell[0] for cell in cells if cell]
        if firsts and all(
            isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys()) for first in firsts
        ):
            return "chat"
        if all(isinstance(first, int) for first in firsts):
            return "ids"
        return "number" if all(isinstance(first, int | float | list) for first in firsts) else "other"
    return "other" if isinstance(cells[0], dict | bytes | str) else "number"


@dataclass(frozen=True)
class Head:
    """A file's columns and their first cells. If it is `headless`, the names are made up. Plain text has none."""

    file: File
    cells: dict[str, list[Any]]
    text: str = "text"  # the column with a fitting name, or else with the most words
    headless: bool = False

    def holding(self, *kinds: str) -> list[str]:
        return [name for name, cells in self.cells.items() if _holds(cells) in kinds]

    @property
    def layout(self) -> tuple[str, ...]:
        return tuple(self.cells) if self.headless else tuple(sorted(map(folded, self.cells)))

    @property
    def names(self) -> dict[str, Any]:
        return {"names": list(self.cells)} if self.headless else {}

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that find the text."""
        return self.names | ({} if self.text == "text" else {"text": self.text})

    @property
    def labels(self) -> list[str]:
        short = [
            name for name in self.holding("prose") if all(len((cell or "").split()) <= 4 for cell in self.cells[name])
        ]
        usable = [name for name in self.cells if name in (*short, *self.holding("number", "ids", "word"))]
        return [name for name in usable if name != self.text and name.strip().lower().endswith(LABEL_NAMES)]

    @property
    def recipe(self) -> str:
        if self.holding("chat"):
            return "tokens"
        if not self.cells or self.holding("prose") or (not self.headless and folded(self.text) in _TEXT_NAMES):
            return "sentences"
        return "table" if len(self.holding("number", "ids")) > len(self.holding("word")) else "sentences"


def _head(file: File, dialect: Dialect) -> Head:
    header, rows = Records(file, dialect, Limits()).peek()
    if not rows or not header:
        return Head(file, {})
    columns = [[row[at] for row in rows] for at in range(len(header))]
    words = [sum(len(cell.split()) for cell in cells if isinstance(cell, str)) for cells in columns]
    named = [at for at, name in enumerate(header) if name.strip().lower() in _TEXT_NAMES]
    # The first row is data if a cell is a number, a sentence, or a value that comes again below.
    like_data = (
        is_number(cell) or len(cell.split()) > 3 or cell in cells
        for cell, cells in zip(header, columns, strict=True)
        if cell.strip()
    )
    headless = dialect.format_of(file.name) in ("csv", "tsv") and not named and any(like_data)
    kinds = list(map(_holds, columns))
    text = named[0] if named else max(range(len(header)), key=lambda at: (kinds[at] in ("prose", "word"), words[at]))
    if headless:
        other = "label" if len(header) == 2 and kinds[text] != "number" else None
        header = [
            "text" if at == text and kinds[at] != "number" else other or f"column{at + 1}" for at in range(len(header))
        ]
    return Head(file, dict(zip(header, columns, strict=True)), header[text], headless)


def heads(files: Sequence[File], given: Mapping[str, Any]) -> list[Head]:
    """Of those that can be read. The scan says what is wrong with the others."""
    dialect = Dialect.among({**given, "names": None})
    found = []
    for file in files:
        with contextlib.suppress(BadData):
            found.append(_head(file, dialect))
    return found


def _by_layout(found: Sequence[Head]) -> list[list[Head]]:
    groups: dict[tuple[str, ...], list[Head]] = {}
    for head in found:
        groups.setdefault(head.layout, []).append(head)
    return list(groups.values())


def _unlike(listing: Listing, given: Mapping[str, Any], also: Sequence[File] = ()) -> LoaderError:
    files = [
        *itertools.islice(listing.ending_in(EXTENSIONS).files(), _LISTED_FILES),
        *some_files(listing, EXTENSIONS),
        *also,
    ]
    groups = _by_layout(heads(list({file.name: file for file in files}.values()), given))
    lines = []
    for group in groups:
        columns = first_few(list(map(repr, group[0].cells)), 6)
        what = f"{len(group[0].cells)} columns and no header" if group[0].headless else columns or "plain text"
        lines.append(f"  {first_few([head.file.name for head in group], 4)}: {what}")
    largest = max(groups, key=lambda group: sum(head.file.size for head in group))
    name = largest[0].file.name
    path = of_its_kind(listing.base, name)
    if any(of_its_kind(listing.base, head.file.name) == path for it in groups if it is not largest for head in it):
        path = str(listing.base / name)
    return LoaderError(
        f"{listing.base}: these files are not one corpus, as their columns differ:",
        *lines[:20],
        f"Name one kind by a file or a glob, such as {path!r}. "
        "To train on several, make a loader of each and mix them.",
    )


def check_skipped(guess: Guess, bad: Sequence[Skipped]) -> None:
    """A sound file of another layout is no damage, so skipping it would be bad advice."""
    listing = guess.listing
    given = guess.given
    whole = {item.file for item in bad if not item.place}
    if not whole or listing is None:
        return
    skipped = list(listing.where(lambda name: str(listing.base / name) in whole).files())
    names = {file.name for file in skipped}
    kept = [file for file in some_files(listing, EXTENSIONS) if file.name not in names]
    layouts = {head.layout for head in heads(kept, given)}
    if layouts and any(head.cells and head.layout not in layouts for head in heads(skipped[:_LISTED_FILES], given)):
        raise _unlike(listing, given, skipped[:_LISTED_FILES])


def corpus_heads(listing: Listing, given: Mapping[str, Any]) -> list[Head]:
    """One for each layout. All have their text in the same place, or else there are none."""
    firsts = [group[0] for group in _by_layout(heads(some_files(listing, EXTENSIONS), given))]
    if all(folded(head.text) == folded(firsts[0].text) and head.names == firsts[0].names for head in firsts):
        return firsts
    if "on_error" not in given:
        raise _unlike(listing, given)
    return []


def recipe_of(listing: Listing, given: Mapping[str, Any]) -> str:
    recipes = {head.recipe for head in heads(some_files(listing, EXTENSIONS), given)}
    return recipes.pop() if len(recipes) == 1 and "text" not in given else "sentences"
