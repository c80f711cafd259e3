"""Pickling a user's objects for tasks."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any


def _extend_path(first: Sequence[str], last: Sequence[str]) -> None:
    sys.path[:0] = [folder for folder in first if folder not in sys.path]
    sys.path += [folder for folder in last if folder not in sys.path]


class _ImportPath:
    """Unpickling it adds the sender's `sys.path`, with each folder on its side of the standard library."""

    def __reduce__(self) -> tuple[Any, ...]:
        folders = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
        library = os.path.dirname(os.__file__)
        middle = folders.index(library) if library in folders else 0
        return _extend_path, (folders[:middle], folders[middle:])


def dumps(value: Any) -> bytes:
    """For `loads` in a worker, which then finds the modules that this process finds."""
    from ray import cloudpickle

    return cloudpickle.dumps((_ImportPath(), value))


def loads(pickled: bytes | memoryview) -> Any:
    return pickle.loads(pickled)[1]


class _Nowhere:
    def write(self, data: Any) -> None:
        pass


def why_unsendable(value: Any) -> str | None:
    """What pickling it raises, if anything. The pickle is not kept, and large arrays are not copied."""
    from ray import cloudpickle

    try:
        cloudpickle.dump(value, _Nowhere(), protocol=5, buffer_callback=lambda buffer: None)
    except Exception as error:
        return str(error).rstrip(".") or type(error).__name__
    return None
