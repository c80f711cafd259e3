"""The arrays of .npy and .npz files. Large ones are mapped, so a file may be larger than memory."""

from __future__ import annotations

import contextlib
import functools
import math
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import IO, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from raydata_loaders.files.maps import map_local
from raydata_loaders.options import Limits

_SMALL_BYTES = 1 << 20  # A compressed member up to this size is unpacked in memory, and a larger one to the disk.
_KEPT_MEMBERS = 1024  # There may be one for each trial, and a process can have only so many maps.


class Header(NamedTuple):
    """That of a .npy file. `size` is its own length in bytes, after which the values begin."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    size: int

    @classmethod
    def read(cls, stream: IO[bytes]) -> Header:
        npy = np.lib.format
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        return cls(*read(stream), stream.tell())


class NumpyArray(NamedTuple):
    """An array that has not been read yet. `start` is where its header lies in the file, unless it is compressed."""

    header: Header
    read_bytes: Callable[[], np.ndarray]
    start: int | None

    @property
    def offset(self) -> int | None:
        """Where its values lie in the file, if they do so plainly and in C order."""
        plain = self.header.dtype.isnative and not self.header.fortran
        return self.start + self.header.size if plain and self.start is not None else None

    def read(self, at: tuple[slice, ...] | EllipsisType = ...) -> np.ndarray:
        shape, fortran, dtype, skip = self.header
        size = math.prod(shape) * dtype.itemsize
        data = self.read_bytes()[skip : skip + size]
        if len(data) != size:
            raise ValueError(f"an array has {len(data):,} of its {size:,} bytes")
        return data.view(dtype).reshape(shape, order="F" if fortran else "C")[at]


def member_start(archive: np.ndarray, member: zipfile.ZipInfo) -> int:
    """Where a member's data begins in the bytes of a zip file. `zipfile` does not tell."""
    return member.header_offset + 30 + sum(struct.unpack_from("<HH", archive.data, member.header_offset + 26))


def member_bytes(archive: np.ndarray, member: zipfile.ZipInfo) -> np.ndarray:
    """Those of an uncompressed member, checked. torch can be told to write no checksums, and then leaves them 0."""
    data = archive[member_start(archive, member) :][: member.file_size]
    if member.CRC and crc32(data.data) != member.CRC:
        raise ValueError(f"the checksum of {member.filename} is wrong")
    return data


def _members(archive: zipfile.ZipFile, data: np.ndarray) -> Iterator[tuple[str, NumpyArray]]:
    @functools.lru_cache(_KEPT_MEMBERS)
    def mapped(member: zipfile.ZipInfo) -> np.ndarray:
        if member.compress_type == zipfile.ZIP_STORED:
            return member_bytes(data, member)
        with archive.open(member) as stream, tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.flush()
            return map_local(copy.name)

    def in_memory(member: zipfile.ZipInfo) -> np.ndarray:
        return np.frombuffer(archive.read(member), np.uint8)

    for member in archive.infolist():
        with archive.open(member) as stream:
            if not member.filename.endswith(".npy") and stream.read(6) != np.lib.format.MAGIC_PREFIX:
                continue
            stream.seek(0)
            header = Header.read(stream)
        start = member_start(data, member) if member.compress_type == zipfile.ZIP_STORED else None
        read = in_memory if start is None and member.file_size <= _SMALL_BYTES else mapped
        yield member.filename.removesuffix(".npy"), NumpyArray(header, functools.partial(read, member), start)


@contextlib.contextmanager
def open_numpy(path: str, suffix: str, limits: Limits) -> Iterator[dict[str, NumpyArray]]:
    """The arrays of a local file, by name. That of a .npy file is called "". Use it inside `parsing`."""
    data = map_local(path)
    with open(path, "rb") as stream:
        if suffix == ".npy":
            yield {"": NumpyArray(Header.read(stream), lambda: data, 0)}
            return
        archive = zipfile.ZipFile(stream)
        limits.check("decompressed_bytes", sum(each.file_size for each in archive.infolist()), "its decompressed size")
        yield dict(_members(archive, data))
