"""The shards of a Dataset's store, and a manifest whose fingerprints do not depend on where the shards end."""

from __future__ import annotations

import functools
import json
import math
import zlib
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from zlib_ng.zlib_ng import crc32, crc32_combine

from raydata_loaders.arrays import Column, bounds
from raydata_loaders.columns.cells import Cells, Chunk, checked_bytes, conformed
from raydata_loaders.columns.keys import UNORDERED, key_hashes
from raydata_loaders.columns.record import cells_of, chunk_from, pack
from raydata_loaders.columns.schema import KEY, TEXT, Schema, finished, join, join_all
from raydata_loaders.digests import digest
from raydata_loaders.files.location import Location
from raydata_loaders.index.scanner import Call, Runner
from raydata_loaders.index.store import checked_shards
from raydata_loaders.index.store.manifest import Input, Manifest, finished_manifest
from raydata_loaders.index.store.writer import StoreIndex, Written, parked, read_shard, write_shard
from raydata_loaders.plan import sketch
from raydata_loaders.plan.layout import PLAIN, suited_run
from raydata_loaders.plan.sketch import FLOATS, Sketch
from raydata_loaders.transforms import draws

_FEW_VALUES = 4096
_SHORT_BYTES = 200
_STEP = 1 << 17


class Sums(NamedTuple):
    """Of one column: the CRC-32 and the bytes of its values, lengths and nulls. The rest is of floats beside a key."""

    checks: list[tuple[int, int]]
    magnitude: float = 0.0
    sketch: Sketch | None = None


class TableShard(NamedTuple):
    """`values` is the compressed JSON of each string column's distinct values, or of null if they are many."""

    written: Written
    schema: Schema
    sums: dict[str, Sums]
    values: bytes


def _magnitude(values: np.ndarray) -> float:
    total = 0.0
    for at in range(0, len(values), _STEP):
        sizes = np.abs(values[at : at + _STEP])
        found = float(sizes.sum(dtype=np.float64))
        total += found if math.isfinite(found) else float(sizes[np.isfinite(sizes)].sum(dtype=np.float64))
    return total


def _sums(name: str, cells: Cells, rows: int, keys: np.ndarray | None) -> Sums:
    checks = [(crc32(data), len(data)) for data in checked_bytes(cells, rows)]
    if keys is None or cells.values.dtype.kind != "f":
        return Sums(checks)
    values = cells.values.reshape(-1)
    edges = np.arange(rows + 1) if cells.lengths is None else bounds(cells.lengths)
    edges = edges * math.prod(cells.values.shape[1:])
    return Sums(checks, _magnitude(values), Sketch.of(values, edges, draws.hashes(draws.key(name), keys)))


def _few_values(column: pa.ChunkedArray) -> list[str] | None:
    if (pc.max(pc.binary_length(column)).as_py() or 0) > _SHORT_BYTES:
        return None
    if len(column[: 4 * _FEW_VALUES].unique()) > _FEW_VALUES + 1:  # A column of keys shows itself early.
        return None
    values = column.drop_null().unique()
    return values.to_pylist() if len(values) <= _FEW_VALUES else None


def store_chunk(folder: Location, chunk: Chunk, schema: Schema | None = None, key: str | None = None) -> TableShard:
    """Write `chunk` in the layout of `schema`, or else its own, unless an earlier run has."""
    schema = chunk.schema if schema is None else schema
    columns, rows = cells_of(chunk, schema), chunk.table.num_rows
    keys = key_hashes(chunk.table[key]) if key else None
    sums = {name: _sums(name, cells, rows, keys) for name, cells in columns.items()}
    samples, index_columns = pack(columns, rows, schema), [KEY] if key else []
    if keys is not None:
        samples[KEY] = Column.of(keys)
    contents = digest(
        [checked_shards.SHARD_VERSION, schema.layout, key, {name: each.checks for name, each in sums.items()}]
    )
    written = write_shard(folder, contents, samples, index_columns, {}, look=True)
    values = {field.name: _few_values(chunk.table[field.name]) for field in schema.fields if field.kind == TEXT}
    own = Schema(rows, tuple(field for field in chunk.schema.fields if field.name in columns))
    return TableShard(parked(folder, written), own, sums, zlib.compress(json.dumps(values).encode()))


