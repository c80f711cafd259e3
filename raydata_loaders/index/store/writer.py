"""Writing a store: each shard in a task, and then its index and manifest."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Chunked
from raydata_loaders.errors import LoaderError, Skipped
from raydata_loaders.files.location import Location
from raydata_loaders.files.requests import each
from raydata_loaders.files.spool import Spool
from raydata_loaders.index.array_file import Arrays, ArrayWriter
from raydata_loaders.index.store import checked_shards
from raydata_loaders.index.store.folder import SCRATCH
from raydata_loaders.index.store.manifest import (
    MEND,
    Manifest,
    Shard,
    checksum,
    fits_its_name,
    input_columns,
    write_manifest,
)
from raydata_loaders.index.store.plans import with_plans
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.plan.external_sort import parts

_PARKED_BYTES = 32 << 10
_PARKED_AT_ONCE = 32
_LISTED_INPUTS = 1000  # Any more are in the index, so that the manifest stays small.


class Written(NamedTuple):
    """A shard in the store's folder. It is `new` unless it was there before.

    `packed` is its share of the index, or the name of the file in which that is parked.
    """

    shard: Shard
    forms: tuple[checked_shards.ColumnForm, ...]
    packed: bytes | str
    new: bool

    @property
    def bad(self) -> list[Skipped]:
        return [Skipped(*item) for item in self.shard.damaged.values()]


def _written(name: str, data: pa.Buffer, index_columns: Sequence[str], new: bool) -> Written:
    found = checked_shards.contents(data, index_columns)
    index = checked_shards.pack(found.arrays)
    shard = Shard(name, found.rows, data.size, runs=found.runs or (), damaged=found.notes["damaged"])
    return Written(shard, tuple(found.forms), index, new)


def shards_by_key(folder: Location) -> dict[str, list[str]]:
    """What earlier runs left in the folder."""
    found: dict[str, list[str]] = {}
    for name in (folder / "shards").files():
        if name.endswith(".arrow"):
            found.setdefault(checked_shards.key_of(name), []).append(f"shards/{name}")
    return found


def keep_shard(folder: Location, names: Sequence[str], index_columns: Sequence[str]) -> Written | None:
    """The first of these shards that is sound."""
    for name in names:
        if fits_its_name(name, [data := (folder / name).read()]):
            return _written(name, pa.py_buffer(data), index_columns, False)
    return None


def read_shard(location: Location) -> pa.Buffer:
    if not fits_its_name(location.name, [data := location.read()]):
        raise LoaderError(f"{location}: the shard is damaged: its checksum is wrong. {MEND}")
    return pa.py_buffer(data)


def write_shard(
    folder: Location,
    key: str,
    samples: Samples,
    index_columns: Sequence[str],
    bad: Mapping[int, Skipped],
    look: bool = False,
) -> Written:
    """`key` is a hash of all that decides the shard's contents. The `index_columns` are copied to the index.

    With `look`, it first looks whether an earlier run has left the same shard.
    """
    data = checked_shards.encode(samples, key, {"damaged": {str(row): item for row, item in bad.items()}})
    name = f"shards/{key}-{checksum([data])}.arrow"
    if look and (folder / name).stat() and (kept := keep_shard(folder, [name], index_columns)):
        return kept
    (folder / name).write_bytes(data)
    return _written(name, data, index_columns, True)


def parked(folder: Location, written: Written) -> Written:
    """For a driver that gets all of them at once: a large share of the index waits in a file."""
    if len(written.packed) <= _PARKED_BYTES:
        return written
    (folder / (name := f"{SCRATCH}/{uuid.uuid4().hex}.bin")).write_bytes(written.packed)
    return written._replace(packed=name)


def in_parts(values: np.ndarray | Spool) -> Chunked:
    return Chunked(values.dtype.name, values.shape, lambda: (values[part] for part in parts(values.shape[0])))


class StoreIndex:
    """Collects the shards of a store in order. Their share of the index waits on the disk, since it can be large."""

    def __init__(self, folder: Location) -> None:
        self.shards: list[Shard] = []
        self.new = 0
        self._folder = folder
        self._forms: dict[tuple[checked_shards.ColumnForm, ...], int] = {}
        self._waiting: list[bytes | str] = []
        self._spool = Spool(np.dtype("uint8"))
        self._edges = [0]  # of the shares in the spool

    def add(self, written: Written) -> None:
        self.shards.append(written.shard._replace(form=self._forms.setdefault(written.forms, len(self._forms))))
        self.new += written.new
        self._waiting.append(written.packed)
        if len(self._waiting) >= _PARKED_AT_ONCE:
            self._spool_waiting()

    def _spool_waiting(self) -> None:
        names = [share for share in self._waiting if isinstance(share, str)]
        fetched = iter(each(lambda name: (self._folder / name).read(), names, _PARKED_AT_ONCE))
        for share in self._waiting:
            self._spool.append(np.frombuffer(next(fetched) if isinstance(share, str) else share, np.uint8))
            self._edges.append(self._spool.shape[0])
        self._waiting = []

    def _write_index(self, manifest: Manifest, more: Mapping[str, np.ndarray]) -> Manifest:
        self._spool_waiting()
        arrays: dict[str, np.ndarray | Chunked] = dict(checked_shards.joined(self._spool, self._edges))
        arrays |= {name: in_parts(values) for name, values in more.items()}
        if len(manifest.inputs) > _LISTED_INPUTS:
            columns, summary = input_columns(manifest.inputs)
            arrays |= columns
            manifest = dataclasses.replace(manifest, inputs=(), many_inputs=summary)
        if not arrays:
            return manifest
        writer = ArrayWriter(arrays)
        name = f"index/index-{checksum(writer.chunks())}.bin"
        size = (self._folder / name).write(writer.chunks).size
        return dataclasses.replace(manifest, index=name, array_files={name: {"bytes": size, **writer.contents}})

    def finish(
        self,
        manifest: Manifest,
        plans: Mapping[str, Arrays] | None = None,
        more: Mapping[str, np.ndarray] | None = None,
    ) -> dict[str, int]:
        """Write the index with `more` arrays, the `plans` by their keys, and `manifest` with these shards.

        Returns what `prepare` does.
        """
        manifest = dataclasses.replace(manifest, shards=self.shards, forms=list(self._forms))
        manifest = self._write_index(manifest, more or {})
        write_manifest(self._folder, with_plans(self._folder, manifest, plans or {}))
        return {
            "samples": sum(shard.rows for shard in self.shards),
            "shards": len(self.shards),
            "written": self.new,
            "bytes": sum(shard.bytes for shard in self.shards),
        }
