"""How blocks reach the trainer: in a segment of its own memory from tasks on its node, or else by the object store."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import pickle
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import ray
from ray import cloudpickle

from raydata_loaders import buffers
from raydata_loaders.files import segments
from raydata_loaders.files.segments import SEGMENT_BYTES, Segment, Ticket, count_in_use, span_within
from raydata_loaders.runtime.pool import Plain, Task
from raydata_loaders.runtime.ray.workers import RayWorkers, Try

_ALIGNMENT = 64
_SMALLEST_BYTES = 1 << 14  # A few smaller arrays fit in the task's reply.
_HARMLESS_BYTES = 4 << 20
_MOST_LENT = 32  # to tasks, at once
_MOST_IN_USE = 32  # in a process. Each takes two file descriptors, and a `collate_fn` may keep any number.
_MOST_SPARE = 4
_SHORT_SECONDS = 0.06
_LONG_SECONDS = 2


class _Parcel(NamedTuple):
    """A result's pickle, and its large arrays: a slice of the segment for each, or the bytes of one that is not there.

    `used` bytes of the segment were written to. If it is `kept`, the worker still has arrays in it.
    """

    pickled: bytes
    parts: list[slice | np.ndarray]
    used: int
    kept: bool

    @property
    def wasteful(self) -> bool:
        """Whether much of what the task made in the segment was no part of its result."""
        sent = sum(part.stop - part.start for part in self.parts if isinstance(part, slice))
        return self.used - sent > max(sent // 2, _HARMLESS_BYTES)


class _Filling:
    """A segment while a task fills it from the front. A task with no large array never opens it."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._lock = threading.Lock()
        self._given: list[weakref.ref[np.ndarray]] = []
        self._used = 0

    @functools.cached_property
    def _map(self) -> segments.SegmentMap | None:
        return segments.open_segment(self._ticket)

    @functools.cached_property
    def _memory(self) -> np.ndarray:
        return np.frombuffer(self._map or b"", np.uint8)

    def _next(self, size: int) -> slice | None:
        with self._lock:
            start = self._used + -self._used % _ALIGNMENT
            if self._map is None or start + size > SEGMENT_BYTES:
                return None
            self._used = start + size
            self._map.prepare(self._used)
            return slice(start, start + size)

    def take(self, size: int) -> np.ndarray | None:
        """`[size]` uint8. Half of the segment stays free for arrays that are made elsewhere."""
        if self._used + size > SEGMENT_BYTES // 2 or (span := self._next(size)) is None:
            return None
        given = np.frombuffer(self._memory[span].data, np.uint8)
        self._given.append(weakref.ref(given))
        return given

    def _placed(self, buffer: pickle.PickleBuffer) -> slice | np.ndarray:
        data = np.frombuffer(buffer.raw(), np.uint8)
        if span := span_within(data, self._memory):
            return span
        if (span := self._next(len(data))) is None:
            return data
        self._memory[span] = data
        return span

    def pack(self, result: Any) -> tuple[bytes, list[slice | np.ndarray]]:
        parts: list[slice | np.ndarray] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if memoryview(buffer).nbytes < _SMALLEST_BYTES:
                return True
            parts.append(self._placed(buffer))
            return False

        return cloudpickle.dumps(result, protocol=5, buffer_callback=stays_in_pickle), parts

    def parcel(self, pickled: bytes, parts: list[slice | np.ndarray]) -> _Parcel:
        """For when the result is gone. An array that is left then, as in a user's function, may be written to later."""
        kept = any(given() is not None for given in self._given)
        if kept:
            parts = [self._memory[part].copy() if isinstance(part, slice) else part for part in parts]
        return _Parcel(pickled, parts, self._used, kept)


def _node() -> str:
    return ray.get_runtime_context().get_node_id()


def _run_small(task: Task, shared: Any) -> Any:
    """A result with no large array comes as its pickle. Ray's own way with objects would cost several times as much."""

    def refuse_if_large(buffer: pickle.PickleBuffer) -> bool:
        if memoryview(buffer).nbytes >= _SMALLEST_BYTES:
            raise pickle.PicklingError
        return True

    result = task(shared)
    try:
        return pickle.dumps(result, protocol=5, buffer_callback=refuse_if_large)
    except Exception:  # Or it has an object that only cloudpickle can carry.
        return result


