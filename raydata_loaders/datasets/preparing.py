"""`prepare` of a loader: do its expensive, non-random work once, and write a store."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Column
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError, Skipped, enforce_budget
from raydata_loaders.files.listing import STORE_MARK
from raydata_loaders.files.location import Location, resolve_output
from raydata_loaders.index.catalog import layout_of
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.linked import LINKED
from raydata_loaders.index.protocols import Storage, Storing
from raydata_loaders.index.reader import Reader
from raydata_loaders.index.scanner import Call, Runner
from raydata_loaders.index.store.checked import SHARD_VERSION
from raydata_loaders.index.store.folder import writing
from raydata_loaders.index.store.manifest import Input, Manifest, is_store, read_manifest
from raydata_loaders.index.store.writer import (
    StoreIndex,
    Written,
    keep_shard,
    key_of,
    parked,
    shards_by_key,
    write_shard,
)
from raydata_loaders.index.tasks import bundle
from raydata_loaders.options import Options
from raydata_loaders.plan.layout import Layout
from raydata_loaders.runtime.calls import runner
from raydata_loaders.runtime.engines import on_ray
from raydata_loaders.runtime.ray import cluster


class Prepared(dict[str, int]):
    """The counts of `samples`, `shards`, `written` and `reused` shards, and `bytes`. Results also count `computed`.

    `skipped` has the `file`, `place` and `reason` of all that was bad.
    """

    def __init__(self, counts: Mapping[str, int], statistics: str = "", skipped: Sequence[Skipped] = ()) -> None:
        super().__init__(counts, reused=counts["shards"] - counts["written"])
        self.skipped = [item.reported() for item in skipped]
        self._statistics = statistics

    def stats(self) -> str:
        """Ray Data's account of the pipeline, as from `Dataset.stats()`. It is empty if Ray Data was not used."""
        return self._statistics


class _Shard(NamedTuple):
    """Slots `start` to `stop` of the store. `key` covers all that decides their contents."""

    key: str
    start: int
    stop: int
    files: Sequence[str] = ()  # for a message
    found: Sequence[str] = ()  # the shards with this key that are there already


