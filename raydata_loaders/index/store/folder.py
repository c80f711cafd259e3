"""Taking turns to write a store's folder, and deleting what its manifest no longer lists."""

from __future__ import annotations

import contextlib
import os
import time
import uuid
from collections.abc import Iterable, Iterator

from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import STORE_MARK
from raydata_loaders.files.location import Location, refuse_scratch
from raydata_loaders.files.locks import local_lock
from raydata_loaders.files.requests import each
from raydata_loaders.index.store.manifest import read_manifest

SCRATCH = "scratch"  # The folder for what a run needs only until its manifest is written.

_WRITER_SECONDS = 7 * 86400
_SWEEPER_SECONDS = 600


def claim(folder: Location, mark: Location, text: bytes, what: str) -> bool:
    """Refuse a folder that has files and not our `mark`. True if it is new, and gets the mark now."""
    refuse_scratch(folder)
    if mark.stat():
        return False
    # Our own unfinished writes are hidden files.
    foreign = [name for name in ([] if folder.stat() else folder.files()) if not name.endswith(".partial")]
    if (folder.stat() or foreign) and not mark.stat():
        raise LoaderError(f"{folder}: it holds something other than {what}. Choose a new or empty folder.")
    mark.write_bytes(text)
    return True


@contextlib.contextmanager
def writing(folder: Location) -> Iterator[None]:
    """Claim `folder` as a store, and once the body has written a manifest, delete what it does not list.

    Local writers take turns. Object stores have no locks, so there writers run side by side, which is safe
    because a shard's name says what it holds. Only deleting needs care: each writer posts a note before it
    looks for the other's, so that either the sweeper stands back or the writer waits.
    """
    claim(folder, folder / STORE_MARK, b"A store of raydata-loaders. It is complete if it has a manifest.\n", "a store")
    with local_lock(folder, ".lock"), _note(folder, "writing") as mine:
        while _others(folder, ".sweeping", _SWEEPER_SECONDS, mine):
            time.sleep(1)
        yield
        with _note(folder, "sweeping"):
            if not _others(folder, ".writing", _WRITER_SECONDS, mine):
                _sweep(folder)


def _sweep(folder: Location) -> None:
    manifest = read_manifest(folder)
    listed = {*manifest.index_files, *(shard.file for shard in manifest.shards)}
    found = [f"{inner}/{name}" for inner in ("shards", "index", SCRATCH) for name in (folder / inner).files()]
    unlisted = [name for name in found if name not in listed and name.endswith((".arrow", ".bin", ".partial"))]
    delete_files(folder, unlisted)
    _remove_if_empty(folder / SCRATCH)


def delete_files(folder: Location, names: Iterable[str]) -> None:
    each(lambda name: (folder / name).delete(), names, 16)


def _remove_if_empty(folder: Location) -> None:
    if folder.remote is None:
        with contextlib.suppress(OSError):
            os.rmdir(folder.path)


@contextlib.contextmanager
def scratch_folder(store: Location) -> Iterator[Location]:
    """A folder of this run's own, which is deleted also if the run fails."""
    scratch = store / SCRATCH / uuid.uuid4().hex
    try:
        yield scratch
    finally:
        delete_files(scratch, scratch.files())
        _remove_if_empty(scratch)


@contextlib.contextmanager
def _note(folder: Location, doing: str) -> Iterator[str]:
    name = f"{uuid.uuid4().hex}.{doing}"
    if folder.remote is not None:
        (folder / "writers" / name).write_bytes(b"")
    try:
        yield name
    finally:
        if folder.remote is not None:
            (folder / "writers" / name).delete()


def _others(folder: Location, ending: str, seconds: int, mine: str) -> bool:
    notes = (folder / "writers").files().items()
    return any(name != mine and name.endswith(ending) and time.time() - stat.mtime < seconds for name, stat in notes)
