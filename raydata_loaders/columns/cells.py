"""Rows in one plain Arrow form, whatever types they came with, and the way to and from NumPy.

A number is its own type, text is a large string, and all else is large binary: bytes, an array's raw values, or the
JSON of nested values. So any rows can be cut, joined and reordered by copying bytes.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.arrays import bounds, carrier, computable
from raydata_loaders.columns import numerals
from raydata_loaders.columns.schema import ARRAY, NESTED, NULL, NUMBER, PER_SECOND, TEXT, Field, Schema, join_all
from raydata_loaders.errors import BadData


class Cells(NamedTuple):
    """One column. A ragged one has its `values` end to end, and a null is zeros, NaN or nothing."""

    values: np.ndarray
    lengths: np.ndarray | None = None
    nulls: np.ndarray | None = None


class Chunk(NamedTuple):
    """`table` has a column for each field, in their order."""

    schema: Schema
    table: pa.Table

    @classmethod
    def of(cls, columns: Sequence[tuple[Field, pa.Array]]) -> Chunk:
        """The fields' nulls are counted here."""
        fields = [
            replace(field, nulls=array.null_count, first_null=max(0, pc.index(array.is_null(), True).as_py()))
            if array.null_count
            else replace(field, nulls=0, first_null=0)
            for field, array in columns
        ]
        table = pa.table({field.name: array for field, array in columns})
        return cls(Schema(table.num_rows, tuple(fields)), table)


def _validity(nulls: np.ndarray | None) -> pa.Buffer | None:
    return None if nulls is None or not nulls.any() else pa.py_buffer(np.packbits(~nulls, bitorder="little"))


def _item(field: Field) -> tuple[np.dtype, tuple[int, ...]]:
    return (carrier(field.dtype or "uint8"), field.item) if field.kind == ARRAY else (np.dtype("uint8"), ())


