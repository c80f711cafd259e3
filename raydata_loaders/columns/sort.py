"""Sorting more rows than memory holds, through files in the store's folder.

Each block is sorted into a file. A few of its rows, picked by their hashes, become marks, and the marks of all blocks
say where to cut the whole order into shards. A task then merges its stretch of each file. If that would be too many
files for one task, groups of them are merged first.

Ray's own sort keeps all rows in the object store, with a piece for each pair of blocks, and cuts at random places.
"""

from __future__ import annotations

import bisect
import itertools
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import bounds
from raydata_loaders.columns import keys
from raydata_loaders.columns.cells import Chunk, arrow_type, bytes_of, conformed, one_array
from raydata_loaders.columns.schema import BYTES, NUMBER, ORDER, Field, Schema
from raydata_loaders.files.location import Location
from raydata_loaders.files.requests import each
from raydata_loaders.index.store.scatter import checked_scratch
from raydata_loaders.transforms.draws import hashes

MOST_FILES = 128  # for one task to merge
_MARKS = 32  # in a shard, on average
_BATCH_BYTES = 128 << 10


class SortOptions(NamedTuple):
    """Rows go by their `key`, or with `shuffle` by its hash, and with no key at random. Files lie in `folder`."""

    folder: Location
    key: str | None
    shuffle: bool
    shard_bytes: int


class SortedFile(NamedTuple):
    """Record batches from `low` to `high` in the order, and then a directory, which has this `checksum`.

    The directory begins at byte `directory`, and gives each batch's first value, offset and checksum.
    """

    name: str
    schema: Schema
    low: Any
    high: Any
    directory: int
    checksum: int


class SortedRun(NamedTuple):
    """Files that follow each other in the order. A mark is a value of the order, and the bytes that it stands for."""

    files: list[SortedFile]
    marks: list[tuple[Any, int]]


class KeyRange(NamedTuple):
    """The rows of `files` from `low` up to, and not with, `high`. None is no bound."""

    files: list[SortedFile]
    low: Any
    high: Any


def _sorted(chunk: Chunk, how: SortOptions) -> Chunk:
    by = pa.table({"order": chunk.table[ORDER], **({"key": chunk.table[how.key]} if how.key and how.shuffle else {})})
    order = pc.sort_indices(by, [(name, "ascending") for name in by.column_names]).to_numpy()
    chunk = chunk if (np.diff(order) == 1).all() else chunk._replace(table=chunk.table.take(order))
    if how.key:
        keys.refuse_repeats(chunk, how.key)
    return chunk


