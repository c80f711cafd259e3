"""CSV and TSV: rows of fields with a delimiter between them."""

from __future__ import annotations

import csv
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence

from raydata_loaders.errors import BadData
from raydata_loaders.files.text import Text
from raydata_loaders.formats.headers import (
    DELIMITERS,
    blank,
    find_layout,
    guess_layout,
    holds_only_floats,
    is_lone_text,
    is_numeric,
    long_fields,
)
from raydata_loaders.formats.names import NoColumn
from raydata_loaders.formats.quotes import JUDGED_TOP, Evidence, QuoteMarks, marks_by_row
from raydata_loaders.formats.rows import HEAD_ROWS, Format, RecordBlock, Row, Wanted, in_blocks

_JUDGED_BYTES = 4 << 20  # Each piece of a larger file would read it all, so that goes by its top.
_SAY_HOW = "say how the file is split with delimiter=, quoting= or format="
_MAYBE_TITLE = (
    "it may be a title, as no other row has its fields filled like it",
    "Remove the line if so. If it is a row, put a header with the columns' names above it",
)
_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totale", "totaal"}

Lines = Iterable[tuple[int, str]]


class Delimited(Format):
    @property
    def _is_csv(self) -> bool:
        return self.dialect.format_of(self.file.name) == "csv"

    @property
    def _delimiters(self) -> str:
        return self.dialect.delimiter or (DELIMITERS if self._is_csv else "\t")

    def _marks(self, delimiter: str, characters: int = sys.maxsize) -> Iterator[QuoteMarks]:
        lines = Text(self.file, self.dialect.encoding, self.limits, self.dialect.for_stray_cr).lines()
        return marks_by_row(lines, delimiter, len(self.dialect.names or ()), characters)

    def _evidence(self, delimiter: str, characters: int = sys.maxsize) -> Evidence:
        with long_fields(self.limits.line_length):
            return Evidence(itertools.islice(self.text.lines(), HEAD_ROWS), self._marks(delimiter, characters))

    @functools.cached_property
    def _top(self) -> Evidence:
        """Of a file that is no CSV, and so has a known delimiter and may be read in pieces."""
        return self._evidence(self._delimiters[0], JUDGED_TOP if self.file.size > _JUDGED_BYTES else sys.maxsize)

    @functools.cached_property
    def _quoted(self) -> bool:
        """By its name and its top. Where this is true, `_settle_quoting` has the last word."""
        if self.dialect.quoting is not None or self._is_csv or self._delimiters == " ":
            return self.dialect.quoted(self.file.name)
        return bool(self._top.quoted)

    @functools.cached_property
    def _marks_are_text(self) -> bool:
        """Whether a mark that opens a field may be kept, in a file that was not found to be quoted."""
        if self.dialect.quoting is False or self._quoted or self._delimiters == " " or self._top.quoted is False:
            return True
        if self.file.size <= _JUDGED_BYTES:
            return False
        telling = (marks for marks in self._marks(self._delimiters) if marks in (QuoteMarks.LOOSE, QuoteMarks.NEEDED))
        with long_fields(self.limits.line_length):
            return next(telling, None) is QuoteMarks.LOOSE

    def head(self) -> tuple[list[str], list[list[str]]]:
        """The likely header and the first rows."""
        with long_fields(self.limits.line_length):
            return guess_layout(self.text, self._delimiters, self._quoted)

    def columns(self) -> list[str]:
        return [name.strip() for name in self.dialect.names or self.head()[0] if name.strip()]

    def blocks(self, wanted: Wanted, start: int, stop: int) -> Iterator[RecordBlock]:
        return in_blocks(self._rows(wanted, start, stop), wanted.names, strings=True)

    def _lines(self, start: int, stop: int, above: int) -> Iterator[tuple[int, str]]:
        """The first `above` are blanked, not dropped, so that those below keep their numbers."""
        self.text.strays = 0
        for number, line in self.numbered(self.text.lines(start, stop)):
            yield number, line if number > above else ""

    def _layout(self, sought: Sequence[str], quoted: bool) -> tuple[str, int, list[str]]:
        try:
            return find_layout(self.text, sought, self.dialect.names, self._delimiters, quoted)
        except NoColumn as bad:
            raise NoColumn(bad.problem, f"{bad.fix}, or {_SAY_HOW}") from None

    def _ask_about_quotes(self, number: int | None = None) -> None:
        problem = "its quotation marks may wrap fields, or be part of the text"
        fix = "Pass quoting=True if a spreadsheet or a CSV writer added them, or quoting=False if not"
        self.notice("doubtful_quotes", problem, fix, number)

    def _settle_quoting(self, sought: Sequence[str]) -> bool | None:
        """Whether its fields are quoted. None if the whole file leaves that open."""
        if not self._quoted or self.dialect.quoting:
            return self._quoted
        delimiter, _, header = self._layout(sought, True)
        if self._is_csv and (delimiter not in "|\t" or len(header) < 2):
            return True
        evidence = self._evidence(delimiter)
        return evidence.quoted if evidence.has_marks else True

    def _cells(self, lines: Lines, delimiter: str, quoted: bool, width: int) -> Iterator[Row]:
        return self._unquote(lines, delimiter) if quoted else self._split(lines, delimiter, width)

    def _doubtful_title(self, delimiter: str, quoted: bool, width: int) -> int | None:
        """In a file with no header, the first row's line if it is unlike all the others, as a title would be."""
        rows = self._cells(enumerate(self.text.lines(), 1), delimiter, quoted, width)
        shapes = (
            (number, (len(cells), is_lone_text(cells)))
            for number, cells in rows
            if not isinstance(cells, BadData) and not blank(cells)
        )
        number, first = next(shapes, (0, (width, False)))
        if first == (width, False):
            return None
        others = 0
        for _, shape in shapes:
            if shape == first:
                return None
            others += 1
        return number if others > 1 else None

    def _without_blanks(self, rows: Iterable[Row], width: int, quoted: bool, is_last: bool) -> Iterator[Row]:
        """In a table of floats, a row of empty cells is one of NaN. Anywhere else it is a spreadsheet's spacing, and
        so it is at the end of the file.
        """
        may_be_nan = (quoted or width > 1) and holds_only_floats(self.head()[1])
        empty, waiting = [""] * width, list[int]()
        for number, cells in rows:
            if isinstance(cells, BadData) or not blank(cells):
                if waiting:
                    yield from ((above, empty) for above in waiting)
                    waiting.clear()
                yield number, cells
            elif may_be_nan and cells == empty:
                waiting.append(number)
        if not is_last:
            yield from ((above, empty) for above in waiting)

    def _rows(self, wanted: Wanted, start: int, stop: int) -> Iterator[Row]:
        if self._quoted:  # A field may run over lines, so the first piece has them all.
            if start:
                return
            stop = self.file.size
        with long_fields(self.limits.line_length):
            sought = wanted.required or self.columns()
            if (quoted := self._settle_quoting(sought)) is None:
                self._ask_about_quotes()
                return
            delimiter, header_line, header = self._layout(sought, quoted)
            if not header:
                return
            places = wanted.places(header)
            needed = max(at for at, name in enumerate(header) if name.strip()) + 1
            lines = self._lines(start, stop, header_line - self.text.lines_before(start, header_line))
            may_have_title = not (start or header_line) and needed > 1 and delimiter != " "
            title = self._doubtful_title(delimiter, quoted, len(header)) if may_have_title else None
            rows = self._cells(lines, delimiter, quoted, needed)
            is_last = self.text.is_end(stop)
            rows = self._without_blanks(rows, len(header), quoted, is_last)
            for number, cells in _without_totals(rows) if is_last and needed > 1 else rows:
                if isinstance(cells, BadData):
                    yield number, cells
                elif header_line and needed > 1 and _repeats(cells, header):
                    yield number, BadData("it repeats the header", "Remove the line")
                elif len(cells) == len(header) or (len(cells) >= needed and blank(cells[needed:])):
                    values = [None if at is None else cells[at] for at in places]
                    yield number, BadData(*_MAYBE_TITLE) if number == title else values
                elif self.asks_about_strays():
                    return
                else:
                    yield number, BadData(f"it has {len(cells)} fields, not {needed}", f"Mend the line, or {_SAY_HOW}")
            # Elsewhere, rows that all have the right fields show that each CR ended one.
            if needed == 1 or delimiter == " ":
                self.asks_about_strays()

    def _split(self, lines: Lines, delimiter: str, width: int) -> Iterator[Row]:
        for number, line in lines:
            if delimiter == " ":  # As in Kaldi's files: any spacing divides, and the last column has the rest.
                cells = line.strip().split(None, width - 1)
                cells += [""] * (len(cells) == width - 1)
            else:
                cells = line.split(delimiter)
            if '"' in line and f'{delimiter}"' in delimiter + line and not self._marks_are_text:
                self._ask_about_quotes(number)
                return
            yield number, cells

    def _unquote(self, lines: Lines, delimiter: str) -> Iterator[Row]:
        reader = csv.reader((line + "\n" for _, line in lines), delimiter=delimiter, strict=True)
        while True:
            number = reader.line_num + 1
            try:
                yield number, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                problem = f"the quoting is broken ({error})"
                fix = (
                    "Pass quoting=False if the marks belong to the text. If not, double each one inside a quoted "
                    'field, or raise limits={"line_length": ...}'
                )
                # Once a stray quotation mark has swallowed lines, nothing says which were rows.
                if reader.line_num > number:
                    raise BadData(f"from line {number:,} on, {problem}", fix) from None
                yield number, BadData(problem, fix)


def _without_totals(rows: Iterable[Row]) -> Iterator[Row]:
    """A spreadsheet's row of totals is bad data. That is the last, and the only one that starts with such a word."""
    held: Row | None = None
    seen = False
    for row in rows:
        if held:
            yield held
            held = None
        cells = row[1]
        if not seen and not isinstance(cells, BadData) and cells[0][:16].strip(" :").lower() in _TOTALS:
            seen = True
            numbers = [cell for cell in cells[1:] if cell.strip()]
            held = row if numbers and all(map(is_numeric, numbers)) else None
        if not held:
            yield row
    if held:
        yield held[0], BadData("it looks like a row of totals", "Remove the line, or move it up if it is a sample")


def _repeats(cells: Sequence[str], header: Sequence[str]) -> bool:
    return cells[-1] == header[-1] and cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0]
