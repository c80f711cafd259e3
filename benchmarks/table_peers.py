"""The peers of our readers, `table_loader` and `dataset_loader`. All shuffle, and give tensors."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader

from benchmarks.peers import _files, _mask, _ray_data, _scaled, _token_ids, _windows, data_loader, forever

BATCH_SIZE, ITEM_BATCH_SIZE = 256, 32

Epoch = Callable[[], Iterable[Any]]


def _tensors(rows: Any) -> dict[str, torch.Tensor]:
    """From an Arrow table, with no Python step for each row."""
    columns = {name: rows[name].combine_chunks() for name in rows.column_names}
    arrays = {name: (column.flatten() if name == "x" else column).to_numpy() for name, column in columns.items()}
    return {
        name: torch.tensor(values.reshape(len(rows), -1) if name == "x" else values) for name, values in arrays.items()
    }


def _buffered(rows: Any, batch_size: int, collate: Callable[[Any], Any], prefetch: int = 1) -> Epoch:
    """Ray's own iterator and its local shuffle, with a `collate_fn` that is made for the columns."""
    from ray.data.collate_fn import ArrowBatchCollateFn

    class Collate(ArrowBatchCollateFn):
        def __call__(self, batch: Any) -> Any:
            return collate(batch)

    options = {"local_shuffle_buffer_size": 8192, "prefetch_batches": prefetch, "collate_fn": Collate()}
    return lambda: rows.iter_torch_batches(batch_size=batch_size, **options)


def _held(rows: Any, held: bool) -> Any:
    """Ray's guide streams the files in each epoch. Data that fits the object store can be `held` there instead."""
    return rows.materialize().randomize_block_order() if held else rows


def bytes_ray_data(folder: Path, held: bool) -> Epoch:
    def collate(batch: Any) -> Any:
        columns = (column.combine_chunks().storage.flatten().to_numpy() for column in batch.columns)
        return [_scaled(torch.tensor(values.reshape(len(batch), -1))) for values in columns]

    paths = list(map(str, _files(folder, ".py")))
    files = _ray_data().read_binary_files(paths, shuffle="files", override_num_blocks=8)
    windows = _held(files.map_batches(lambda batch: _windows(batch["bytes"])), held)
    return _buffered(windows.map_batches(_mask), 64, collate)


def sentences_ray_data(folder: Path, held: bool) -> Epoch:
    """It does not bucket."""

    def collate(batch: Any) -> Any:
        rows = batch["text"].combine_chunks()
        lengths = np.diff(rows.offsets.to_numpy())
        padded = np.zeros((len(rows), lengths.max()), np.int64)
        padded[np.arange(padded.shape[1]) < lengths[:, None]] = rows.flatten().to_numpy()
        return torch.from_numpy(padded), torch.from_numpy(lengths)

    lines = _ray_data().read_text(str(folder / "corpus.txt"))
    tokens = lines.map_batches(lambda batch: pa.table({"text": _token_ids(batch["text"])}))
    return _buffered(_held(tokens, held), 32, collate)


def parquet_ray_data(folder: Path, held: bool) -> Epoch:
    rows = _ray_data().read_parquet(str(folder), shuffle="files")
    return _buffered(_held(rows, held), BATCH_SIZE, _tensors, prefetch=4)


def _hugging_face(folder: Path) -> Any:
    import datasets

    files = sorted(map(str, folder.glob("*.parquet")))
    return datasets.Dataset.from_parquet(files, cache_dir=f"{folder}-datasets")


def datasets_plain(folder: Path, workers: int) -> Iterator[Any]:
    """As its guide has it."""
    rows = _hugging_face(folder).with_format("torch")
    loader = DataLoader(rows, BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    return forever(lambda: loader)


def datasets_tuned(folder: Path, workers: int) -> Iterator[Any]:
    """Whole batches fetched as Arrow."""
    rows = _hugging_face(folder).with_format("arrow")
    return data_loader(lambda ids: _tensors(rows[ids]), [np.arange(len(rows))], BATCH_SIZE, workers)


class Slow(torch.utils.data.Dataset[Any]):
    """Each item takes 5 ms of its thread's CPU time."""

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> dict[str, Any]:
        until = time.thread_time() + 0.005
        while time.thread_time() < until:
            sum(range(500))
        return {"image": torch.rand(3, 32, 32), "label": index % 10}


def slow_items(workers: int) -> Iterator[Any]:
    loader = DataLoader(Slow(), ITEM_BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=True)
    return (batch["image"] for batch in forever(lambda: loader))
