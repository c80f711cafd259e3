"""Whether the quotation marks in a table wrap its fields, or belong to its text.

Tables with tabs or bars are written both ways. A CSV writer puts marks only around a field, and doubles those
inside it. So a mark anywhere else shows that none wrote the file, and a field that needs its marks shows that one did.
"""

from __future__ import annotations

import csv
import enum
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

JUDGED_TOP = 1 << 19  # The characters that are looked at, where reading all would cost too much
_MANY_ROWS = 10  # This many are not alike by chance.
# Common Voice's header and LJSpeech's ids. These corpora wrap no field, and have whole sentences in quotation marks.
_UNQUOTED_CORPUS = re.compile(r"client_id\t|[^|]*LJ\d{3}-\d{4}[^|]*\|")


class QuoteMarks(enum.Enum):
    """What the quotation marks of a row are like."""

    NONE = enum.auto()
    LOOSE = enum.auto()  # where no writer puts them
    NEEDED = enum.auto()  # The row makes no sense unless they wrap a field.
    AROUND_COMMAS = enum.auto()  # Spreadsheets wrap such a field, whatever the delimiter.
    AROUND_ALL = enum.auto()  # each of several fields
    AROUND_SOME = enum.auto()


def _wrapped(cells: Sequence[str], written: str) -> list[str] | None:
    """Those of a row's cells that have marks around them as it is `written`. None if another has one inside."""
    found = []
    at = 0
    for cell in cells:
        if written.startswith('"', at):
            found.append(cell)
            at += cell.count('"') + 2
        elif '"' in cell:
            return None
        at += len(cell) + 1
    return found


def _marks_of_row(first: str, below: Iterator[str], delimiter: str, width: int) -> QuoteMarks:
    """It takes from `below` the lines that a quoted field runs over."""
    taken = []

    def lines() -> Iterator[str]:
        for line in itertools.chain([first], below):
            taken.append(line)
            yield line + "\n"

    try:
        cells = next(csv.reader(lines(), delimiter=delimiter, strict=True))
    except csv.Error:
        return QuoteMarks.LOOSE
    if (wrapped := _wrapped(cells, "\n".join(taken))) is None:
        return QuoteMarks.LOOSE
    misfit = any(line.count(delimiter) + 1 != width for line in taken if line.strip())
    if any('"' in cell for cell in wrapped) or (misfit and len(cells) == width):
        return QuoteMarks.NEEDED
    if len(wrapped) == len(cells) > 1:
        return QuoteMarks.AROUND_ALL
    return QuoteMarks.AROUND_COMMAS if all("," in cell for cell in wrapped) else QuoteMarks.AROUND_SOME


def marks_by_row(
    lines: Iterable[str], delimiter: str, width: int, characters: int = sys.maxsize
) -> Iterator[QuoteMarks]:
    """For the rows that begin in the first `characters`. `width` is their number of fields, until a row shows it."""
    below = iter(lines)
    for line in below:
        if '"' in line:
            yield _marks_of_row(line, below, delimiter, width)
        elif delimiter in line and line.strip(delimiter + " "):
            width = line.count(delimiter) + 1
            yield QuoteMarks.NONE
        characters -= len(line) + 1
        if characters < 0:
            return


class Evidence:
    """What some rows say about the quoting of their file, whose first lines are `head`."""

    def __init__(self, head: Iterable[str], rows: Iterable[QuoteMarks]) -> None:
        self._known_corpus = any(map(_UNQUOTED_CORPUS.match, head))
        self._rows = Counter(rows)

    @property
    def _by_writer(self) -> bool:
        rows = self._rows
        wrapped = rows[QuoteMarks.AROUND_COMMAS] + rows[QuoteMarks.AROUND_ALL] + rows[QuoteMarks.AROUND_SOME]
        every_string = rows[QuoteMarks.AROUND_ALL] and wrapped > 1 and not rows[QuoteMarks.NONE]
        if rows[QuoteMarks.NEEDED] or every_string:
            return True
        return wrapped >= _MANY_ROWS and not rows[QuoteMarks.AROUND_SOME]

    @property
    def has_marks(self) -> bool:
        return bool(self._rows.keys() - {QuoteMarks.NONE})

    @property
    def quoted(self) -> bool | None:
        """None if the rows show neither, or both."""
        loose = bool(self._rows[QuoteMarks.LOOSE])
        if self._by_writer != loose:
            return self._by_writer
        return False if self._known_corpus else None
