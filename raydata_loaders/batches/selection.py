"""Some or all of a reader's samples, and dividing them into buckets.

Lists with an entry for each sample live in the cache, so that workers map them and do not rebuild them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from typing_extensions import Self

from raydata_loaders.arrays import Chunked
from raydata_loaders.index.array_file import Arrays
from raydata_loaders.index.metadata import SampleColumn, texts
from raydata_loaders.index.narrow_ids import NarrowIds
from raydata_loaders.index.reader import Reader
from raydata_loaders.plan.batching import ByFile, InParts, Sorting
from raydata_loaders.plan.buckets import Buckets, sort_each
from raydata_loaders.plan.external_sort import parts

CHUNK = 1 << 18


class Opens(Protocol):
    """Named arrays, in the cache or in memory."""

    def open(self) -> dict[str, np.ndarray]: ...


class Choosable(Protocol):
    """The samples of a loader, or for packed rows its documents."""

    @property
    def splits(self) -> tuple[dict[str, Any], ...]:
        """A JSON-able note of each split that led here."""

    @property
    def choices(self) -> tuple[dict[str, Any], ...]:
        """A JSON-able note of each filter or list of ids that led here."""

    @property
    def id_limit(self) -> int:
        """All ids of the data are below it."""

    def __len__(self) -> int: ...

    def chunks(self, size: int = CHUNK) -> Iterator[np.ndarray]:
        """The ids in ascending order."""

    def metadata(self) -> dict[str, SampleColumn]:
        """The columns that are known without a pass over the input."""

    def cached(self, what: str, key: Any, build: Callable[[], dict[str, Any]], portable: bool = False) -> Opens: ...

    def narrowed(self, kept: Any, note: dict[str, Any]) -> Self:
        """With only the `ids` in `kept`, which `cached` gave."""

    def part(self, kept: Any, note: dict[str, Any]) -> Self:
        """As `narrowed`, by a split."""


@dataclass(frozen=True)
class Selection:
    """The sorted ids in `subset`, or else all."""

    reader: Reader
    subset: Arrays | None = None
    splits: tuple[dict[str, Any], ...] = ()
    choices: tuple[dict[str, Any], ...] = ()

    def ids(self) -> np.ndarray | None:
        return None if self.subset is None else self.subset.open()["ids"]

    def __len__(self) -> int:
        ids = self.ids()
        return self.reader.catalog.index.num_samples if ids is None else len(ids)

    @property
    def id_limit(self) -> int:
        return self.reader.catalog.index.num_samples

    def fingerprint(self) -> dict[str, Any]:
        return {"split": self.splits, **({"choice": self.choices} if self.choices else {})}

    def _files(self, ids: np.ndarray) -> pa.Array:
        catalog = self.reader.catalog
        numbers = catalog.index.find(ids)[0]
        first = np.diff(numbers, prepend=-1) != 0
        names = texts([catalog.shown(number) for number in numbers[first].tolist()])
        return pa.DictionaryArray.from_arrays(first.cumsum(dtype=np.int32) - 1, names)

    def metadata(self) -> dict[str, SampleColumn]:
        """A column of the input that is called `file` gets an underscore."""
        own = {"file_" if name == "file" else name: column for name, column in self.reader.metadata().items()}
        return {"id": SampleColumn.of_rows(np.asarray), "file": SampleColumn(self._files), **own}

    def narrowed(self, kept: Arrays, note: dict[str, Any]) -> Selection:
        return replace(self, subset=NarrowIds.of(kept), choices=(*self.choices, note))

    def part(self, kept: Arrays, note: dict[str, Any]) -> Selection:
        return replace(self, subset=kept, splits=(*self.splits, note))

    def per_file(self) -> np.ndarray:
        ids, starts = self.ids(), self.reader.catalog.index.starts
        return np.diff(starts if ids is None else np.searchsorted(ids, starts))

    def shown(self, number: int) -> str:
        ids = self.ids()
        where = self.reader.locate(number if ids is None else int(ids[number]))
        return ", ".join([where.pop("file"), *(f"{name} {value}" for name, value in where.items())])

    def cached(self, what: str, key: Any, build: Callable[[], Mapping[str, Any]], portable: bool = False) -> Arrays:
        """Arrays that follow from these samples and `key`. `Catalog.derived` says which are `portable`."""
        subset = self.subset and (self.subset.key or self.subset.file.name)
        portable = portable and (self.subset is None or self.subset.key is not None)
        return self.reader.catalog.derived(what, [subset, self.reader.options(), key], build, portable)

    def _unsorted_sizes(self) -> np.ndarray:
        """Of the buckets, if those do not go by length."""
        sizes = self.per_file() if isinstance(self.reader.batching, ByFile) else np.array([len(self)])
        return sizes[sizes > 0]

    def buckets(self, runs: bool, ties: str) -> tuple[Buckets, Arrays | None]:
        """The buckets, and as `ids` their members end to end, unless those are all ids in order.

        With `runs` the members are slots, in stored order within each bucket.
        """
        batching, catalog = replace(self.reader.batching, ties=ties), self.reader.catalog
        if not isinstance(batching, Sorting) and (self.subset is None or not runs or catalog.layout is None):
            return Buckets(None, self._unsorted_sizes(), None), self.subset

        def ids(part: slice) -> np.ndarray:
            return np.arange(part.start, part.stop) if (own := self.ids()) is None else own[part]

        def members(part: slice) -> np.ndarray:
            return catalog.slots(ids(part)) if runs else ids(part)

        def build() -> dict[str, Any]:
            if isinstance(batching, Sorting):
                samples = InParts(len(self), lambda part, key: self.reader.lengths(ids(part), key), members, self.shown)
                order, sizes, rows = batching.divide_in_parts(samples)
            else:
                order, sizes, rows = lambda: map(members, parts(len(self))), self._unsorted_sizes(), None
            limit = catalog.index.num_samples
            listed = Chunked("int64", (len(self),), lambda: sort_each(order(), sizes, limit) if runs else order())
            return {"ids": listed, "sizes": sizes, **({} if rows is None else {"rows": rows})}

        stored = self.cached("plan", [repr(batching), runs and [catalog.about.shuffle]], build, portable=True)
        arrays = stored.open()
        rows = np.array(arrays["rows"]) if "rows" in arrays else None
        return Buckets(None, np.array(arrays["sizes"]), rows), stored

    def chunks(self, size: int = CHUNK) -> Iterator[np.ndarray]:
        ids, total = self.ids(), len(self)
        for start in range(0, total, size):
            yield np.arange(start, min(start + size, total)) if ids is None else ids[start : start + size]
