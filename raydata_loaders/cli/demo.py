"""The demo: a small byte model on two Ray Train workers."""

from __future__ import annotations

import itertools
import os
import sysconfig
import tempfile
import time
from typing import Any

import ray.train.torch
import torch
import torch.distributed as dist
from torch import nn

from raydata_loaders.kinds.recognise import recognise
from raydata_loaders.loader import Loader
from raydata_loaders.runtime.valid_mean import valid_mean
from raydata_loaders.terminal import say

_WORKERS = 2
_SEEN = 8  # The model looks at this many bytes before the target.


def _train(loader: Loader, steps: int) -> None:
    torch.manual_seed(0)
    layers = [nn.Embedding(256, 24), nn.Flatten(), nn.Linear(24 * _SEEN, 256), nn.GELU(), nn.Linear(256, 256)]
    model = ray.train.torch.prepare_model(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    totals, since = torch.zeros(2), time.perf_counter()
    for taken, batch in enumerate(itertools.islice(loader.iter_torch_batches(repeat=True), steps), 1):
        # Positions before the window's start wrap around to its end, which is masked.
        before = (batch["position"][:, None] + torch.arange(-_SEEN, 0)) % batch["source"].shape[1]
        losses = nn.functional.cross_entropy(
            model(batch["source"].gather(1, before)), batch["target"][:, 0], reduction="none"
        )
        optimizer.zero_grad()
        valid_mean(losses, batch["valid"]).backward()
        optimizer.step()
        totals += torch.stack([losses.detach()[batch["valid"]].sum(), batch["valid"].sum()])
        if taken % max(1, steps // 10) == 0:
            dist.all_reduce(totals)
            if dist.get_rank() == 0:
                rate = totals[1] / (time.perf_counter() - since)
                print(f"step {taken:>5}  loss {totals[0] / totals[1]:.3f}  {rate:>7,.0f} samples/s")
            totals, since = torch.zeros(2), time.perf_counter()
    ranks: list[Any] = [None] * _WORKERS
    dist.all_gather_object(ranks, loader.stats())
    for rank, stats in enumerate(ranks if dist.get_rank() == 0 else []):
        print(
            f"rank {rank}: {stats['steps_delivered']:,} steps, {stats['samples_delivered']:,} samples, "
            f"{stats['wait_seconds']:.1f} s waiting for data",
            flush=True,
        )
    dist.barrier()


def demo(data: str | None, steps: int, cache_dir: str | None) -> None:
    # Keep the start-up notes of torch and Ray Train out from between the results.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
    path = data or f"{sysconfig.get_path('stdlib')}/*.py"
    guess = recognise(
        path, "bytes", {"context_size": 64, "batch_size": 128, "normalize": False, "cache_dir": cache_dir}
    )
    loader = guess.load()
    say(f"{guess.shown()}: {loader.stats()['files']:,} files, {loader.num_samples:,} windows")
    logging = getattr(ray.train, "LoggingConfig", None)  # An older Ray has none, and says a little more.
    quiet: Any = {"logging_config": logging("WARNING")} if logging else {}
    with tempfile.TemporaryDirectory() as storage:
        ray.train.torch.TorchTrainer(
            lambda: _train(loader, steps),
            scaling_config=ray.train.ScalingConfig(num_workers=_WORKERS, resources_per_worker={"CPU": 0.5}),
            run_config=ray.train.RunConfig(storage_path=storage, **quiet),
        ).fit()
    time.sleep(1)  # The workers' last lines are still on their way here.
