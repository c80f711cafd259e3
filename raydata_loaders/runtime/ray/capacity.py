"""What a cluster has room for, and what to do when trainers hold all of its CPUs."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Mapping
from typing import Any

import ray

from raydata_loaders.runtime.pool import Room, Stall
from raydata_loaders.runtime.ray.slot import open_slot
from raydata_loaders.runtime.ray.task import HEARTBEAT

_LOOK_SECONDS = 5
_SUSPECT_SECONDS = 4
_STARVED_SECONDS = 8
_REMIND_SECONDS = 60


def _nothing() -> None:
    pass


def unreserved_cpus() -> list[float]:
    """For each node, those outside placement groups. Ray Train reserves its workers' CPUs in one."""
    free = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
    for group in ray.util.placement_group_table().values():
        for bundle, node in group["bundles_to_node_id"].items() if group["state"] == "CREATED" else ():
            free[node] = free.get(node, 0) - group["bundles"][bundle].get("CPU", 0)
    return list(free.values())


def demand(remote_args: Mapping[str, Any]) -> dict[str, float]:
    """The resources that Ray's options ask for, under the names that nodes list them by."""
    named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    asked = {name: remote_args.get(option) for name, option in named.items()} | dict(remote_args.get("resources") or {})
    return {name: amount for name, amount in asked.items() if amount}


def missing(asked: Mapping[str, float]) -> dict[str, float]:
    """What even the best node would lack if it were idle."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return min(({name: n for name, n in asked.items() if node.get(name, 0) < n} for node in nodes), key=len)


def held(asked: Mapping[str, float]) -> dict[str, float]:
    """What the cluster has too little of free just now."""
    free = ray.available_resources()
    return {name: amount for name, amount in asked.items() if free.get(name, 0) < amount}


class Capacity:
    """Falls back on tasks that reserve no CPU while a task that does reserve one cannot start.

    A probe task tells: it asks for what data tasks ask for. While it waits, it also shows the autoscaler
    that a node is wanted, and when it runs the fallback ends. Slow data tasks keep a probe waiting too,
    so they send a heartbeat.
    """

    def __init__(self, remote_args: Mapping[str, Any], ranks: int, prefetch: int) -> None:
        self._args, self._ranks, self._prefetch = dict(remote_args), ranks, prefetch
        self._cpus = self._args.get("num_cpus", 1)
        self._probe: Any = None
        self._heartbeat: Any = None
        self._beat = None
        self._quiet_since = self._reminded_at = self._looked_at = -math.inf
        self._starved = False
        self.nodes = 1
        self.share = 1.0  # of a CPU for each task, unless the user has said how many
        if self._cpus and max(unreserved_cpus(), default=0) < self._cpus:
            self._send_probe()
            self._fall_back()

    def _send_probe(self) -> None:
        self._probe = ray.remote(_nothing).options(scheduling_strategy="SPREAD", **self._args).remote()
        self._quiet_since = time.monotonic()

    def _fall_back(self) -> None:
        self._starved = True
        warnings.warn(
            "No CPU is free for data tasks, so for now they run without reserving one, beside the trainers. "
            'Add CPUs, or reserve less for each trainer, as with resources_per_worker={"CPU": 0.5}.',
            stacklevel=1,
        )

    def _probe_waits(self) -> bool:
        if self._probe is not None and ray.wait([self._probe], timeout=0)[0]:
            self._probe, self._heartbeat, self._starved = None, None, False
        return self._probe is not None

    def _heard_a_beat(self) -> bool:
        self._heartbeat = self._heartbeat or open_slot(HEARTBEAT)
        before = self._beat
        try:
            self._beat = ray.get(self._heartbeat.get.remote(), timeout=1)
        except ray.exceptions.GetTimeoutError:  # On a busy machine it is slow to start, and no task can beat yet.
            return True
        except ray.exceptions.RayError:  # It ended with the rank that made it.
            self._heartbeat = None
            return True
        return self._beat != before

    def _asked(self) -> float:
        return self._args.get("num_cpus", self.share)

    def room(self) -> Room:
        """One rank's share of the cluster's CPUs, and of a third of a node's object store."""
        if time.monotonic() - self._looked_at > _LOOK_SECONDS:
            self._resources, self._looked_at = ray.cluster_resources(), time.monotonic()
            # The head is listed twice, and nodes that share an address are one entry that counts them.
            self.nodes = max(1, int(sum(n for name, n in self._resources.items() if name.startswith("node:"))) - 1)
        parallel = max(1, math.ceil(self._resources.get("CPU", 1) / (self._asked() or 1) / self._ranks))
        size = int(self._resources.get("object_store_memory", 0) / max(self.nodes, self._ranks) / 3)
        if not self._cpus or (self._probe_waits() and self._starved):
            # Tasks that reserve nothing do not queue: each that is in flight takes a process.
            return Room(parallel, parallel + min(1, self._prefetch), size)
        return Room(parallel, parallel * (1 + self._prefetch), size)

    def remote_args(self, urgent: bool) -> dict[str, Any]:
        return {**self._args, "num_cpus": 0} if urgent or self._starved else {**self._args, "num_cpus": self._asked()}

    def stalled(self, waited: float) -> Stall:
        now = time.monotonic()
        if not self._probe_waits():
            if waited > _SUSPECT_SECONDS and now - self._quiet_since > _SUSPECT_SECONDS:
                self._send_probe()
            return Stall.RUNNING
        if waited > _SUSPECT_SECONDS and self._heard_a_beat():
            self._quiet_since = now
        if min(waited, now - self._quiet_since) < _STARVED_SECONDS:
            return Stall.RUNNING
        if self._cpus and not self._starved and ray.available_resources().get("CPU", 0) < self._cpus * self.nodes:
            self._fall_back()
            return Stall.RESUBMIT
        if not self._args.keys() - {"num_cpus", "runtime_env"} and self._starved:
            return Stall.RUNNING
        if now - self._reminded_at > _REMIND_SECONDS:
            self._reminded_at = now
            warnings.warn(
                f"Data tasks have waited {waited:.0f} s for a node with {self._args or 'a free CPU'}. Unless one is "
                "starting, add one or change ray_remote_args=.",
                stacklevel=1,
            )
        return Stall.BLOCKED

    def close(self) -> None:
        if self._probe is not None:
            ray.cancel(self._probe)
        self._probe = self._heartbeat = None
