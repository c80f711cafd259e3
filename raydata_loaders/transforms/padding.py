"""Rows of different lengths, to and from rectangles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydata_loaders.columns import bounds


class Rectangles(NamedTuple):
    """Many batches end to end, each padded to its own longest row."""

    widths: np.ndarray  # [batches]
    starts: np.ndarray  # [rows + 1]: where each row begins, and the total

    @classmethod
    def around(cls, lengths: np.ndarray, sizes: np.ndarray) -> Rectangles:
        widths = np.maximum.reduceat(lengths, bounds(sizes)[:-1]).astype(np.int64)
        return cls(widths, bounds(np.repeat(widths, sizes)))

    def shapes(self, sizes: np.ndarray, *inner: int) -> list[tuple[int, ...]]:
        return [(rows, width, *inner) for rows, width in zip(sizes.tolist(), self.widths.tolist(), strict=True)]


def ragged(rows: Sequence[np.ndarray]) -> np.ndarray:
    """An object array `[N]` of arrays. `np.array` would stack them whenever their shapes happen to match."""
    out = np.empty(len(rows), object)
    for at, row in enumerate(rows):
        out[at] = row
    return out


def pad(rows: Sequence[np.ndarray], value: float = 0) -> np.ndarray:
    """Stack `rows`, padding the end of every axis to the largest."""
    out = np.full((len(rows), *np.max([row.shape for row in rows], axis=0)), value, rows[0].dtype)
    for target, row in zip(out, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row
    return out
