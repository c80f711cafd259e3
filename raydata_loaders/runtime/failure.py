"""A task's exception, carried back with its own type."""

from __future__ import annotations

import pickle
import traceback
from typing import Any

from raydata_loaders.errors import LoaderError


class RemoteTraceback(Exception):
    """Shows where in a task the exception below it came from."""


def _rebuild(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


class Failure:
    """An exception as data. Raised in a task, Ray would wrap it and lose its type."""

    def __init__(self, error: Exception) -> None:
        self._error: Any = error
        self._trace = ""

    def __getstate__(self) -> dict[str, Any]:
        from ray import cloudpickle

        if self._trace:  # It is being passed on.
            return vars(self)
        error = self._error
        trace = "".join(traceback.format_exception(error))
        # Many exceptions cannot be unpickled, because their constructor wants more than `args`.
        makers: list[Any] = [
            (lambda same: same, error),
            (_rebuild, type(error), error.args, vars(error)),
            (_rebuild, type(error), (str(error),), {}),
        ]
        for maker in makers:
            try:
                make, *parts = pickle.loads(cloudpickle.dumps(maker))
                if str(make(*parts)) == str(error):
                    return {"_error": maker, "_trace": trace}
            except Exception:
                continue
        return {"_error": (LoaderError, f"A task raised {error!r}, which cannot be pickled."), "_trace": trace}

    def exception(self) -> Exception:
        if not self._trace:
            return self._error
        make, *parts = self._error
        error = make(*parts)
        error.__cause__ = RemoteTraceback(f"\n{self._trace}")
        return error
