"""Reading `torch.save` files as NumPy arrays, without running code from them."""

from __future__ import annotations

import pickle
import re
import warnings
import zipfile
from typing import Any

import numpy as np

from raydata_loaders.arrays import Column, carrier
from raydata_loaders.errors import BadData
from raydata_loaders.files.listing import File
from raydata_loaders.files.maps import map_local
from raydata_loaders.files.parsers import parsing
from raydata_loaders.formats.numpy_files import member_bytes, member_start
from raydata_loaders.options import Limits


def _numpy_globals() -> list[Any]:
    """What pickled numeric arrays refer to, under the names of both NumPy 1 and 2."""
    builders = {"_reconstruct": np.zeros(1).__reduce__()[0], "scalar": np.float32(0).__reduce__()[0]}
    named = [(fn, f"numpy.{core}.multiarray.{name}") for name, fn in builders.items() for core in ("core", "_core")]
    return [*named, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDUS"}]


def _is_utf8(path: str) -> bool:
    return path.encode(errors="replace").decode() == path


class TorchFile:
    """A local .pt file. In the zip format its tensors are memory-mapped and its checksums verified.

    `file` is the input that it is a copy of, for messages.
    """

    def __init__(self, path: str, limits: Limits, file: File | None = None) -> None:
        import torch

        self._records: list[tuple[int, np.ndarray]] = []  # the offset and the bytes of each
        with parsing("a file from torch.save", "Save it again", file), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._data = map_local(path)
            zipped = self._data[:4].tobytes() == b"PK\x03\x04"
            mappable = zipped and self._check_zip(path, limits) and _is_utf8(path)  # torch maps no other path.
            try:
                # Leaving the context removes what it was given, also if the user had allowed that before.
                allowed = torch.serialization.get_safe_globals()
                with torch.serialization.safe_globals([each for each in _numpy_globals() if each not in allowed]):
                    self.value = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
            except pickle.UnpicklingError as error:
                name = re.search(r"GLOBAL (\S+)", str(error))
                if "Unsupported operand 149" in str(error):  # the first opcode of protocols 4 and 5
                    raise BadData(
                        "it was saved with a pickle_protocol that torch cannot load safely", "Save it with the default"
                    ) from None
                if name is None:
                    raise ValueError("it is not a pickle of tensors") from None
                raise BadData(
                    f"it holds a Python object ({name[1]}), and loading that could run code",
                    "Save only tensors, NumPy arrays and lists of them",
                ) from None

    def _check_zip(self, path: str, limits: Limits) -> bool:
        """torch does not look at the checksums. Returns whether all records are uncompressed."""
        with zipfile.ZipFile(path) as archive:
            records = archive.infolist()
            limits.check("decompressed_bytes", sum(record.file_size for record in records), "its decompressed size")
            if any(record.compress_type != zipfile.ZIP_STORED for record in records):
                if name := archive.testzip():
                    raise ValueError(f"the checksum of {name} is wrong")
                return False
        self._records = [(member_start(self._data, each), member_bytes(self._data, each)) for each in records]
        return True

    def offset_of(self, values: np.ndarray) -> int | None:
        """Where the file holds exactly the bytes of `values`, if it has them as one record."""
        if not values.flags.c_contiguous:
            return None
        wanted, step = values.reshape(-1).view(np.uint8), 1 << 20
        for start, there in self._records:
            if len(there) == len(wanted) and all(
                np.array_equal(there[at : at + step], wanted[at : at + step]) for at in range(0, len(there), step)
            ):
                return start
        return None


def as_column(value: Any, name: str, file: File | None = None) -> Column:
    """A tensor, a numeric array, or a list of them or of numbers, as one array."""
    import torch

    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor | np.ndarray):
        rows = [as_column(row, name, file) for row in value]
        if len({(row.values.shape, row.coding) for row in rows}) > 1:
            raise BadData(f"the items of {name} differ in shape or dtype", "Rebuild the file")
        return Column(np.stack([row.values for row in rows]), rows[0].coding)
    with parsing(f"a file with numbers in {name}", "Rebuild the file", file):
        if isinstance(value, list | tuple):
            value = torch.tensor(value)
        if isinstance(value, torch.Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            tensor = value.detach().to_dense().resolve_conj()
            return Column.of((tensor.view(torch.int16) if dtype == "bfloat16" else tensor).numpy(), dtype)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
        raise BadData(f"{name} is {type(value).__name__}, not a tensor or an array of numbers", "Rebuild the file")
    return Column.of(value.astype(carrier(value.dtype.name), copy=False))
