"""The fetcher: given all the byte ranges of a task, it brings them into memory, checked.

Local files are mapped, remote ones are read by concurrent ranged requests, and remote data that is small enough is
staged meanwhile. No reader needs to know which.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from raydata_loaders.errors import StorageError
from raydata_loaders.files import memory
from raydata_loaders.files.location import Stat
from raydata_loaders.files.maps import Watch, check_if_local, check_unchanged, map_for_gathering
from raydata_loaders.files.memory import InMemory
from raydata_loaders.files.prefetch import in_requests
from raydata_loaders.files.ranges import join_ranges
from raydata_loaders.files.regions import Checker, Regions
from raydata_loaders.files.requests import Requests
from raydata_loaders.files.stage import StagedCopy
from raydata_loaders.options import Limits

_TRIES = 3  # for a range that fails its checksum, which may have happened on the way
_ALWAYS_LOOKED_AT = 32  # files
_PROBES = 32
_COLD_SHARE = 0.02  # Waiting for one page costs about as much as asking for fifty.


class Fetcher:
    """One process's access to some regions. `stage` has those that are staged, if any are.

    `damaged` gives the error for the number of a file, and the first and last offset of bytes that fail their checksum.
    `threads` names its pool of them.
    """

    def __init__(
        self,
        regions: Regions,
        limits: Limits,
        stage: StagedCopy | None,
        damaged: Callable[[int, int, int], Exception],
        threads: str = "fetch",
    ) -> None:
        self._threads = threads
        self._damaged = damaged
        self._regions, self._limits, self._stage = regions, limits, stage
        rows = regions.rows
        self._bases = np.zeros(len(rows), np.int64)  # the address of each mapped region's file
        self._maps: dict[int, tuple[str, Stat]] = {}
        self._kept: list[np.ndarray] = []  # Outdated maps too, as another thread may be reading one.
        self._watch, self._cold = Watch(), False
        self._checker = Checker(regions)

    def fetch(self, regions: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, stage: bool = True) -> InMemory:
        """`offsets` count from the start of each region's file."""
        addresses, buffers = np.zeros(len(regions), np.int64), list[Any]()
        wanted: Any = slice(None) if sizes.all() else np.flatnonzero(sizes)
        regions, low, high = regions[wanted], offsets[wanted], (offsets + sizes)[wanted]
        if not len(regions):
            return InMemory(addresses, buffers)
        bases = self._at_hand(regions, low, high, stage, buffers)
        if not bases.all():
            missing = np.flatnonzero(bases == 0)
            bases[missing] = self._by_ranges(regions[missing], low[missing], high[missing], buffers)
        addresses[wanted] = bases + low
        return InMemory(addresses, buffers)

    def confirm(self, regions: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> None:
        """Raise if the bytes of a `fetch` changed while they were copied. A map shows each write to its file."""
        if self._maps and self._look(regions, probe=False):
            self.fetch(regions, offsets, sizes)

    def at_hand(self, regions: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> InMemory:
        """As `fetch`, but without the ranges that would take a request."""
        buffers = list[Any]()
        bases = self._at_hand(regions, offsets, offsets + sizes, True, buffers)
        return InMemory((bases + offsets) * (bases != 0), buffers)

    def _at_hand(
        self, regions: np.ndarray, low: np.ndarray, high: np.ndarray, stage: bool, buffers: list[Any]
    ) -> np.ndarray:
        """For each range that is mapped or staged, the address that offset 0 of its file would have. Else 0."""
        rows = self._regions.rows
        if ((low < rows["start"][regions]) | (high > rows["stop"][regions]) | (high < low)).any():
            raise StorageError("The index points outside a file. Run `raydata-loaders cache clear`, and try again.")
        if self._maps:
            self._look(regions, probe=True)
        bases = self._bases[regions]
        if not bases.all():
            for region in np.unique(regions[(bases == 0) & (rows["remote"][regions] == 0)]).tolist():
                if not self._map(region):
                    break
            bases = self._bases[regions]
            if self._stage and stage:
                bases += self._stage.bases(regions, low, high)
        buffers.append(self)
        there: Any = slice(None) if bases.all() else np.flatnonzero(bases)
        if bases.any():
            ranges = regions[there], low[there], high[there], bases[there]
            unsound = self._touch(*ranges)
            if self._stage:
                unsound = np.union1d(unsound, self._stage.unsound(*ranges))
            if len(unsound):  # The ranged read gives the right bytes, or names the file.
                unsound = np.arange(len(bases))[there][unsound]
                bases[unsound] = 0
                if self._stage:
                    self._stage.copy_again(regions[unsound], low[unsound], high[unsound])
        return bases

    # Maps

    def _map(self, region: int) -> bool:
        file = self._regions.file_of(region)
        stat = check_unchanged(file)
        mapped = map_for_gathering(file.location, stat)
        if mapped is not None:
            self._kept.append(mapped)
            self._maps[region] = file.location.path, stat
            self._bases[region] = memory.address(mapped)
        return mapped is not None

    def _look(self, regions: np.ndarray, probe: bool) -> bool:
        """Look at the mapped files of `regions`, and say whether any was touched.

        Of many files there is time for some only. The `probe` finds any other that was cut short.
        """
        if len(self._maps) <= _ALWAYS_LOOKED_AT:
            return sum(self._look_at(region) for region in list(self._maps) if self._bases[region]) > 0
        used = np.unique(regions) if 16 * len(regions) < len(self._bases) else np.flatnonzero(np.bincount(regions) > 0)
        used = used[self._bases[used] != 0]
        looked_at = used.tolist() if len(used) <= _ALWAYS_LOOKED_AT else self._watch.some(used)
        touched = list(map(self._look_at, looked_at))
        if probe and len(touched) < len(used):
            ends = (self._bases[used] + self._regions.rows["stop"][used] - 1)[self._bases[used] != 0]
            if not memory.can_read(ends):
                touched = list(map(self._look_at, used.tolist()))
        return any(touched)

    def _look_at(self, region: int) -> bool:
        """A store's shard may have any time, since its checksums vouch for it. If it is touched, they count anew."""
        path, stat = self._maps[region]
        with contextlib.suppress(OSError):
            now = os.stat(path)
            if (now.st_size, now.st_mtime_ns, now.st_ctime_ns) == stat:
                return False
        if check_unchanged(self._regions.file_of(region)) == stat:
            return False
        self._bases[region] = 0
        self._checker.forget(region)
        return True

    def _touch(self, regions: np.ndarray, low: np.ndarray, high: np.ndarray, bases: np.ndarray) -> np.ndarray:
        """Have the pages of mapped ranges read, and check them. Returns the ranges that fail."""
        reads = memory.disk_reads()
        if not self._cold:
            # A few first bytes show whether the data is in the page cache. Asking for pages that are costs time.
            probes = (bases + low)[:: 1 + len(low) // _PROBES]
            for few in (probes[:2], probes[2:]):
                if memory.disk_reads() == reads:
                    InMemory(few).rows(1)
        if self._cold or memory.disk_reads() != reads:
            _, _, first, last = join_ranges(regions, *self._regions.whole_pieces(regions, low, high), bases)
            memory.ask_for_pages(first, last - first)
        unsound = self._checker.unsound(regions, low, high, bases)
        self._cold = memory.disk_reads() - reads > _COLD_SHARE * len(low)
        return unsound

    # Ranged reads

    def _by_ranges(self, regions: np.ndarray, low: np.ndarray, high: np.ndarray, buffers: list[Any]) -> np.ndarray:
        request, of_region, first, last = join_ranges(regions, *self._regions.whole_pieces(regions, low, high))
        bases, due = np.zeros(len(first), np.int64), np.arange(len(first))
        for _ in range(_TRIES):
            fetched = self._read(of_region[due], first[due], last[due])
            buffers += fetched
            bases[due] = np.fromiter(map(memory.address, fetched), np.int64, len(due)) - first[due]
            owners, numbers = self._regions.pieces(of_region[due], first[due], last[due])
            at = due[owners]
            due = np.unique(at[~self._regions.checksums_match(of_region[at], numbers, bases[at])]) if len(at) else at
            if not len(due):
                return bases[request]
        raise self._damaged(int(self._regions.rows["file"][of_region[due[0]]]), int(first[due[0]]), int(last[due[0]]))

    def _read(self, regions: np.ndarray, first: np.ndarray, last: np.ndarray) -> list[Any]:
        spans = list(zip(regions.tolist(), first.tolist(), last.tolist(), strict=True))
        files = {region: self._regions.file_of(region) for region in np.unique(regions).tolist()}
        for file in files.values():  # A local one is beyond the limit on maps, or damaged.
            check_if_local(file)
        if not self._regions.rows["remote"][regions].any():
            return [files[region].location.get(start, stop - start) for region, start, stop in spans]
        with Requests(self._limits.requests, self._threads) as requests:
            sent = [
                [(requests.send(files[region].location.get, at, size), size) for at, size in in_requests(start, stop)]
                for region, start, stop in spans
            ]
            self._regions.fetch_checksums(regions, first, last)
            answers = (list(itertools.starmap(requests.take, parts)) for parts in sent)
            return [parts[0] if len(parts) == 1 else b"".join(parts) for parts in answers]
