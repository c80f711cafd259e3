"""Samples a second: ours on both engines and each peer, on the same files and cores."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import raydata_loaders as rl
from benchmarks import ceilings
from benchmarks.measure import isolated, pinned, rate
from benchmarks.workloads import WORKLOADS, files_of
from raydata_loaders.runtime.ray.cluster import connect

_OPTIONAL = ("litdata", "grain", "lhotse")


def set_up(name: str, folder: str, cache: str, store: str | None) -> dict[str, Any]:
    """Seconds to start Ray, to scan with an empty cache, and to prepare."""
    for path in filter(None, (cache, store)):
        shutil.rmtree(path, ignore_errors=True)
    began = time.perf_counter()
    connect()
    started = time.perf_counter()
    loader = WORKLOADS[name].loader(folder, cache_dir=cache)
    scanned = time.perf_counter()
    times = {"start": started - began, "scan": scanned - started}
    if store:
        rl.prepare(loader, store)
        times["prepare"] = time.perf_counter() - scanned
    return times


def ours(name: str, folder: str, cache: str, engine: str, seconds: float) -> dict[str, Any]:
    loader = WORKLOADS[name].loader(folder, cache_dir=cache, engine=engine)
    on_ray = engine == "ray"
    batches = loader.iter_torch_batches(repeat=True)
    return {"rate": rate(batches, 5 if on_ray else 1, 2 * seconds if on_ray else seconds / 2)}


def peer(function: str, folder: str, workers: int | None, seconds: float) -> dict[str, Any]:
    from benchmarks import peers

    batches = getattr(peers, function)(Path(folder), *([] if workers is None else [workers]))
    return {"rate": rate(batches, 1.5, seconds)}


def _contenders(name: str, folder: Path, cache: Path, store: Path | None, args: argparse.Namespace) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for suffix, path in {"": folder, **({", prepared": store} if store else {})}.items():
        for engine in ("ray", "inline"):
            found[f"ours{suffix}, {engine}"] = (ours, {"name": name, "folder": path, "cache": cache, "engine": engine})
    for label, (function, choices) in WORKLOADS[name].peers.items():
        needs = function.rpartition("_")[2]
        if needs in _OPTIONAL and not importlib.util.find_spec(needs):
            print(f"  {label} is not installed: make bench PEERS=1")
        elif args.only in label:
            options = [{"function": function, "folder": folder, "workers": workers} for workers in choices]
            if len(options) > 1:
                options = [max(options, key=lambda option: isolated(peer, **option, seconds=1.5)["rate"])]
            found[label] = (peer, options[0])
    found["ceiling: writing"] = (ceilings.writing, {"name": name, "folder": folder, "cache": cache})
    if name == "audio":
        found["ceiling: decoding"] = (ceilings.decoding, {"folder": folder, "workers": os.cpu_count()})
    return {label: call for label, call in found.items() if args.only in label}


def run(args: argparse.Namespace) -> dict[str, Any]:
    results = {}
    for name in args.workloads:
        folder, cache = files_of(name, args.scratch, args.audio), args.scratch / f"{name}-cache"
        store = args.scratch / f"{name}-store" if WORKLOADS[name].prepared else None
        times = isolated(set_up, name=name, folder=folder, cache=cache, store=store)
        print(f"{name}: " + ", ".join(f"{step} {t:.1f} s" for step, t in times.items() if step != "memory"), flush=True)
        contenders = _contenders(name, folder, cache, store, args)
        runs: dict[str, list[Any]] = {label: [] for label in contenders}
        for _ in range(args.repeats):
            for label, (function, arguments) in contenders.items():
                with pinned(arguments["folder"], cache):
                    runs[label].append(isolated(function, **arguments, seconds=args.seconds))
        rows = {}
        for label, measured in runs.items():
            rates = [one["rate"] for one in measured]
            rows[label] = row = {
                "median": statistics.median(rates),
                "low": min(rates),
                "high": max(rates),
                "workers": contenders[label][1].get("workers"),
                "memory": max((one["memory"] for one in measured), key=lambda peaks: peaks["all"]),
            }
            print(
                f"  {label:<28} {row['median']:>11,.0f}/s  ({row['low']:,.0f} - {row['high']:,.0f})  "
                f"workers {row['workers']}  MB {row['memory']}",
                flush=True,
            )
        results[name] = {"set_up": times, "rates": rows}
    return results


def chart(results: dict[str, Any], out: Path) -> None:
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, Any]] = {}
    for name, result in results.items():
        for label, row in result["rates"].items():
            ready = name == "audio" and ("prepared" in label or ".pt" in label)  # These would dwarf raw audio.
            if not label.startswith("ceiling"):
                panels.setdefault("ready mels" if ready else name, {})[label] = row
    figure = Figure(figsize=(12, 2.4 * -(-len(panels) // 2)), layout="constrained")
    for at, (name, rows) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(-(-len(panels) // 2), 2, at)
        medians = [row["median"] for row in rows.values()]
        spread = [
            [row["median"] - row["low"] for row in rows.values()],
            [row["high"] - row["median"] for row in rows.values()],
        ]
        colours = [
            ("#1f5fa8" if label.endswith("ray") else "#8db4de") if label.startswith("ours") else "0.65"
            for label in rows
        ]
        axes.bar_label(
            axes.barh(list(rows), medians, xerr=spread, color=colours), [f"{m:,.0f}" for m in medians], padding=3
        )
        axes.set(
            title=f"{name}, samples a second", xlim=(0, 1.3 * max(row["high"] for row in rows.values())), xticks=[]
        )
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(out, dpi=80)
