"""The last two operators of `prepare`'s Ray Data pipeline: a `map_batches` that writes shards, and a sink."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import ray.data
from ray import cloudpickle
from ray.data.block import BlockAccessor
from ray.exceptions import RayTaskError

from raydata_loaders.datasets.functions import PerWorker
from raydata_loaders.runtime.failure import Failure

# It writes the files that a block becomes, and gives a note about each for the driver.
Step = Callable[[pa.Table], Iterable[Any]]


class Outcome(NamedTuple):
    """The notes in the order of the blocks, and the Dataset that was written, which has Ray's statistics."""

    notes: list[Any]
    dataset: ray.data.Dataset


class EncodeShards:
    def __init__(self, step: Step) -> None:
        self._step = PerWorker(step)

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        try:
            notes = list(map(pickle.dumps, self._step.get()(block)))
        except Exception as error:
            # Ray would replace an exception from here with its own, so the sink raises it.
            notes = [cloudpickle.dumps(Failure(error))]
        yield pa.table({"note": pa.array(notes, pa.large_binary())})


class _Stopped(Exception):
    """Carries a `Failure` through Ray Data, with a message for its log."""

    def __str__(self) -> str:
        return self.args[0]


class _Store(ray.data.Datasink[list[Any]]):
    def __init__(self) -> None:
        self.notes: list[Any] = []

    def write(self, blocks: Iterable[Any], ctx: Any) -> list[Any]:
        rows = (row for block in blocks for row in BlockAccessor.for_block(block).to_arrow().to_pylist())
        notes = []
        for row in rows:
            if isinstance(note := pickle.loads(row["note"]), Failure):
                raise _Stopped(str(note.exception()), row["note"])
            notes.append(note)
        return notes

    def on_write_complete(self, write_result: Any) -> None:
        self.notes = [note for notes in write_result.write_returns for note in notes or ()]


def keep_every_block(dataset: ray.data.Dataset) -> None:
    """And keep them in order. This changes the Dataset's context, so that must not be the user's."""
    dataset.context.max_errored_blocks = 0
    dataset.context.execution_options.preserve_order = True


def write_through(dataset: ray.data.Dataset, step: Step, **remote_args: Any) -> Outcome:
    """What `step` raises keeps its type."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ray_remote_args")  # Ray has no keyword of its own for `max_retries`.
        encoded = dataset.map_batches(EncodeShards(step), batch_size=None, batch_format="pyarrow", **remote_args)
    sink = _Store()
    try:
        encoded.write_datasink(sink, ray_remote_args=remote_args)
    except RayTaskError as error:
        if not isinstance(error.cause, _Stopped):
            raise
        raised = pickle.loads(error.cause.args[1]).exception()
    else:
        return Outcome(sink.notes, encoded)
    raise raised
