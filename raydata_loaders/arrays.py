"""Arrays in their narrow form, and the way back to their final one. Narrowing is never lossy."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raydata_loaders import buffers

_CHECK_BYTES = 1 << 20  # Work on this much at a time, so that several passes stay in the CPU's cache.
_LOOKUP_BYTES = 1 << 14  # NumPy first copies a lookup's keys to int64, and that copy should stay there too.

NO_LABEL = -100


class Coding(NamedTuple):
    """How stored values become final ones.

    `dtype` is the final dtype's name, and `codec` one of:

    - "plain": a cast.
    - "bytes": byte / 2048 + 0.5.
    - "bits": each row of `shape` holds 0 and 1, eight to a byte.
    - "mask": each row holds 0 and one other value, whose bytes follow the row's bits.
    - "labels": the value + 100, so that `NO_LABEL` is 0 and token ids stay unsigned.
    - "positions": each row of `shape` counts up from 0, and again from each place whose bit is set.
    - "number": one value for each batch, which arrives as a Python number.
    """

    dtype: str
    codec: str = "plain"
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Column:
    """One key of many batches: rows `[N, ...]`, or flat values with the shape of each batch."""

    values: np.ndarray
    coding: Coding
    shapes: list[tuple[int, ...]] | None = None

    @classmethod
    def of(cls, values: np.ndarray, dtype: str | None = None) -> Column:
        return cls(values, Coding(dtype or values.dtype.name))

    @classmethod
    def flat(cls, values: np.ndarray, shapes: list[tuple[int, ...]], dtype: str | None = None) -> Column:
        return cls(values.reshape(-1), Coding(dtype or values.dtype.name), shapes)

    @classmethod
    def numbers(cls, values: np.ndarray) -> Column:
        return cls(values, Coding(values.dtype.name, "number"), [()] * len(values))

    @property
    def wide_bytes(self) -> int:
        row = math.prod(self.coding.shape or self.values.shape[1:])
        return len(self.values) * row * carrier(self.coding.dtype).itemsize

    def __len__(self) -> int:
        return len(self.values)

    def wide(self) -> np.ndarray:
        return widen(self.values, self.coding)


@dataclass(frozen=True)
class Ragged:
    """Samples of different lengths, end to end: `values` `[sum(lengths), ...]`, whose final `dtype` may be wider."""

    values: np.ndarray
    lengths: np.ndarray
    dtype: str | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def wide(self) -> np.ndarray:
        return self.values if self.dtype is None else self.values.astype(self.dtype)

    def split(self) -> list[np.ndarray]:
        """The final values of each, which may be views."""
        edges, values = bounds(self.lengths).tolist(), self.wide()
        return [values[row] for row in map(slice, edges, edges[1:])]


class Chunked(NamedTuple):
    """An array that is too large to hold, as a function that yields it in order."""

    dtype: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[np.ndarray]]


def bounds(counts: np.ndarray | list[int]) -> np.ndarray:
    """Where each of `counts` starts when they lie end to end, and the total: `[N + 1]` int64."""
    out = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=out[1:])
    return out


def sum_by_row(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For rows of these `lengths` that lie end to end in `values`: `[N]` int64, with 0 for an empty one."""
    return np.diff(bounds(values)[bounds(lengths)])


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The concatenation of `arange(start, start + count)` over all pairs."""
    edges = bounds(counts)
    return (starts - edges[:-1]).repeat(counts) + np.arange(edges[-1])


def groups(keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct value of non-negative `keys`, with the places that hold it."""
    if not len(keys):
        return []
    if keys.min() == keys.max():
        return [(int(keys[0]), np.arange(len(keys)))]
    # NumPy sorts 16-bit keys by radix, several times faster.
    order = np.argsort(keys.astype(np.uint16) if keys.max() < 1 << 16 else keys, kind="stable")
    ordered = keys[order]
    cuts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(keys)]
    return [(int(ordered[start]), order[start:stop]) for start, stop in itertools.pairwise(cuts)]


def carrier(dtype: str) -> np.dtype:
    """The NumPy dtype that holds `dtype`. NumPy has no bfloat16, so its bit patterns travel as int16."""
    return np.dtype("int16" if dtype == "bfloat16" else dtype)


def computable(values: np.ndarray, dtype: str) -> np.ndarray:
    """Final values as NumPy can compute with them: bfloat16 becomes float32, exactly."""
    return (values.astype(np.int32) << 16).view(np.float32) if dtype == "bfloat16" else values


