"""Chats: tokenizing them and finding their labels, against `apply_chat_template` alone, which finds none."""

from __future__ import annotations

import argparse
import functools
import json
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import raydata_loaders as rl
from benchmarks.data import once
from benchmarks.measure import isolated
from benchmarks.tokens import corpus

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_file(folder: Path) -> None:
    """8 MB of code as chats: a system prompt and one to four rounds, with medians of 120 and 500 characters."""
    import transformers

    corpus(folder, 8)
    text = "".join(json.loads(line)["text"] for line in (folder / "corpus.jsonl").read_bytes().splitlines())
    rng, at = np.random.default_rng(0), 0
    with open(folder / "chats.jsonl", "w") as file:
        while at < len(text) - 100_000:
            messages = [{"role": "system", "content": "You read code, and answer with more of it."}]
            for role, median in [("user", 120), ("assistant", 500)] * int(rng.integers(1, 5)):
                length = 2 + int(median * rng.lognormal(0, 0.8))
                messages.append({"role": role, "content": text[at : at + length].strip() or "pass"})
                at += length
            print(json.dumps({"messages": messages}), file=file)
    transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=_TEMPLATE,
    ).save_pretrained(folder / "model")


def _tokenizer(model: str) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.apply_chat_template([{"role": "user", "content": "This compiles the template."}])
    return tokenizer


def ours(chats: str, model: str, cache: str) -> dict[str, Any]:
    """From the file to a loader, in this process and with an empty cache."""
    tokenizer = _tokenizer(model)
    shutil.rmtree(cache, ignore_errors=True)
    began = time.perf_counter()
    loader = rl.token_loader(chats, 1 << 15, 1, tokenizer, messages="messages", cache_dir=cache, engine="inline")
    return {"seconds": time.perf_counter() - began, "tokens": loader.stats()["tokens"]}


def alone(chats: str, model: str, at_once: int) -> dict[str, Any]:
    """With the chats in memory. A list of them is tokenized on all cores."""
    tokenizer = _tokenizer(model)
    rows = [json.loads(line)["messages"] for line in Path(chats).read_bytes().splitlines()]
    began = time.perf_counter()
    batches = (tokenizer.apply_chat_template(rows[at : at + at_once]) for at in range(0, len(rows), at_once))
    tokens = sum(len(ids) for batch in batches for ids in batch["input_ids"])
    return {"seconds": time.perf_counter() - began, "tokens": tokens}


def run(args: argparse.Namespace) -> dict[str, Any]:
    folder = once(args.scratch / "chats", chat_file)
    call = functools.partial(isolated, chats=folder / "chats.jsonl", model=args.tokenizer or folder / "model")
    contenders = {
        "ours": functools.partial(call, ours, cache=args.scratch / "chats-cache"),
        "apply_chat_template, a chat at a time": functools.partial(call, alone, at_once=1),
        "apply_chat_template, 256 at a time": functools.partial(call, alone, at_once=256),
    }
    rates: dict[str, list[float]] = {label: [] for label in contenders if args.only in label}
    tokens = set()
    for _ in range(args.repeats):
        for label, measured in rates.items():
            found = contenders[label]()
            measured.append(found["tokens"] / found["seconds"] / 1e6)
            tokens.add(found["tokens"])
    assert len(tokens) == 1, f"The contenders made {tokens} tokens."
    for label, each in rates.items():
        print(f"{label:<38} {statistics.median(each):>6.2f} million tokens/s  ({min(each):.2f} - {max(each):.2f})")
    return rates