def stored_chunk(data: pa.Buffer, schema: Schema) -> Chunk:
    return chunk_from(checked_shards.decode(data), schema)


def _store_again(folder: Location, shard: TableShard, schema: Schema, key: str | None) -> TableShard:
    chunk = stored_chunk(read_shard(folder / shard.written.shard.file), shard.schema)
    return store_chunk(folder, conformed(chunk, schema), schema, key)


def alike(shards: list[TableShard], folder: Location, run: Runner, key: str | None = None) -> list[TableShard]:
    """Each shard was laid out for its own rows. One whose lists happened to be equally long is written again."""
    schema = finished(join_all(shard.schema for shard in shards))
    odd = [at for at, shard in enumerate(shards) if not shard.schema.is_stored_as(schema)]
    calls = [Call(functools.partial(_store_again, folder, shards[at], schema, key), [str(folder)]) for at in odd]
    for at, shard in zip(odd, run("Converting", calls), strict=True):
        shards[at] = shard
    return shards


class TableIndex:
    """Collects a table's shards in order."""

    def __init__(self, folder: Location, key: str | None) -> None:
        self._folder, self._key, self._store = folder, key, StoreIndex(folder)
        self._schema: Schema | None = None
        self._checks: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
        self._magnitudes: defaultdict[str, float] = defaultdict(float)
        self._sketches: dict[str, Sketch] = {}
        self._values: dict[str, set[str] | None] = {}

    def add(self, shard: TableShard) -> None:
        self._store.add(shard.written)
        self._schema = shard.schema if self._schema is None else join(self._schema, shard.schema)
        for name, (checks, magnitude, floats) in shard.sums.items():
            self._checks[name] = [crc32_combine(a, *b) for a, b in zip(self._checks[name], checks, strict=True)]
            self._magnitudes[name] += magnitude
            if floats:
                self._sketches[name] = floats.plus(self._sketches[name]) if name in self._sketches else floats
        for name, values in json.loads(zlib.decompress(shard.values)).items():
            known = self._values.get(name, set())
            both = None if known is None or values is None else known.union(values)
            self._values[name] = both if both is not None and len(both) <= _FEW_VALUES else None

    def _contents(self) -> str:
        """A model's last bits vary with its batch size. So beside a key, floats count by size here, and by sketch."""
        marks = {
            name: [round(1000 * math.log(size)), *checks[1:]]
            if 0 < (size := self._magnitudes[name]) < math.inf
            else checks
            for name, checks in self._checks.items()
        }
        return digest(marks)

    def _runs(self, rows: int) -> dict[str, Any] | None:
        """The manifest's `shuffle`, for rows whose ids are in a random order."""
        earlier = finished_manifest(self._folder)
        if earlier and earlier.contents == self._contents():  # States may depend on how these rows were read.
            return earlier.shuffle
        run = suited_run(1, rows, sum(shard.bytes for shard in self._store.shards))
        return {"seed": None, "within": None, "batching": PLAIN, "run": run}

    def finish(self, shuffled: bool = False) -> dict[str, int]:
        assert self._schema is not None
        schema = finished(self._schema)
        few = {name: sorted(values) for name, values in self._values.items() if values is not None}
        floats = {FLOATS: sketch.summarize(self._sketches, self._checks)} if self._sketches else {}
        manifest = Manifest(
            recipe="table",
            options={"columns": None, "key": self._key},
            meta={"schema": schema.dump()},
            tables={"values": few, UNORDERED: self._key is None, **floats},
            inputs=[Input("dataset", 0, 0, schema.rows)],
            shuffle=self._runs(schema.rows) if shuffled else None,
            index_columns=[KEY] if self._key else [],
            contents=self._contents(),
        )
        return self._store.finish(manifest)
