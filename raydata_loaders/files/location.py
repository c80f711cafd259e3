"""A path on some file system, and the few things that the package does with one."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from stat import S_ISDIR
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from raydata_loaders.errors import LoaderError, StorageError

T = TypeVar("T")

RETRY_SECONDS = (0.1, 0.3, 1.0, 3.0, 8.0)
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError)
_LASTING_ERRNO = (27, 28, 30, 122)  # file too large, disk full, read-only, quota
_URI = re.compile(r"([A-Za-z][\w+.-]*)://(?:([^/@:]*:[^@]*)@)?(.*)", re.DOTALL)
_URI_OPTIONS = re.compile(r"\?(?=\w+=)")


class Stat(NamedTuple):
    size: int
    mtime: int


def stat_of(info: pafs.FileInfo) -> Stat:
    # S3 gives milliseconds in a listing but whole seconds for one object.
    return Stat(info.size, (info.mtime_ns or 0) // 10**9)


@dataclass(frozen=True)
class Location:
    """A path. Its text never holds credentials: those stay inside `remote`, the file system."""

    path: str
    remote: pafs.FileSystem | None = field(default=None, repr=False, compare=False)
    scheme: str = ""
    endpoint: str = ""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    def __truediv__(self, name: str) -> Location:
        return self.with_path(posixpath.join(self.path, name))

    def with_path(self, path: str) -> Location:
        return Location(path, self.remote, self.scheme, self.endpoint)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return self.with_path(posixpath.dirname(self.path))

    def retry(self, verb: str, action: Callable[[], T]) -> T:
        """Run `action`, again after a passing I/O error, and name this path if it keeps failing."""
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                return action()
            except OSError as error:
                lasting = isinstance(error, _LASTING) or error.errno in _LASTING_ERRNO
                wait = None if lasting or "ACCESS_DENIED" in str(error) else next(waits, None)
                if wait is None:
                    check = "has free space and is writable" if verb == "write" else "can be read"
                    raise StorageError(
                        f"{self}: cannot {verb} it ({error}). Check that it {check} from every node."
                    ) from error
                time.sleep(wait)

    def _info(self) -> pafs.FileInfo:
        remote = self.remote
        assert remote is not None
        return self.retry("read", lambda: remote.get_file_info(self.path))

    def stat(self) -> Stat | None:
        """Size and modification time, or None if there is no such file."""
        if self.remote is None:
            return self.retry("read", lambda: local_stat(self.path))
        info = self._info()
        return stat_of(info) if info.is_file else None

    def is_folder(self) -> bool:
        if self.remote is None:
            return os.path.isdir(self.path)
        return bool(self._info().type == pafs.FileType.Directory)

    def files(self, recursive: bool = True) -> dict[str, Stat]:
        """The files below this folder, by relative path. A missing folder has none."""
        remote = self.remote
        if remote is None:
            return self.retry("read", lambda: _local_files(self.path, recursive))
        selector = pafs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        infos = self.retry("read", lambda: remote.get_file_info(selector))
        skip = len(posixpath.join(self.path, ""))
        return {info.path[skip:]: stat_of(info) for info in infos if info.is_file}

    def open(self) -> pa.NativeFile:
        """The file, for random access. Use it inside `retry`."""
        return pa.OSFile(os.fsencode(self.path)) if self.remote is None else self.remote.open_input_file(self.path)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        def action() -> bytes:
            with self.open() as file:
                left = max(0, file.size() - offset)
                return file.read_at(min(left, left if size is None else size), offset) if left else b""

        return self.retry("read", action)

    def blocks(self, start: int, stop: int, size: int = 8 << 20) -> Iterator[bytes]:
        """A range of the file in blocks, each retried by itself."""
        for offset in range(start, stop, size):
            yield self.read(offset, min(size, stop - offset))

    def write(self, chunks: Callable[[], Iterable[Any]]) -> Stat:
        """Write the buffers of `chunks()` as one file, which appears whole or not at all."""
        self.retry("write", lambda: self._write_local(chunks) if self.remote is None else self._upload(chunks))
        stat = self.stat()
        if stat is None:
            raise StorageError(f"{self}: it vanished as soon as it was written. Stop whatever deletes it.")
        return stat

    def write_bytes(self, data: Any) -> Stat:
        return self.write(lambda: [data])

    def _write_local(self, chunks: Callable[[], Iterable[Any]]) -> None:
        os.makedirs(self.parent.path, exist_ok=True)
        partial = (self.parent / f".{uuid.uuid4().hex}.partial").path
        try:
            with open(partial, "wb") as file:
                file.writelines(chunks())
            os.replace(partial, self.path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(partial)

    def _upload(self, chunks: Callable[[], Iterable[Any]]) -> None:
        remote = self.remote
        assert remote is not None
        # An object appears when its upload ends. Other file systems need a folder and a rename.
        atomic = remote.type_name in ("s3", "gcs")
        path = self.path if atomic else (self.parent / f".{uuid.uuid4().hex}.partial").path
        if not atomic:
            remote.create_dir(self.parent.path)
        with remote.open_output_stream(path, compression=None) as file:
            for chunk in chunks():
                file.write(chunk)
        if not atomic:
            remote.move(path, self.path)

    def delete(self) -> None:
        def action() -> None:
            with contextlib.suppress(FileNotFoundError):
                os.remove(self.path) if self.remote is None else self.remote.delete_file(self.path)

        self.retry("write", action)

    def delete_folder(self) -> None:
        self.retry("write", lambda: (self.remote or pafs.LocalFileSystem()).delete_dir(self.path))


def local_stat(path: str) -> Stat | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return None if S_ISDIR(found.st_mode) else Stat(found.st_size, found.st_mtime_ns)


def _local_files(folder: str, recursive: bool) -> dict[str, Stat]:
    """pyarrow's own listing fails if another process renames or deletes an entry meanwhile."""
    found = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    stat = entry.stat(follow_symlinks=False)
                    found[entry.name] = Stat(stat.st_size, stat.st_mtime_ns)
            elif recursive:
                found |= {f"{entry.name}/{name}": inner for name, inner in _local_files(entry.path, True).items()}
    return found


