"""Scanning recordings: a file is a session, and a sample is one of its trials."""

from __future__ import annotations

import dataclasses
import itertools
import math
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import Coding, Column, Ragged, bounds
from raydata_loaders.errors import BadData, LoaderError, first_few
from raydata_loaders.files.listing import File
from raydata_loaders.index.linked_files import stats_now
from raydata_loaders.index.parts import FileRef, Span, Stored
from raydata_loaders.index.scanner import PART_BYTES, Draft, Found, PartWriter, Piece, Runner, Scanner
from raydata_loaders.kinds.sessions import array_files, hdf5_storage
from raydata_loaders.kinds.sessions.nwb import open_nwb
from raydata_loaders.kinds.sessions.spikes import Binning, SpikeTrials
from raydata_loaders.kinds.sessions.trials import AXES, Axes, Trials, choose, trials_of
from raydata_loaders.options import check_choice, strings

ADJUSTED = "adjusted"  # The key of an index's tables that says if any session is.

_VERSION = 5  # Raise it when the scans of recordings alone would give another result for the same files.
_RESERVED = ("id", "valid", "session", "trial")
_SMALL_NWB_BYTES = 8 << 20  # Fetching one whole takes less time than finding its tables by ranges.


class _Scanned(NamedTuple):
    """Of one file. `lengths` has the keys whose trials differ, and `left_out` the rows of its table that are none.

    `adjusted` says that `as_stored=True` would give other values.
    """

    shapes: Mapping[str, Sequence[int]]
    lengths: Mapping[str, list[int]]
    nans: int = 0
    left_out: Sequence[int] = ()
    adjusted: bool = False

    def steps(self, key: str) -> np.ndarray:
        count, *rest = self.shapes[key]
        return np.array(self.lengths[key]) if key in self.lengths else np.full(count, math.prod(rest[:1]))


