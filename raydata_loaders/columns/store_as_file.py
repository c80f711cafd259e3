"""The store of a table, as one file of records for the scanner of another recipe, such as that of sentences."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Chunked
from raydata_loaders.columns.cells import for_people
from raydata_loaders.columns.keys import UNORDERED
from raydata_loaders.columns.record import Record, unpack
from raydata_loaders.columns.schema import KEY, ROW, Schema
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import STORE_MARK, File, Listing
from raydata_loaders.files.location import Location, stat_of
from raydata_loaders.index.parts import FileRef
from raydata_loaders.index.scanner import Draft, Found, PartWriter, Piece, Runner, Scanner
from raydata_loaders.index.store import checked_shards
from raydata_loaders.index.store.manifest import Manifest
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.index.store.writer import read_shard
from raydata_loaders.plan.sketch import FLOATS

TABLE_STORE = "table"  # What the manifest of a store of plain columns calls its recipe, whoever wrote it.


def _nested(columns: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    """The columns "a.b" and "a.c" become the struct `a` again."""
    groups: dict[str, dict[str, pa.Array]] = {}
    for name, values in columns.items():
        outer, _, inner = name.partition(".")
        outer, inner = (outer, inner) if inner and outer not in columns else (name, "")
        groups.setdefault(outer, {})[inner] = values
    structs = {name: _nested(group) for name, group in groups.items() if "" not in group}
    return {
        name: pa.StructArray.from_arrays(structs[name].values(), list(structs[name])) if name in structs else group[""]
        for name, group in groups.items()
    }


def plain_table(shard: Location, schema: Schema) -> tuple[pa.Table, Samples]:
    """A shard's rows as any reader of Arrow would expect them, and as they are stored."""
    samples, record = checked_shards.decode(read_shard(shard)), Record(schema)
    fields = [field for field in schema.fields if field.name != ROW]
    columns = {field.name: for_people(field, unpack(samples, record, field)) for field in fields}
    return pa.table(_nested(columns)), samples


class AsFile(Scanner):
    """Hands each shard to `inner` as a plain Arrow file, and then presents them all as pieces of the store's mark.

    So neither the ids nor the fingerprint depend on where the shards end.
    """

    extensions = None

    def __init__(self, inner: Scanner, manifest: Manifest) -> None:
        self._inner, self._schema, self._checksum = inner, Schema.parse(manifest.meta["schema"]), manifest.checksum
        self._contents = manifest.contents or "0"
        self._tables = {name: value for name in (UNORDERED, FLOATS) if (value := manifest.tables.get(name))}
        self.recipe = inner.recipe  # type: ignore[misc]

    def options(self) -> dict[str, Any]:
        return self._inner.options()

    def identity(self) -> Any:
        return [self._inner.identity(), self._checksum]

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        table, samples = plain_table(piece.file.location, self._schema)
        with tempfile.NamedTemporaryFile(suffix=".arrow") as plain:
            with pa.ipc.new_file(plain.name, table.schema) as writer:
                writer.write_table(table, 8192)
            out.file = File(Location(plain.name), piece.file.name, *stat_of(os.stat(plain.name)))
            found = self._inner.scan(Piece(out.file, 0, out.file.size), out)
        keys = None
        if KEY in samples:
            kept = np.delete(samples[KEY].values, [row - 1 for row, _, _ in out.report.rejected if row])
            keys = out.save(kept.tobytes(), ".keys") if len(kept) == found.samples else None
        return found._replace(info=(found.info, keys), lines=table.num_rows)

    def merge(self, draft: Draft, run: Runner) -> None:
        folder = draft.listing.base
        if whole := [item for item in draft.skipped if not item.place]:
            raise LoaderError(f"{whole[0]}. {whole[0].fix}.")
        pieces = [found for _, _, found in draft.pieces()]
        draft.listing = Listing(folder, [STORE_MARK], np.array([(folder / STORE_MARK).stat()]))
        draft.found = {0: [found._replace(info=found.info[0]) for found in pieces]}
        draft.contents = {0: int(self._contents[:15], 16)}
        draft.parts = [(None if owner is None else 0, part) for owner, part in draft.parts]
        draft.notices = [(None, notice) for _, notice in draft.notices]
        self._inner.merge(draft, run)
        draft.tables |= self._tables
        if all(refs := [found.info[1] for found in pieces]):
            count = sum(found.samples for found in pieces)
            draft.arrays[f"sample/{KEY}"] = Chunked(
                "uint64", (count,), lambda: (np.frombuffer(draft.cache.read(FileRef(*ref)), np.uint64) for ref in refs)
            )
            draft.index_columns = [*draft.index_columns, KEY]
