"""Stores that `prepare(shuffle=True)` laid out, read behind 25 ms of latency with no `shuffle_run`."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import raydata_loaders as rl
from benchmarks import s3_server, storage_peers
from benchmarks.data import dense_rows, once
from benchmarks.measure import isolated, pinned, rate
from benchmarks.storage_peers import BATCH, ROW_BYTES

_ROWS = 1 << 18  # 1.1 GB
_DOCUMENTS = 100_000
_SENTENCES = 300_000
_UNSTAGED = {"staged_bytes": 16 << 20}  # room for the pages of an index, and for none of the data
_UNTIMED_SECONDS = 2  # after the first batch

_LOADERS: dict[str, Callable[..., rl.Loader]] = {
    "dense": functools.partial(rl.chess_loader, batch_size=BATCH),
    "best-fit": functools.partial(rl.token_loader, seq_len=2048, batch_size=16, dtype="uint16", eos=0),
    "budget": functools.partial(rl.sentence_loader, max_tokens=8192),
}


def _documents(folder: Path) -> None:
    """As on the web: 750 tokens on average, and a third of all tokens in documents that are longer than a row."""
    rng = np.random.default_rng(0)
    ends = (rng.lognormal(6, 1.1, _DOCUMENTS).astype(np.int64) + 2).cumsum()
    tokens = rng.integers(1, 60_000, ends[-1], np.uint16)
    tokens[ends - 1] = 0
    tokens.tofile(folder / "web.bin")


def _sentences(folder: Path) -> None:
    lengths = np.random.default_rng(0).gamma(3, 8, _SENTENCES).astype(np.int64) + 1
    (folder / "text.txt").write_text("".join("a " * length + "\n" for length in lengths.tolist()))


def _make_data(folder: Path) -> None:
    fills: list[Callable[[Path], None]] = [functools.partial(dense_rows, rows=_ROWS), _documents, _sentences]
    for name, fill in zip(_LOADERS, fills, strict=True):
        raw = once(folder / ("bucket" if name == "best-fit" else "") / f"{name}-raw", fill)
        if not (folder / "bucket" / name / "manifest.json").exists():
            loader = _LOADERS[name](raw, engine="inline", cache_dir=folder / "cache")
            rl.prepare(loader, folder / "bucket" / name, shuffle=True)
    if importlib.util.find_spec("litdata"):
        once(folder / "bucket" / "litdata", functools.partial(storage_peers.to_litdata, folder / "dense-raw"))


def ours(port: int, seconds: float, staged: bool) -> dict[str, Any]:
    """With nothing of the store on this node yet."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RAYDATA_LOADERS_CACHE=f"{folder}/cache", RAYDATA_LOADERS_STAGING=f"{folder}/staging")
        loader = _LOADERS["dense"](s3_server.uri(port, "dense"), **({} if staged else {"limits": _UNSTAGED}))
        return {"rate": rate(loader.iter_torch_batches(repeat=True), _UNTIMED_SECONDS, seconds)}


def litdata(port: int, seconds: float, workers: int) -> dict[str, Any]:
    return {"rate": rate(storage_peers.litdata(port, workers), _UNTIMED_SECONDS, seconds)}


def counted(port: int, name: str, world_size: int) -> dict[str, Any]:
    """What the server counts for an epoch, index included. Each rank has its own loader, and all share a new node."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RAYDATA_LOADERS_CACHE=f"{folder}/cache", RAYDATA_LOADERS_STAGING=f"{folder}/staging")
        load = functools.partial(_LOADERS[name], s3_server.uri(port, name), engine="inline", limits=_UNSTAGED)
        loaders = [load() for _ in range(world_size)]
        before = s3_server.counts(port)
        ranks = [loader.iter_torch_batches(rank=rank, world_size=world_size) for rank, loader in enumerate(loaders)]
        batches = sum(map(len, zip(*ranks, strict=True)))
        return {"requests a batch": (s3_server.counts(port)["requests"] - before["requests"]) / batches}


def order(store: str, cache: str, name: str) -> dict[str, Any]:
    """How many batches of an epoch recur in the next, and whether a state goes on exactly at another batch size."""
    loader = _LOADERS[name](store, engine="inline", cache_dir=cache)
    first, second = ([batch["id"].tolist() for batch in loader.iter_torch_batches(epoch=epoch)] for epoch in (0, 1))
    found = {"batches": len(first), "recur": len(set(map(frozenset, first)) & set(map(frozenset, second)))}
    if name == "budget":  # It has no batch size.
        return found
    loader = loader.with_options()
    stream = iter(loader)
    for _ in range(7):
        next(stream)
    other = loader.with_options(batch_size=len(first[0]) * 3 // 4 + 1)
    other.load_state_dict(loader.state_dict())
    rest = [sample for batch in other for sample in batch["id"].tolist()]
    return found | {"resumes": int(rest == [sample for batch in first[7:] for sample in batch])}


def preparing(port: int, size: int) -> dict[str, Any]:
    """Remote documents into a local store of about 20 shards."""
    with tempfile.TemporaryDirectory() as folder:
        loader = _LOADERS["best-fit"](s3_server.uri(port, "best-fit-raw"), engine="inline", cache_dir=f"{folder}/cache")
        before = s3_server.counts(port)
        rl.prepare(loader, f"{folder}/store", shuffle=True, shard_bytes=8 << 20)
        after = s3_server.counts(port)
    return {
        "requests": after["requests"] - before["requests"],
        "of the input": (after["bytes"] - before["bytes"]) / size,
    }


def run(args: argparse.Namespace) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    _make_data(folder := args.scratch / "layout")
    bucket = folder / "bucket"
    with s3_server.serving(bucket) as port, pinned(bucket):
        timed = {"port": port, "seconds": args.seconds}
        cases: dict[str, tuple[Callable[..., dict[str, Any]], dict[str, Any]]] = {
            "rate, ours, no keyword": (ours, timed | {"staged": True}),
            "rate, ours, too large to stage": (ours, timed | {"staged": False}),
        }
        for workers in (2, 4) if (bucket / "litdata").exists() else ():
            cases[f"rate, LitData, {workers} workers"] = litdata, timed | {"workers": workers}
        for name in _LOADERS:
            cases[f"requests, {name}"] = counted, {"port": port, "name": name, "world_size": 8}
            cases[f"order, {name}"] = order, {"store": bucket / name, "cache": folder / "cache", "name": name}
        cases["prepare"] = preparing, {"port": port, "size": (bucket / "best-fit-raw" / "web.bin").stat().st_size}
        chosen = {label: case for label, case in cases.items() if any(part in label for part in args.only.split("|"))}
        runs: dict[str, list[Any]] = {label: [] for label in chosen}
        for repeat in range(args.repeats):
            for label, (function, arguments) in chosen.items():
                if label.startswith("rate") or not repeat:
                    runs[label].append(isolated(function, **arguments))
                    print(label, runs[label][-1], file=sys.stderr, flush=True)
    rates = {label: statistics.median(run["rate"] for run in each) for label, each in runs.items() if "rate" in each[0]}
    peer = max((value for label, value in rates.items() if "LitData" in label), default=None)
    for label, (first, *_) in runs.items():
        figures = [f"{name} {round(value, 2):,}" for name, value in first.items() if name != "memory"]
        if label in rates:
            figures = [f"{rates[label]:,.0f} rows of {ROW_BYTES} bytes a second"]
            figures += [f"{rates[label] / peer:.2f} of LitData's best"] if peer else []
        print(f"{label:<32}", *figures, sep="  ", flush=True)
    return runs
