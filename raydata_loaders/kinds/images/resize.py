"""A box of an RGB image as a square, resized bilinearly with antialiasing."""

from __future__ import annotations

import platform
import sys
from typing import TYPE_CHECKING, Any

from raydata_loaders.errors import need
from raydata_loaders.kinds.images.crops import Box

if TYPE_CHECKING:
    from PIL.Image import Image

# Where the extra installs cykooz-resizer. Elsewhere it has no wheels.
_SIMD = sys.platform == "darwin" or platform.machine() == "x86_64"


def pillow() -> Any:
    return need("PIL.Image", "images")


def check_installed() -> None:
    pillow()
    if _SIMD:
        need("cykooz_resizer", "images")


def resized(image: Image, box: Box, size: int) -> Image:
    return image.resize((size, size), pillow().Resampling.BILINEAR, box)


def quickly_resized(image: Image, box: Box, size: int) -> Image:
    """The same within rounding."""
    if not _SIMD:
        return resized(image, box, size)
    simd: Any = need("cykooz_resizer", "images")
    left, top, right, bottom = box
    bilinear = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
    options = simd.ResizeOptions(bilinear, crop_box=simd.CropBox(left, top, right - left, bottom - top))
    square = pillow().new("RGB", (size, size))
    simd.Resizer().resize_pil(image, square, options)
    return square
