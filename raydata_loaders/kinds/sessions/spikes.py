"""Counting an NWB file's spikes into the bins of its trials.

A spike on an edge belongs to the bin that begins there. Floats blur that: (0.3 - 0.1) / 0.1 is just under 2, and
spikes sampled at 30 kHz lie on edges all the time. So a spike counts as on an edge if the rounding of the stored
numbers and of the arithmetic could account for the difference.
"""

from __future__ import annotations

import itertools
import math
import numbers
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from raydata_loaders.arrays import bounds, ranges
from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.index.scanner import PartWriter
from raydata_loaders.kinds.sessions.nwb import INVALID, Nwb
from raydata_loaders.kinds.sessions.trials import Trials

_SPIKES_AT_ONCE = 1 << 20
_SPOOLED_BYTES = 64 << 20
_ANYWAY = "as_stored=True to count them all the same"
_OTHER_UNIT = 100  # Times that are this many times later than others are not in their unit.
_ROUNDINGS = 8  # More than there are between a stored time and its bin.


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be in seconds, not {value!r}")
    if not math.isfinite(value):
        raise LoaderError(f"{name} has {value}. Pass a finite number of seconds.")
    return float(str(value) if isinstance(value, np.floating) else value)  # float32's 0.02 means 0.02.


@dataclass(frozen=True)
class Binning:
    """The keywords of `session_loader` that are for spike times, checked."""

    bin_seconds: float
    align: str
    window: list[float] | None
    trials: str

    @classmethod
    def of(cls, bin_seconds: Any, align: Any, window: Any, trials: Any) -> Binning | None:
        if not (isinstance(align, str) and isinstance(trials, str)):
            raise TypeError(f"align and trials must name a column and a table, not be {align!r} and {trials!r}")
        if bin_seconds is None:
            if (align, trials) != ("start_time", "trials") or window is not None:
                raise LoaderError("align=, window= and trials= say how spike times are binned. Pass bin_seconds= too.")
            return None
        if (bin_seconds := _seconds("bin_seconds", bin_seconds)) <= 0:
            raise LoaderError(f"bin_seconds={bin_seconds} is too small. Pass more than 0.")
        if window is not None:
            if np.shape(window) != (2,):
                raise TypeError(f"window must be (before, after) in seconds, not {window!r}")
            # The field writes half a second before the event both as 0.5 and as -0.5.
            window = [abs(_seconds("window", window[0])), _seconds("window", window[1])]
            if sum(window) <= 0:
                raise LoaderError(f"window={tuple(window)} ends before it begins. Pass (before, after) in seconds.")
        return cls(bin_seconds, align, window, trials)


def _blur(times: np.ndarray) -> np.ndarray | float:
    """How far from the true times those stored in less than float64 may be."""
    return 0.0 if times.itemsize >= 8 else np.nan_to_num(np.spacing(np.abs(times)).astype(np.float64) / 2)


def _earliest(times: np.ndarray) -> np.ndarray:
    return times.astype(np.float64) - _blur(times)


def _latest(times: np.ndarray) -> np.ndarray:
    return times.astype(np.float64) + _blur(times)


