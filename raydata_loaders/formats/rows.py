"""What every format's reader gives: blocks of rows, as Python values or as Arrow columns."""

from __future__ import annotations

import abc
import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from raydata_loaders.errors import BadData
from raydata_loaders.files.listing import File
from raydata_loaders.files.text import Text
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.formats.names import find_column, find_columns
from raydata_loaders.options import Limits

T = TypeVar("T")

HEAD_ROWS = 30  # A header, or the keys of records, are looked for this far down.
_BLOCK_ROWS = 8192
_BLOCK_CHARACTERS = 1 << 20

# A row's number, and its values or what is wrong with it.
Row = tuple[int, "Sequence[Any] | BadData"]
Reject = Callable[[int, BadData], None]


class Notify(Protocol):
    def __call__(self, kind: str, problem: str, fix: str, row: int | None = None, cases: int = 1) -> None: ...


class Wanted(NamedTuple):
    """The columns to read, and those that a file or a record may lack, which are then null."""

    required: Sequence[str]
    optional: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [*self.required, *self.optional]

    def places(self, header: Sequence[str]) -> list[int | None]:
        return [*find_columns(self.required, header), *(find_column(name, header) for name in self.optional)]


def without_times(kind: pa.DataType, instead: pa.DataType | None = None) -> pa.DataType:
    """Each type of time in it, however deep, is replaced with `instead`, or else with integers of its width."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(without_times(field.type, instead)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(without_times(kind.value_type, instead))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(without_times(kind.value_type, instead), kind.list_size)
    return (instead or pa.type_for_alias(f"int{kind.bit_width}")) if pa.types.is_temporal(kind) else kind


def python_values(column: pa.Array) -> list[Any]:
    """Times that Python's own types cannot hold, such as those after the year 9999, count their unit."""
    try:
        return column.to_pylist()
    except (OverflowError, ValueError):
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        return column.view(without_times(column.type)).to_pylist()


class RecordColumns(NamedTuple):
    """Good rows: their `[N]` int64 numbers, and their columns under the names that were asked for."""

    numbers: np.ndarray
    columns: pa.RecordBatch

    def rows(self) -> Iterator[Row]:
        values = zip(*map(python_values, self.columns.columns), strict=True)
        return zip(self.numbers.tolist(), values, strict=False)


class RecordBlock(NamedTuple):
    """The same rows in two forms. `batch()` is None if they need a closer look, as when one is bad."""

    rows: Callable[[], Iterable[Row]]
    batch: Callable[[], RecordColumns | None]

    @classmethod
    def of(cls, batch: RecordColumns) -> RecordBlock:
        return cls(batch.rows, lambda: batch)


class Format(abc.ABC):
    """One file's reader. After `blocks`, `count` is how many row numbers its range spans."""

    typed = False  # whether values are more than strings

    def __init__(self, file: File, dialect: Dialect, limits: Limits, notice: Notify) -> None:
        self.file, self.dialect, self.limits, self.notice = file, dialect, limits, notice
        self.count = 0
        self.counts = Counter[str]()

    @functools.cached_property
    def text(self) -> Text:
        return Text(self.file, self.dialect.encoding, self.limits, self.dialect.for_stray_cr)

    def numbered(self, items: Iterable[T]) -> Iterator[tuple[int, T]]:
        for self.count, item in enumerate(items, 1):
            yield self.count, item

    def asks_about_strays(self) -> bool:
        """Give a notice if a stray CR has been read, and the user has not said what it means."""
        if not self.text.strays or self.dialect.stray_cr:
            return False
        problem = "among lines that end in LF, it has a lone carriage return (CR), which may or may not end a row"
        fix = 'Pass stray_cr="space" if it lies inside a row, or stray_cr="newline" if it ends one'
        self.notice("stray_line_ends", problem, fix, cases=self.text.strays)
        return True

    @abc.abstractmethod
    def columns(self) -> list[str]: ...

    def keys(self, start: int, stop: int) -> Iterable[str]:
        """In a format whose records each have keys of their own, those of all records in a range."""
        return ()

    @abc.abstractmethod
    def blocks(self, wanted: Wanted, start: int, stop: int) -> Iterator[RecordBlock]: ...


def in_blocks(rows: Iterable[Row], names: Sequence[str], strings: bool) -> Iterator[RecordBlock]:
    """Rows that Python has parsed, as blocks. Only `strings` make a batch with no closer look."""

    def block(taken: list[Row]) -> RecordBlock:
        def batch() -> RecordColumns | None:
            numbers, values = zip(*taken, strict=True)
            if not strings or any(isinstance(cells, BadData) for cells in values):
                return None
            arrays = [pa.array(column, pa.string()) for column in zip(*values, strict=True)]
            return RecordColumns(np.array(numbers, np.int64), pa.record_batch(arrays, names=names))

        return RecordBlock(lambda: taken, batch)

    taken, size = list[Row](), 0
    for row in rows:
        taken.append(row)
        size += 0 if isinstance(row[1], BadData) else sum(map(operator.length_hint, row[1]))
        if len(taken) >= _BLOCK_ROWS or size >= _BLOCK_CHARACTERS:
            yield block(taken)
            taken, size = [], 0
    if taken:
        yield block(taken)


_UNFIT = (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError, UnicodeError)


def _misfits(name: str, values: Sequence[Any]) -> dict[int, BadData]:
    """By place, the values that Arrow cannot hold, or not in one column with most of the others."""
    if set(map(type, values)) - {type(None)} in ({str}, {int}, {float}, {bool}):
        with contextlib.suppress(*_UNFIT):
            pa.array(values)
            return {}
    bad, types = {}, {}
    for at, value in enumerate(values):
        try:
            types[at] = pa.scalar(value).type
        except _UNFIT:
            bad[at] = BadData(f"{name} is {value!a:.40}, which mixes types or is no valid text or number", "Mend it")
    common, unfit = pa.schema({name: pa.null()}), set()
    for kind, _ in Counter(types.values()).most_common():
        try:
            common = pa.unify_schemas([common, pa.schema({name: kind})], promote_options="permissive")
        except _UNFIT:
            unfit.add(kind)
    for at, kind in types.items():
        if kind in unfit:
            problem = f"{name} is {values[at]!r:.40}, and in the rows around it is {common.types[0]}"
            bad[at] = BadData(problem, "Give the column one type")
    return bad


def good_rows(rows: Iterable[Row], names: Sequence[str], reject: Reject) -> RecordColumns | None:
    """The rows that fit together as a batch, if there are any. `reject` gets the others, in order."""
    taken: list[tuple[int, Any]] = list(rows)
    good = [row for row in taken if not isinstance(row[1], BadData)]
    bad = {number: values for number, values in taken if isinstance(values, BadData)}
    for place, name in enumerate(names):
        bad |= {good[at][0]: why for at, why in _misfits(name, [values[place] for _, values in good]).items()}
    for number in sorted(bad):
        reject(number, bad[number])
    good = [row for row in good if row[0] not in bad]
    if not good:
        return None
    try:
        arrays = [pa.array([values[place] for _, values in good]) for place in range(len(names))]
    except _UNFIT as error:  # such as integers beside decimals that are too large to be decimals themselves
        raise BadData(f"its values do not fit one type ({error})", "Give each column one type") from None
    return RecordColumns(np.array([number for number, _ in good], np.int64), pa.record_batch(arrays, names=names))
