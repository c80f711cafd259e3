"""What runs in a Ray worker: one task, with the shared value that the worker unpickled once."""

from __future__ import annotations

import contextlib
import pickle
import signal
import time
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np
from ray.exceptions import OutOfMemoryError, RayError, RuntimeEnvSetupError, WorkerCrashedError

from raydata_loaders.errors import LoaderError
from raydata_loaders.files.outages import waiting_at_most
from raydata_loaders.runtime.failure import Failure
from raydata_loaders.runtime.pool import Crash
from raydata_loaders.runtime.ray import pickles

_IMPORT_SECONDS = 0.1
_KEPT = 4
_OUTAGE_SECONDS = 6  # The pool waits for the rest: it can tell the user, and takes no task for hung meanwhile.

_unpickled: dict[bytes, Any] = {}  # The most recently used is last.


def _shared(key: bytes, pickled: np.ndarray | bytes) -> Any:
    _unpickled[key] = (
        _unpickled.pop(key)
        if key in _unpickled
        else pickles.loads(pickled if isinstance(pickled, bytes) else pickled.data)
    )
    if len(_unpickled) > _KEPT:
        del _unpickled[next(iter(_unpickled))]
    return _unpickled[key]


@contextlib.contextmanager
def _interruptible_outside_imports() -> Iterator[None]:
    """Ray cancels a task by interrupting it. A half-imported module would spoil the worker, so that ends first."""
    before: dict[int, Any] = {}

    def interrupt(number: int, frame: Any) -> None:
        if not any("importlib" in outer.f_code.co_filename for outer, _ in traceback.walk_stack(frame)):
            raise KeyboardInterrupt
        before.setdefault(signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt))
        signal.setitimer(signal.ITIMER_REAL, _IMPORT_SECONDS)

    # A worker of a background job ignores the signal. Ray calls whatever handler it finds, and fails on that one.
    usual = signal.signal(signal.SIGINT, interrupt)
    before[signal.SIGINT] = usual if callable(usual) else signal.default_int_handler
    try:
        yield
    finally:
        if signal.SIGALRM in before:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def load_data(key: bytes, pickled: np.ndarray | bytes, task: bytes, *more: Any) -> list[Any]:
    """The task's result or `Failure`, and its seconds. Ray's dashboard shows this function's name."""
    began = time.perf_counter()
    try:
        with _interruptible_outside_imports(), waiting_at_most(_OUTAGE_SECONDS):
            shared = _shared(key, pickled)  # First, as it brings the sender's import path.
            result = pickle.loads(task)(shared, *more)
    except Exception as error:
        result = Failure(error)
    return [result, time.perf_counter() - began]  # Ray would pickle a tuple, even of bytes and a number.


def explained(error: RayError) -> Exception:
    """What it means that Ray has `error` in place of a task's result."""
    if isinstance(error, RuntimeEnvSetupError):
        return LoaderError(f"The data tasks' runtime_env cannot be set up. Ray says: {error}")
    reason = str(error).strip() or type(error).__name__
    return Crash(reason.splitlines()[-1], isinstance(error, WorkerCrashedError | OutOfMemoryError))
