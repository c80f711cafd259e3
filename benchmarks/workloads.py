"""Each workload's files, our loader for it, and its peers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import raydata_loaders as rl
from benchmarks import data


@dataclass(frozen=True)
class Workload:
    """`peers` maps a label to a function of `peers.py` and the worker counts to try, if it takes one."""

    fill: Callable[..., None]
    loader: Callable[..., rl.Loader]
    peers: dict[str, tuple[str, tuple[int | None, ...]]]
    prepared: bool = False


_CORES = os.cpu_count() or 1
_ANY = (0, _CORES)
_ONE = (None,)

WORKLOADS = {
    "bytes": Workload(
        data.source_files,
        functools.partial(rl.byte_loader, context_size=1024, batch_size=64),
        {
            "per-sample Python": ("bytes_by_sample", _ONE),
            "DataLoader, vectorised": ("bytes_data_loader", _ANY),
        },
    ),
    "chess": Workload(
        data.chess_shards,
        functools.partial(rl.chess_loader, batch_size=256),
        {
            "shard by shard, unshuffled": ("chess_in_order", _ONE),
            "DataLoader, memory maps": ("chess_data_loader", _ANY),
            "LitData": ("chess_litdata", _ANY),
            "Grain": ("chess_grain", _ANY),
        },
        prepared=True,
    ),
    "sentences": Workload(
        data.sentences,
        functools.partial(rl.sentence_loader, batch_size=32, bucket_order="text", bucket_structure=[16]),
        {"DataLoader, pad_sequence": ("sentences_data_loader", _ANY)},
    ),
    "audio": Workload(
        data.clips,
        functools.partial(rl.audio_loader, len_crop=128, batch_size=16),
        {
            "DataLoader, whole-file mel": ("audio_whole_file", _ANY),
            "Lhotse": ("audio_lhotse", _ANY),
            "DataLoader, .pt mels": ("audio_pt_mels", _ANY),
        },
        prepared=True,
    ),
    "recordings": Workload(
        data.sessions,
        functools.partial(rl.session_loader, batch_size=64),
        {"DataLoader, memory maps": ("sessions_data_loader", _ANY)},
    ),
}


def files_of(name: str, scratch: Path, audio: Path | None, label: str = "", **size: Any) -> Path:
    more = {"real": audio} if name == "audio" else {}
    return data.once(scratch / f"{name}{label}", functools.partial(WORKLOADS[name].fill, **more, **size))
