"""Object storage with latency, a cold disk, and thousands of shards."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import raydata_loaders as rl
from benchmarks import s3_server, storage_peers
from benchmarks.data import DENSE_ROWS, dense_rows, dense_store, once
from benchmarks.measure import isolated, pinned, rate
from benchmarks.storage_peers import BATCH, ROW_BYTES
from benchmarks.workloads import WORKLOADS, files_of
from raydata_loaders.runtime.ray.cluster import connect

_SHARDS = (16, 4096, 100_000)
_DATASETS = 32
_UNSTAGED = {"staged_bytes": 8 << 20}  # under an eighth of the smallest data


def _tokens(folder: Path) -> None:
    for number in range(_DATASETS):
        np.random.default_rng(number).integers(1, 60_000, 2_000_000, dtype=np.uint16).tofile(folder / f"{number}.bin")


def _store(scratch: Path, name: str, load: Callable[..., rl.Loader], raw: Path, **options: Any) -> Path:
    def fill(out: Path) -> None:
        rl.prepare(load(raw, engine="inline", cache_dir=scratch / "storage-cache"), out, **options)

    return once(scratch / "bucket" / name, fill)


def _load(name: str, path: str, cache: str, **options: Any) -> rl.Loader:
    warnings.simplefilter("ignore")
    load = WORKLOADS[name].loader if name in WORKLOADS else functools.partial(rl.chess_loader, batch_size=BATCH)
    return load(path, cache_dir=cache, limits=_UNSTAGED, **options)


def opening(port: int, path: str, size: int) -> dict[str, Any]:
    """With an empty cache, on a cluster whose workers have served another loader."""
    with tempfile.TemporaryDirectory() as cache:
        connect()
        next(iter(_load("dense", s3_server.uri(port, "dense-warm-up"), cache)))
        time.sleep(2)
        before, began = s3_server.counts(port), time.perf_counter()
        loader = _load("dense", s3_server.uri(port, path), cache)
        opened, read = time.perf_counter(), s3_server.counts(port)["bytes"] - before["bytes"]
        next(iter(loader))
        return {
            "open s": opened - began,
            "% of bytes": 100 * read / size,
            "first batch s": time.perf_counter() - opened,
        }


def ours(name: str, path: str, cache: str, seconds: float, **options: Any) -> dict[str, Any]:
    return {
        "rate": rate(
            _load(name, path, cache, **options).iter_torch_batches(repeat=True),
            12 if options.get("engine", "ray") == "ray" else 5,
            seconds,
        )
    }


def peer(function: str, seconds: float, **arguments: Any) -> dict[str, Any]:
    return {"rate": rate(getattr(storage_peers, function)(**arguments), 3, seconds)}


def epoch(port: int, cache: str, run: int, world_size: int) -> dict[str, Any]:
    """What the server counts over a whole epoch of the smaller store, the ranks taking turns."""
    loaders = [_load("dense", s3_server.uri(port, "dense-1x"), cache, shuffle_run=run) for _ in range(world_size)]
    before = s3_server.counts(port)
    ranks = [loader.iter_torch_batches(rank=rank, world_size=world_size) for rank, loader in enumerate(loaders)]
    rows = sum(int(batch["valid"].sum()) for step in zip(*ranks, strict=True) for batch in step)
    after = s3_server.counts(port)
    return {
        "requests a run": (after["requests"] - before["requests"]) * run / rows,
        "bytes fetched / delivered": (after["bytes"] - before["bytes"]) / (rows * ROW_BYTES),
    }


def mixture(port: int, cache: str, datasets: int) -> dict[str, Any]:
    """The time that one batch of 64 rows takes, in round trips. Each dataset is a file of tokens."""
    warnings.simplefilter("ignore")
    options: dict[str, Any] = {"dtype": "uint16", "engine": "inline", "cache_dir": cache, "limits": {"staged_bytes": 1}}
    loaders = {
        str(number): rl.token_loader(s3_server.uri(port, f"tokens/{number}.bin"), 512, 64, **options)
        for number in range(datasets)
    }
    loader = rl.mix(loaders, dict.fromkeys(loaders, 1))
    seconds = []
    for k in range(40):
        began = time.perf_counter()
        loader.batch(k)
        seconds.append(time.perf_counter() - began)
    found = {"round trips, alone": statistics.median(seconds) / s3_server.LATENCY}
    if datasets > 1:  # One file is so small that a task would fetch all of it in one request.
        found["round trips, in a stream"] = 64 / rate(loader.iter_torch_batches(repeat=True), 1, 3) / s3_server.LATENCY
    return found


def cold(path: str, cache: str, batches: int) -> dict[str, Any]:
    loader = _load("dense", path, cache, engine="inline")
    stream = loader.iter_torch_batches()
    for shard in Path(path).rglob("*.arrow"):
        with open(shard, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.perf_counter()
    rows = sum(len(next(stream)["id"]) for _ in range(batches))
    read = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)
    return {"rate": rows / (time.perf_counter() - began), "bytes read / delivered": read / (rows * ROW_BYTES)}


def _cases(args: argparse.Namespace, port: int) -> dict[str, tuple[Callable[..., dict[str, Any]], dict[str, Any]]]:
    scratch = args.scratch
    bucket, timed = args.scratch / "bucket", {"seconds": args.seconds}
    cache = {"cache": args.scratch / "storage-cache"}
    cases: dict[str, tuple[Callable[..., dict[str, Any]], dict[str, Any]]] = {}
    for name in ("dense-1x", "dense"):
        size = sum(path.stat().st_size for path in (bucket / name).rglob("*.arrow"))
        cases[f"open {name}"] = opening, {"port": port, "path": name, "size": size}
    for run in (1, 16, 256):
        remote = {"name": "dense", "path": s3_server.uri(port, "dense"), "shuffle_run": run, **cache, **timed}
        cases |= {f"s3, run {run}, {engine}": (ours, remote | {"engine": engine}) for engine in ("ray", "inline")}
        bare = {"function": "bare", "port": port, "root": bucket, "run": run, **timed}
        cases[f"s3, run {run}, bare"] = peer, bare
        cases[f"s3, run {run}, bare with pyarrow"] = peer, bare | {"client": "pyarrow"}
        for world_size in (1, 8):
            cases[f"epoch, run {run}, world {world_size}"] = (
                epoch,
                {"port": port, "run": run, "world_size": world_size, **cache},
            )
    for library in filter(importlib.util.find_spec, ("litdata", "webdataset")):
        for workers in (2, 4, 8):
            cases[f"s3, {library}, {workers} workers"] = (
                peer,
                {"function": library, "port": port, "workers": workers, **timed},
            )
    for name, path in (("audio", "flac"), *((name, f"{name}-store") for name in ("audio", "sentences", "bytes"))):
        for place, where in (("s3", s3_server.uri(port, path)), ("local", bucket / path)):
            cases[f"{path}, {place}"] = ours, {"name": name, "path": where, **cache, **timed}
    for count in (1, _DATASETS):
        cases[f"s3, mixture of {count}"] = mixture, {"port": port, "datasets": count, **cache}
    cases["cold disk"] = cold, {"path": scratch / "dense-16", "batches": 100, **cache}
    for shards in _SHARDS:
        local = {"name": "dense", "path": scratch / f"dense-{shards}", **cache, **timed}
        cases |= {
            f"warm, {shards} shards, {engine}": (ours, local | {"engine": engine}) for engine in ("ray", "inline")
        }
    return {label: case for label, case in cases.items() if any(part in label for part in args.only.split("|"))}


def _make_data(args: argparse.Namespace) -> None:
    scratch, dense = args.scratch, functools.partial(rl.chess_loader, batch_size=BATCH)
    raw = once(scratch / "dense", dense_rows)
    small = once(scratch / "dense-1x", functools.partial(dense_rows, rows=DENSE_ROWS // 10))
    _store(scratch, "dense", dense, raw, shard_bytes=8 << 20)
    _store(scratch, "dense-1x", dense, small, shard_bytes=8 << 20)
    _store(scratch, "dense-warm-up", dense, small / "data_0.pt")
    for shards in _SHARDS:  # outside the bucket, whose server keeps files in memory
        dense_store(scratch, shards)
    for name in ("audio", "sentences", "bytes"):
        size = {"count": 2_000_000} if name == "sentences" else {}
        _store(
            scratch,
            f"{name}-store",
            WORKLOADS[name].loader,
            files_of(name, scratch, args.audio, "-4x" * bool(size), **size),
        )
    once(scratch / "bucket" / "flac", lambda out: shutil.copytree(scratch / "audio", out, dirs_exist_ok=True))
    once(scratch / "bucket" / "tokens", _tokens)
    storage_peers.convert(raw, scratch)


def run(args: argparse.Namespace) -> dict[str, Any]:
    _make_data(args)
    with s3_server.serving(args.scratch / "bucket") as port:
        cases = _cases(args, port)
        runs: dict[str, list[Any]] = {label: [] for label in cases}
        for repeat in range(args.repeats):
            for label, (function, arguments) in cases.items():
                if repeat and function is epoch:
                    continue
                path = str(arguments.get("path", arguments.get("folder", "dense")))
                served = {"litdata": "litdata", "webdataset": "webdataset"}.get(arguments.get("function", ""), path)
                folder = args.scratch / "bucket" / served.partition("?")[0].rpartition("@bucket/")[2]
                with pinned(*[] if function is cold else [folder]):
                    runs[label].append(isolated(function, **arguments))
                print(label, {k: v for k, v in runs[label][-1].items() if k != "memory"}, file=sys.stderr, flush=True)
    for label, measured in runs.items():
        figures = {name: sorted(run[name] for run in measured) for name in measured[0] if name != "memory"}
        shown = [
            f"{name} {statistics.median(v):,.{3 * (v[0] < 100)}f} ({v[0]:,.6g} - {v[-1]:,.6g})"
            for name, v in figures.items()
        ]
        print(f"{label:<32}", *shown, f"MB {max(run['memory']['all'] for run in measured):.0f}", sep="  ", flush=True)
    return runs
