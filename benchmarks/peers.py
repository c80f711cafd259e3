"""What we are measured against. Each gives endless shuffled batches of tensors in their final dtype."""

from __future__ import annotations

import functools
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.data import once

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


def forever(epoch: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    return itertools.chain.from_iterable(epoch() for _ in itertools.count())


def _shuffled(groups: Sequence[np.ndarray], batch_size: int) -> list[np.ndarray]:
    rng = np.random.default_rng()
    batches = [b for ids in groups for b in np.split(rng.permutation(ids), range(batch_size, len(ids), batch_size))]
    random.shuffle(batches)
    return batches


class _Fetch:
    def __init__(self, fetch: Callable[[np.ndarray], Any]) -> None:
        self._fetch = fetch

    def __getitem__(self, ids: np.ndarray) -> Any:
        return self._fetch(ids)


def data_loader(
    fetch: Callable[[np.ndarray], Any], groups: Sequence[np.ndarray], batch_size: int, workers: int
) -> Iterator[Any]:
    """A DataLoader at its best: whole batches fetched at once, and workers that never stop between epochs."""
    dataset: Any = _Fetch(fetch)
    sampler = forever(lambda: _shuffled(groups, batch_size))
    return iter(
        DataLoader(dataset, batch_size=None, sampler=sampler, num_workers=workers, collate_fn=lambda batch: batch)
    )


def _files(folder: Path, ending: str) -> list[Path]:
    return sorted(folder.rglob(f"*{ending}"))


# Bytes


def bytes_by_sample(folder: Path) -> Iterator[Any]:
    """Files held in memory, and each sample cut and masked as a Python list."""
    contents = [path.read_bytes() for path in _files(folder, ".py")]
    random.shuffle(contents)
    windows = forever(lambda: (data[at : at + 1024] for data in contents for at in range(0, len(data), 1024)))
    while True:
        sources, targets = [], []
        for window in itertools.islice(windows, 64):
            kept = list(window)[: random.randint(2, len(window))]
            targets.append([kept.pop()])
            sources.append(kept + [255] * (1024 - len(kept)))
        yield tuple(torch.tensor(rows, dtype=torch.float32) / 2048 + 0.5 for rows in (sources, targets))


def _windows(contents: Iterable[bytes]) -> dict[str, np.ndarray]:
    rows = [data[at : at + 1024] for data in contents for at in range(0, len(data), 1024)]
    windows = np.frombuffer(b"".join(row.ljust(1024, b"\xff") for row in rows), np.uint8).reshape(-1, 1024)
    return {"window": windows, "length": np.array([len(row) for row in rows])}


def _mask(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    windows, position = batch["window"], np.random.randint(1, batch["length"]).astype(np.int16)
    hidden = (np.arange(1024, dtype=np.int16) >= position[:, None]).view(np.uint8) * np.uint8(255)
    return {"source": windows | hidden, "target": windows[np.arange(len(windows)), position][:, None]}


def _scaled(values: torch.Tensor) -> torch.Tensor:
    return values.float().div_(2048).add_(0.5)


def bytes_data_loader(folder: Path, workers: int) -> Iterator[Any]:
    table = _windows(path.read_bytes() for path in _files(folder, ".py"))

    def fetch(ids: np.ndarray) -> Any:
        return [_scaled(torch.from_numpy(v)) for v in _mask({name: v[ids] for name, v in table.items()}).values()]

    return data_loader(fetch, [np.arange(len(table["length"]))], 64, workers)


def _ray_data() -> Any:
    import ray.data

    from raydata_loaders.runtime.ray.cluster import connect

    connect()
    ray.data.DataContext.get_current().enable_progress_bars = False
    return ray.data


# Chess


def _shards(folder: Path) -> list[dict[str, np.ndarray]]:
    return [{name: t.numpy() for name, t in torch.load(path, mmap=True).items()} for path in _files(folder, ".pt")]


def chess_in_order(folder: Path) -> Iterator[Any]:
    """One shard loaded at a time, and rows collated one by one. It cannot shuffle at any useful speed."""
    shards = forever(lambda: map(torch.load, _files(folder, ".pt")))
    rows = (tuple(t[at] for t in shard.values()) for shard in shards for at in range(len(shard["all_vals"])))
    while True:
        yield torch.utils.data.default_collate(list(itertools.islice(rows, 256)))


def _chess_fetch(folder: Path) -> tuple[Callable[[np.ndarray], Any], int]:
    shards = _shards(folder)
    starts = np.cumsum([0, *(len(shard["all_vals"]) for shard in shards)])

    def fetch(ids: np.ndarray) -> list[torch.Tensor]:
        ids = np.sort(ids)  # so that each shard's rows are copied once, straight into the batch
        cuts = np.searchsorted(ids, starts)
        batch = {name: np.empty((len(ids), *values.shape[1:]), np.float32) for name, values in shards[0].items()}
        for shard, start, low, high in zip(shards, starts, cuts, cuts[1:], strict=False):
            for name, out in batch.items():
                shard[name].take(ids[low:high] - start, axis=0, out=out[low:high], mode="clip")
        return [torch.from_numpy(values) for values in batch.values()]

    return fetch, int(starts[-1])


def chess_data_loader(folder: Path, workers: int) -> Iterator[Any]:
    fetch, count = _chess_fetch(folder)
    return data_loader(fetch, [np.arange(count)], 256, workers)


def chess_grain(folder: Path, workers: int) -> Iterator[Any]:
    """Over the same memory maps, with the same whole-batch fetch. `workers` are threads."""
    import grain

    fetch, count = _chess_fetch(folder)
    batches = grain.MapDataset.range(count).seed(0).shuffle().repeat().batch(256).map(fetch)
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=workers, prefetch_buffer_size=4 * workers)))


