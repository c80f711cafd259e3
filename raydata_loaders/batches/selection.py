"""Some or all of a reader's samples: dividing them into buckets, and splitting them.

Lists with an entry for each sample live in the cache, so that workers map them and do not rebuild them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydata_loaders.errors import LoaderError
from raydata_loaders.index.array_file import Arrays, Chunked
from raydata_loaders.index.reader import Reader
from raydata_loaders.options import one_of
from raydata_loaders.plan import split
from raydata_loaders.plan.batching import InParts, Sorting
from raydata_loaders.plan.buckets import Buckets, sort_each
from raydata_loaders.plan.sorting import parts

_CHUNK = 1 << 23


@dataclass(frozen=True)
class Selection:
    """The sorted ids in `subset`, or else all. `splits` has a JSON-able note of each split that led here."""

    reader: Reader
    subset: Arrays | None = None
    splits: tuple[dict[str, Any], ...] = ()

    def ids(self) -> np.ndarray | None:
        return None if self.subset is None else self.subset.open()["ids"]

    def __len__(self) -> int:
        ids = self.ids()
        return self.reader.catalog.index.num_samples if ids is None else len(ids)

    def lengths(self, key: str | None) -> np.ndarray:
        return self.reader.lengths(self.ids(), key)

    def per_file(self) -> np.ndarray:
        ids, starts = self.ids(), self.reader.catalog.index.starts
        return np.diff(starts if ids is None else np.searchsorted(ids, starts))

    def shown(self, number: int) -> str:
        ids = self.ids()
        where = self.reader.locate(number if ids is None else int(ids[number]))
        return ", ".join([where.pop("file"), *(f"{name} {value}" for name, value in where.items())])

    def goes_by_rows(self) -> bool:
        """Whether a stable split chose these samples by their rows in their files."""
        by_sample = any(note.get("stable") and note["by"] is None for note in self.splits)
        return by_sample and self.reader.keys(np.zeros(1, np.int64)) is None

    def cached(self, what: str, key: Any, build: Callable[[], Mapping[str, Any]], portable: bool = False) -> Arrays:
        """Arrays that follow from these samples and `key`. `Catalog.derived` says which are `portable`."""
        subset = self.subset and (self.subset.key or self.subset.file.name)
        portable = portable and (self.subset is None or self.subset.key is not None)
        return self.reader.catalog.derived(what, [subset, self.reader.options(), key], build, portable)

    def buckets(self, runs: bool, ties: str) -> tuple[Buckets, Arrays | None]:
        """The buckets, and as `ids` their members end to end, unless those are all ids in order.

        With `runs` the members are slots, in stored order within each bucket.
        """
        batching, catalog = replace(self.reader.batching, ties=ties), self.reader.catalog
        if not isinstance(batching, Sorting) and (self.subset is None or not runs or catalog.layout is None):
            return batching.divide(self), self.subset

        def ids(part: slice) -> np.ndarray:
            return np.arange(part.start, part.stop) if (own := self.ids()) is None else own[part]

        def members(part: slice) -> np.ndarray:
            return catalog.slots(ids(part)) if runs else ids(part)

        def build() -> dict[str, Any]:
            if isinstance(batching, Sorting):
                samples = InParts(len(self), lambda part, key: self.reader.lengths(ids(part), key), members, self.shown)
                order, sizes, rows = batching.divide_in_parts(samples)
            else:
                order, sizes, rows = lambda: map(members, parts(len(self))), batching.divide(self).sizes, None
            limit = catalog.index.num_samples
            listed = Chunked("int64", (len(self),), lambda: sort_each(order(), sizes, limit) if runs else order())
            return {"ids": listed, "sizes": sizes, **({} if rows is None else {"rows": rows})}

        stored = self.cached("plan", [repr(batching), runs and [catalog.about.shuffle]], build, portable=True)
        arrays = stored.open()
        rows = np.array(arrays["rows"]) if "rows" in arrays else None
        return Buckets(None, np.array(arrays["sizes"]), rows), stored

    def _chunks(self) -> Iterator[np.ndarray]:
        ids, total = self.ids(), len(self)
        for start in range(0, total, _CHUNK):
            yield np.arange(start, min(start + _CHUNK, total)) if ids is None else ids[start : start + _CHUNK]

    def _part(self, note: dict[str, Any], build: Callable[[], np.ndarray]) -> Selection:
        subset = self.cached("split", note, lambda: {"ids": build()}, portable=True)
        return replace(self, subset=subset, splits=(*self.splits, note))

    def split(self, sizes: Sequence[float], by: str | None, seed: int, stable: bool) -> list[Selection]:
        one_of("by", by, (None, *self.reader.groupings))
        self.reader.check_split(by)
        return (
            self._split_by_name(split.fractions(sizes), by, seed) if stable else self._split_by_count(sizes, by, seed)
        )

    def _split_by_count(self, sizes: Sequence[float], by: str | None, seed: int) -> list[Selection]:
        def present(by: str) -> np.ndarray:
            return np.unique(np.concatenate([np.unique(self.reader.groups(by, ids)) for ids in self._chunks()]))

        groups = None if by is None else present(by)
        counts = split.share_out(sizes, len(self) if groups is None else len(groups), f"{by or 'sample'}s")

        def build(part: int) -> np.ndarray:
            places, all_ids = split.members(counts, part, seed), self.ids()
            if by is None or groups is None:
                return places if all_ids is None else all_ids[places]
            return np.concatenate([ids[np.isin(self.reader.groups(by, ids), groups[places])] for ids in self._chunks()])

        return [
            self._part({"counts": counts, "part": part, "by": by, "seed": seed}, functools.partial(build, part))
            for part in range(len(counts))
        ]

    def _split_by_name(self, shares: list[float], by: str | None, seed: int) -> list[Selection]:
        def build(part: int) -> np.ndarray:
            named = ((ids, self.reader.names(by, ids)) for ids in self._chunks())
            found = [ids[split.parts_by_name(names, shares, seed, len(self.splits)) == part] for ids, names in named]
            if not any(map(len, found)):
                raise LoaderError(
                    f"By chance, a stable split into {shares} gives part {part} no {by or 'sample'}. Before any "
                    "training on it, pass another seed= or a larger share, or stable=False for exact sizes."
                )
            return np.concatenate(found)

        note = {"sizes": shares, "by": by, "seed": seed, "stable": True}
        return [self._part({**note, "part": part}, functools.partial(build, part)) for part in range(len(shares))]
