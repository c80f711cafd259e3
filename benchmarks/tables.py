"""Readers on Ray's executor, `table_loader`, `dataset_loader`, and `prepare` of a Dataset."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raydata_loaders as rl
from benchmarks.data import once
from benchmarks.measure import isolated, pinned, rate
from benchmarks.workloads import WORKLOADS, files_of

Measure = Callable[[float], float]  # From the seconds to run for, to samples a second.

_CORES = os.cpu_count() or 1
_BLOCK_ROWS = 62_500
_BLOCKS = {"prepare 1M": 16, "prepare 10M": 160}
_WRITERS = {"write_parquet": "write_parquet", "plain": "ours, no key", "key": "ours, with a key"}


def _rows(block: int) -> pa.Table:
    """276 bytes each. The ids are unique, and in no order."""
    rng, places = np.random.default_rng(block), np.arange(_BLOCK_ROWS) + block * _BLOCK_ROWS
    x = pa.FixedSizeListArray.from_arrays(rng.random(64 * _BLOCK_ROWS, np.float32), 64)
    label, weight = rng.integers(0, 10, _BLOCK_ROWS), rng.random(_BLOCK_ROWS, np.float32)
    return pa.table({"id": places * 2_654_435_761 % (1 << 32), "x": x, "label": label, "weight": weight})


def parquet_files(folder: Path) -> None:
    for block in range(16):
        pq.write_table(_rows(block), folder / f"{block}.parquet")


def _epochs(epoch: Callable[[], Iterable[Any]], seconds: float) -> float:
    """The rate of whole executions of a Dataset. Within one, blocks come in bursts."""
    samples, began = 0, time.perf_counter()
    while not samples or time.perf_counter() - began < seconds:
        samples += sum(len(batch["id"] if isinstance(batch, dict) else batch[0]) for batch in epoch())
    return samples / (time.perf_counter() - began)


def _on_rays_executor(name: str, folder: Path) -> Measure:
    options: dict[str, Any] = {"shuffle": True, "cache_dir": f"{folder}-cache"}
    if name == "bytes":
        rows = rl.read_bytes(folder, 1024, **options).map_batches(rl.transforms.CutAndMask(narrow=True))
    elif name == "sentences":
        bucket = rl.transforms.Bucket("text", 32)
        rows = rl.read_sentences(folder, **options).map_batches(bucket, batch_format="pyarrow")
    else:
        rows = rl.read_audio(folder, len_crop=128, **options)
    batch_size = {"bytes": 64, "sentences": 32, "audio": 16}[name]
    return functools.partial(_epochs, lambda: rows.iter_torch_batches(batch_size=batch_size, collate_fn=rl.collate))


def _loader(name: str, folder: Path, engine: str = "ray") -> Measure:
    from benchmarks import table_peers

    options: dict[str, Any] = {"cache_dir": f"{folder}-cache", "engine": engine}
    if name == "parquet":
        loader = rl.table_loader(folder, table_peers.BATCH_SIZE, **options)
    elif name == "items":
        loader = rl.dataset_loader(table_peers.Slow(), table_peers.ITEM_BATCH_SIZE)
    else:
        loader = WORKLOADS[name].loader(folder, **options)

    warm_up = 1.5 if engine == "ray" else 0.5
    return lambda seconds: rate(loader.with_options().iter_torch_batches(repeat=True), warm_up, seconds)


def _peer(function: str, *arguments: Any) -> Measure:
    from benchmarks import table_peers

    make = functools.partial(getattr(table_peers, function), *arguments)
    if function.endswith("ray_data"):
        return functools.partial(_epochs, make())
    return lambda seconds: rate(make(), 0.5, seconds)


def _writing(how: str, blocks: int, out: Path) -> Measure:
    """From the first task to the last file. With no seconds, only enough blocks to start the workers."""
    import ray.data

    def measure(seconds: float) -> float:
        count = blocks if seconds else _CORES
        numbers = ray.data.range(count, override_num_blocks=count)
        rows = numbers.map_batches(lambda batch: _rows(int(batch["id"][0])), batch_size=None)
        began = time.perf_counter()
        if how == "write_parquet":
            rows.write_parquet(str(out))
        else:
            rl.prepare(rows, out, key="id" if how == "key" else None)
        elapsed = time.perf_counter() - began
        shutil.rmtree(out)
        return count * _BLOCK_ROWS / elapsed

    return measure


def _contenders(name: str, folder: Path, on_ray: bool) -> Iterator[tuple[str, Callable[[], Measure]]]:
    make = functools.partial
    if not on_ray:
        if name == "parquet":
            yield "ours, inline", make(_loader, name, folder, "inline")
            for form in ("plain", "tuned") if importlib.util.find_spec("datasets") else ():
                for workers in (0, _CORES):
                    yield f"datasets, {form}, {workers} workers", make(_peer, f"datasets_{form}", folder, workers)
        if name == "items":
            yield "DataLoader", make(_peer, "slow_items", _CORES)
        return
    if name in ("bytes", "sentences", "audio"):
        yield "ours, on Ray's executor", make(_on_rays_executor, name, folder)
    if name in ("audio", "parquet", "items"):
        yield "ours, loader", make(_loader, name, folder)
    for form in ("streamed", "held") if name in ("bytes", "sentences", "parquet") else ():
        yield f"Ray Data, {form}", make(_peer, f"{name}_ray_data", folder, form == "held")
    for how, label in _WRITERS.items() if name in _BLOCKS else ():
        yield label, make(_writing, how, _BLOCKS[name], folder)


def alternating(
    name: str, folder: str, on_ray: bool, labels: list[str], repeats: int, seconds: float
) -> dict[str, Any]:
    """Each one's rates, after a run to warm up."""
    if on_ray:
        from benchmarks.peers import _ray_data

        _ray_data()
    measures = {label: make() for label, make in _contenders(name, Path(folder), on_ray) if label in labels}
    rates: dict[str, list[float]] = {label: [] for label in measures}
    for measure in measures.values() if on_ray else ():
        measure(0 if name in _BLOCKS else 0.1)
    for _ in range(repeats):
        for label, measure in measures.items():
            rates[label].append(measure(seconds))
    return {"rates": rates}


