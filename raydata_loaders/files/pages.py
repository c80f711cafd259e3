"""Reading a large file by pages: only those that are needed, each checked, and kept on the node for all its processes.

Such a file is whole pages, and then a uint32 for each: its CRC-32, XOR the file's `seed`. So a page from another place
or another file fails.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import bounds, groups, ranges
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.fetcher import Fetcher
from raydata_loaders.files.listing import File
from raydata_loaders.files.maps import any_cut_short
from raydata_loaders.files.memory import InMemory
from raydata_loaders.files.regions import REGION, Regions, checksums
from raydata_loaders.files.stage import SparseCopy
from raydata_loaders.options import Limits

PAGE = 4096

_SUMS_IN_A_PAGE = PAGE // 4
_TRIES = 3
_ROUND = 1 << 13  # The pages that are fetched, and so held in memory, at once.
_RETRY_SECONDS = 5
_MOST_IN_MEMORY = 1 << 13  # pages of each array that has no room on the disk
_EXACT_LOADS = 4
_FREE_PAGES = 16  # A request for so many takes hardly longer than one for a single page.
_PAGES_AHEAD = 1024
_SOON_WHOLE = 64 * _PAGES_AHEAD  # In a larger array, long requests would slow a run for long before they save any.


class PageSums:
    """The end of a paged file, from all its bytes before that."""

    def __init__(self) -> None:
        self._sums: list[np.ndarray] = []
        self._rest = b""

    def add(self, data: Any) -> None:
        view = memoryview(data)
        head = -len(self._rest) % PAGE
        self._rest += view[:head]
        if len(self._rest) % PAGE == 0:
            whole = len(view) - (len(view) - head) % PAGE
            self._sums += [checksums(self._rest, PAGE), checksums(view[head:whole], PAGE)]
            self._rest = bytes(view[whole:])

    def finish(self) -> tuple[bytes, int]:
        """The bytes that fill the last page and follow it, and the seed."""
        self.add(padding := bytes(-len(self._rest) % PAGE))
        sums = np.concatenate(self._sums)
        seed = crc32(sums.data)
        return padding + (sums ^ np.uint32(seed)).tobytes(), seed


class PagedFile:
    """One process's access to such a file. `damaged` gives the error for a page that keeps failing its checksum."""

    def __init__(self, file: File, seed: int, limits: Limits, damaged: Callable[[], Exception]) -> None:
        self.key = [str(file.location), file.location.endpoint, file.stat, seed]
        self.limits = limits
        self._seed = seed
        self._damaged = damaged
        count = file.size // (PAGE + 4)
        self._sums = np.zeros(count, np.uint32)  # Untouched pages of zeros take no memory.
        self._has_sums = np.zeros(-(-count // _SUMS_IN_A_PAGE), bool)
        region = np.zeros(1, REGION)
        region["stop"], region["remote"], region["mark"] = file.size, file.location.remote is not None, -1
        regions = Regions(region, self._sums[:0], lambda _: file)
        self._fetcher = Fetcher(regions, limits, None, lambda *_: damaged(), threads="pages")

    def _fetch(self, pages: np.ndarray) -> np.ndarray:
        """Any checksums that are not known yet come in the same round trip."""
        blocks = np.unique(pages // _SUMS_IN_A_PAGE)
        blocks = blocks[~self._has_sums[blocks]]
        block_sizes = np.minimum(PAGE, self._sums.nbytes - blocks * PAGE)
        offsets = np.concatenate([pages, len(self._sums) + blocks]) * PAGE
        sizes = np.concatenate([np.full(len(pages), PAGE), block_sizes])
        fetched = self._fetcher.fetch(np.zeros(len(sizes), np.int64), offsets, sizes)
        fetched[len(pages) :].copy(block_sizes, self._sums, blocks * PAGE)
        self._has_sums[blocks] = True
        return fetched[: len(pages)].rows(PAGE)

    def read(self, pages: np.ndarray) -> np.ndarray:
        """`[N, PAGE]` uint8."""
        out, due = np.empty((len(pages), PAGE), np.uint8), np.arange(len(pages))
        for _ in range(_TRIES if len(pages) else 0):
            out[due] = data = self._fetch(pages[due])
            due = due[checksums(data, PAGE) ^ np.uint32(self._seed) != self._sums[pages[due]]]
            if not len(due):
                break
            self._has_sums[pages[due] // _SUMS_IN_A_PAGE] = False  # The fault may be theirs.
        if len(due):
            raise self._damaged()
        return out


class _Kept:
    """A node's copy of some pages, and after them the CRC-32 of each that is there. `known` are those found sound."""

    def __init__(self, copy: SparseCopy, count: int) -> None:
        self.copy = copy
        self.pages = copy.data[: count * PAGE].reshape(count, PAGE)
        self.known = np.zeros(count, bool)
        self.complete = False
        self._sums = copy.data[count * PAGE :].view(np.uint32)

    def missing(self, pages: np.ndarray) -> np.ndarray:
        pages = pages[~self.known[pages]]
        there = pages[self._sums[pages] != 0]
        found = np.array([crc32(self.pages[page].data, 1) for page in there.tolist()], np.uint32)
        self.known[there[found == self._sums[there]]] = True
        self.complete = self.complete or (len(there) > 0 and bool(self.known.all()))
        return pages[~self.known[pages]]

    def keep(self, pages: np.ndarray, data: np.ndarray) -> None:
        """As far as the disk allows. They count as known only once they are read back."""
        with contextlib.suppress(OSError):
            if self.copy.has_room(data.nbytes):
                sums = np.array([crc32(page.data, 1) for page in data], np.uint32)
                edges = [*np.flatnonzero(np.diff(pages, prepend=-2) != 1).tolist(), len(pages)]
                runs = [(int(pages[start]), slice(start, stop)) for start, stop in zip(edges, edges[1:], strict=False)]
                parts = [(first * PAGE, data[run]) for first, run in runs]
                self.copy.write(parts + [(self.pages.size + 4 * first, sums[run]) for first, run in runs])


# For other extents of the same file, the offsets and the width of rows that will be asked for next.
Also = Callable[[], Sequence[tuple["Extent", np.ndarray, int]]]


class Extent:
    """`size` bytes of a paged file, from the page `first` on. It has a copy of its own, so unused ones take no room."""

    def __init__(self, file: PagedFile, first: int, size: int) -> None:
        self._file = file
        self._first = first
        self._count = -(-size // PAGE)
        self._kept: _Kept | None = None
        self._tried_at = -float("inf")
        self._in_memory: dict[int, np.ndarray] = {}
        self._loads = 0

    def _on_disk(self) -> _Kept | None:
        if (kept := self._kept) and any_cut_short([kept.copy.data]):
            kept = self._kept = None
        if kept is None and time.monotonic() - self._tried_at > _RETRY_SECONDS:
            self._tried_at = time.monotonic()
            key, sums = digest([self._file.key, self._first]), 4 * self._count
            with contextlib.suppress(OSError, LoaderError):
                if copy := SparseCopy.open(key, self._count * PAGE, sums, self._file.limits):
                    kept = self._kept = _Kept(copy, self._count)
        return kept

    def _missing(self, pages: np.ndarray) -> np.ndarray:
        pages = kept.missing(pages) if (kept := self._on_disk()) else pages
        return pages[[page not in self._in_memory for page in pages.tolist()]] if self._in_memory else pages

    def _with_neighbours(self, pages: np.ndarray) -> np.ndarray:
        """The first batches wait for no byte that they do not need. An epoch needs all, so later requests grow."""
        self._loads += 1
        has_room = (self._kept and not self._in_memory) or self._count <= _MOST_IN_MEMORY
        if self._loads <= _EXACT_LOADS or not has_room:
            return pages
        most = max(_FREE_PAGES, _PAGES_AHEAD // len(pages)) if self._count <= _SOON_WHOLE else _FREE_PAGES
        width = 1 << min(self._loads - _EXACT_LOADS, most.bit_length() - 1)
        firsts = np.unique(pages // width) * width
        if len(firsts) * width > _ROUND:
            return pages
        return np.union1d(pages, self._missing(ranges(firsts, np.minimum(width, self._count - firsts))))

    def _keep(self, pages: np.ndarray, data: np.ndarray) -> None:
        if kept := self._kept:
            kept.keep(pages, data)
            left = np.isin(pages, kept.missing(pages))
            pages, data = pages[left], data[left]
            if len(pages) and kept.copy.location.stat() is None:
                self._kept = None
        if len(self._in_memory) + len(pages) > _MOST_IN_MEMORY:
            self._in_memory = {}
        self._in_memory.update(zip(pages.tolist(), data.copy(), strict=True))

    def _pages_of(self, offsets: np.ndarray, width: int) -> np.ndarray:
        firsts = offsets // PAGE
        return firsts if PAGE % width == 0 else ranges(firsts, (offsets + width - 1) // PAGE - firsts + 1)

    def _pages(self, pages: np.ndarray, also: Also | None = None) -> np.ndarray:
        """`[N, PAGE]` uint8, for sorted and distinct `pages`. What is missing comes in one round trip."""
        out, kept, in_memory = np.empty((len(pages), PAGE), np.uint8), self._on_disk(), self._in_memory
        due = np.arange(len(pages))
        if kept:
            there = ~np.isin(pages, kept.missing(pages))
            out[there], due = kept.pages[pages[there]], due[~there]
        if in_memory:
            held = np.array([page in in_memory for page in pages[due].tolist()], bool)
            for at in due[held].tolist():
                out[at] = in_memory[int(pages[at])]
            due = due[~held]
        if not len(due):
            return out
        wanted = [(self, pages[due])]
        for other, offsets, width in also() if also else ():
            wanted.append((other, other._missing(np.unique(other._pages_of(offsets, width)))))
        wanted = [(extent, extent._with_neighbours(own) if also else own) for extent, own in wanted if len(own)]
        data = self._file.read(np.concatenate([extent._first + own for extent, own in wanted]))
        edges = bounds([len(own) for _, own in wanted]).tolist()
        for (extent, own), start, stop in zip(wanted, edges, edges[1:], strict=False):
            extent._keep(own, data[start:stop])
        out[due] = data[wanted[0][1].searchsorted(pages[due])]
        return out

    def mapped(self) -> np.ndarray | None:
        """All of it as a memory map, once this process has found each page sound."""
        kept = self._kept
        return kept.copy.data if kept and kept.complete and not any_cut_short([kept.copy.data]) else None

    def rows(self, offsets: np.ndarray, width: int, also: Also = list) -> np.ndarray:
        """The `width` bytes at each of `offsets`, which are multiples of it, as a new array `[N, width]` uint8."""
        pages = self._pages_of(offsets, width)
        if (kept := self._on_disk()) and kept.known[pages].all():
            return InMemory.within(kept.pages, offsets).rows(width)
        if len(offsets) > _ROUND and len(rounds := groups(offsets // (_ROUND * PAGE))) > 1:
            out = np.empty((len(offsets), width), np.uint8)
            for _, at in rounds:
                out[at] = self.rows(offsets[at], width)
            return out
        pages = np.unique(pages)
        places = pages.searchsorted(offsets // PAGE) * PAGE + offsets % PAGE
        return InMemory.within(self._pages(pages, also), places).rows(width)

    def span(self, start: int, stop: int) -> np.ndarray:
        """Those bytes as uint8. They are a memory map if the node has room for them."""
        first, end = start // PAGE, -(-stop // PAGE)
        rounds = [np.arange(at, min(end, at + _ROUND)) for at in range(first, end, _ROUND)]
        for pages in rounds:
            if (kept := self._on_disk()) and len(kept.missing(pages)):
                self._pages(pages, list if len(rounds) == 1 else None)
            if not (kept and kept.known[pages].all()):
                break
        if (kept := self._on_disk()) and kept.known[first:end].all():
            return kept.copy.data[start:stop]
        data = np.concatenate([self._pages(pages, list if len(rounds) == 1 else None) for pages in rounds])
        return data.reshape(-1)[start - first * PAGE : stop - first * PAGE]
