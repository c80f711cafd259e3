"""What a reader can offer. Each is optional, and has one user."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Column, Ragged
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.reader import BadRows, Read, Request
from raydata_loaders.index.store.shards import Samples


@runtime_checkable
class GivingBatches(Protocol):
    """For a loader whose rows are the samples."""

    def read(self, request: Request) -> Read: ...


@dataclass(frozen=True)
class Storage:
    """What `prepare` must know before it writes a shard."""

    file_bytes: np.ndarray  # About how much of a store each file takes, going by that file alone.
    tables: Mapping[str, Any] = field(default_factory=dict)
    key: Any = None  # What a shard depends on, besides its files and the scan's options. JSON-able.
    speakers: Sequence[str] | None = None  # of each file
    files_mix: bool = True  # Whether samples of different files have one shape, and so can share a shard.


@runtime_checkable
class Storing(Protocol):
    """For `prepare`."""

    def storage(self) -> Storage: ...

    def samples(self, ids: np.ndarray, gather: Gatherer) -> tuple[Samples, BadRows]:
        """Whole samples, narrow and with nothing drawn, as a store keeps them."""


def damaged_rows(catalog: Catalog, ids: np.ndarray) -> BadRows:
    """Those of `ids` that were bad when their store was written, and that it keeps as zeros."""
    damaged = catalog.index.damaged
    slots = catalog.slots(ids).tolist() if damaged else []
    return {row: damaged[slot] for row, slot in enumerate(slots) if slot in damaged}


@dataclass(frozen=True)
class Description:
    """Each sample's length in `unit`, and its speaker or its class in each label column."""

    unit: str
    lengths: np.ndarray
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)


@runtime_checkable
class Describing(Protocol):
    """For `inspect`."""

    def describe(self, ids: np.ndarray) -> Description: ...


@runtime_checkable
class Previewing(Protocol):
    """For `inspect --batch`."""

    def preview(self, batch: Mapping[str, Any], row: int) -> str:
        """A row of a batch, as a person would read it."""


# A `Column` is widened, unless the user asks for narrow rows. An Arrow array is passed on as it is.
Rows = Mapping[str, np.ndarray | Column | Ragged | list[np.ndarray] | pa.Array]


@runtime_checkable
class GivingRows(Protocol):
    """For `read_*`, if a Dataset's rows are not simply the stored samples."""

    def rows(self, request: Request) -> tuple[Rows, BadRows]:
        """A row for each sample, as one batch of the request. Any draw is keyed by its seed and epochs."""
