"""Files of token ids: bare ones, `.npy`, those with llm.c's header, and Megatron's `.bin` with its `.idx`."""

from __future__ import annotations

import io
import math
import struct
from typing import NamedTuple

import numpy as np

from raydata_loaders.errors import BadData
from raydata_loaders.files import compression
from raydata_loaders.files.listing import File
from raydata_loaders.files.parsers import parsing
from raydata_loaders.formats.numpy_files import Header

EXTENSIONS = (".bin", ".npy")

_LLM_C = {20240520: "uint16", 20240801: "uint32"}  # by the first of the header's 256 int32s; the third is the count
_LLM_C_BYTES = 1024
_MEGATRON = struct.Struct("<9sQBQQ")  # the magic word, a version, the dtype's code, sequences, and documents + 1
_MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_ONE_RUN = "Restore the .bin and the .idx from one run of Megatron's preprocessing"


class NoDtype(BadData):
    pass


class TokenFile(NamedTuple):
    """`count` ids from the byte `offset` on. In an array of two axes, each `width` ids are a row."""

    file: File
    kind: str  # "bare", "npy", "llm.c" or "megatron"
    dtype: str
    offset: int
    count: int  # type: ignore[assignment]
    width: int = 0
    eos_first: bool = False  # whether an end token belongs to the document after it

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def first_from(self, byte: int) -> int:
        """The number of the first id that begins at `byte` or later."""
        return min(self.count, max(0, -(-(byte - self.offset) // self.itemsize)))

    def read(self, start: int, stop: int) -> np.ndarray:
        size = (min(stop, self.count) - start) * self.itemsize
        return np.frombuffer(self.file.location.read(self.offset + start * self.itemsize, size), self.dtype)


def _npy(file: File, head: bytes) -> TokenFile:
    with parsing("a .npy file", file=file):
        shape, by_column, dtype, offset = Header.read(io.BytesIO(head))
    if dtype.kind not in "iu" or not dtype.isnative or len(shape) not in (1, 2) or (by_column and len(shape) > 1):
        raise BadData(
            f"it holds {dtype} {list(shape)}{' in Fortran order' * by_column}, not token ids",
            "Save little-endian integers in C order, as [tokens] or [documents, tokens]",
        )
    return TokenFile(file, "npy", dtype.name, offset, math.prod(shape), shape[1] if len(shape) > 1 else 0)


def open_tokens(file: File, dtype: str | None) -> TokenFile:
    """A file with no `.idx`. Its first bytes say whether it has a header, whatever its name."""
    if file.name.lower().endswith((*compression.ENDINGS, ".zip")):
        raise BadData("it is compressed, and token files are read in place", "Unpack it")
    head = file.location.read(0, 4096)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        found = _npy(file, head)
    elif len(head) >= 12 and (fields := struct.unpack_from("<3i", head))[0] in _LLM_C:
        found = TokenFile(file, "llm.c", _LLM_C[fields[0]], _LLM_C_BYTES, fields[2])
    elif dtype is None:
        raise NoDtype(
            "it has no header, and no .idx beside it, to say how wide its ids are",
            'Name their type with dtype=, such as dtype="uint16"',
        )
    else:
        count, spare = divmod(file.size, np.dtype(dtype).itemsize)
        if spare:
            problem = f"its {file.size:,} bytes are no whole number of {dtype} ids"
            raise BadData(problem, "Check dtype=, and that the file was copied whole")
        return TokenFile(file, "bare", dtype, 0, count)
    if (size := found.offset + found.count * found.itemsize) != file.size:
        raise BadData(f"its header promises {size:,} bytes, but it has {file.size:,}")
    return _agreed(found, dtype)


def _agreed(found: TokenFile, dtype: str | None) -> TokenFile:
    if dtype not in (None, found.dtype):
        raise BadData(f"it says itself that its ids are {found.dtype}, not {dtype}", "Drop dtype=")
    return found


class MegatronIndex:
    """After its header come each sequence's length, each one's byte offset, and each document's first sequence."""

    def __init__(self, file: File, index: File, dtype: str | None) -> None:
        self._index, head = index, index.location.read(0, _MEGATRON.size)
        magic, version, code, self._sequences, edges = _MEGATRON.unpack(head.ljust(_MEGATRON.size, b"\0"))
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
            raise BadData(f"{index.name} is not a Megatron index of token ids", "Restore it, or move it away")
        # GPT-NeoX merges indexes without listing their documents. Each sequence is then one.
        self._lists_documents = edges > 1 or not self._sequences
        self.documents = edges - 1 if self._lists_documents else self._sequences
        if not edges or index.size < _MEGATRON.size + 12 * self._sequences + 8 * edges:
            raise BadData(f"{index.name} is cut short", _ONE_RUN)
        count, spare = divmod(file.size, np.dtype(_MEGATRON_DTYPES[code]).itemsize)
        self.tokens = _agreed(TokenFile(file, "megatron", _MEGATRON_DTYPES[code], 0, count), dtype)
        if spare:
            raise self._disagrees(f"{file.size:,} bytes are no whole number of {self.tokens.dtype} ids")

    def _disagrees(self, how: str) -> BadData:
        return BadData(f"{self._index.name} disagrees with it: {how}", _ONE_RUN)

    def _array(self, offset: int, dtype: str, start: int, stop: int) -> np.ndarray:
        size = np.dtype(dtype).itemsize
        data = self._index.location.read(_MEGATRON.size + offset + start * size, (stop - start) * size)
        return np.frombuffer(data, dtype).astype(np.int64)

    def edges(self, start: int, stop: int) -> np.ndarray:
        """Where those documents begin among the ids, and where the last ends: `[stop - start + 1]` int64."""
        total, itemsize = self._sequences, self.tokens.itemsize
        firsts = np.arange(start, stop + 1)
        if self._lists_documents:
            firsts = self._array(12 * total, "int64", start, stop + 1)
        low, high = int(firsts[0]), int(firsts[-1])
        covers = (start > 0 or low == 0) and (stop < self.documents or high == total)
        if not (covers and 0 <= low <= high <= total) or (np.diff(firsts) < 0).any():
            raise self._disagrees(f"its documents do not cover its {total:,} sequences in order")
        lengths, offsets = (
            self._array(0, "int32", low, high),
            self._array(4 * total, "int64", low, min(high + 1, total)),
        )
        if high == total:
            offsets = np.append(offsets, self.tokens.file.size)
            if len(lengths) and (end := offsets[-2] + lengths[-1] * itemsize) != offsets[-1]:
                raise self._disagrees(f"it describes {end:,} bytes, and there are {offsets[-1]:,}")
        inside = 0 <= offsets[0] <= offsets[-1] <= self.tokens.file.size and (low > 0 or offsets[0] == 0)
        if not inside or (lengths < 0).any() or (np.diff(offsets) != lengths * itemsize).any():
            raise self._disagrees(f"its sequences do not lie end to end in the {self.tokens.file.size:,} bytes")
        return offsets[firsts - low] // itemsize
