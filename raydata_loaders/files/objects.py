"""Listing and reading the files of a pyarrow or fsspec file system.

Writing always goes through `pyarrow.fs`.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import posixpath
import threading
import time
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow.fs as pafs

from raydata_loaders.digests import digest
from raydata_loaders.files import outages
from raydata_loaders.keys import SECRET_NAME, settings_of, withheld

_RECHECK_SECONDS = 10
_MARKS = (
    "ETag",
    "etag",
    "generation",
    "md5Hash",
    "crc32c",
    "CRC",
    "blob_id",
    "sha",
    "LastModified",
    "mtime",
    "created",
)
_ONE_CONNECTION = {"ftp", "sftp", "ssh", "tar"}


class Stat(NamedTuple):
    """`mark` stands for the best sign of a version that the file system has, such as an ETag. 0 is unknown."""

    size: int
    mtime: int
    mark: int = 0

    def fits(self, expected: Stat) -> bool:
        if self.mark and expected.mark:
            return (self.size, self.mark) == (expected.size, expected.mark)
        # A server may round a time one way in a listing, and the other way in a header.
        return self.size == expected.size and (
            abs(self.mtime - expected.mtime) <= 1 or 0 in (self.mtime, expected.mtime)
        )


class Changed(Exception):
    """The object is not the version that was expected."""


def mark_of(version: Any) -> int:
    return 0 if version is None else 1 + zlib.crc32(str(version).encode())


class Objects:
    """Any `pyarrow.fs` file system. Its reads do not tell the version, so that is asked for now and then."""

    def __init__(self, filesystem: pafs.FileSystem) -> None:
        self.filesystem = filesystem
        self.patience = outages.patience()
        self._checked: dict[tuple[str, Stat], float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (withheld(self.filesystem),), (self.patience,)

    def __setstate__(self, state: tuple[float]) -> None:
        """Workers do not see the driver's environment. Nor need they doubt an address that served the driver."""
        (self.patience,) = state
        outages.note_answer(self.server)

    @functools.cached_property
    def server(self) -> str:
        return f"{self.filesystem.type_name} {settings_of(self.filesystem).get('endpoint_override') or self.identity()}"

    def here(self) -> Objects:
        """What to use in this process."""
        return self

    def identity(self) -> str:
        """What tells apart two file systems that have the same paths. It holds no credentials."""
        filesystem = self.filesystem
        if isinstance(filesystem, pafs.SubTreeFileSystem):
            return (FsspecObjects if is_fsspec(filesystem.base_fs) else Objects)(
                filesystem.base_fs
            ).identity() + filesystem.base_path
        return str(settings_of(filesystem).get("endpoint_override") or "").rpartition("://")[2].rstrip("/")

    def _stat_of(self, info: pafs.FileInfo) -> Stat:
        # S3 gives milliseconds in a listing but whole seconds for one object.
        mtime, filesystem = info.mtime_ns or 0, getattr(self.filesystem, "base_fs", self.filesystem)
        return Stat(info.size, mtime // 10**9, mtime if filesystem.type_name == "local" else 0)

    def stat(self, path: str) -> Stat | None:
        info = self.filesystem.get_file_info(path)
        return self._stat_of(info) if info.is_file else None

    def is_folder(self, path: str) -> bool:
        return bool(self.filesystem.get_file_info(path).type == pafs.FileType.Directory)

    def files(self, folder: str) -> dict[str, Stat]:
        """All files below `folder`, by their whole paths."""
        infos = self.filesystem.get_file_info(pafs.FileSelector(folder, allow_not_found=True, recursive=True))
        return {info.path: self._stat_of(info) for info in infos if info.is_file}

    def get(self, path: str, offset: int, size: int | None, expected: Stat | None) -> Any:
        """A buffer of up to `size` bytes from `offset` on, or of all of them."""
        data = self._read(path, offset, size, expected)
        if expected and time.monotonic() > self._checked.get((path, expected), 0):
            if len(self._checked) > 1 << 16:
                self._checked.clear()
            if not (self.stat(path) or Stat(-1, 0)).fits(expected):
                raise Changed
            self._checked[path, expected] = time.monotonic() + _RECHECK_SECONDS
        return data

    def _read(self, path: str, offset: int, size: int | None, expected: Stat | None) -> Any:
        file = _opened(self, os.getpid(), path, expected) if expected else self.filesystem.open_input_file(path)
        left = max(0, file.size() - offset)
        return file.read_at(min(left, left if size is None else size), offset) if left else b""


@functools.lru_cache(maxsize=256)
def _opened(objects: Objects, process: int, path: str, version: Stat) -> Any:
    """Opening costs a request of its own."""
    return objects.filesystem.open_input_file(path)


class FsspecObjects(Objects):
    """pyarrow would drop the version marks of an fsspec file system, and read ahead on each of its files."""

    def __init__(self, filesystem: pafs.FileSystem) -> None:
        super().__init__(filesystem)
        self._fs = filesystem.handler.fs
        protocols = {self._fs.protocol} if isinstance(self._fs.protocol, str) else set(self._fs.protocol)
        self._turn = threading.Lock() if protocols & _ONE_CONNECTION else contextlib.nullcontext()

    def identity(self) -> str:
        return digest(_addresses(self._fs))

    def _described(self, info: Mapping[str, Any]) -> Stat:
        version = next((info[key] for key in _MARKS if info.get(key) is not None), None)
        if isinstance(version, datetime.datetime):  # A listing may give the same time as a number.
            version = version.timestamp()
        return Stat(info["size"], 0, mark_of(version))

    def stat(self, path: str) -> Stat | None:
        with self._turn, contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._fs.invalidate_cache(path)
            info = self._fs.info(path)
            return self._described(info) if info["type"] == "file" else None
        return None

    def files(self, folder: str) -> dict[str, Stat]:
        self._fs.invalidate_cache()
        found = self._fs.find(folder, detail=True).items()
        skip = len(posixpath.join(self._fs._strip_protocol(folder), ""))
        return {posixpath.join(folder, path[skip:]): self._described(info) for path, info in found if path[skip:]}

    def _read(self, path: str, offset: int, size: int | None, expected: Stat | None) -> Any:
        from fsspec import AbstractFileSystem

        # The general `cat_file` opens the file, which then reads 5 MB ahead.
        opening = {"block_size": 4096} if type(self._fs).cat_file is AbstractFileSystem.cat_file else {}
        with self._turn:
            return self._fs.cat_file(path, start=offset, end=None if size is None else offset + size, **opening)


def _addresses(value: Any) -> Any:
    """The strings in an fsspec file system's options that are no secrets: its archive, host or endpoint."""
    if hasattr(value, "storage_options"):
        return [type(value).__name__, [*map(_addresses, value.storage_args)], _addresses(value.storage_options)]
    if isinstance(value, Mapping):
        kept = {name: _addresses(item) for name, item in value.items() if not SECRET_NAME.search(str(name))}
        return {name: item for name, item in kept.items() if item}
    return os.fspath(value) if isinstance(value, str | os.PathLike) else None


def is_fsspec(filesystem: pafs.FileSystem) -> bool:
    return isinstance(getattr(filesystem, "handler", None), pafs.FSSpecHandler)
