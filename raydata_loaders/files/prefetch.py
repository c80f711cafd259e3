"""Fetching ranges of many remote files ahead of a parser that reads them one by one."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from raydata_loaders.files.listing import File
from raydata_loaders.files.requests import Requests

REQUEST_BYTES = 4 << 20  # A larger range is cut, since one connection is slower than several.
_AHEAD_BYTES = 64 << 20
_LEAST_WEIGHT = 1 << 16  # A small request counts as so many of those bytes.

Wanted = tuple[File, Sequence[tuple[int, int]]]  # A file, and the (offset, size) ranges that will be read.


def in_requests(start: int, stop: int) -> list[tuple[int, int]]:
    """The offset and the size of each request for a range."""
    return [(at, min(REQUEST_BYTES, stop - at)) for at in range(start, stop, REQUEST_BYTES)]


def _cut(file: File, spans: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for offset, size in spans:
        yield from in_requests(offset, min(offset + size, file.size))


def held(wanted: Iterable[Wanted], in_flight: int) -> Iterator[File]:
    """Each file in turn, with those ranges in memory if it is remote. Reads elsewhere in it still work."""
    ahead: deque[tuple[File, list[tuple[int, int, Future[Any]]]]] = deque()
    waiting, weight = iter(wanted), 0
    with Requests(in_flight) as requests:
        while True:
            while (not ahead or (weight < _AHEAD_BYTES and ahead[-1][1])) and (item := next(waiting, None)):
                file = item[0]
                spans = [] if file.location.remote is None or file.location.held else list(_cut(*item))
                ahead.append((file, [(*span, requests.send(file.location.get, *span)) for span in spans]))
                weight += sum(max(_LEAST_WEIGHT, size) for _, size in spans)
            if not ahead:
                return
            file, sent = ahead.popleft()
            weight -= sum(max(_LEAST_WEIGHT, size) for _, size, _ in sent)
            parts = [(offset, requests.take(future, size)) for offset, size, future in sent]
            yield file.holding(parts) if parts else file


def blocks(file: File, in_flight: int) -> Iterator[bytes]:
    """All of a remote file, in blocks that are fetched ahead."""
    spans = in_requests(0, file.size)
    for span, part in zip(spans, held(((file, [span]) for span in spans), in_flight), strict=True):
        yield part.location.read(*span)
