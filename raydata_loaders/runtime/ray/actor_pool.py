"""The actors of one pool and the queue before them. This runs in the pool's keeper, on its event loop."""

from __future__ import annotations

import asyncio
import heapq
import math
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from raydata_loaders.batches.maps import Actors
from raydata_loaders.errors import LoaderError
from raydata_loaders.runtime.failure import Failure
from raydata_loaders.runtime.pool import Crash
from raydata_loaders.runtime.ray import nodes
from raydata_loaders.runtime.ray.actor import ModelStage
from raydata_loaders.runtime.ray.task import explained

DEPTH = 2  # An actor's next block travels to it while it works on one.
_MOST_FAILED_STARTS = 3  # in a row, for each actor
_HUNG_FACTOR = 10
# Ray does not tell an actor that waits for resources from one whose process is slow to start.
_STARVED_SECONDS = 12
_STARVED_SECONDS_IF_FREE = 60
# Actors fill few nodes, and their calls cost the head node nothing.
_USUAL = {"scheduling_strategy": "DEFAULT", "enable_task_events": False}
# The loader does the retries. Calls take turns, since a process has one set of random generators.
_FIXED = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 1, "name": None, "lifetime": None}

_model_stage: Any = ray.remote(ModelStage)


@dataclass(order=True)
class ActorCall:
    """One task's blocks, on their way to an actor. The answer is a list of the result's reference, or a `Failure`."""

    turn: tuple[int, int]
    arguments: tuple[Any, ...] = field(compare=False)
    answer: asyncio.Future[list[Any] | Failure] = field(compare=False, default_factory=asyncio.Future)

    def finish(self, answer: list[Any] | Failure) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)


@dataclass(eq=False)
class PoolActor:
    """One actor. `since` is when it was asked for, or last began or ended a piece of work."""

    actor: Any
    reserves_cpus: bool
    patience: float
    since: float = field(default_factory=time.monotonic)
    placed: bool = False
    ready: bool = False
    calls: list[ActorCall] = field(default_factory=list)

    @property
    def starved(self) -> bool:
        return not self.placed and time.monotonic() - self.since > self.patience


class ActorPool:
    """Calls wait here and not in the actors, so whichever is free takes the next, and a death loses only one."""

    def __init__(self, name: str, actors: Actors) -> None:
        self._name, self._actors = name, actors
        self.model: Any = None
        self.failure: Failure | None = None
        self.members: list[PoolActor] = []
        self.queue: list[ActorCall] = []
        self._running: set[asyncio.Task[None]] = set()
        self._failed_starts = 0
        self._slowest = 0.0

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._running.add(task)  # The loop holds it only weakly.
        task.add_done_callback(self._running.discard)

    # Actors

    def add(self, reserves_cpus: bool) -> None:
        cpus = self._actors.cpus if reserves_cpus else 0
        options = {**_USUAL, **self._actors.remote_args, "num_cpus": cpus, **_FIXED}
        try:
            patience = _STARVED_SECONDS if nodes.held(nodes.demand(options)) else _STARVED_SECONDS_IF_FREE
            member = PoolActor(_model_stage.options(**options).remote(), reserves_cpus, patience)
        except (TypeError, ValueError) as error:
            return self._cannot_start(error)
        self.members.append(member)
        self.spawn(self._start(member))

    async def _start(self, member: PoolActor) -> None:
        try:
            await member.actor.started.remote()
            member.placed = True
            member.since = time.monotonic()
            failure = await member.actor.construct.remote(self.model)
        except RayError as error:
            if member in self.members:
                self._failed_starts += 1
                if self._failed_starts >= _MOST_FAILED_STARTS * self._actors.initial_size:
                    self._cannot_start(error)
                else:
                    self.replace(member, member.reserves_cpus)
            return
        if failure is not None:
            return self._fail(failure)
        self._failed_starts = 0
        member.ready = True
        member.since = time.monotonic()
        self._dispatch()

    def _cannot_start(self, error: Exception) -> None:
        message = (
            f"map_batches: the actors of {self._name} cannot start. Check their options, and look for a crash or a "
            f'lack of memory in the constructor; engine="inline" runs it in your process. Ray says: {error}'
        )
        self._fail(Failure(LoaderError(message)))

    def _fail(self, failure: Failure) -> None:
        self.failure = failure
        self._failed_starts = 0
        self.dismiss_all()
        while self.queue:
            self.queue.pop().finish(failure)

    def dismiss(self, member: PoolActor) -> None:
        self.members.remove(member)
        ray.kill(member.actor)
        for call in member.calls:
            heapq.heappush(self.queue, call)

    def dismiss_all(self) -> None:
        while self.members:
            self.dismiss(self.members[-1])

    def replace(self, member: PoolActor, reserves_cpus: bool) -> None:
        self.dismiss(member)
        self.add(reserves_cpus)
        self._dispatch()

    def _lose(self, member: PoolActor, crash: Crash) -> None:
        """The call that it was working on goes back to its rank, which counts the crashes."""
        member.calls[0].finish(Failure(crash))
        self.replace(member, member.reserves_cpus)

    def replace_hung(self) -> None:
        """For when a rank finds its work late. Each time, the next actor gets many times longer."""
        for member in [member for member in self.members if member.calls]:
            lasted = time.monotonic() - member.since
            if lasted > max(1, _HUNG_FACTOR * self._slowest):
                self._slowest = lasted
                self._lose(member, Crash(f"An actor of {self._name} gave no answer for {lasted:.0f} s.", suspect=False))

    # Calls

    def submit(self, call: ActorCall) -> None:
        if self.failure is not None:
            return call.finish(self.failure)
        heapq.heappush(self.queue, call)
        self._dispatch()

    def _dispatch(self) -> None:
        while self.queue and self.members:
            member = min(self.members, key=lambda member: len(member.calls) if member.ready else math.inf)
            if not member.ready or len(member.calls) >= DEPTH:
                return
            call = heapq.heappop(self.queue)
            if call.answer.done():
                continue
            if not member.calls:
                member.since = time.monotonic()
            member.calls.append(call)
            self.spawn(self._follow(member, call, *member.actor.run.options(num_returns=2).remote(*call.arguments)))

    async def _follow(self, member: PoolActor, call: ActorCall, blocks: Any, seconds: Any) -> None:
        answer: list[Any] | Failure = [blocks]
        try:
            took = await seconds
        except RayError as error:
            if isinstance(error, RayActorError | OutOfMemoryError) and not isinstance(error, RayTaskError):
                if member in self.members:
                    self._lose(member, Crash(f"An actor of {self._name} died. {explained(error)}", suspect=True))
                return
            answer, took = Failure(explained(error)), 0
        if member in self.members:
            self._slowest = max(self._slowest, took)
            member.calls.remove(call)
            member.since = time.monotonic()
            call.finish(answer)
            self._dispatch()
