"""The padder: from rows of different lengths to rectangles."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import NO_LABEL, Coding, Column, Ragged, bounds, ranges
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.files.memory import InMemory

# One column of some rows. A list, like an object array, holds an array for each row.
Values: TypeAlias = np.ndarray | Column | Ragged | list[np.ndarray] | pa.Array

LABEL_PADDING = {"labels": NO_LABEL, "label_ids": NO_LABEL}  # A label of 0 would be learned.


class Rectangles(NamedTuple):
    """Many batches end to end, each padded to its own longest row."""

    widths: np.ndarray  # [batches]
    starts: np.ndarray  # [rows + 1]: where each row begins, and the total

    @classmethod
    def around(cls, lengths: np.ndarray, sizes: np.ndarray) -> Rectangles:
        widths = np.maximum.reduceat(lengths, bounds(sizes)[:-1]).astype(np.int64)
        return cls(widths, bounds(np.repeat(widths, sizes)))

    def shapes(self, sizes: np.ndarray, *inner: int) -> list[tuple[int, ...]]:
        return [(rows, width, *inner) for rows, width in zip(sizes.tolist(), self.widths.tolist(), strict=True)]

    def filled(self, rows: Ragged, fill: float = 0) -> np.ndarray:
        """`rows` in these rectangles, end to end."""
        values, total = rows.values, int(self.starts[-1])
        dtype = _holding(values.dtype, fill)
        if total == len(values):
            return values.astype(dtype, copy=False)
        out = np.zeros((total, *values.shape[1:]), dtype)
        if fill:
            out[:] = fill
        values, item = np.ascontiguousarray(values, dtype), out.nbytes // total
        edges = bounds(rows.lengths) * item
        InMemory.within(values, edges[:-1]).copy(np.diff(edges), out, self.starts[:-1] * item)
        return out


def fill_of(name: str, pad_values: Mapping[str, float] | None = None) -> float:
    """What pads the column `name`."""
    return (pad_values or {}).get(name, LABEL_PADDING.get(name, 0))


def _holding(dtype: np.dtype, fill: float) -> np.dtype:
    """`dtype`, or int64 if only that has room for `fill`."""
    if not fill or dtype.kind not in "biu":
        return dtype
    if not float(fill).is_integer():
        raise LoaderError(f"pad_values has {fill} for a column of {dtype}. Pass a whole number.")
    fits = fill == 1 if dtype.kind == "b" else np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
    return dtype if fits else np.dtype(np.int64)


def repadded(column: Column, lengths: np.ndarray, fill: float) -> Column:
    """A padded `column` with `fill` beyond each row's `lengths`. It may change the one that it is given."""
    values = column.values if column.coding.codec == "plain" else column.wide()
    dtype = column.coding.dtype
    if dtype == "bfloat16":
        fill = int(np.float32(fill).view(np.int32)) >> 16
    else:
        dtype = _holding(np.dtype(dtype), fill).name
        values = values.astype(_holding(values.dtype, fill), order="C", copy=False)
    shapes = column.shapes or [values.shape]
    widths = np.repeat([shape[1] for shape in shapes], [shape[0] for shape in shapes])
    items = values.reshape(widths.sum(), math.prod(shapes[0][2:]))
    items[ranges(bounds(widths)[:-1] + lengths, widths - lengths)] = fill
    return Column(values, Coding(dtype), column.shapes)


def ragged(rows: Sequence[Any]) -> np.ndarray:
    """An object array `[N]` of arrays. `np.array` would stack them whenever their shapes happen to match."""
    return np.fromiter(rows, object, len(rows))


def array_of(value: Any) -> np.ndarray:
    """A tensor, a list or a number as an array. Lists that differ in length give an object array."""
    if hasattr(value, "detach"):
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = list(map(array_of, value))
    if np.ma.is_masked(value):
        raise LoaderError("A masked array would lose its mask. Fill it, as with array.filled(np.nan).")
    try:
        array = np.asarray(value)
    except ValueError:
        return ragged(list(map(array_of, value)))
    if array.dtype == np.float64 and isinstance(value, list) and value and all(type(item) is int for item in value):
        if min(value) < 0:
            raise LoaderError(f"No dtype holds both {min(value)} and {max(value)}. Convert them to int64.")
        return np.array(value, np.uint64)  # NumPy has rounded them, as only some fit in int64.
    return array


def _numbers(value: Any, fill: float) -> np.ndarray:
    array = array_of(value)
    if array.dtype == object and array.ndim:
        return pad(list(array), fill)
    if array.dtype.kind not in "biufc":
        raise ValueError({"S": "bytes", "U": "text"}.get(array.dtype.kind, f"{value!r:.40}"))
    return array


def pad(rows: Sequence[Any], fill: float = 0) -> np.ndarray:
    """Stack `rows`, padding the end of every axis to the largest. A ValueError says what they hold instead."""
    arrays = [_numbers(row, fill) for row in rows]
    # An empty list has no dtype to speak of, and no inner axes.
    full = [array for array in arrays if array.size] or arrays
    if not full:
        return np.zeros(0)
    axes = max(array.ndim for array in full)
    if any(array.ndim != axes for array in full if array.size):
        raise ValueError(f"rows of the shapes {first_few(sorted({array.shape for array in full}), 3)}")
    shape = np.max([(*array.shape, *[0] * axes)[:axes] for array in arrays], axis=0)
    out = np.full((len(arrays), *shape), fill, _holding(np.result_type(*{array.dtype for array in full}), fill))
    for at, array in enumerate(arrays):
        if array.size:
            out[at, ...][tuple(map(slice, array.shape))] = array
    return out


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _from_arrow(array: pa.Array) -> np.ndarray | Ragged:
    """Lists of numbers take no Python step for each row."""
    kind = array.type
    if isinstance(kind, pa.ListType | pa.LargeListType) and _is_number(kind.value_type) and not array.null_count:
        return Ragged(array.flatten().to_numpy(zero_copy_only=False), np.diff(array.offsets.to_numpy()))
    return array.to_numpy(zero_copy_only=False)


def padded(name: str, values: Values, sizes: np.ndarray, fill: float) -> Column:
    """The column `name` of batches of `sizes` rows, each padded to its own largest. It may share `values`' memory."""
    if isinstance(values, pa.Array):
        values = _from_arrow(values)
    if isinstance(values, Column):
        return values
    if isinstance(values, Ragged):
        boxes = Rectangles.around(values.lengths, sizes)
        return Column.flat(boxes.filled(values, fill), boxes.shapes(sizes, *values.values.shape[1:]), values.dtype)
    try:
        if isinstance(values, np.ndarray) and values.dtype != object:
            return Column.of(_numbers(values, fill))
        edges = bounds(sizes).tolist()
        batches = [pad(list(values[rows]), fill) for rows in map(slice, edges, edges[1:])]
    except ValueError as error:
        raise LoaderError(
            f"The column {name!r} holds {error}, which no tensor can. Drop it in the last step, or make it numbers."
        ) from None
    flat = batches[0] if len(batches) == 1 else np.concatenate([batch.ravel() for batch in batches])
    return Column.flat(flat, [batch.shape for batch in batches])


def padded_batch(name: str, values: Values, fill: float) -> np.ndarray:
    """As `padded`, for one batch of final values."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufc":
        return values
    column = padded(name, values, np.array([len(values)]), fill)
    final = column.values.astype(column.coding.dtype, copy=False)
    return final.reshape(column.shapes[0]) if column.shapes else final
