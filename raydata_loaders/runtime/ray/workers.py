"""The pool's `Workers`, as plain Ray tasks."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from raydata_loaders.runtime.failure import Failure
from raydata_loaders.runtime.pool import Crash, Plain, Room, Stall, Task
from raydata_loaders.runtime.ray import cancellation, cluster
from raydata_loaders.runtime.ray.capacity import Capacity
from raydata_loaders.runtime.ray.shipment import Shipment
from raydata_loaders.runtime.ray.task import explained, load_data

_load_data = ray.remote(max_retries=0)(load_data)  # The pool retries.


@dataclass(eq=False)
class Try:
    ref: Any
    urgent: bool = False
    pulling: Any = None


class RayWorkers:
    def __init__(self, shared: Any, remote_args: Mapping[str, Any], ranks: int, prefetch: int) -> None:
        cluster.connect()
        self._session = cluster.session()
        self._ranks = 1 if cluster.embedded() else ranks
        self._shipment = Shipment(shared, self._ranks)
        self._capacity = Capacity(remote_args, self._ranks, prefetch)
        self._remotes: dict[tuple[float, str, int], Any] = {}
        self._grace = cancellation.Grace()

    def room(self) -> Room:
        return self._capacity.room()

    def outdated(self) -> bool:
        return self._shipment.outdated()

    def reserve(self, share: float, at_once: float) -> None:
        self._capacity.share = share
        self._capacity.at_once = at_once

    def _remote(self, urgent: bool, num_returns: int) -> Any:
        """Ray checks options slowly, so each set of them is kept."""
        args = self._capacity.remote_args(urgent)
        key = args["num_cpus"], args["scheduling_strategy"], num_returns
        if key not in self._remotes:
            self._remotes[key] = _load_data.options(**args, num_returns=num_returns)
        return self._remotes[key]

    def _start(self, task: Task, urgent: bool, *awaited: Any, num_returns: int = 1) -> Any:
        """The task starts once any `awaited` references are there, and gets their values too."""
        # Pickled here, so that a failure to unpickle it comes back like any other exception.
        pickled = pickle.dumps(task) if isinstance(task, Plain) else cloudpickle.dumps(task)
        return self._remote(urgent, num_returns).remote(*self._shipment.arguments(), pickled, *awaited)

    def submit(self, task: Task, urgent: bool = False) -> Try:
        return Try(self._start(task, urgent), urgent)

    def count_finished(self, handles: Sequence[Try]) -> int:
        refs = [handle.ref for handle in handles]
        return len(ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[0])

    def finished(self, handles: Sequence[Try], timeout: float) -> Try | None:
        ready = ray.wait([handle.ref for handle in handles], timeout=timeout, fetch_local=False)[0]
        return next((handle for handle in handles if handle.ref in ready), None)

    def result(self, handle: Try) -> tuple[Any, float]:
        try:
            try:
                result, seconds = self._get(handle)
            except RayError as error:
                raise explained(error) from error
            if isinstance(result, Failure):
                raise result.exception()
        except Crash as crash:
            if not crash.suspect:
                self._put_own()
            raise
        self._grace = cancellation.Grace()
        return result, seconds

    def _get(self, handle: Try) -> tuple[Any, float]:
        return ray.get(handle.ref)

    def _put_own(self) -> None:
        self._shipment.put_own()

    def pull(self, handle: Try) -> None:
        if handle.pulling is None and self._capacity.nodes > 1:
            handle.pulling = handle.ref.future()

    def cancel(self, handle: Try, force: bool = False) -> None:
        if cluster.session() == self._session:
            self._cancel_task(handle, handle.ref, force)
        else:
            cluster.keep_for_good(handle)

    def _seconds_to_end(self, handle: Try) -> float:
        return self._grace.seconds_left()

    def _cancel_task(self, handle: Try, ref: Any, force: bool) -> None:
        """The pool uses force on the tries that lost."""
        cancellation.cancel(ref, force, wait=0 if force else self._seconds_to_end(handle))
        if force and not handle.urgent:
            self._capacity.overtaken()

    def stalled(self, waited: float) -> Stall:
        return self._capacity.stalled(waited)

    def close(self) -> None:
        if cluster.session() == self._session:
            self._capacity.close()
            del self._shipment
        else:
            cluster.keep_for_good((self._shipment.ref, self._capacity))
