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

# A file, and the (offset, size) ranges that will be read. A size of None is all of a file whose size is unknown.
Wanted = tuple[File, Sequence[tuple[int, int | None]]]


def in_requests(start: int, stop: int) -> list[tuple[int, int]]:
    """The offset and the size of each request for a range."""
    return [(at, min(REQUEST_BYTES, stop - at)) for at in range(start, stop, REQUEST_BYTES)]


def _cut(file: File, spans: Sequence[tuple[int, int | None]]) -> Iterator[tuple[int, int | None]]:
    for offset, size in spans:
        if size is None:
            yield offset, None
        else:
            yield from in_requests(offset, offset + size if file.size < 0 else min(offset + size, file.size))


def held(wanted: Iterable[Wanted], in_flight: int) -> Iterator[File]:
    """Each file in turn, with those ranges in memory if it is remote. Reads elsewhere in it still work."""
    ahead: deque[tuple[File, list[tuple[int, int | None, Future[Any]]]]] = deque()
    waiting, weight = iter(wanted), 0

    def weigh(size: int | None) -> int:
        return max(1 << 16, 1 << 19 if size is None else size)

    with Requests(in_flight) as requests:
        while True:
            while (not ahead or (weight < _AHEAD_BYTES and ahead[-1][1])) and (item := next(waiting, None)):
                file = item[0]
                spans = [] if file.location.remote is None or file.location.held else list(_cut(*item))
                ahead.append((file, [(*span, requests.send(file.location.get, *span)) for span in spans]))
                weight += sum(weigh(size) for _, size in spans)
            if not ahead:
                return
            file, sent = ahead.popleft()
            weight -= sum(weigh(size) for _, size, _ in sent)
            parts = [(offset, requests.take(future, size or 0)) for offset, size, future in sent]
            if sent and sent[0][:2] == (0, None):
                file = file._replace(size=len(parts[0][1]))
            yield file.holding(parts) if parts else file


def blocks(file: File, in_flight: int) -> Iterator[bytes]:
    """All of a remote file, in blocks that are fetched ahead."""
    spans = in_requests(0, file.size)
    for span, part in zip(spans, held(((file, [span]) for span in spans), in_flight), strict=True):
        yield part.location.read(*span)
