"""Putting the rows of several datasets together in batches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from raydata_loaders import buffers
from raydata_loaders.arrays import Coding, Column, bounds
from raydata_loaders.batches.blocks import Stack
from raydata_loaders.files.memory import InMemory
from raydata_loaders.transforms.crop import pad_with_minimum
from raydata_loaders.transforms.padding import Rectangles, repadded


def merge(
    stacks: Sequence[Stack], places: Sequence[np.ndarray], sizes: np.ndarray, padding: Mapping[str, float | None]
) -> Stack:
    """Batches of `sizes` rows, in which the rows of each of `stacks` have its `places`."""
    merged = {}
    for name in stacks[0].columns:
        columns = _alike([stack.columns[name] for stack in stacks])
        if all(column.shapes is None for column in columns) and len({c.values.shape[1:] for c in columns}) == 1:
            out = buffers.empty((int(sizes.sum()), *columns[0].values.shape[1:]), _dtype(columns))
            for column, at in zip(columns, places, strict=True):
                out[at] = column.values
            merged[name] = Column(out, columns[0].coding)
        else:
            merged[name] = _padded(columns, stacks, places, sizes, padding.get(name, 0))
    return Stack(merged, sizes)


def _dtype(columns: Sequence[Column]) -> np.dtype:
    return np.result_type(*{column.values.dtype for column in columns})


def _wide(column: Column) -> Column:
    return Column(column.wide(), Coding(column.coding.dtype), column.shapes)


def _alike(columns: list[Column]) -> list[Column]:
    """Still narrow, if all are narrowed in one way."""
    return columns if len({column.coding for column in columns}) == 1 else list(map(_wide, columns))


def _padded(
    columns: list[Column], stacks: Sequence[Stack], places: Sequence[np.ndarray], sizes: np.ndarray, pad: float | None
) -> Column:
    """Each batch is as wide as its widest row."""
    columns = [column if column.coding.codec in ("plain", "bytes") else _wide(column) for column in columns]
    dtype, widths = _dtype(columns), np.empty(sizes.sum(), np.int64)
    for column, stack, at in zip(columns, stacks, places, strict=True):
        shapes = column.shapes or [column.values.shape] * len(stack.sizes)
        widths[at], inner = np.repeat([shape[1] for shape in shapes], stack.sizes), shapes[0][2:]
    boxes = Rectangles.around(widths, sizes)
    out = np.zeros((boxes.starts[-1], *inner), dtype)
    item = math.prod(inner) * out.itemsize
    for column, at in zip(columns, places, strict=True):
        values = np.ascontiguousarray(column.values, out.dtype)
        edges = bounds(widths[at] * item)
        assert edges[-1] == values.nbytes
        InMemory.within(values, edges[:-1]).copy(widths[at] * item, out, boxes.starts[at] * item)
    for row in np.flatnonzero(widths < np.diff(boxes.starts)) if pad is None else ():
        pad_with_minimum(out[boxes.starts[row] : boxes.starts[row + 1]], widths[row])
    merged = Column(out.reshape(-1), columns[0].coding, boxes.shapes(sizes, *inner))
    return repadded(merged, widths, pad) if pad else merged
