"""The shards of stores from version 2 on: Arrow files of small record batches, so that a row is one checked range.

If all rows have one size, each record batch holds its own checksum and any row is found by arithmetic. Otherwise the
checksums and the place of each sample go into the store's index.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import Chunked, Coding, Column, Ragged, bounds
from raydata_loaders.files.regions import MARK_BYTES, checksums, piece_seeds
from raydata_loaders.files.spool import Spool
from raydata_loaders.index.parts import Checks, FileRef, Part, Span, Stored
from raydata_loaders.index.store import shards

_GROUP_BYTES = 4096  # Each record batch costs some 300 bytes, and a row is fetched with all of its batch.
_RAGGED_GROUP_BYTES = 8192
_RAGGED_PIECE = 8192
_MARK_NAME = "crc32"

SHARD_VERSION = 2  # It is in the key of each shard.
CHECKSUMS = "checksums"


class ColumnForm(NamedTuple):
    """How one column is stored."""

    name: str
    stored_dtype: str
    stored_shape: Sequence[int]
    coding: Coding
    ragged: bool


class BatchRun(NamedTuple):
    """Record batches of `group` rows and `size` bytes each, from `start` on. `mark` and `offsets` count from each."""

    rows: int
    group: int
    start: int
    size: int
    mark: int
    offsets: Sequence[int]


class Contents(NamedTuple):
    """What a shard holds. `arrays` is its share of the store's index, and a ragged shard has no `runs`."""

    rows: int
    forms: list[ColumnForm]
    runs: list[BatchRun]
    arrays: dict[str, np.ndarray]
    notes: Any


def key_of(name: str) -> str:
    """A shard's key begins its name."""
    return name.rpartition("/")[2].partition("-")[0]


