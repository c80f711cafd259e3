"""Class folders and tars become tables with a blob for each row. A table is scanned as any other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_loaders.columns import blobs
from raydata_loaders.columns.arrow_types import chunk_of
from raydata_loaders.columns.cells import Chunk
from raydata_loaders.columns.labels import class_name
from raydata_loaders.columns.schema import Schema
from raydata_loaders.errors import BadData, LoaderError, first_few
from raydata_loaders.files.listing import File
from raydata_loaders.formats import tars
from raydata_loaders.formats.dialect import EXTENSIONS, Dialect, ending_of
from raydata_loaders.formats.names import NoColumn, find_column, find_path, follow
from raydata_loaders.formats.records import Records
from raydata_loaders.formats.rows import Row, good_rows
from raydata_loaders.index.scanner import Draft, Found, PartWriter, Piece, Runner
from raydata_loaders.kinds.images.decoder import ENDINGS
from raydata_loaders.kinds.tables.scan import TableScanner, write_chunk

LABEL = "label"
MEMBER = "#member"  # the column with the name of an image in its tar
STORED = "#image"  # and the one in which a store has the bytes of files and members

_VERSION = 2  # Raise it when these scans would give another result for the same files.
_LABEL_ENDING = "cls"
_LIKELY_COLUMNS = ("img", "jpg", "png", "webp", "bytes", "image_path", "file_name", "filename", "filepath", "path")


@dataclass(frozen=True)
class ImageOptions:
    """The keywords that say where the images and their columns are."""

    image: str | None = None
    columns: tuple[str, ...] = ()
    class_level: int | None = None
    dialect: Dialect = Dialect()

    def options(self) -> dict[str, Any]:
        own = {"image": self.image, "columns": list(self.columns) or None, "class_level": self.class_level}
        return own | self.dialect.options()


def image_column(header: Sequence[str], given: str | None, columns: Sequence[str]) -> str:
    """The one that is `given`, or else "image", or else the only other likely name that is not among `columns`."""
    if given is not None:
        return given
    likely = [name for name in ("image", *_LIKELY_COLUMNS) if name not in columns]
    found = [name for name in likely if find_column(name, header) is not None]
    if len(found) != 1 and "image" not in found:
        problem = f"it is not clear which of its columns has the images: {first_few(list(map(repr, header)), 30)}"
        raise NoColumn(problem, "Name it with image=")
    return found[0]


class ImageTableScanner(TableScanner):
    """A column has each image's bytes or its path."""

    recipe = "images"
    other_stores = ()
    extensions = tuple(ending for ending in EXTENSIONS if ending_of(f"a{ending}") != ".txt")

    def __init__(self, layout: ImageOptions) -> None:
        super().__init__(layout.columns, layout.dialect)
        self._layout = layout

    def options(self) -> dict[str, Any]:
        return self._layout.options()

    def identity(self) -> Any:
        return [super().identity(), _VERSION]

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        layout = self._layout
        header = Records(piece.file, layout.dialect, out.limits).columns()
        label = [] if find_column(LABEL, header) is None else [LABEL]
        wanted = dict.fromkeys([image_column(header, layout.image, layout.columns), *label, *layout.columns])
        return TableScanner(list(wanted), layout.dialect).scan(piece, out)


class _InPlaceScanner(ImageTableScanner):
    """Its images are read where they lie, so the scan opens none of them."""

    def pieces(self, name: str, size: int) -> list[tuple[int, int]]:
        return [(0, size)]

    def reads_all(self, file: File) -> bool:
        return False


