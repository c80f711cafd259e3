"""Sessions that are already in memory, each written to the cache as one file."""

from __future__ import annotations

import functools
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_loaders.columns.in_memory import as_numpy, spill
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import Listing
from raydata_loaders.kinds.sessions.array_files import TRIAL_MARK
from raydata_loaders.options import Options


def _dense(value: Any) -> np.ndarray:
    if any(map(np.ma.is_masked, value if isinstance(value, list | tuple) else [value])):
        raise ValueError("it is masked: astype(float).filled(np.nan) marks those values, and .data keeps them")
    array = np.asarray(as_numpy(value))
    if array.dtype.kind not in "biuf":
        raise ValueError(f"its dtype is {array.dtype}")
    return array


def _is_uneven(value: Any) -> bool:
    """Whether it is a list of trials that NumPy does not stack."""
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim == 1
    try:
        return isinstance(value, list | tuple) and len({np.shape(item) for item in value}) > 1
    except ValueError:  # A trial is itself uneven, which `_dense` reports.
        return False


def _saved(name: str, session: Any) -> bytes:
    stream = io.BytesIO()
    arrays: dict[str, Any] = {}
    try:
        for key, value in session.items() if isinstance(session, Mapping) else [("", session)]:
            if _is_uneven(value):
                arrays |= {f"{key}{TRIAL_MARK}{number}": _dense(trial) for number, trial in enumerate(value)}
            else:
                arrays[str(key)] = _dense(value)
    except (ValueError, TypeError) as error:
        raise LoaderError(
            f"Session {name!r} is neither an array of numbers nor a list of such trials ({error}). Convert it."
        ) from None
    if _suffix(session) == ".npz":
        np.savez(stream, **arrays)
    else:
        np.save(stream, arrays[""])
    return stream.getvalue()


def _suffix(session: Any) -> str:
    return ".npz" if isinstance(session, Mapping) or _is_uneven(session) else ".npy"


def spill_sessions(sessions: Mapping[str, Any], options: Options) -> Listing:
    if not sessions:
        raise LoaderError("There are no sessions in the dict. Pass at least one.")
    files = [(_suffix(session), functools.partial(_saved, name, session)) for name, session in sessions.items()]
    return spill("sessions", files, options)
