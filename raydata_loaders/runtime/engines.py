"""The two places where tasks can run: on Ray, or in this process."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.options import Options
from raydata_loaders.runtime.pool import Room, Stall, Task, Workers
from raydata_loaders.runtime.ray import cluster, keyring

keyring.register()


class Inline:
    """Runs each task when its result is asked for."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    def room(self) -> Room:
        return Room(1, 1, sys.maxsize)

    def outdated(self) -> bool:
        return False

    def reserve(self, share: float, at_once: float) -> None:
        pass

    def submit(self, task: Task, urgent: bool = False) -> Task:
        return task

    def finished(self, handles: Sequence[Task], timeout: float) -> Task:
        return handles[0]

    def count_finished(self, handles: Sequence[Task]) -> int:
        return len(handles)

    def result(self, handle: Task) -> tuple[Any, float]:
        return handle(self._shared), 0.0

    def pull(self, handle: Task) -> None:
        pass

    def cancel(self, handle: Task, force: bool = False) -> None:
        pass

    def stalled(self, waited: float) -> Stall:
        return Stall.RUNNING

    def close(self) -> None:
        pass


def on_ray(options: Options) -> bool:
    """A process that was forked from one with Ray cannot use it, and gets the same results inline."""
    return options.engine == "ray" and not cluster.forked()


def workers_for(options: Options, shared: Any, ranks: int = 1) -> Workers:
    """`shared` is sent to each worker once, and given to every task. `ranks` processes share the cluster."""
    if not on_ray(options):
        return Inline(shared)
    from raydata_loaders.runtime.ray.workers import RayWorkers

    return RayWorkers(shared, options.ray_remote_args or {}, ranks, options.prefetch)


def workers_of(maker: BlockMaker, ranks: int) -> Workers:
    """Those that make a loader's blocks, with a pool of actors for each of its stages."""
    options = maker.batches.options
    if not on_ray(options):
        return Inline(maker)
    if maker.stages:
        from raydata_loaders.runtime.ray.stages import StagedWorkers

        return StagedWorkers(maker, ranks)
    from raydata_loaders.runtime.ray.handover import LendingWorkers

    return LendingWorkers(maker, options.ray_remote_args or {}, ranks, options.prefetch)
