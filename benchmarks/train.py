"""Under Ray Train: a Dataset with `DataConfig` against its loader and Ray's executor, and a model stage."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import raydata_loaders as rl
from benchmarks.measure import isolated, pinned
from benchmarks.workloads import WORKLOADS, files_of

_BATCH_SIZES = {"bytes": 64, "sentences": 32, "audio": 16}
_EXECUTOR, _STAGE = "bytes: Ray's executor", "stage: busy share"
_STAGE_SECONDS, _STAGE_ACTORS = 0.02, 2


class Waiting:
    """A model on an accelerator, which keeps its actor busy and needs no CPU."""

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        began = time.perf_counter()
        time.sleep(_STAGE_SECONDS)
        return {**batch, "seconds": np.full(len(batch["id"]), time.perf_counter() - began)}


def _datasets(folders: dict[str, str]) -> dict[str, Any]:
    import ray.data

    from raydata_loaders.transforms import Bucket, CutAndMask

    options: dict[str, Any] = {
        name: {"shuffle": True, "cache_dir": f"{folder}-cache"} for name, folder in folders.items()
    }
    windows = rl.read_bytes(folders["bytes"], 1024, **options["bytes"])
    rows = {
        "bytes": windows.map_batches(CutAndMask()),
        "sentences": rl.read_sentences(folders["sentences"], **options["sentences"]).map_batches(Bucket("text", 32)),
        "audio": rl.read_audio(folders["audio"], len_crop=128, **options["audio"]),
    }
    pool = ray.data.ActorPoolStrategy(size=_STAGE_ACTORS)
    datasets: dict[str, Any] = {_EXECUTOR: windows.map_batches(CutAndMask(narrow=True))}
    for name, folder in folders.items():
        datasets[f"{name}: Dataset"] = rows[name]
        datasets[f"{name}: loader"] = WORKLOADS[name].loader(folder, **options[name])
    return datasets | {_STAGE: rows["bytes"].map_batches(Waiting, compute=pool, num_cpus=0)}


def _rate(batches: Iterable[Any], seconds: float) -> float:
    """Samples a second, over whole epochs."""
    samples, began = 0, time.perf_counter()
    while not samples or time.perf_counter() - began < seconds:
        samples += sum(len(batch["id"]) for batch in batches)
    return samples / (time.perf_counter() - began)


def _busy_share(batches: Iterable[Any], seconds: float) -> float:
    """After as long again to warm up. Blocks arrive whole, so it is timed from one wait of the trainer to another."""
    arrivals, busy, last = [], 0.0, time.perf_counter()
    for batch in batches:
        now = time.perf_counter()
        if now - last > _STAGE_SECONDS:
            arrivals.append((now, busy))
        busy, last = busy + float(batch["seconds"][0]), now
        if arrivals and now - arrivals[0][0] > 4 * seconds:
            break
    (began, before), (ended, after) = arrivals[len(arrivals) // 4], arrivals[-1]
    return (after - before) / (ended - began) / _STAGE_ACTORS


def _loop(config: dict[str, Any]) -> None:
    import ray.train

    def measure(label: str, seconds: float) -> float:
        collate = {"collate_fn": rl.collate} if label == _EXECUTOR else {}
        size = _BATCH_SIZES.get(label.partition(":")[0], _BATCH_SIZES["bytes"])
        batches = ray.train.get_dataset_shard(label).iter_torch_batches(batch_size=size, **collate)
        if label == _STAGE:
            return _busy_share(batches, seconds)
        _rate(batches, seconds)  # Workers start, and what was prefetched while the others ran is used up.
        return _rate(batches, seconds)

    found: dict[str, list[float]] = {label: [] for label in config["labels"]}
    for _ in range(config["repeats"]):
        for label, figures in found.items():
            figures.append(measure(label, config["seconds"]))
    Path(config["out"]).write_text(json.dumps(found))


def one_run(folders: dict[str, str], only: str, repeats: int, seconds: float) -> dict[str, Any]:
    import ray.train.torch

    datasets = {name: each for name, each in _datasets(folders).items() if any(map(name.__contains__, only.split("|")))}
    with tempfile.TemporaryDirectory() as folder:
        out = os.path.join(folder, "figures.json")
        ray.train.torch.TorchTrainer(
            _loop,
            train_loop_config={"labels": list(datasets), "repeats": repeats, "seconds": seconds, "out": out},
            datasets=datasets,
            dataset_config=rl.DataConfig(on_ray_data=[name for name in datasets if name == _EXECUTOR]),
            scaling_config=ray.train.ScalingConfig(num_workers=1),
            run_config=ray.train.RunConfig(storage_path=folder),
        ).fit()
        return {"figures": json.loads(Path(out).read_text())}


def run(args: argparse.Namespace) -> dict[str, Any]:
    """All take turns in one worker of one run."""
    folders = {name: str(files_of(name, args.scratch, args.audio)) for name in _BATCH_SIZES}
    with pinned(*folders.values(), *(f"{folder}-cache" for folder in folders.values())):
        found = isolated(one_run, folders=folders, only=args.only, repeats=args.repeats, seconds=args.seconds)
    results = {}
    for label, figures in found["figures"].items():
        low, median, high = min(figures), statistics.median(figures), max(figures)
        results[label] = {"median": median, "low": low, "high": high}
        digits = 2 if label == _STAGE else 0
        print(f"{label:<24} {median:>11,.{digits}f}  ({low:,.{digits}f} - {high:,.{digits}f})")
    return results
