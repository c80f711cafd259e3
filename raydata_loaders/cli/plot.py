"""A picture of one batch."""

from __future__ import annotations

import io
import math
import posixpath
from typing import Any

import numpy as np

from raydata_loaders.errors import need
from raydata_loaders.files.location import resolve
from raydata_loaders.loader import Loader
from raydata_loaders.transforms.mask import decode_bytes

_PANELS = 8


def _board(axes: Any, row: np.ndarray) -> None:
    """The planes of jobs/pgn_to_shards.py as pieces, any others summed, and other rows as they are."""
    planes = row.reshape(-1, 8, 8) if row.size % 64 == 0 else None
    if planes is None:
        axes.imshow(row.reshape(len(row) if row.ndim > 1 else 1, -1), aspect="auto")
    elif len(planes) == 7 and np.isin(planes, (0, 1)).all() and planes[:6].sum(axis=0).max() == 1:
        axes.imshow(np.indices((8, 8)).sum(axis=0) % 2, cmap="Greens_r", vmin=-1.5, vmax=1.2, origin="lower")
        for piece, rank, file in np.argwhere(planes[:6]):
            glyph = ("♙♘♗♖♕♔" if planes[6, rank, file] else "♟♞♝♜♛♚")[piece]
            axes.text(file, rank, glyph, ha="center", va="center", fontsize=17)
        axes.set_xlabel("hollow pieces move next", fontsize=8)
    else:
        axes.imshow(planes.sum(axis=0), origin="lower")
    axes.set(xticks=[], yticks=[])


def _rows(axes: Any, recipe: str, batch: dict[str, np.ndarray], key: str) -> None:
    """Every row of the batch in one picture, grey where it is masked or padded."""
    values = batch[key]
    ends = batch["position"] if recipe == "bytes" else batch[f"{key}_lengths"]
    values = decode_bytes(values) if values.dtype.kind == "f" else values
    axes.set_facecolor("0.85")
    shown = values if recipe == "bytes" else np.log10(np.maximum(values, 1))
    image = axes.imshow(
        np.ma.array(shown, mask=np.arange(values.shape[1]) >= ends[:, None]), aspect="auto", interpolation="none"
    )
    axes.figure.colorbar(image, label="byte" if recipe == "bytes" else "log10 of the token id")
    axes.set(xlabel="position (grey: masked)" if recipe == "bytes" else "token (grey: padding)", ylabel="row")


def plot(recipe: str, loader: Loader, tensors: dict[str, Any], out: str) -> None:
    batch = {name: (t.float() if t.is_floating_point() else t).numpy() for name, t in tensors.items()}
    key = next(iter(batch))
    figure = need("matplotlib.figure", "plot").Figure(figsize=(12, 6), layout="constrained")
    if recipe in ("bytes", "sentences"):
        _rows(figure.subplots(), recipe, batch, key)
    else:
        count = min(_PANELS, len(batch["id"]))
        for row in range(count):
            axes = figure.add_subplot(math.ceil(count / 4), min(count, 4), row + 1)
            where = loader.locate(int(batch["id"][row]))
            place = "".join(f", {name} {value}" for name, value in where.items() if name != "file")
            axes.set_title(posixpath.basename(where["file"]) + place, fontsize=9, parse_math=False)
            values = batch[key][row]
            if recipe == "chess":
                _board(axes, values)
            else:
                audio = recipe == "audio"
                axes.imshow(
                    values.T, aspect="auto", origin="lower", cmap="magma" if audio else "Greys", interpolation="none"
                )
                axes.set(xlabel="frame" if audio else "time", ylabel="mel band" if audio else "neuron")
    picture = io.BytesIO()
    figure.savefig(picture, format=next((kind for kind in ("svg", "pdf") if out.lower().endswith(kind)), "png"))
    resolve(out).write_bytes(picture.getvalue())
