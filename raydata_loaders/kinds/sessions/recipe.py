"""Neural recordings from several sessions."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from typing_extensions import Unpack

from raydata_loaders.files.listing import Paths
from raydata_loaders.kinds.sessions.in_memory import spill_sessions
from raydata_loaders.kinds.sessions.reader import SessionReader
from raydata_loaders.kinds.sessions.scan import SessionScanner
from raydata_loaders.kinds.sessions.spikes import Binning
from raydata_loaders.kinds.sessions.trials import AXES
from raydata_loaders.loader import Loader
from raydata_loaders.options import LoaderKeywords, Options, ReaderKeywords, shared, shared_by_datasets
from raydata_loaders.recipes.routes import as_dataset, as_loader
from raydata_loaders.runtime.catalogs import scan

if TYPE_CHECKING:
    from ray.data import Dataset

Sessions = Paths | Sequence[Any] | Mapping[str, Any]


class SessionKeywords(TypedDict, total=False):
    key: str | Sequence[str] | None
    axes: Sequence[str | None]
    bin_seconds: float | None
    align: str
    window: tuple[float, float] | None
    trials: str
    as_stored: bool


class SessionLoaderKeywords(SessionKeywords, LoaderKeywords):
    pass


class SessionReaderKeywords(SessionKeywords, ReaderKeywords):
    pass


def _reader(paths: Any, keywords: SessionKeywords, options: Options) -> SessionReader:
    align = keywords.get("align", "start_time")
    binning = Binning.of(keywords.get("bin_seconds"), align, keywords.get("window"), keywords.get("trials", "trials"))
    if hasattr(paths, "shape"):
        paths = [paths]
    if isinstance(paths, list | tuple) and paths and not isinstance(paths[0], str | os.PathLike):
        paths = dict(enumerate(paths))
    names = list(map(str, paths)) if isinstance(paths, Mapping) else None
    axes = keywords.get("axes", AXES)
    scanner = SessionScanner(keywords.get("key"), axes, names, binning, keywords.get("as_stored", False))
    return SessionReader(scan(scanner, paths if names is None else spill_sessions(paths, options), options))


def session_loader(
    paths: Sessions, *, batch_size: int | None = None, **keywords: Unpack[SessionLoaderKeywords]
) -> Loader:
    """Trials of recording sessions, from files or from a list or dict of arrays. A batch is of one session.

    A batch has `data` `[B, time, neurons]` float32, `session` `[B]` and `trial` `[B]`, and is a whole
    session if `batch_size` is None. `key` picks the array in each file; a list of keys gives aligned arrays
    under their own names. `axes` names the stored axes. Trials of unequal length are padded with zeros, and the
    batch then has `data_lengths` `[B]`.

    With `bin_seconds`, the spikes of NWB files are counted into bins, for each row of the table
    `trials="trials"`: from its column `align="start_time"` to its end, or in a `window` of (before, after) seconds
    around that time.

    An NWB array comes in its unit, and a bin that was not recorded is NaN, unless `as_stored`. See `Loader` for the
    shared keywords.
    """
    chosen = shared(keywords, SessionLoaderKeywords, batch_size=batch_size)
    return as_loader(_reader(paths, keywords, chosen), chosen)


def read_sessions(paths: Sessions, **keywords: Unpack[SessionReaderKeywords]) -> Dataset:
    """A plain Dataset of `id`, `data` `[time, neurons]`, `session` and `trial`. See `session_loader`."""
    chosen = shared_by_datasets(keywords, SessionReaderKeywords)
    return as_dataset(_reader(paths, keywords, chosen), chosen)
