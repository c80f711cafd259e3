"""A training step on a GPU: fed by a loader, against the same step on one batch that stays on the device."""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import raydata_loaders as rl
from benchmarks import images, token_peers, tokens
from benchmarks.data import once
from jobs.train_gpt import Gpt

Batch = Mapping[str, torch.Tensor]
Step = Callable[[Batch], float]


def _step_of(model: torch.nn.Module, loss_of: Callable[[Batch], torch.Tensor]) -> Step:
    """The step reads its loss, as a loop that logs does. So nothing hides a wait for the next batch."""
    optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)

    def step(batch: Batch) -> float:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _gpt(args: argparse.Namespace) -> tuple[rl.Loader, Step]:
    path = once(args.scratch / "tokens", tokens.token_file) / "all.bin"
    loader = rl.token_loader(path, 1024, 16, dtype="uint16", eos=token_peers.EOS, cache_dir=args.scratch / "gpu-cache")
    model = Gpt(token_peers.EOS + 1, 1024, width=512, layers=6)
    return loader, _step_of(model, lambda batch: model(batch)["loss"].mean())


def _resnet(args: argparse.Namespace) -> tuple[rl.Loader, Step]:
    folder = once(args.scratch / "gpu-images", functools.partial(images.class_folders, sides=(500, 375), count=4096))
    loader = rl.image_loader(folder, images.SIZE, 128, cache_dir=args.scratch / "gpu-cache")
    model = images.import_torchvision().models.resnet50()

    def loss_of(batch: Batch) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"])

    return loader, _step_of(model, loss_of)


def _milliseconds(step: Step, batches: Iterator[Batch], seconds: float) -> float:
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        step(next(batches))
        steps += 1
    return 1000 * elapsed / steps


def run(args: argparse.Namespace) -> dict[str, Any]:
    results = {}
    for name, make in {"GPT": _gpt, "ResNet-50": _resnet}.items():
        loader, step = make(args)
        for pin_memory in (False, True):
            fed = loader.with_options().iter_torch_batches(repeat=True, device="cuda", pin_memory=pin_memory)
            feeds: dict[str, Iterator[Batch]] = {"fed": fed, "resident": itertools.repeat(next(fed))}
            _milliseconds(step, fed, args.seconds)
            # Not by turns, as the loader would get ahead while the resident batch is timed.
            times = {
                label: [round(_milliseconds(step, batches, args.seconds), 2) for _ in range(args.repeats)]
                for label, batches in feeds.items()
            }
            fed.close()
            kept = statistics.median(times["resident"]) / statistics.median(times["fed"])
            results[f"{name}, pin_memory={pin_memory}"] = {"ms a step": times, "share of speed kept": round(kept, 3)}
    print(torch.cuda.get_device_name(), *(f"{label}: {found}" for label, found in results.items()), sep="\n")
    return results
