"""A rank's figures at Ray's Prometheus endpoint. They go to the agent of the rank's own node, not to the head."""

from __future__ import annotations

import functools
import time
from typing import Any

from raydata_loaders.batches.base import Batches
from raydata_loaders.runtime.ray import cluster
from raydata_loaders.runtime.tally import Tally

_EVERY_SECONDS = 2
_GAUGES = {
    "wait_share": "The share of the last few seconds for which this rank waited for batches",
    "cpus_needed": "The CPUs that would keep all ranks fed, at the pace of this one",
    "skipped_samples": "Bad files and rows that the scan and this rank have skipped",
}
_COUNTERS = {
    "wait_seconds": "Time for which this rank waited for batches",
    "samples": "Samples handed to this rank",
    "bytes": "Bytes of the blocks that this rank took",
    "fetched_bytes": "Bytes that this rank's tasks fetched from object storage",
    "retries": "Tasks of this rank that were tried again",
}


@functools.cache
def _metric(name: str) -> Any:
    """One for each name in a process, since Ray stops exporting a name when any metric that has it is freed."""
    from ray.util.metrics import Counter, Gauge

    kind = Gauge if name in _GAUGES else Counter
    return kind(f"raydata_loaders_{name}", (_GAUGES | _COUNTERS)[name], ("job_id", "loader", "rank"))


class Metrics:
    """Of one stream. Where the process has no Ray, it does nothing."""

    def __init__(self, batches: Batches, tally: Tally, rank: int, world_size: int) -> None:
        self._batches = batches
        self._tally = tally
        self._rank = rank
        self._world_size = world_size
        self.due = time.perf_counter() + _EVERY_SECONDS
        self._waited_before = tally.waited

    def _totals(self, waiting: float) -> dict[str, float]:
        tally = self._tally
        return {
            "wait_seconds": tally.waited + waiting,
            "samples": tally.samples,
            "bytes": tally.bytes,
            "fetched_bytes": tally.traffic.bytes,
            "retries": tally.recoveries,
        }

    @functools.cached_property
    def _tags(self) -> dict[str, str]:
        """A loader's name is equal in all ranks and after a restart, and tells training from validation."""
        import ray

        name = f"{self._batches.fingerprint()['recipe']}-{self._batches.num_samples}"
        return {"job_id": ray.get_runtime_context().get_job_id(), "loader": name, "rank": str(self._rank)}

    @functools.cached_property
    def _skipped_by_scan(self) -> int:
        return len(self._batches.skipped())

    def send_if_due(self, waiting: float = 0) -> None:
        """`waiting` is how long the trainer has been waiting for a block that has not come yet."""
        overdue = time.perf_counter() - self.due
        if overdue < 0:
            return
        elapsed = _EVERY_SECONDS + overdue
        waited = self._tally.waited + waiting - self._waited_before
        self.due += elapsed
        self._waited_before += waited
        if cluster.session():
            _metric("wait_share").set(min(max(0, waited / elapsed), 1), self._tags)
            self.send(waiting)

    def send(self, waiting: float = 0) -> None:
        if not cluster.session():
            return
        tally = self._tally
        tally.add_steps()
        for name, total in self._totals(waiting).items():
            if total > tally.sent[name]:
                _metric(name).inc(total - tally.sent[name], self._tags)
                tally.sent[name] = total
        if (cpus := tally.need.cpus()) is not None:
            _metric("cpus_needed").set(cpus * self._world_size, self._tags)
        _metric("skipped_samples").set(self._skipped_by_scan + len(tally.bad), self._tags)
