"""Work that no loader can leave out, and so the most that one could reach on this machine."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import rate
from benchmarks.workloads import WORKLOADS


def writing(name: str, folder: str, cache: str, seconds: float) -> dict[str, Any]:
    """One thread that only zeroes each batch's memory, in two buffers by turns, and wraps it in tensors."""
    import torch

    loader = WORKLOADS[name].loader(folder, cache_dir=cache, engine="inline")
    samples = [{key: tensor.numpy() for key, tensor in loader.batch(k).items()} for k in range(16)]
    pool = [{key: np.ones(max(s[key].nbytes for s in samples), np.uint8) for key in samples[0]} for _ in range(2)]
    views = [
        [(key, raw := held[key][: like.nbytes], raw.view(like.dtype).reshape(like.shape)) for key, like in s.items()]
        for s, held in zip(samples, itertools.cycle(pool))
    ]

    def batches() -> Iterator[Any]:
        for columns in itertools.cycle(views):
            for _, memory, _ in columns:
                memory.fill(0)
            yield {key: torch.from_numpy(values) for key, _, values in columns}

    return {"rate": rate(batches(), 0.3, seconds / 3)}


def decoding(folder: str, workers: int, seconds: float) -> dict[str, Any]:
    """All cores only open FLAC files, seek, and decode the samples of 128 frames."""
    import soundfile

    from benchmarks.peers import data_loader

    paths = sorted(Path(folder).rglob("*.flac"))

    def fetch(ids: np.ndarray) -> np.ndarray:
        for at in ids:
            with soundfile.SoundFile(paths[at]) as sound:
                sound.seek(random.randint(0, max(0, sound.frames - 128 * 256)))
                sound.seekable = lambda: False  # or it seeks again after the read
                sound.read(128 * 256, dtype="int16")
        return ids

    return {"rate": rate(data_loader(fetch, [np.arange(len(paths))], 16, workers), 1, seconds)}
