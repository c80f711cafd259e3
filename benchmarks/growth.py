"""What a new node fetches of a store's index before its first batch, and how long that takes, as the store grows.

The documents are tiny, so that many are cheap. Rows are short too, so a batch has about as many as a real one.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raydata_loaders as rl
from benchmarks import s3_server
from benchmarks.data import once
from benchmarks.measure import isolated
from raydata_loaders.files.pages import PAGE
from raydata_loaders.runtime.ray.cluster import connect

_IN_A_FILE = 500_000
_WARM_UP = 1000  # documents of the store that the workers serve first
_SHARDS_OF_A_BILLION = 32_000  # of 64 MB, for documents of 1,000 tokens
_SHARD_ENTRY_BYTES = 100  # in the manifest


def _lengths(count: int) -> list[np.ndarray]:
    """From 2 to 6, for each file."""
    starts = range(0, count, _IN_A_FILE)
    return [np.random.default_rng(start).integers(2, 7, min(_IN_A_FILE, count - start)) for start in starts]


def _tokens(folder: Path, count: int) -> None:
    for number, lengths in enumerate(_lengths(count)):
        values = np.full(lengths.sum(), 7, np.uint16)
        values[lengths.cumsum() - 1] = 0
        values.tofile(folder / f"{number:03}.bin")


def _sentences(folder: Path, count: int) -> None:
    lines = pa.array([" ".join("abcdef"[:length]) for length in range(7)])
    for number, lengths in enumerate(_lengths(count)):
        pq.write_table(pa.table({"text": lines.take(lengths)}), folder / f"{number:03}.parquet")


class Kind(NamedTuple):
    fill: Callable[[Path, int], None]
    load: Callable[..., rl.Loader]
    options: dict[str, Any]
    sizes: tuple[int, int]
    shuffle: bool = False


_ROWS = {"seq_len": 16, "batch_size": 32, "dtype": "uint16", "eos": 0}
KINDS = {
    "tokens": Kind(_tokens, rl.token_loader, _ROWS, (5_000_000, 50_000_000)),
    "shuffled": Kind(_tokens, rl.token_loader, _ROWS, (500_000, 5_000_000), shuffle=True),
    "sentences": Kind(_sentences, rl.sentence_loader, {"max_tokens": 512}, (500_000, 5_000_000)),
}
CASES = {
    "best-fit tokens": ("tokens", False),
    "with a split": ("tokens", True),
    "laid out, split": ("shuffled", True),
    "sentences": ("sentences", False),
}


def _load(kind: str, path: Any, split: bool, **options: Any) -> rl.Loader:
    warnings.simplefilter("ignore")
    loader = KINDS[kind].load(path, **KINDS[kind].options, **options)
    return loader.split([0.99, 0.01])[0] if split else loader


def prepare(kind: str, count: int, out: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=Path(out).parent) as folder:
        (raw := Path(folder, "raw")).mkdir()
        KINDS[kind].fill(raw, count)
        began = time.perf_counter()
        loader = _load(kind, raw, False, engine="inline", cache_dir=Path(folder, "cache"))
        if (kind, True) in CASES.values():
            loader.split([0.99, 0.01])  # The store carries its plans too.
        planned = time.perf_counter()
        rl.prepare(loader, out, shuffle=KINDS[kind].shuffle, shard_bytes=16 << 20)
    return {"scan and plans s": planned - began, "prepare s": time.perf_counter() - planned}


def _first_batch(port: int, kind: str, count: int, split: bool, engine: str, staging: Path) -> dict[str, float]:
    """With an empty cache and nothing staged."""
    for path in staging.glob("*.staged"):
        path.unlink()
    with tempfile.TemporaryDirectory() as cache:
        before, began = s3_server.counts(port), time.perf_counter()
        loader = _load(kind, s3_server.uri(port, f"{kind}-{count}"), split, engine=engine, cache_dir=cache)
        next(iter(loader))
        seconds, after = time.perf_counter() - began, s3_server.counts(port)
        return {"index MB": (after["index bytes"] - before["index bytes"]) / 1e6, "seconds": seconds}


def first_batches(port: int, cases: list[tuple[str, int]], engine: str, repeats: int) -> dict[str, Any]:
    """On Ray, the workers have served another loader."""
    staging = Path(os.environ.setdefault("RAYDATA_LOADERS_STAGING", tempfile.mkdtemp()))
    if engine == "ray":
        connect()
    found: dict[str, list[dict[str, float]]] = {}
    for kind in {CASES[name][0] for name, _ in cases}:
        _first_batch(port, kind, _WARM_UP, False, engine, staging)
    for name, count in cases * repeats:
        time.sleep(1)  # The last loader's tasks and staging end.
        kind, split = CASES[name]
        found.setdefault(f"{name}, {count:,}", []).append(_first_batch(port, kind, count, split, engine, staging))
    shutil.rmtree(staging, ignore_errors=True)
    return {
        label: {key: statistics.median(run[key] for run in runs) for key in runs[0]} for label, runs in found.items()
    }


def _for_a_billion(megabytes: float) -> float:
    """At most: each page then needs a page of checksums to itself, each search one more, and the shards are many."""
    return 2 * megabytes + (_SHARDS_OF_A_BILLION * _SHARD_ENTRY_BYTES + 64 * PAGE) / 1e6


def run(args: argparse.Namespace) -> dict[str, Any]:
    bucket = args.scratch / "growth"
    cases = [(name, count) for name, (kind, _) in CASES.items() for count in KINDS[kind].sizes]
    cases = [(name, count) for name, count in cases if args.only in f"{name}, {count:,}"]
    figures: dict[str, Any] = {}
    stores = {(CASES[name][0], size) for name, count in cases for size in (count, _WARM_UP)}
    for kind, count in sorted(stores):

        def fill(out: Path, kind: str = kind, count: int = count) -> None:
            figures[f"prepare {kind}, {count:,}"] = made = isolated(prepare, kind=kind, count=count, out=out)
            print(f"prepare {kind}, {count:,}", made, flush=True)

        once(bucket / f"{kind}-{count}", fill)
    with s3_server.serving(bucket) as port:
        for engine in ("inline", "ray"):
            figures[engine] = isolated(first_batches, port=port, cases=cases, engine=engine, repeats=args.repeats)
            for name, count in cases:
                size = sum(path.stat().st_size for path in (bucket / f"{CASES[name][0]}-{count}").glob("index/*"))
                megabytes, seconds = figures[engine][f"{name}, {count:,}"].values()
                is_largest = count == max(KINDS[CASES[name][0]].sizes)
                print(
                    f"{engine:<7}{name:<16}{count:>11,}  {megabytes:5.2f} of {size / 1e6:5.0f} MB of index, "
                    f"{megabytes * 1e6 / count:.2f} bytes a document, first batch after {seconds:.2f} s"
                    + f"; for a billion at most {_for_a_billion(megabytes):.0f} MB"
                    * is_largest,
                    flush=True,
                )
    return figures
