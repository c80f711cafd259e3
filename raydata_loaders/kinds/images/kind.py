"""What `inspect` knows of images."""

from __future__ import annotations

from typing import Any

from raydata_loaders.columns.schema import Schema
from raydata_loaders.files.listing import Listing
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.index.store.manifest import Manifest
from raydata_loaders.kinds import figures
from raydata_loaders.kinds.figures import Batch
from raydata_loaders.kinds.images.decoder import ENDINGS
from raydata_loaders.kinds.images.inputs import LIST_ENDINGS, lists_images
from raydata_loaders.kinds.images.recipe import image_loader
from raydata_loaders.kinds.images.scan import ImageOptions
from raydata_loaders.kinds.kind import Given, Guess, Kind, some_files
from raydata_loaders.loader import Loader
from raydata_loaders.options import Limits

_KEYWORDS = {"size", "crop", "image", "class_level"}  # No other recipe has these.


class ImageKind(Kind):
    name = "images"
    loader = staticmethod(image_loader)
    defaults = {"size": 224, "batch_size": 32}
    endings = ENDINGS

    def owns(self, listing: Listing, given: Given) -> bool:
        return bool(_KEYWORDS & set(given))

    def takes_records(self, listing: Listing, given: Given) -> bool:
        if {"text", "context_size"} & set(given):
            return False
        layout = ImageOptions(dialect=Dialect.among(given))
        return any(lists_images(file, layout, Limits()) for file in some_files(listing, LIST_ENDINGS))

    def takes_table_store(self, manifest: Manifest, given: Given) -> bool:
        names = {field.name for field in Schema.parse(manifest.meta["schema"]).fields}
        return bool(_KEYWORDS & set(given)) or "image.bytes" in names

    def add_facts(self, found: dict[str, Any], guess: Guess, loader: Loader, batch: Batch, epoch: int) -> None:
        del found["lengths"]

    def draw(self, figure: Any, guess: Guess, loader: Loader, batch: Batch) -> None:
        for axes, image in figures.panels(figure, loader, batch):
            axes.imshow(image.transpose(1, 2, 0))
            axes.set_axis_off()
