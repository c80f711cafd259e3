"""From what a scan found to the columns of an index."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import Chunked, bounds
from raydata_loaders.files.prefetch import held
from raydata_loaders.files.regions import REGION, count_pieces
from raydata_loaders.index.array_file import discard
from raydata_loaders.index.catalog import Places
from raydata_loaders.index.index import NO_CHECKSUM, PART, by_file, hash_files, text_column
from raydata_loaders.index.parts import Checks, FileRef, Part, Span
from raydata_loaders.index.scanner import Draft
from raydata_loaders.index.store.checked_shards import CHECKSUMS
from raydata_loaders.notices import merged, refuse_doubts

Columns = dict[str, np.ndarray | Chunked]


def assemble(draft: Draft, places: Places) -> Columns:
    listing = draft.listing
    samples = np.zeros(len(listing.names), np.int64)
    for number, _, found in draft.pieces():
        samples[number] += found.samples
        draft.counts.update(found.counts)
    parts = [part for owner, part in draft.parts if owner is None or owner in draft.found]
    contents = np.array([draft.contents.get(number, NO_CHECKSUM) for number in range(len(samples))], np.int64)
    # A store of many inputs has these columns in its own index.
    inputs, summary = ({}, {}) if draft.about.files else by_file(listing.names, listing.stats, samples, contents)
    blobs = np.maximum(listing.stats[:, 0], 0) * (samples > 0) if draft.blobs and listing.base.remote else samples[:0]
    about = dataclasses.replace(
        draft.about,
        **summary,
        contents=draft.about.contents or (None if draft.about.prepared else hash_files([], contents[samples > 0])),
        blob_bytes=int(blobs.sum()),
        counts=dict(+draft.counts),
        meta=draft.meta,
        index_columns=draft.index_columns,
    )
    where, forms = _where(parts, about.files, blobs, places, draft.limits.requests)
    notices = merged(notice for owner, notice in draft.notices if owner is None or owner in draft.found)
    if not about.prepared:  # A store's samples are settled, and no keyword could change them.
        refuse_doubts(notices)
    notes = {
        "about": vars(about),
        "skipped": draft.skipped,
        "tables": draft.tables,
        "notices": notices,
        "damaged": list(draft.damaged.items()),
        "forms": forms,
    }
    return {
        **where,
        **_by_sample(parts, () if about.index else draft.index_columns, places, draft.limits.requests),
        **draft.arrays,
        **inputs,
        **{f"note/{name}": np.frombuffer(json.dumps(note).encode(), np.uint8) for name, note in notes.items()},
    }


def read_spans(spans: Sequence[Span], places: Places, in_flight: int) -> Iterator[np.ndarray]:
    """The array of each span in turn. One that fails its checksum raises, and its file leaves the cache."""
    wanted = ((places.file(span.file), [(span.offset, span.nbytes)]) for span in spans)
    for span, file in zip(spans, held(wanted, in_flight), strict=True):
        data = file.location.read(span.offset, span.nbytes)
        checksum = span.file.checksum if span.nbytes == span.file.size else span.checksum
        if checksum not in (None, crc32(data)):
            raise discard(file)
        yield np.frombuffer(data, span.dtype).reshape(span.shape)


def _by_sample(parts: Sequence[Part], index_columns: Sequence[str], places: Places, in_flight: int) -> Columns:
    """The columns with an entry for each sample. From version 2 on, a store brings its own."""

    def joined(spans: list[Span], dtype: str, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Chunked:
        shape = (sum(part.rows for part in parts), *spans[0].shape[1:])
        return Chunked(dtype, shape, lambda: map(change, read_spans(spans, places, in_flight)))

    def byte_starts(item_bytes: int, offsets: np.ndarray) -> np.ndarray:
        return offsets[:-1] * item_bytes

    columns: Columns = {}
    for name, stored in parts[0].columns.items() if parts else ():
        if stored.offsets is not None:
            offsets: list[Any] = [part.columns[name].offsets for part in parts]
            starts = functools.partial(byte_starts, stored.values.row_bytes)
            columns[f"sample/{name}/start"] = joined(offsets, "int64", starts)
            columns[f"sample/{name}/length"] = joined(offsets, "int32", np.diff)
        elif name in index_columns:
            columns[f"sample/{name}"] = joined([part.columns[name].values for part in parts], stored.values.dtype)
    return columns


def _where(
    parts: Sequence[Part], inputs: int, blobs: np.ndarray, places: Places, in_flight: int
) -> tuple[Columns, list[Any]]:
    """The regions, their files, and where each part has each column; and the forms that the columns have.

    The first regions are the inputs of the sizes `blobs`. Files are numbered from `inputs` on.
    """
    files: dict[FileRef, int] = {}
    regions: dict[tuple[FileRef, Checks], int] = {}
    forms: dict[Any, int] = {}
    by_column: dict[str, list[tuple[int, ...]]] = {name: [] for name in (parts[0].columns if parts else ())}
    for part in parts:
        for name, rows in by_column.items():
            span, coding, ragged, _, checks = part.columns[name]
            files.setdefault(span.file, inputs + len(files))
            checks = checks or Checks(span.offset, span.offset + span.nbytes, 0)
            region = regions.setdefault((span.file, checks), len(blobs) + len(regions))
            form = forms.setdefault((span.dtype, span.shape[1:], coding, ragged), len(forms))
            rows.append((region, span.offset, span.group, span.stride or span.row_bytes, form))
    table = np.zeros(len(blobs) + len(regions), REGION)
    whole = table[: len(blobs)]
    whole["file"], whole["stop"], whole["remote"], whole["mark"] = np.arange(len(blobs)), blobs, 1, -1
    table[len(blobs) :] = [
        (files[file], c.start, c.stop, places.folder(file).remote is not None, c.piece, 0, c.mark, c.key)
        for file, c in regions
    ]
    pieces, tabled = count_pieces(table), table["mark"] < 0
    table["first"], table["key"][tabled] = bounds(pieces)[:-1], bounds(pieces[tabled])[:-1]
    tables = [checks.table for _, checks in regions if checks.table]
    return {
        "regions": table.view(np.int64).reshape(-1, REGION.itemsize // 8),
        CHECKSUMS: Chunked("uint32", (sum(t.shape[0] for t in tables),), lambda: read_spans(tables, places, in_flight)),
        **text_column("holders", [file.name for file in files]),
        "holder_stats": np.array([(*file.stat, file.cached) for file in files], np.int64).reshape(-1, 4),
        "part_starts": bounds([part.rows for part in parts]),
        **{
            f"part/{name}": np.array(rows, np.int64).reshape(-1, PART.itemsize // 8) for name, rows in by_column.items()
        },
    }, list(forms)
