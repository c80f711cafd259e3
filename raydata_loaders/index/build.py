"""From a list of files to a cached index."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32_combine

from raydata_loaders.arrays import Chunked
from raydata_loaders.digests import digest
from raydata_loaders.errors import BadData, LoaderError, enforce_budget
from raydata_loaders.files.listing import Listing
from raydata_loaders.index.array_file import Arrays
from raydata_loaders.index.assembly import assemble
from raydata_loaders.index.cache import Cache
from raydata_loaders.index.catalog import Catalog, Places
from raydata_loaders.index.index import About, hash_files
from raydata_loaders.index.linked_files import LINKED, are_unchanged, stats_now
from raydata_loaders.index.parts import FileRef, Part
from raydata_loaders.index.scanner import Call, Draft, Found, Piece, Report, Runner, Scanner
from raydata_loaders.index.tasks import bundle, scan_pieces
from raydata_loaders.notices import Notice, refuse_doubts
from raydata_loaders.options import Options

_SCAN_VERSION = 15  # Raise it when a scan would give another result for the same files.
_LINKED_TRIES = 8
_ERRORS_LOOKED_AT = 100


def open_cache(scanner: Scanner, listing: Listing, options: Options) -> Cache:
    return Cache.open(options, {"recipe": scanner.recipe, "path": str(listing.base), "host": listing.base.endpoint})


def _how(scanner: Scanner, options: Options) -> str:
    limits = {
        name: value
        for name, value in vars(options.limits).items()
        if name not in ("batch_bytes", "staged_bytes", "requests")
    }
    return digest([_SCAN_VERSION, scanner.identity(), limits])


def refuse_nothing(draft: Draft) -> None:
    if (count := len(draft.listing.names)) and not any(found.samples for _, _, found in draft.pieces()):
        why = [f"  {item}. {item.fix}." for item in draft.skipped[:20]]
        where = draft.shown(0) if count == 1 else f"{draft.listing.base}, {count:,} files"
        raise LoaderError(f"{where}: there are no samples.{'' if why else ' Check the path.'}", *why)


def cached_index(how: Any, listing: Listing, cache: Cache, about: About, fill: Callable[[Draft], None]) -> Arrays:
    """An index of `listing`, which `fill` drafts unless the cache has it. `how` is all else that it depends on."""

    def build() -> tuple[dict[str, np.ndarray | Chunked], list[FileRef]]:
        fill(draft := Draft(listing, cache, cache.limits, about))
        return assemble(draft, Places(listing.base, cache)), draft.files

    return cache.arrays(f"index-{digest([_SCAN_VERSION, how, hash_files(listing.names, listing.stats)])}", build)


def open_catalog(scanner: Scanner, listing: Listing, cache: Cache, options: Options, run: Runner) -> Catalog:
    """The index of `listing`: from the cache, or else scanned with `run`."""

    def fill(draft: Draft) -> None:
        scan_files(scanner, draft, options, run)
        refuse_nothing(draft)
        scanner.merge(draft, run)

    about = About(scanner.recipe, scanner.options(), _how(scanner, options))
    how: Any = about.how
    for _ in range(_LINKED_TRIES):
        arrays = cached_index(how, listing, cache, about, fill)
        catalog = Catalog(arrays, Places(listing.base, cache), options.limits)
        linked = catalog.index.tables.get(LINKED, {})
        if are_unchanged(linked):
            break
        # Only a scan shows which files are linked, so the stale index gives the key of the next.
        how = [how, stats_now(linked)]
    else:
        raise LoaderError(f"{listing.base}: the files that it links to keep changing. Wait until they are written.")
    enforce_budget(catalog.index.skipped, options.on_error, options.max_errors)
    return catalog


class _Place(NamedTuple):
    """A piece, by the number of its file."""

    number: int
    start: int
    stop: int


def _bundles(scanner: Scanner, listing: Listing) -> list[list[_Place]]:
    def work() -> Iterator[tuple[_Place, str, int]]:
        for number, (name, size) in enumerate(zip(listing.names, listing.stats[:, 0].tolist(), strict=True)):
            spans = scanner.pieces(name, size)
            for span in spans:
                yield _Place(number, *span), name, scanner.task_bytes if len(spans) > 1 else scanner.cost(name, size)

    return bundle(work(), scanner.task_bytes)


def _note(draft: Draft, scanner: Scanner, place: _Place, rows_before: int, report: Report) -> bool:
    """Put the report on a piece into the draft. False if its whole file is bad."""
    number = place.number

    def where(row: int | None) -> str:
        return "" if row is None else scanner.place(draft.listing.names[number], rows_before + row)

    for row, problem, fix in report.rejected:
        # A bad file is one error, however it was split and whatever was found in it before.
        while row is None and draft.skipped and draft.skipped[-1].file == draft.shown(number):
            draft.skipped.pop()
        draft.skipped.append(BadData(problem, fix).at(draft.shown(number), where(row)))
        if row is None:
            return False
    if report.contents is not None:  # Combined, so that it does not depend on how the file was split.
        size = place.stop - place.start
        draft.contents[number] = crc32_combine(draft.contents.get(number, 0), report.contents, size)
    for row, fields in report.noticed.values():
        shown = ", ".join(filter(None, [draft.shown(number), where(row)]))
        draft.notices.append((number, Notice(*fields)._replace(where=shown)))
    return True


def _nothing_is_good(draft: Draft, result: dict[str, Any], is_all: bool) -> bool:
    """Whether the data is bad throughout, to judge by the first task's `result`. Then skipping is no way out."""
    rows = [row or 0 for _, report in result["pieces"] for row, _, _ in report["rejected"]]
    if any(found.samples for pieces in draft.found.values() for found in pieces):
        return False
    if result.get("stopped"):  # It did not count its good rows, but they lie between the bad ones.
        return max(rows) < 2 * len(rows)
    return is_all or len(rows) > 1


