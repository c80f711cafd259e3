"""Long runs, many ranks, several nodes and kills."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import ray

from benchmarks.measure import isolated, private_megabytes, role
from benchmarks.workloads import WORKLOADS, files_of
from raydata_loaders.runtime import pacer


def restart(name: str, folder: str, cache: str) -> dict[str, Any]:
    """From a `break` at full speed to the first batch of a new iteration."""
    loader, times = WORKLOADS[name].loader(folder, cache_dir=cache), []
    began = time.perf_counter()
    for _ in range(12):
        for step, _ in enumerate(loader.iter_torch_batches(repeat=True)):
            if not step:
                times.append(time.perf_counter() - began)
            if time.perf_counter() - began > times[-1] + 2:
                began = time.perf_counter()
                break
    return {"median s": statistics.median(times[2:]), "slowest s": max(times[2:])}


def two_nodes(folder: str, cache: str) -> dict[str, Any]:
    """All data tasks run on the other node, and the trainer sleeps 2 ms in each step."""
    from ray.cluster_utils import Cluster

    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, "object_store_memory": 1 << 30})
    try:
        ray.init(cluster.address)
        cluster.add_node(num_cpus=2, object_store_memory=1 << 30)
        loader = WORKLOADS["bytes"].loader(folder, cache_dir=cache)
        batches = loader.iter_torch_batches(repeat=True)
        for steps in (2000, 10_000):
            waited, began = loader.stats()["wait_seconds"], time.perf_counter()
            for _ in itertools.islice(batches, steps):
                time.sleep(0.002)
        return {"share waited": (loader.stats()["wait_seconds"] - waited) / (time.perf_counter() - began)}
    finally:
        ray.shutdown()
        cluster.shutdown()


def kills(folder: str, cache: str, count: int) -> dict[str, Any]:
    """A busy data worker is killed every 50 steps or so, and each batch is compared with the inline engine's.

    Counting steps spreads the kills over the stream. Kills by the clock outpace new workers, and all hit one task.
    """
    loader = WORKLOADS["audio"].loader(folder, cache_dir=cache)
    inline = loader.with_options(engine="inline").iter_torch_batches(repeat=True)
    killed = steps = unlike = due = 0
    for batch, expected in zip(loader.iter_torch_batches(repeat=True), inline, strict=False):
        steps += 1
        unlike += not all(batch[key].equal(expected[key]) for key in expected)
        if killed < count and steps >= due:
            with contextlib.suppress(psutil.Error, IndexError):
                random.choice([p for p in psutil.Process().children(recursive=True) if role(p) == "worker"]).kill()
                killed, due = killed + 1, steps + random.randint(1, 100)
        if killed == count and steps > due + 200:
            break
    return {"kills": killed, "steps": steps, "unlike": unlike, "recoveries": loader.stats()["recoveries"]}


def _cpu_seconds() -> Counter[str]:
    used = Counter[str]()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            used["trainer" if process.pid == os.getpid() else "Ray"] += sum(process.cpu_times()[:2])
    return used


def long_run(folder: str, cache: str, tasks: int, pause: float) -> dict[str, Any]:
    """With one batch to a task, hours' worth of tasks pass in minutes."""
    logs = Path(os.environ.setdefault("RAY_TMPDIR", tempfile.mkdtemp())) / "ray" / "session_latest"
    pacer.ON_RAY = pacer.Aim(1e-9, 1)
    loader = WORKLOADS["bytes"].loader(folder, cache_dir=cache)
    batches, rows = loader.iter_torch_batches(repeat=True), {}
    for task, _ in enumerate(itertools.islice(batches, tasks), 1):
        if task % (tasks // 5) == 0:
            rows[task] = {
                "trainer": round(private_megabytes(psutil.Process())),
                "Ray and workers": round(sum(map(private_megabytes, psutil.Process().children(recursive=True)))),
                "logs": len(list((logs / "logs").rglob("*"))),
            }
    time.sleep(5)
    before = _cpu_seconds()
    time.sleep(pause)
    idle = {name: round(100 * used / pause, 1) for name, used in (_cpu_seconds() - before).items()}
    for _ in range(100):
        next(batches)
    spilled = sum(path.stat().st_size for path in logs.glob("ray_spilled_objects*/*"))
    return {
        "MB by task": rows,
        "% of a core while paused": idle,
        "spilled bytes": spilled,
        "recoveries": loader.stats()["recoveries"],
    }


class _Rank:
    def __init__(self, loader: Any, rank: int, world_size: int) -> None:
        self._batches = loader.iter_torch_batches(repeat=True, rank=rank, world_size=world_size)

    def steps(self, count: int) -> int:
        return sum(len(next(self._batches)["id"]) for _ in range(count))


def ranks(name: str, folder: str, cache: str, world_size: int, together: int) -> dict[str, Any]:
    """Each rank is an actor. All wait for the slowest after every `together` steps."""
    loader = WORKLOADS[name].loader(folder, cache_dir=cache)
    rank_class: Any = ray.remote(num_cpus=0)(_Rank)
    actors = [rank_class.remote(loader, rank, world_size) for rank in range(world_size)]
    ray.get([actor.steps.remote(1) for actor in actors])
    for span in (10 + 4 * world_size, 15 + 4 * world_size):
        samples, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < span:
            samples += sum(ray.get([actor.steps.remote(together) for actor in actors]))
    return {"rate": samples / elapsed}


def run(args: argparse.Namespace) -> dict[str, Any]:
    def place(name: str) -> dict[str, Any]:
        return {"folder": files_of(name, args.scratch, args.audio), "cache": args.scratch / f"{name}-cache"}

    calls: dict[str, Any] = {
        "restart, bytes": (restart, {"name": "bytes", **place("bytes")}),
        "restart, audio": (restart, {"name": "audio", **place("audio")}),
        "two nodes": (two_nodes, place("bytes")),
        "kills": (kills, {**place("audio"), "count": 100}),
        "1 rank": (ranks, {"name": "audio", **place("audio"), "world_size": 1, "together": 1}),
        "8 ranks": (ranks, {"name": "audio", **place("audio"), "world_size": 8, "together": 1}),
        "long run": (long_run, {**place("bytes"), "tasks": 50_000, "pause": args.pause}),
    }
    results = {}
    for label, (function, arguments) in calls.items():
        if args.only in label:
            results[label] = isolated(function, **arguments)
            print(label, results[label], flush=True)
    return results
