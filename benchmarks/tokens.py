"""Language models: packed tokens a second, tokenizing, and planning 50 million documents."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import os
import resource
import shutil
import statistics
import struct
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import raydata_loaders as rl
from benchmarks import token_peers
from benchmarks.data import once
from benchmarks.measure import isolated, pinned, rate
from benchmarks.token_peers import BATCH_SIZE, EOS, SEQ_LEN
from raydata_loaders.arrays import bounds
from raydata_loaders.batches import packed_mixture
from raydata_loaders.batches.mixture import Mixture
from raydata_loaders.batches.packed import Packed
from raydata_loaders.loader import maker_of
from raydata_loaders.plan.ranks import Steps

Contenders = dict[str, Callable[[], dict[str, Any]]]

_SHARDS = 100


def _lengths(count: int) -> np.ndarray:
    """As web pages have: log-normal, with a median of 400 tokens and a mean near 660."""
    return 1 + np.random.default_rng(0).lognormal(6, 1, count).astype(np.int32)


def token_file(folder: Path) -> None:
    """200 million tokens, in one file and again in 100."""
    edges = bounds(_lengths(300_000))
    tokens = np.random.default_rng(1).integers(0, EOS, edges[-1], np.uint16)
    tokens[edges[1:] - 1] = EOS
    tokens.tofile(folder / "all.bin")
    for number, shard in enumerate(np.split(tokens, edges[:: len(edges) // _SHARDS][1:-1])):
        shard.tofile(folder / f"{number}.bin")


def corpus(folder: Path, megabytes: int = 16) -> None:
    """This environment's Python files in rows of up to 4,000 characters, and a byte-level BPE trained on them."""
    import tokenizers

    rows, left = list[str](), megabytes * 10**6
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        text = path.read_text("utf-8", "ignore")
        rows += [text[at : at + 4000] for at in range(0, len(text), 4000)]
        if (left := left - len(text)) <= 0:
            break
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(rows, EOS + 1, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def many_documents(folder: Path, count: int = 50_000_000) -> None:
    """A Megatron index, and a sparse file of zeros for its 33 billion tokens."""
    lengths = _lengths(count)
    offsets = 2 * bounds(lengths)
    with open(folder / "many.idx", "wb") as index, open(folder / "many.bin", "wb") as tokens:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1))
        for values in (lengths, offsets[:-1], np.arange(count + 1)):
            values.tofile(index)
        tokens.truncate(offsets[-1])


def ours(folder: str, engine: str, seconds: float, mixed: bool = False, **keywords: Any) -> dict[str, Any]:
    def load(name: object) -> rl.Loader:
        options = {"dtype": "uint16", "eos": EOS, "cache_dir": f"{folder}-cache", "engine": "inline", **keywords}
        return rl.token_loader(f"{folder}/{name}.bin", SEQ_LEN, BATCH_SIZE, **options)

    names = list(map(str, range(_SHARDS)))
    loader = rl.mix({name: load(name) for name in names}, dict.fromkeys(names, 1)) if mixed else load("all")
    batches = loader.with_options(engine=engine).iter_torch_batches(repeat=True)
    # Each of Ray's workers must first touch all pages of the file and of the object store.
    return {"rate": SEQ_LEN * rate(batches, 8 if engine == "ray" else 1, seconds)}


def peer(function: str, folder: str, workers: int, seconds: float) -> dict[str, Any]:
    batches = getattr(token_peers, function)(Path(folder) / "all.bin", workers)
    return {"rate": SEQ_LEN * rate(batches, 1, seconds), "workers": workers}


def tokenizing(corpus: str, tokenizer: str, cache: str, engine: str) -> dict[str, Any]:
    """From the file to a loader, with an empty cache. A scan of bytes has started Ray's workers before."""
    shutil.rmtree(cache, ignore_errors=True)
    rl.token_loader(corpus, SEQ_LEN, BATCH_SIZE, cache_dir=cache, engine=engine)
    began = time.perf_counter()
    loader = rl.token_loader(corpus, SEQ_LEN, BATCH_SIZE, tokenizer, cache_dir=cache, engine=engine)
    return {"rate": loader.stats()["tokens"] / (time.perf_counter() - began)}


