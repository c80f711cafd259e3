"""Which part of an image a sample shows. Stored loader states depend on these exact values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydata_loaders.index.reader import Request

Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels

_LEAST_AREA = 0.08
_WIDEST = 4 / 3
_TRIES = 10


@dataclass(frozen=True)
class CenterCrop:
    """The largest square in the middle."""

    flipped = False
    exact = True  # Its pixels are those of decoding the whole image at its full scale.

    def box(self, width: int, height: int) -> Box:
        side = min(width, height)
        return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


@dataclass(frozen=True)
class RandomCrop:
    """The first of some shapes that fits the image. Each is a share of its area, and a width over a height.

    `across` and `down` say where it lies, from 0 to 1.
    """

    areas: Sequence[float]
    aspects: Sequence[float]
    across: float
    down: float
    flipped: bool
    exact = False

    def _size(self, width: int, height: int) -> tuple[int, int]:
        for share, aspect in zip(self.areas, self.aspects, strict=True):
            wide = round(math.sqrt(width * height * share * aspect))
            high = round(math.sqrt(width * height * share / aspect))
            if 0 < wide <= width and 0 < high <= height:
                return wide, high
        return min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))

    def box(self, width: int, height: int) -> Box:
        wide, high = self._size(width, height)
        left = int(self.across * (width - wide + 1))
        top = int(self.down * (height - high + 1))
        return left, top, left + wide, top + high


Crop = CenterCrop | RandomCrop


def random_crops(request: Request) -> list[RandomCrop]:
    """One for each sample, by the seed, its epoch and its id."""

    def tries(name: str) -> np.ndarray:
        return np.stack([request.draws(f"image {name} {number}") for number in range(_TRIES)], axis=1)

    areas = _LEAST_AREA + (1 - _LEAST_AREA) * tries("area")
    aspects = _WIDEST ** (2 * tries("aspect") - 1)
    draws = (areas, aspects, request.draws("image across"), request.draws("image down"), request.draws("flip") < 0.5)
    return list(map(RandomCrop, *(values.tolist() for values in draws)))