def is_uri(path: Any) -> bool:
    return isinstance(path, str) and _URI.match(path) is not None


def resolve(path: str | os.PathLike[str], filesystem: Any = None) -> Location:
    """An absolute `Location`, which means the same after a worker changes its directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path must be a string or os.PathLike, not {type(path).__name__}")
    text = os.fspath(path)
    if not text:
        raise LoaderError('A path is empty. Pass "." for the current folder.')
    uri = _URI.match(text)
    if uri and uri[1] == "file":
        return Location(pafs.FileSystem.from_uri(text)[1])
    if uri is None and (filesystem is None or isinstance(filesystem, pafs.LocalFileSystem)):
        return Location(os.path.abspath(os.path.expanduser(text)))
    if filesystem is not None and not isinstance(filesystem, pafs.FileSystem):
        if not hasattr(filesystem, "protocol"):
            raise TypeError(f"filesystem must be from pyarrow.fs or fsspec, not {type(filesystem).__name__}")
        filesystem = pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))
    if uri is None:
        return Location(text.rstrip("/"), filesystem, filesystem.type_name, _endpoint(filesystem))
    scheme, login, rest = uri.groups()
    inner, *query = _URI_OPTIONS.split(rest, maxsplit=1)
    if filesystem is None:
        # Only the bucket goes to pyarrow, which would refuse spaces in the rest and misread a glob.
        root, _, below = inner.partition("/")
        try:
            filesystem, top = pafs.FileSystem.from_uri(
                f"{scheme}://{login + '@' if login else ''}{root}/{'?' + query[0] if query else ''}"
            )
        except (pa.ArrowException, OSError, ImportError, ValueError) as error:
            # pyarrow's message repeats the URI, and with it any password.
            raise LoaderError(
                f"{scheme}://{inner}: pyarrow cannot open this URI ({type(error).__name__}). Check its "
                "scheme, bucket and options, percent-encode a password, or pass filesystem=."
            ) from None
        inner = posixpath.join(top, below)
        filesystem = _with_keys_from_environment(filesystem)
    return Location(inner.rstrip("/"), filesystem, scheme, _endpoint(filesystem))


def resolve_output(path: str | os.PathLike[str], filesystem: Any) -> Location:
    """As `resolve`, for a place that we write to: a path with no scheme is on the local disk."""
    return resolve(path, filesystem if is_uri(path) else None)


def _s3_settings(filesystem: pafs.FileSystem) -> dict[str, Any]:
    return dict(filesystem.__reduce__()[1][0]) if filesystem.type_name == "s3" else {}


def _endpoint(filesystem: pafs.FileSystem) -> str:
    """What tells apart two file systems that have the same paths."""
    return str(_s3_settings(filesystem).get("endpoint_override") or getattr(filesystem, "base_path", ""))


def _with_keys_from_environment(filesystem: pafs.FileSystem) -> pafs.FileSystem:
    """The workers of a running cluster do not see our environment, so the keys travel with the object."""
    settings = _s3_settings(filesystem)
    key, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
    if not settings or settings.get("access_key") or settings.get("anonymous") or not (key and secret):
        return filesystem
    settings.update(access_key=key, secret_key=secret, session_token=os.environ.get("AWS_SESSION_TOKEN"))
    if not settings.get("endpoint_override"):
        settings["endpoint_override"] = os.environ.get("AWS_ENDPOINT_URL_S3", os.environ.get("AWS_ENDPOINT_URL"))
    return pafs.S3FileSystem(**settings)
