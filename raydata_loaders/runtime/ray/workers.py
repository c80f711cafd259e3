"""The pool's `Workers`, as plain Ray tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from raydata_loaders.runtime.failure import Failure
from raydata_loaders.runtime.pool import Crash, Room, Stall, Task
from raydata_loaders.runtime.ray import cluster
from raydata_loaders.runtime.ray.capacity import Capacity
from raydata_loaders.runtime.ray.shipping import Shipment
from raydata_loaders.runtime.ray.task import explained, load_data

# The pool retries. A strategy of their own keeps tasks out of the trainer's placement group.
_load_data = ray.remote(max_retries=0, scheduling_strategy="SPREAD")(load_data)


@dataclass(eq=False)
class Try:
    ref: Any
    pulling: Any = None


class RayWorkers:
    def __init__(self, shared: Any, remote_args: Mapping[str, Any], ranks: int, prefetch: int) -> None:
        cluster.connect()
        self._session = cluster.session()
        self._ranks = 1 if cluster.embedded() else ranks
        self._shipment = Shipment(shared, self._ranks)
        self._capacity = Capacity(remote_args, self._ranks, prefetch)

    def room(self) -> Room:
        return self._capacity.room()

    def outdated(self) -> bool:
        return self._shipment.outdated()

    def reserve(self, share: float) -> None:
        self._capacity.share = share

    def _start(self, task: Task, urgent: bool, *awaited: Any, **options: Any) -> Any:
        """The task starts once any `awaited` references are there, and gets their values too."""
        remote = _load_data.options(**self._capacity.remote_args(urgent), **options)
        # Pickled here, so that a failure to unpickle it comes back like any other exception.
        return remote.remote(self._shipment.key, self._shipment.ref, cloudpickle.dumps(task), *awaited)

    def submit(self, task: Task, urgent: bool = False) -> Try:
        return Try(self._start(task, urgent))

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
            ray.cancel(handle.ref, force=force)
        else:
            cluster.keep_for_good(handle)

    def stalled(self, waited: float) -> Stall:
        return self._capacity.stalled(waited)

    def close(self) -> None:
        if cluster.session() == self._session:
            self._capacity.close()
            del self._shipment
        else:
            cluster.keep_for_good((self._shipment.ref, self._capacity))
