"""Masked language models: `MaskTokens`, against `DataCollatorForLanguageModeling` in a DataLoader."""

from __future__ import annotations

import argparse
import functools
import os
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import raydata_loaders as rl
from benchmarks.data import once
from benchmarks.measure import isolated, pinned, rate
from benchmarks.peers import forever
from raydata_loaders.arrays import bounds

BATCH_SIZE, SEQ_LEN, VOCAB_SIZE, TOKENS = 32, 512, 30_522, 8_000_000
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CLS, SEP = SPECIALS.index("[CLS]"), SPECIALS.index("[SEP]")


def tokenized(folder: Path) -> None:
    """Full rows, and sentences with a median of 33 tokens. Each has BERT's tokens around it."""
    rng = np.random.default_rng(0)
    sentences = rng.lognormal(3.5, 0.5, TOKENS // 38).astype(int).clip(3, SEQ_LEN)
    for name, lengths in {"rows": np.full(TOKENS // SEQ_LEN, SEQ_LEN), "sentences": sentences}.items():
        edges = bounds(lengths)
        ids = rng.integers(len(SPECIALS), VOCAB_SIZE, edges[-1], np.int32)
        ids[edges[:-1]] = CLS
        ids[edges[1:] - 1] = SEP
        pq.write_table(pa.table({"text": pa.LargeListArray.from_arrays(edges, ids)}), folder / f"{name}.parquet")


def _tokenizer() -> Any:
    import transformers

    words = [*SPECIALS, *map(str, range(len(SPECIALS), VOCAB_SIZE))]
    return transformers.BertTokenizer({word: at for at, word in enumerate(words)})


def ours(path: str, engine: str, seconds: float) -> dict[str, Any]:
    options: dict[str, Any] = {"batch_size": BATCH_SIZE, "cache_dir": f"{Path(path).parent}-cache", "engine": engine}
    if Path(path).stem == "rows":
        loader = rl.token_loader(path, SEQ_LEN, eos=SEP, packing="none", **options)
    else:
        loader = rl.sentence_loader(path, **options)
    batches = loader.map_batches(rl.transforms.MaskTokens(_tokenizer())).iter_torch_batches(repeat=True)
    return {"rate": rate(batches, 5 if engine == "ray" else 1, seconds)}


def collator(path: str, workers: int, seconds: float) -> dict[str, Any]:
    """The rows are tensors in memory, which it takes faster than lists with a `special_tokens_mask`."""
    import transformers

    rows: Any = list(map(torch.tensor, pq.read_table(path)["text"].to_pylist()))
    collate = transformers.DataCollatorForLanguageModeling(_tokenizer())
    loader = torch.utils.data.DataLoader(
        rows, BATCH_SIZE, shuffle=True, collate_fn=collate, num_workers=workers, persistent_workers=workers > 0
    )
    return {"rate": rate((batch["input_ids"] for batch in forever(lambda: loader)), 1, seconds)}


def run(args: argparse.Namespace) -> dict[str, Any]:
    folder = once(args.scratch / "masks", tokenized)
    contenders = {}
    for name in ("rows", "sentences"):
        call = functools.partial(isolated, path=folder / f"{name}.parquet", seconds=args.seconds)
        for engine in ("ray", "inline"):
            contenders[f"{name}: ours, {engine}"] = functools.partial(call, ours, engine=engine)
        for workers in (0, os.cpu_count()):
            contenders[f"{name}: collator, {workers} workers"] = functools.partial(call, collator, workers=workers)
    runs: dict[str, list[float]] = {
        label: [] for label in contenders if any(part in label for part in args.only.split("|"))
    }
    with pinned(folder):
        for _ in range(args.repeats):
            for label, rates in runs.items():
                rates.append(contenders[label]()["rate"])
                print(f"  {label}: {rates[-1]:,.0f}", flush=True)
    for label, rates in runs.items():
        print(f"{label:<42} {statistics.median(rates):>10,.0f} samples/s  ({min(rates):,.0f} - {max(rates):,.0f})")
    return runs