def scan_files(scanner: Scanner, draft: Draft, options: Options, run: Runner) -> None:
    """Put into `draft` what the scanner finds in each of its files."""
    how = _how(scanner, options)
    tolerance = math.inf if options.max_errors is None else options.max_errors
    if options.on_error == "raise":  # It goes on for a while, to learn whether skipping would leave anything.
        tolerance = _ERRORS_LOOKED_AT

    def call(places: list[_Place]) -> Call:
        pieces = [Piece(draft.listing.file(number), start, stop) for number, start, stop in places]
        names = [piece.file.name for piece in pieces]
        key = digest([how, hash_files(names, [(*piece.file.stat, piece.start, piece.stop) for piece in pieces])])
        task = functools.partial(scan_pieces, pieces, draft.cache, f"scan-{key}", options.limits, tolerance)
        cost = sum(scanner.cost(piece.file.name, piece.stop - piece.start) for piece in pieces)
        return Call(task, names, cost / scanner.task_bytes)

    if not (bundles := _bundles(scanner, draft.listing)):
        return
    bad_files: set[int] = set()
    rows = Counter[int]()
    for result, places in zip(run("Scanning", list(map(call, bundles)), scanner), bundles, strict=True):
        noticed = len(draft.notices)
        for place, (found, report) in zip(places, result["pieces"], strict=False):
            number, found = place.number, Found(*found)
            if number not in bad_files and _note(draft, scanner, place, rows[number], Report(**report)):
                draft.found.setdefault(number, []).append(found)
                rows[number] += found.lines
            else:
                bad_files.add(number)
                draft.found.pop(number, None)
        if options.on_error == "raise" and draft.skipped and _nothing_is_good(draft, result, len(bundles) == 1):
            raise LoaderError(f"{draft.skipped[0]}. {draft.skipped[0].fix}.")
        enforce_budget(draft.skipped, options.on_error, options.max_errors)
        if result.get("stopped"):
            raise LoaderError(f"More data is bad than max_errors={tolerance} allows, such as {draft.skipped[-1]}.")
        # Now, and not after the scan of all other files.
        refuse_doubts(notice for number, notice in draft.notices[noticed:] if number not in bad_files)
        draft.parts += [(None if at is None else places[at].number, Part.parse(part)) for at, part in result["parts"]]
        draft.files += map(FileRef._make, result["files"])
        if result[LINKED]:
            draft.tables.setdefault(LINKED, {}).update(result[LINKED])
