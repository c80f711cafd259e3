"""A Ray Dataset whose blocks come from a list of functions."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from raydata_loaders.datasets.executions import DatasetOrigin
from raydata_loaders.datasets.guards import GuardedSource
from raydata_loaders.runtime.ray import pickles

Makers = Sequence[Callable[[], pa.Table]]


@functools.lru_cache(maxsize=4)
def _unpickled(pickled: bytes) -> Any:
    return pickles.loads(pickled)


class PerWorker:
    """A value that each worker unpickles once, so that what it has opened and checked serves its later tasks."""

    def __init__(self, value: Any) -> None:
        self._pickled = pickles.dumps(value)

    def get(self) -> Any:
        return _unpickled(self._pickled)


def _blocks(make: Callable[[], pa.Table]) -> Iterator[pa.Table]:
    yield make()


class _Functions(GuardedSource):
    def __init__(
        self, name: str, makers: Callable[[], Makers], rows: Sequence[int], origin: DatasetOrigin | None
    ) -> None:
        super().__init__(origin)
        self._name, self._makers, self._rows = name, makers, rows

    def get_name(self) -> str:
        return self._name

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ray.data.ReadTask]:
        return [
            ray.data.ReadTask(
                functools.partial(_blocks, make),
                BlockMetadata(num_rows=rows, size_bytes=None, exec_stats=None, input_files=None),
            )
            for make, rows in zip(self._makers(), self._rows, strict=True)
        ]


def from_functions(
    name: str,
    makers: Callable[[], Makers],
    rows: Sequence[int],
    origin: DatasetOrigin | None = None,
    **remote_args: Any,
) -> ray.data.Dataset:
    """One task and one block for each of `makers()`, with `rows` rows. Ray calls `makers` whenever it plans."""
    with warnings.catch_warnings():
        # The dict is deprecated, but older versions of Ray have a keyword for only some of its keys.
        warnings.filterwarnings("ignore", ".*ray_remote_args")
        return ray.data.read_datasource(
            _Functions(name, makers, rows, origin),
            override_num_blocks=len(rows),
            ray_remote_args=remote_args or None,
        )
