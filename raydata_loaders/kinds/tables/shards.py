"""Scanning a shard of named arrays. Large ones are read where they lie, and masks are copied to the cache as bits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Column, carrier, narrow
from raydata_loaders.columns.cells import Cells, to_cells
from raydata_loaders.columns.record import pack
from raydata_loaders.columns.schema import ARRAY, ROW, ROW_FIELD, TEXT, Field, Schema, check_names, dense
from raydata_loaders.files.listing import File
from raydata_loaders.formats.names import find_columns
from raydata_loaders.index.parts import FileRef, Span, Stored
from raydata_loaders.index.scanner import PART_BYTES, PartWriter
from raydata_loaders.kinds.tables.tensor_files import Tensor, count_rows, open_tensors

_IN_PLACE_BYTES = 1 << 20


def _native(column: Column, start: int, stop: int) -> np.ndarray:
    return column.values[start:stop].astype(carrier(column.coding.dtype), copy=False)


def place_tensors(
    tensors: Mapping[str, Tensor], file: File, out: PartWriter, start: int, stop: int
) -> tuple[dict[str, Column], dict[str, Stored]]:
    """Those rows, as the columns to copy and the columns to read in place."""
    copied, in_place = {}, {}
    for name, (column, offset_of) in tensors.items():
        values = _native(column, start, stop)
        copied[name] = narrow(values, column.coding.dtype)
        large = copied[name].coding.codec == "plain" and column.values.nbytes >= _IN_PLACE_BYTES
        if large and out.worth_a_request(values[0].nbytes) and (offset := offset_of()) is not None:
            span = Span(FileRef.of(file), offset + start * values[0].nbytes, values.dtype.name, values.shape)
            in_place[name] = Stored(span, copied.pop(name).coding)
    return copied, in_place


def _field(name: str, tensor: Tensor) -> Field:
    if tensor.strings:
        return Field(name, TEXT)
    return dense(name, tensor.column.coding.dtype, tensor.column.values.shape[1:])


def _cells(field: Field, column: Column, start: int, stop: int) -> Cells:
    if field.kind == TEXT:
        return to_cells(field, pa.array(column.values[start:stop].tolist(), pa.large_string()))
    return Cells(_native(column, start, stop))


def scan_shard(file: File, wanted: Sequence[str] | None, out: PartWriter) -> Iterator[tuple[Schema, int]]:
    """Writes the shard in parts of a bounded size, and yields the schema and the first row's number of each."""
    with open_tensors(file, out.limits) as shard:
        names = list(shard)
        chosen = [names[at] for at in find_columns(wanted, names)] if wanted else names
        tensors = {name: shard[own]() for name, own in zip(wanted or names, chosen, strict=True)}
        check_names(list(tensors))
        rows, fields = count_rows(tensors), [_field(name, tensor) for name, tensor in tensors.items()]
        arrays = {field.key: tensors[field.name] for field in fields if field.kind == ARRAY}
        step = max(1, rows * PART_BYTES // max(1, sum(tensor.column.values.nbytes for tensor in tensors.values())))
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            small = {f.name: _cells(f, tensors[f.name].column, start, stop) for f in fields if f.kind != ARRAY}
            schema = Schema(stop - start, (*fields, ROW_FIELD))
            copied, in_place = place_tensors(arrays, file, out, start, stop)
            packed = pack({**small, ROW: Cells(np.arange(stop - start))}, stop - start, schema)
            out.write(stop - start, {**packed, **copied}, in_place)
            yield schema, start + 1
