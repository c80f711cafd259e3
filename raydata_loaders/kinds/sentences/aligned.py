"""Aligned files, such as the two sides of a translation: line k of each is a column of row k."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from raydata_loaders.errors import BadData
from raydata_loaders.files.listing import File
from raydata_loaders.files.parsers import refuse_stand_ins
from raydata_loaders.files.text import Text
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.formats.rows import RecordBlock, Row, in_blocks
from raydata_loaders.options import Limits


def _lines(file: File, dialect: Dialect, limits: Limits) -> Iterator[str]:
    try:
        refuse_stand_ins(file)
        yield from Text(file, dialect.encoding, limits, "\n" if dialect.stray_cr == "newline" else " ").lines()
    except BadData as bad:
        raise BadData(f"in {file.name}, {bad.problem}", bad.fix) from None


def aligned_blocks(files: Mapping[str, File], dialect: Dialect, limits: Limits) -> Iterator[RecordBlock]:
    """A line that is blank in only some files is an empty value, so that the rows below it still line up."""

    def rows() -> Iterator[Row]:
        sides = [_lines(file, dialect, limits) for file in files.values()]
        for number, lines in enumerate(itertools.zip_longest(*sides), 1):
            if not any(line and not line.isspace() for line in lines):
                continue
            if None in lines:
                names = [file.name for file in files.values()]
                longer = next(name for name, line in zip(names, lines, strict=True) if line and line.strip())
                problem = f"{longer} has a line {number:,}, and {names[lines.index(None)]} ends before that"
                raise BadData(problem, "Give aligned files the same number of lines")
            yield number, lines

    return in_blocks(rows(), list(files), strings=True)
