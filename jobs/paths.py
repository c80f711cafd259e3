"""The jobs' own small files, at a path or a URI."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import urllib.parse
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.fs as pafs

import raydata_loaders as rl


def shown(path: str) -> str:
    """A URI without its password, or an absolute path."""
    return re.sub(r"(?<=://).*@", "", path) if "://" in path else os.path.abspath(os.path.expanduser(path))


def join(folder: str, name: str) -> str:
    """A URI keeps its options at its end."""
    if "://" not in folder:
        return os.path.join(folder, name)
    top, *options = folder.partition("?")
    return "".join([posixpath.join(top, urllib.parse.quote(name)), *options])


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[pafs.FileSystem, str]]:
    """The file system, and the path within it."""
    try:
        yield pafs.FileSystem.from_uri(path) if "://" in path else (pafs.LocalFileSystem(), shown(path))
    except (OSError, pa.ArrowException) as error:
        reason = str(error).replace(path, shown(path)).rstrip(".")
        raise rl.LoaderError(f"{shown(path)}: {reason}. Check the path and your access to it.") from None


def exists(path: str) -> bool:
    with opened(path) as (filesystem, inner):
        return filesystem.get_file_info(inner).type != pafs.FileType.NotFound


def read(path: str) -> bytes:
    with opened(path) as (filesystem, inner), filesystem.open_input_file(inner) as file:
        return file.read()


def write(path: str, data: bytes) -> None:
    with opened(path) as (filesystem, inner):
        if isinstance(filesystem, pafs.LocalFileSystem):
            filesystem.create_dir(posixpath.dirname(inner))
        with filesystem.open_output_stream(inner, compression=None) as file:
            file.write(data)


def delete(path: str) -> None:
    with opened(path) as (filesystem, inner):
        filesystem.delete_file(inner)


def check_output(path: str) -> None:
    """Under `ray job submit`, a relative path leads into a copy of the working directory."""
    if "://" not in path and "/runtime_resources/working_dir_files/" in os.path.realpath(shown(path)):
        raise rl.LoaderError(
            f"{shown(path)}: this is in Ray's copy of the job's working directory, which other nodes do not see and "
            "which Ray deletes. Pass an absolute path that all nodes share, or a URI."
        )
