"""The special tokens around a document. Each is added only where the document lacks it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydata_loaders.arrays import Ragged, bounds


def repeated(ids: Sequence[int], wanted: np.ndarray) -> Ragged:
    """`ids` for each row that is `wanted`."""
    return Ragged(np.tile(np.array(ids, np.int64), int(wanted.sum())), wanted * len(ids))


def item_of_each(rows: Ragged, place: int) -> np.ndarray:
    """As int64, with -1 where a row is too short. A negative `place` counts from the end."""
    edges = bounds(rows.lengths)
    has = rows.lengths > (place if place >= 0 else -place - 1)
    found = np.full(len(has), -1)
    found[has] = rows.values[(edges[:-1] if place >= 0 else edges[1:])[has] + place]
    return found


@dataclass(frozen=True)
class Ends:
    """A tokenizer puts `before` and `after` around a text. `blanks` are its ids of white space."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    eos: int | None
    blanks: tuple[int, ...]

    def opening(self, parts: Sequence[Ragged]) -> Ragged:
        """What precedes each row of `parts`."""
        first = np.full(len(parts[0]), -1)
        for part in reversed(parts):
            first = np.where(part.lengths > 0, item_of_each(part, 0), first)
        return repeated(self.before, ~np.isin(first, self.before[:1]))

    def closing(self, body: Ragged) -> Ragged:
        """What follows each row, so that it has one end token. A chat template may write a line break after that."""
        if self.eos is None:
            return repeated((), np.zeros(len(body), bool))
        last = item_of_each(body, -1)
        ended = (last == self.eos) | (np.isin(last, self.blanks) & (item_of_each(body, -2) == self.eos))
        return repeated(self.after if self.after[-1:] == (self.eos,) else (*self.after, self.eos), ~ended)