def to_arrow(field: Field, cells: Cells) -> pa.Array:
    values, lengths, nulls = cells
    if field.kind == NULL:
        return pa.nulls(len(values))
    data = pa.py_buffer(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
    if field.kind == NUMBER and values.dtype.kind == "c":  # Arrow has no complex numbers.
        return pa.Array.from_buffers(pa.binary(values.itemsize), len(values), [_validity(nulls), data])
    if field.kind == NUMBER:
        return pa.array(values, mask=nulls)
    lengths = np.full(len(values), values.shape[1]) if lengths is None else lengths
    dtype, item = _item(field)
    offsets = pa.py_buffer(bounds(lengths) * (dtype.itemsize * math.prod(item)))
    kind = pa.large_string() if field.kind == TEXT else pa.large_binary()
    return pa.Array.from_buffers(kind, len(lengths), [_validity(nulls), offsets, data])


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def bytes_of(column: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Of large strings or binary: all bytes end to end, and how many each row has."""
    array = one_array(column)
    array = array.fill_null(pa.scalar(b"").cast(array.type)) if array.null_count else array
    _, offsets, data = array.buffers()
    edges = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], np.diff(edges)


def to_cells(field: Field, column: pa.Array | pa.ChunkedArray) -> Cells:
    array = one_array(column)
    nulls = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
    if field.kind == NULL:
        return Cells(np.zeros((len(array), 0), np.uint8), None, nulls)
    if field.kind == NUMBER:
        if pa.types.is_fixed_size_binary(array.type):
            return Cells(bytes_of(array.cast(pa.large_binary()))[0].view(field.dtype))
        # A null among decimals comes out as NaN.
        filled = (
            array
            if nulls is None or pa.types.is_floating(array.type)
            else array.fill_null(pa.scalar(0).cast(array.type))
        )
        return Cells(filled.to_numpy(zero_copy_only=False), None, nulls)
    (data, sizes), (dtype, item) = bytes_of(array), _item(field)
    if not field.ragged:
        return Cells(data.view(dtype).reshape(len(array), field.longest, *item))
    lengths = sizes // max(1, dtype.itemsize * math.prod(item))
    return Cells(data.view(dtype).reshape(int(lengths.sum()), *item), lengths, nulls)


def checked_bytes(cells: Cells, rows: int) -> list[memoryview]:
    """Its values, lengths and nulls. End to end, those of several chunks do not show where each chunk ends."""
    values, lengths, nulls = cells
    lengths = np.full(rows if values.ndim > 1 else 0, values.shape[1:2] or 0) if lengths is None else lengths
    arrays = np.ascontiguousarray(values), lengths.astype("<i8"), np.zeros(rows, bool) if nulls is None else nulls
    return [array.reshape(-1).view(np.uint8).data for array in arrays]


def arrow_type(field: Field) -> pa.DataType:
    if field.kind == NUMBER:
        return to_arrow(field, Cells(np.zeros(0, carrier(field.dtype)))).type
    return {NULL: pa.null(), TEXT: pa.large_string()}.get(field.kind, pa.large_binary())


def _in_unit(times: np.ndarray, field: Field, unit: str) -> np.ndarray:
    if PER_SECOND[unit] >= PER_SECOND[field.unit]:
        return times * (PER_SECOND[unit] // PER_SECOND[field.unit])
    coarser, rest = np.divmod(times, PER_SECOND[field.unit] // PER_SECOND[unit])
    if rest.any():
        problem = f"the column {field.name!r} has times in {field.unit}, and others too far away for that unit"
        raise BadData(problem, "Give it one unit")
    return coarser


def _converted(column: pa.ChunkedArray, field: Field, wanted: Field) -> pa.Array | pa.ChunkedArray:
    if field.kind == NULL:
        return pa.nulls(len(column), arrow_type(wanted))
    if (field.kind, wanted.kind) == (TEXT, NUMBER):
        return numerals.as_numbers(one_array(column), wanted.dtype)
    if (field.kind, wanted.kind) == (ARRAY, NESTED):  # All of its lists are empty.
        return pc.if_else(column.is_null(), None, pa.scalar(b"[]", pa.large_binary()))
    if field.unit != wanted.unit and field.is_time:
        cells = to_cells(field, column)
        return to_arrow(wanted, cells._replace(values=_in_unit(cells.values, field, wanted.unit)))
    if field.dtype in (wanted.dtype, ""):
        return column
    cells = to_cells(field, column)
    given = np.nan_to_num(cells.values) if field.kind == NUMBER else cells.values  # A null is marked apart.
    values = given.astype(wanted.dtype)
    if (values.astype(field.dtype) != given).any():
        raise BadData(f"the column {field.name!r} has decimals, and integers too large for them", "Give it one type")
    return to_arrow(wanted, cells._replace(values=values))


def conformed(chunk: Chunk, schema: Schema) -> Chunk:
    """With the columns and types of `schema`, which describes these rows among others."""
    have, count = {field.name: field for field in chunk.schema.fields}, chunk.table.num_rows
    return Chunk.of(
        [
            (wanted, _converted(chunk.table[wanted.name], have[wanted.name], wanted))
            if wanted.name in have
            else (wanted, pa.nulls(count, arrow_type(wanted)))
            for wanted in schema.fields
        ]
    )


def joined(chunks: Sequence[Chunk]) -> Chunk:
    schema = join_all(chunk.schema for chunk in chunks)
    return Chunk(schema, pa.concat_tables(conformed(chunk, schema).table for chunk in chunks))


def nested_lists(values: np.ndarray) -> pa.Array:
    """`[N, ...]` as N fixed-size lists, one inside the other."""
    array = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list | dict)


def _with_named_pairs(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_named_pairs(inner) for name, inner in value.items()}
    if not isinstance(value, list):
        return value
    if all(map(_is_pair, value)):
        return [{"key": key, "value": _with_named_pairs(inner)} for key, inner in value]
    return list(map(_with_named_pairs, value))


def _from_json(texts: pa.Array) -> pa.Array:
    """A map is stored as a list of pairs. Where keys and values differ in type, only structs can hold those."""
    values = [text and json.loads(text) for text in texts.to_pylist()]
    try:
        return pa.array(values)
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        return pa.array(list(map(_with_named_pairs, values)))


def for_people(field: Field, cells: Cells) -> pa.Array:
    """As any reader of Arrow would expect it: arrays are lists, and nested values are nested again."""
    values = computable(cells.values, field.dtype)
    if field.kind == NUMBER:
        return to_arrow(field, cells._replace(values=values))
    if field.kind == NESTED:
        return _from_json(to_arrow(field, cells))
    if field.kind != ARRAY:
        return to_arrow(field, cells)
    items = nested_lists(values.reshape(-1, *field.item))
    lengths = np.full(len(values), field.longest) if cells.lengths is None else cells.lengths
    mask = None if cells.nulls is None else pa.array(cells.nulls)
    return pa.LargeListArray.from_arrays(bounds(lengths), items, mask=mask)
