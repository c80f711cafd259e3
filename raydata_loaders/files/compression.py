"""Compressed files. The first bytes say how one is packed, whatever its name."""

from __future__ import annotations

import gzip
import lzma
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from raydata_loaders.files.listing import File
from raydata_loaders.files.parsers import parsing
from raydata_loaders.files.streams import open_binary
from raydata_loaders.options import Limits

ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
_ANY_RATIO_BYTES = 128 << 20  # So much does no harm, however small it was packed.
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a frame to skip.
    "lz4": rb"\x04\x22\x4d\x18",
}


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), None)


def _open(stream: BinaryIO, codec: str) -> Any:
    # pyarrow has no xz, and it refuses the zeros that gzip allows at the end of a file.
    if codec in ("gzip", "xz"):
        return (gzip if codec == "gzip" else lzma).open(stream)
    return pa.CompressedInputStream(stream, codec)


def unpacked(file: File, codec: str, size: int, limits: Limits) -> Iterator[bytes]:
    """What `file` unpacks to, in blocks of up to `size` bytes."""
    total = 0
    with (
        open_binary(file) as raw,
        parsing(f"whole {codec} data", "Replace the file", file),
        _open(raw, codec) as stream,
    ):
        while block := stream.read(size):
            total += len(block)
            limits.check("decompressed_bytes", total, "its decompressed size")
            if total > _ANY_RATIO_BYTES:
                limits.check("compression_ratio", total / raw.tell(), "the factor by which it unpacks")
            yield block
