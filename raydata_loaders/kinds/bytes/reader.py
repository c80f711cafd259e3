"""Byte files: a sample is one window of a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raydata_loaders.arrays import Coding, Column
from raydata_loaders.files.listing import File
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.metadata import SampleColumn
from raydata_loaders.index.parts import FileRef, Span, Stored
from raydata_loaders.index.protocols import Description, Storage
from raydata_loaders.index.reader import BadRows, Read, Reader, Request
from raydata_loaders.index.scanner import Found, PartWriter, Piece, Scanner
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.transforms.mask import MASK, cut_and_mask, decode_bytes

_IN_PLACE_BYTES = 4 << 20  # Smaller files are packed together, as opening each costs more than reading it.


class ByteScanner(Scanner):
    parses = False
    has_parts = False  # Source code has its `train.py` and its `test/`.
    recipe = "bytes"
    task_bytes = 64 << 20

    def __init__(self, context_size: int, extensions: Sequence[str] | None) -> None:
        self.context_size, self.extensions = context_size, extensions

    def options(self) -> dict[str, Any]:
        return {"context_size": self.context_size}

    def cost(self, name: str, size: int) -> int:
        return (size if size < _IN_PLACE_BYTES else 0) + self.context_size + 4096

    def reads_all(self, file: File) -> bool:
        return file.size < _IN_PLACE_BYTES

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        file, width = piece.file, self.context_size
        full, tail = divmod(file.size, width)
        # A window needs a byte to predict and one to predict it from.
        windows = full + (tail > 1)
        in_place = full if file.size >= _IN_PLACE_BYTES else 0
        if in_place:
            span = Span(FileRef.of(file), 0, "uint8", (full, width))
            out.write(full, {}, {"window": Stored(span, Coding("uint8"))})
        if size := (windows - in_place) * width:
            data = file.location.read(in_place * width, size).ljust(size, bytes([MASK]))
            out.add({"window": Column.of(np.frombuffer(data, np.uint8).reshape(-1, width))})
        counts = {"one_byte_windows": 1} if tail == 1 else {} if file.size else {"empty_files": 1}
        return Found(windows, counts=counts)


class ByteReader(Reader):
    def __init__(self, catalog: Catalog, normalize: bool = True) -> None:
        super().__init__(catalog)
        self._normalize = normalize
        self._width: int = catalog.about.options["context_size"]

    def options(self) -> dict[str, Any]:
        return {"context_size": self._width, "normalize": self._normalize}

    def row_bytes(self) -> int:
        return self._width * (4 if self._normalize else 8)

    def place(self, sample: int, row: int) -> dict[str, int]:
        return {"offset": row * self._width}

    def _lengths(self, ids: np.ndarray) -> np.ndarray:
        files, rows = self.catalog.index.find(ids)
        return np.minimum(self._width, self.catalog.index.arrays["sizes"][files] - rows * self._width)

    def metadata(self) -> dict[str, SampleColumn]:
        offsets = SampleColumn(lambda ids: self.row_numbers(ids) * self._width)
        return {"offset": offsets, "length": SampleColumn.of_rows(self._lengths)}

    def read(self, request: Request) -> Read:
        windows = request.gather.fetch(request.ids, ["window"]).rows("window").values
        return Read(cut_and_mask(windows, self._lengths(request.ids), request.draws("cut"), self._normalize))

    def samples(self, ids: np.ndarray, gather: Gatherer) -> tuple[Samples, BadRows]:
        return {**gather.whole(ids, ["window"]), "length": Column.of(self._lengths(ids))}, {}

    def storage(self) -> Storage:
        return Storage(self.catalog.index.arrays["sizes"])

    def describe(self, ids: np.ndarray) -> Description:
        return Description("bytes", self._lengths(ids))

    def preview(self, batch: Mapping[str, Any], row: int) -> str:
        seen = batch["source"][row, : batch["position"][row]][-40:]
        return bytes((decode_bytes(seen) if self._normalize else seen).tolist()).decode(errors="backslashreplace")


class ByteRows(ByteReader):
    """For a Dataset, whose windows are still bytes. Its blocks are sized by that, and Ray's cost is for each block."""

    def row_bytes(self) -> int:
        return self._width