def _narrowest(values: np.ndarray) -> np.ndarray:
    """Spike counts as uint8, and anything else as float32."""
    if values.dtype.kind == "u" and (values.itemsize == 1 or values.max(initial=0) < 256):
        return values.astype(np.uint8, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        final = values.astype(np.float32, copy=False)
        counts = final.astype(np.uint8)
    return counts if np.array_equal(counts.astype(np.float32).view(np.uint32), final.view(np.uint32)) else final


def _cuts(sizes: np.ndarray) -> list[int]:
    """The first trial of each part, and the end. A part has as many trials as fit, and at least one."""
    edges, cuts = bounds(sizes), [0]
    while cuts[-1] < len(sizes):
        cuts.append(max(cuts[-1] + 1, int(np.searchsorted(edges, edges[cuts[-1]] + PART_BYTES, side="right")) - 1))
    return cuts


class SessionScanner(Scanner):
    recipe = "sessions"
    natural = True

    def __init__(
        self,
        key: str | Sequence[str] | None,
        axes: Axes,
        names: list[str] | None,
        binning: Binning | None,
        as_stored: bool,
    ) -> None:
        check_choice("as_stored", as_stored, (False, True))
        self._as_stored = as_stored
        self._key = key if key is None or isinstance(key, str) else list(strings("key", key))
        self._axes, self._names, self._binning = list(axes), names, binning
        self.extensions = (".nwb",) if binning else array_files.EXTENSIONS
        named = [axis for axis in self._axes if axis is not None]
        if not named or len(set(named)) < len(named) or not set(named) <= set(AXES):
            raise LoaderError(f"axes={axes!r} is wrong. Name each stored axis once, with {first_few(AXES)} or None.")
        if isinstance(self._key, list) and (not self._key or len({*self._key, *_RESERVED}) < len(self._key) + 4):
            raise LoaderError(f"key={key!r} is wrong. List each key once, and none called {first_few(_RESERVED)}.")
        if binning and (key is not None or tuple(axes) != AXES or names is not None):
            raise LoaderError(
                "bin_seconds= counts the spike times of NWB files, so it goes with neither key=, axes= nor arrays in "
                "memory. Drop it to read dense arrays."
            )

    def options(self) -> dict[str, Any]:
        binning = dataclasses.asdict(self._binning) if self._binning else {}
        return {"key": self._key, "axes": None if tuple(self._axes) == AXES else self._axes, **binning}

    def identity(self) -> Any:
        return {**self.options(), "names": self._names, "as_stored": self._as_stored, "version": _VERSION}

    def contradictions(self, manifest: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Beside `bin_seconds`, no window means whole trials, and not whatever the store has."""
        found, stored = super().contradictions(manifest), manifest["options"].get("window")
        if self._as_stored and manifest["tables"].get(ADJUSTED):
            found["as_stored"] = (False, True)
        return found | ({"window": (stored, None)} if stored and self._binning and not self._binning.window else {})

    def cost(self, name: str, size: int) -> int:
        return size + (1 << 20)

    def reads_all(self, file: File) -> bool:
        return False

    def ahead(self, piece: Piece) -> list[tuple[int, int]]:
        return [] if self._binning and piece.file.size > _SMALL_NWB_BYTES else [(0, piece.file.size)]

    def wants_a_copy(self, file: File) -> bool:
        return not self._binning

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        if not piece.file.location.remote and piece.file.suffix not in array_files.NEVER_LINKING:
            out.linked |= stats_now(hdf5_storage.linked_files(piece.file.location.path))
        return self._scan_spikes(piece, self._binning, out) if self._binning else self._scan_arrays(piece, out)

    def _scan_spikes(self, piece: Piece, binning: Binning, out: PartWriter) -> Found:
        with open_nwb(piece.file) as nwb:
            spikes = SpikeTrials(nwb, binning, self._as_stored, out)
            scanned = _write(piece, {"data": spikes}, out)
        if scanned.nans:
            problem = "by its obs_intervals or invalid_times, the counts of some bins are not known, so they are NaN"
            out.notice("unobserved_bins", problem, "Mask them in the loss", cases=scanned.nans)
        scanned = scanned._replace(left_out=spikes.left_out, adjusted=scanned.nans > 0)
        return Found(spikes.shape[0], scanned, {"trials_without_event": spikes.no_event})

    def _scan_arrays(self, piece: Piece, out: PartWriter) -> Found:
        keys: dict[str, Trials] = {}
        adjusted = False
        with array_files.open_arrays(piece.file, out.limits) as arrays:
            for key, (name, array) in choose(arrays, self._key, self._axes).items():
                scaled = None if self._as_stored else array.scaled
                adjusted |= scaled is not None
                keys[key] = trials_of(name, scaled or array, self._axes, extra=bool(keys))
            scanned = _write(piece, keys, out)
        if scanned.nans:
            problem = "it has NaN values, and batches keep them"
            out.notice("nan_values", problem, "Mask them in the loss", cases=scanned.nans)
        return Found(next(iter(keys.values())).shape[0], scanned._replace(adjusted=adjusted))

    def merge(self, draft: Draft, run: Runner) -> None:
        scans = {number: _Scanned(*info) for number, info in draft.infos().items()}
        names = self._names or [posixpath.splitext(name)[0] for name in draft.listing.names]
        draft.tables[ADJUSTED] = any(each.adjusted for each in scans.values())
        draft.meta["sessions"] = [
            {"name": names[number], "shapes": list(each.shapes.items())}
            | ({"left_out": each.left_out} if each.left_out else {})
            for number, each in scans.items()
        ]
        for key in sorted({key for each in scans.values() for key in each.lengths}):
            if isinstance(self._key, list) and f"{key}_lengths" in self._key:
                raise LoaderError(
                    f"The trials of {key} differ in length, so {key}_lengths is taken. Drop it from key=."
                )
            _make_ragged(draft, key, scans)


def _write(piece: Piece, keys: Mapping[str, Trials], out: PartWriter) -> _Scanned:
    shapes = {key: trials.shape for key, trials in keys.items()}
    if len({shape[0] for shape in shapes.values()}) > 1:
        raise BadData(f"its keys differ in their number of trials: {shapes}", "Pick aligned arrays with key=")
    if not all(map(math.prod, shapes.values())):
        raise BadData(f"it is empty: {shapes}", "Remove it")
    lengths = {key: each.lengths.tolist() for key, each in keys.items() if each.lengths is not None}
    scanned = _Scanned(shapes, lengths)
    # From the shapes alone first, as those of a damaged file may be absurd.
    even = sum(4 * math.prod(shape) for key, shape in shapes.items() if key not in scanned.lengths)
    out.limits.check("decompressed_bytes", even, "its size as float32")
    sizes = np.sum([4 * math.prod(shape[2:]) * scanned.steps(key) for key, shape in shapes.items()], axis=0)
    out.limits.check("decompressed_bytes", sizes.sum(), "its size as float32")
    out.limits.check("batch_bytes", sizes.max(), "the size of one trial")
    cuts = _cuts(sizes)
    parts = zip(itertools.pairwise(cuts), *(trials.parts(cuts) for trials in keys.values()), strict=True)
    return scanned._replace(nans=sum(_write_part(piece, keys, span, stored, out) for span, *stored in parts))


def _write_part(
    piece: Piece, keys: Mapping[str, Trials], rows: Sequence[int], arrays: Sequence[np.ndarray], out: PartWriter
) -> int:
    """Returns how many values are NaN."""
    copied: dict[str, Column | Ragged] = {}
    (start, stop), in_place, nans = rows, {}, 0
    for (key, trials), stored in zip(keys.items(), arrays, strict=True):
        values = _narrowest(stored)
        out.note_contents(values)
        nans += int(np.isnan(values).sum())
        if trials.lengths is not None:
            out.note_contents(trials.lengths[start:stop])
            copied[key] = Ragged(values, trials.lengths[start:stop])
        elif values.dtype == stored.dtype and trials.offset is not None and out.worth_a_request(values[0].nbytes):
            offset = trials.offset + start * values[0].nbytes
            span = Span(FileRef.of(piece.file), offset, values.dtype.name, values.shape)
            in_place[key] = Stored(span, Coding("float32"))
        else:
            copied[key] = Column.of(values, "float32")
    out.write(stop - start, copied, in_place)
    return nans


def _make_ragged(draft: Draft, key: str, scans: Mapping[int, _Scanned]) -> None:
    """An index has a column ragged in all its parts or in none. Trials of one length lie end to end already.

    The index cannot work out where each trial starts, since the size of a time step differs between parts.
    """
    steps, done = {number: each.steps(key) for number, each in scans.items()}, dict.fromkeys(scans, 0)
    starts = []
    for owner, part in draft.parts:
        if owner is not None and owner in scans:
            lengths, stored = steps[owner][done[owner] :][: part.rows], part.columns[key]
            span = stored.values._replace(shape=(int(lengths.sum()), *scans[owner].shapes[key][2:]))
            part.columns[key] = stored._replace(values=span, ragged=True, offsets=None)
            starts.append(bounds(lengths)[:-1] * span.row_bytes)
            done[owner] += part.rows
    draft.arrays[f"sample/{key}/start"] = np.concatenate(starts)
    draft.arrays[f"sample/{key}/length"] = np.concatenate(list(steps.values())).astype(np.int32)
