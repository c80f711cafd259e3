"""Sorted ids that take 4 bytes each in their file, and are int64 to whoever asks for some."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import numpy as np

from raydata_loaders.index.array_file import Arrays


def dtype_below(limit: int) -> str:
    """For ids up to `limit`."""
    return "uint32" if limit < 1 << 32 else "int64"


class _Widened:
    def __init__(self, narrow: np.ndarray) -> None:
        self._narrow = narrow

    def __len__(self) -> int:
        return len(self._narrow)

    def __getitem__(self, at: Any) -> Any:
        return self._narrow[at].astype(np.int64)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._narrow).astype(dtype or np.int64)

    def searchsorted(self, values: Any, side: Literal["left", "right"] = "left", sorter: None = None) -> Any:
        """NumPy would first widen all of them."""
        return self._narrow.searchsorted(np.asarray(values).astype(self._narrow.dtype), side)


class NarrowIds(Arrays):
    """Its array `ids` can be indexed and searched."""

    @classmethod
    def of(cls, arrays: Arrays) -> NarrowIds:
        return cls(**{field.name: getattr(arrays, field.name) for field in dataclasses.fields(arrays)})

    def open(self) -> dict[str, Any]:
        found = super().open()
        return {**found, "ids": _Widened(found["ids"])}
