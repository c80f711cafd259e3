"""Some or all of a reader's samples: dividing them into buckets, and splitting them.

Lists with an entry for each sample live in the cache, so that workers map them and do not rebuild them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from typing_extensions import Self

from raydata_loaders.errors import LoaderError
from raydata_loaders.index.array_file import Arrays, Chunked
from raydata_loaders.index.metadata import Lookup, SampleColumn, texts
from raydata_loaders.index.narrow_ids import NarrowIds
from raydata_loaders.index.reader import Reader
from raydata_loaders.plan import split
from raydata_loaders.plan.batching import ByFile, InParts, Sorting
from raydata_loaders.plan.buckets import Buckets, sort_each
from raydata_loaders.plan.sorting import parts

CHUNK = 1 << 18
_NAMED = 1 << 23  # `Reader.names` hashes the names of all files at each call.


class Opens(Protocol):
    """Named arrays, in the cache or in memory."""

    def open(self) -> dict[str, np.ndarray]: ...


class Choosable(Protocol):
    """The samples of a loader, or for packed rows its documents."""

    @property
    def choices(self) -> tuple[dict[str, Any], ...]:
        """A JSON-able note of each filter or list of ids that led here."""

    @property
    def id_limit(self) -> int:
        """All ids of the data are below it."""

    def __len__(self) -> int: ...

    def chunks(self) -> Iterator[np.ndarray]:
        """The ids in ascending order."""

    def metadata(self) -> dict[str, SampleColumn]:
        """The columns that are known without a pass over the input."""

    def cached(self, what: str, key: Any, build: Callable[[], dict[str, Any]]) -> Opens: ...

    def narrowed(self, kept: Any, note: dict[str, Any]) -> Self:
        """With only the `ids` in `kept`, which `cached` gave."""

    def split(self, sizes: Sequence[float], by: By, seed: int, stable: bool) -> Sequence[Self]: ...


@dataclass(frozen=True)
class ByColumn:
    """What a split keeps together: the samples with one value in `column`. `names` gives a hash of that value."""

    column: str
    names: Lookup
    key: Any  # as `SampleColumn.key`

    def __str__(self) -> str:
        return repr(self.column)


By = str | ByColumn | None


def noted(by: By) -> dict[str, Any]:
    """For the note of a split."""
    return {"by": by.column, "column": True} if isinstance(by, ByColumn) else {"by": by}


@dataclass(frozen=True)
class Selection:
    """The sorted ids in `subset`, or else all. `splits` has a JSON-able note of each split that led here."""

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

    def _where(self, keeps: Callable[[np.ndarray], np.ndarray], size: int = CHUNK) -> Chunked:
        """The ids for which `keeps` holds. Until they are written, they take a bit of memory for each sample."""
        marks = [np.packbits(keeps(ids)) for ids in self.chunks(size)]

        def chunks() -> Iterator[np.ndarray]:
            for ids, bits in zip(self.chunks(size), marks, strict=True):
                yield ids[np.unpackbits(bits, count=len(ids)).view(bool)]

        return Chunked("int64", (sum(int(np.count_nonzero(np.unpackbits(bits))) for bits in marks),), chunks)

    def _part(self, note: dict[str, Any], by: By, build: Callable[[], np.ndarray | Chunked]) -> Selection:
        key = [note, by.key] if isinstance(by, ByColumn) else note
        subset = self.cached("split", key, lambda: {"ids": build()}, portable=not isinstance(by, ByColumn))
        return replace(self, subset=subset, splits=(*self.splits, note))

    def split(self, sizes: Sequence[float], by: By, seed: int, stable: bool) -> list[Selection]:
        """A string in `by` is one of the reader's `groupings`."""
        if not isinstance(by, ByColumn):
            self.reader.check_split(by)
        return (
            self._split_by_name(split.fractions(sizes), by, seed) if stable else self._split_by_count(sizes, by, seed)
        )

    def _split_by_count(self, sizes: Sequence[float], by: By, seed: int) -> list[Selection]:
        def groups_of(ids: np.ndarray) -> np.ndarray:
            return by.names(ids) if isinstance(by, ByColumn) else self.reader.groups(str(by), ids)

        groups = None if by is None else np.unique(np.concatenate([np.unique(groups_of(ids)) for ids in self.chunks()]))
        unit = f"values of {by}" if isinstance(by, ByColumn) else f"{by or 'sample'}s"
        counts = split.share_out(sizes, len(self) if groups is None else len(groups), unit)

        def build(part: int) -> np.ndarray | Chunked:
            places, all_ids = split.members(counts, part, seed), self.ids()
            if groups is None:
                return places if all_ids is None else all_ids[places]
            own = np.zeros(len(groups), bool)
            own[places] = True
            return self._where(lambda ids: own[groups.searchsorted(groups_of(ids))])

        return [
            self._part({"counts": counts, "part": part, **noted(by), "seed": seed}, by, functools.partial(build, part))
            for part in range(len(counts))
        ]

    def _split_by_name(self, shares: list[float], by: By, seed: int) -> list[Selection]:
        names_of = by.names if isinstance(by, ByColumn) else functools.partial(self.reader.names, by)

        def build(part: int) -> Chunked:
            found = self._where(
                lambda ids: split.parts_by_name(names_of(ids), shares, seed, len(self.splits)) == part,
                CHUNK if isinstance(by, ByColumn) else _NAMED,
            )
            if not found.shape[0]:
                raise LoaderError(
                    f"By chance, a stable split into {shares} gives part {part} no {by or 'sample'}. Before any "
                    "training on it, pass another seed= or a larger share, or stable=False for exact sizes."
                )
            return found

        note = {"sizes": shares, **noted(by), "seed": seed, "stable": True}
        return [self._part({**note, "part": part}, by, functools.partial(build, part)) for part in range(len(shares))]
