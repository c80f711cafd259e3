"""An index together with the places of the data that it points to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydata_loaders.arrays import bounds
from raydata_loaders.digests import digest
from raydata_loaders.errors import StorageError
from raydata_loaders.files.disk import could_hold
from raydata_loaders.files.fetcher import Fetcher
from raydata_loaders.files.listing import File, shown_path
from raydata_loaders.files.location import Location
from raydata_loaders.files.maps import Watch, any_cut_short
from raydata_loaders.files.regions import REGION, Regions
from raydata_loaders.files.stage import StagedCopy, staged_size
from raydata_loaders.index.array_file import Arrays, Summary, discard, is_paged
from raydata_loaders.index.cache import Cache
from raydata_loaders.index.index import About, Index, note
from raydata_loaders.index.parts import FileRef
from raydata_loaders.index.store.checked_shards import CHECKSUMS
from raydata_loaders.index.store.plans import stored_arrays
from raydata_loaders.notices import Notice, merged, refuse_doubts
from raydata_loaders.options import Limits
from raydata_loaders.pickling import WithoutCaches
from raydata_loaders.plan.external_sort import parts
from raydata_loaders.plan.layout import Layout, layout_of
from raydata_loaders.plan.sketch import FLOATS


@dataclass(frozen=True)
class Places:
    """The two folders that an index's file names count from."""

    base: Location
    cache: Cache

    def folder(self, ref: FileRef) -> Location:
        return self.cache.folder if ref.cached else self.base

    def file(self, ref: FileRef) -> File:
        return File.at(self.folder(ref), ref.name, ref.stat)


