"""The pool's `Workers` for a loader with model stages: each task's blocks go on through pools of actors."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from raydata_loaders.batches.blocks import Block
from raydata_loaders.batches.maker import BlockMaker, Chain
from raydata_loaders.errors import Outage
from raydata_loaders.runtime.failure import Failure
from raydata_loaders.runtime.pool import Followed, Room, Stall, StandBy, Task
from raydata_loaders.runtime.ray import cancellation, cluster
from raydata_loaders.runtime.ray.actor_pool import DEPTH
from raydata_loaders.runtime.ray.lease import lease_for
from raydata_loaders.runtime.ray.pool_name import content_hash, pool_name
from raydata_loaders.runtime.ray.shipment import Shipment
from raydata_loaders.runtime.ray.task import explained
from raydata_loaders.runtime.ray.workers import RayWorkers, Try


@dataclass(eq=False)
class _StagedTry(Try):
    """Its `ref` gives the reference to its blocks. `read` stands for its task, and `calls` are to the keepers."""

    read: Any = None
    calls: Sequence[Any] = ()
    followed: bool = False  # If so, `ref` and the last of `calls` are a task that takes the blocks.


def _follow(then: Callable[[Any, Any], Any], shared: Any, answer: list[Any] | Failure) -> Any:
    if isinstance(answer, Failure):
        return answer
    try:
        blocks = ray.get(answer[0])
    except RayError as error:
        raise explained(error) from error
    return then(blocks, shared)


class _Stage:
    def __init__(self, chain: Chain, ranks: int, spare: float) -> None:
        self._map = chain.maps[0]
        self.lease = lease_for(self._map, spare)
        chain = chain.led_by(self._map.without_model())
        self.shipment = Shipment(chain, ranks)
        self._key = content_hash(chain)

    def outdated(self) -> bool:
        return self.shipment.outdated() or pool_name(self._map.model()) != self.lease.name

    def call(self, before: list[Any], urgent: bool) -> Any:
        return self.lease.keeper.run.remote(before, self._key, [self.shipment.ref], urgent)


class StagedWorkers(RayWorkers):
    """A try is submitted through all its stages at once, so it moves on while the trainer is busy."""

    def __init__(self, maker: BlockMaker, ranks: int) -> None:
        options = maker.batches.options
        remote_args = options.ray_remote_args or {}
        super().__init__(maker.before_stages(), remote_args, ranks, options.prefetch)
        self._stages: list[_Stage] = []
        spare = remote_args.get("num_cpus", 1)
        for chain in maker.chains():
            self._stages.append(_Stage(chain, self._ranks, spare))
            actors = chain.maps[0].actors
            spare += actors.min_size * actors.cpus if actors else 0
        self._under_way = False
        self._awaited: Sequence[Try] = ()

    def room(self) -> Room:
        """Also for this rank's share of what the actors hold."""
        room = super().room()
        self._report(0)
        actors = sum(max(1, stage.lease.status.ready) for stage in self._stages)
        return room._replace(tasks=room.tasks + math.ceil(DEPTH * actors / self._ranks))

    def _report(self, waited: float) -> None:
        for stage in self._stages:
            stage.lease.report(waited)

    def outdated(self) -> bool:
        return super().outdated() or any(stage.outdated() for stage in self._stages)

    def submit(self, task: Task, urgent: bool = False) -> Try:
        if isinstance(task, StandBy):
            return super().submit(task, urgent)
        for stage in self._stages:
            stage.lease.renew()
        blocks, read = self._start(task.first if isinstance(task, Followed) else task, urgent, num_returns=2)
        calls: list[Any] = []
        for stage in self._stages:
            calls.append(stage.call(calls[-1:] or [blocks, read], urgent))
        if not isinstance(task, Followed):
            return _StagedTry(calls[-1], urgent, read=read, calls=calls)
        last = self._start(functools.partial(_follow, task.then), urgent, calls[-1])
        return _StagedTry(last, urgent, read=read, calls=[*calls, last], followed=True)

    def finished(self, handles: Sequence[Try], timeout: float) -> Try | None:
        began = time.monotonic()
        self._awaited = handles
        handle = super().finished(handles, timeout)
        self._report(time.monotonic() - began if self._under_way else 0)
        return handle

    def _get(self, handle: Try) -> tuple[Any, float]:
        answer = ray.get(handle.ref)
        if not isinstance(handle, _StagedTry):
            return answer
        if handle.followed:
            self._under_way = True
            return answer
        if isinstance(answer, Failure):
            return answer, 0
        blocks = ray.get(answer[0])
        if isinstance(blocks[0], Failure) and isinstance(blocks[0].exception(), Outage):  # The pool waits for that.
            return blocks[0], 0
        self._under_way = True
        return blocks, sum(block.seconds + block.stage_seconds for block in blocks if isinstance(block, Block))

    def _put_own(self) -> None:
        super()._put_own()
        for stage in self._stages:
            stage.shipment.put_own()

    def pull(self, handle: Try) -> None:
        if handle.pulling is None and self._capacity.nodes > 1 and ray.wait([handle.ref], timeout=0)[0]:
            with contextlib.suppress(RayError):
                if isinstance(answer := ray.get(handle.ref), list):
                    handle.pulling = answer[0].future()

    def cancel(self, handle: Try, force: bool = False) -> None:
        if not isinstance(handle, _StagedTry) or cluster.session() != self._session:
            return super().cancel(handle, force)
        for call in reversed(handle.calls):
            cancellation.cancel(call, recursive=False)  # What a keeper starts during a call is not that call's alone.
        self._cancel_task(handle, handle.read, force)

    def stalled(self, waited: float) -> Stall:
        reads = [handle.read for handle in self._awaited if isinstance(handle, _StagedTry)]
        stall = Stall.RUNNING if ray.wait(reads, timeout=0)[0] else super().stalled(waited)
        if stall is Stall.RUNNING and not all(stage.lease.status.ready for stage in self._stages):
            return Stall.BLOCKED
        return stall

    def close(self) -> None:
        super().close()
        if cluster.session() != self._session:
            cluster.keep_for_good((self._stages, self._awaited))
        self._stages = []
        self._awaited = ()
