"""`prepare` of a Dataset: its rows become the store of a table."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray.data

from raydata_loaders.columns import sort as sorting
from raydata_loaders.columns.arrow_types import chunk_of
from raydata_loaders.columns.cells import Chunk
from raydata_loaders.columns.schema import ORDER, Schema, finished, join_all
from raydata_loaders.columns.sort import KeyRange, SortedFile, SortedRun, SortOptions
from raydata_loaders.columns.table_store import TableIndex, TableShard, alike, store_chunk
from raydata_loaders.datasets.guards import varies_in
from raydata_loaders.datasets.loader_store import Prepared
from raydata_loaders.datasets.pipeline import Outcome, Step, keep_every_block, write_through
from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import STORE_MARK
from raydata_loaders.files.location import Location, resolve_output
from raydata_loaders.index.scanner import Call, Runner
from raydata_loaders.index.store.folder import delete_files, scratch_folder, writing
from raydata_loaders.options import Options
from raydata_loaders.runtime.calls import runner
from raydata_loaders.runtime.ray import cluster, internals


def _with_own_id(block: pa.Table, key: str | None) -> pa.Table:
    """A reader gave the input's `id` an underscore, to make room for its numbers. A store has numbers of its own."""
    if not {"id", "id_"} <= set(block.column_names):
        return block
    block = block.drop_columns("id")
    return block if key == "id_" else block.rename_columns({"id_": "id"})


def _in_chunks(
    keep: Callable[[Chunk], Any], key: str | None, shard_bytes: int, of_reader: bool, block: pa.Table
) -> Iterator[Any]:
    """After a reader of ours, `valid` marks the rows that count. In any other Dataset it is a column of the data."""
    if of_reader and "valid" in block.column_names and not (valid := block["valid"].to_numpy().astype(bool)).all():
        block = block.filter(valid)
    block = _with_own_id(block, key)
    count = min(block.num_rows, max(1, round(block.nbytes / shard_bytes)))
    for start, stop in itertools.pairwise(block.num_rows * at // max(1, count) for at in range(count + 1)):
        yield keep(chunk_of(block[start:stop]))


def _run(dataset: ray.data.Dataset, step: Step, folder: Location) -> Outcome:
    if (own := internals.with_own_context(dataset)) is not None:
        keep_every_block(own)
    elif dataset.context.max_errored_blocks:
        raise LoaderError("The Dataset may drop blocks that fail. Set its context's max_errored_blocks to 0.")
    try:
        outcome = write_through(dataset if own is None else own, step)
    except LoaderError:
        raise
    except Exception as error:
        said = [line for line in str(error).splitlines() if "Error: " in line or "Exception: " in line] or [repr(error)]
        raise LoaderError(
            f"The Dataset failed, so {folder} has no new store. Mend it and run prepare again. Ray says: "
            + " ".join(line.strip() for line in dict.fromkeys(said))[:2000]
        ) from error
    if not outcome.notes:
        raise LoaderError(f"The Dataset has no rows, so {folder} has no new store. Check its paths and filters.")
    internals.lend_statistics(outcome.dataset, dataset)
    return outcome


def _merge_to_file(stretch: KeyRange, shared: tuple[Schema, SortOptions]) -> SortedFile:
    return sorting.write_sorted(sorting.merged(stretch, *shared), shared[1])


def _merge_to_shard(folder: Location, stretch: KeyRange, shared: tuple[Schema, SortOptions]) -> TableShard:
    schema, how = shared
    without_order = Schema(schema.rows, tuple(field for field in schema.fields if field.name != ORDER))
    return store_chunk(folder, sorting.merged(stretch, schema, how), without_order, how.key)


def _in_order(runs: list[SortedRun], how: SortOptions, folder: Location, run: Runner) -> Iterator[TableShard]:
    shared = finished(join_all(file.schema for each_run in runs for file in each_run.files)), how

    def merging(task: Callable[..., Any], stretches: Sequence[KeyRange]) -> Iterator[Any]:
        return run(
            "Sorting", [Call(functools.partial(task, stretch), [str(how.folder)]) for stretch in stretches], shared
        )

    while sorting.too_many(runs, how.shard_bytes):
        groups = [runs[at : at + sorting.MOST_FILES] for at in range(0, len(runs), sorting.MOST_FILES)]
        planned = [sorting.stretches(group, how.shard_bytes) for group in groups]
        files = iter(list(merging(_merge_to_file, [stretch for stretches in planned for stretch in stretches])))
        delete_files(how.folder, [file.name for done in runs for file in done.files])
        runs = [
            SortedRun(list(itertools.islice(files, len(stretches))), [mark for done in group for mark in done.marks])
            for group, stretches in zip(groups, planned, strict=True)
        ]
    return merging(functools.partial(_merge_to_shard, folder), sorting.stretches(runs, how.shard_bytes))


def write_table_store(
    dataset: ray.data.Dataset, out: str | os.PathLike[str], key: str | None, shuffle: bool, shard_bytes: int
) -> Prepared:
    folder = resolve_output(out, None)
    with writing(folder), scratch_folder(folder) as scratch, runner(Options()) as run:
        cluster.check_shared(folder / STORE_MARK, {}, "out")
        index, how = TableIndex(folder, key), SortOptions(scratch, key, shuffle, shard_bytes)
        unsorted = key is None and not shuffle
        keep = functools.partial(store_chunk, folder) if unsorted else functools.partial(sorting.start_run, how=how)
        step = functools.partial(_in_chunks, keep, key, shard_bytes, varies_in(dataset) is not None)
        try:
            notes, written = _run(dataset, step, folder)
            for shard in alike(notes, folder, run) if unsorted else _in_order(notes, how, folder, run):
                index.add(shard)
        except BadData as bad:
            raise LoaderError(f"In the Dataset, {bad} {folder} has no new store.") from None
        return Prepared(index.finish(shuffle), written.stats())