def _group_starts(samples: shards.Samples) -> list[int]:
    count = shards.count(samples)
    sizes: Any = 0
    for column in samples.values():
        item = math.prod(column.values.shape[1:]) * column.values.itemsize
        sizes = sizes + (item * column.lengths.astype(np.int64) + 8 if isinstance(column, Ragged) else item)
    if isinstance(sizes, int):
        return list(range(0, count, max(1, _GROUP_BYTES // max(1, sizes))))
    return np.flatnonzero(np.diff(bounds(sizes)[:-1] // _RAGGED_GROUP_BYTES, prepend=-1)).tolist()


def encode(samples: shards.Samples, key: str, notes: Any) -> pa.Buffer:
    """The shard whose name begins with `key`."""
    batch, sink = shards.record_batch(samples, notes), pa.BufferOutputStream()
    ragged = any(isinstance(column, Ragged) for column in samples.values())
    blank, ends = None if ragged else pa.KeyValueMetadata({_MARK_NAME: "#" * MARK_BYTES}), []
    with pa.ipc.new_file(sink, batch.schema) as writer:
        for start, stop in itertools.pairwise([*_group_starts(samples), batch.num_rows]):
            writer.write_batch(batch.slice(start, stop - start), custom_metadata=blank)
            ends.append(sink.tell())
    data = sink.getvalue()
    if not ragged:
        view = memoryview(data).cast("B")
        starts = [_first_batch(data), *ends[:-1]]
        seeds = piece_seeds(crc32(key.encode()), np.array(starts))
        mark = bytes(view[starts[0] : ends[0]]).index(b"#" * MARK_BYTES)
        for start, end, seed in zip(starts, ends, seeds.tolist(), strict=True):
            assert view[start + mark : start + mark + MARK_BYTES] == b"#" * MARK_BYTES
            view[start + mark : start + mark + MARK_BYTES] = b"%08x" % crc32(
                view[start + mark + MARK_BYTES : end], seed
            )
    return data


def _forms(schema: pa.Schema) -> list[ColumnForm]:
    return [ColumnForm(field.name, *shards.stored_as(field), pa.types.is_large_list(field.type)) for field in schema]


def _decoded(form: ColumnForm, table: pa.Table) -> Column | Ragged:
    rows = table[form.name].combine_chunks()
    items = rows.flatten() if form.ragged else rows
    flat = items.flatten() if pa.types.is_fixed_size_list(items.type) else items
    values = flat.to_numpy().view(form.stored_dtype).reshape(len(items), *form.stored_shape)
    return Ragged(values, np.diff(rows.offsets.to_numpy())) if form.ragged else Column(values, form.coding)


def decode(data: pa.Buffer) -> shards.Samples:
    """All samples of a shard."""
    table = pa.ipc.open_file(data).read_all()
    return {form.name: _decoded(form, table) for form in _forms(table.schema)}


def _first_batch(data: pa.Buffer) -> int:
    """Where it begins: after the file's magic word and the schema's message."""
    source = pa.BufferReader(data)
    source.seek(8)
    pa.ipc.read_message(source)
    return source.tell()


def contents(data: pa.Buffer, index_columns: Sequence[str]) -> Contents:
    """Of the shard `data`. The index gets a copy of its `index_columns`."""
    reader = pa.ipc.open_file(data)
    forms = _forms(reader.schema)
    ragged = any(form.ragged for form in forms)
    table: pa.Table = reader.read_all() if ragged or index_columns else None
    arrays = {}
    for form in forms:
        if form.name in index_columns:
            arrays[f"sample/{form.name}"] = _decoded(form, table).values
        elif ragged:
            arrays |= _places(form, table[form.name], data)
    if ragged:
        arrays[CHECKSUMS] = checksums(data, _RAGGED_PIECE)
        return Contents(table.num_rows, forms, [], arrays, shards.notes_of(reader.schema))
    runs = _runs(reader, data)
    return Contents(sum(run.rows for run in runs), forms, runs, arrays, shards.notes_of(reader.schema))


def _places(form: ColumnForm, column: pa.ChunkedArray, data: pa.Buffer) -> dict[str, np.ndarray]:
    """Where in the shard each sample's values begin, and how many there are."""
    rows = np.array([len(chunk) for chunk in column.chunks])
    lengths = np.ones(len(column), np.int32)
    if form.ragged:
        lengths = np.concatenate([np.diff(chunk.offsets.to_numpy()) for chunk in column.chunks]).astype(np.int32)
    before = bounds(lengths)[:-1] * math.prod(form.stored_shape) * np.dtype(form.stored_dtype).itemsize
    firsts = np.array([shards.offset_in(data, chunk.buffers()[-1]) for chunk in column.chunks])
    starts = before + np.repeat(firsts - before[bounds(rows)[:-1]], rows)
    return {f"sample/{form.name}/start": starts} | ({f"sample/{form.name}/length": lengths} if form.ragged else {})


def _runs(reader: pa.RecordBatchFileReader, data: pa.Buffer) -> list[BatchRun]:
    source, edges = pa.BufferReader(data), [_first_batch(data)]
    source.seek(edges[0])
    for _ in range(reader.num_record_batches):
        pa.ipc.read_message(source)
        edges.append(source.tell())
    sizes, runs = np.diff(edges), []
    # The last batch may have fewer rows and yet as many bytes, and then as many bytes in other places.
    last = len(sizes) - (reader.get_batch(len(sizes) - 1).num_rows < reader.get_batch(0).num_rows)
    cuts = sorted({0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), last, len(sizes)})
    for first, stop in itertools.pairwise(cuts):
        batch, metadata = reader.get_batch_with_custom_metadata(first)
        start, size = edges[first], int(sizes[first])
        mark = data.slice(start, size).to_pybytes().index(metadata[_MARK_NAME])
        offsets = [max(0, shards.offset_in(data, column.buffers()[-1]) - start) for column in batch.columns]
        runs.append(BatchRun(batch.num_rows * (stop - first), batch.num_rows, start, size, mark, offsets))
    return runs


def parts(file: FileRef, rows: int, forms: Sequence[ColumnForm], runs: Sequence[BatchRun]) -> list[Part]:
    """Where the samples of a shard lie, from what the manifest says of it."""

    def stored(form: ColumnForm, count: int, checks: Checks, offset: int = 0, *grouping: int) -> Stored:
        span = Span(file, offset, form.stored_dtype, (count, *form.stored_shape), *grouping)
        return Stored(span, form.coding, form.ragged, checks=checks)

    if not runs:
        return [Part(rows, {form.name: stored(form, rows, Checks(0, file.size, _RAGGED_PIECE)) for form in forms})]
    key = crc32(key_of(file.name).encode())
    found = []
    for run in runs:
        checks = Checks(run.start, run.start + run.rows // run.group * run.size, run.size, run.mark, key)
        columns = {
            form.name: stored(form, run.rows, checks, run.start + offset, run.group, run.size)
            for form, offset in zip(forms, run.offsets, strict=True)
        }
        found.append(Part(run.rows, columns))
    return found


def pack(arrays: Mapping[str, np.ndarray]) -> bytes:
    """A shard's share of the index: a line of JSON, then each array compressed. Most of them count upward."""
    heads, blobs = {}, []
    for name, values in arrays.items():
        steps = np.diff(values, prepend=0) if values.dtype == np.int64 and values.ndim == 1 else values
        blobs.append(pa.compress(steps.tobytes(), "zstd", asbytes=True))
        heads[name] = (values.dtype.name, values.shape, len(blobs[-1]))
    return b"".join([json.dumps(heads).encode(), b"\n", *blobs]) if arrays else b""


def _heads_of(packed: bytes) -> dict[str, tuple[str, list[int], int]]:
    """The dtype, shape and compressed size of each array."""
    return json.loads(packed[: packed.index(b"\n")])


def _unpack(packed: bytes, name: str) -> np.ndarray:
    heads = _heads_of(packed)
    at = packed.index(b"\n") + 1 + sum(heads[other][2] for other in itertools.takewhile(name.__ne__, heads))
    dtype, shape, size = heads[name]
    data = pa.decompress(packed[at : at + size], math.prod(shape) * np.dtype(dtype).itemsize, "zstd")
    values = np.frombuffer(data, dtype).reshape(shape)
    return np.cumsum(values) if values.dtype == np.int64 and values.ndim == 1 else values


def joined(packed: np.ndarray | Spool, edges: Sequence[int]) -> dict[str, Chunked]:
    """The index's columns, from the `packed` shares of all shards, which lie in order between `edges`."""

    def shares() -> Iterator[bytes]:
        return (packed[start:stop].tobytes() for start, stop in itertools.pairwise(edges))

    def chunks(name: str) -> Iterator[np.ndarray]:
        return (_unpack(share, name) for share in shares())

    heads = [_heads_of(share) for share in shares() if share]
    return {
        name: Chunked(dtype, (sum(head[name][1][0] for head in heads), *shape[1:]), functools.partial(chunks, name))
        for name, (dtype, shape, _) in (heads[0] if heads else {}).items()
    }
