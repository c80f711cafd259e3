"""What `inspect` knows of recordings."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raydata_loaders.errors import BadData, LoaderError, Skipped, first_few
from raydata_loaders.files.listing import File, Listing
from raydata_loaders.kinds import figures
from raydata_loaders.kinds.figures import Batch
from raydata_loaders.kinds.kind import Advice, Given, Guess, Kind, Shapes, some_files
from raydata_loaders.kinds.sessions.array_files import EXTENSIONS, open_arrays
from raydata_loaders.kinds.sessions.nwb import INVALID, Nwb, open_nwb
from raydata_loaders.kinds.sessions.recipe import session_loader
from raydata_loaders.loader import Loader
from raydata_loaders.options import Limits

_LFADS = "train_encod_data"  # as lfads-torch names it
_BIN_SECONDS = (0.02, 0.1, 1.0, 10.0)
_SESSION_BYTES = 256 << 20  # With no batch_size, a batch is a whole session.


class SessionKind(Kind):
    name = "sessions"
    loader = staticmethod(session_loader)
    defaults = {"batch_size": 64}
    endings = EXTENSIONS

    def takes_arrays(self, file: File, shapes: Shapes, given: Given) -> bool:
        return True

    def advise(self, listing: Listing, given: Given) -> Advice:
        """That for the first NWB file which has any. Among other arrays, one set of keywords would not do for all."""
        files, refusals = some_files(listing, EXTENSIONS), []
        for file in files if all(file.suffix == ".nwb" for file in files) else ():
            try:
                return nwb_advice(file, given)
            except BadData as bad:
                refusals.append(f"{file.location}: {bad}")
        if refusals:
            raise LoaderError(refusals[0])
        if files and "key" not in given and all(map(_is_of_lfads, files)):
            return Advice(
                {"key": _LFADS}, "This takes the training trials. Those for validation need a loader of their own."
            )
        return Advice({})

    def check_skipped(self, guess: Guess, bad: Sequence[Skipped]) -> None:
        """A sound file that needs other keywords is no damage, so skipping it would be bad advice."""
        if unlike := [item for item in bad if re.search(r"\b(key|axes|trials|bin_seconds)=", item.fix)]:
            raise LoaderError(
                f"{guess.shown()}: these recordings need other keywords than the rest:",
                *(f"  {item}. {item.fix}." for item in unlike[:10]),
                "Name one kind by a file, a folder or a glob.",
            )

    def add_facts(self, found: dict[str, Any], guess: Guess, loader: Loader, batch: Batch, epoch: int) -> None:
        found["sessions"] = {session.name: list(session.shape) for session in loader.sessions}

    def detail_lines(self, found: Mapping[str, Any]) -> list[str]:
        shapes = [f"{name} {shape}" for name, shape in found["sessions"].items()]
        return ["", "Sessions [trials, time, neurons]:", "  " + first_few(shapes, 20)]

    def draw(self, figure: Any, guess: Guess, loader: Loader, batch: Batch) -> None:
        figures.series(figure, loader, batch, "Greys", xlabel="time", ylabel="neuron")


def _is_of_lfads(file: File) -> bool:
    with contextlib.suppress(BadData), open_arrays(file, Limits()) as arrays:
        return _LFADS in arrays and "train_data" not in arrays
    return False


def nwb_advice(file: File, given: Mapping[str, Any]) -> Advice:
    """Raises `BadData` if the file has neither spikes with a table of intervals nor a dense time series."""
    if "key" in given:
        return Advice({})
    with open_nwb(file) as nwb:
        tables = {name: rows for name, rows in nwb.tables().items() if rows and name != INVALID}
        if nwb.has_units() and tables:
            return _for_spikes(nwb, tables, given)
        lacking = "table of intervals for its spikes" if nwb.has_units() else "units"
    with open_arrays(file, Limits()) as arrays:
        series = {
            name: array.shape for name, array in arrays.items() if name.endswith("/data") and len(array.shape) == 2
        }
    if not series or "bin_seconds" in given:
        fix = "Add a table of trials, as pynwb's add_trial does" if lacking != "units" else "Name an array with key="
        raise BadData(f"it has no {lacking}" + ("" if series else ", and no time series of several channels"), fix)
    listed = first_few([f"{name} {list(shape)}" for name, shape in series.items()])
    keywords = {"key": max(series, key=lambda name: math.prod(series[name])), "axes": ("time", "neuron")}
    return Advice(keywords, f"It has no {lacking}. key= picks one of its time series: {listed}.")


def _for_spikes(nwb: Nwb, tables: Mapping[str, int], given: Mapping[str, Any]) -> Advice:
    table = given.get("trials") or ("trials" if "trials" in tables else max(tables, key=tables.__getitem__))
    seconds = nwb.times(table, "stop_time") - nwb.times(table, "start_time")
    values = len(seconds) * seconds[np.isfinite(seconds)].max(initial=0) * (len(nwb.unit_edges()) - 1)
    width = next((width for width in _BIN_SECONDS if 4 * values / width <= _SESSION_BYTES), _BIN_SECONDS[-1])
    keywords = {"bin_seconds": width} | ({} if table == "trials" else {"trials": table})
    listed = first_few([f"{name} ({rows:,} rows)" for name, rows in tables.items()])
    note = f"Spikes are counted in bins of bin_seconds=. trials= picks one of its tables of intervals: {listed}."
    return Advice({name: value for name, value in keywords.items() if name not in given}, note)
