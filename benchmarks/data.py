"""The benchmarks' input files, made once in a scratch folder."""

from __future__ import annotations

import itertools
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path

import numpy as np

import raydata_loaders as rl

DENSE_ROWS = 1 << 19  # of 4 KB, so 2.1 GB


def once(folder: Path, fill: Callable[[Path], object]) -> Path:
    if not folder.exists():
        partial = folder.with_name(folder.name + ".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        partial.rename(folder)
    return folder


def source_files(folder: Path, megabytes: int = 200) -> None:
    """The Python files of this environment, over and over until there are enough."""
    left = megabytes * 10**6
    for number, path in enumerate(itertools.cycle(sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")))):
        data = path.read_bytes()
        # The per-sample method crashes on a last window of one byte.
        if data and len(data) % 1024 != 1:
            (folder / f"{number // 1000}").mkdir(exist_ok=True)
            left -= (folder / f"{number // 1000}" / f"{number}.py").write_bytes(data)
        if left <= 0:
            return


def chess_shards(folder: Path, shards: int = 16, rows: int = 8192) -> None:
    import torch

    rng = np.random.default_rng(0)
    for number in range(1, shards + 1):
        moves = np.zeros((rows, 4096), np.float32)
        np.put_along_axis(moves, rng.integers(0, 4096, (rows, 30)), 1, axis=1)
        arrays = {"all_inps": rng.random((rows, 448)) < 0.08, "all_outs": moves, "all_vals": rng.integers(-1, 2, rows)}
        torch.save(
            {name: torch.from_numpy(values).float() for name, values in arrays.items()}, folder / f"data_{number}.pt"
        )


def dense_rows(folder: Path, rows: int = DENSE_ROWS) -> None:
    import torch

    for number in range(16):
        torch.save({"x": torch.rand(rows // 16, 1024)}, folder / f"data_{number}.pt")


def dense_store(scratch: Path, shards: int) -> Path:
    def fill(out: Path) -> None:
        raw = once(scratch / "dense", dense_rows)
        loader = rl.chess_loader(raw, batch_size=256, engine="inline", cache_dir=scratch / "storage-cache")
        rl.prepare(loader, out, shard_bytes=DENSE_ROWS * 4096 // shards)

    return once(scratch / f"dense-{shards}", fill)


def sentences(folder: Path, count: int = 500_000) -> None:
    """Zipf's law over 30,000 words, and log-normal lengths with a mean near 21."""
    rng = np.random.default_rng(0)
    words = np.array([f"w{number}" for number in range(30_000)], object)
    with (folder / "corpus.txt").open("w") as file:
        for _ in range(0, count, 50_000):
            lengths = np.clip(rng.lognormal(2.9, 0.5, 50_000).round().astype(int), 1, 120)
            tokens = words[(len(words) ** rng.random(lengths.sum())).astype(int) - 1]
            file.writelines(" ".join(row) + "\n" for row in np.split(tokens, np.cumsum(lengths)[:-1]))


def clips(folder: Path, real: Path | None, count: int = 1000) -> None:
    """Copies of the 16 kHz FLAC files under `real`, or else bursts of coloured noise, 3 to 15 s long."""
    import scipy.signal
    import soundfile

    rng = np.random.default_rng(0)
    found = itertools.cycle(sorted(real.rglob("*.flac")) if real else [])
    for number in range(count):
        path = folder / f"s{number % 20}" / f"{number}.flac"
        path.parent.mkdir(exist_ok=True)
        if real:
            shutil.copyfile(next(found), path)
        else:
            noise = scipy.signal.lfilter([0.01], [1, -0.95], rng.standard_normal(int(16000 * rng.uniform(3, 15))))
            soundfile.write(path, noise * np.sin(np.arange(len(noise)) / 2000) ** 2, 16000)


def sessions(folder: Path, count: int = 8, trials: int = 1500) -> None:
    """Spike counts as float32 [trials, 100, neurons]."""
    rng = np.random.default_rng(0)
    for number in range(count):
        values = rng.random((trials, 100, 80 + 10 * (number % 8)), np.float32)
        np.save(folder / f"session_{number}.npy", np.floor(values**8 * 4))
