"""Images: a sample is a table's row, with a crop of the image that it holds or names."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from raydata_loaders import buffers
from raydata_loaders.arrays import Column
from raydata_loaders.columns import blobs
from raydata_loaders.columns.schema import BYTES, TEXT, Field
from raydata_loaders.errors import BadData, Skipped
from raydata_loaders.files.streams import Stretch
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.metadata import SampleColumn
from raydata_loaders.index.protocols import Rows, Storage
from raydata_loaders.index.reader import BadRows, Read, Request
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.kinds.images import decoder
from raydata_loaders.kinds.images.crops import CenterCrop, random_crops
from raydata_loaders.kinds.images.scan import MEMBER, STORED
from raydata_loaders.kinds.tables.choice import Choice
from raydata_loaders.kinds.tables.reader import TableReader

IMAGE = "image"

_NAMED_FILES = "named images"  # the digest of their names and sizes, in a fingerprint and in a store


class ImageReader(TableReader):
    """`source` is the column with each image's bytes, its path or its name in a tar. Class folders have none."""

    derived = (*TableReader.derived, _NAMED_FILES)
    of_records = False

    def __init__(self, catalog: Catalog, choice: Choice, source: Field | None, size: int, crop: str) -> None:
        super().__init__(catalog, choice)
        self._source = source
        self._cells = source.key if source and source.kind == BYTES else STORED
        self._size = size
        self._crop = crop

    def _named_files(self) -> str | None:
        return self.catalog.bulk.about.data if self.catalog.bulk else self.catalog.index.tables.get(_NAMED_FILES)

    def options(self) -> dict[str, Any]:
        return super().options() | {"size": self._size, "crop": self._crop, _NAMED_FILES: self._named_files()}

    def without_augmentation(self) -> ImageReader:
        plain = copy.copy(self)
        plain._crop = "center"
        return plain

    def row_bytes(self) -> int:
        return 3 * self._size**2 + super().row_bytes()

    # Reading

    def _each_blob(self, ids: np.ndarray, gather: Gatherer, work: Callable[[int, Stretch], None]) -> BadRows:
        """Run `work(place, blob)` for each sample, and give those for which it raised `BadData`."""

        def attempt(at: int, blob: Stretch) -> BadData | None:
            try:
                work(at, blob)
            except BadData as fault:
                return BadData(fault.problem, fault.fix)  # without the traceback, which holds the image
            return None

        faults = blobs.decoded(gather, ids, np.ones(len(ids), bool), attempt, self._cells)
        return {at: self._skipped(int(ids[at]), fault) for at, fault in enumerate(faults) if fault}

    def _pixels(self, request: Request) -> tuple[Column, BadRows]:
        count, limits = len(request.ids), self.catalog.limits
        crops = random_crops(request) if self._crop == "random" else [CenterCrop()] * count
        pixels = buffers.empty((count, 3, self._size, self._size), np.uint8)
        with decoder.strict_pillow(limits):
            bad = self._each_blob(
                request.ids, request.gather, lambda at, blob: decoder.decode(blob, crops[at], limits, pixels[at])
            )
        pixels[list(bad)] = 0
        return Column.of(pixels), bad

    def read(self, request: Request) -> Read:
        pixels, bad = self._pixels(request)
        read = super().read(request)
        return dataclasses.replace(read, columns={IMAGE: pixels, **read.columns}, bad=bad | read.bad)

    def rows(self, request: Request) -> tuple[Rows, BadRows]:
        pixels, bad_images = self._pixels(request)
        rows, bad_rows = super().rows(request)
        bad = bad_images | bad_rows
        return {IMAGE: pixels, **rows, "valid": ~np.isin(np.arange(len(pixels)), list(bad))}, bad

    # Looking

    def place(self, sample: int, row: int) -> dict[str, Any]:
        source = self._source
        if source is None:
            return {}
        place: dict[str, Any] = {"row": row} if source.name == MEMBER else self._position(sample, row)
        if source.kind == TEXT:
            fetched = Gatherer(self.catalog, stage=False).fetch(np.array([sample]), [source.key])
            place[IMAGE] = fetched.strings(source.key)[0]
        return place

    def metadata(self) -> dict[str, SampleColumn]:
        """As in `locate`, `image` is the name that a tar or a table has for it."""
        columns, source = super().metadata(), self._source
        return columns | ({IMAGE: self._column(source)} if source and source.name == MEMBER else {})

    def dialect(self) -> Dialect | None:
        is_table = self._source and self._source.name != MEMBER and not self.catalog.about.prepared
        return Dialect.among(self.catalog.about.options) if is_table else None

    def _skipped(self, sample: int, bad: BadData) -> Skipped:
        place = self.locate(sample)
        file = place.pop("file")
        return bad.at(file, ", ".join(f"{name} {value}" for name, value in place.items()))

    # Storing

    def samples(self, ids: np.ndarray, gather: Gatherer) -> tuple[Samples, BadRows]:
        """A store has each image's own bytes, so it gives the same crops at any size."""
        samples, bad = super().samples(ids, gather)
        if self._cells != STORED:
            return samples, bad
        files = [b""] * len(ids)

        def keep(at: int, blob: Stretch) -> None:
            decoder.check_there(blob)
            files[at] = blob.get()

        bad = self._each_blob(ids, gather, keep) | bad
        return {**samples, **blobs.of_cells(files, STORED)}, bad

    def _image_bytes(self) -> np.ndarray | int:
        """For each input, those that are in none of its columns."""
        catalog = self.catalog
        if self._cells != STORED:
            return 0
        if catalog.bulk is None:
            return catalog.index.arrays["sizes"]
        ends = np.concatenate([[0], np.cumsum(catalog.bulk.index.arrays["sizes"].clip(0))])
        return np.diff(ends[catalog.index.starts])

    def storage(self) -> Storage:
        storage, bulk = super().storage(), self.catalog.bulk
        return Storage(
            storage.file_bytes + self._image_bytes(),
            {**storage.tables, _NAMED_FILES: self._named_files()},
            [storage.key, bulk and bulk.arrays.file.name],
        )
