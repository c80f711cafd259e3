"""Shifting and scaling mels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_loaders.errors import LoaderError
from raydata_loaders.transforms.draws import column
from raydata_loaders.transforms.padding import ragged


class Normalize:
    """Replace `mel` by (mel + shift) / scale. Each is a number or one value a band, and may be left out."""

    def __init__(self, scale: Any = None, shift: Any = None) -> None:
        self.scale = np.asarray(1 if scale is None else scale, np.float32)
        self.shift = np.asarray(0 if shift is None else shift, np.float32)
        if not self.scale.all():
            raise LoaderError("scale=0 would divide by zero. Pass another scale, or None.")
        for name, value in (("scale", self.scale), ("shift", self.shift)):
            if value.ndim > 1 or not np.isfinite(value).all():
                raise LoaderError(f"{name} must be one finite number, or one for each mel band.")

    def _apply(self, mel: np.ndarray) -> np.ndarray:
        """In place. Doing nothing saves two passes over the frames."""
        if self.shift.any():
            mel += self.shift
        if (self.scale != 1).any():
            mel /= self.scale
        return mel

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        mels = column(batch, "mel")
        if mels.dtype == object:
            return {**batch, "mel": ragged([self._apply(mel.astype(np.float32)) for mel in mels])}
        return {**batch, "mel": self._apply(mels.astype(np.float32))}

    def inverse(self, mel: Any) -> Any:
        """mel * scale - shift, for an array or a tensor `[..., n_mels]`."""
        if hasattr(mel, "new_tensor"):
            return mel * mel.new_tensor(self.scale) - mel.new_tensor(self.shift)
        return mel * self.scale - self.shift
