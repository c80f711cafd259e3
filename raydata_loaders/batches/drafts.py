"""A draft: batches between two maps, whose rows may be ragged and may hold strings."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Column, Ragged, bounds
from raydata_loaders.options import Limits
from raydata_loaders.transforms import padding
from raydata_loaders.transforms.narrow import arriving, travelling
from raydata_loaders.transforms.padding import Values


def as_numpy(values: Values) -> np.ndarray:
    """As Ray Data's NumPy format has it: rows that may differ in shape are an object array."""
    if isinstance(values, Column):
        return travelling("", values, False)[1]
    if isinstance(values, Ragged):
        return padding.ragged(values.split())
    if isinstance(values, pa.Array):
        return values.to_numpy(zero_copy_only=False)
    return padding.ragged(values) if isinstance(values, list) else values


def _cut(values: Values, edges: list[int]) -> list[Values]:
    spans = list(map(slice, edges, edges[1:]))
    if isinstance(values, Column):
        return [Column(values.values[span], values.coding) for span in spans]
    if isinstance(values, Ragged):
        items = bounds(values.lengths)
        return [
            Ragged(values.values[items[span.start] : items[span.stop]], values.lengths[span], values.dtype)
            for span in spans
        ]
    return [values[span] for span in spans]


def concatenated(parts: Sequence[Mapping[str, Values]]) -> dict[str, Values]:
    """The rows of all `parts`, which have the same columns."""
    columns: dict[str, Values] = {}
    for name in parts[0] if parts else ():
        arrays = [as_numpy(part[name]) for part in parts]
        alike = len({array.shape[1:] for array in arrays}) == 1
        columns[name] = np.concatenate(arrays) if alike else padding.ragged(list(itertools.chain(*arrays)))
    return columns


class Marks(NamedTuple):
    """What the loader knows of each row, whatever the maps do to its columns."""

    ids: np.ndarray
    valid: np.ndarray
    epochs: np.ndarray
    drawn: Mapping[str, np.ndarray]  # how often each transform has drawn for it
    flat_lengths: np.ndarray | None = None  # its tokens, if its batch has all rows end to end

    def at(self, rows: slice | np.ndarray) -> Marks:
        drawn = {name: counts[rows] for name, counts in self.drawn.items()}
        return Marks(self.ids[rows], self.valid[rows], self.epochs[rows], drawn)

    @classmethod
    def joined(cls, parts: Sequence[Marks]) -> Marks:
        ids, valid, epochs = map(np.concatenate, zip(*(part[:3] for part in parts), strict=True))
        names = {name for part in parts for name in part.drawn}
        drawn = {name: np.concatenate([part.drawn.get(name, 0 * part.ids) for part in parts]) for name in names}
        return cls(ids, valid, epochs, drawn)


@dataclass(frozen=True)
class BatchDraft:
    """Batch b has `sizes[b]` rows. Only a draft of one batch may have arrays with no entry for each row."""

    columns: Mapping[str, Values]
    marks: Marks
    sizes: np.ndarray
    steps: Sequence[tuple[int, int]] = ()  # the epoch and the number of each batch, which the maker fills in
    kept: slice | None = None  # the rows of its one batch that this rank gets, once it is padded
    pad_values: Mapping[str, float] | None = None  # the option, which the maker fills in too

    @classmethod
    def of(cls, batch: dict[str, np.ndarray], epochs: np.ndarray, flat_lengths: np.ndarray | None = None) -> BatchDraft:
        """A finished batch."""
        valid = batch.pop("valid")
        return cls(batch, Marks(batch["id"].copy(), valid, epochs, {}, flat_lengths), np.array([len(valid)]))

    @property
    def ids(self) -> np.ndarray:
        return self.marks.ids

    def _parts(self, edges: list[int], steps: Iterable[tuple[int, int]]) -> list[BatchDraft]:
        columns, sizes = {name: _cut(values, edges) for name, values in self.columns.items()}, np.diff(edges)[:, None]
        return [
            BatchDraft(
                {name: parts[at] for name, parts in columns.items()},
                self.marks.at(rows),
                sizes[at],
                [step],
                pad_values=self.pad_values,
            )
            for at, (rows, step) in enumerate(zip(map(slice, edges, edges[1:]), steps, strict=False))
        ]

    def batches(self) -> list[BatchDraft]:
        """A draft for each."""
        return [self] if len(self.sizes) == 1 else self._parts(bounds(self.sizes).tolist(), self.steps)

    def chunks(self, most: int | None) -> list[BatchDraft]:
        """Its one batch, in parts of up to `most` rows."""
        if most is None or len(self.ids) <= most:
            return [self]
        return self._parts([*range(0, len(self.ids), most), len(self.ids)], itertools.repeat(self.steps[0]))

    def own_rows(self) -> BatchDraft:
        """Its one batch, without the rows that other ranks get."""
        return self if self.kept is None else self._parts([self.kept.start, self.kept.stop], self.steps)[0]

    def with_chunks(self, chunks: Sequence[BatchDraft]) -> BatchDraft:
        """Its batch again, from what became of its `chunks`. They have the same columns."""
        columns = concatenated([chunk.columns for chunk in chunks])
        return replace(self, columns=columns, marks=Marks.joined([chunk.marks for chunk in chunks]))

    def marked(self) -> dict[str, Values]:
        """Its columns with `id` and `valid`."""
        return {**self.columns, "id": self.ids, "valid": self.marks.valid}

    def final(self) -> dict[str, Values]:
        """Those under their final names."""
        columns: dict[str, Values] = {}
        for label, values in self.marked().items():
            name, coding = arriving(label)
            columns[name] = values if coding is None else Column(as_numpy(values), coding)
        return columns

    def _ragged(self) -> Iterator[tuple[np.ndarray, int]]:
        """For each ragged column: the rows' lengths, and the bytes of an item."""
        for values in self.columns.values():
            if isinstance(values, Ragged):
                yield values.lengths.astype(np.int64), values.values[:1].nbytes
            elif isinstance(values, list) or (isinstance(values, np.ndarray) and values.dtype == object):
                rows = [row if isinstance(row, np.ndarray) and row.ndim else np.zeros(0) for row in values]
                yield np.array(list(map(len, rows))), max(rows, key=np.size)[:1].nbytes

    def count_padding(self, limits: Limits) -> np.ndarray:
        """`[batches, 2]`: the items of its ragged rows, and those of their padded batches, which `limits` bound."""
        counts, firsts = np.zeros((len(self.sizes), 2), np.int64), bounds(self.sizes)[:-1]
        for lengths, item_bytes in self._ragged():
            padded = np.maximum.reduceat(lengths, firsts) * self.sizes
            limits.check_batch(int(padded.max()) * item_bytes)
            counts[:, 0] += np.add.reduceat(lengths, firsts)
            counts[:, 1] += padded
        return counts

    @property
    def nbytes(self) -> int:
        total = 0
        for values in self.columns.values():
            held = values.values if isinstance(values, Column | Ragged) else values
            by_row = isinstance(held, list) or (isinstance(held, np.ndarray) and held.dtype == object)
            total += sum(getattr(row, "nbytes", 64) for row in held) if by_row else held.nbytes  # type: ignore[union-attr]
        return total
