"""What is known of a table's columns, and how the knowledge of two stretches of rows is joined."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from raydata_loaders.columns.numerals import dtype_of
from raydata_loaders.errors import BadData

NUMBER, ARRAY, TEXT, BYTES, NESTED, NULL = "number", "array", "text", "bytes", "nested", "null"

# Columns of our own: a row's single numbers side by side, its number in its file, its key's hash, and what sorts it.
NUMBERS, ROW, KEY, ORDER = "#numbers", "#row", "#key", "#order"

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
WHOLE = "whole"  # the unit of Arrow's decimals with no decimal places. They are float64 unless that would round one.

_NAMES = {TEXT: "text", BYTES: "bytes", NESTED: "nested values", NULL: "only nulls"}


def batch_key(column: str) -> str:
    """Every batch has `id` and `valid`, so a column of such a name gets an underscore."""
    return f"{column}_" if column in ("id", "valid") else column


@dataclass(frozen=True)
class Field:
    """One column. A row of an array is `[length, *item]`, with a length from `shortest` to `longest`.

    A `declared` length is part of the file's type, and so may not vary. A `loose` column comes from text, where 1 and
    1.0 are alike. In a CSV file `spellings` has the kinds of cell that it holds, until all files have been seen.
    Times count a `unit`, and none of them is beyond `seconds`.
    """

    name: str
    kind: str
    dtype: str = ""  # of a number, or of an array with any values
    item: tuple[int, ...] = ()
    shortest: int = 0
    longest: int = 0
    nulls: int = 0
    first_null: int = 0  # a row among those that the field describes
    declared: bool = False
    loose: bool = False
    spellings: tuple[str, ...] | None = None
    unit: str = ""
    seconds: int = 0

    @property
    def key(self) -> str:
        """Its name in a batch and in a shard."""
        return batch_key(self.name)

    @property
    def is_time(self) -> bool:
        return self.unit in PER_SECOND

    @property
    def varies(self) -> bool:
        return self.kind == ARRAY and self.shortest != self.longest

    @property
    def ragged(self) -> bool:
        """Whether its rows are stored with a length each."""
        if self.kind == ARRAY:
            return self.varies or self.nulls > 0 or not (self.longest or self.declared)
        return self.kind in (TEXT, BYTES, NESTED)

    @property
    def layout(self) -> tuple[Any, ...]:
        """All that decides how it is stored."""
        return self.name, self.kind, self.dtype, self.item, None if self.ragged else self.longest

    def __str__(self) -> str:
        values = f"{self.dtype} times in {self.unit}" if self.is_time else self.dtype
        if self.kind != ARRAY:
            return _NAMES.get(self.kind, values)
        shape = ", ".join(map(str, ["*" if self.varies else self.longest, *self.item]))
        return f"{values} [{shape}]" if self.dtype else "empty lists"


ROW_FIELD = Field(ROW, NUMBER, "uint32")


class Schema(NamedTuple):
    """The columns of some `rows`."""

    rows: int
    fields: tuple[Field, ...]

    @property
    def layout(self) -> list[tuple[Any, ...]]:
        return sorted(field.layout for field in self.fields)

    def is_stored_as(self, whole: Schema) -> bool:
        """Whether these rows need no converting to be a part of `whole`."""
        units = {field.name: field.unit for field in whole.fields}
        return self.layout == whole.layout and all(units[field.name] in ("", field.unit) for field in self.fields)

    def dump(self) -> list[Any]:
        """JSON-able, without what has its default."""
        plain = asdict(Field("", ""))
        return [self.rows, [{k: v for k, v in asdict(f).items() if v != plain[k] or k == "name"} for f in self.fields]]

    @classmethod
    def parse(cls, saved: Sequence[Any]) -> Schema:
        def field(values: Mapping[str, Any]) -> Field:
            tuples: dict[str, Any] = {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
            return Field(**{**values, **tuples})

        return cls(saved[0], tuple(map(field, saved[1])))


def check_names(names: Sequence[str]) -> None:
    seen = {NUMBERS, ROW, KEY, ORDER}
    for name in names:
        if batch_key(name) in seen:
            raise BadData(f"the name of the column {name!r} is taken", "Rename it")
        seen.add(batch_key(name))


def settled(field: Field) -> Field:
    """A column of CSV as the numbers that all of its cells spell, or else as the text that it is."""
    dtype = dtype_of(set(field.spellings or ())) if field.kind == TEXT else None
    return replace(field, kind=NUMBER, dtype=dtype, spellings=None) if dtype else field


def _common_unit(one: Field, other: Field) -> str:
    """Of two units of time the finer, or else the finest in which all of the times fit int64."""
    if one.unit == other.unit or not one.is_time:
        return one.unit if one.unit == other.unit else ""
    most = min(max(PER_SECOND[one.unit], PER_SECOND[other.unit]), (1 << 63) // max(one.seconds, other.seconds, 1))
    return next((unit for unit in reversed(PER_SECOND) if PER_SECOND[unit] <= most), "s")


def _common(one: Field, other: Field) -> Field | None:
    """The type that holds both, if there is one."""
    if NULL in (one.kind, other.kind):
        return other if one.kind == NULL else one
    if one.spellings is not None and other.spellings is not None:
        return replace(one, spellings=tuple(sorted({*one.spellings, *other.spellings})))
    if one.kind != other.kind:
        one, other = settled(one), settled(other)
    for empty, full in ((one, other), (other, one)):
        if (
            empty.kind == ARRAY
            and not empty.dtype
            and (full.kind == NESTED or full.kind == ARRAY and not full.declared)
        ):
            return replace(full, shortest=0)
    is_whole = one.unit == other.unit == WHOLE
    promoted = (one.loose or other.loose or is_whole) and {one.dtype, other.dtype} == {"int64", "float64"}
    is_alike = (one.kind, one.item, one.is_time) == (other.kind, other.item, other.is_time)
    if not (is_alike and (one.dtype == other.dtype or promoted)):
        return None
    joined = replace(
        one,
        dtype=("int64" if is_whole else "float64") if promoted else one.dtype,
        unit=_common_unit(one, other),
        seconds=max(one.seconds, other.seconds),
        shortest=min(one.shortest, other.shortest),
        longest=max(one.longest, other.longest),
        declared=one.declared or other.declared,
        spellings=None,
    )
    return None if joined.declared and joined.varies else joined


def _absent(name: str, rows: int, present: Field, beside: Iterable[str]) -> Field:
    """Records of JSON may lack any key, and a struct any of its fields. A null struct shows none of them."""
    inner = present.kind == NULL and any(other.startswith(f"{name}.") for other in beside)
    if not (present.loose or "." in name or inner):
        raise BadData(f"the column {name!r} is in some rows and not in others", "Give all of them the same columns")
    return Field(name, NULL, nulls=rows)


def join(first: Schema, then: Schema) -> Schema:
    """Of the rows of `first`, followed by those of `then`."""
    ones, others = ({field.name: field for field in schema.fields} for schema in (first, then))
    fields = []
    for name in {**ones, **others}:
        one = ones.get(name) or _absent(name, first.rows, others[name], ones)
        other = others.get(name) or _absent(name, then.rows, one, others)
        if (common := _common(one, other)) is None:
            problem = f"the column {name!r} has {settled(other)} in some rows and {settled(one)} in others"
            raise BadData(problem, "Give it one type")
        first_null = one.first_null if one.nulls else first.rows + other.first_null if other.nulls else 0
        fields.append(replace(common, nulls=one.nulls + other.nulls, first_null=first_null))
    return Schema(first.rows + then.rows, tuple(fields))


def join_all(schemas: Iterable[Schema]) -> Schema:
    return functools.reduce(join, schemas)


def finished(schema: Schema) -> Schema:
    """Once all rows have been seen."""
    names = [field.name for field in schema.fields]
    fields = [
        replace(field, dtype="int64") if field.kind == ARRAY and not field.dtype else settled(field)
        for field in schema.fields
        if not (field.kind == NULL and any(name.startswith(f"{field.name}.") for name in names))
    ]
    return Schema(schema.rows, tuple(fields))


def dense(name: str, dtype: str, shape: Sequence[int]) -> Field:
    """A column whose rows all have `shape`."""
    return (
        Field(name, ARRAY, dtype, tuple(shape[1:]), shape[0], shape[0], declared=True)
        if shape
        else Field(name, NUMBER, dtype)
    )
