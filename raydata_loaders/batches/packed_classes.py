"""Packed rows that each hold documents of one class."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

import numpy as np

from raydata_loaders.arrays import Chunked, bounds, groups, ranges
from raydata_loaders.batches.classes import Classes
from raydata_loaders.batches.packed import Packed
from raydata_loaders.batches.selection import CHUNK
from raydata_loaders.errors import LoaderError
from raydata_loaders.plan.external_sort import PART
from raydata_loaders.plan.packing import Pieces

_MOST_CLASSES = 1024


def _stretch(ids: np.ndarray, start: int, stop: int) -> dict[str, Chunked]:
    firsts = range(start, stop, CHUNK)
    return {"ids": Chunked("int64", (stop - start,), lambda: (ids[at : min(at + CHUNK, stop)] for at in firsts))}


class PackedClasses(Packed):
    """Each class is packed by itself. The rows are numbered class by class, and `class_rows` has how many each has."""

    def __init__(self, whole: Packed, classes: Classes) -> None:
        if len(classes.sizes) > _MOST_CLASSES:
            raise LoaderError(
                f"The column {classes.column!r} has {len(classes.sizes):,} classes, and each would be packed by "
                f"itself. Name one with at most {_MOST_CLASSES:,}."
            )
        selection = whole.selection
        super().__init__(selection, whole.seq_len, whole.packing, not whole.by_row, whole.options)
        ids = classes.cells(selection, None, ((0, ids) for ids in selection.chunks(PART))).open()["ids"]
        subsets = [
            selection.cached("class", [classes.key, number], functools.partial(_stretch, ids, *span))
            for number, span in enumerate(itertools.pairwise(bounds(classes.sizes).tolist()))
        ]
        self._parts = [whole.with_selection(replace(selection, subset=subset)) for subset in subsets]
        self.class_rows = np.array([part.num_samples for part in self._parts])
        self.num_samples = int(self.class_rows.sum())

    def pieces(self, ids: np.ndarray, epochs: np.ndarray, seed: int | None = None) -> Pieces:
        starts = bounds(self.class_rows)
        by_class = groups(starts.searchsorted(ids, side="right") - 1)
        found = [self._parts[number].pieces(ids[at] - starts[number], epochs[at], seed) for number, at in by_class]
        counts, *columns = map(np.concatenate, zip(*found, strict=True))
        rows = np.concatenate([at for _, at in by_class]).argsort()
        order = ranges(bounds(counts)[rows], counts[rows])
        return Pieces(counts[rows], *(column[order] for column in columns))
