"""From an image file's bytes to a square crop in RGB, with Pillow."""

from __future__ import annotations

import contextlib
import io
import math
import struct
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata_loaders.errors import BadData, need
from raydata_loaders.files.parsers import parsing
from raydata_loaders.files.streams import Stretch
from raydata_loaders.kinds.images.crops import Box, Crop
from raydata_loaders.kinds.images.resize import pillow, quickly_resized, resized
from raydata_loaders.options import Limits

if TYPE_CHECKING:
    from PIL.Image import Image

ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jp2")
# A file's contents decide among these. Pillow knows more, and would hand some to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")

_IN_MEMORY_BYTES = 32 << 20  # A larger file is read as it is decoded, so that junk is refused by its first bytes.
_ORIENTATION = 0x0112  # the EXIF tag
_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# The orientations whose transpose reverses the upright image's columns, reverses its rows, and swaps the two
_MIRRORED = (2, 3, 6, 7)
_UPSIDE_DOWN = (3, 4, 7, 8)
_SIDEWAYS = (5, 6, 7, 8)
# TIFF tags, and values of the last two
_BITS = 258
_PHOTOMETRIC = 262
_SAMPLE_FORMAT = 339
_WHITE_IS_ZERO = 0
_SIGNED = 2
_END_MARKER = b"\xff\xd9"
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # of a baseline, an extended and a progressive JPEG


def is_image(data: bytes) -> bool:
    """Going by its header."""
    with contextlib.suppress(Exception):
        return bool(pillow().open(io.BytesIO(data), formats=_FORMATS))
    return False


@contextlib.contextmanager
def strict_pillow(limits: Limits) -> Iterator[None]:
    """Overrules Pillow's global settings, which a program may have changed in its own process but not in workers."""
    images = pillow()
    files: Any = need("PIL.ImageFile", "images")
    before = (images.MAX_IMAGE_PIXELS, files.LOAD_TRUNCATED_IMAGES)
    images.MAX_IMAGE_PIXELS = limits.image_pixels
    files.LOAD_TRUNCATED_IMAGES = False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", images.DecompressionBombWarning)  # `_open` raises for those.
            yield
    finally:
        images.MAX_IMAGE_PIXELS, files.LOAD_TRUNCATED_IMAGES = before


def _open(stream: Any, limits: Limits) -> Image:
    """Reads only the header."""
    what = "its number of pixels"
    try:
        image = pillow().open(stream, formats=_FORMATS)
    except pillow().UnidentifiedImageError:
        raise BadData("it is damaged, or not an image") from None
    except pillow().DecompressionBombError:
        limits.check("image_pixels", math.inf, what)
        raise
    limits.check("image_pixels", image.width * image.height, what)
    return image


def _orientation(image: Image) -> int:
    """Viewers show an image with damaged EXIF as it is stored."""
    with contextlib.suppress(SyntaxError, ValueError, struct.error):
        return image.getexif().get(_ORIENTATION, 1)
    return 1


def _upright(image: Image, orientation: int) -> Image:
    return image.transpose(pillow().Transpose[_TRANSPOSES[orientation]]) if orientation in _TRANSPOSES else image


def _top_of_jpeg(data: bytes, rows: int) -> bytes:
    """The same file with a header that claims fewer rows. The decoder then only skims the others."""
    if not data.endswith(_END_MARKER):
        return data  # It may be truncated, which only decoding all of it shows.
    at = 2
    while at + 9 < len(data) and data[at] == 0xFF:
        if data[at + 1] in _FRAME_MARKERS:
            return b"".join([data[: at + 5], rows.to_bytes(2, "big"), memoryview(data)[at + 7 :]])
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return data


def _in_8_bits(image: Image, tags: Mapping[int, Any]) -> Image:
    """Pillow gives deep greys as they are stored, whatever a TIFF's `tags` or a PNG's transparent value say."""
    stored = np.asarray(image)
    grey = (stored >> (tags.get(_BITS, (16,))[0] - 8)).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 255
    return pillow().fromarray(grey)


def _in_rgb(image: Image) -> Image:
    """As a viewer shows it: 12 or 16 bits scaled to 8, and white behind what is transparent."""
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = _in_8_bits(image, tags)
    if image.mode in ("I", "F") or _SIGNED in tags.get(_SAMPLE_FORMAT, ()):
        problem = "its pixels are floats, or signed or 32-bit integers, which have no agreed black and white"
        raise BadData(problem, "Save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = pillow().alpha_composite(pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _exact_crop(image: Image, crop: Crop, size: int) -> Image:
    image.load()  # which turns a TIFF upright by itself
    upright = _upright(_in_rgb(image), _orientation(image))
    return resized(upright, crop.box(*upright.size), size)


def _stored_box(image: Image, crop: Crop, orientation: int) -> Box:
    """Where the crop of the upright image lies in the stored one."""
    width, height = image.size[::-1] if orientation in _SIDEWAYS else image.size
    left, top, right, bottom = crop.box(width, height)
    if orientation in _MIRRORED:
        left, right = width - right, width - left
    if orientation in _UPSIDE_DOWN:
        top, bottom = height - bottom, height - top
    return (top, left, bottom, right) if orientation in _SIDEWAYS else (left, top, right, bottom)


def _quick_crop_of_jpeg(image: Image, data: bytes, crop: Crop, size: int, limits: Limits) -> Image:
    """Decodes nothing below the crop. Where it has pixels to spare, it decodes at 1/2, 1/4 or 1/8 of the scale."""
    orientation = _orientation(image)
    left, top, right, bottom = _stored_box(image, crop, orientation)
    image = _open(io.BytesIO(_top_of_jpeg(data, int(bottom))), limits)
    width = image.width
    spare = max(1, int(min(right - left, bottom - top)) // size)
    reduced = image.draft(None, (width // spare, image.height // spare))
    scale = reduced[1][2] / width if reduced else 1
    box = (left * scale, top * scale, right * scale, bottom * scale)
    return _upright(quickly_resized(_in_rgb(image), box, size), orientation)


def check_there(blob: Stretch) -> None:
    if blob.size <= 0:
        raise BadData(f"the image is {'missing' if blob.size else 'empty'}", "Restore it")


def decode(blob: Stretch, crop: Crop, limits: Limits, out: np.ndarray) -> None:
    """Write the crop to `out` `[3, size, size]` uint8. Call it under `strict_pillow`."""
    check_there(blob)
    size = out.shape[-1]
    data = blob.get() if blob.size <= _IN_MEMORY_BYTES else None
    with blob.parsed(), parsing("an image", "Replace it", blob.file):
        image = _open(io.BytesIO(data) if data else blob, limits)
        if data and image.format in ("JPEG", "MPO") and not crop.exact:
            image = _quick_crop_of_jpeg(image, data, crop, size, limits)
        else:
            image = _exact_crop(image, crop, size)
    if crop.flipped:
        image = image.transpose(pillow().Transpose.FLIP_LEFT_RIGHT)
    for plane, band in zip(out, "RGB", strict=True):
        plane[:] = np.frombuffer(image.tobytes("raw", band), np.uint8).reshape(size, size)
