"""Large arrays in memory that is used again.

The allocator returns large blocks to the system, and faulting fresh pages in costs several times as much as
filling them. A buffer is lent again only once every array and tensor over it is gone.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

_SMALLEST = 1 << 17
_KEPT_BYTES = 320 << 20
_KEPT_COUNT = 32

# It gives that many bytes as `[size]` uint8, or None.
Source = Callable[[int], np.ndarray | None]

_source = contextvars.ContextVar[Source | None]("source", default=None)
_lock = threading.Lock()
_buffers: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []  # The most recently lent is last.


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def taken_from(source: Source | None) -> Iterator[None]:
    """Large arrays come from `source` meanwhile, as far as it has room."""
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


def empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """As `np.empty`."""
    size = int(math.prod(shape)) * np.dtype(dtype).itemsize
    if not _SMALLEST <= size <= _KEPT_BYTES // 2:
        return np.empty(shape, dtype)
    if (source := _source.get()) and (taken := source(size)) is not None:
        return taken.view(dtype).reshape(shape)
    with _lock:
        for at in reversed(range(len(_buffers))):
            if size <= len(_buffers[at][0]) <= 2 * size and _buffers[at][1]() is None:
                memory = _buffers.pop(at)[0]
                break
        else:
            memory = np.empty(size + size // 8, np.uint8)
            while len(_buffers) >= _KEPT_COUNT or sum(len(held) for held, _ in _buffers) + size > _KEPT_BYTES:
                del _buffers[0]
        # Through a memoryview, so that views refer to `lent` and not past it to `memory`.
        lent = np.frombuffer(memory.data, np.uint8, size)
        _buffers.append((memory, weakref.ref(lent)))
    return lent.view(dtype).reshape(shape)
