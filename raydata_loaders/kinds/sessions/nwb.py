"""The units and the tables of intervals in a Neurodata Without Borders file, read with h5py alone."""

from __future__ import annotations

import contextlib
import itertools
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from raydata_loaders.arrays import bounds
from raydata_loaders.errors import BadData, first_few, need
from raydata_loaders.files.listing import File
from raydata_loaders.files.parsers import parsing
from raydata_loaders.files.streams import open_binary
from raydata_loaders.kinds.sessions import hdf5_storage

INVALID = "invalid_times"  # The table of what should be left out of any analysis.
_AGAIN = "Write the file again"


def is_nwb(file: Any) -> bool:
    return "nwb_version" in file.attrs or "nwb_version" in file


def row_edges(group: Any, column: str) -> np.ndarray:
    """`[rows + 1]`: where each row's values begin in a column that has a list in every row."""
    values, index = group[column], group[f"{column}_index"]
    if index.dtype.kind in "iu":
        edges = np.append(0, index[:].astype(np.int64))
        sound = bool((np.diff(edges) >= 0).all())
    else:  # Drafts of NWB 2.0 have a region reference for each row.
        regions = [need("h5py", "sessions").h5r.get_region(reference, values.id) for reference in index[:]]
        edges = bounds([region.get_select_npoints() for region in regions])
        spans = [(region.get_select_bounds(), *edges[at : at + 2]) for at, region in enumerate(regions)]
        sound = all(start == stop or span == ((start,), (stop - 1,)) for span, start, stop in spans)
    if not sound or edges[-1] != len(values):
        raise BadData(f"{index.name} does not divide the {len(values):,} values of {column} into rows", _AGAIN)
    return edges


def conversion_of(file: Any, name: str) -> Callable[[np.ndarray, tuple[slice, ...]], np.ndarray] | None:
    """From a part of the array `name`, and its slices, to the array's unit. None if that would change nothing."""
    attributes = file[name].attrs
    factor = attributes.get("conversion", 1)
    offset = attributes.get("offset", 0)
    beside = file.get(posixpath.join(posixpath.dirname(name), "channel_conversion"))
    by_channel = beside[:] if beside is not None and posixpath.basename(name) == "data" else None
    if np.all(factor == 1) and np.all(offset == 0) and (by_channel is None or (by_channel == 1).all()):
        return None

    def convert(stored: np.ndarray, at: tuple[slice, ...]) -> np.ndarray:
        values = np.multiply(stored, factor, dtype=np.float64)
        if by_channel is not None:  # a further factor for each place on axis 1
            factors = by_channel[at[1]] if len(at) > 1 else by_channel
            values *= factors.reshape(-1, *[1] * (values.ndim - 2))
        values += offset
        return values

    return convert


class Nwb:
    def __init__(self, file: Any) -> None:
        self._file = file

    def tables(self) -> dict[str, int]:
        """The tables of intervals, with the number of rows in each."""
        groups = self._file.get("intervals", {})
        return {name: len(groups[name]["start_time"]) for name in groups if f"{name}/start_time" in groups}

    def times(self, table: str, column: str) -> np.ndarray:
        """Seconds, as floats of the precision that they are stored in."""
        if table not in (tables := self.tables()):
            if others := [name for name in tables if name != INVALID]:
                raise BadData(f"it has no table {table!r}, only {first_few(others)}", "Pick one with trials=")
            raise BadData("it has no table of trials or other intervals", "Add one, as pynwb's add_trial does")
        group = self._file["intervals"][table]
        usable = [
            name
            for name, node in group.items()
            if getattr(node, "shape", None) == (tables[table],) and node.dtype.kind in "fiu"
            if name != "id" and not name.endswith("_index") and f"{name}_index" not in group
        ]
        if column not in usable:
            raise BadData(
                f"its table {table} has no column {column!r} with one number a row, only {first_few(usable, 30)}",
                "Pick one with align=",
            )
        return _floats(group[column][:])

    def last_start(self) -> float:
        """The latest time at which any interval of any table begins."""
        starts = [_floats(self._file["intervals"][table]["start_time"][:]) for table in self.tables()]
        return max(float(times[np.isfinite(times)].max(initial=0)) for times in starts)

    def has_units(self) -> bool:
        return "units/spike_times" in self._file

    def unit_edges(self) -> np.ndarray:
        """`[units + 1]`: where each unit's spikes begin among those of all."""
        if not self.has_units():
            raise BadData("it has no units with spike times", "Read a dense array with key=, not bin_seconds=")
        return row_edges(self._file["units"], "spike_times")

    def spikes(self, at_once: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The times and the unit numbers of all spikes, some at a time and in no particular order."""
        edges, times = self.unit_edges(), self._file["units/spike_times"]
        if times.chunks:  # so that none is decompressed twice
            at_once = max(1, at_once // times.chunks[0]) * times.chunks[0]
        for start in range(0, len(times), at_once):
            counts = np.diff(edges.clip(start, start + at_once))
            yield _floats(times[start : start + at_once]), np.repeat(np.arange(len(counts)), counts)

    def observed(self) -> Iterator[tuple[int, np.ndarray]]:
        """The number of each unit for which the file says when it was recorded, and those intervals `[n, 2]`."""
        if "units/obs_intervals" not in self._file:
            return
        edges, intervals = row_edges(self._file["units"], "obs_intervals"), self._file["units/obs_intervals"]
        fired = np.diff(self.unit_edges()) > 0
        for unit, (start, stop) in enumerate(itertools.pairwise(edges)):
            if start < stop or not fired[unit]:  # Beside spikes, an empty list is one that nobody filled in.
                yield unit, intervals[start:stop]


def _floats(values: np.ndarray) -> np.ndarray:
    return values.astype(values.dtype.name if values.dtype.kind == "f" else np.float64, copy=False)


@contextlib.contextmanager
def open_nwb(file: File) -> Iterator[Nwb]:
    """A remote file is read by ranges, as its spikes are often a tiny part of it. Faults become `BadData`."""
    with open_binary(file) as stream, parsing("a readable NWB file", file=file):
        source = stream if file.location.remote else file.location.path
        with hdf5_storage.open_file(source) as opened:
            if not is_nwb(opened):
                raise BadData("it is HDF5 but not NWB, so it has no spike times", "Drop bin_seconds=")
            yield Nwb(opened)
