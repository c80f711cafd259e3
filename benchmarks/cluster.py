"""What a task costs, how far short batches scale, what the head node does, and what an autoscaler holds.

The work sleeps, so that a few cores can stand for many. `--only` picks a part by its label.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
import psutil
import ray
from ray.cluster_utils import Cluster

import raydata_loaders as rl
from benchmarks.autoscaler import autoscaling
from benchmarks.data import once
from benchmarks.measure import isolated
from raydata_loaders.loader import maker_of
from raydata_loaders.plan.ranks import Steps

_STORE_BYTES = 200 << 20
_BATCH_SECONDS = 0.3


def _fill(folder: Path) -> None:
    (folder / "bytes.txt").write_bytes(np.random.default_rng(0).integers(32, 127, 16 << 20, np.uint8).tobytes())


def _sleeping(seconds: float) -> Callable[[Any], Any]:
    """A local function travels in the pickle, so workers need not import the benchmarks."""

    def sleep(batch: Any) -> Any:
        time.sleep(seconds)
        return batch

    return sleep


def _loader(folder: str, seconds: float, **options: Any) -> rl.Loader:
    """A batch of 8 rows of 64 bytes holds a CPU for `seconds`."""
    loader = rl.byte_loader(folder, 64, 8, cache_dir=f"{folder}-cache", engine="inline")
    return loader.with_options(engine="ray", **options).map_batches(_sleeping(seconds))


def _in_order(start: Callable[[int], Any], ahead: int) -> Iterator[Any]:
    flying = collections.deque(map(start, range(ahead)))
    for number in itertools.count(ahead):
        yield ray.get(flying.popleft())
        flying.append(start(number))


def _bare(loader: rl.Loader, ahead: int, strategy: Literal["DEFAULT", "SPREAD"] = "DEFAULT") -> Iterator[Any]:
    """Ray tasks that only sleep, and return the arrays of one batch that was made before."""
    batch = {name: np.asarray(values) for name, values in loader.batch(0).items()}
    sleep = _sleeping(_BATCH_SECONDS)
    task: Any = ray.remote(scheduling_strategy=strategy)(lambda: sleep(batch))
    return _in_order(lambda _: task.remote(), ahead)


def _bare_with_work(loader: rl.Loader, ahead: int) -> Iterator[Any]:
    """Such tasks that also make batch k, with a loader that each worker keeps. The trainer copies it to tensors."""
    import torch

    maker = maker_of(loader)
    task: Any = ray.remote(lambda k: next(maker.make(Steps.one(0, k)).arrays()))
    for batch in _in_order(task.remote, ahead):
        yield {name: torch.from_numpy(values.copy()) for name, values in batch.items()}


def _take(batches: Iterator[Any], seconds: float, step_seconds: float = 0) -> float:
    """Batches a second, for a trainer whose step sleeps."""
    began = time.perf_counter()
    for count, _ in enumerate(batches, 1):
        if step_seconds:
            time.sleep(step_seconds)
        if (elapsed := time.perf_counter() - began) >= seconds:
            return count / elapsed
    raise AssertionError("the batches ran out")


def _cpu_seconds() -> dict[psutil.Process, float]:
    used = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            used[process] = sum(process.cpu_times()[:2])
    return used


def _cores(work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    """What `work` returns, and the cores that this thread and each kind of process kept busy meanwhile."""
    before = _cpu_seconds()
    began = time.perf_counter()
    thread = time.thread_time()
    result = work()
    thread = time.thread_time() - thread
    elapsed = time.perf_counter() - began
    cores = collections.defaultdict(float, {"training thread": thread / elapsed})
    for process, used in _cpu_seconds().items():
        with contextlib.suppress(psutil.Error):
            name = process.name()
            role = "trainer" if process.pid == os.getpid() else "workers" if name.startswith("ray::") else name
            cores[role] += (used - before.get(process, 0)) / elapsed
    return result, cores


def task_cost(folder: str, seconds: float, repeats: int) -> dict[str, Any]:
    """Milliseconds of CPU for a task of one batch: in the trainer, the workers, the raylet and the GCS together."""
    cpus, roles = 8, ("trainer", "workers", "raylet", "gcs_server")
    ray.init(num_cpus=cpus, include_dashboard=False, object_store_memory=_STORE_BYTES)
    loader = _loader(folder, _BATCH_SECONDS)
    sides = {
        "ours": loader.iter_torch_batches(repeat=True),
        "bare": _bare(loader, 3 * cpus),
        "bare with the work": _bare_with_work(loader, 3 * cpus),
    }
    for batches in sides.values():
        collections.deque(itertools.islice(batches, 6 * cpus), 0)
    costs = collections.defaultdict(list)
    for _, (side, batches) in itertools.product(range(repeats), sides.items()):
        _take(batches, 2)
        rate, cores = _cores(functools.partial(_take, batches, seconds))
        for role in (*roles, "training thread"):
            costs[side, role].append(1e3 * cores[role] / rate)
        costs[side, "all"].append(sum(costs[side, role][-1] for role in roles))
    parts = ("all", "training thread", *roles)
    found = {side: {part: statistics.median(costs[side, part]) for part in parts} for side in sides}
    return found | {
        f"ours / {side}": {part: found["ours"][part] / found[side][part] for part in parts[:2]}
        for side in ("bare", "bare with the work")
    }


@contextlib.contextmanager
def _nodes(count: int, cpus: int) -> Iterator[None]:
    """A head with no CPUs, which has the trainers, and `count` nodes for tasks."""
    head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": _STORE_BYTES}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        ray.init(cluster.address)
        for _ in range(count):
            cluster.add_node(num_cpus=cpus, object_store_memory=_STORE_BYTES)
        yield
    finally:
        ray.shutdown()
        cluster.shutdown()


def short_batches(folder: str, seconds: float) -> dict[str, Any]:
    """The share of the ideal rate on four nodes of 8 CPUs. Ranks take their steps together, in one thread."""
    found, cpus = {}, 32
    with _nodes(4, cpus // 4):
        loader = _loader(folder, _BATCH_SECONDS)

        def ranks(count: int) -> list[Iterator[Any]]:
            copies = [loader.with_options() for _ in range(count)]
            return [each.iter_torch_batches(repeat=True, rank=at, world_size=count) for at, each in enumerate(copies)]

        sides = {"1 rank": ranks(1), "8 ranks": ranks(8), "bare tasks": [_bare(loader, 3 * cpus, "SPREAD")]}
        for label in list(sides):
            batches = sides.pop(label)
            steps = zip(*batches, strict=True)
            collections.deque(itertools.islice(steps, 16 * cpus // len(batches)), 0)  # Workers start.
            _take(steps, 1)  # Batches come in waves, and so the timing begins as it ends, with the first of one.
            found[label] = len(batches) * _take(steps, 4 * seconds) * _BATCH_SECONDS / cpus
            del batches, steps
    return found


def _head_counts() -> collections.Counter[str]:
    """The requests that the GCS has handled, by their name, and the task events that it has got."""
    node: Any = ray._private.worker._global_node
    text = Path(node.get_logs_dir_path(), "gcs_server.out").read_text().rpartition("Gcs Debug state")[2]
    counts = collections.Counter[str]()
    for line in map(str.strip, text.splitlines()):
        name, found, rest = line.partition(".HandleRequestImpl - ")
        if found:
            counts[name.rpartition(".")[2]] = int(rest.split()[0])
        elif line.startswith("-Total num task events reported"):
            counts["task events"] = int(line.split()[-1])
    return counts


def head_node(folder: str, seconds: float) -> dict[str, Any]:
    """The GCS under 64 ranks, which are threads. A batch takes 0.3 s, so each step of a rank is a task."""
    # The timeline is off as in the cloud examples, unless the caller's environment turns it on.
    os.environ.update({"RAY_event_stats_print_interval_ms": "500", "RAY_enable_timeline": "0"} | os.environ)
    found, world_size = {}, 64
    with _nodes(2, 8), ThreadPoolExecutor(world_size) as threads:
        loaders = [_loader(folder, _BATCH_SECONDS) for _ in range(world_size)]
        ranks = [
            each.iter_torch_batches(repeat=True, rank=at, world_size=world_size) for at, each in enumerate(loaders)
        ]

        def train(step_seconds: float, steps: int) -> None:
            def rank(batches: Iterator[Any]) -> None:
                for _ in itertools.islice(batches, steps):
                    time.sleep(step_seconds)

            list(threads.map(rank, ranks))

        def watch(work: Callable[[], None], tasks: int) -> dict[str, float]:
            before, began = _head_counts(), time.perf_counter()
            cores = _cores(work)[1]
            counts, elapsed = _head_counts() - before, time.perf_counter() - began
            return {
                "tasks/s": tasks / elapsed,
                "GCS, % of a core": 100 * cores["gcs_server"],
                "task events/s": counts.pop("task events", 0) / elapsed,
                "requests/s": counts.total() / elapsed,
                "of which by ranks": counts["GetAllTotalResources"] / elapsed,
            }

        train(1.5, 6)
        for step_seconds in (6, 1.5):
            steps = round(2.4 * seconds / step_seconds)
            work = functools.partial(train, step_seconds, steps)
            found[f"steps of {step_seconds} s"] = watch(work, steps * world_size)
        time.sleep(2)
        found["paused"] = watch(lambda: time.sleep(seconds), 0)
    return found


def following(folder: str, seconds: float) -> dict[str, Any]:
    """Ray's autoscaler with up to eight nodes of 2 CPUs, under a trainer that needs 1 CPU, then 8, then 1."""
    found, batch_seconds = {}, 1.0
    with autoscaling(cpus=2, most_nodes=8, idle_seconds=15) as address:
        ray.init(address)
        loader = _loader(folder, batch_seconds)
        batches, taken = itertools.tee(loader.iter_torch_batches(repeat=True))
        next(batches)
        for label, need, spans in (("1 CPU", 1, 8), ("then 8", 8, 18), ("then 1", 1, 18)):
            paces, held = [], []
            began, before = time.perf_counter(), loader.stats()["steps_delivered"]
            for _ in range(spans):
                paces.append(_take(batches, seconds, batch_seconds / need) * batch_seconds / need)
                held.append(int(ray.cluster_resources().get("CPU", 0)))
            steps = loader.stats()["steps_delivered"] - before
            found[label] = {
                "share of its pace": steps * batch_seconds / need / (time.perf_counter() - began),
                "CPUs held, at most": max(held),
                "at the end": held[-1],
                "cpus_needed": loader.stats()["cpus_needed"],
                "CPUs over time": held,
                "pace over time": [round(pace, 2) for pace in paces],
            }
        inline = _loader(folder, 0).with_options(engine="inline")
        pairs = itertools.islice(zip(taken, inline, strict=False), loader.stats()["steps_delivered"])
        same = all((ours[key] == theirs[key]).all() for ours, theirs in pairs for key in theirs)
        return found | {"the stream is the inline one": same, "recoveries": loader.stats()["recoveries"]}


def _rounded(found: Any) -> Any:
    if isinstance(found, dict):
        return {name: _rounded(value) for name, value in found.items()}
    return round(found, 2) if isinstance(found, float) else found


def run(args: argparse.Namespace) -> dict[str, Any]:
    folder = once(args.scratch / "cluster", _fill)
    parts: dict[str, tuple[Any, dict[str, Any]]] = {
        "task cost": (task_cost, {"repeats": args.repeats}),
        "short batches": (short_batches, {}),
        "head node": (head_node, {}),
        "autoscaler": (following, {}),
    }
    results = {}
    for label, (function, arguments) in parts.items():
        if args.only in label:
            results[label] = isolated(function, folder=folder, seconds=args.seconds, **arguments)
            print(label, _rounded(results[label]), flush=True)
    return results
