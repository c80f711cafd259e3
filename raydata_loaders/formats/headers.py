"""Finding the delimiter and the header of a CSV or TSV file."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from raydata_loaders.errors import BadData
from raydata_loaders.files.text import Text
from raydata_loaders.formats.names import find_columns, folded
from raydata_loaders.formats.rows import HEAD_ROWS

DELIMITERS = "\t;|,"
TITLE_ROWS = 3
_NUMBER = re.compile(r"[-+]?([\d.]+e[-+]?\d+|nan|inf)", re.IGNORECASE)  # those that have letters


@contextlib.contextmanager
def long_fields(limit: int) -> Iterator[None]:
    before = csv.field_size_limit(limit)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def _head(lines: Sequence[str], delimiter: str, quoted: bool) -> list[tuple[int, list[str]]]:
    """The first rows that are not blank, each with the number of the line that it ends on."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader, rows = csv.reader((line + "\n" for line in lines), delimiter=delimiter, quoting=quoting), []
    with contextlib.suppress(csv.Error):  # Reading the rows reports it, with its line.
        for row in itertools.islice(itertools.filterfalse(blank, reader), HEAD_ROWS):
            rows.append((reader.line_num, row))
    return rows


def _first_lines(text: Text) -> list[str]:
    """Enough to hold a header and some rows, and no more than a megabyte once that many are there."""
    lines, size = [], 0
    for line in itertools.islice(text.lines(), 20 * HEAD_ROWS):
        lines.append(line)
        if (size := size + len(line)) > 1 << 20 and len(lines) > 4:
            break
    return lines


def is_lone_text(cells: Sequence[str]) -> bool:
    """Whether only the first cell is filled, with words. A spreadsheet pads a title so."""
    return blank(cells[1:]) and any(map(str.isalpha, cells[0])) and not _NUMBER.fullmatch(cells[0].strip())


def _lines_above_rows(lines: Sequence[str], head: Sequence[tuple[int, list[str]]], names: Sequence[str]) -> int:
    """How many lines hold a title that an empty row sets off, or a header that repeats `names`."""

    def fits(row: Sequence[str]) -> bool:
        return len(row) >= len(names) and blank(row[len(names) :]) and not is_lone_text(row)

    def has_gap_below(number: int) -> bool:
        return number < len(lines) and not lines[number].strip(DELIMITERS + " ")

    title = 0
    for at, (number, row) in enumerate(head[: TITLE_ROWS + 1]):
        if list(map(folded, row)) == list(map(folded, names)):
            return number
        if fits(row) or len(names) == 1:
            is_set_off = at and has_gap_below(title) and not has_gap_below(number)
            return title if is_set_off and all(fits(below) for _, below in head[at:]) else 0
        title = number
    return 0


def find_layout(
    text: Text, wanted: Sequence[str], names: Sequence[str] | None, delimiters: str, quoted: bool
) -> tuple[str, int, list[str]]:
    """Which of `delimiters` it has, the last line of its header or title or else 0, and the columns' names."""
    lines = _first_lines(text)
    options: list[tuple[tuple[int, ...], str, int, list[str]]] = []
    complaints = []
    # On a tie the earlier wins: text and decimals are full of commas.
    for delimiter in delimiters:
        head = _head(lines, delimiter, quoted)
        if not any(line.strip(DELIMITERS + " ") for line in lines) or not head:
            return delimiters[-1], 0, list(names or wanted)
        widths, filled = [len(row) for _, row in head], [sum(map(bool, row)) for _, row in head]
        if names:
            # Where any spacing divides, each line fits, and so only the first can be told from a row.
            above = _lines_above_rows(lines, head[:1] if delimiter == " " else head, names)
            options.append(((widths.count(len(names)),), delimiter, above, list(names)))
            continue
        for at, (number, row) in enumerate(head):
            # What stands above a header is a title: narrower than it, or set off by a blank line.
            if (
                at
                and max(filled[:at]) >= filled[at]
                and (at > TITLE_ROWS or head[at - 1][0] == number - 1 or lines[number - 2].strip(DELIMITERS + " "))
            ):
                continue
            try:
                find_columns(wanted, row)
            except BadData as bad:
                complaints.append(((min(len(row), 2), widths.count(len(row)), filled[at], -at), bad))
                continue
            # A title may equal a column's name. The header is then the wider row that those below fit.
            fit = widths[at + 1 :].count(len(row)) * 2 >= len(head) - at - 1
            options.append(((fit, filled[at] > 1, -at), delimiter, number, row))
    if not options:
        raise max(complaints, key=lambda complaint: complaint[0])[1]
    return max(options, key=lambda option: option[0])[1:]


def is_numeric(cell: str) -> bool:
    """Whether it looks like a number, however that is punctuated."""
    return bool(_NUMBER.fullmatch(cell.strip()) or re.fullmatch(r"[-+]?\d[\d.,]*", cell.strip()))


def holds_only_floats(rows: Sequence[Sequence[str]]) -> bool:
    """Whether each column of these first rows has numbers, of which some are not whole."""
    columns = [[cell for cell in cells if cell.strip()] for cells in zip(*rows, strict=True)]
    return bool(columns) and all(
        all(map(is_numeric, cells)) and not all(cell.strip("+- ").isdigit() for cell in cells) for cells in columns
    )


def _title_rows(head: Sequence[tuple[int, list[str]]]) -> int:
    """How many of these rows, which are equally wide, stand above the header."""
    filled = [sum(map(bool, row)) for _, row in head]
    has_number = [any(map(is_numeric, row)) for _, row in head]
    for at in range(1, min(TITLE_ROWS + 2, len(head) - 1)):
        is_fuller = all("" in row[1:] for _, row in head[:at]) and filled[at] > max(filled[:at])
        is_set_off = has_number[0] and head[at][0] > head[at - 1][0] + 1
        if (is_fuller or is_set_off) and has_number[at + 1] and not has_number[at]:
            return at
    if (
        len(head) > 1 and len(head[0][1]) == 2 and not head[0][1][0] and has_number[1]
    ):  # pandas leaves its index without a name.
        return 0
    return next((at for at, (_, row) in enumerate(head) if filled[at] >= min(2, len(row))), len(head))


def guess_layout(text: Text, delimiters: str, quoted: bool) -> tuple[list[str], list[list[str]]]:
    """The likely header and the first rows, when no column is known."""
    lines = _first_lines(text)
    heads = [_head(lines, mark, quoted) for mark in delimiters]
    # The right delimiter gives many rows of one width, and a title has fewer cells.
    shapes = [Counter(len(row) for _, row in head if len(row) > 1).most_common(1) or [(1, 0)] for head in heads]
    best = max(range(len(heads)), key=lambda at: shapes[at][0][1])
    head = [(number, row) for number, row in heads[best] if len(row) == shapes[best][0][0]]
    rows = [row for _, row in head[_title_rows(head) :]]
    return (rows[0], rows[1:]) if rows else ([], [])