def _plan(
    reader: Reader, storage: Storage, shuffled: dict[str, Any] | None, shard_bytes: int, source: str | None
) -> Iterator[_Shard]:
    """`source` is the checksum of another store that the samples come from."""
    index, costs = reader.catalog.index, storage.file_bytes
    common = [SHARD_VERSION, index.about.recipe, index.about.options, storage.key, shuffled]
    # Files in another place may have the same names, sizes and times, and other contents.
    common += [str(reader.catalog.places.base), reader.catalog.places.base.endpoint]
    # A lone input may stand for more than its own bytes, as the first of some aligned files does.
    common += [index.about.contents] if index.num_files == 1 else []
    common += [source] if source else []
    common += [index.tables[LINKED]] if LINKED in index.tables else []
    counts = np.diff(index.starts).tolist()
    inputs = {number: [*index.file(number)[:4], count] for number, count in enumerate(counts) if count}

    def spans(rows: int, cost: int) -> list[tuple[int, int]]:
        count = min(rows, max(1, -(-cost // shard_bytes)))
        return [(rows * at // count, rows * (at + 1) // count) for at in range(count)]

    if shuffled and shuffled["within"] == "all":
        everything = digest([common, list(inputs.values())])
        for span in spans(index.num_samples, int(costs.sum())):
            yield _Shard(digest([everything, span]), *span, [f"any file of {reader.catalog.places.base}"])
        return
    pieces = []
    for number in inputs:
        cut = spans(counts[number], int(costs[number]))
        cost = int(costs[number]) if len(cut) == 1 and storage.files_mix else shard_bytes
        pieces += [((number, *span), index.name(number), cost) for span in cut]
    for items in bundle(pieces, shard_bytes):
        # Ids are no part of the key: they shift when an earlier file changes, and the shard does not.
        key = digest([common, [(inputs[number], start, stop) for number, start, stop in items]])
        start, stop = index.starts[items[0][0]] + items[0][1], index.starts[items[-1][0]] + items[-1][2]
        yield _Shard(key, int(start), int(stop), [index.name(number) for number, _, _ in items])


@dataclass(frozen=True)
class _ShardWriter:
    """All that a task needs to make any shard. With a `layout`, slots are not ids."""

    reader: Any
    folder: Location
    layout: Layout | None
    with_ids: bool
    on_error: str
    max_errors: int | None
    overwrite: bool

    def write(self, shard: _Shard) -> Written:
        """A sound shard that an earlier run left, or else a new one."""
        catalog = self.reader.catalog
        if not self.overwrite and (kept := keep_shard(self.folder, shard.found, catalog.about.light)):
            return kept
        slots = np.arange(shard.start, shard.stop)
        ids = slots if self.layout is None else self.layout.ids(slots)
        samples, bad = self.reader.samples(ids, Gatherer(catalog, stage=False))
        enforce_budget([*catalog.index.skipped, *bad.values()] if bad else [], self.on_error, self.max_errors)
        samples = {**samples, "id": Column.of(ids)} if self.with_ids else samples
        return write_shard(self.folder, shard.key, samples, catalog.about.light, bad)

    def __call__(self, block: pa.Table) -> list[Written]:
        return [parked(self.folder, self.write(_Shard(**row))) for row in block.to_pylist()]


def _write(shard: _Shard, writer: _ShardWriter) -> Written:
    return writer.write(shard)


def _with_found(shards: Sequence[_Shard], folder: Location) -> list[_Shard]:
    found = shards_by_key(folder)
    return [shard._replace(files=(), found=found.get(shard.key, ())) for shard in shards]


def _as_row(shard: _Shard) -> pa.Table:
    columns = {"key": pa.string(), "start": pa.int64(), "stop": pa.int64(), "found": pa.list_(pa.string())}
    return pa.Table.from_pylist([shard._asdict()], pa.schema(columns))


def _by_ray_data(shards: Sequence[_Shard], writer: _ShardWriter, options: Options) -> tuple[list[Written], str] | None:
    """With Ray's statistics. None if a task kept crashing."""
    from ray.exceptions import RayError

    from raydata_loaders.datasets.functions import from_functions  # Ray Data takes a second to import.
    from raydata_loaders.datasets.pipeline import keep_every_block, write_through

    # By default Ray Data tries a task for ever, also one that crashes in a decoder.
    remote_args = {**(options.ray_remote_args or {}), "max_retries": 2}
    makers = [functools.partial(_as_row, shard) for shard in _with_found(shards, writer.folder)]
    name = writer.reader.catalog.about.recipe.title()
    planned = from_functions(name, lambda: makers, [1] * len(makers), **remote_args)
    keep_every_block(planned)
    try:
        notes, written = write_through(planned, writer, **remote_args)
    except RayError:
        return None
    by_key = {key_of(note.shard.file): note for note in notes}
    return [by_key[shard.key] for shard in shards], written.stats()


def _by_calls(shards: Sequence[_Shard], writer: _ShardWriter, run: Runner) -> Iterator[Written]:
    pairs = zip(_with_found(shards, writer.folder), shards, strict=True)
    return run("Preparing", [Call(functools.partial(_write, bare), shard.files) for bare, shard in pairs], writer)


def _gets_a_cpu(run: Runner) -> bool:
    """Where trainers hold them all, the task pool runs tasks that reserve none. Ray Data would wait for ever."""

    def has_one() -> bool:
        import ray

        return bool(ray.get_runtime_context().get_assigned_resources().get("CPU"))

    return all(run("Starting", [Call(has_one, [])]))


def write_store(
    reader: Reader, options: Options, out: str | os.PathLike[str], shuffle: bool, shard_bytes: int, overwrite: bool
) -> Prepared:
    assert isinstance(reader, Storing)
    index, storage = reader.catalog.index, reader.storage()
    shuffled = {"seed": options.seed, "within": "all" if storage.files_mix else "file"} if shuffle else None
    folder = resolve_output(out, options.filesystem)
    base = reader.catalog.places.base
    source = read_manifest(base).checksum if folder != base and is_store(base) else None
    if folder == base:
        if not index.about.prepared:
            raise LoaderError(f"{folder}: this is the loader's own input. Choose a new or empty folder.")
        shuffled = shuffled or index.about.shuffle  # An upgrade keeps the order, on which states may depend.
    layout = layout_of(shuffled, index) if shuffled else None
    with_ids = layout is not None and storage.files_mix
    writer = _ShardWriter(reader, folder, layout, with_ids, options.on_error, options.max_errors, overwrite)
    with writing(folder), runner(options) as run:
        shards, done = list(_plan(reader, storage, shuffled, shard_bytes, source)), None
        before = {name for names in shards_by_key(folder).values() for name in names}
        if on_ray(options):
            cluster.check_shared(folder / STORE_MARK, options.ray_remote_args or {}, "out")
            done = _by_ray_data(shards, writer, options) if _gets_a_cpu(run) else None
        # The task pool also takes over from a pipeline that crashed, since it can tell which files are to blame.
        results, statistics = done or (_by_calls(shards, writer, run), "")
        store, skipped = StoreIndex(folder), list(index.skipped)
        for written in results:
            store.add(written._replace(new=written.new or written.shard.file not in before))
            skipped += written.bad
            enforce_budget(skipped, options.on_error, options.max_errors)
        counts = store.finish(_manifest(reader, storage, shuffled), reader.catalog.plans)
        return Prepared(counts, statistics, skipped)


def _manifest(reader: Reader, storage: Storage, shuffled: dict[str, Any] | None) -> Manifest:
    index, about = reader.catalog.index, reader.catalog.about
    inputs = [
        Input(file.name, file.size, file.mtime, count, storage.speakers[number] if storage.speakers else None)
        for number, count in enumerate(np.diff(index.starts).tolist())
        for file in [index.file(number)]
    ]
    return Manifest(
        recipe=about.recipe,
        options=about.options,
        meta=about.meta,
        counts=about.counts,
        tables=storage.tables,
        skipped=index.skipped,
        inputs=inputs,
        shuffle=shuffled,
        light=about.light,
        contents=about.contents,
        notices=index.notices,
    )
