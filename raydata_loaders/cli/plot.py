"""Writing the picture of one batch."""

from __future__ import annotations

import io
import warnings

from raydata_loaders.errors import need
from raydata_loaders.files.location import resolve
from raydata_loaders.kinds.figures import Batch
from raydata_loaders.kinds.kind import Guess
from raydata_loaders.loader import Loader


def plot(guess: Guess, loader: Loader, batch: Batch, out: str) -> list[str]:
    """Writes the picture, and returns any notes about it."""
    figure = need("matplotlib.figure", "plot").Figure(figsize=(12, 6), layout="constrained")
    guess.kind.draw(figure, guess, loader, batch)
    picture, kind = io.BytesIO(), next((kind for kind in ("svg", "pdf") if out.lower().endswith(kind)), "png")
    # An SVG then holds text, which its viewer draws with any font that it has.
    with (
        warnings.catch_warnings(record=True) as caught,
        need("matplotlib", "plot").rc_context({"svg.fonttype": "none"}),
    ):
        warnings.simplefilter("always")
        figure.savefig(picture, format=kind)
    resolve(out).write_bytes(picture.getvalue())
    lacking = kind != "svg" and any("Glyph" in str(warning.message) for warning in caught)
    return ["The plot's font lacks some of these letters. Name an .svg file, and open it in a browser."] * lacking