def _run_into(ticket: Ticket, node: str, in_place: bool, task: Task, shared: Any) -> Any:
    """`in_place`, the task makes its large arrays in the segment. Else those of its result are copied there."""
    if node != _node():
        return _run_small(task, shared)
    filling = _Filling(ticket)
    with buffers.taken_from(filling.take if in_place else None):
        packed = filling.pack(task(shared))
    return filling.parcel(*packed)


class LendingWorkers(RayWorkers):
    """Each try has a segment to itself, which serves again only if the try has ended and no tensor refers to it."""

    def __init__(self, shared: Any, remote_args: Mapping[str, Any], ranks: int, prefetch: int) -> None:
        super().__init__(shared, remote_args, ranks, prefetch)
        self._node = _node()
        self._lent: dict[Try, Segment] = {}
        self._returned: list[Segment] = []
        self._in_place = True
        self._small = False  # the last result
        self._open: list[Try] = []  # in the order of their submission
        self._last_seconds = math.inf

    def _segment(self) -> Segment | None:
        if len(self._lent) >= _MOST_LENT or count_in_use() >= _MOST_IN_USE:
            return None
        for segment in self._returned[::-1]:
            if not segment.in_use:
                self._returned.remove(segment)
                if segment.shared:
                    return segment
        with contextlib.suppress(OSError):
            return Segment()
        return None

    def submit(self, task: Task, urgent: bool = False) -> Try:
        self._open.append(self._submit(task, urgent))
        return self._open[-1]

    def _submit(self, task: Task, urgent: bool) -> Try:
        partial = Plain if isinstance(task, Plain) else functools.partial
        if self._small:
            return super().submit(partial(_run_small, task), urgent)
        if (segment := self._segment()) is None:
            return super().submit(task, urgent)
        handle = super().submit(partial(_run_into, segment.ticket, self._node, self._in_place, task), urgent)
        self._lent[handle] = segment
        return handle

    def result(self, handle: Try) -> tuple[Any, float]:
        self._forget(handle)
        segment = self._lent.pop(handle, None)
        result, seconds = super().result(handle)
        self._last_seconds = seconds
        is_parcel = isinstance(result, _Parcel)
        self._small = not result.parts if is_parcel else isinstance(result, bytes)
        if isinstance(result, bytes):
            result = pickle.loads(result)
        if segment is None:
            return result, seconds
        if not (is_parcel and result.kept):
            self._returned = [*self._returned, segment][-_MOST_SPARE:]
        return self._unpack(result, segment) if is_parcel else result, seconds

    def _unpack(self, parcel: _Parcel, segment: Segment) -> Any:
        self._in_place = self._in_place and not (parcel.wasteful or parcel.kept)
        contents = segment.contents()
        parts = [contents[part] if isinstance(part, slice) else part for part in parcel.parts]
        return pickle.loads(parcel.pickled, buffers=parts)

    def cancel(self, handle: Try, force: bool = False) -> None:
        self._lent.pop(handle, None)  # Its task may go on writing.
        super().cancel(handle, force)
        self._forget(handle)

    def _forget(self, handle: Try) -> None:
        self._open = [other for other in self._open if other is not handle]

    def _seconds_to_end(self, handle: Try) -> float:
        return self._grace.seconds_left(self._last_seconds) if self._may_end_soon(handle) else 0

    def _may_end_soon(self, handle: Try) -> bool:
        """Any of a queue of short tasks, and of longer ones those at its head."""
        if self._last_seconds > _LONG_SECONDS:
            return False
        earlier = list(itertools.takewhile(lambda other: other is not handle, self._open))
        unfinished = len(earlier) - self.count_finished(earlier) if earlier else 0
        return self._last_seconds < _SHORT_SECONDS or unfinished < self.room().parallel

    def close(self) -> None:
        self._lent = {}
        self._returned = []
        self._open = []
        super().close()
