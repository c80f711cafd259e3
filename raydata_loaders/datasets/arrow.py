"""Columns to and from the Arrow tables of Ray Data."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowTensorArray, ArrowTensorType, ArrowTensorTypeV2, ArrowVariableShapedTensorArray

from raydata_loaders.arrays import Ragged, bounds
from raydata_loaders.batches.drafts import as_numpy
from raydata_loaders.transforms.padding import Values


def _array(values: Values) -> pa.Array:
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, Ragged) and values.values.ndim == 1:
        return pa.LargeListArray.from_arrays(bounds(values.lengths), values.wide())
    rows = as_numpy(values)
    if rows.dtype != object:
        return pa.array(rows) if rows.ndim == 1 else ArrowTensorArray.from_numpy(rows)
    if isinstance(values, Ragged | list) or any(isinstance(row, np.ndarray) and row.ndim > 1 for row in rows):
        # Always this type, also when the shapes in one block happen to match.
        return ArrowVariableShapedTensorArray.from_numpy(rows)
    return pa.array(rows.tolist())


def table_of(columns: Mapping[str, Values]) -> pa.Table:
    return pa.table({name: _array(values) for name, values in columns.items()})


def columns_of(table: pa.Table) -> dict[str, Values]:
    """Tensors become NumPy arrays, which may be views of the table. All else stays in Arrow."""
    columns: dict[str, Values] = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        kind = column.type
        if not isinstance(kind, pa.BaseExtensionType):
            columns[name] = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        elif isinstance(kind, ArrowTensorType | ArrowTensorTypeV2) and column.num_chunks == 1 and not column.null_count:
            items = column.chunk(0).storage.flatten().to_numpy(zero_copy_only=False)
            columns[name] = items.reshape(len(column), *kind.shape)
        else:
            columns[name] = BlockAccessor.for_block(table).to_numpy(name)
    return columns
