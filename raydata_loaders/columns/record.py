"""A table's rows as the cache and a store keep them.

Each array and string is a column of its own. The single numbers of a row lie side by side in the column `NUMBERS`,
followed by a bit for each null, so that a wide table costs one range for a row and not one for each number.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from raydata_loaders.arrays import Column, Ragged, carrier, narrow
from raydata_loaders.columns.cells import Cells, Chunk, to_arrow, to_cells
from raydata_loaders.columns.schema import NULL, NUMBER, NUMBERS, Field, Schema
from raydata_loaders.index.store.shards import Samples


class Record:
    """The layout of `NUMBERS`. It goes by the names in sorted order, so the order of the columns has no say."""

    def __init__(self, schema: Schema) -> None:
        self._bits = {name: bit for bit, name in enumerate(sorted(field.name for field in schema.fields))}
        dtypes = {field.name: carrier(field.dtype) for field in schema.fields if field.kind == NUMBER}
        self._places: dict[str, tuple[int, np.dtype]] = {}
        self._nulls = 0
        for name in sorted(dtypes):
            self._places[name] = self._nulls, dtypes[name]
            self._nulls += dtypes[name].itemsize
        self.width = self._nulls + -(-len(self._bits) // 8)

    def _view(self, records: np.ndarray, name: str) -> np.ndarray:
        offset, dtype = self._places[name]
        return records[:, offset : offset + dtype.itemsize].view(dtype)[:, 0]

    def number(self, records: np.ndarray, name: str) -> np.ndarray:
        return self._view(records, name).copy()

    def nulls(self, records: np.ndarray, name: str) -> np.ndarray:
        byte, bit = divmod(self._bits[name], 8)
        return records[:, self._nulls + byte] & (1 << bit) > 0

    def filled(self, rows: int, columns: Mapping[str, Cells]) -> np.ndarray:
        records = np.zeros((rows, self.width), np.uint8)
        for name, cells in columns.items():
            if name in self._places:
                self._view(records, name)[:] = cells.values
            if cells.nulls is not None:
                byte, bit = divmod(self._bits[name], 8)
                records[:, self._nulls + byte] |= cells.nulls.view(np.uint8) << bit
        return records


def stored_apart(field: Field) -> bool:
    return field.kind not in (NUMBER, NULL)


def cells_of(chunk: Chunk, schema: Schema) -> dict[str, Cells]:
    """`schema` has the types of `chunk`, and says which columns are ragged."""
    return {field.name: to_cells(field, chunk.table[field.name]) for field in schema.fields}


def pack(columns: Mapping[str, Cells], rows: int, schema: Schema) -> dict[str, Column | Ragged]:
    """Arrays that `columns` lacks are left to the caller."""
    samples: dict[str, Column | Ragged] = {NUMBERS: Column.of(Record(schema).filled(rows, columns))}
    for field in sorted(schema.fields, key=lambda field: field.name):
        if stored_apart(field) and field.name in columns:
            values, lengths, _ = columns[field.name]
            samples[field.key] = narrow(values, field.dtype) if lengths is None else Ragged(values, lengths)
    return samples


def unpack(samples: Samples, record: Record, field: Field) -> Cells:
    records = samples[NUMBERS].values
    nulls = record.nulls(records, field.name) if field.nulls else None
    if not stored_apart(field):
        return Cells(record.number(records, field.name) if field.kind == NUMBER else records[:, :0], None, nulls)
    column = samples[field.key]
    return Cells(column.values, column.lengths, nulls) if isinstance(column, Ragged) else Cells(column.wide())


def chunk_from(samples: Samples, schema: Schema) -> Chunk:
    record = Record(schema)
    return Chunk.of([(field, to_arrow(field, unpack(samples, record, field))) for field in schema.fields])
