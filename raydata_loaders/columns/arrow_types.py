"""From any Arrow columns to a `Chunk`."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.arrays import bounds
from raydata_loaders.columns import numerals
from raydata_loaders.columns.cells import Cells, Chunk, one_array, to_arrow
from raydata_loaders.columns.schema import (
    ARRAY,
    BYTES,
    NESTED,
    NULL,
    NUMBER,
    PER_SECOND,
    TEXT,
    WHOLE,
    Field,
    check_names,
)
from raydata_loaders.errors import BadData

BFLOAT16 = {b"raydata_loaders:dtype": b"bfloat16"}  # A field's metadata, if its int16 are the bits of those.

_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def extension_of(kind: pa.DataType, metadata: Any) -> tuple[str, Any]:
    """The name and the parameters of its extension type. One that this process has not registered is only metadata."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return kind.extension_name, {"shape": kind.shape, "permutation": kind.permutation}
    if isinstance(kind, pa.BaseExtensionType):
        return kind.extension_name, getattr(kind, "shape", None)
    name, parameters = (metadata or {}).get(b"ARROW:extension:name", b"").decode(), None
    with contextlib.suppress(KeyError, ValueError, TypeError):
        parameters = json.loads(metadata[b"ARROW:extension:metadata"])
    return name, parameters


