"""`prepare` with steps, against Ray Data's read, `map_batches` and `write_parquet`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import os
import shutil
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import raydata_loaders as rl
from benchmarks.data import once
from benchmarks.measure import isolated, warm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_ACTORS = max(1, (os.cpu_count() or 1) - 1)  # Ray Data needs a CPU beside the pool, to read and write.
_FILE_ROWS = 250_000
_TEXTS = 3000


class Embed:
    def __init__(self) -> None:
        from transformers import AutoModel, AutoTokenizer

        self._tokenizer, self._model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        import torch

        inputs = self._tokenizer(
            list(batch["text"]), padding=True, truncation=True, max_length=256, return_tensors="pt"
        )
        with torch.inference_mode():
            sums = (self._model(**inputs).last_hidden_state * inputs["attention_mask"][:, :, None]).sum(1)
        return {"key": batch["key"], "embedding": torch.nn.functional.normalize(sums).numpy()}


def nothing(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return batch


def _texts(folder: Path, given: Path | None) -> None:
    """The first lines of a file, or else common words, about 20 to a text."""
    rng, words = np.random.default_rng(0), ["the", "of", "and", "to", "in", "is", "that", "it", "was", "for"]
    texts = [" ".join(rng.choice(words, 1 + int(length))) for length in rng.lognormal(2.7, 0.7, _TEXTS)]
    texts = list(filter(str.strip, given.read_text().splitlines()))[:_TEXTS] if given else texts
    pq.write_table(pa.table({"key": np.arange(len(texts)), "text": texts}), folder / "texts.parquet")


def _table(folder: Path, rows: int) -> None:
    """A key, a label and 16 floats: 80 bytes."""
    for number in range(rows // _FILE_ROWS):
        rng = np.random.default_rng(number)
        floats = {f"x{at}": rng.random(_FILE_ROWS, np.float32) for at in range(16)}
        keys = np.arange(_FILE_ROWS) + number * _FILE_ROWS
        pq.write_table(pa.table({"key": keys, "label": keys % 10, **floats}), folder / f"{number}.parquet")


@contextlib.contextmanager
def _cpu_seconds() -> Iterator[dict[int, float]]:
    """By process, what this one and its descendants use meanwhile. Other work on the machine moves that little."""
    first, used, ended = dict[int, float](), dict[int, float](), threading.Event()

    def look(into: dict[int, float]) -> None:
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                into[process.pid] = sum(process.cpu_times()[:2]) - first.get(process.pid, 0)

    def watch() -> None:
        while not ended.wait(0.5):
            look(used)

    look(first)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield used
    ended.set()
    watcher.join()
    look(used)


def _seconds(ours: bool, has_model: bool, folder: Path, scratch: Path) -> float:
    """From the paths to the last file. Ours has an empty cache, and each starts its own pool."""
    import ray.data

    shutil.rmtree(scratch, ignore_errors=True)
    gc.collect()
    while ray.available_resources().get("CPU", 0) < ray.cluster_resources()["CPU"]:  # The last pool is ending.
        time.sleep(0.2)
    out, began = str(scratch / "out"), time.perf_counter()
    rows = (
        rl.read_table(folder, strings=True, cache_dir=scratch / "cache") if ours else ray.data.read_parquet(str(folder))
    )
    if has_model:
        rows = rows.map_batches(Embed, batch_size=32, compute=ray.data.ActorPoolStrategy(size=_ACTORS), num_cpus=1)
    else:
        rows = rows.map_batches(nothing)
    if ours:
        rl.prepare(rows, out, format="parquet")
    else:
        rows.write_parquet(out)
    return time.perf_counter() - began


def _rows(folder: Path) -> int:
    return sum(pq.read_metadata(path).num_rows for path in folder.glob("*.parquet"))


def alternating(folder: str, has_model: bool, contenders: list[str], repeats: int) -> dict[str, Any]:
    """Each one's rates by the clock and by CPU time, after a small table has started the workers."""
    from benchmarks.peers import _ray_data

    _ray_data()
    data, scratch = Path(folder), Path(folder).parent / "results-out"
    small = once(data.parent / "results-small", functools.partial(_table, rows=2 * _FILE_ROWS))
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for name in contenders:
        _seconds(name == "ours", False, small, scratch)
    for name in contenders * repeats:
        with _cpu_seconds() as used:
            rates[name].append(_rows(data) / _seconds(name == "ours", has_model, data, scratch))
        rates.setdefault(f"{name}, by CPU", []).append(_rows(data) / sum(used.values()))
        assert _rows(scratch / "out") == _rows(data)
    shutil.rmtree(scratch)
    return {"rates": rates}


def run(args: argparse.Namespace) -> dict[str, Any]:
    both, results = ["ours", "Ray Data"], {}
    cases = {
        "texts": (f"texts-{args.texts and args.texts.stem}", functools.partial(_texts, given=args.texts), both),
        "table": ("table-4M", functools.partial(_table, rows=4_000_000), both),
        "memory 1x": ("table-4M", functools.partial(_table, rows=4_000_000), ["ours"]),
        "memory 10x": ("table-40M", functools.partial(_table, rows=40_000_000), ["ours"]),
    }
    for case, (name, fill, contenders) in cases.items():
        if args.only not in case:
            continue
        warm(folder := once(args.scratch / f"results-{name}", fill))
        repeats = args.repeats if contenders is both else 1
        results[case] = isolated(
            alternating, folder=folder, has_model=case == "texts", contenders=contenders, repeats=repeats
        )
        for label, rates in results[case]["rates"].items():
            low, median, high = min(rates), statistics.median(rates), max(rates)
            print(f"{f'{case}: {label}':<26} {median:>11,.0f}/s  ({low:,.0f} - {high:,.0f})")
        print(f"  peak MB: {results[case]['memory']}", flush=True)
    return results