def _one(dtype: str) -> np.ndarray:
    return np.array(0x3F80 if dtype == "bfloat16" else 1, carrier(dtype))


def narrow(values: np.ndarray, dtype: str | None = None) -> Column:
    """Rows `[N, ...]` as bits if each holds zero and at most one other value, else as they are."""
    dtype = dtype or values.dtype.name
    width = math.prod(values.shape[1:])
    if width < 32 or values.itemsize > 8 or not len(values):
        return Column.of(values, dtype)
    # Comparing bit patterns keeps -0.0 and NaN exact.
    unsigned = np.dtype(f"u{values.itemsize}")
    bits = np.empty((len(values), (width + 7) // 8), np.uint8)
    marks = np.empty((len(values), 1), unsigned)
    step = max(1, _CHECK_BYTES // (width * values.itemsize))
    for at in range(0, len(values), step):
        rows = np.ascontiguousarray(values[at : at + step]).reshape(-1, width).view(unsigned)
        mark = marks[at : at + step] = rows.max(axis=1, keepdims=True)
        marked = rows == np.maximum(mark, 1)
        if np.count_nonzero(marked) != np.count_nonzero(rows != 0):
            return Column.of(values, dtype)
        bits[at : at + step] = np.packbits(marked, axis=1)
    if ((marks == 0) | (marks == _one(dtype).view(unsigned))).all():
        return Column(bits, Coding(dtype, "bits", values.shape[1:]))
    return Column(np.hstack([bits, marks.view(np.uint8)]), Coding(dtype, "mask", values.shape[1:]))


@functools.cache
def _bit_table(dtype: str) -> np.ndarray:
    return np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(carrier(dtype)) * _one(dtype)


@functools.lru_cache(maxsize=8)
def _counting(size: int, dtype: np.dtype) -> np.ndarray:
    return np.arange(size).astype(dtype)


def counts_within(starts: np.ndarray, size: int, longest: int) -> np.ndarray:
    """`[size]` that counts up from 0 at each of `starts`, which ascend from 0 and are at most `longest` apart."""
    dtype = np.min_scalar_type(longest)
    lengths = np.append(starts[1:], size) - starts
    out = starts.astype(dtype).repeat(lengths)
    counting = (
        _counting(1 << size.bit_length(), dtype)[:size] if size <= _CHECK_BYTES else np.arange(size).astype(dtype)
    )
    # Both terms wrap around alike, so their difference is right.
    return np.subtract(counting, out, out=out)


def _positions(bits: np.ndarray, width: int) -> np.ndarray:
    """Few bits are set, so only the bytes that have one are unpacked."""
    bits = bits.copy()
    bits[:, 0] |= 128
    (marked,) = (bits != 0).ravel().nonzero()
    (found,) = np.unpackbits(bits.ravel()[marked]).view(bool).nonzero()
    starts = marked[found >> 3] * 8 + (found & 7)
    if spare := -width % 8:
        starts -= starts // (width + spare) * spare
    return counts_within(starts, len(bits) * width, width).reshape(-1, width)


def widen(values: np.ndarray, coding: Coding) -> np.ndarray:
    """A new, writable array of final values."""
    dtype = carrier(coding.dtype)
    out = buffers.empty((len(values), *(coding.shape or values.shape[1:])), dtype)
    if coding.codec in ("plain", "bytes", "labels", "number"):
        np.copyto(out, values, casting="unsafe")
        if coding.codec == "bytes":
            out *= 1 / 2048
            out += 0.5
        elif coding.codec == "labels":
            out += NO_LABEL
        return out
    width = math.prod(coding.shape)
    if coding.codec == "positions":
        np.copyto(out, _positions(values, width))
    elif coding.codec == "mask":
        marks = values[:, -dtype.itemsize :].copy().view(f"u{dtype.itemsize}")
        np.multiply(np.unpackbits(values, axis=1, count=width), marks, out=out.reshape(-1, width).view(marks.dtype))
    elif width % 8:
        bits = np.unpackbits(values, axis=1, count=width)
        np.multiply(bits, _one(coding.dtype), out=out.reshape(-1, width), casting="unsafe")
    else:
        table, eights = _bit_table(coding.dtype), out.reshape(*values.shape, 8)
        step = max(1, _LOOKUP_BYTES // values.shape[1])
        for at in range(0, len(values), step):
            table.take(values[at : at + step], axis=0, mode="wrap", out=eights[at : at + step])
    return out
