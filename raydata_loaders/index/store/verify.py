"""Checking all of a store against its checksums."""

from __future__ import annotations

import functools

from raydata_loaders.files.listing import File
from raydata_loaders.files.location import Location
from raydata_loaders.files.prefetch import REQUEST_BYTES, held
from raydata_loaders.index.scanner import Call, Runner
from raydata_loaders.index.store.manifest import Manifest, fits_its_name
from raydata_loaders.index.store.scan import shard_stats
from raydata_loaders.index.tasks import bundle
from raydata_loaders.options import Limits

_TASK_BYTES = 256 << 20


def _damaged(files: list[File]) -> list[str]:
    return [
        f"{file.location}: it is damaged: its checksum is wrong"
        for file in held(((file, [(0, file.size)]) for file in files), Limits.requests)
        if not fits_its_name(file.name, file.location.blocks(0, file.size, REQUEST_BYTES))
    ]


def problems(folder: Location, manifest: Manifest, run: Runner) -> list[str]:
    """What is wrong with each file of the store that is missing or damaged."""
    found, files = [], []
    for shard, (stat, problem) in zip(manifest.shards, shard_stats(folder, manifest), strict=True):
        if stat is None or problem:
            found.append(str(problem))
        else:
            files.append(File.at(folder, shard.file, stat))
    for name in manifest.index_files:
        if stat := (folder / name).stat():
            files.append(File.at(folder, name, stat))
        else:
            found.append(f"{folder / name}: the index is missing")
    bundles = bundle(((file, file.name, file.size) for file in files), _TASK_BYTES)
    calls = [Call(functools.partial(_damaged, some), [file.name for file in some]) for some in bundles]
    return found + [problem for damaged in run("Verifying", calls) for problem in damaged]