def _covered(intervals: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The seconds from each start to its stop that lie in any of `intervals` `[n, 2]`."""
    intervals = intervals[np.isfinite(intervals[:, 0]) & (intervals[:, 1] > intervals[:, 0])].astype(np.float64)
    if not len(intervals):
        return np.zeros(len(starts))
    # Sorted, and with their overlaps cut off, they are the corners of the time covered so far.
    edges = np.maximum.accumulate(intervals[intervals[:, 0].argsort()].ravel()).clip(max=stops.max())
    so_far = np.append(0, np.cumsum(np.diff(edges) * (np.arange(1, len(edges)) % 2)))
    return np.interp(stops, edges, so_far) - np.interp(starts, edges, so_far)


class SpikeTrials(Trials):
    """Spike counts. `left_out` has the rows of the table that give no trial, and `no_event` counts some.

    A bin is NaN where the file says that a unit was not recorded, or that the time is invalid. With `as_stored`, the
    spikes are counted whatever the file says, and however odd their times are.
    """

    def __init__(self, nwb: Nwb, binning: Binning, as_stored: bool, out: PartWriter) -> None:
        self._nwb, self._width, self._out = nwb, binning.bin_seconds, out
        self._as_stored = as_stored
        self._units, events = len(nwb.unit_edges()) - 1, nwb.times(binning.trials, binning.align)
        if binning.window is None:
            starts, stops = _earliest(events), _earliest(nwb.times(binning.trials, "stop_time"))
            seconds = stops - _latest(events)
        else:
            starts, stops = _earliest(events) - binning.window[0], _earliest(events) + binning.window[1]
            seconds = np.full(len(events), sum(binning.window))
        happened = np.isfinite(events)
        kept = happened & np.isfinite(seconds) & (seconds > 0)
        if not kept.any():
            problem = f"none of the {len(kept):,} rows of its table {binning.trials} gives a trial from {binning.align}"
            raise BadData(problem, "Check align= and trials=")
        self.left_out, self.no_event = np.flatnonzero(~kept).tolist(), int((~happened).sum())
        if endless := int((happened & ~kept).sum()):
            problem = f"trials with no stop_time after their {binning.align} are left out"
            out.notice("trials_without_end", problem, "Mend the table, or pass window=", cases=endless)
        # One slack for the whole file, so that trials that touch share no spike and lose none.
        slack = _ROUNDINGS * np.spacing(np.abs([starts[kept], stops[kept], events[kept]]).max())
        self._starts, self._stops = starts[kept] - slack, stops[kept] - slack
        # A window's bins must not depend on the file's times.
        spare = slack if binning.window is None else _ROUNDINGS * np.spacing(np.abs(binning.window).max())
        bins = np.maximum(1, np.ceil((seconds[kept] - spare) / self._width))
        out.limits.check("batch_bytes", 4 * bins.max() * max(1, self._units), "the size of one trial")
        self._bins = bins.astype(np.int64)
        self._firsts = bounds(self._bins)
        self.shape = (len(bins), int(bins.max()), self._units)
        self.lengths = self._bins if bins.min() < bins.max() else None
        self._check_precision(events[kept])
        self._negligible = 2 * slack + self._width / 100
        self._invalid = np.zeros((0, 2))
        if binning.trials != INVALID and INVALID in nwb.tables():
            self._invalid = np.stack([nwb.times(INVALID, column) for column in ("start_time", "stop_time")], 1)

    def _check_precision(self, times: np.ndarray) -> None:
        if not self._as_stored and np.max(_blur(times)) > self._width / 10:
            problem = f"its times are stored as {times.dtype}, which is too coarse for bins of {self._width} s"
            self._out.notice("coarse_times", problem, f"Pass a larger bin_seconds=, or {_ANYWAY}")

    def _with_gaps(self, counts: np.ndarray, first: int, last: int) -> np.ndarray:
        """The `counts` `[bins, units]` of the trials from `first` up to `last`, with NaN for what is not known."""
        bins = self._bins[first:last]
        starts = np.repeat(self._starts[first:last], bins) + ranges(0 * bins, bins) * self._width
        stops = np.minimum(starts + self._width, np.repeat(self._stops[first:last], bins))
        gaps = np.zeros(counts.shape, bool)
        gaps[_covered(self._invalid, starts, stops) > self._negligible] = True
        for unit, observed in self._nwb.observed():
            gaps[:, unit] |= stops - starts - _covered(observed, starts, stops) > self._negligible
        if not gaps.any():
            return counts
        return np.where(gaps, np.float32(np.nan), counts.astype(np.float32))

    def _cells(self, times: np.ndarray, units: np.ndarray, cuts: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Some of a part's spikes at a time: its number, and their flat places in its `[bins, units]`."""
        order = np.argsort(times, kind="stable")  # which is quick on the sorted runs that units usually are
        times, units = _latest(times[order]), units[order]
        first = np.searchsorted(times, self._starts)
        counts = np.searchsorted(times, self._stops) - first
        # Trials may overlap, so there can be far more pairs of a trial and a spike than spikes.
        full = np.flatnonzero(np.diff(bounds(counts)[:-1] // _SPIKES_AT_ONCE)) + 1
        for start, stop in itertools.pairwise(np.union1d(cuts, full).tolist()):
            if counts[start:stop].any():
                part = int(np.searchsorted(cuts, start, side="right")) - 1
                spikes = ranges(first[start:stop], counts[start:stop])
                trials = np.repeat(np.arange(start, stop), counts[start:stop])
                bins = ((times[spikes] - self._starts[trials]) / self._width).astype(np.int64)
                bins = np.minimum(bins, self._bins[trials] - 1) + self._firsts[trials] - self._firsts[cuts[part]]
                yield part, bins * self._units + units[spikes]

    def _spool(self, cuts: Sequence[int], spool: IO[bytes]) -> list[list[tuple[int, int]]]:
        """One pass over the spikes. Returns the offsets and sizes in `spool` of each part's cells."""
        places: list[list[tuple[int, int]]] = [[] for _ in cuts[1:]]
        end = max(self._nwb.last_start(), np.abs(self._stops).max())
        spikes = far_later = 0
        last = 0.0
        for times, units in self._nwb.spikes(_SPIKES_AT_ONCE):
            finite = times[np.isfinite(times)]
            spikes += len(finite)
            far_later += int((finite > _OTHER_UNIT * end).sum())
            last = max(last, float(np.abs(finite).max(initial=0)))
            self._check_precision(times)
            if missing := int(np.isnan(times).sum()):
                self._out.notice("nan_spikes", "spike times that are NaN are left out", "Remove them", cases=missing)
            for part, cells in self._cells(times, units, cuts):
                places[part].append((spool.tell(), spool.write(cells.tobytes())))
        fix = f"Check align=, and that spikes and trials are in seconds on one clock, or pass {_ANYWAY}"
        if self._as_stored:
            return places
        if not any(places):
            self._out.notice("no_spikes", "none of its spikes lies in a trial", fix)
        elif 2 * far_later > spikes or np.median(self._starts) > _OTHER_UNIT * last:
            problem = f"its spikes go on until {last:,g} and its trials until {end:,g}, so their units seem to differ"
            self._out.notice("spikes_in_another_unit", problem, fix)
        return places

    def parts(self, cuts: Sequence[int]) -> Iterator[np.ndarray]:
        """A file has its spikes unit by unit, and a part needs all units. So they wait on the disk, sorted by part."""
        with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as spool:
            for (start, stop), places in zip(itertools.pairwise(cuts), self._spool(cuts, spool), strict=True):
                counts = np.zeros((self._firsts[stop] - self._firsts[start], self._units), np.uint32)
                for offset, size in places:
                    spool.seek(offset)
                    np.add.at(counts.reshape(-1), np.frombuffer(spool.read(size), np.int64), np.uint32(1))
                if not self._as_stored:
                    counts = self._with_gaps(counts, start, stop)
                yield counts.reshape(stop - start, *self.shape[1:]) if self.lengths is None else counts
