"""Opening a prepared store as the index that its inputs had."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np

from raydata_loaders.arrays import Chunked, Column, bounds
from raydata_loaders.errors import LoaderError, Skipped, StorageError
from raydata_loaders.files.listing import File, Listing
from raydata_loaders.files.location import Location, Stat, is_refusal
from raydata_loaders.files.stage import mapped
from raydata_loaders.index.index import About
from raydata_loaders.index.parts import FileRef
from raydata_loaders.index.scanner import Draft, Found, PartWriter, Piece, Runner, Scanner
from raydata_loaders.index.store import checked_shards, shards
from raydata_loaders.index.store.manifest import MEND, Manifest, checksum_in, input_columns
from raydata_loaders.index.store.plans import check_index_files
from raydata_loaders.index.store.writer import read_shard
from raydata_loaders.options import Limits

_LEFT_OUT = "The store was prepared without it: mend it and run prepare again"
_LISTED_SHARDS = 1000  # One request lists this many. In a larger store, a missing shard is named when it is needed.


def _restore(draft: Draft, manifest: Manifest) -> None:
    """Make the draft that of the store's inputs."""
    summary = manifest.many_inputs or {}
    if manifest.inputs:
        columns, summary = input_columns(manifest.inputs)
        draft.arrays |= columns
    draft.about = About(
        manifest.recipe,
        manifest.options,
        contents=manifest.contents,
        prepared=True,
        shuffle=manifest.shuffle,
        index=manifest.index if manifest.array_files else None,
        plans=manifest.plans,
        array_files=manifest.array_files,
        **summary,
    )
    draft.meta, draft.index_columns, draft.tables = manifest.meta, manifest.index_columns, dict(manifest.tables)
    draft.counts.update(manifest.counts)
    draft.skipped = [item._replace(fix=_LEFT_OUT) for item in manifest.skipped]
    draft.notices = [(None, notice) for notice in manifest.notices]


class _StoreScanner(Scanner):
    """A store is opened from its manifest, and its index is used where it lies.

    That of version 2 is compressed, and is unpacked into the cache. Version 1 has one checksum for a whole shard,
    so each is read once.
    """

    recipe = "store"
    extensions = None
    task_bytes = 128 << 20

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tasks find a shard's checksum in its name.

    def identity(self) -> Any:
        return self._manifest.checksum

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        file = piece.file
        data = read_shard(file.location)
        part, notes = shards.describe(data, FileRef.of(file))
        copied = {
            name: Column(np.ndarray(span.shape, span.dtype, data, span.offset), stored.coding)
            for name, stored in part.columns.items()
            if file.location.remote and not stored.ragged and not out.worth_a_request((span := stored.values).row_bytes)
        }
        out.write(part.rows, copied, {name: stored for name, stored in part.columns.items() if name not in copied})
        return Found(part.rows, notes)

    def merge(self, draft: Draft, run: Runner) -> None:
        manifest, first = self._manifest, 0
        if manifest.version == 1:
            draft.parts = [(None, part) for _, part in draft.parts]
            damage = [(found.samples, found.info["damaged"]) for _, _, found in draft.pieces()]
        else:
            for shard in manifest.shards:
                file = FileRef(shard.file, shard.bytes)
                found = checked_shards.parts(file, shard.rows, manifest.forms[shard.form], shard.runs)
                draft.parts += [(None, part) for part in found]
            damage = [(shard.rows, shard.damaged) for shard in manifest.shards]
        for rows, damaged in damage:
            draft.damaged |= {first + int(row): Skipped(*why) for row, why in damaged.items()}
            first += rows
        _restore(draft, manifest)
        if manifest.index and manifest.version == 2:
            draft.arrays |= self._arrays(draft.listing.base, manifest.index, draft.limits)

    def _arrays(self, folder: Location, name: str, limits: Limits) -> dict[str, Chunked]:
        edges = bounds([shard.indexed for shard in self._manifest.shards]).tolist()
        stat = (folder / name).stat()
        if stat and stat.size == edges[-1]:
            data = mapped(File.at(folder, name, stat), checksum_in(name), limits)
            if data is not None:
                return checked_shards.joined(data, edges)
        raise LoaderError(f"{folder / name}: the store's index is missing or damaged. Run prepare again.")


def shard_stats(folder: Location, manifest: Manifest) -> Iterator[tuple[Stat | None, str | None]]:
    """For each shard, how it is now, and what is plainly wrong with it."""
    listed = (folder / "shards").files() if folder.remote else None
    for shard in manifest.shards:
        stat = (folder / shard.file).stat() if listed is None else listed.get(posixpath.basename(shard.file))
        problem = "missing" if stat is None else f"{stat.size:,} bytes long, not {shard.bytes:,}"
        yield stat, None if stat and stat.size == shard.bytes else f"{folder / shard.file}: the shard is {problem}"


def list_shards(folder: Location, manifest: Manifest) -> Listing:
    stats = []
    for stat, problem in shard_stats(folder, manifest):
        if problem:
            raise LoaderError(f"{problem}. {MEND}")
        stats.append(stat)
    return Listing(folder, [shard.file for shard in manifest.shards], np.array(stats))


def open_store(folder: Location, manifest: Manifest, scanner: Scanner) -> tuple[Scanner, Listing]:
    """What to scan in place of the inputs, if `scanner`'s options agree with the store's."""
    if manifest.recipe not in (scanner.recipe, *scanner.other_stores):
        raise LoaderError(f"{folder}: this store holds {manifest.recipe} data. Open it with that recipe.")
    if differences := scanner.contradictions({"options": manifest.options, "tables": manifest.tables}):
        listed = "; ".join(f"{name}={stored!r}, not {given!r}" for name, (stored, given) in differences.items())
        raise LoaderError(f"{folder}: this store was prepared with {listed}. Use its options, or prepare another.")
    if manifest.version == 1:
        return _StoreScanner(manifest), list_shards(folder, manifest)
    check_index_files(folder, manifest)
    if len(manifest.shards) <= _LISTED_SHARDS:
        try:
            list_shards(folder, manifest)
        except StorageError as error:
            if not is_refusal(error):  # A policy may let us get objects, and not list them.
                raise
    return store_scanner(folder, manifest)


def store_scanner(folder: Location, manifest: Manifest) -> tuple[Scanner, Listing]:
    """For a store from version 2 on, of which no file is scanned."""
    return _StoreScanner(manifest), Listing(folder, [], np.zeros((0, 3), np.int64))
