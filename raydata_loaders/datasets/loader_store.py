"""`prepare` of a loader: do its expensive, non-random work once, and write a store."""

from __future__ import annotations

import functools
import itertools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Column, bounds
from raydata_loaders.batches.arrangement import Arrangement, arrange
from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.packed import Packed
from raydata_loaders.batches.store_plans import carry_plans_in_stored_order
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError, Skipped, enforce_budget
from raydata_loaders.files.listing import STORE_MARK
from raydata_loaders.files.location import Location, resolve_output
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.linked_files import LINKED
from raydata_loaders.index.protocols import Storage, Storing
from raydata_loaders.index.reader import BadRows, Reader
from raydata_loaders.index.scanner import Call, Runner
from raydata_loaders.index.store.checked_shards import SHARD_VERSION, key_of
from raydata_loaders.index.store.folder import scratch_folder, writing
from raydata_loaders.index.store.manifest import Input, Manifest, finished_manifest, is_store, read_manifest
from raydata_loaders.index.store.scatter import Scatter, collect, spill
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.index.store.writer import StoreIndex, Written, keep_shard, parked, shards_by_key, write_shard
from raydata_loaders.index.tasks import bundle
from raydata_loaders.notices import warn
from raydata_loaders.options import Options
from raydata_loaders.pickling import WithoutCaches
from raydata_loaders.plan.layout import Layout, layout_of
from raydata_loaders.runtime.calls import runner
from raydata_loaders.runtime.engines import on_ray
from raydata_loaders.runtime.ray import cluster

_LEAST_PIECE_BYTES = 32 << 20  # Of the input, for one task to scatter. Small pieces would make many slices.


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
    slices: np.ndarray | None = None  # where its samples wait, if they were scattered
    bad: Mapping[int, Skipped] = {}  # and which rows of those are bad


def _plan(
    reader: Reader, storage: Storage, shuffled: dict[str, Any] | None, shard_bytes: int, source: str | None
) -> Iterator[_Shard]:
    """`source` is the checksum of another store that the samples come from."""
    index, costs = reader.catalog.index, storage.file_bytes
    common = [SHARD_VERSION, index.about.recipe, index.about.options, index.about.how, storage.key, shuffled]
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
class _ShardWriter(WithoutCaches):
    """All that a task needs to make any shard. With an `arrangement`, slots are not ids."""

    reader: Any
    folder: Location
    scratch: Location
    arrangement: Arrangement | None
    with_ids: bool
    on_error: str
    max_errors: int | None
    overwrite: bool

    @functools.cached_property
    def layout(self) -> Layout | None:
        index = self.reader.catalog.index
        return self.arrangement and layout_of(self.arrangement.shuffle, index.starts, self.arrangement.arrays(index))

    def _read(self, ids: np.ndarray) -> tuple[Samples, BadRows]:
        catalog = self.reader.catalog
        samples, bad = self.reader.samples(ids, Gatherer(catalog, stage=False))
        enforce_budget([*catalog.index.skipped, *bad.values()] if bad else [], self.on_error, self.max_errors)
        return {**samples, "id": Column.of(ids)} if self.with_ids else samples, bad

    def write(self, shard: _Shard) -> Written:
        """A sound shard that an earlier run left, or else a new one."""
        index_columns = self.reader.catalog.about.index_columns
        if not self.overwrite and (kept := keep_shard(self.folder, shard.found, index_columns)):
            return kept
        if shard.slices is not None:
            return write_shard(self.folder, shard.key, collect(self.scratch, shard.slices), index_columns, shard.bad)
        slots = np.arange(shard.start, shard.stop)
        samples, bad = self._read(slots if self.layout is None else self.layout.ids(slots))
        return write_shard(self.folder, shard.key, samples, index_columns, bad)

    def scatter(
        self, start: int, stop: int, wanted: np.ndarray, edges: np.ndarray
    ) -> tuple[np.ndarray | None, BadRows]:
        """`spill` those samples in the input's own slots from `start` to `stop` that go to a `wanted` shard.

        `wanted` has the first slot of each such shard and the first after it, in turn. Bad rows go by their slots.
        """
        ids = np.arange(start, stop)
        ids = ids if self.reader.catalog.layout is None else self.reader.catalog.layout.ids(ids)
        slots = ids if self.layout is None else self.layout.slots(ids)
        taken = wanted.searchsorted(slots, side="right") % 2 == 1
        if not taken.any():
            return None, {}
        ids, slots = ids[taken], slots[taken]
        samples, bad = self._read(ids)
        return spill(self.scratch, samples, slots, edges), {int(slots[row]): why for row, why in bad.items()}

    def __call__(self, block: pa.Table) -> list[Written]:
        return [parked(self.folder, self.write(_Shard(**row))) for row in block.to_pylist()]


def _scatter(start: int, stop: int, shared: tuple[_ShardWriter, np.ndarray, np.ndarray]) -> Any:
    writer, wanted, edges = shared
    return writer.scatter(start, stop, wanted, edges)


def _reads_at_random(catalog: Catalog, order: Mapping[str, Any] | None) -> bool:
    """Whether each shard would take a request for each of its samples, and these could be fetched together."""
    own = _order_of(catalog.about.shuffle)
    if catalog.access == "local" or own == order or "all" not in [each["within"] for each in (own, order) if each]:
        return False
    return catalog.about.prepared or catalog.index.num_samples > 2 * (catalog.bulk or catalog).index.num_files


