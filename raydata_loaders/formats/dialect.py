"""Which format a file has, and what the user can say about how to read it."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

from raydata_loaders.errors import LoaderError
from raydata_loaders.files import compression
from raydata_loaders.files.text import codec_name
from raydata_loaders.formats.names import in_order
from raydata_loaders.options import check_choice, keywords_of, strings

_TEXT = {".txt": "txt", ".tsv": "tsv", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
_BINARY = {".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow"}
_PACKED = (*compression.ENDINGS, ".zip")  # An archive is listed so that it is refused by name, not passed over.
EXTENSIONS = (*_TEXT, *_BINARY, *(ending + packing for ending in _TEXT for packing in _PACKED))

_ARROW_PIECES = 8  # An Arrow stream has no index, so each piece reads through those before it.


def ending_of(name: str) -> str:
    """The ending below that of any compression: ".csv" for "a.CSV.gz"."""
    stem, ending = posixpath.splitext(name.lower())
    return posixpath.splitext(stem)[1] if ending in _PACKED else ending


class DialectKeywords(TypedDict, total=False):
    """The fields of `Dialect`, for the signatures of the recipes that read text files."""

    names: Sequence[str] | None
    encoding: str | None
    delimiter: str | None
    quoting: bool | None
    format: str | None
    stray_cr: str | None


@dataclass(frozen=True)
class Dialect:
    """How to read text files and tables. Its fields are the user's keywords, and None leaves one to the file.

    `names` stands in for a header, `quoting` says whether quotation marks wrap fields, `format` overrules the
    ending of a text file, and `stray_cr` says what a lone CR means among lines that end in LF.
    """

    names: Sequence[str] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    format: str | None = None
    stray_cr: str | None = None

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> Dialect:
        """From those of a recipe's keywords that are its fields."""
        return cls(**keywords_of(DialectKeywords, keywords))

    def __post_init__(self) -> None:
        if not isinstance(self.names, str):
            in_order("names", self.names)
        object.__setattr__(self, "names", strings("names", self.names) if self.names else None)
        object.__setattr__(self, "encoding", codec_name(self.encoding) if self.encoding else None)
        check_choice("quoting", self.quoting, (None, True, False))
        check_choice("format", self.format, (None, "txt", "csv", "tsv", "jsonl", "conll"))
        check_choice("stray_cr", self.stray_cr, (None, "space", "newline"))
        mark = self.delimiter
        if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n'):
            raise LoaderError(f'delimiter={mark!r} cannot separate fields. Pass one character, such as "|" or "\\t".')

    def options(self) -> dict[str, Any]:
        """For `Scanner.options`: JSON-able, and without what was left open."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return given | ({"names": list(self.names)} if self.names else {})

    def format_of(self, name: str) -> str:
        """One of `format`'s values, "json", "parquet" or "arrow". An unknown ending means plain text."""
        ending = ending_of(name)
        return _BINARY.get(ending) or self.format or _TEXT.get(ending, "txt")

    @property
    def for_stray_cr(self) -> str:
        """The character that takes its place."""
        return " " if self.stray_cr == "space" else "\n"

    def quoted(self, name: str) -> bool:
        """By the name alone. The rows of a file with tabs or bars may show otherwise."""
        return self.format_of(name) == "csv" if self.quoting is None else self.quoting

    def pieces(self, name: str, size: int, piece_bytes: int) -> list[tuple[int, int]]:
        """For `Scanner.pieces`: ranges of a file that can be read apart from each other."""
        kind = self.format_of(name)
        spans_lines = kind in ("json", "conll") or (kind in ("txt", "tsv", "csv") and self.quoted(name))
        if spans_lines or name.lower().endswith(_PACKED) or size <= piece_bytes:
            return [(0, size)]
        step = max(piece_bytes, -(-size // _ARROW_PIECES)) if kind == "arrow" else piece_bytes
        return [(start, min(size, start + step)) for start in range(0, size, step)]