def planning(folder: str) -> dict[str, Any]:
    """All in this process, with an empty cache: the scan of the index, the packing, and then finding batches."""
    shutil.rmtree(f"{folder}-cache", ignore_errors=True)
    found, options = dict[str, Any](), dict[str, Any](cache_dir=f"{folder}-cache", engine="inline")
    for name, packing in {"scan and best fit s": "best_fit", "concat s": "concat"}.items():
        began = time.perf_counter()
        loader = rl.token_loader(folder, SEQ_LEN, BATCH_SIZE, packing=packing, **options)
        found[name], packed, times = time.perf_counter() - began, maker_of(loader).batches, []
        assert isinstance(packed, Packed)
        found[f"{packing} rows"] = packed.num_samples
        found.setdefault("peak MB with mapped files", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
        for k in np.random.default_rng(0).integers(0, packed.num_batches, 2000).tolist():
            began = time.perf_counter()
            ids = packed.planned(Steps.one(3, k))[0]
            packed.pieces(ids, np.full_like(ids, 3))
            times.append(1e3 * (time.perf_counter() - began))
        found[f"{packing} batch ms, median and 99th percentile"] = np.percentile(times, [50, 99]).round(3).tolist()
    found |= _seeking(folder, options)
    shutil.rmtree(f"{folder}-cache")
    return found


def _seeking(folder: str, options: dict[str, Any], count: int = 32) -> dict[str, Any]:
    """Random batches of a mixture of those documents under many seeds, with weights from 1 to `count`."""
    loaders = {str(seed): rl.token_loader(folder, SEQ_LEN, BATCH_SIZE, seed=seed, **options) for seed in range(count)}
    mixture = maker_of(rl.mix(loaders, {name: 1 + int(name) for name in loaders})).batches
    assert isinstance(mixture, Mixture)
    packed, times = packed_mixture.alike(mixture.members) or [], []
    for k in np.random.default_rng(0).integers(0, mixture.num_batches, 2000).tolist():
        began = time.perf_counter()
        found = mixture.drawn(Steps.one(3, k))[0]
        rows = time.perf_counter()
        for drawn in found:
            packed[drawn.number].pieces(drawn.ids, drawn.passes)
        times.append((rows - began, time.perf_counter() - began))
    rows_ms, documents_ms = np.percentile(1e3 * np.array(times), [50, 99], axis=0).round(3).T.tolist()
    return {
        "mixture tokens": sum(each.totals.tokens for each in packed),
        "mixture batch's rows ms, median and 99th percentile": rows_ms,
        "and their documents ms": documents_ms,
    }


def _loading(args: argparse.Namespace, folder: Path) -> Contenders:
    def own(engine: str, **keywords: Any) -> Callable[[], dict[str, Any]]:
        return functools.partial(isolated, ours, folder=folder, engine=engine, seconds=args.seconds, **keywords)

    @functools.cache
    def best_workers(function: str) -> int:
        def tried(workers: int) -> float:
            return isolated(peer, function=function, folder=folder, workers=workers, seconds=1)["rate"]

        return max({0, 1, os.cpu_count() or 1}, key=tried)

    def other(function: str) -> dict[str, Any]:
        return isolated(peer, function=function, folder=folder, workers=best_workers(function), seconds=args.seconds)

    peers = {"DataLoader": "data_loader", "vectorised DataLoader": "vectorised_data_loader"}
    if importlib.util.find_spec("grain"):
        peers |= {"Grain, best fit": "best_fit_grain", "Grain, concat": "concat_grain"}
    forms: dict[str, dict[str, Any]] = {
        "best fit": {},
        "concat": {"packing": "concat"},
        "flattened": {"flatten": True},
        "mixture of 100": {"mixed": True},
    }
    return {
        **{f"load: ours, {name}, {on}": own(on, **form) for name, form in forms.items() for on in ("ray", "inline")},
        **{f"load: {name}": functools.partial(other, function) for name, function in peers.items()},
    }


def _tokenizing(args: argparse.Namespace) -> Contenders:
    def call(function: Callable[..., dict[str, Any]], **keywords: Any) -> dict[str, Any]:
        folder = once(args.scratch / "corpus", corpus)
        tokenizer = args.tokenizer or folder / "tokenizer.json"
        return isolated(function, corpus=folder / "corpus.jsonl", tokenizer=tokenizer, **keywords)

    cache = args.scratch / "corpus-cache"
    found: Contenders = {
        f"tokenize: ours, {on}": functools.partial(call, tokenizing, cache=cache, engine=on) for on in ("ray", "inline")
    }
    found["tokenize: the bare tokenizer"] = functools.partial(call, token_peers.bare_tokenizer)
    for processes in (0, os.cpu_count()) if importlib.util.find_spec("datasets") else ():
        label = f"tokenize: datasets.map, {processes} processes"
        found[label] = functools.partial(call, token_peers.datasets_map, cache=cache, processes=processes)
    return found


def run(args: argparse.Namespace) -> dict[str, Any]:
    def wanted(label: str) -> bool:
        return any(part in label for part in args.only.split("|"))

    folder = once(args.scratch / "tokens", token_file)
    contenders = {label: call for label, call in (_loading(args, folder) | _tokenizing(args)).items() if wanted(label)}
    runs: dict[str, list[Any]] = {label: [] for label in contenders}
    with pinned(folder):
        for _ in range(args.repeats):
            for label, call in contenders.items():
                runs[label].append(call())
                print(f"  {label}: {runs[label][-1]['rate'] / 1e6:.2f}", flush=True)
    results: dict[str, Any] = {}
    for label, measured in runs.items():
        low, median, high = (pick(one["rate"] / 1e6 for one in measured) for pick in (min, statistics.median, max))
        results[label] = {"median": median, "low": low, "high": high, "workers": measured[0].get("workers")}
        workers = f"  workers {measured[0]['workers']}" if "workers" in measured[0] else ""
        print(f"{label:<38} {median:>8.2f} million tokens/s  ({low:.2f} - {high:.2f}){workers}", flush=True)
    if wanted("plan"):
        many = once(args.scratch / "documents", many_documents)
        for _ in range(args.repeats):
            results.setdefault("plan", []).append(isolated(planning, folder=many))
            print("plan: 50 million documents", results["plan"][-1], flush=True)
    return results
