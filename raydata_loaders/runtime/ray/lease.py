"""A process's share in a pool of actors, and what it tells the user while the pool cannot start."""

from __future__ import annotations

import contextlib
import math
import time
import uuid
import weakref
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from raydata_loaders.batches.maps import Actors, Map
from raydata_loaders.errors import LoaderError
from raydata_loaders.notices import warn
from raydata_loaders.runtime.ray import cluster, nodes
from raydata_loaders.runtime.ray.keeper import PoolKeeper, Status
from raydata_loaders.runtime.ray.pool_name import pool_name
from raydata_loaders.runtime.ray.shipment import packed
from raydata_loaders.runtime.ray.slot import NAMESPACE, on_this_node

_JOIN_SECONDS = 120
_ASK_SECONDS = 0.5
_REMIND_SECONDS = 60

_keeper: Any = ray.remote(PoolKeeper).options
# A loader and all that derive from it have the same `Map`, so a lease lasts until the last of them is gone.
_leases: weakref.WeakKeyDictionary[Map, Lease] = weakref.WeakKeyDictionary()


def _listed(resources: Mapping[str, Any]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())


def _leave(session: str | None, keeper: Any, user: str, held: Any) -> None:
    if cluster.session() == session:
        keeper.leave.remote(user)
    else:
        cluster.keep_for_good((keeper, held))


class Lease:
    def __init__(self, name: str, stage: Map, spare: float) -> None:
        assert stage.actors is not None
        self.name, self.session = name, cluster.session()
        self._stage: Any = weakref.proxy(stage)
        self._spare = spare
        self._actors: Actors = stage.actors
        self.keeper: Any = None
        self.status = Status()
        self._asking: Any = None
        self._asked_at = self._reminded_at = -math.inf
        self._waited = 0.0
        self._told_of_cpus = False
        cluster.keep_if_forked(self)

    def join(self) -> None:
        """Find the keeper, or make it. One that is just ending has the name for a moment more."""
        self._check_nodes()
        deadline = time.monotonic() + _JOIN_SECONDS
        while True:
            try:
                if self._join_once():
                    return self._note(ray.get(self.keeper.status.remote(self._user, 0)))
            except (RayActorError, ValueError) as error:
                if time.monotonic() > deadline:
                    raise LoaderError(f"The pool of {self._stage.name} cannot start. Ray says: {error}") from error
            self.keeper = None
            time.sleep(0.2)

    def _join_once(self) -> bool:
        if self.keeper is None:
            self.keeper = _keeper(
                name=self.name,
                namespace=NAMESPACE,
                get_if_exists=True,
                lifetime="detached",
                num_cpus=0,
                enable_task_events=False,
                max_concurrency=1_000_000,
                scheduling_strategy=on_this_node(),
            ).remote(self._stage.name, self._actors, self._spare)
            self._user = uuid.uuid4().hex
            self._held = self.keeper.hold.remote(self._user)
            weakref.finalize(self, _leave, self.session, self.keeper, self._user, self._held).atexit = False
        in_group = ray.util.get_current_placement_group() is not None
        return ray.get(self.keeper.join.remote(self._user, [self._held], in_group))

    def renew(self) -> None:
        """Join again if the keeper has died."""
        if ray.wait([self._held], timeout=0)[0]:
            self.keeper = None
            self.join()

    def report(self, waited: float) -> None:
        """Tell the keeper that the trainer has waited, and take in its last answer. This never blocks."""
        self._waited += waited
        if self._asking is not None and ray.wait([self._asking], timeout=0)[0]:
            answer, self._asking = self._asking, None
            with contextlib.suppress(RayError):
                self._note(ray.get(answer))
        if self._asking is None and time.monotonic() - self._asked_at > _ASK_SECONDS:
            self._asking = self.keeper.status.remote(self._user, self._waited)
            self._asked_at = time.monotonic()
            self._waited = 0

    def _note(self, status: Status) -> None:
        self.status, name = status, self._stage.name
        if status.wants_model:
            ray.get(self.keeper.provide.remote(packed(self._stage.model())))
        if status.without_cpus and not self._told_of_cpus:
            self._told_of_cpus = True
            warn(
                f"Too few CPUs are free for the actors of {name} and the data tasks, so actors run without reserving "
                "any. Add CPUs, or pass a smaller num_cpus= to map_batches."
            )
        if time.monotonic() - self._reminded_at < _REMIND_SECONDS:
            return
        if status.starved_seconds:
            self._remind(f"An actor of {name} has waited {status.starved_seconds:.0f} s {self._awaited()}")
        elif status.constructing_seconds > _REMIND_SECONDS and not status.ready:
            self._remind(f"{name}() has been running for {status.constructing_seconds:.0f} s, and training waits.")

    def _remind(self, message: str) -> None:
        self._reminded_at = time.monotonic()
        warn(message)

    def _check_nodes(self) -> None:
        """A cluster may be about to get such a node. The embedded Ray never is."""
        if lacking := nodes.missing(nodes.demand(self._actors.remote_args)):
            problem = f"Each actor of {self._stage.name} needs {_listed(lacking)}, which no node has."
            if cluster.embedded():
                raise LoaderError(f'{problem} Ask map_batches for less, or pass engine="inline".')
            self._remind(f"{problem} Unless such a node is starting, add one or ask map_batches for less.")

    def _awaited(self) -> str:
        args = self._actors.remote_args
        asked = nodes.demand(args)
        if lacking := nodes.missing(asked):
            what = f"{_listed(lacking)}, which no node has"
        elif held := nodes.held(asked):
            what = f"{_listed(held)}, of which trainers or other actors hold too much"
        else:
            what = f"a node with room for {dict(args) or 'it'}"
        return f"for {what}. Unless a node is starting, add one or ask map_batches for less."


def lease_for(stage: Map, spare: float) -> Lease:
    """This process's share in the pool of that map. `spare` CPUs are needed for the work before it."""
    name, lease = pool_name(stage.model()), _leases.get(stage)
    if lease is not None and lease.session != cluster.session():
        cluster.keep_for_good(lease)
    if lease is None or (lease.name, lease.session) != (name, cluster.session()):
        lease = _leases[stage] = Lease(name, stage, spare)
    lease.join()
    return lease
