"""A store's files of arrays: its index, and the plans that it carries so that no loader has to read every length."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from zlib_ng.zlib_ng import crc32

from raydata_loaders.digests import digest
from raydata_loaders.errors import StorageError
from raydata_loaders.files.listing import File
from raydata_loaders.files.location import Location, Stat, is_refusal
from raydata_loaders.files.requests import each
from raydata_loaders.index.array_file import Arrays, damaged_index
from raydata_loaders.index.store.manifest import Manifest, checksum_in, finished_manifest, fits_its_name, write_manifest
from raydata_loaders.options import Limits


def _file(folder: Location, name: str, entry: Mapping[str, Any]) -> File:
    """It may have any time, since its checksums vouch for it."""
    return File.at(folder, name, Stat(entry["bytes"], 0))


def stored_arrays(folder: Location, name: str, entry: Mapping[str, Any], limits: Limits) -> Arrays:
    """`entry` is the file's in the manifest's `array_files`."""
    contents = {"arrays": entry["arrays"], "seed": entry["seed"]}
    return Arrays(_file(folder, name, entry), checksum_in(name), contents, limits, in_store=True)


def _is_there(file: File) -> bool:
    try:
        stat = file.location.stat()
    except StorageError as error:
        if is_refusal(error):  # Who may not list a bucket is not told which keys are missing.
            return False
        raise
    return stat is not None and stat.size == file.size


def check_index_files(folder: Location, manifest: Manifest) -> None:
    files = [_file(folder, name, entry) for name, entry in manifest.array_files.items()]
    found = each(_is_there, files, Limits.requests) if folder.remote else map(_is_there, files)
    for file, there in zip(files, found, strict=True):
        if not there:
            raise damaged_index(file)


def _samples(manifest: Manifest) -> str:
    """Stores with the same have the same plans."""
    inputs = [[item.name, item.samples] for item in manifest.inputs]
    shards = [shard.file for shard in manifest.shards]
    return digest([shards, manifest.index, inputs, manifest.shuffle, manifest.meta, dict(manifest.tables)])


def _earlier_plans(folder: Location, manifest: Manifest) -> dict[str, Arrays]:
    """The sound ones of an earlier run over the same samples. A loader may be reading them."""
    earlier, found = finished_manifest(folder), {}
    if earlier is None or _samples(earlier) != _samples(manifest):
        return {}
    for key, name in earlier.plans.items():
        plan = stored_arrays(folder, name, earlier.array_files[name], Limits())
        if _is_there(plan.file) and fits_its_name(name, plan.file.location.blocks(0, plan.file.size)):
            found[key] = plan
    return found


def _copy(plan: Arrays, target: Location) -> None:
    def blocks() -> Iterator[bytes]:
        checksum = 0
        for block in plan.file.location.blocks(0, plan.file.size):
            checksum = crc32(block, checksum)
            yield block
        if checksum != plan.checksum:
            raise plan.damaged()

    target.write(blocks)


def _listing(manifest: Manifest, plans: Mapping[str, Arrays]) -> Manifest:
    names = {key: f"index/{key}-{plan.checksum:08x}.bin" for key, plan in sorted(plans.items())}
    files = {name: {"bytes": plans[key].file.size, **plans[key].contents} for key, name in names.items()}
    return dataclasses.replace(
        manifest, plans={**manifest.plans, **names}, array_files={**manifest.array_files, **files}
    )


def _with_copies(folder: Location, manifest: Manifest, plans: Mapping[str, Arrays]) -> Manifest:
    new = {key: plan for key, plan in plans.items() if key not in manifest.plans}
    manifest = _listing(manifest, new)
    for key, plan in new.items():
        _copy(plan, folder / manifest.plans[key])
    return manifest


def with_plans(folder: Location, manifest: Manifest, plans: Mapping[str, Arrays]) -> Manifest:
    """Copy `plans` into the store, and give a new `manifest` that lists them."""
    return _with_copies(folder, _listing(manifest, _earlier_plans(folder, manifest)), plans)


def add_plans(folder: Location, manifest: Manifest, plans: Mapping[str, Arrays]) -> None:
    """To a finished store, whose `manifest` this is."""
    if plans.keys() - manifest.plans.keys():
        write_manifest(folder, _with_copies(folder, manifest, plans))
