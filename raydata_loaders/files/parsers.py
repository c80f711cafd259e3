"""Handing a file to another library's parser, and telling bad data from failed I/O."""

from __future__ import annotations

import contextlib
import errno
import re
from collections.abc import Iterator

from raydata_loaders.errors import BadData, LoaderError, StorageError
from raydata_loaders.files.listing import File

# How torch, HDF5, zlib, zstd, C++ and the loader of shared libraries say it, with no `MemoryError`.
_NO_MEMORY = re.compile(
    r"(can't|cannot|unable to) allocate|allocation (failed|error)|(not enough|out of|insufficient) memory"
    r"|bad_alloc|Error -4 while|failed to map segment",
    re.IGNORECASE,
)


@contextlib.contextmanager
def parsing(what: str, fix: str = "Replace the file", file: File | None = None) -> Iterator[None]:
    """Turn whatever a parser raises into `BadData`, except for real I/O errors and a lack of memory.

    Those say nothing about the file, so they must be neither skipped nor cached. `file` is named in them.
    """
    try:
        yield
    except LoaderError:
        raise
    except Exception as error:
        # Parsers raise OSError for damaged contents too: with no errno, or from a seek to nowhere.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        detail = (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise StorageError(
                f"{f'{file.location}: t' if file else 'T'}here was too little memory to read {what} ({detail}). "
                'Free some, or reserve it with ray_remote_args={"memory": ...}. If the amount is absurd, the file '
                "is damaged: replace it."
            ) from error
        raise BadData(f"it is damaged, or not {what} ({detail})", fix) from error


def refuse_stand_ins(file: File) -> None:
    """Refuse what looks like a file and holds no data."""
    if file.size < 0:
        raise BadData("it is a link to nothing", "Restore its target or remove it")
    if 100 < file.size < 200 and file.location.read(0, 40).startswith(b"version https://git-lfs"):
        raise BadData("it is a Git LFS pointer, not the data", "Run `git lfs pull`")
