"""A pool's keeper: the actor that ranks find by name. It owns the pool, sets its size, and ends with its last user."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import math
import threading
import time
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import RayError

from raydata_loaders.batches.maps import Actors
from raydata_loaders.runtime.failure import Failure
from raydata_loaders.runtime.ray import nodes
from raydata_loaders.runtime.ray.actor_pool import ActorCall, ActorPool
from raydata_loaders.runtime.ray.task import explained

_LOOK_SECONDS = 0.1
_LOOKS = 20  # for one decision on the size
_BUSY_SHARE = 0.8
_WAIT_SHARE = 0.05
_YIELD_SECONDS = 5
_IDLE_SECONDS = 30
_UNCLAIMED_SECONDS = 120


class Status(NamedTuple):
    """The seconds are the longest that one of the first `min_size` actors has been in that state."""

    ready: int = 0
    starved_seconds: float = 0
    constructing_seconds: float = 0
    without_cpus: bool = False
    wants_model: bool = False  # from the user who asks


class PoolKeeper:
    """It is detached, so it outlives the rank that made it. `spare` CPUs are left to the tasks and earlier stages."""

    def __init__(self, name: str, actors: Actors, spare: float) -> None:
        self._actors, self._spare = actors, spare
        self._pool = ActorPool(name, actors)
        self._users: dict[str, bool] = {}  # Whether each is in a placement group, as Ray Train's workers are.
        self._left: dict[str, asyncio.Event] = collections.defaultdict(asyncio.Event)
        self._waited: dict[str, float] = collections.defaultdict(float)
        self._turns = itertools.count()
        self._ended = False
        self._myself = ray.get_runtime_context().current_actor
        self._unclaimed = threading.Timer(_UNCLAIMED_SECONDS, self._end)
        self._unclaimed.start()

    # Users

    async def hold(self, user: str) -> None:
        """Its result belongs to the user's process, and so becomes an error if that dies."""
        await self._left[user].wait()

    async def leave(self, user: str) -> None:
        self._left[user].set()

    async def join(self, user: str, held: list[Any], in_group: bool) -> bool:
        """Called for each stream, which gives a constructor that failed another try. False if it is too late."""
        if self._ended:
            return False
        if not self._users:
            self._unclaimed.cancel()
            self._pool.spawn(self._tend())
        if user not in self._users:
            self._users[user] = in_group
            self._pool.spawn(self._see_off(user, held[0]))
        self._pool.failure = None
        self._fill()
        return True

    async def _see_off(self, user: str, held: Any) -> None:
        with contextlib.suppress(RayError):
            await held
        del self._users[user]
        if not self._users:
            self._end()

    def _end(self) -> None:
        self._ended = True
        self._pool.dismiss_all()
        ray.kill(self._myself)

    async def provide(self, model: np.ndarray) -> None:
        self._pool.model = ray.put(model)  # A copy of its own, as the user's would be lost with the user.
        self._fill()

    async def status(self, user: str, waited: float) -> Status:
        """`waited` is how long that user's trainer has waited since it last asked."""
        self._waited[user] += waited
        members, now = self._pool.members, time.monotonic()
        placed = sum(member.placed for member in members)
        starved = [now - member.since for member in members if member.starved and placed < self._actors.min_size]
        return Status(
            ready=sum(member.ready for member in members),
            starved_seconds=max(starved, default=0),
            constructing_seconds=max(
                (now - member.since for member in members if member.placed and not member.ready), default=0
            ),
            without_cpus=not all(member.reserves_cpus for member in members),
            wants_model=self._pool.model is None and user == next(iter(self._users), None),
        )

    # Work

    async def run(self, before: list[Any], key: str, chain: list[Any], urgent: bool) -> list[Any] | Failure:
        """A list of the reference to some blocks after this stage. Ray would fetch a reference outside a list.

        `before` has a task's two results, or the result of this method in the stage before.
        """
        turn = (not urgent, next(self._turns))
        try:
            done = await before[-1]
        except RayError as error:
            return Failure(explained(error))
        if isinstance(done, Failure):
            return done
        if urgent:
            self._pool.replace_hung()
        call = ActorCall(turn, (key, chain[0], done[0] if isinstance(done, list) else before[0]))
        self._fill()
        self._pool.submit(call)
        return await call.answer

    # Size

    def _fill(self) -> None:
        """Start an empty pool. Actors that would take the last CPU reserve none."""
        pool, cpus = self._pool, self._actors.cpus
        if pool.members or pool.failure or pool.model is None or self._ended:
            return
        free = nodes.unreserved_cpus()
        fitting = min(sum(each // cpus for each in free), (sum(free) - self._spare) // cpus) if cpus else math.inf
        awaits_node = self._awaits_node()
        for number in range(self._actors.initial_size):
            if not pool.failure and (number < self._actors.min_size or number < fitting):
                pool.add(reserves_cpus=number < fitting or awaits_node)

    def _awaits_node(self) -> bool:
        return bool(nodes.missing(nodes.demand(self._actors.remote_args)))

    async def _tend(self) -> None:
        while not self._ended:
            busy = 0.0
            self._waited.clear()
            for _ in range(_LOOKS):
                await asyncio.sleep(_LOOK_SECONDS)
                members = self._pool.members
                if all(member.ready for member in members):
                    busy += sum(bool(member.calls) for member in members) / max(1, len(members)) / _LOOKS
            waited = max(self._waited.values(), default=0) / (_LOOKS * _LOOK_SECONDS)
            if busy > _BUSY_SHARE and waited > _WAIT_SHARE:
                self._grow()
            self._shrink()
            self._do_without_cpus()

    def _grow(self) -> None:
        """To twice the size at most. An actor that waits for a GPU shows the autoscaler that a node is wanted."""
        members, cpus = self._pool.members, self._actors.cpus
        most = self._actors.max_size or math.inf
        if cpus:
            unreserved = sum(not member.reserves_cpus for member in members) * cpus
            free = ray.available_resources().get("CPU", 0) - unreserved - self._spare
            most = min(most, len(members) + free // cpus)
        elif most == math.inf and not nodes.demand(self._actors.remote_args):
            most = ray.cluster_resources().get("CPU", 1)  # Nothing else would stop it.
        for _ in range(int(min(most, 2 * len(members))) - len(members)):
            self._pool.add(reserves_cpus=True)

    def _shrink(self) -> None:
        """An idle pool that no trainer uses makes way for its job's placement group. The next call fills it again."""
        pool, now = self._pool, time.monotonic()
        for member in sorted(pool.members, key=lambda member: member.placed):
            idle = not member.calls and (member.ready or not member.placed) and now - member.since > _IDLE_SECONDS
            if idle and len(pool.members) > self._actors.min_size:
                pool.dismiss(member)
        working = pool.queue or any(member.calls or now - member.since < _YIELD_SECONDS for member in pool.members)
        if working or not pool.members or any(self._users.values()):
            return
        job, groups = ray.get_runtime_context().get_job_id(), ray.util.placement_group_table()
        if any(group["state"] == "PENDING" and id_.endswith(job) for id_, group in groups.items()):
            pool.dismiss_all()

    def _do_without_cpus(self) -> None:
        """For when other actors hold the CPUs, which `_fill` cannot see."""
        pool, cpus = self._pool, self._actors.cpus
        lacking = self._actors.min_size - sum(member.placed or not member.reserves_cpus for member in pool.members)
        waiting = [member for member in pool.members if member.reserves_cpus and not member.placed]
        for member in waiting[: max(0, lacking)]:
            if cpus and member.starved and not self._awaits_node():
                alive = sum(node["Alive"] for node in ray.nodes())
                if ray.available_resources().get("CPU", 0) < cpus * alive:
                    pool.replace(member, reserves_cpus=False)
