"""Keeping many requests in flight, fewer while the server throttles, and counting them."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from raydata_loaders.files.outages import Throttled, abandoned

T = TypeVar("T")

_FEWEST = 4
_CALM_SECONDS = 0.2  # The 503s of one burst count as one.


@dataclass
class Traffic:
    """`idle` is the time for which the process did nothing but wait for answers."""

    requests: int = 0
    bytes: int = 0
    idle: float = 0.0

    def add(self, other: Traffic) -> None:
        self.requests += other.requests
        self.bytes += other.bytes
        self.idle += other.idle


class _Gate:
    """Halves the requests in flight at a 503, and lets one more in for each round that passes."""

    def __init__(self) -> None:
        self._turn = threading.Condition()
        self._flying, self._limit, self._halved_at = 0, float("inf"), 0.0

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        with self._turn:
            self._turn.wait_for(lambda: self._flying < self._limit)
            self._flying += 1
        throttled = False
        try:
            yield
        except Throttled:
            throttled = True
            raise
        finally:
            with self._turn:
                if throttled and time.monotonic() - self._halved_at > _CALM_SECONDS:
                    self._limit, self._halved_at = max(_FEWEST, min(self._limit, self._flying) / 2), time.monotonic()
                self._limit += 0 if throttled else 1 / self._limit
                self._flying -= 1
                self._turn.notify(2)


# Threads and locks do not survive a fork, so each process makes its own.
@functools.cache
def _gate(process: int) -> _Gate:
    return _Gate()


@functools.cache
def _threads(process: int, count: int, name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, name)


def gate() -> contextlib.AbstractContextManager[None]:
    """Every remote read passes this."""
    return _gate(os.getpid()).passing()


_metered = threading.local()


@contextlib.contextmanager
def metering() -> Iterator[Traffic]:
    """Counts what this thread asks for through `Requests`."""
    outer, _metered.traffic = getattr(_metered, "traffic", None), Traffic()
    try:
        yield _metered.traffic
    finally:
        if outer is not None:
            outer.add(_metered.traffic)
        _metered.traffic = outer


class Requests:
    """Calls on this process's `in_flight` threads. On exit, those that have not begun are cancelled, and
    those that wait out an outage give up.

    A call must not use `Requests` of the same `name` itself, or all threads could wait for each other.
    """

    def __init__(self, in_flight: int, name: str = "fetch") -> None:
        self._threads, self._open = _threads(os.getpid(), in_flight, name), set[Future[Any]]()
        self._closed = closed = threading.Event()
        self._context = contextvars.copy_context()
        outer = abandoned.get()
        self._context.run(abandoned.set, lambda: closed.is_set() or outer())

    def __enter__(self) -> Requests:
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        for future in self._open:
            future.cancel()

    def send(self, call: Callable[..., T], *arguments: Any) -> Future[T]:
        self._open.add(future := self._threads.submit(self._context.copy().run, call, *arguments))
        return future

    def take(self, future: Future[T], size: int = 0) -> T:
        """The answer to a request for `size` bytes."""
        traffic = getattr(_metered, "traffic", None) or Traffic()
        if not future.done():
            began = time.perf_counter() - time.process_time()
            future.exception()
            traffic.idle += time.perf_counter() - time.process_time() - began
        traffic.requests += 1
        traffic.bytes += size
        self._open.discard(future)
        return future.result()


def each(call: Callable[[Any], T], items: Iterable[Any], in_flight: int) -> list[T]:
    with Requests(in_flight) as requests:
        return [requests.take(future) for future in [requests.send(call, item) for item in items]]


def together(reads: Sequence[Callable[[], T]], in_flight: int) -> list[T]:
    """The results of `reads`, each of which makes requests and waits for them. So they all wait at once."""

    def metered(read: Callable[[], T]) -> tuple[T, Traffic]:
        with metering() as traffic:
            return read(), traffic

    if len(reads) < 2:
        return [read() for read in reads]
    with metering() as traffic, Requests(in_flight, "read") as requests:
        done = [requests.take(future) for future in [requests.send(metered, read) for read in reads]]
        traffic.requests = sum(own.requests for _, own in done)
        traffic.bytes = sum(own.bytes for _, own in done)
    return [result for result, _ in done]
