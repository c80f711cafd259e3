"""Rows that need almost no work, against a DataLoader that copies each once, and the cost to a training loop."""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import raydata_loaders as rl
from benchmarks import data, peers, token_peers, tokens
from benchmarks.measure import isolated, pinned, rate
from benchmarks.storage_peers import BATCH
from benchmarks.workloads import WORKLOADS, files_of

_CASES = ("dense", "recordings", "tokens")
_TURN_SECONDS = 0.25  # The speed of a shared machine drifts, so what can take turns does.


def _loader(case: str, scratch: Path, engine: str) -> rl.Loader:
    options: dict[str, Any] = {"cache_dir": scratch / f"{case}-cache", "engine": engine}
    if case == "dense":
        return rl.chess_loader(scratch / "dense-16", batch_size=BATCH, **options)
    if case == "tokens":
        shape = token_peers.SEQ_LEN, token_peers.BATCH_SIZE
        return rl.token_loader(scratch / "tokens" / "all.bin", *shape, dtype="uint16", eos=token_peers.EOS, **options)
    return WORKLOADS[case].loader(scratch / case, **options)


def _data_loader(case: str, scratch: Path, workers: int) -> Iterator[Any]:
    if case == "dense":
        return peers.dense_data_loader(scratch / "dense-npy", BATCH, workers)
    if case == "tokens":
        return token_peers.vectorised_data_loader(scratch / "tokens" / "all.bin", workers)
    return peers.sessions_data_loader(scratch / case, workers)


def _skip(batches: Iterator[Any], samples: int) -> None:
    """To warm up: a process first maps the pages of its files, and ours checks them."""
    while samples > 0:
        batch = next(batches)
        samples -= len(batch["id"] if isinstance(batch, dict) else batch if hasattr(batch, "shape") else batch[0])


def on_ray(scratch: str, cases: list[str], seconds: float) -> dict[str, Any]:
    rates = {}
    for case in cases:
        loader = _loader(case, Path(scratch), "ray")
        batches = loader.iter_torch_batches(repeat=True)
        _skip(batches, 5 * loader.num_samples)  # Each worker gets only a part of an epoch.
        rates[f"{case}, Ray"] = rate(batches, 2.5, seconds)
        batches.close()
    return rates


def in_one_process(scratch: str, cases: list[str], seconds: float) -> dict[str, Any]:
    """The inline engine, and the peers without workers."""
    rates: dict[str, float] = {}
    for case in cases:
        loader = _loader(case, Path(scratch), "inline")
        contenders = {
            "inline": loader.iter_torch_batches(repeat=True),
            "DataLoader": _data_loader(case, Path(scratch), 0),
        }
        if case == "dense":
            contenders["bare gather"] = peers.dense_gather(Path(scratch) / "dense-npy", BATCH)
        for batches in contenders.values():
            _skip(batches, loader.num_samples)
        turns = [
            [rate(batches, 0.02, _TURN_SECONDS) for batches in contenders.values()]
            for _ in range(max(1, round(seconds / 2 / _TURN_SECONDS)))
        ]
        rates |= {f"{case}, {name}": mean for name, mean in zip(contenders, np.mean(turns, axis=0), strict=True)}
    return rates


def with_workers(scratch: str, cases: list[str], seconds: float, workers: int) -> dict[str, Any]:
    return {
        f"{case}, DataLoader with workers": rate(_data_loader(case, Path(scratch), workers), 0.5, seconds / 2)
        for case in cases
    }


def _loop(batches: Iterator[Any] | None, seconds: float) -> float:
    """Steps a second of a loop that spends a few milliseconds of each in Python."""
    steps, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        if batches is not None:
            next(batches)
        sum(number * number for number in range(60_000))
        steps += 1
    return steps / (time.perf_counter() - began)


