"""Whether some paths hold images, tars or tables."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import File, Listing, list_files
from raydata_loaders.files.location import Location
from raydata_loaders.formats import tars
from raydata_loaders.formats.folders import globs_of
from raydata_loaders.formats.held_out import refuse_held_out
from raydata_loaders.formats.records import Records
from raydata_loaders.kinds.images.decoder import ENDINGS, is_image
from raydata_loaders.kinds.images.scan import FolderScanner, ImageOptions, ImageTableScanner, TarScanner, image_column
from raydata_loaders.options import Limits
from raydata_loaders.runtime.catalogs import store_among

LIST_ENDINGS = (*tars.ENDINGS, *ImageTableScanner.extensions)

_PEEKS = 8


def _is_image_cell(cell: Any) -> bool:
    if isinstance(cell, dict):
        return _is_image_cell(cell.get("bytes") or cell.get("path"))
    return is_image(cell) if isinstance(cell, bytes) else isinstance(cell, str) and cell.lower().endswith(ENDINGS)


def lists_images(file: File, layout: ImageOptions, limits: Limits) -> bool:
    """Whether a tar's first members, or the first rows of a table, are or name images."""
    with contextlib.suppress(BadData):
        if tars.is_tar(file.name):
            return tars.Tar(file, limits).begins_with(ENDINGS)
        records = Records(file, layout.dialect, limits)
        column = image_column(records.columns(), layout.image, layout.columns)
        for _, values in records.rows([column]):
            return not isinstance(values, BadData) and _is_image_cell(values[0])
    return False


def _refuse_lists(listing: Listing, images: Listing, layout: ImageOptions, limits: Limits) -> None:
    """A table among the images may give other samples and labels than their folders do."""
    for file in sorted(listing.ending_in(LIST_ENDINGS).files(), key=lambda file: file.name.count("/"))[:_PEEKS]:
        if lists_images(file, layout, limits):
            raise LoaderError(
                f"{listing.base}: it has both images and a list of them, {file.name}. Pass the path of that, or for "
                f"the images alone {globs_of(images)}."
            )


def find(roots: Sequence[Location], layout: ImageOptions, limits: Limits) -> tuple[ImageTableScanner, Listing | None]:
    """The scanner for these paths. Images come with their listing, which may have taken long."""
    endings = (*ENDINGS, *LIST_ENDINGS)
    if store_among(roots, endings):
        return ImageTableScanner(layout), None
    listing = list_files(roots, endings)
    if not (images := listing.where(lambda name: not name.lower().endswith(LIST_ENDINGS))).names:
        if layout.class_level is not None:
            raise LoaderError(
                f"{listing.base}: it was read as tars or tables, whose labels do not come from folders. Drop "
                "class_level=, or pass a folder of image files."
            )
        return (TarScanner if listing.ending_in(tars.ENDINGS).names else ImageTableScanner)(layout), None
    _refuse_lists(listing, images, layout, limits)
    refuse_held_out(roots, images.base, images.names)
    if layout.image or layout.columns:
        raise LoaderError(
            f"{listing.base}: it was read as image files, which have no columns. Drop image= and columns=, or pass "
            "the path of a table."
        )
    return FolderScanner(layout), images
