"""The catalog of the clips that manifests name. Where a manifest states their lengths, few of them are opened."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import bounds
from raydata_loaders.columns.codebook import load_table
from raydata_loaders.columns.named_files import Habits, catalog_of, list_named
from raydata_loaders.files.location import Location
from raydata_loaders.index.build import scan_files
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.scanner import Draft
from raydata_loaders.kinds.audio import decoder
from raydata_loaders.kinds.audio.decoder import UNSEEN
from raydata_loaders.kinds.audio.entries import chunks_of
from raydata_loaders.kinds.audio.formats.fields import SLACK_SECONDS, Reach
from raydata_loaders.kinds.audio.probe import Levels
from raydata_loaders.kinds.audio.scan import ClipScanner
from raydata_loaders.notices import refuse_doubts
from raydata_loaders.options import Options
from raydata_loaders.runtime.calls import runner

_HABITS = Habits("clips", ("clips", "wavs"), decoder.SOUNDS, (*decoder.DECODABLE[:6], ".m4a", ".sph"))
_CHECKED = 64  # If one of so many clips is not as long as its manifest says, all are opened.
_SHOWING_A_UNIT = 3  # Fewer clips may be off by one factor by chance.
_SHORT_SECONDS = 30  # A lossy clip up to this long is decoded from its top, so nobody needs to know how it seeks.


class _Named(NamedTuple):
    """The distinct clips of each manifest in turn: their names, joined by NULs, and the seconds that its rows imply."""

    names: np.ndarray
    per_file: np.ndarray
    of_entry: np.ndarray
    least: np.ndarray  # NaN if a row does not say how long it is
    most: np.ndarray


def _named(entries: Catalog) -> dict[str, np.ndarray]:
    names, of_entry, least, most = list[bytes](), list[np.ndarray](), list[np.ndarray](), list[np.ndarray]()
    per_file = np.zeros(entries.index.num_files, np.int64)
    for file, chunks in itertools.groupby(chunks_of(entries.index.tables), lambda chunk: chunk.file):
        tables = (load_table(entries.places.cache, chunk.ref) for chunk in chunks)
        table = pa.concat_tables(each.select(["clip", "start", "stop", "reach"]) for each in tables)
        coded = table["clip"].combine_chunks().dictionary_encode()
        numbers, count = coded.indices.to_numpy().astype(np.int64), len(coded.dictionary)
        start, stop, reach = (table[name].to_numpy() for name in ("start", "stop", "reach"))
        end = np.where(reach == Reach.SAMPLES, np.nan, stop + start * (reach == Reach.FOR))
        least.append(np.zeros(count))
        most.append(np.full(count, np.inf))
        with np.errstate(invalid="ignore"):
            np.maximum.at(least[-1], numbers, end)
            np.minimum.at(most[-1], numbers, np.where(reach == Reach.WHOLE, stop, np.inf))
        names.append("\0".join(coded.dictionary.to_pylist()).encode())
        of_entry.append(numbers + per_file.sum())
        per_file[file] = count
    joined = np.frombuffer(b"\0".join(names), np.uint8)
    return _Named(joined, per_file, *map(np.concatenate, (of_entry, least, most)))._asdict()


def _probe(draft: Draft, numbers: np.ndarray, clips: np.ndarray, scanner: ClipScanner, options: Options) -> None:
    """Fill in `clips` `[files, 3]` for these files. A bad one is noted as damaged, and fails each row that names it."""
    some = Draft(draft.listing.subset(numbers.tolist()), draft.cache, draft.limits, draft.about)
    with runner(options) as run:
        scan_files(scanner, some, dataclasses.replace(options, on_error="skip", max_errors=None), run)
    bad = {item.file: item for item in some.skipped}
    for at, number in enumerate(numbers.tolist()):
        if at in some.found:
            clips[number] = some.found[at][0].info
        else:
            draft.damaged[number] = bad[some.shown(at)]
    draft.notices += [(None, notice) for _, notice in some.notices]


def _unit(stated: np.ndarray, seconds: np.ndarray) -> float | None:
    """What a second counts as in a manifest, if its durations follow the lengths of its clips. NaN is not known.

    Clips of one length show nothing, as any others of that length would fit as well.
    """
    measured = ~np.isnan(seconds)
    stated, seconds = stated[measured], seconds[measured]
    if not len(seconds) or not (stated > 0).all() or np.ptp(seconds) <= 2 * SLACK_SECONDS:
        return None
    factor = float(np.median(stated / seconds))
    units = [1.0, factor] if factor > 1 and len(seconds) >= _SHOWING_A_UNIT else [1.0]
    return next((unit for unit in units if np.abs(stated / unit - seconds).max() <= SLACK_SECONDS), None)


def _seconds(clips: np.ndarray) -> np.ndarray:
    return np.where(clips[:, 1] > 0, clips[:, 0] / clips[:, 1], np.nan)


def open_clips(entries: Catalog, root: Location | None, levels: Levels, options: Options) -> Catalog:
    """A sample for each clip that the manifests name. They are listed each time, so that a changed one is noticed.

    The index has `clips` `[N, 3]`, the id of each entry's clip in `of_entry`, and in `units` each manifest's `_unit`.
    """
    cache, scanner = entries.places.cache, ClipScanner(levels)
    arrays = cache.arrays(f"named-{entries.arrays.file.name}", lambda: (_named(entries), []))
    named = _Named(**arrays.open())
    names = named.names.tobytes().decode().split("\0")
    listing, moved = list_named(entries, names, named.per_file, _HABITS, root, options)
    of_manifest = list(itertools.starmap(slice, itertools.pairwise(bounds(named.per_file))))
    # Only their durations can show that moved clips are the right ones.
    refuse_doubts(notice for number, notice in moved.items() if np.isnan(named.least[of_manifest[number]]).any())

    def fill(draft: Draft) -> None:
        clips, there = np.tile(UNSEEN, (len(listing.names), 1)), listing.stats[:, 0] >= 0
        lossy = np.array([name.lower().endswith((*decoder.LOSSY, *decoder.UNDECODABLE)) for name in listing.names])
        seen = there & (np.isnan(named.least) | (lossy & (named.least > _SHORT_SECONDS)))
        stated = np.flatnonzero(there & ~seen)
        seen[stated[np.linspace(0, len(stated) - 1, min(len(stated), _CHECKED)).round().astype(int)]] = True
        _probe(draft, np.flatnonzero(seen), clips, scanner, options)
        seconds = _seconds(clips)
        if draft.damaged or ((seconds < named.least - SLACK_SECONDS) | (seconds > named.most + SLACK_SECONDS)).any():
            _probe(draft, np.flatnonzero(there & ~seen), clips, scanner, options)
        draft.arrays = {"clips": clips, "of_entry": named.of_entry}
        seconds = _seconds(clips)
        draft.tables["units"] = [_unit(named.least[own], seconds[own]) for own in of_manifest]

    catalog = catalog_of(listing, entries, levels._asdict(), [scanner.identity(), entries.arrays.file.name], fill)
    refuse_doubts(notice for number, notice in moved.items() if catalog.index.tables["units"][number] != 1)
    return catalog