def training_loop(scratch: str, closure_bytes: int) -> dict[str, Any]:
    """With batches of bytes and without, by turns. A pause lets the tasks end, so that none slows the loop alone."""
    folder, cache = Path(scratch, "bytes"), Path(scratch, "bytes-cache")
    loader = WORKLOADS["bytes"].loader(folder, cache_dir=cache, normalize=not closure_bytes)
    if closure_bytes:
        table = np.zeros(closure_bytes, np.uint8)
        loader = loader.map_batches(lambda batch: {"source": table[batch["source"]]})
    batches = loader.iter_torch_batches(repeat=True)
    rate(batches, 1, 1)
    fed, alone = [], []
    for _ in range(16):
        fed.append(_loop(batches, 0.5))
        time.sleep(0.1)
        alone.append(_loop(None, 0.3))
    return {"share of speed kept": sum(fed) / sum(alone), "steps a second alone": statistics.mean(alone)}


def _make_data(scratch: Path, cases: list[str]) -> list[Path]:
    """The folders that contenders read. The scans are done here too."""
    folders = []
    if "dense" in cases:
        folders += [data.dense_store(scratch, 16), data.once(scratch / "dense-npy", functools.partial(_npy, scratch))]
    if "recordings" in cases:
        folders.append(files_of("recordings", scratch, None))
    if "tokens" in cases:
        folders.append(data.once(scratch / "tokens", tokens.token_file))
    for case in cases:
        _loader(case, scratch, "inline")
    return [*folders, *(scratch / f"{case}-cache" for case in cases)]


def _evict(folders: list[Path]) -> None:
    """A file that was written in one call may be cached in huge pages, by luck. All are read from the disk alike."""
    for path in (path for folder in folders for path in folder.rglob("*.*") if path.is_file()):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _npy(scratch: Path, out: Path) -> None:
    import torch

    shards = sorted(data.once(scratch / "dense", data.dense_rows).glob("*.pt"))
    np.save(out / "rows.npy", np.concatenate([torch.load(path)["x"].numpy() for path in shards]))


def _ratios(rates: dict[str, float], cases: list[str]) -> dict[str, float]:
    """The DataLoader gets its better number of workers."""
    ratios = {}
    for case in cases:
        best = max(rates[f"{case}, DataLoader"], rates[f"{case}, DataLoader with workers"])
        ratios[f"{case}, Ray / DataLoader"] = rates[f"{case}, Ray"] / best
    if "dense" in cases:
        ratios["dense, inline / bare gather"] = rates["dense, inline"] / rates["dense, bare gather"]
    return ratios


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Rates are rows a second. A row of tokens has 2,048. The loop with a closure runs only if `--only` names it."""

    def wanted(label: str) -> bool:
        return any(part in label for part in args.only.split("|"))

    cases, runs = list(filter(wanted, _CASES)), []
    shared = {"scratch": args.scratch, "cases": cases, "seconds": 0.4 * args.seconds}
    folders = _make_data(args.scratch, cases)
    _evict(folders)
    with pinned(*folders):
        # Once, as it is far behind: each batch is copied again, to shared memory that is made for it.
        in_workers = isolated(with_workers, **shared, workers=os.cpu_count()) if cases else {}
        for _ in range(args.repeats if cases else 0):
            rates = in_workers | isolated(on_ray, **shared) | isolated(in_one_process, **shared)
            del rates["memory"]
            runs.append(dict(sorted(rates.items())) | _ratios(rates, cases))
    results: dict[str, Any] = {}
    for label in runs[0] if runs else ():
        low, median, high = (pick(one[label] for one in runs) for pick in (min, statistics.median, max))
        results[label] = {"median": median, "low": low, "high": high}
        form = ",.2f" if "/" in label else ",.0f"
        print(f"{label:<38} {median:>10{form}}  ({low:{form}} - {high:{form}})", flush=True)
    for label, closure_bytes in {"training loop": 0, "100 MB closure": 10**8}.items():
        if wanted(label) and (args.only or not closure_bytes):
            files_of("bytes", args.scratch, None)
            results[label] = isolated(training_loop, scratch=args.scratch, closure_bytes=closure_bytes)
            print(label, results[label], flush=True)
    return results
