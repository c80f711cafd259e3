"""Choosing samples: the rate of filtered and balanced sentences, and what a choice among 50 million rows costs."""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.compute import field

import raydata_loaders as rl
from benchmarks.data import once
from benchmarks.measure import isolated, rate, warm
from raydata_loaders.arrays import bounds

BATCH_SIZE = 32
CLASSES = 77
SENTENCES = 500_000
ROWS = 50_000_000

# Each keeps the lengths of the rows as they are, so that a sample is the same work in all.
CHOICES: dict[str, Callable[[rl.Loader], rl.Loader]] = {
    "plain": lambda loader: loader.with_options(),
    "filter": lambda loader: loader.filter(field("score") < 0.5),
    "resample": lambda loader: loader.resample("label"),
    "resample, power=0.5": lambda loader: loader.resample("label", power=0.5),
    "batch_by": lambda loader: loader.batch_by("label", groups=8, each=4),
}


def _labels(rng: np.random.Generator, count: int) -> np.ndarray:
    """The largest class is a thousand times the smallest."""
    weights = np.geomspace(1, 1000, CLASSES)
    return (weights.cumsum() / weights.sum()).searchsorted(rng.random(count)).astype(np.int8)


def labelled_sentences(folder: Path) -> None:
    """Token ids, with log-normal lengths whose mean is near 21."""
    rng = np.random.default_rng(0)
    edges = bounds(rng.lognormal(2.9, 0.5, SENTENCES).round().astype(int).clip(1, 120))
    text = pa.LargeListArray.from_arrays(edges, rng.integers(2, 30_000, edges[-1], np.int32))
    labels = pa.array([f"class {number}" for number in range(CLASSES)]).take(_labels(rng, SENTENCES))
    pq.write_table(pa.table({"text": text, "label": labels, "score": rng.random(SENTENCES)}), folder / "rows.parquet")


def many_rows(folder: Path, files: int = 10) -> None:
    rng = np.random.default_rng(0)
    for number in range(files):
        columns = {"score": rng.random(ROWS // files, np.float32), "label": _labels(rng, ROWS // files)}
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", use_dictionary=["label"])


def ours(folder: str, engine: str, seconds: float, repeats: int) -> dict[str, Any]:
    """All choices in one process, in turns."""
    whole = rl.sentence_loader(folder, BATCH_SIZE, columns="label", cache_dir=f"{folder}-cache", engine=engine)
    rates: dict[str, list[float]] = {name: [] for name in CHOICES}
    rate(whole.iter_torch_batches(repeat=True), 1, 2 * (engine == "ray") + 0.1)
    for _ in range(repeats):
        for name, choose in CHOICES.items():
            batches = choose(whole).iter_torch_batches(repeat=True)
            rates[name].append(rate(batches, 1 if engine == "ray" else 0.3, seconds))
            batches.close()
    return {"rates": rates}


def _padded(items: Sequence[tuple[Any, int]]) -> tuple[Any, ...]:
    import torch

    rows, labels = zip(*items, strict=True)
    padded = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
    return padded, torch.tensor([row.shape[0] for row in rows]), torch.tensor(labels)


def weighted_sampler(folder: str, workers: int, seconds: float, repeats: int) -> dict[str, Any]:
    """The rows are tensors in memory."""
    import torch

    from benchmarks.peers import forever

    table = pq.read_table(folder).combine_chunks()
    text, labels = table["text"].chunk(0), table["label"].chunk(0).dictionary_encode().indices.to_numpy()
    rows = torch.from_numpy(text.flatten().to_numpy().astype(np.int64)).split(text.value_lengths().to_pylist())
    items: Any = list(zip(rows, labels.tolist(), strict=True))
    sampler = torch.utils.data.WeightedRandomSampler((1 / np.bincount(labels)[labels]).tolist(), len(items))
    loader = torch.utils.data.DataLoader(
        items, BATCH_SIZE, sampler=sampler, collate_fn=_padded, num_workers=workers, persistent_workers=workers > 0
    )
    batches = forever(lambda: loader)
    return {"rates": {f"{workers} workers": [rate(batches, 0.5, seconds) for _ in range(repeats)]}}


def _large(folder: str, engine: str) -> rl.Loader:
    return rl.table_loader(folder, 1024, cache_dir=f"{folder}-cache", engine=engine)


def scanned(folder: str) -> dict[str, Any]:
    return {"rows": _large(folder, "inline").num_samples}


def first_choice(folder: str, choice: str) -> dict[str, Any]:
    """With the index in the cache. What the choice adds there is then removed, so that the next run is a first too."""
    cache, whole = Path(f"{folder}-cache"), _large(folder, "inline")
    before, figures = set(cache.rglob("*.*")), {}
    warm(cache)
    for name in ("seconds", "seconds_again"):
        began = time.perf_counter()
        chosen = CHOICES[choice](whole)
        figures[name] = time.perf_counter() - began
    added = set(cache.rglob("*.*")) - before
    figures["bytes_a_row"] = sum(path.stat().st_size for path in added) / chosen.num_samples
    for path in added:
        path.unlink()
    return figures


def _rates(args: argparse.Namespace, wanted: Callable[[str], bool]) -> dict[str, list[float]]:
    folder, runs = once(args.scratch / "choosing", labelled_sentences), dict[str, list[float]]()
    timing = {"folder": folder, "seconds": min(args.seconds, 2), "repeats": args.repeats}
    calls: list[tuple[str, Any, dict[str, Any]]] = [(f"ours, {it}", ours, {"engine": it}) for it in ("ray", "inline")]
    calls += [("WeightedRandomSampler", weighted_sampler, {"workers": count}) for count in (0, os.cpu_count())]
    for label, function, keywords in calls:
        found = isolated(function, **timing, **keywords)["rates"] if wanted(label) else {}
        for name, rates in found.items():
            runs[f"{label}: {name}"] = rates
            median = statistics.median(rates)
            share = f"  {median / statistics.median(found['plain']):.2f} of plain" if "plain" in found else ""
            print(
                f"{label + ': ' + name:<40} {median:>10,.0f} samples/s  ({min(rates):,.0f} - {max(rates):,.0f}){share}"
            )
    return runs


def run(args: argparse.Namespace) -> dict[str, Any]:
    def wanted(label: str) -> bool:
        return any(part in label for part in args.only.split("|"))

    figures: dict[str, Any] = dict(_rates(args, wanted))
    if wanted("large"):
        folder = once(args.scratch / "choosing-large", many_rows)
        rows = isolated(scanned, folder=folder)["rows"]
        for choice in ("filter", "resample"):
            found = figures[f"large: {choice}"] = isolated(first_choice, folder=folder, choice=choice)
            print(
                f"{choice} of {rows:,} rows: {found['seconds']:.2f} s, and then {found['seconds_again']:.3f} s; "
                f"{found['bytes_a_row']:.3f} bytes a kept row; {found['memory']['trainer']:,.0f} MB of memory"
            )
    return figures
