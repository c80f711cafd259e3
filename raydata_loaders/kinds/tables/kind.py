"""What `inspect` knows of tables."""

from __future__ import annotations

from typing import Any

from raydata_loaders.columns.schema import Schema
from raydata_loaders.files.listing import File, Listing
from raydata_loaders.formats.dialect import EXTENSIONS
from raydata_loaders.index.store.manifest import Manifest
from raydata_loaders.kinds import first_rows
from raydata_loaders.kinds.figures import Batch
from raydata_loaders.kinds.kind import Advice, Given, Guess, Kind, Shapes, is_common, some_files
from raydata_loaders.kinds.tables.choice import everything
from raydata_loaders.kinds.tables.recipe import table_loader
from raydata_loaders.loader import Loader

_FEW_CLASSES = 20


class TableKind(Kind):
    name = "table"
    loader = staticmethod(table_loader)
    defaults = {"batch_size": 256}
    check_skipped = staticmethod(first_rows.check_skipped)

    def owns(self, listing: Listing, given: Given) -> bool:
        return is_common(listing, (".safetensors",))

    def takes_arrays(self, file: File, shapes: Shapes, given: Given) -> bool:
        """Columns are of one length, and none of them could be trials."""
        if file.suffix != ".npz" or {"key", "axes"} & set(given) or len(shapes) < 2:
            return False
        return len({shape[:1] for shape in shapes.values()}) == 1 and max(map(len, shapes.values())) < 3

    def takes_table_store(self, manifest: Manifest, given: Given) -> bool:
        has_numbers = everything(Schema.parse(manifest.meta["schema"])).fields or manifest.tables.get("columns")
        return bool(has_numbers) and "text" not in given

    def advise(self, listing: Listing, given: Given) -> Advice:
        if "names" in given or not (found := first_rows.heads(some_files(listing, EXTENSIONS), given)):
            return Advice({})
        head = found[0]

        def few(name: str) -> bool:
            return len(set(head.cells[name])) <= min(_FEW_CLASSES, len(head.cells[name]) // 2)

        strings = head.holding("word", "prose")
        classes = [name for name in strings if few(name) or name.strip().lower().endswith(first_rows.LABEL_NAMES)]
        columns = [name for name in head.cells if name in (*classes, *head.holding("number", "ids"))]
        note = "To pack input_ids for a language model, pass --recipe tokens." if "input_ids" in columns else ""
        return Advice(head.names | ({"columns": columns} if classes and not head.holding("other") else {}), note)

    def add_facts(self, found: dict[str, Any], guess: Guess, loader: Loader, batch: Batch, epoch: int) -> None:
        if "lengths" in found and found["lengths"]["min"] == found["lengths"]["max"]:
            del found["lengths"]
