"""The cache: immutable files with unique names, and small records that list them, written last.

A record counts only while it and all of its files are as they were written, and what is read from those files has a
checksum. So a full disk, a killed scan or a damaged file can only cause work to be done again.
"""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import Chunked
from raydata_loaders.digests import digest
from raydata_loaders.errors import StorageError
from raydata_loaders.files.disk import staging_folder
from raydata_loaders.files.listing import CACHE_MARK, File
from raydata_loaders.files.location import Location, resolve, resolve_output
from raydata_loaders.files.locks import local_lock
from raydata_loaders.files.private_folders import close_to_others, make_private
from raydata_loaders.files.stage import mapped
from raydata_loaders.index.array_file import Arrays, ArrayWriter, discard, is_paged
from raydata_loaders.index.parts import FileRef
from raydata_loaders.options import Limits, Options

_VERSION = "v1"
_ARRAYS_VERSION = 3


def _chosen_root(options: Options) -> str | os.PathLike[str] | None:
    return options.cache_dir or os.environ.get("RAYDATA_LOADERS_CACHE")


def cache_root(options: Options) -> Location:
    if chosen := _chosen_root(options):
        return resolve_output(chosen, options.filesystem)
    return resolve(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raydata_loaders"


@dataclass(frozen=True)
class Cache:
    """The cache's folder for one recipe over one place."""

    folder: Location
    limits: Limits

    @classmethod
    def open(cls, options: Options, about: Mapping[str, Any]) -> Cache:
        top = cache_root(options) / _VERSION
        folder = top / digest(about)
        notes = {top / CACHE_MARK: "The cache of raydata-loaders.\n", folder / "about.json": json.dumps(about)}
        try:
            make_private(top.parent)
            if not _chosen_root(options):
                close_to_others(top.parent)
            for location, text in notes.items():
                if location.stat() is None:
                    location.write_bytes(text.encode())
        except StorageError as error:
            raise StorageError(
                f"{error} To keep the cache elsewhere, pass cache_dir= or set RAYDATA_LOADERS_CACHE."
            ) from error
        return cls(folder, options.limits)

    def file(self, ref: FileRef) -> File:
        return File.at(self.folder, ref.name, ref.stat)

    def write(self, chunks: Callable[[], Iterable[Any]], suffix: str) -> FileRef:
        name = uuid.uuid4().hex + suffix
        return self.keep(name, chunks)

    def keep(self, name: str, chunks: Callable[[], Iterable[Any]]) -> FileRef:
        checksum = 0

        def summed() -> Iterator[Any]:
            nonlocal checksum
            checksum = 0
            for chunk in chunks():
                checksum = crc32(chunk, checksum)
                yield chunk

        stat = (self.folder / name).write(summed)
        return FileRef(name, stat.size, stat.mtime, stat.mark if self.folder.remote else 0, True, checksum)

    def read(self, ref: FileRef) -> bytes:
        data = self.file(ref).location.read()
        if crc32(data) != ref.checksum:
            raise discard(self.file(ref))
        return data

    def is_sound(self, ref: FileRef) -> bool:
        """Whether a file has the bytes that were written. A remote one is checked as it is fetched."""
        if ref.checksum is None:  # An earlier release wrote it.
            return False
        return self.folder.remote is not None or mapped(self.file(ref), ref.checksum, self.limits) is not None

    def save(self, key: str, value: Any, refs: Iterable[FileRef]) -> None:
        body = json.dumps({"files": list(refs), "value": value})
        (self.folder / f"{key}.record").write_bytes(f"{digest(body)}\n{body}".encode())

    def load(self, key: str) -> Any:
        """The value saved under `key`, or None if it is missing or cannot be trusted."""
        record = self.folder / f"{key}.record"
        if record.stat() is None:
            return None
        check, _, body = record.read().decode(errors="replace").partition("\n")
        if check != digest(body):
            return None
        saved = json.loads(body)
        refs = [FileRef(*ref) for ref in saved["files"]]
        if self.folder.remote is not None and len(refs) > 16:
            stats = list(map(self.folder.files().get, (ref.name for ref in refs)))
        else:
            stats = [(self.folder / ref.name).stat() for ref in refs]
        return (
            saved["value"] if all(stat and stat.fits(ref.stat) for stat, ref in zip(stats, refs, strict=True)) else None
        )

    def arrays(self, key: str, build: Callable[[], tuple[Mapping[str, np.ndarray | Chunked], list[FileRef]]]) -> Arrays:
        """The arrays saved under `key`, built first if need be, along with the files that they point into."""
        key = f"{key}-{_ARRAYS_VERSION}"

        def load() -> Any:
            saved = self.load(key)
            ref = saved and FileRef(*saved["file"])
            return saved if ref and (is_paged(self.file(ref)) or self.is_sound(ref)) else None

        saved = load()
        if saved is None:
            # The ranks of one launch all come here. One builds, and the others find its result.
            near = self.folder if self.folder.remote is None else staging_folder()
            with local_lock(near, f"{key}.lock"):
                saved = load() or self._save_arrays(key, *build())
        ref = FileRef(*saved["file"])
        assert ref.checksum is not None
        return Arrays(self.file(ref), ref.checksum, saved["contents"], self.limits)

    def _save_arrays(self, key: str, arrays: Mapping[str, np.ndarray | Chunked], refs: list[FileRef]) -> Any:
        writer = ArrayWriter(arrays)
        ref = self.write(writer.chunks, ".arrays")
        saved = {"file": ref, "contents": writer.contents}
        self.save(key, saved, [ref, *refs])
        return saved


def entries(options: Options) -> list[tuple[Location, dict[str, Any], int]]:
    """Each folder of the cache, what it is about, and its bytes."""
    top = cache_root(options) / _VERSION
    files = top.files()
    sizes: dict[str, int] = {}
    for name, stat in files.items() if CACHE_MARK in files else ():
        if "/" in name:
            sizes[name.split("/")[0]] = sizes.get(name.split("/")[0], 0) + stat.size
    found = []
    for name, size in sorted(sizes.items()):
        about: Any = None
        if f"{name}/about.json" in files:
            with contextlib.suppress(ValueError):
                about = json.loads((top / name / "about.json").read())
        found.append((top / name, about if isinstance(about, dict) else {}, size))
    return found
