"""The task that scans a few files, and how files are shared out among tasks."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from raydata_loaders.digests import checksum_of
from raydata_loaders.errors import BadData
from raydata_loaders.files.maps import check_if_local, map_local
from raydata_loaders.files.parsers import refuse_stand_ins
from raydata_loaders.files.prefetch import held
from raydata_loaders.files.stage import local_copy
from raydata_loaders.index.cache import Cache
from raydata_loaders.index.linked_files import LINKED, are_unchanged
from raydata_loaders.index.scanner import Found, PartWriter, Piece, Scanner, T, TooManyErrors
from raydata_loaders.options import Limits

_HELD_BYTES = 64 << 20


def bundle(items: Iterable[tuple[T, str, int]], target: int) -> list[list[T]]:
    """Group (item, name, cost) in order into bundles that cost about `target`.

    Whether a bundle ends after an item depends on that item's name and cost, not on those before it. So a
    changed file disturbs only the bundles next to it, and the work done for the others stays usable.
    """
    bundles: list[list[T]] = [[]]
    total = 0
    for item, name, cost in items:
        if cost >= target and bundles[-1]:
            bundles.append([])
        bundles[-1].append(item)
        total = cost if len(bundles[-1]) == 1 else total + cost
        chance = zlib.crc32(name.encode("utf-8", "surrogateescape")) * 0x9E3779B1 % (1 << 32)
        if chance * target < cost << 32 or total > 3 * target:
            bundles.append([])
    return [items for items in bundles if items]


def _fetched(scanner: Scanner, pieces: Sequence[Piece], limits: Limits) -> Generator[Piece, None, None]:
    """Each piece, with what its scan will read of a remote file already here."""

    def ahead(piece: Piece) -> list[tuple[int, int]]:
        spans = scanner.ahead(piece) if piece.file.location.remote else []
        return spans if sum(size for _, size in spans) <= _HELD_BYTES else []

    for piece, file in zip(pieces, held(((p.file, ahead(p)) for p in pieces), limits.requests), strict=True):
        if file.location.remote and file.size > 0 and not file.location.held and scanner.wants_a_copy(file):
            with local_copy(file) as path:
                yield piece._replace(file=file.holding([(0, map_local(path))], path))
        else:
            yield piece._replace(file=file)


def _checksum(piece: Piece) -> int:
    return checksum_of(piece.file.location.blocks(piece.start, piece.stop, 1 << 20))


def scan_pieces(
    pieces: Sequence[Piece], cache: Cache, key: str, limits: Limits, tolerance: float, scanner: Scanner
) -> dict[str, Any]:
    """Scan `pieces`, or recall the last scan of them. It stops early once more than `tolerance` is bad."""
    saved = cache.load(key)
    if saved is not None and are_unchanged(saved[LINKED]):
        return saved
    out = PartWriter(cache, limits, tolerance)
    scanned: list[tuple[Found, dict[str, Any]]] = []

    def attempt(piece: Piece) -> Found:
        out.begin(len(scanned), piece.file)
        try:
            refuse_stand_ins(piece.file)
            found = scanner.scan(piece, out)
            if scanner.reads_all(piece.file):
                out.report.contents = _checksum(piece)
        except BadData as bad:
            found = Found(0)
            out.reject(None, bad)
        if piece.file.size >= 0:
            check_if_local(piece.file)
        return found

    try:
        with contextlib.closing(_fetched(scanner, pieces, limits)) as fetched:
            for piece in fetched:
                found = piece.file.location.retry("read", functools.partial(attempt, piece))
                scanned.append((found, vars(out.report)))
    except TooManyErrors:
        for ref in out.files:
            cache.file(ref).location.delete()
        return {"pieces": [*scanned, (Found(0), vars(out.report))], "stopped": True}
    out.flush()
    result = {"pieces": scanned, "parts": out.parts, "files": out.files, LINKED: out.linked}
    cache.save(key, result, out.files)
    return result
