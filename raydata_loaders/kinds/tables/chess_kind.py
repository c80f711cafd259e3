"""What `inspect` knows of chess shards, and of the games that they are made from."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import File
from raydata_loaders.kinds import figures
from raydata_loaders.kinds.figures import Batch
from raydata_loaders.kinds.kind import Given, Guess, Kind, Shapes
from raydata_loaders.kinds.tables import pgn
from raydata_loaders.kinds.tables.chess_recipe import chess_loader
from raydata_loaders.loader import Loader


class ChessKind(Kind):
    name = "chess"
    loader = staticmethod(chess_loader)
    defaults = {"batch_size": 256}

    def takes_arrays(self, file: File, shapes: Shapes, given: Given) -> bool:
        return file.suffix in (".pt", ".pth") and not {"", "train_data"} & set(shapes)

    def draw(self, figure: Any, guess: Guess, loader: Loader, batch: Batch) -> None:
        for axes, values in figures.panels(figure, loader, batch):
            _board(axes, values)


class PgnKind(Kind):
    name = "pgn"
    endings = pgn.ENDINGS

    def load(self, guess: Guess, keywords: Given) -> Loader:
        raise LoaderError(f"{guess.shown()}: these are games. Make shards of them with jobs/pgn_to_shards.py.")

    def conversion(self, guess: Guess) -> dict[str, Any]:
        assert guess.listing is not None
        sizes = guess.listing.stats[[".pgn" in name.lower() for name in guess.listing.names], 0].tolist()
        return {
            "path": guess.shown(),
            "recipe": self.name,
            "files": len(sizes),
            "bytes": sum(sizes),
            "notes": guess.notes,
            "convert": f"python -m jobs.pgn_to_shards {shlex.quote(guess.shown())} shards",
            "python": "rl.chess_loader('shards', batch_size=256)",
        }

    def summary_lines(self, found: Mapping[str, Any]) -> list[str]:
        return ["", "Games become shards first. In a checkout of raydata-loaders, run:", f"  {found['convert']}"]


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