def _folder(name: str, args: argparse.Namespace) -> Path:
    if name == "sentences":  # Fewer than the loaders get, since Ray's iterator must go through all of them.
        return files_of(name, args.scratch, None, "-few", count=200_000)
    if name == "audio":  # And more, since starting an execution takes half as long as an epoch of those.
        return files_of(name, args.scratch, args.audio, "-4x", count=4000)
    if name == "parquet":
        return once(args.scratch / name, parquet_files)
    return files_of(name, args.scratch, args.audio) if name == "bytes" else args.scratch / "written"


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Those of a workload that need Ray take turns on one cluster, and the others in a process that has none."""
    results = {}
    for name, on_ray in itertools.product(["bytes", "sentences", "audio", "parquet", "items", *_BLOCKS], (True, False)):
        labels = [label for label, _ in _contenders(name, Path(), on_ray)]
        labels = [label for label in labels if any(part in f"{name}: {label}" for part in args.only.split("|"))]
        if not labels:
            continue
        folder, timing = _folder(name, args), {"repeats": args.repeats, "seconds": args.seconds}
        with pinned(folder, f"{folder}-cache", f"{folder}-datasets"):
            found = isolated(alternating, name=name, folder=folder, on_ray=on_ray, labels=labels, **timing)
        for label, rates in found["rates"].items():
            low, median, high = min(rates), statistics.median(rates), max(rates)
            results[f"{name}: {label}"] = {"median": median, "low": low, "high": high, "memory": found["memory"]}
            print(f"{f'{name}: {label}':<38} {median:>11,.0f}/s  ({low:,.0f} - {high:,.0f})")
        print(f"  peak MB of these together: {found['memory']}", flush=True)
    return results
