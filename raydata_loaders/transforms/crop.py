"""Random crops of mels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from raydata_loaders.options import check_int
from raydata_loaders.transforms.draws import Drawing, column


def draw_crops(frames: np.ndarray, len_crop: int, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first frame and the real length of each crop. It needs only the clips' lengths."""
    lengths = np.minimum(frames, len_crop).astype(np.int64)
    return (draws * (frames - lengths + 1)).astype(np.int64), lengths


def pad_with_minimum(crop: np.ndarray, length: int) -> None:
    """Fill `crop` `[T, n_mels]` past its `length` real frames with their minimum."""
    if length < len(crop):
        crop[length:] = crop[:length].min()


@dataclass(frozen=True)
class Crop(Drawing):
    """Crop each `mel` `[frames, n_mels]` to `len_crop` frames, and add its `start` and real `length`.

    A short clip is padded at the end with its own minimum.
    """

    len_crop: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("len_crop", self.len_crop)

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        mels = column(batch, "mel")
        frames = np.array([len(mel) for mel in mels])
        starts, lengths = draw_crops(frames, self.len_crop, self._draw(batch, len(mels), "crop"))
        out = np.empty((len(mels), self.len_crop, mels[0].shape[1]), np.float32)
        for crop, mel, start, length in zip(out, mels, starts, lengths, strict=True):
            crop[:length] = mel[start : start + length]
            pad_with_minimum(crop, length)
        rest = {name: values for name, values in batch.items() if name != "mel_lengths"}
        return rest | {"mel": out, "start": starts, "length": lengths}
