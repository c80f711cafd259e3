"""A path on some file system, and the few things that the package does with one."""

from __future__ import annotations

import contextlib
import os
import posixpath
import random
import re
import time
import urllib.parse
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from stat import S_ISDIR
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from raydata_loaders.errors import LoaderError, StorageError
from raydata_loaders.files.buckets import objects_of
from raydata_loaders.files.objects import Changed, Objects, Stat
from raydata_loaders.files.outages import Unreachable, classifying, wait_out
from raydata_loaders.files.requests import gate
from raydata_loaders.keys import with_keys_from_environment

T = TypeVar("T")

SYSTEM_FOLDERS = {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
RETRY_SECONDS = (0.1, 0.3, 1.0, 3.0, 8.0)
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError)
_LASTING_ERRNO = (27, 28, 30, 122)  # file too large, disk full, read-only, quota
_jitter = random.SystemRandom()
_URI = re.compile(r"([A-Za-z][\w+.-]*)://(?:([^/@:]*:[^@]*)@)?(.*)", re.DOTALL)
_URI_OPTIONS = re.compile(r"\?(?=\w+=)")


@dataclass(frozen=True)
class Location:
    """A path. Its text never holds credentials: those stay inside `objects`, which is None for a local one.

    Reads of a remote file fail unless it is the `expected` version. They are served from `held`, a sorted list of
    (offset, buffer), where they can be. `copy` is a local path that has all of the file for now.
    """

    path: str
    objects: Objects | None = field(default=None, repr=False, compare=False)
    scheme: str = ""
    endpoint: str = ""
    expected: Stat | None = field(default=None, repr=False, compare=False)
    held: Sequence[tuple[int, Any]] = field(default=(), repr=False, compare=False)
    copy: str | None = field(default=None, repr=False, compare=False)

    @property
    def remote(self) -> pafs.FileSystem | None:
        return None if self.objects is None else self.objects.filesystem

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    def __truediv__(self, name: str) -> Location:
        return self.with_path(posixpath.join(self.path, name))

    def with_path(self, path: str) -> Location:
        return Location(path, self.objects, self.scheme, self.endpoint)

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
                wait = None if lasting else next(waits, None)
                if wait is None:
                    check = "has free space and is writable" if verb == "write" else "can be read"
                    raise StorageError(
                        f"{self}: cannot {verb} it ({error}). Check that it {check} from every node."
                    ) from error
                time.sleep(wait * _jitter.uniform(0.5, 1.5))

    def _ask(self, verb: str, request: Callable[[Objects], T], gated: bool = False) -> T:
        """As `retry`, for a request to the server. That is waited for if it is away."""
        objects = self.objects
        assert objects is not None

        def attempt() -> T:
            with gate() if gated else contextlib.nullcontext(), classifying(self.path):
                return request(objects.here())

        def failure(error: Exception) -> str:
            return f"{self}: cannot {verb} it ({error})."

        return self.retry(verb, lambda: wait_out(attempt, objects.server, objects.patience, failure))

    def gone(self) -> StorageError:
        return StorageError(
            f"{self}: the file was there for the scan, and is gone or not visible from this node. "
            "On several nodes, the data and cache_dir must be on shared storage. If it was deleted, "
            "make the loader again."
        )

    def changed(self) -> StorageError:
        return StorageError(f"{self}: the file changed after the scan. Make the loader again, which scans it anew.")

    def stat(self) -> Stat | None:
        """None if there is no such file."""
        if self.objects is None:
            return self.retry("read", lambda: local_stat(self.path))
        return self._ask("read", lambda objects: objects.stat(self.path))

    def is_folder(self) -> bool:
        if self.objects is None:
            return os.path.isdir(self.path)
        try:
            return self._ask("read", lambda objects: objects.is_folder(self.path))
        except StorageError as error:
            if is_refusal(error) and self.stat():  # A policy may let us get objects, and not list them.
                return False
            raise

    def files(self) -> dict[str, Stat]:
        """The files below this folder, by relative path. A missing folder has none."""
        if self.objects is None:
            return self.retry("read", lambda: _local_files(self.path))
        skip = len(posixpath.join(self.path, ""))
        found = self._ask("read", lambda objects: objects.files(self.path)).items()
        return {path[skip:]: stat for path, stat in found}

    def get(self, offset: int = 0, size: int | None = None) -> Any:
        """A buffer of up to `size` bytes from `offset` on, in one request. It is whole if a version is expected."""
        expected = self.expected
        if expected:
            size = max(0, min(expected.size - offset, expected.size if size is None else size))
        if size == 0:
            return b""

        def from_disk() -> bytes:
            with open(self.path, "rb") as file:
                left = max(0, os.fstat(file.fileno()).st_size - offset)
                file.seek(offset)
                data = file.read(min(left, left if size is None else size))
            if expected and len(data) != size:
                raise Changed
            return data

        def from_server(objects: Objects) -> Any:
            data = objects.get(self.path, offset, size, expected)
            if expected and len(data) != size:
                raise Unreachable(f"got {len(data):,} of {size:,} bytes")
            return data

        try:
            return self.retry("read", from_disk) if self.objects is None else self._ask("read", from_server, gated=True)
        except Changed:
            raise self.changed() from None
        except StorageError as error:
            if expected and isinstance(error.__cause__, FileNotFoundError):
                raise self.gone() from error.__cause__
            raise

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        parts: list[Any] = []
        size = self.expected.size if size is None and self.expected else size
        while size and (part := held_from(self.held, offset, size)):
            parts.append(part)
            offset, size = offset + len(part), size - len(part)
        return b"".join([*parts, self.get(offset, size)])

    def expecting(self, stat: Stat) -> Location:
        return replace(self, expected=stat) if stat.size >= 0 else self

    def blocks(self, start: int, stop: int, size: int = 8 << 20) -> Iterator[bytes]:
        """A range of the file in blocks, each retried by itself."""
        for offset in range(start, stop, size):
            yield self.read(offset, min(size, stop - offset))

    def write(self, chunks: Callable[[], Iterable[Any]]) -> Stat:
        """Write the buffers of `chunks()` as one file, which appears whole or not at all."""
        self._change(lambda remote: self._write_local(chunks) if self.objects is None else self._upload(remote, chunks))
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

    def _upload(self, remote: pafs.FileSystem, chunks: Callable[[], Iterable[Any]]) -> None:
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

    def _change(self, action: Callable[[pafs.FileSystem], None]) -> None:
        if self.objects is None:
            self.retry("write", lambda: action(pafs.LocalFileSystem()))
        else:
            self._ask("write", lambda objects: action(objects.filesystem))

    def move(self, target: Location) -> None:
        self._change(lambda filesystem: filesystem.move(self.path, target.path))

    def delete(self) -> None:
        def action(filesystem: pafs.FileSystem) -> None:
            with contextlib.suppress(FileNotFoundError):
                os.remove(self.path) if self.objects is None else filesystem.delete_file(self.path)

        self._change(action)

    def delete_folder(self) -> None:
        self._change(lambda filesystem: filesystem.delete_dir(self.path))