def _pieces(catalog: Catalog, costs: np.ndarray, size: int) -> list[tuple[int, int]]:
    """The input's own slots, in spans of about `size` bytes."""
    starts, ends = catalog.index.starts[:], bounds(costs + 1)
    if catalog.layout is not None:
        starts, ends = starts[[0, -1]], ends[[0, -1]]
    cuts = np.interp(np.linspace(0, ends[-1], -(-ends[-1] // size) + 1), ends, starts)
    return list(itertools.pairwise(np.unique(cuts.round().astype(np.int64)).tolist()))


def _scattered(
    shards: Sequence[_Shard], writer: _ShardWriter, costs: np.ndarray, shard_bytes: int, run: Runner
) -> list[_Shard]:
    """The shards with the slices of those that are missing, for which this reads the input in its own order."""
    catalog, size = writer.reader.catalog, max(shard_bytes, _LEAST_PIECE_BYTES)
    missing = [shard for shard in shards if writer.overwrite or not shard.found]
    if len(missing) < 2:
        return list(shards)
    edges = np.array([0, *(shard.stop for shard in shards)])
    scatter = Scatter(writer.scratch, edges, size)
    shared = writer, np.array([(shard.start, shard.stop) for shard in missing]).ravel(), scatter.first_edges
    calls = [Call(functools.partial(_scatter, *span), shards[0].files) for span in _pieces(catalog, costs, size)]
    spilled, skipped = [], list(catalog.index.skipped)
    bad: list[BadRows] = [{} for _ in shards]
    for slices, by_slot in run("Reading", calls, shared):
        spilled += [] if slices is None else [slices]
        skipped += by_slot.values()
        enforce_budget(skipped, writer.on_error, writer.max_errors)
        for slot, why in by_slot.items():
            number = int(edges.searchsorted(slot, side="right")) - 1
            bad[number][slot - shards[number].start] = why
    found = scatter.by_shard(spilled, run)
    return [shard._replace(slices=found.get(at), bad=dict(sorted(bad[at].items()))) for at, shard in enumerate(shards)]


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
    makers = [functools.partial(_as_row, shard._replace(files=())) for shard in shards]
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
    calls = [Call(operator.methodcaller("write", shard._replace(files=())), shard.files) for shard in shards]
    return run("Preparing", calls, writer)


def _gets_a_cpu(run: Runner) -> bool:
    """Where trainers hold them all, the task pool runs tasks that reserve none. Ray Data would wait for ever."""

    def has_one() -> bool:
        import ray

        return bool(ray.get_runtime_context().get_assigned_resources().get("CPU"))

    return all(run("Starting", [Call(has_one, [])]))


def _order_of(shuffled: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """What of a manifest's `shuffle` decides where the samples lie."""
    if not shuffled or not shuffled["within"]:
        return None
    return {name: shuffled[name] for name in ("seed", "within", "listed") if name in shuffled}


def _of_an_earlier_release(folder: Location, seed: int) -> Arrangement | None:
    """States may depend on the order of such a store, so a rerun keeps it."""
    shuffled = (earlier := finished_manifest(folder)) and earlier.shuffle
    if not shuffled or "run" in shuffled or shuffled["seed"] != seed:
        return None
    warn(
        f"{folder}: it keeps the order of an earlier release, so that its states resume. To lay it out for reading, "
        "pass overwrite=True or choose a new folder."
    )
    return Arrangement(shuffled)


def write_store(
    batches: Indexed | Packed,
    reader: Reader,
    out: str | os.PathLike[str],
    shuffle: bool,
    shard_bytes: int,
    overwrite: bool,
) -> Prepared:
    """All samples of `reader`, with `shuffle` laid out for `batches`."""
    assert isinstance(reader, Storing)
    index, storage, options = reader.catalog.index, reader.storage(), batches.options
    folder = resolve_output(out, options.filesystem)
    base = reader.catalog.places.base
    source = read_manifest(base).checksum if folder != base and is_store(base) else None
    if folder == base and not index.about.prepared:
        raise LoaderError(f"{folder}: this is the loader's own input. Choose a new or empty folder.")
    with writing(folder), scratch_folder(folder) as scratch, runner(options) as run:
        arrangement = None
        if shuffle:
            earlier = None if overwrite else _of_an_earlier_release(folder, options.seed)
            arrangement = earlier or arrange(batches, storage)
        elif folder == base and index.about.shuffle:  # An upgrade keeps the order, on which states may depend.
            arrangement = Arrangement(index.about.shuffle)
        shuffled = arrangement.shuffle if arrangement else None
        order = _order_of(shuffled)
        with_ids = order is not None and storage.files_mix
        writer = _ShardWriter(
            reader, folder, scratch, arrangement, with_ids, options.on_error, options.max_errors, overwrite
        )
        found, done = shards_by_key(folder), None
        before = {name for names in found.values() for name in names}
        shards = [
            shard._replace(found=found.get(shard.key, ()))
            for shard in _plan(reader, storage, order, shard_bytes, source)
        ]
        if on_ray(options):
            cluster.check_shared(folder / STORE_MARK, options.ray_remote_args or {}, "out")
        if _reads_at_random(reader.catalog, order):
            shards = _scattered(shards, writer, storage.file_bytes, shard_bytes, run)
        elif on_ray(options) and _gets_a_cpu(run):
            done = _by_ray_data(shards, writer, options)
        # The task pool also takes over from a pipeline that crashed, since it can tell which files are to blame.
        results, statistics = done or (_by_calls(shards, writer, run), "")
        store, skipped = StoreIndex(folder), list(index.skipped)
        for written in results:
            store.add(written._replace(new=written.new or written.shard.file not in before))
            skipped += written.bad
            enforce_budget(skipped, options.on_error, options.max_errors)
        tables = arrangement.arrays(index) if arrangement else {}
        counts = store.finish(_manifest(reader, storage, shuffled), reader.catalog.plans, tables)
        if shuffled:
            carry_plans_in_stored_order(batches, folder, store.shards, run)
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
        index_columns=about.index_columns,
        contents=about.contents,
        notices=index.notices,
    )
