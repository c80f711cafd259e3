"""Shards: Arrow IPC files with a row for each sample, laid out so that rows can be read in place."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Coding, Column, Ragged, bounds
from raydata_loaders.index.parts import FileRef, Part, Span, Stored

Samples = Mapping[str, Column | Ragged]

_KEY = b"raydata_loaders"


def count(samples: Samples) -> int:
    first = next(iter(samples.values()))
    return len(first.lengths if isinstance(first, Ragged) else first.values)


def concatenate(chunks: Sequence[Samples]) -> Samples:
    """Chunks with the same keys and final row shapes, as one. Rows stay narrow if all are narrowed alike."""
    out: dict[str, Column | Ragged] = {}
    for name, first in chunks[0].items():
        columns: list[Any] = [chunk[name] for chunk in chunks]
        if isinstance(first, Ragged):
            values = np.concatenate([column.values for column in columns])
            out[name] = Ragged(values, np.concatenate([column.lengths for column in columns]))
        elif all(column.coding == first.coding for column in columns):
            out[name] = Column(np.concatenate([column.values for column in columns]), first.coding)
        else:
            out[name] = Column.of(np.concatenate([column.wide() for column in columns]), first.coding.dtype)
    return out


def divide(samples: Samples, parts: Iterable[np.ndarray]) -> Iterator[Samples]:
    """For each part, the samples at those places."""
    lists = {name: _lists(column) for name, column in samples.items() if isinstance(column, Ragged)}

    def taken(name: str, column: Column | Ragged, at: np.ndarray) -> Column | Ragged:
        if isinstance(column, Column):
            return Column(column.values[at], column.coding)
        values, lengths = column.values, column.lengths[at]
        data = lists[name].take(at).buffers()[-1] or b""
        shape = (int(lengths.sum()), *values.shape[1:])
        return Ragged(np.ndarray(shape, values.dtype, data), lengths)

    return ({name: taken(name, column, at) for name, column in samples.items()} for at in parts)


def _lists(column: Ragged) -> pa.Array:
    """The bytes of each sample, which Arrow copies without an index for each item."""
    values = np.ascontiguousarray(column.values)
    offsets = bounds(column.lengths) * math.prod(values.shape[1:]) * values.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values.reshape(-1).view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), len(column), buffers)


def _arrow(values: np.ndarray) -> pa.Array:
    """Rows as numbers or flat fixed-size lists. Arrow has no complex numbers or byte-wide bools."""
    flat = np.ascontiguousarray(values).reshape(-1)
    width = math.prod(values.shape[1:])
    if values.dtype.kind not in "iuf":
        flat, width = flat.view(np.uint8), width * values.itemsize
    array = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(flat)])
    if values.ndim == 1 and width == 1:
        return array
    return pa.Array.from_buffers(pa.list_(array.type, width), len(values), [None], children=[array])


def record_batch(samples: Samples, notes: Any) -> pa.RecordBatch:
    """Each field's metadata says how its values become final ones."""
    arrays, fields = [], []
    for name, column in samples.items():
        values = column.values
        array, coding = _arrow(values), Coding(values.dtype.name)
        if isinstance(column, Ragged):
            offsets = pa.py_buffer(bounds(column.lengths))
            array = pa.Array.from_buffers(pa.large_list(array.type), count(samples), [None, offsets], children=[array])
        else:
            coding = column.coding
        about = {**coding._asdict(), "stored_dtype": values.dtype.name, "stored_shape": values.shape[1:]}
        arrays.append(array)
        fields.append(pa.field(name, array.type, nullable=False, metadata={_KEY: json.dumps(about)}))
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields, {_KEY: json.dumps(notes)}))


def stored_as(field: pa.Field) -> tuple[str, tuple[int, ...], Coding]:
    """The stored dtype and shape of a field's rows or items, and its coding."""
    about = json.loads(field.metadata[_KEY])
    coding = Coding(about["dtype"], about["codec"], tuple(about["shape"]))
    return about["stored_dtype"], tuple(about["stored_shape"]), coding


def notes_of(schema: pa.Schema) -> Any:
    return json.loads(schema.metadata[_KEY])


def offset_in(data: pa.Buffer, buffer: pa.Buffer | None) -> int:
    return buffer.address - data.address if buffer is not None and buffer.size else 0


def encode(samples: Samples) -> pa.Buffer:
    """One uncompressed record batch, as the cache and stores of version 1 have."""
    batch, sink = record_batch(samples, None), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def describe(data: pa.Buffer, file: FileRef) -> tuple[Part, Any]:
    """Where the arrays of such a shard lie in it, and its notes."""
    batch, columns = pa.ipc.open_file(data).get_batch(0), {}
    for field, array in zip(batch.schema, batch.columns, strict=True):
        dtype, shape, coding = stored_as(field)
        ragged = pa.types.is_large_list(field.type)
        offsets = Span(file, offset_in(data, array.buffers()[1]), "int64", (len(array) + 1,)) if ragged else None
        values = Span(
            file, offset_in(data, array.buffers()[-1]), dtype, (len(array.values if ragged else array), *shape)
        )
        columns[field.name] = Stored(values, coding, ragged, offsets)
    return Part(batch.num_rows, columns), notes_of(batch.schema)