class TarScanner(_InPlaceScanner):
    """A sample's columns are the keys of its JSON and its members of text. The member `.cls` is its label."""

    extensions = tars.ENDINGS

    def cost(self, name: str, size: int) -> int:
        return (16 << 10) + size // 8

    def wants_a_copy(self, file: File) -> bool:
        """Its headers lie all through it, and a request for each would take longer than its bytes do."""
        return True

    def _rows(self, tar: tars.Tar, samples: Sequence[tars.Sample], names: Sequence[str]) -> Iterator[Row]:
        for number, sample in enumerate(samples, 1):
            try:
                record = tar.record(sample, [_LABEL_ENDING, *map(str.lower, names)])
                if _LABEL_ENDING in record:
                    record[LABEL] = record[_LABEL_ENDING]
                paths = [find_path(name, record) for name in names]
            except BadData as bad:
                yield number, bad
                continue
            values = [path and follow(record, path) for path in paths]
            yield number, [sample.main.name, *values]

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        tar = tars.Tar(piece.file, out.limits)
        ending = self._layout.image and f".{self._layout.image.lower().lstrip('.')}"
        samples = tar.samples([ending] if ending else ENDINGS)
        if not samples:
            raise BadData(f"it has no {ending or 'image'} members", "Name the ending of its images with image=")
        for one, other in tars.twins(samples):
            fix = 'Pick one by its ending, as with image="jpg", or pack it again with one image for each key'
            raise BadData(f"{one} and {other} are two images of one sample", fix)
        names = list(dict.fromkeys([LABEL, *self._layout.columns]))
        batch = good_rows(self._rows(tar, samples, names), [MEMBER, *names], out.reject)
        if batch is None:
            return Found(0, [], lines=len(samples))
        chunk = chunk_of(batch.columns, loose=True, spelt=True)
        members = blobs.of_members([samples[number - 1].main for number in batch.numbers.tolist()])
        schema = write_chunk(chunk, batch.numbers, out, members)
        return Found(schema.rows, [(schema.dump(), int(batch.numbers[0]), 0, piece.stop)], lines=len(samples))

    def merge(self, draft: Draft, run: Runner) -> None:
        super().merge(draft, run)
        blobs.declare(draft)


def _class_level(folders: Mapping[int, Sequence[str]], base: str) -> int:
    """The level at which the folders' names differ, from 1. Failing that the deepest, which is 0 with no folders."""
    distinct = set(map(tuple, folders.values()))
    levels = [sorted({path[at] for path in distinct if at < len(path)}) for at in range(max(map(len, distinct)))]
    differing = [level for level, names in enumerate(levels, 1) if len(names) > 1]
    if len(differing) > 1:
        choices = ", or ".join(f"class_level={level} for {first_few(levels[level - 1], 3)}" for level in differing)
        raise LoaderError(
            f"{base}: its folders differ at several levels, so the classes are not clear. Pass {choices}, or "
            "class_level=0 for no labels."
        )
    return differing[0] if differing else len(levels)


class FolderScanner(_InPlaceScanner):
    """Each file is an image, and one of the folders that it lies in names its class."""

    extensions = ENDINGS
    natural = False  # Sorted as text, as torchvision's ImageFolder has them.

    def cost(self, name: str, size: int) -> int:
        return 2 << 10

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        if not piece.file.size:
            raise BadData("it is empty")
        return Found(1)

    def _classes(self, draft: Draft) -> list[str]:
        """That of each image, or none at all. An image that lacks one is dropped."""
        folders = {number: draft.listing.names[number].split("/")[:-1] for number in draft.found}
        level = self._layout.class_level
        if level is None:
            level = _class_level(folders, str(draft.listing.base))
        if not level:
            return []
        if all(len(path) < level for path in folders.values()):
            raise LoaderError(f"{draft.listing.base}: no image lies {level} folders deep. Pass a lower class_level=.")
        for number, path in folders.items():
            if len(path) < level:
                draft.drop(number, BadData("it lies in no class's folder", "Move it, pass class_level=0 for no labels"))
        # A folder's name need not be UTF-8.
        names = (folders[number][level - 1].encode(errors="backslashreplace").decode() for number in draft.found)
        return list(map(class_name, names))

    def merge(self, draft: Draft, run: Runner) -> None:
        classes = self._classes(draft)
        count = len(draft.found)
        chunk = chunk_of(pa.table({LABEL: classes})) if classes else Chunk(Schema(count, ()), pa.table({}))
        out = PartWriter(draft.cache, draft.limits)
        draft.meta = {"schema": write_chunk(chunk, np.arange(count), out, {}).dump()}
        draft.parts = [(None, part) for _, part in out.parts]
        draft.files += out.files
        draft.tables = {"labels": {LABEL: sorted(set(classes))} if classes else {}}
        blobs.declare(draft)
