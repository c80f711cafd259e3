"""What a cluster has room for, and what to do while it has no CPU for tasks."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Mapping
from typing import Any

import ray

from raydata_loaders.runtime.pool import Room, Stall
from raydata_loaders.runtime.ray import cancellation, cluster, nodes

_LOOK_SECONDS = 2
_LOOKS_A_SECOND = 8  # by all ranks together, so that the head's work does not grow with them
_FULL_SHARE = 0.8
_STARVED_SECONDS = 6
_REMIND_SECONDS = 60
_HELD = (
    "No CPU is free for data tasks, as trainers or other actors hold them all. For now the tasks run without reserving "
    'one, beside the trainers. Add CPUs, or reserve less for each trainer, as with resources_per_worker={"CPU": 0.5}.'
)
_NOT_OFFERED = (
    "No node of the cluster offers the {cpus:g} CPU that a data task asks for. For now the tasks run without reserving "
    "any, and they move to such a node when it joins. Unless one is starting, add one."
)
_BUSY = (
    "No CPU is free for data tasks, as other tasks have long held them all. For now the data tasks run without "
    "reserving one. Add CPUs, or end those tasks."
)


@ray.remote
def _wait_for_cpu() -> None:
    pass


class Capacity:
    """Falls back on tasks that reserve no CPU while a task that does reserve one cannot start.

    Meanwhile a probe task asks for what data tasks would. It shows the autoscaler that a node is wanted, and when it
    runs the fallback ends. CPUs that tasks hold come back by themselves, so those are no reason to fall back.
    """

    def __init__(self, remote_args: Mapping[str, Any], ranks: int, prefetch: int) -> None:
        self._args = dict(remote_args)
        self._ranks = ranks
        self._prefetch = prefetch
        self._look_seconds = max(_LOOK_SECONDS, ranks / _LOOKS_A_SECOND)
        self._looked_at = self._diagnosed_at = self._reminded_at = self._probed_at = -math.inf
        self._probe: Any = None
        self._shortage: nodes.Shortage | None = None
        self._starved = False
        self.nodes = 1
        self.share = 1.0  # of a CPU for each task, unless the user has said how many
        self.at_once = math.inf  # the tasks that this rank needs to run
        self._cpus = 0.0  # of the cluster
        # An actor may be just ending, so those count only once a task has waited.
        if (shortage := nodes.shortage(self.remote_args(False), by_actors_too=False)) and shortage.only_of_cpus:
            self._fall_back(self._cause(shortage))

    def _asked(self) -> float:
        return self._args.get("num_cpus", self.share)

    def remote_args(self, urgent: bool) -> dict[str, Any]:
        """Either strategy keeps tasks out of the trainer's placement group.

        The default fills few nodes, so that an autoscaler can remove the others. But among full nodes it sends requests
        back and forth, and tasks that reserve no CPU would all run on one.
        """
        cpus = 0 if urgent or self._starved else self._asked()
        spare_nodes = cpus > 0 and cpus * self.at_once * self._ranks < _FULL_SHARE * self._cpus
        strategy = "DEFAULT" if spare_nodes else "SPREAD"
        # An event for each task would be work for the head node.
        return {"enable_task_events": False, **self._args, "num_cpus": cpus, "scheduling_strategy": strategy}

    def room(self) -> Room:
        """One rank's share of the cluster's CPUs, and of a third of a node's object store."""
        if time.monotonic() - self._looked_at > self._look_seconds:
            self._look()
        parallel = max(1, math.ceil(self._cpus / (self._asked() or 1) / self._ranks))
        if self._oversized or not self._asked() or (self._probe_waits() and self._starved):
            # Such tasks do not queue: each that is in flight takes a process.
            return Room(parallel, parallel + min(1, self._prefetch), self._size, self.nodes)
        return Room(parallel, parallel * (1 + self._prefetch), self._size, self.nodes)

    def _look(self) -> None:
        resources = ray.cluster_resources()
        self._looked_at = time.monotonic()
        # The head is listed twice, and nodes that share an address are one entry that counts them.
        self.nodes = max(1, int(sum(n for name, n in resources.items() if name.startswith("node:"))) - 1)
        self._size = int(resources.get("object_store_memory", 0) / max(self.nodes, self._ranks) / 3)
        self._cpus = min(resources.get("CPU", 1), cluster.most_cpus())
        self._oversized = self._cpus < resources.get("CPU", 1)

    # Starving

    def _send_probe(self) -> None:
        if self._probe is None:
            self._probe = _wait_for_cpu.options(**self.remote_args(False)).remote()
            self._probed_at = time.monotonic()

    def _probe_waits(self) -> bool:
        if self._probe is not None and ray.wait([self._probe], timeout=0)[0]:
            self._probe = None
            self._starved = False
            self._looked_at = -math.inf
        return self._probe is not None

    def _cause(self, shortage: nodes.Shortage) -> str:
        return _HELD if shortage.offering else _NOT_OFFERED.format(cpus=self._asked())

    def _fall_back(self, cause: str) -> None:
        self._send_probe()
        self._starved = True
        self._shortage = None
        warnings.warn(cause, stacklevel=1)

    def overtaken(self) -> None:
        """A late task lost against a try that reserved nothing. If it never got a CPU, a probe gets none either."""
        if self._asked():
            self._send_probe()

    def stalled(self, waited: float) -> Stall:
        now = time.monotonic()
        probe_waits = self._probe_waits()
        if waited < _STARVED_SECONDS:
            return Stall.RUNNING
        if now - self._diagnosed_at > max(_STARVED_SECONDS, self._look_seconds):
            self._diagnosed_at = now
            self._shortage = nodes.shortage(self.remote_args(False), by_actors_too=True)
        if self._shortage is None:
            if self._starved or not probe_waits or now - self._probed_at < _STARVED_SECONDS:
                return Stall.RUNNING
            self._fall_back(_BUSY)
            return Stall.RESUBMIT
        if self._shortage.only_of_cpus:
            self._fall_back(self._cause(self._shortage))
            return Stall.RESUBMIT
        if now - self._reminded_at > _REMIND_SECONDS:
            self._reminded_at = now
            why = "trainers or other actors hold too much of that" if self._shortage.offering else "there is none"
            warnings.warn(
                f"Data tasks have waited {waited:.0f} s for a node with {self._args}, and {why}. Unless one is "
                "starting, add one or change ray_remote_args=.",
                stacklevel=1,
            )
        return Stall.BLOCKED

    def close(self) -> None:
        if self._probe is not None:
            cancellation.cancel(self._probe, wait=cancellation.Grace().seconds_left())
        self._probe = None