def _rows_of(path: Path) -> Iterator[Any]:
    shard = torch.load(path)
    for at in range(len(shard["all_vals"])):
        yield torch.cat([values[at].reshape(-1) for values in shard.values()]).numpy()


def chess_litdata(folder: Path, workers: int) -> Iterator[Any]:
    """From its own optimised format, with each row as one flat array, which it decodes fastest."""
    import litdata

    def convert(out: Path) -> None:
        cache = litdata.streaming.Cache(str(out), chunk_bytes="64MB")
        for number, row in enumerate(row for path in _files(folder, ".pt") for row in _rows_of(path)):
            cache[number] = row
        cache.done()
        cache.merge()

    dataset = litdata.StreamingDataset(str(once(folder.with_name("chess-litdata"), convert)), shuffle=True)
    loader = litdata.StreamingDataLoader(dataset, batch_size=256, num_workers=workers, persistent_workers=workers > 0)
    return (batch.split([448, 4096, 1], dim=1) for batch in forever(lambda: loader))


# Sentences


def _token_ids(lines: Iterable[str]) -> list[np.ndarray]:
    return [np.array([int(word[1:]) + 2 for word in line.split()]) for line in lines]


def _padded(rows: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return pad_sequence(list(rows), batch_first=True), torch.tensor([row.shape[0] for row in rows])


def sentences_data_loader(folder: Path, workers: int) -> Iterator[Any]:
    arrays = _token_ids((folder / "corpus.txt").read_text().splitlines())
    rows = list(map(torch.from_numpy, arrays))
    buckets = np.array_split(np.argsort([len(row) for row in arrays], kind="stable"), 16)
    return data_loader(lambda ids: _padded([rows[at] for at in ids.tolist()]), buckets, 32, workers)


# Audio


@functools.cache
def _filters() -> Any:
    import librosa
    import scipy.signal

    bank = librosa.filters.mel(sr=16000, n_fft=1024, n_mels=80, fmin=0, fmax=8000).T
    return bank, scipy.signal.butter(5, 30, "high", fs=16000), scipy.signal.get_window("hann", 1024)


def whole_mel(path: Path) -> torch.Tensor:
    import scipy.signal
    import soundfile

    bank, highpass, window = _filters()
    sound = scipy.signal.filtfilt(*highpass, soundfile.read(path)[0])
    sound = np.pad(sound * 0.96 + (np.random.rand(len(sound)) - 0.5) * 1e-6, 512, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(sound, 1024)[::256]
    return torch.from_numpy(np.log(np.maximum(np.abs(np.fft.rfft(frames * window)) @ bank, 1e-5))).float()


def _crop(mel: torch.Tensor) -> torch.Tensor:
    start = random.randint(0, max(0, len(mel) - 128))
    if len(mel) < 128:
        return torch.nn.functional.pad(mel, (0, 0, 0, 128 - len(mel)), value=float(mel.min()))
    return mel[start : start + 128]


def _crops(paths: Sequence[Path], load: Callable[[Path], torch.Tensor], workers: int) -> Iterator[Any]:
    return data_loader(
        lambda ids: torch.stack([_crop(load(paths[at])) for at in ids]), [np.arange(len(paths))], 16, workers
    )


def audio_whole_file(folder: Path, workers: int) -> Iterator[Any]:
    """The mel of the whole file, and then a crop of it."""
    _filters()
    return _crops(_files(folder, ".flac"), whole_mel, workers)


def audio_pt_mels(folder: Path, workers: int) -> Iterator[Any]:
    def convert(out: Path) -> None:
        for path in _files(folder, ".flac"):
            torch.save(whole_mel(path), out / f"{path.stem}.pt")

    return _crops(_files(once(folder.with_name("audio-mels"), convert), ".pt"), torch.load, workers)


def audio_lhotse(folder: Path, workers: int) -> Iterator[Any]:
    """Randomly truncated cuts and on-the-fly filter banks of the same size. It has no high-pass filter."""
    import lhotse
    from lhotse.dataset import OnTheFlyFeatures

    cuts = [lhotse.Recording.from_file(path).to_cut() for path in _files(folder, ".flac")]
    features = OnTheFlyFeatures(lhotse.Fbank(lhotse.FbankConfig(frame_length=0.064, frame_shift=0.016, num_filters=80)))

    def fetch(ids: np.ndarray) -> Any:
        return features(lhotse.CutSet.from_cuts(cuts[at] for at in ids).truncate(2.048, "random").to_eager())[0]

    return data_loader(fetch, [np.arange(len(cuts))], 16, workers)


# Dense rows


def dense_gather(folder: Path, batch_size: int) -> Iterator[Any]:
    """Only the copy of random rows from one memory map, with no loader, order or tensor."""
    rows, rng = np.asarray(np.load(folder / "rows.npy", mmap_mode="r")), np.random.default_rng()
    return (rows.take(ids, axis=0) for ids in forever(lambda: rng.integers(0, len(rows), (256, batch_size))))


def dense_data_loader(folder: Path, batch_size: int, workers: int) -> Iterator[Any]:
    """One memory map, from which each row is copied once, straight into its batch."""
    rows = np.asarray(np.load(folder / "rows.npy", mmap_mode="r"))
    return data_loader(
        lambda ids: torch.from_numpy(rows.take(ids, axis=0)), [np.arange(len(rows))], batch_size, workers
    )


# Recordings


def sessions_data_loader(folder: Path, workers: int) -> Iterator[Any]:
    arrays = [np.asarray(np.load(path, mmap_mode="r")) for path in _files(folder, ".npy")]
    trials = len(arrays[0])
    groups = [np.arange(trials) + trials * number for number in range(len(arrays))]
    return data_loader(
        lambda ids: torch.from_numpy(arrays[ids[0] // trials].take(ids % trials, axis=0)), groups, 64, workers
    )
