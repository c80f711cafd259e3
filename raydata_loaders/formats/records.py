"""The rows of a text file or table, whatever its format. This is the module for sources to call.

    records = Records(piece.file, dialect, out.limits, out.notice)
    for numbers, columns in records.batches(["text"], out.reject, piece.start, piece.stop):
        ...
    return Found(samples, info, records.counts, records.count)

A scanner of tables also uses `dialect.EXTENSIONS` and `Dialect.pieces`.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from raydata_loaders.errors import BadData
from raydata_loaders.files.listing import STORE_MARK, File
from raydata_loaders.formats import tars
from raydata_loaders.formats.arrow_files import Ipc, Parquet
from raydata_loaders.formats.delimited import Delimited
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.formats.json_files import Json
from raydata_loaders.formats.names import find_column, folded
from raydata_loaders.formats.plain_text import Conll, PlainText
from raydata_loaders.formats.rows import (
    HEAD_ROWS,
    Format,
    Notify,
    RecordBlock,
    RecordColumns,
    Reject,
    Row,
    Wanted,
    good_rows,
)
from raydata_loaders.options import Limits

_MOST_LATE_KEYS = 4096
_FORMATS: dict[str, type[Format]] = {
    "txt": PlainText,
    "conll": Conll,
    "csv": Delimited,
    "tsv": Delimited,
    "json": Json,
    "jsonl": Json,
    "parquet": Parquet,
    "arrow": Ipc,
}


def counted_in(name: str) -> str:
    """What a row's number counts in this file."""
    if name.lower().endswith(tars.ENDINGS):
        return "sample"
    return "record" if name == STORE_MARK or Dialect().format_of(name) in ("json", "parquet", "arrow") else "line"


def _partitions(name: str) -> dict[str, int | str | None]:
    """The columns that Hive keeps in the names of folders, as in `lang=en/year=2024/part-0.parquet`."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in name.split("/")[:-1] if "=" in folder[1:])
    return {
        key: None
        if value == "__HIVE_DEFAULT_PARTITION__"
        else int(value)
        if re.fullmatch(r"-?[0-9]{1,18}", value)
        else value
        for key, value in pairs
    }


def quiet(*args: Any, **keywords: Any) -> None:
    pass


class Records:
    """One file's rows. Reading takes those that begin in a range of its bytes, and numbers them from 1.

    Names match in any case, and "a.b" is the field `b` of the column `a`. An `optional` column comes after the
    wanted ones, and is null where the file or a record lacks it. A bad file raises `BadData`. `notice` gets what is
    doubtful, and is usually `PartWriter.notice`.
    """

    def __init__(self, file: File, dialect: Dialect, limits: Limits, notice: Notify = quiet) -> None:
        if file.suffix == ".zip":
            raise BadData("it is a zip archive", "Unpack it, or use gzip or zstd")
        self._format = _FORMATS[dialect.format_of(file.name)](file, dialect, limits, notice)
        self._partitions = _partitions(file.name)
        self.typed = self._format.typed  # If not, each of the file's own values is a string.
        self.counts = self._format.counts  # After reading, what to add to the loader's counts.
        self.respelt: dict[str, str] = {}  # After `all_columns`, the late keys that it took for others, with those.

    @property
    def count(self) -> int:
        """After reading, how many row numbers the range spans."""
        return self._format.count

    @functools.cached_property
    def _own(self) -> list[str]:
        return self._format.columns()

    def columns(self) -> list[str]:
        """The names of the columns. In JSON they are the keys of the first records, and plain text has "text"."""
        return [*self._own, *(key for key in self._partitions if find_column(key, self._own) is None)]

    def all_columns(self, start: int, stop: int) -> list[str]:
        """`columns()`, and the keys that later records of JSON have in a range. Finding those takes a pass over it."""
        names = self.columns()
        exact = set(names)
        known = {folded(name): name for name in names}
        late: dict[str, None] = {}
        for key in self._format.keys(start, stop):
            if key in late or key in exact:
                continue
            if (name := known.get(folded(key))) is None:
                late[key] = None
            else:
                self.respelt[key] = name
            if len(late) > _MOST_LATE_KEYS:
                raise BadData(f"its records have more than {_MOST_LATE_KEYS:,} different keys", "Name some in columns=")
        return [*names, *late]

    def rows(
        self, wanted: Sequence[str], start: int = 0, stop: int | None = None, optional: Sequence[str] = ()
    ) -> Iterator[Row]:
        """Each row's number, with its Python values or else the `BadData` that says what is wrong with it."""
        for block in self.blocks(wanted, start, stop, optional):
            yield from block.rows()

    def batches(
        self,
        wanted: Sequence[str] | None,
        reject: Reject,
        start: int = 0,
        stop: int | None = None,
        optional: Sequence[str] = (),
    ) -> Iterator[RecordColumns]:
        """The good rows in Arrow, a few megabytes at most at a time. `wanted=None` means all of `columns()`.

        `reject` gets each bad row, and is usually `PartWriter.reject`. JSON has no schema, so its types can differ
        between batches: null, then int64, then double.
        """
        wanted = self.columns() if wanted is None else wanted
        for block in self.blocks(wanted, start, stop, optional):
            batch = block.batch() or good_rows(block.rows(), [*wanted, *optional], reject)
            if batch is not None and len(batch.numbers):
                yield batch

    def blocks(
        self, wanted: Sequence[str], start: int = 0, stop: int | None = None, optional: Sequence[str] = ()
    ) -> Iterator[RecordBlock]:
        """Rows in both forms, for a caller that has its own slow path."""
        names, keys, constants = [*wanted, *optional], list(self._partitions), {}
        for name in names:
            if (at := find_column(name, keys)) is not None and find_column(name, self._own) is None:
                constants[name] = self._partitions[keys[at]]
        stored = Wanted(*([name for name in group if name not in constants] for group in (wanted, optional)))
        if not stored.names:  # Something must be read, to count the rows.
            stored = Wanted(self._own[:1])
        self._format.count = 0
        for block in self._format.blocks(stored, start, self._format.file.size if stop is None else stop):
            yield _completed(block, stored.names, constants, names) if constants else block

    def peek(self) -> tuple[list[str], list[Sequence[Any]]]:
        """A table's likely header and its first rows, for guessing. Plain text has neither."""
        if isinstance(self._format, PlainText):
            return [], []
        if isinstance(self._format, Delimited):
            header, rows = self._format.head()
            return header, list(rows)
        head = itertools.islice(self.rows((), optional=self.columns()), HEAD_ROWS)
        return self.columns(), [values for _, values in head if not isinstance(values, BadData)]


def _completed(
    block: RecordBlock, stored: Sequence[str], constants: Mapping[str, Any], names: Sequence[str]
) -> RecordBlock:
    """`block`, whose columns are `stored`, with the columns `names`, of which some are `constants`."""

    def rows() -> Iterator[Row]:
        for number, values in block.rows():
            if not isinstance(values, BadData):
                cells = {**dict(zip(stored, values, strict=True)), **constants}
                values = [cells[name] for name in names]
            yield number, values

    def batch() -> RecordColumns | None:
        if (found := block.batch()) is None:
            return None
        columns = found.columns
        for name, value in constants.items():
            columns = columns.append_column(name, pa.repeat(value, columns.num_rows))
        return RecordColumns(found.numbers, columns.select(names))

    return RecordBlock(rows, batch)
