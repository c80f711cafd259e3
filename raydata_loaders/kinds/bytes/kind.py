"""What `inspect` knows of windows of bytes."""

from __future__ import annotations

import posixpath
from typing import Any

import numpy as np

from raydata_loaders.files.listing import Listing
from raydata_loaders.kinds import figures
from raydata_loaders.kinds.bytes.recipe import byte_loader
from raydata_loaders.kinds.figures import Batch
from raydata_loaders.kinds.kind import Advice, Given, Guess, Kind, is_text
from raydata_loaders.loader import Loader
from raydata_loaders.transforms.mask import decode_bytes


class ByteKind(Kind):
    name = "bytes"
    loader = staticmethod(byte_loader)
    defaults = {"context_size": 256, "batch_size": 32}

    def advise(self, listing: Listing, given: Given) -> Advice:
        endings = {posixpath.splitext(name)[1].lower() for name in listing.names}
        if {".py", ".txt"} & endings:
            return Advice({}, "To pack whole files into rows for a language model, pass --recipe tokens.")
        file = listing.file(0)
        note = f"If {file.name} holds sentences, name it and say how: --set format=txt, csv, tsv, jsonl or conll."
        return Advice({"extensions": None}, note if is_text(file, None) else "")

    def draw(self, figure: Any, guess: Guess, loader: Loader, batch: Batch) -> None:
        axes = figure.subplots()
        values = next(iter(batch.values()))
        values = decode_bytes(values) if values.dtype.kind == "f" else values
        axes.set_facecolor(figures.GREY)
        shown = np.ma.array(values, mask=np.arange(values.shape[1]) >= batch["position"][:, None])
        axes.figure.colorbar(axes.imshow(shown, aspect="auto", interpolation="none"), label="byte")
        axes.set(xlabel="position (grey: masked)", ylabel="row")
