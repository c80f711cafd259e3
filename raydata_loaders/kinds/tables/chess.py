"""Chess shards: dicts of equally long tensors, a row for each sample. Each key is stored as a column of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from raydata_loaders.errors import BadData
from raydata_loaders.files.listing import File
from raydata_loaders.index.scanner import Draft, Found, PartWriter, Piece, Runner, Scanner
from raydata_loaders.kinds.tables.reader import TableReader
from raydata_loaders.kinds.tables.shards import place_tensors
from raydata_loaders.kinds.tables.tensor_files import REBUILD, count_rows, open_tensors


def describe_keys(keys: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {dtype} {list(shape)}" for name, (dtype, shape) in sorted(keys.items()))


class ChessScanner(Scanner):
    """Packs the keys that are masks into the cache. The others are read from the shard's own memory map."""

    recipe = "chess"
    extensions = (".pt", ".pth")
    natural = True
    task_bytes = 256 << 20

    def cost(self, name: str, size: int) -> int:
        return size + (1 << 20)

    def wants_a_copy(self, file: File) -> bool:
        return True

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        with open_tensors(piece.file, out.limits, ".pt") as shard:
            tensors = {name: read() for name, read in shard.items()}
            for name, tensor in tensors.items():
                if name in ("id", "valid"):
                    raise BadData(f"it has the key {name!r}, which every batch has already", "Rename the key")
                if tensor.strings:
                    raise BadData(f"{name} holds strings, not numbers", f"{REBUILD}, or use table_loader")
            rows = count_rows(tensors)
            if not rows:
                return Found(0, counts={"empty_files": 1})
            out.write(rows, *place_tensors(tensors, piece.file, out, 0, rows))
        return Found(rows, {name: (each.coding.dtype, each.values.shape[1:]) for name, (each, _) in tensors.items()})

    def merge(self, draft: Draft, run: Runner) -> None:
        draft.meta["keys"] = draft.keep_majority(describe_keys)


class ChessReader(TableReader):
    of_records = False
    derived = ()

    def options(self) -> dict[str, Any]:
        return {"keys": describe_keys(self.catalog.about.meta["keys"])}

    def tables(self) -> dict[str, Any]:
        return {}