class Catalog(WithoutCaches):
    """An index and the data that it points to. It pickles as a few paths.

    Where samples only name their payloads, as a manifest's do, `bulk` is the catalog that has those. The index column
    `bulk` has each sample's id there, if that differs from its own.
    """

    def __init__(
        self,
        arrays: Arrays,
        places: Places,
        limits: Limits,
        of_listing: Sequence[Notice] = (),
        bulk: Catalog | None = None,
    ) -> None:
        refuse_doubts(of_listing)
        self.arrays, self.places, self.limits, self.of_listing, self.bulk = arrays, places, limits, of_listing, bulk

    @functools.cached_property
    def _opened(self) -> list[tuple[Arrays, dict[str, np.ndarray]]]:
        """The index's file in the cache, and any in the store."""
        own = self.arrays.open()
        about = About(**note(own, "about"))
        stored = [self._in_store(about, about.index)] if about.index else []
        return [(self.arrays, own), *((arrays, arrays.open()) for arrays in stored)]

    def _in_store(self, about: About, name: str) -> Arrays:
        return stored_arrays(self.places.base, name, about.array_files[name], self.limits)

    @functools.cached_property
    def index(self) -> Index:
        return Index({name: array for _, opened in self._opened for name, array in opened.items()})

    @functools.cached_property
    def plans(self) -> dict[str, Arrays]:
        """What `derived` has given in this process and a store can carry, by key."""
        return {}

    def derived(self, what: str, key: Any, build: Callable[[], Mapping[str, Any]], portable: bool = False) -> Arrays:
        """Arrays that follow from the index and the JSON-able `key`: from the store or the cache, or else built.

        They are `portable` if a store of these samples would give the same for that key, in any order of its own.
        """
        name = f"{what}-{digest(key)}"
        if portable and name in self.about.plans:
            found = self._in_store(self.about, self.about.plans[name])
        else:
            found = self.places.cache.arrays(f"{what}-{digest([self.arrays.file.name, key])}", lambda: (build(), []))
        return self.plans.setdefault(name, replace(found, key=name)) if portable else found

    @property
    def about(self) -> About:
        return self.index.about

    def floats(self) -> dict[str, Any]:
        """For a fingerprint: the sketch of a keyed store's floats, if it has one."""
        return {FLOATS: self.index.tables[FLOATS]} if FLOATS in self.index.tables else {}

    @property
    def notices(self) -> list[Notice]:
        return merged([*self.of_listing, *self.index.notices])

    @functools.cached_property
    def layout(self) -> Layout | None:
        return layout_of(self.about.shuffle, self.index.starts, self.index.arrays)

    @functools.cached_property
    def _staged(self) -> np.ndarray:
        """For each region, whether it is staged: all that are remote if they fit, or else the cache's narrow copies."""
        regions, first = self.index.regions, self.index.num_files
        remote, cached = regions["remote"] > 0, np.zeros(len(regions), bool)
        held = regions["file"] >= first
        cached[held] = self.index.arrays["holder_stats"][regions["file"][held] - first, 3]
        for chosen in (remote, remote & cached):
            if not chosen.any() or could_hold(self._size_staged(chosen), self.limits.staged_bytes):
                return chosen
        return np.zeros_like(remote)

    @property
    def has_too_many_blobs(self) -> bool:
        """Whether its inputs are remote blobs that no node can stage. Then none needs the regions, one for each."""
        return self.about.blob_bytes > self.limits.staged_bytes

    def _size_staged(self, chosen: np.ndarray) -> int:
        return staged_size((self.index.regions["stop"] - self.index.regions["start"])[chosen])

    @property
    def access(self) -> str:
        """How samples are read: "local", "staged" or "ranged"."""
        if self.bulk:
            return self.bulk.access
        if self.has_too_many_blobs:
            return "ranged"
        regions = self.index.regions
        remote = (regions["remote"] > 0) & (regions["stop"] > regions["start"])
        return "local" if not remote.any() else "staged" if self._staged[remote].all() else "ranged"

    def copies(self) -> dict[str, int]:
        """The bytes that a node would stage, by a name that is the same wherever loaders share them."""
        own = {self.arrays.file.name: self._size_staged(self._staged)}
        return own | (self.bulk.copies() if self.bulk else {})

    @property
    def stored_row_bytes(self) -> int:
        """The mean size of a sample in the regions whose samples lie side by side, unlike clips in their own files."""
        if self.bulk:
            return self.bulk.stored_row_bytes
        regions = self.index.arrays["regions"][self.about.files if self.about.blob_bytes else 0 :].view(REGION)[:, 0]
        return int((regions["stop"] - regions["start"])[regions["remote"] > 0].sum()) // self.index.num_samples

    @functools.cached_property
    def input(self) -> Callable[[int], File]:
        """Gives the file of a number, as `Index.file` counts them."""
        index, places = self.index, self.places
        return functools.lru_cache(maxsize=1 << 14)(lambda number: places.file(index.file(number)))

    @functools.cached_property
    def fetcher(self) -> Fetcher:
        index, places = self.index, self.places
        regions = Regions(index.regions, index.arrays[CHECKSUMS], self.input)
        staged = (regions.rows["stop"] > regions.rows["start"])[self._staged].any()
        key = digest([self.arrays.file.name, int(self._staged.sum())])
        stage = StagedCopy(regions, self._staged, key, self.limits) if staged else None
        return Fetcher(regions, self.limits, stage, functools.partial(_damaged, index, places))

    @functools.cached_property
    def map_ends(self) -> list[tuple[File, np.ndarray]]:
        """The files of the index that are mapped, each with its last array."""
        return [(arrays.file, [*found.values()][-1]) for arrays, found in self._opened if not is_paged(arrays.file)]

    @functools.cached_property
    def watch(self) -> Watch:
        return Watch()

    def slots(self, ids: np.ndarray) -> np.ndarray:
        """Where the samples are in stored order."""
        return ids if self.layout is None else self.layout.slots(ids)

    def summary(self, name: str) -> Summary:
        """Of an index column of integers. Unlike a whole `index_column`, it costs nothing."""
        for arrays, _ in self._opened:
            if noted := arrays.summary(f"sample/{name}"):
                return noted
        values = self.index.arrays[f"sample/{name}"]
        return Summary(int(values.min()), int(values.max()), float(values.mean()))

    def index_column(self, name: str, ids: np.ndarray | None = None) -> np.ndarray:
        """A column that the index holds itself, for `ids` or for all samples."""
        values = self.index.arrays[f"sample/{name}"]
        if ids is None:
            return np.asarray(values) if self.layout is None else values[self.slots(np.arange(len(values)))]
        return values[self.slots(np.asarray(ids))]

    def sum_by_file(self, name: str) -> np.ndarray:
        """Of an index column of integers, by parts: `[files]` int64."""
        starts = np.asarray(self.index.starts)
        before = np.zeros(len(starts), np.int64)
        for part in parts(self.index.num_samples):
            sums = bounds(self.index_column(name, np.arange(part.start, part.stop)))
            before += sums[starts.clip(part.start, part.stop) - part.start]
        return np.diff(before)

    def payloads(self, ids: np.ndarray) -> tuple[Catalog, np.ndarray]:
        """The catalog that has the payloads of these samples, and their ids there."""
        if self.bulk is None:
            return self, ids
        return self.bulk, self.index_column("bulk", ids) if "bulk" in self.about.index_columns else ids

    def shown(self, number: int) -> str:
        """An input's name for people. A store knows only the relative one."""
        name = self.index.name(number)
        return shown_path(name if self.about.prepared else str(self.places.base / name))


def check_indexes(catalogs: Sequence[Catalog]) -> None:
    """Before a task reads them. Copying over a cache first empties each of its files."""
    ends = [end for catalog in catalogs for end in catalog.map_ends]
    if ends and any_cut_short([array for _, array in ends]):
        for file, array in ends:
            if any_cut_short([array]):
                raise file.location.changed()


def _damaged(index: Index, places: Places, number: int, first: int, last: int) -> StorageError:
    ref = index.file(number)
    if ref.cached:
        return discard(places.file(ref))
    return StorageError(
        f"{places.file(ref).location}: the file is damaged, or was replaced: bytes {first:,} to {last:,} fail their "
        "checksum. Run prepare again, which redoes only such shards, or restore the file."
    )
