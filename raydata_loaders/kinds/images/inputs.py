"""Whether some paths hold images, tars or tables."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Sequence
from typing import Any

from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import File, Listing, list_files
from raydata_loaders.files.location import Location
from raydata_loaders.formats import tars
from raydata_loaders.formats.folders import pattern
from raydata_loaders.formats.held_out import refuse_held_out
from raydata_loaders.formats.records import Records
from raydata_loaders.index.store.manifest import is_store
from raydata_loaders.kinds.images.decoder import ENDINGS, is_image
from raydata_loaders.kinds.images.scan import FolderScanner, ImageTableScanner, Layout, TarScanner, image_column
from raydata_loaders.options import Limits

LIST_ENDINGS = (*tars.ENDINGS, *ImageTableScanner.extensions)

_PEEKS = 8


def _is_image_cell(cell: Any) -> bool:
    if isinstance(cell, dict):
        return _is_image_cell(cell.get("bytes") or cell.get("path"))
    return is_image(cell) if isinstance(cell, bytes) else isinstance(cell, str) and cell.lower().endswith(ENDINGS)


def lists_images(file: File, layout: Layout, limits: Limits) -> bool:
    """Whether a tar's first members, or the first rows of a table, are or name images."""
    with contextlib.suppress(BadData):
        if file.name.lower().endswith(tars.ENDINGS):
            return tars.Tar(file, limits).begins_with(ENDINGS)
        records = Records(file, layout.dialect, limits)
        column = image_column(records.columns(), layout.image, layout.columns)
        for _, values in records.rows([column]):
            return not isinstance(values, BadData) and _is_image_cell(values[0])
    return False


def _refuse_lists(listing: Listing, images: Listing, layout: Layout, limits: Limits) -> None:
    """A table among the images may give other samples and labels than their folders do."""
    lists = [at for at, name in enumerate(listing.names) if name.lower().endswith(LIST_ENDINGS)]
    for at in sorted(lists, key=lambda at: listing.names[at].count("/"))[:_PEEKS]:
        if lists_images(listing.file(at), layout, limits):
            endings = sorted({posixpath.splitext(name)[1] for name in images.names})
            raise LoaderError(
                f"{listing.base}: it has both images and a list of them, {listing.names[at]}. Pass the path of that, "
                f"or for the images alone {[pattern(listing.base, f'**/*{ending}') for ending in endings]}."
            )


def find(roots: Sequence[Location], layout: Layout, limits: Limits) -> tuple[ImageTableScanner, Listing | None]:
    """The scanner for these paths. Images come with their listing, which may have taken long."""
    endings = (*ENDINGS, *LIST_ENDINGS)
    if any(not root.name.lower().endswith(endings) and is_store(root) for root in roots):
        return ImageTableScanner(layout), None
    listing = list_files(roots, endings)
    numbers = [at for at, name in enumerate(listing.names) if not name.lower().endswith(LIST_ENDINGS)]
    if not numbers:
        has_tars = any(name.lower().endswith(tars.ENDINGS) for name in listing.names)
        return (TarScanner if has_tars else ImageTableScanner)(layout), None
    images = listing.subset(numbers)
    _refuse_lists(listing, images, layout, limits)
    refuse_held_out(roots, images.base, images.names)
    if layout.image or layout.columns:
        raise LoaderError(
            f"{listing.base}: it was read as image files, which have no columns. Drop image= and columns=, or pass "
            "the path of a table."
        )
    return FolderScanner(layout), images
