"""The named arrays of a shard: .pt, .npz or .safetensors. They are mapped, so a shard may be larger than memory."""

from __future__ import annotations

import contextlib
import functools
import json
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import Column, carrier
from raydata_loaders.errors import BadData
from raydata_loaders.files.listing import File
from raydata_loaders.files.maps import map_local
from raydata_loaders.files.parsers import parsing
from raydata_loaders.files.stage import local_copy
from raydata_loaders.formats.numpy_files import NumpyArray, open_numpy
from raydata_loaders.formats.torch_files import TorchFile, as_column
from raydata_loaders.options import Limits

EXTENSIONS = (".pt", ".pth", ".npz", ".safetensors")
REBUILD = "Rebuild the shard"

_SAFETENSORS = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_SAFETENSORS |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_SAFETENSORS |= {f"{u or 'I'}{bits}": f"{u.lower()}int{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)}


class Tensor(NamedTuple):
    """`offset()` is where its values lie in the file, if they do so plainly and in C order."""

    column: Column
    offset: Callable[[], int | None] = lambda: None

    @property
    def strings(self) -> bool:
        return self.column.values.dtype.kind in "OU"


# Each is opened only if it is wanted, so that a shard may hold other things too.
Tensors = Mapping[str, Callable[[], Tensor]]


def _torch(path: str, file: File, limits: Limits) -> Tensors:
    shard = TorchFile(path, limits, file)
    if (
        not isinstance(shard.value, Mapping)
        or not shard.value
        or not all(isinstance(name, str) for name in shard.value)
    ):
        raise BadData(f"it holds {type(shard.value).__name__}, not a dict of named tensors", REBUILD)

    def tensor(name: str) -> Tensor:
        value = shard.value[name]
        if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
            return Tensor(Column.of(np.array(value, object)))
        column = as_column(value, name, file)
        return Tensor(column, functools.cache(lambda: shard.offset_of(column.values)))

    return {name: functools.partial(tensor, name) for name in shard.value}


def _safetensors(path: str) -> Tensors:
    data = map_local(path)
    start = 8 + struct.unpack_from("<Q", data.data)[0]
    header = json.loads(data[8 : min(start, 100 << 20)].tobytes())

    def tensor(name: str, about: Any) -> Tensor:
        if (dtype := _SAFETENSORS.get(about["dtype"])) is None:
            raise BadData(f"{name} has the dtype {about['dtype']}, which NumPy cannot hold", "Save it as float16")
        first, stop = (start + offset for offset in about["data_offsets"])
        if not start <= first <= stop <= len(data):
            raise ValueError(f"{name} lies past its end")
        return Tensor(Column.of(data[first:stop].view(carrier(dtype)).reshape(about["shape"]), dtype), lambda: first)

    return {name: functools.partial(tensor, name, header[name]) for name in header if name != "__metadata__"}


def _of_numpy(name: str, array: NumpyArray) -> Tensor:
    if (dtype := array.header.dtype).kind not in "biufcU":
        problem = f"{name} holds {dtype}, not numbers or strings"
        raise BadData(problem, "Save a plain array, or leave it out with columns=")
    return Tensor(Column.of(array.read()), lambda: array.offset)


@contextlib.contextmanager
def open_tensors(file: File, limits: Limits, suffix: str | None = None) -> Iterator[Tensors]:
    """`suffix` overrules the file's own."""
    suffix = suffix or file.suffix
    parser = functools.partial(parsing, f"a {suffix} file", REBUILD, file)
    with local_copy(file) as path, contextlib.ExitStack() as stack:
        with parser():
            if suffix == ".npz":
                arrays = stack.enter_context(open_numpy(path, suffix, limits))
                tensors: Tensors = {name: functools.partial(_of_numpy, name, arrays[name]) for name in arrays}
            else:
                tensors = _safetensors(path) if suffix == ".safetensors" else _torch(path, file, limits)
        yield {name: parser()(read) for name, read in tensors.items()}


def count_rows(tensors: Mapping[str, Tensor]) -> int:
    """The number of rows, which must be the same in all of them."""
    rows: dict[str, int] = {}
    for name, tensor in tensors.items():
        if tensor.strings and tensor.column.values.ndim > 1:
            raise BadData(f"{name} has several strings in a row", "Leave it out with columns=")
        if not tensor.column.values.ndim:
            raise BadData(f"{name} is a single number, with no rows", REBUILD)
        rows[name], first = len(tensor.column.values), next(iter(tensors))
        if rows[name] != rows[first]:
            raise BadData(f"{name} has {rows[name]:,} rows but {first} has {rows[first]:,}", REBUILD)
    return max(rows.values(), default=0)
