"""Images, as random crops for training or center crops for validation."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from typing_extensions import Unpack

from raydata_loaders.columns.labels import listed
from raydata_loaders.columns.named_files import Habits, open_named
from raydata_loaders.columns.schema import BYTES, NULL, ROW, TEXT, Field
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import Paths, resolve_all
from raydata_loaders.files.location import resolve
from raydata_loaders.formats.dialect import Dialect, DialectKeywords
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.kinds.images import decoder, inputs, resize
from raydata_loaders.kinds.images.reader import IMAGE, ImageReader
from raydata_loaders.kinds.images.scan import LABEL, MEMBER, ImageOptions, image_column
from raydata_loaders.kinds.tables.choice import Choice, schema_of
from raydata_loaders.kinds.tables.recipe import loader_of, with_choice
from raydata_loaders.loader import Loader
from raydata_loaders.options import (
    LoaderKeywords,
    Options,
    ReaderKeywords,
    check_choice,
    check_int,
    shared,
    shared_by_datasets,
    strings,
)
from raydata_loaders.recipes.routes import as_dataset
from raydata_loaders.runtime.catalogs import scan

if TYPE_CHECKING:
    from ray.data import Dataset

_HABITS = Habits("images", ("images", "img"), decoder.ENDINGS, (".jpg", ".jpeg", ".JPEG", ".png"))


class ImageKeywords(DialectKeywords, total=False):
    crop: str
    columns: str | Sequence[str]
    labels: Mapping[str, Sequence[str]] | None
    image: str | None
    root: str | os.PathLike[str] | None
    class_level: int | None


class ImageLoaderKeywords(ImageKeywords, LoaderKeywords):
    pass


class ImageReaderKeywords(ImageKeywords, ReaderKeywords):
    pass


def _layout(keywords: ImageKeywords) -> ImageOptions:
    image = keywords.get("image")
    if not isinstance(image, str | None):
        raise TypeError(f"image must be the name of one column, not {image!r}")
    columns = tuple(dict.fromkeys(strings("columns", keywords.get("columns", ()))))
    if IMAGE in columns or image in columns:
        raise LoaderError(f"columns={columns} names the images, or the key {IMAGE!r} that they get. Leave that out.")
    level = keywords.get("class_level")
    return ImageOptions(
        image, columns, None if level is None else check_int("class_level", level, 0), Dialect.among(keywords)
    )


def _source(catalog: Catalog) -> Field | None:
    """The column that holds or names the images. Hugging Face's struct has both `bytes` and `path`."""
    fields = {field.name: field for field in schema_of(catalog).fields if field.name not in (LABEL, ROW)}
    if MEMBER in fields or not fields:
        return fields.get(MEMBER)
    options = catalog.about.options
    header = list(dict.fromkeys(name.partition(".")[0] for name in fields))
    column = image_column(header, options["image"], options["columns"] or ())
    for name in (column, f"{column}.bytes", f"{column}.path"):
        if name in fields and fields[name].kind in (BYTES, TEXT):
            return fields[name]
    raise LoaderError(
        f"{catalog.shown(0)}: the column {column!r} holds neither the bytes of image files nor paths. Name another "
        "with image=, or read arrays of pixels with table_loader."
    )


def _batch_columns(catalog: Catalog, columns: Sequence[str]) -> list[str]:
    """A store supplies the `columns` that went into it, where the user gives none."""
    has_label = any(field.name == LABEL and field.kind != NULL for field in schema_of(catalog).fields)
    return list(dict.fromkeys([*[LABEL] * has_label, *(columns or catalog.about.options["columns"] or ())]))


def _open(paths: Paths, size: int, keywords: ImageKeywords, options: Options) -> tuple[ImageReader, Choice]:
    resize.check_installed()
    size = check_int("size", size)
    crop = keywords.get("crop", "random")
    check_choice("crop", crop, ("random", "center"))
    layout = _layout(keywords)
    frozen = listed(keywords.get("labels"), (LABEL, *layout.columns))
    paths = paths if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    scanner, listing = inputs.find(resolve_all(paths, options.filesystem), layout, options.limits)
    catalog = scan(scanner, listing or paths, options)
    source = _source(catalog)
    choice = Choice([])
    if named := _batch_columns(catalog, layout.columns):
        catalog, choice = with_choice(catalog, named, frozen, options, False)
    elif frozen:
        raise LoaderError(f"{catalog.places.base}: its images have no labels. Drop labels=, or check the path.")
    if source and source.kind == TEXT and source.name != MEMBER and not catalog.about.prepared:
        root = keywords.get("root")
        catalog = open_named(catalog, source.key, _HABITS, resolve(root, options.filesystem) if root else None, options)
    return ImageReader(catalog, choice, source, size, crop), choice


def image_loader(paths: Paths, size: int, batch_size: int, **keywords: Unpack[ImageLoaderKeywords]) -> Loader:
    """Square crops of images, from class folders, WebDataset tars, or tables with their paths or bytes.

        train = image_loader("photos/train", 224, 64)
        valid = image_loader("photos/val", 224, 64, crop="center", labels=train.labels, shuffle=False)

    A batch has `image` `[B, 3, size, size]` uint8 in RGB, `label` `[B]` where there are classes, and any `columns` as
    `table_loader` gives them. `crop="random"` is a resized crop and a flip that the seed, the epoch and the id decide,
    and `"center"` is the largest square in the middle.

    `class_level` says which level of folders names the classes, from 1, or 0 for none. `image` names a table's column
    of images, and `root` the folder that its paths count from. See `Loader` for the shared keywords.
    """
    options = shared(keywords, ImageLoaderKeywords, batch_size=check_int("batch_size", batch_size))
    return loader_of(*_open(paths, size, keywords, options), options)


def read_images(paths: Paths, size: int, **keywords: Unpack[ImageReaderKeywords]) -> Dataset:
    """A Dataset of `id`, `valid` and the rows of `image_loader`, with `image` `[3, size, size]` uint8."""
    options = shared_by_datasets(keywords, ImageReaderKeywords)
    return as_dataset(_open(paths, size, keywords, options)[0], options)
