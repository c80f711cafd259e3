"""Putting a loader in the object store, once for all its tasks and ranks."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray

from raydata_loaders.errors import LoaderError
from raydata_loaders.runtime.ray import pickles
from raydata_loaders.runtime.ray.slot import open_slot

_SHARED_BYTES = 1 << 20  # A copy of anything smaller for each rank costs less than finding the other ranks' copy.
_CARRIED_BYTES = 32 << 10  # Sending less with every task costs less than getting it from the object store.
_PATIENCE_SECONDS = 20


def _key(pickled: np.ndarray) -> str:
    return hashlib.sha256(pickled.data).hexdigest()


@contextlib.contextmanager
def pickling() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise LoaderError(
            f"The loader cannot be sent to Ray tasks ({error}). Make its source, dataset and functions picklable, "
            'as by leaving open files out in __getstate__, or pass engine="inline".'
        ) from error


def packed(value: Any) -> np.ndarray:
    with pickling():
        return np.frombuffer(pickles.dumps(value), np.uint8)  # Ray hands an array to each task without copying it.


class Shipment:
    """`key` is a hash of the pickle, so a worker knows the same loader from any rank, and notices a changed one."""

    def __init__(self, value: Any, ranks: int) -> None:
        self._value = value
        pickled = packed(value)
        self.key = _key(pickled)
        self.ref: Any = self._find(pickled) if ranks > 1 and len(pickled) >= _SHARED_BYTES else None
        self.borrowed = self.ref is not None
        self.ref = self.ref or ray.put(pickled)
        self._carried = pickled.tobytes() if len(pickled) < _CARRIED_BYTES else None

    def arguments(self) -> tuple[bytes, Any]:
        """The first two of a task. Ray passes bytes on with no encoding."""
        return self.key.encode(), self._carried or self.ref

    def _find(self, pickled: np.ndarray) -> Any | None:
        """The first rank to come puts it, and the others wait for that."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with contextlib.suppress(ray.exceptions.RayError):
            self._slot = open_slot(self.key)
            if ray.get(self._slot.claim.remote(), timeout=_PATIENCE_SECONDS):
                self._slot.set.remote([ray.put(pickled)])
            while time.monotonic() < deadline:
                if found := ray.get(self._slot.get.remote(), timeout=_PATIENCE_SECONDS):
                    return found[0]
                time.sleep(0.05)
        return None

    def outdated(self) -> bool:
        """Whether the value has changed since it was put."""
        return _key(packed(self._value)) != self.key

    def put_own(self) -> None:
        """An object is lost with the process that put it, and the first rank may end before this one."""
        if self.borrowed:
            pickled = packed(self._value)
            self.key = _key(pickled)
            self.ref = ray.put(pickled)
            self.borrowed = False