def write_sorted(chunk: Chunk, how: SortOptions) -> SortedFile:
    table, name = chunk.table, f"{uuid.uuid4().hex}.arrow"
    batches = table.to_batches(max(1, table.num_rows * _BATCH_BYTES // max(1, table.nbytes)))
    batches = [batch for batch in batches if batch.num_rows]
    order, offsets = one_array(table[ORDER]), bounds(list(map(pa.ipc.get_record_batch_size, batches)))
    firsts = order.take(bounds([batch.num_rows for batch in batches])[:-1])
    checksums = [crc32(batch.serialize()) for batch in batches]
    entries = pa.record_batch({"first": firsts, "offset": offsets[:-1], "checksum": checksums})
    directory = b"".join([entries.schema.serialize(), entries.serialize()])
    (how.folder / name).write(lambda: itertools.chain((batch.serialize() for batch in batches), [directory]))
    return SortedFile(name, chunk.schema, order[0].as_py(), order[-1].as_py(), int(offsets[-1]), crc32(directory))


def start_run(chunk: Chunk, how: SortOptions) -> SortedRun:
    if how.key is None:
        hashed = np.random.default_rng().integers(0, 1 << 64, chunk.table.num_rows, np.uint64)
    else:
        field, hashed = keys.key_field(chunk, how.key), keys.key_hashes(chunk.table[how.key])
    if how.key is None or how.shuffle:
        by, order = Field(ORDER, NUMBER, "uint64"), pa.array(hashed)
    else:
        by = Field(ORDER, NUMBER, field.dtype) if field.kind == NUMBER else Field(ORDER, BYTES)
        order = one_array(chunk.table[how.key]).cast(arrow_type(by))
    wide = (column for column in chunk.table.columns if column.type in (pa.large_string(), pa.large_binary()))
    sizes = sum((bytes_of(column)[1] for column in wide), np.full(len(order), 8 * chunk.table.num_columns))
    unit = max(1, how.shard_bytes // _MARKS)
    marked = np.flatnonzero(hashes(1, hashed) % np.uint64(unit) < sizes.astype(np.uint64))
    marks = list(zip(order.take(marked).to_pylist(), np.maximum(sizes[marked], unit).tolist(), strict=True))
    schema = Schema(chunk.schema.rows, (*chunk.schema.fields, by))
    return SortedRun([write_sorted(_sorted(Chunk(schema, chunk.table.append_column(ORDER, order)), how), how)], marks)


def _cuts(runs: Sequence[SortedRun], shard_bytes: int) -> list[Any]:
    cuts, size, last = [], 0, None
    for value, weight in sorted(mark for run in runs for mark in run.marks):
        if size >= shard_bytes and value != last:
            cuts.append(value)
            size = 0
        size, last = size + weight, value
    return cuts


def _reaches(runs: Sequence[SortedRun], cuts: Sequence[Any]) -> Iterator[tuple[SortedFile, int, int]]:
    """Each file, with the first stretch that it reaches into and the first that it does not."""
    for file in (file for run in runs for file in run.files):
        yield file, bisect.bisect(cuts, file.low), bisect.bisect(cuts, file.high) + 1


def too_many(runs: Sequence[SortedRun], shard_bytes: int) -> bool:
    cuts = _cuts(runs, shard_bytes)
    changes = np.zeros(len(cuts) + 2, np.int64)
    for _, start, stop in _reaches(runs, cuts):
        changes[[start, stop]] += 1, -1
    return len(runs) > MOST_FILES and changes.cumsum().max() > MOST_FILES


def stretches(runs: Sequence[SortedRun], shard_bytes: int) -> list[KeyRange]:
    """The whole order, in stretches of about `shard_bytes`. Where they end does not depend on the blocks."""
    cuts = _cuts(runs, shard_bytes)
    found = [KeyRange([], low, high) for low, high in itertools.pairwise([None, *cuts, None])]
    for file, start, stop in _reaches(runs, cuts):
        for stretch in found[start:stop]:
            stretch.files.append(file)
    return found


def _below(values: pa.Array | pa.ChunkedArray, bound: Any, unbounded: int) -> int:
    return unbounded if bound is None else pc.sum(pc.less(values, pa.scalar(bound, values.type))).as_py() or 0


def _read(file: SortedFile, stretch: KeyRange, folder: Location) -> Chunk:
    location = folder / file.name
    directory = pa.ipc.open_stream(checked_scratch(location.read(file.directory), file.checksum, location)).read_all()
    firsts, offsets = directory["first"], [*directory["offset"].to_pylist(), file.directory]
    wanted = range(max(0, _below(firsts, stretch.low, 0) - 1), _below(firsts, stretch.high, len(firsts)))
    start = offsets[wanted.start]
    data = pa.py_buffer(location.get(start, offsets[wanted.stop] - start))
    checksums = directory["checksum"].to_pylist()
    messages = (
        checked_scratch(data[offsets[at] - start : offsets[at + 1] - start], checksums[at], location) for at in wanted
    )
    schema = pa.schema({field.name: arrow_type(field) for field in file.schema.fields})
    table = pa.Table.from_batches((pa.ipc.read_record_batch(message, schema) for message in messages), schema)
    order = table[ORDER]
    return Chunk(file.schema, table[_below(order, stretch.low, 0) : _below(order, stretch.high, len(order))])


def merged(stretch: KeyRange, schema: Schema, how: SortOptions) -> Chunk:
    """Its rows in order, with the columns and types of `schema`."""
    chunks = each(lambda file: _read(file, stretch, how.folder), stretch.files, 32 if how.folder.remote else 1)
    table = pa.concat_tables(conformed(chunk, schema).table for chunk in chunks).combine_chunks()
    del chunks
    return conformed(_sorted(Chunk(schema, table), how), schema)
