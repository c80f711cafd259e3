"""Saving a run, and finding what an earlier run of the same name has saved."""

from __future__ import annotations

import argparse
import json
import os
import pickle
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ray.train
import torch
import torch.distributed as dist

import raydata_loaders as rl
from jobs import paths

_FILE = "state.pt"
_RECORD = "checkpoint_manager_snapshot.json"  # Ray Train's list of a run's checkpoints
_DAMAGE = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, FileNotFoundError)


@dataclass(frozen=True)
class Saved:
    """A run's newest checkpoint that can be read, and any newer ones that cannot. A new run has no `parts`."""

    parts: dict[str, Any] = field(default_factory=dict)
    path: str = ""
    damaged: tuple[str, ...] = ()

    @property
    def tables(self) -> dict[str, Any]:
        """What the job gave to `fit` as `tables`."""
        return self.parts.get("tables", {})

    def split(self, dataset: str) -> dict[str, Any] | None:
        """The `seed`, `by` and `stable` of the split that the run trains on. `dataset` is its name in a mixture."""
        stream = self.parts["loader"]["fingerprint"]
        if isinstance(stream, str):  # A state of version 1 has the dict itself.
            whole = json.loads(stream)
            stream = whole.get("own", {}).get("fingerprints", {}).get(dataset, whole["stream"])
        if not stream.get("split"):
            return None
        note = stream["split"][-1]
        return {"seed": note["seed"], "by": note["by"], "stable": note.get("stable", False)}


def report(metrics: dict[str, Any], parts: Mapping[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if dist.get_rank() == 0:
            saved = {name: part.state_dict() if hasattr(part, "state_dict") else part for name, part in parts.items()}
            torch.save(saved, os.path.join(folder, _FILE))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint)


def storage(args: argparse.Namespace) -> str:
    return args.storage if "://" in args.storage else paths.shown(args.storage)


def read(checkpoint: ray.train.Checkpoint) -> dict[str, Any]:
    with checkpoint.as_directory() as folder:
        path = os.path.join(folder, _FILE)
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums.
                raise zipfile.BadZipFile(path)
        return torch.load(path, map_location="cpu")


def latest(args: argparse.Namespace) -> Saved:
    """The driver reads this too, so that a resume that cannot work is a plain error before any worker starts."""
    if args.name is None:
        return Saved()
    folder = paths.join(args.storage, args.name)
    if not paths.exists(paths.join(folder, _RECORD)):
        return Saved()
    way_out = "Restore the folder, or pass another --name for a new run."
    try:
        with paths.opened(folder) as (filesystem, inner):
            result = ray.train.Result.from_path(inner, filesystem)
    except Exception as error:  # Ray has no public class for these.
        problem = f"{paths.shown(folder)}: Ray Train cannot read this run."
        raise rl.LoaderError(f"{problem} {way_out} Ray says: {error}") from None
    damaged: list[str] = []
    for checkpoint, _ in reversed(result.best_checkpoints or []):
        try:
            return Saved(read(checkpoint), checkpoint.path, tuple(damaged))
        except _DAMAGE:
            damaged.append(f"{checkpoint.path}/{_FILE}")
    if damaged:
        raise rl.LoaderError(f"{', '.join(damaged)}: the run has no checkpoint that is whole. {way_out}")
    return Saved()
