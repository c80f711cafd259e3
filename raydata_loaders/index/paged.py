"""An array in a remote file, of which only the pages in use are fetched."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from raydata_loaders.files.pages import Extent

FENCE_EVERY = 512  # values: a page of int64

_BATCH_IDS = range(2, 1 << 16)  # One id is a probe, and more than these are a pass over the data.
_SEARCHED_AT_ONCE = 1 << 12


class Paged(NDArrayOperatorsMixin):
    """It stands in for a read-only `ndarray`. Indexing and `searchsorted` read only what they need. Anything else gives
    the right result too, and fetches all of it.

    A sorted array has `fences`: every 512th value.
    The arrays in a `family` are read by the same ids, so a miss in one fetches the pages of all that have been in use.
    """

    def __init__(
        self,
        extent: Extent,
        dtype: str,
        shape: tuple[int, ...],
        fences: np.ndarray | Paged | None,
        family: dict[Extent, int],
    ) -> None:
        self.dtype = np.dtype(dtype)
        self.shape = shape
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize
        self._extent = extent
        self._row_bytes = self.nbytes // shape[0]
        self._fences = fences
        self._family = family
        self._whole: np.ndarray | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def _span(self, start: int, stop: int) -> np.ndarray:
        if stop <= start:
            return np.empty((0, *self.shape[1:]), self.dtype)
        data = self._extent.span(start * self._row_bytes, stop * self._row_bytes)
        return data.view(self.dtype).reshape(-1, *self.shape[1:])

    def _rows(self, ids: np.ndarray) -> np.ndarray:
        flat = ids.reshape(-1).astype(np.int64, copy=False)
        if not len(flat):
            return np.empty((*ids.shape, *self.shape[1:]), self.dtype)
        least = flat.min()
        if least < -len(self) or flat.max() >= len(self):
            raise IndexError(f"an index is out of bounds for an array of {len(self)} rows")
        flat = flat % len(self) if least < 0 else flat

        def also() -> list[tuple[Extent, np.ndarray, int]]:
            others = list(self._family.items()) if len(flat) in _BATCH_IDS else []
            return [(extent, flat * width, width) for extent, width in others if extent is not self._extent]

        if len(flat) in _BATCH_IDS:
            self._family[self._extent] = self._row_bytes
        data = self._extent.rows(flat * self._row_bytes, self._row_bytes, also)
        return data.view(self.dtype).reshape((*ids.shape, *self.shape[1:]))

    def __getitem__(self, at: Any) -> Any:
        if (data := self._extent.mapped()) is not None:
            return np.ndarray(self.shape, self.dtype, data)[at]
        if isinstance(at, slice):
            chosen = range(len(self))[at]
            if chosen.step == 1:
                return self._span(chosen.start, chosen.stop)
            return self._rows(np.arange(chosen.start, chosen.stop, chosen.step))
        if isinstance(at, numbers.Integral | list | np.ndarray) and (ids := np.asarray(at)).dtype.kind in "iu":
            return self._rows(ids)[()]
        return np.asarray(self)[at]

    def searchsorted(self, values: Any, side: Literal["left", "right"] = "left", sorter: None = None) -> Any:
        if self._fences is None or sorter is not None:
            return np.asarray(self).searchsorted(values, side, sorter)
        flat = np.reshape(values, -1)
        stretches = np.maximum(self._fences.searchsorted(flat, side) - 1, 0)
        found = np.empty(len(flat), np.int64)
        for start in range(0, len(flat), _SEARCHED_AT_ONCE):
            some = slice(start, start + _SEARCHED_AT_ONCE)
            found[some] = self._bisect(flat[some], stretches[some] * FENCE_EVERY, side)
        return found.reshape(np.shape(values))[()]

    def _bisect(self, values: np.ndarray, firsts: np.ndarray, side: Literal["left", "right"]) -> np.ndarray:
        """Each value belongs after its entry of `firsts`, and no later than the next fence."""
        starts, which = np.unique(firsts, return_inverse=True)
        near = self._extent.rows(starts * self._row_bytes, FENCE_EVERY * self._row_bytes).view(self.dtype).reshape(-1)
        beyond = max(0, int(starts[-1]) + FENCE_EVERY - len(self))  # The rest of the last page is no part of the array.
        return firsts + near[: len(near) - beyond].searchsorted(values, side) - which * FENCE_EVERY

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = self._span(0, len(self)) if self._whole is None else self._whole
        self._whole = whole if whole.flags.writeable else None  # A map costs nothing to ask for again.
        return whole.astype(dtype or self.dtype, copy=bool(copy))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        plain = [np.asarray(value) if isinstance(value, Paged) else value for value in inputs]
        return getattr(ufunc, method)(*plain, **keywords)

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)
