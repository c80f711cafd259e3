"""Text with no header: a row on each line, or a token on each line as in CoNLL."""

from __future__ import annotations

import functools
import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from raydata_loaders.errors import BadData
from raydata_loaders.formats.delimited import Delimited
from raydata_loaders.formats.dialect import ending_of
from raydata_loaders.formats.names import folded
from raydata_loaders.formats.rows import HEAD_ROWS, Format, RecordBlock, RecordColumns, Row, Wanted, in_blocks

_CONLL_U = ("id", "text", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_TITLE_LINES = 2
_OBJECT = re.compile(r'\s*\{\s*".*\}\s*')
_ID = re.compile(r"(?=\S*\d)(\w[\w.]*[-_][\w.-]+|[A-Za-z]+\d{3}\w*)(\s|$)")


def _is_conll(lines: Sequence[str]) -> bool:
    """Runs of lines with the same few fields, the last of which is a tag or a blank."""
    rows = [line.split("\t" if "\t" in line else None) for line in lines if line.strip() and line[0] != "#"]
    tags = sum(bool(re.fullmatch(r"[O_]|[BIES]-\S+|\w+=\S+", row[-1])) for row in rows)
    return len(rows) > 2 and len(set(map(len, rows))) == 1 and len(rows[0]) > 1 and tags == len(rows)


def _is_header(lines: Sequence[str], column: str, is_top: bool) -> bool:
    """Whether the first line names `column`. Further down in a file, the other lines must have its fields too."""
    for mark in ",;|\t":
        header = [folded(cell.strip('" ')) for cell in lines[0].split(mark)]
        fits = len(lines) > 1 and all(line.count(mark) >= len(header) - 1 for line in lines)
        if len(header) > 1 and folded(column) in header and (is_top or fits):
            return True
    return False


def _other_form(name: str, lines: Sequence[str], column: str) -> tuple[str, str] | None:
    """What these first lines of plain text look like instead, and the keywords that would read that."""
    if 2 * sum(bool(_OBJECT.fullmatch(line)) for line in lines) > len(lines):
        return "JSON Lines", 'format="jsonl"'
    if ending_of(name).startswith(".conll") or _is_conll(lines):
        return "CoNLL, with a token on each line", 'format="conll"'
    if any(_is_header(lines[at : at + 3], column, at == 0) for at in range(min(len(lines), _TITLE_LINES + 1))):
        return "a table with a header", 'format="csv"'
    lines = lines[_TITLE_LINES:] if len(lines) > 4 * _TITLE_LINES else lines
    for mark in "|\t":
        if len(lines) > 1 and len({line.count(mark) for line in lines}) == 1 and mark in lines[0].strip():
            return f"a table of {lines[0].count(mark) + 1} columns", f"delimiter={mark!r} and names= for its columns"
    ids = {found[1] for found in map(_ID.match, lines) if found}
    if len(ids) == len(lines) > (0 if name.endswith(".trans.txt") else 1):
        return "transcripts that start with an id", 'delimiter=" " and names=["utterance", "text"]'
    return None


class PlainText(Delimited):
    """Each line is a row of one column. Spreadsheets save tables as .txt too, so it can also be one of those."""

    @functools.cached_property
    def _head(self) -> list[str]:
        return list(itertools.islice(filter(str.strip, self.text.lines()), HEAD_ROWS))

    def _is_table(self, wanted: Sequence[str]) -> bool:
        if self.dialect.delimiter or self.dialect.quoting or len(self.dialect.names or ()) > 1 or len(wanted) > 1:
            return True
        cells = self._head[0].strip().split("\t") if self._head else []
        return len(cells) > 1 and folded(wanted[0]) in map(folded, cells)

    def columns(self) -> list[str]:
        return super().columns() if self.dialect.names or self._is_table(["text"]) else ["text"]

    def blocks(self, wanted: Wanted, start: int, stop: int) -> Iterator[RecordBlock]:
        if not wanted.required or self._is_table(wanted.required):
            yield from super().blocks(wanted, start, stop)
            return
        name = posixpath.basename(self.file.name).lower()
        other = None if self.dialect.format else _other_form(name, self._head, wanted.required[0])
        if other and start == 0:
            problem = f"its name says plain text, but it looks like {other[0]}"
            self.notice("not_plain_text", problem, f'Pass {other[1]}, or format="txt" if it is plain text')
        self.text.strays = 0
        for run in self.text.runs(start, stop):
            lines = run.split("\n")
            kept = np.fromiter(map(bool, map(str.strip, lines)), bool, len(lines))
            self.counts["blank_lines"] += int(np.count_nonzero(~kept))
            column = pa.array(lines, pa.string()).filter(kept)
            arrays = [column, *(pa.nulls(len(column)) for _ in wanted.optional)]
            batch = RecordColumns(self.count + 1 + np.flatnonzero(kept), pa.record_batch(arrays, names=wanted.names))
            self.count += len(lines)
            yield RecordBlock.of(batch)
        self.asks_about_strays()


class Conll(Format):
    """A row is a sentence, which a blank line ends. Each column is a list, with a field of each of its lines."""

    typed = True

    def _sentences(self) -> Iterator[tuple[int, list[list[str]]]]:
        first, tokens = 0, list[list[str]]()
        for number, line in itertools.chain(self.numbered(self.text.lines()), [(0, "")]):
            fields = line.split(self.dialect.delimiter or ("\t" if "\t" in line else None))
            if not line.strip():
                if tokens:
                    yield first, tokens
                tokens = []
            # CoNLL-U has comments above a sentence, and lines for ranges of words and for elided ones.
            elif not (
                fields[0] == "-DOCSTART-"
                or (not tokens and re.match(r"# *(\w+( \w+)? *=|newdoc|newpar)", line))
                or (len(fields) == len(_CONLL_U) and re.fullmatch(r"\d+[-.]\d+", fields[0]))
            ):
                first = first if tokens else number
                tokens.append(fields)
                self.limits.check("line_length", 16 * len(tokens), "the length of a sentence")

    def columns(self) -> list[str]:
        width = next((len(tokens[0]) for _, tokens in self._sentences()), 1)
        numbered = ["text", *(f"column{at}" for at in range(2, width + 1))]
        return list(self.dialect.names or (_CONLL_U if width == len(_CONLL_U) else numbered))

    def blocks(self, wanted: Wanted, start: int, stop: int) -> Iterator[RecordBlock]:
        header = self.columns()
        places = wanted.places(header)

        def rows() -> Iterator[Row]:
            for number, tokens in self._sentences():
                if odd := [fields for fields in tokens if len(fields) != len(header)]:
                    problem = f"its line {' '.join(odd[0])!r:.60} has {len(odd[0])} fields, not {len(header)}"
                    yield number, BadData(problem, "Mend the line, or name each field with names=")
                else:
                    yield number, [None if at is None else [fields[at] for fields in tokens] for at in places]

        return in_blocks(rows(), wanted.names, strings=False)
