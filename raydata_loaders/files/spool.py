"""An array that grows in a temporary file, for more values than memory holds."""

from __future__ import annotations

import tempfile
import weakref

import numpy as np

from raydata_loaders.errors import StorageError


class Spool:
    """It takes all of its values first, and then gives slices of them."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.shape = (0,)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, values: np.ndarray) -> None:
        try:
            self._file.write(values.astype(self.dtype, casting="safe", copy=False).data)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"{tempfile.gettempdir()}: cannot write a temporary file there ({error}). Set TMPDIR to a larger disk."
            ) from error
        self.shape = (self.shape[0] + len(values),)

    def __getitem__(self, part: slice) -> np.ndarray:
        self._file.seek(part.start * self.dtype.itemsize)
        return np.frombuffer(self._file.read((part.stop - part.start) * self.dtype.itemsize), self.dtype)
