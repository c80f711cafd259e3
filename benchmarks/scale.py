"""What happens at ten times the data, a billion samples, a million files, and twice the CPUs."""

from __future__ import annotations

import argparse
import os
import statistics
import time
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np

import raydata_loaders as rl
from benchmarks import speed
from benchmarks.data import once
from benchmarks.measure import isolated, pinned, rate
from benchmarks.workloads import WORKLOADS, files_of
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.loader import maker_of
from raydata_loaders.plan.batches import Plan

_SIZES = {
    "bytes": ("megabytes", 200),
    "chess": ("shards", 2),
    "sentences": ("count", 500_000),
    "audio": ("count", 300),
    "recordings": ("count", 4),
}


def steady(name: str, folder: str, cache: str, seconds: float) -> dict[str, Any]:
    """Throughput, and then on the warm cluster the time from a new loader to its first batch."""
    make = WORKLOADS[name].loader
    found = speed.ours(name, folder, cache, "ray", seconds)
    waits: dict[str, list[float]] = {"first": [], "resumed": []}
    for _ in range(4):
        for kind, times in waits.items():
            loader = make(folder, cache_dir=cache)
            place = int(0.9 * loader.stats()["batches"]) if kind == "resumed" else 0
            batches = loader.iter_torch_batches()
            began = time.perf_counter()
            loader.load_state_dict({**loader.state_dict(), "batches": place})
            next(batches)
            times.append(time.perf_counter() - began)
            del batches
            time.sleep(0.7)
    return (
        found
        | {kind: statistics.median(times) for kind, times in waits.items()}
        | {"slowest": max(map(max, waits.values()))}
    )


def billion() -> dict[str, Any]:
    tracemalloc.start()
    plan = Plan(np.array([10**9]), np.array([256]), seed=0, shuffle=True)
    plan.batches(0, np.array([0]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    times = []
    for k in np.random.default_rng(0).integers(0, plan.num_batches, 2000):
        began = time.perf_counter()
        plan.batches(3, np.array([k]))
        times.append(1e3 * (time.perf_counter() - began))
    return {
        "median ms": statistics.median(times),
        "99th percentile ms": float(np.percentile(times, 99)),
        "MB": peak / 1e6,
    }


def million(scratch: str) -> dict[str, Any]:
    def fill(folder: Path) -> None:
        for group in range(1000):
            (folder / str(group)).mkdir()
            (folder / str(group) / "0.txt").write_bytes(b"one small file\n")
            for number in range(1, 1000):
                os.link(f"{folder}/{group}/0.txt", f"{folder}/{group}/{number}.txt")

    folder, times = once(Path(scratch) / "million", fill), []
    for _ in range(2):
        began = time.perf_counter()
        loader = rl.byte_loader(folder, 16, 64, cache_dir=Path(scratch) / "million-cache", engine="inline")
        times.append(time.perf_counter() - began)
    catalog = getattr(maker_of(loader).batches, "catalog")  # noqa: B009
    began = time.perf_counter()
    fresh = Catalog(catalog.arrays, catalog.places, catalog.limits)
    fresh.shown(int(fresh.index.find(np.array([fresh.index.num_samples - 1]))[0][0]))
    return {
        "open index s": time.perf_counter() - began,
        "first construction s": times[0],
        "list and stat again s": times[1],
    }


def on_cores(folder: str, cache: str, cores: int, seconds: float) -> dict[str, Any]:
    """Ray, its workers and the trainer, all held to `cores` cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.environ["RAY_OVERRIDE_RESOURCES"] = f'{{"CPU": {cores}}}'
    loader = WORKLOADS["audio"].loader(folder, cache_dir=cache)
    return {"rate": rate(loader.iter_torch_batches(repeat=True), 5, 4 * seconds)}


def run(args: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {}

    def note(label: str, found: dict[str, Any]) -> None:
        results[label] = found
        print(label, {name: round(v, 4) if isinstance(v, float) else v for name, v in found.items()}, flush=True)

    for name in (name for name in args.workloads if name in _SIZES):
        unit, amount = _SIZES[name]
        for factor in (1, 10):
            folder = files_of(name, args.scratch, args.audio, f"-{factor}x", **{unit: amount * factor})
            place: dict[str, Any] = {"name": name, "folder": folder, "cache": f"{folder}-cache"}
            note(f"{name} {factor}x set-up", isolated(speed.set_up, **place, store=f"{folder}-store"))
            os.sync()  # The set-up's writes would compete with the timing.
            with pinned(folder, place["cache"]):
                note(f"{name} {factor}x", isolated(steady, **place, seconds=args.seconds))
    if "audio" in args.workloads:
        folder = args.scratch / "audio-1x"
        for cores in (1, 2):
            note(
                f"audio on {cores}",
                isolated(on_cores, folder=folder, cache=f"{folder}-cache", cores=cores, seconds=args.seconds),
            )
    if "bytes" in args.workloads:
        note("a billion samples", billion())
        note("a million files", isolated(million, scratch=args.scratch))
    return results