def held_from(parts: Iterable[tuple[int, Any]], offset: int, size: int) -> memoryview:
    """As many of those bytes of a file as one of its (offset, buffer) `parts` has, perhaps none."""
    for start, data in parts:
        if start <= offset < start + len(data):
            return memoryview(data).cast("B")[offset - start : offset - start + size]
    return memoryview(b"")


def is_refusal(error: StorageError) -> bool:
    return isinstance(error.__cause__, PermissionError)


def stat_of(found: os.stat_result) -> Stat:
    """Archives and images give all files one mtime, and nothing can set the ctime."""
    return Stat(found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def local_stat(path: str) -> Stat | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return None if S_ISDIR(found.st_mode) else stat_of(found)


def _local_files(folder: str) -> dict[str, Stat]:
    """pyarrow's own listing fails if another process renames or deletes an entry meanwhile."""
    found = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    found[entry.name] = stat_of(entry.stat(follow_symlinks=False))
            elif entry.name not in SYSTEM_FOLDERS:
                found |= {f"{entry.name}/{name}": inner for name, inner in _local_files(entry.path).items()}
    return found


def is_uri(path: Any) -> bool:
    return isinstance(path, str) and _URI.match(path) is not None


def normalized(path: str) -> str:
    """The absolute form of a local path. As for `open`, a `..` after a link leads up from the link's target."""
    folder = "/" if path.startswith("/") else os.getcwd()
    for name in path.split("/"):
        if name == "..":
            folder = os.path.dirname(os.path.realpath(folder) if os.path.islink(folder) else folder)
        elif name not in ("", "."):
            folder = os.path.join(folder, name)
    return folder


def _path_of_file_uri(uri: str) -> str:
    host, _, path = uri.removeprefix("file://").partition("/")
    if host not in ("", "localhost"):
        raise LoaderError(f"{uri}: this names the host {host!r}. Write file:///an/absolute/path, or a plain path.")
    return "/" + urllib.parse.unquote(path, errors="surrogateescape")


def resolve(path: str | os.PathLike[str], filesystem: Any = None) -> Location:
    """An absolute `Location`, which means the same after a worker changes its directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path must be a string or os.PathLike, not {type(path).__name__}")
    text = os.fspath(path)
    if not text:
        raise LoaderError('A path is empty. Pass "." for the current folder.')
    uri = _URI.match(text)
    if uri and uri[1] == "file":
        return Location(normalized(_path_of_file_uri(text)))
    if uri is None and (filesystem is None or isinstance(filesystem, pafs.LocalFileSystem)):
        return Location(normalized(os.path.expanduser(text)))
    if filesystem is not None and not isinstance(filesystem, pafs.FileSystem):
        if not hasattr(filesystem, "protocol"):
            raise TypeError(f"filesystem must be from pyarrow.fs or fsspec, not {type(filesystem).__name__}")
        filesystem = pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))
    if uri is None:
        return _remote(text, filesystem, filesystem.type_name)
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
        filesystem = with_keys_from_environment(filesystem)
    return _remote(inner, filesystem, scheme)


def _remote(path: str, filesystem: pafs.FileSystem, scheme: str) -> Location:
    objects = objects_of(filesystem)
    return Location(path.rstrip("/"), objects, scheme, objects.identity())


def refuse_scratch(out: Location) -> None:
    """Raise if `out` is in the copy that Ray makes of a job's working directory, where a relative path leads."""
    if out.remote is None and "/runtime_resources/working_dir_files/" in os.path.realpath(out.path):
        raise LoaderError(
            f"{out}: this is in Ray's copy of the job's working directory, which other nodes do not see and which Ray "
            "deletes. Pass an absolute path that all nodes share, or a URI."
        )


def resolve_output(path: str | os.PathLike[str], filesystem: Any) -> Location:
    """As `resolve`, for a place that we write to: a path with no scheme is on the local disk."""
    return resolve(path, filesystem if is_uri(path) else None)
