"""The parts that the pictures of `inspect --plot` are made of. Figures and axes are matplotlib's."""

from __future__ import annotations

import math
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raydata_loaders.errors import need
from raydata_loaders.loader import Loader
from raydata_loaders.terminal import one_line

Batch = dict[str, np.ndarray]

_PANELS = 8
LINES, LINE_CHARACTERS = 24, 124
COLOURS = TEXT, MASKED, GREY = "#b9d9f5", "#fbc98e", "0.85"


def texts(figure: Any, lines: Sequence[Sequence[tuple[str, str]]], kinds: np.ndarray, legend: str) -> None:
    """Lines of (text, colour) boxes, beside a map of the whole batch. `kinds` `[B, T]` indexes `COLOURS`."""
    axes, whole = figure.subplots(1, 2, width_ratios=(4, 1))
    colours = need("matplotlib.colors", "plot").ListedColormap(COLOURS)
    whole.imshow(kinds, cmap=colours, vmin=0, vmax=len(COLOURS) - 1, aspect="auto", interpolation="none")
    whole.set(xlabel="token", ylabel="row")
    axes.set(xlabel=legend, xlim=(0, LINE_CHARACTERS), ylim=(LINES, -1), xticks=[], yticks=[])
    for number, line in enumerate(lines[:LINES]):
        at = 0
        for text, colour in line:
            text, room = one_line(text), LINE_CHARACTERS - 2 - at
            shown = text if len(text) <= room else f"{text[: max(0, room - 1)]}…"
            box = {"facecolor": colour, "linewidth": 0, "pad": 1.5}
            axes.text(at + 0.5, number, shown, bbox=box, family="monospace", size=8, va="center", parse_math=False)
            at += len(shown) + sum(unicodedata.east_asian_width(mark) == "W" for mark in shown) + 1
            if shown != text or at >= LINE_CHARACTERS - 2:
                break


def panels(figure: Any, loader: Loader, batch: Batch) -> Iterator[tuple[Any, np.ndarray]]:
    """For each of the first rows: axes with its file as their title, and its values under the batch's first key."""
    count, key = min(_PANELS, len(batch["id"])), next(iter(batch))
    for row in range(count):
        axes = figure.add_subplot(math.ceil(count / 4), min(count, 4), row + 1)
        where = loader.locate(int(batch["id"][row]))
        place = "".join(f", {name} {value}" for name, value in where.items() if name != "file")
        axes.set_title(one_line(posixpath.basename(where["file"]) + place), fontsize=9, parse_math=False)
        yield axes, batch[key][row]


def series(figure: Any, loader: Loader, batch: Batch, colours: str, **labels: str) -> None:
    """The first rows, each `[time, channels]`, as images."""
    for axes, values in panels(figure, loader, batch):
        axes.imshow(values.T, aspect="auto", origin="lower", cmap=colours, interpolation="none")
        axes.set(**labels)


def columns(figure: Any, batch: Batch) -> None:
    """A histogram of single numbers, and a picture of arrays with a line for each row."""
    keys = [key for key in batch if key not in ("id", "valid") and batch[key].size][:_PANELS]
    for number, key in enumerate(keys):
        axes = figure.add_subplot(math.ceil(len(keys) / 4), min(len(keys), 4), number + 1)
        axes.set_title(one_line(key), fontsize=9, parse_math=False)
        values = np.ma.masked_invalid(batch[key].real.astype(float))
        if values.ndim == 1:
            axes.hist(values.compressed(), bins=20)
        else:
            axes.imshow(values.reshape(len(values), -1), aspect="auto", interpolation="none")
        axes.set_ylabel("rows" if values.ndim == 1 else "row")