def _numbers(name: str, array: pa.Array) -> tuple[Field, pa.Array] | None:
    """None if they are no numbers. Times count their own unit."""
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    kind = array.type
    unit, seconds = "", 0
    if pa.types.is_decimal(kind):
        unit = "" if kind.scale else WHOLE
        wide = array.cast(pa.float64())
        try:
            array = array.cast(pa.int64()) if unit and _magnitude(wide) >= 1 << 53 else wide
        except pa.ArrowInvalid:
            problem = f"the column {name!r} has whole numbers that are too large for int64"
            raise BadData(problem, "Save it as text, or leave it out with columns=") from None
    elif pa.types.is_temporal(kind) and kind.bit_width <= 64:
        array = array.view(pa.int64() if kind.bit_width == 64 else pa.int32())
        if unit := getattr(kind, "unit", ""):
            seconds = -(-_magnitude(array) // PER_SECOND[unit])
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        return None
    dtype = array[:0].to_numpy(zero_copy_only=False).dtype.name
    return Field(name, NUMBER, dtype, unit=unit, seconds=seconds), array


def _magnitude(numbers: pa.Array) -> int:
    return int(max(abs(bound or 0) for bound in pc.min_max(numbers).as_py().values()))


def _uneven(name: str) -> BadData:
    problem = f"the rows of the column {name!r} differ in more than their first axis"
    return BadData(problem, "Pad, resize or flatten them, or leave the column out")


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def canonical(column: pa.Array) -> pa.Array:
    """The same values, with all strings as large strings and all lists as large lists."""
    if pa.types.is_dictionary(column.type):
        return canonical(column.dictionary_decode())
    if column.type in _TEXTS:
        return column.cast(pa.large_string())
    if isinstance(column.type, LISTS) and not pa.types.is_map(column.type):
        return pa.LargeListArray.from_arrays(
            bounds(_lengths(column)), canonical(column.flatten()), mask=column.is_null()
        )
    return column


def _innermost(kind: pa.DataType, axes: int = 24) -> pa.DataType:
    """NumPy allows only so many axes, so lists that lie deeper are not looked into, and count as plain JSON."""
    return _innermost(kind.value_type, axes - 1) if axes and isinstance(kind, LISTS) else kind


def _array(name: str, lists: pa.Array, item: tuple[int, ...] = (), declared: bool = False) -> tuple[Field, pa.Array]:
    """`lists` of numbers, or of lists. `item` is the shape of a tensor's rows, if they were flattened."""
    lengths, items, given = _lengths(lists) // max(1, math.prod(item)), lists.flatten(), item
    while isinstance(items.type, LISTS):
        sizes = np.unique(_lengths(items))
        if len(sizes) > 1 or items.null_count:
            raise _uneven(name)
        item, items = (*item, int(sizes.max(initial=0))), items.flatten()
    nulls = lists.is_null().to_numpy(zero_copy_only=False)
    number, numbers = _numbers(name, items) or (None, items)
    if nulls.all():
        return Field(name, NULL), pa.nulls(len(lists))
    if number is None or not len(numbers):
        return Field(name, ARRAY), to_arrow(Field(name, ARRAY), Cells(np.zeros(0, np.uint8), 0 * lengths, nulls))
    if numbers.null_count and not pa.types.is_floating(numbers.type):
        # Integers have no NaN, so a row with a null among them counts as null.
        holes = np.flatnonzero(numbers.is_null().to_numpy(zero_copy_only=False))
        nulls[np.searchsorted(bounds(lengths) * math.prod(item), holes, side="right") - 1] = True
        return _array(name, lists.take(pa.array(np.arange(len(lists)), mask=nulls)), given, declared)
    there = lengths[~nulls]
    field = replace(
        number, kind=ARRAY, item=item, shortest=int(there.min()), longest=int(there.max()), declared=declared
    )
    return field, to_arrow(field, Cells(numbers.to_numpy(zero_copy_only=False), lengths, nulls))


def _tensor(name: str, array: pa.Array, extension: str, parameters: Any) -> tuple[Field, pa.Array]:
    """Ray gives arrays that happen to be equally long the type of a fixed shape, so that declares nothing."""
    if extension == "ray.data.arrow_variable_shaped_tensor":
        shapes = pc.struct_field(array, "shape").drop_null()
        if len(axes := np.unique(_lengths(shapes))) > 1:
            raise _uneven(name)
        sizes = shapes.flatten().to_numpy().reshape(len(shapes), int(axes.max(initial=0)))
        inner = sizes[sizes[:, :1].any(axis=1), 1:]
        if (inner != inner[:1]).any():
            raise _uneven(name)
        return _array(name, pc.struct_field(array, "data"), tuple(inner[:1].ravel().tolist()))
    arrows = extension == "arrow.fixed_shape_tensor"
    if parameters is None:
        problem = f"the shape of the column {name!r} is pickled, as Ray 2.49 to 2.54 wrote it, and that could run code"
        raise BadData(problem, "Read the files with ray.data.read_parquet, and prepare that Dataset")
    if arrows and (order := parameters.get("permutation")) and order != sorted(order):
        raise BadData(f"the tensors of the column {name!r} are stored with their axes permuted", "Save them in C order")
    return _array(name, array, tuple((parameters["shape"] if arrows else parameters)[1:]), arrows)


def _nested(name: str, array: pa.Array) -> tuple[Field, pa.Array]:
    try:
        texts = [None if value is None else json.dumps(value).encode() for value in array.to_pylist()]
    except (TypeError, ValueError, OverflowError):
        problem = f"the column {name!r} has the type {array.type}, which is no number, array, text or plain JSON"
        raise BadData(problem, "Convert it, or leave it out") from None
    return Field(name, NESTED), pa.array(texts, pa.large_binary())


def _columns(name: str, array: pa.Array, metadata: Any) -> Iterator[tuple[Field, pa.Array]]:
    extension, parameters = extension_of(array.type, metadata)
    array = array.storage if isinstance(array.type, pa.BaseExtensionType) else array
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    kind = array.type
    if extension == "ray.data.arrow_pickled_object":
        raise BadData(
            f"the column {name!r} holds Python objects", "Turn them into numbers, arrays or strings, or drop it"
        )
    if array.null_count == len(array):
        yield Field(name, NULL), pa.nulls(len(array))
    elif extension == "arrow.fixed_shape_tensor" or (extension.startswith("ray.data.arrow_") and "tensor" in extension):
        yield _tensor(name, array, extension, parameters)
    elif pa.types.is_struct(kind):
        for inner, values in zip(kind, array.flatten(), strict=True):
            yield from _columns(f"{name}.{inner.name}", values, inner.metadata)
    elif numbers := _numbers(name, array):
        yield numbers
    elif kind in _TEXTS:
        yield Field(name, TEXT), array.cast(pa.large_string())
    elif kind in _BYTES or pa.types.is_fixed_size_binary(kind):
        yield Field(name, BYTES), array.cast(pa.large_binary())
    elif isinstance(kind, LISTS) and not pa.types.is_map(kind) and _holds_numbers(array):
        yield _array(name, array, declared=pa.types.is_fixed_size_list(kind))
    else:
        yield _nested(name, array)


def _holds_numbers(lists: pa.Array) -> bool:
    return not len(lists.flatten()) or _numbers("", pa.nulls(0, _innermost(lists.type))) is not None


def chunk_of(rows: pa.Table | pa.RecordBatch, loose: bool = False, spelt: bool = False) -> Chunk:
    """`loose` rows come from a text file, and in `spelt` ones every value is a string."""
    found = []
    for about, column in zip(rows.schema, rows.columns, strict=True):
        array = one_array(column)
        spelling_matters = spelt and array.type in _TEXTS
        for field, values in _columns(
            about.name, numerals.without_blanks(array) if spelling_matters else array, about.metadata
        ):
            if spelling_matters and field.kind == TEXT:
                field = replace(field, spellings=numerals.spellings(values))
            if about.metadata == BFLOAT16 and field.dtype == "int16":
                field = replace(field, dtype="bfloat16")
            found.append((replace(field, loose=loose), values))
    if not found:
        raise BadData("it has no columns", "Add some")
    check_names([field.name for field, _ in found])
    return Chunk.of(found)
