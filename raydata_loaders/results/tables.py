"""From what the steps returned to Arrow rows: without padding, in input order, and of one type throughout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Ragged, bounds
from raydata_loaders.batches.blocks import Block
from raydata_loaders.batches.drafts import BatchDraft, as_numpy
from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.batches.maps import about_samples
from raydata_loaders.batches.rows import RowBatches
from raydata_loaders.batches.views import Padded
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.results.samples import OrderedSamples
from raydata_loaders.transforms.padding import Values

_UNFIT = (pa.ArrowException, TypeError, ValueError, OverflowError)

Widths = dict[str, list[int]]  # of each array in a padded batch, the axes that no lengths cut


def _lists(lengths: np.ndarray | list[int], items: pa.Array, nulls: np.ndarray | None = None) -> pa.Array:
    mask = pa.array(nulls) if nulls is not None and nulls.any() else None
    return pa.ListArray.from_arrays(pa.array(bounds(lengths), pa.int32()), items, mask=mask)


def _dense(values: np.ndarray) -> pa.Array:
    """Each axis after the first is a level of lists."""
    if values.ndim == 1 and values.dtype.kind in "SU":  # Arrow would end each at its first NUL.
        return pa.array(values.astype(object), pa.binary() if values.dtype.kind == "S" else pa.string())
    if values.ndim == 1:
        return _objects(values) if values.dtype == object else pa.array(values)
    rows, width, *inner = values.shape
    return _lists(np.full(rows, width), _dense(values.reshape(rows * width, *inner)))


def _objects(rows: Sequence[object] | np.ndarray) -> pa.Array:
    arrays = [row for row in rows if isinstance(row, np.ndarray) and row.ndim]
    nulls = np.array([row is None for row in rows] if arrays else (), bool)
    if not arrays or len(arrays) + nulls.sum() < len(rows):
        return pa.array(list(rows))
    # An empty list became floats for want of anything better.
    typed = [array for array in arrays if array.shape != (0,) or array.dtype != np.float64]
    if len({array.shape[1:] for array in typed}) == 1:
        items = _dense(np.concatenate(typed))
    else:
        items = pa.concat_arrays(list(map(_dense, typed))) if typed else pa.nulls(0)
    lengths = np.zeros(len(rows), np.int64)
    lengths[~nulls] = list(map(len, arrays))
    return _lists(lengths, items, nulls)


def _array(values: Values, lengths: np.ndarray | None) -> pa.Array:
    """With `lengths`, the rest of each row is padding."""
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, Ragged):
        return _lists(values.lengths, _dense(values.wide()))
    rows = as_numpy(values)
    if lengths is None or (rows.ndim == 1 and not isinstance(rows[0], np.ndarray)):
        return _dense(rows)
    if (lengths > (rows.shape[1] if rows.ndim > 1 else list(map(len, rows)))).any():
        raise ValueError("its rows are shorter than its lengths say")
    if rows.ndim == 1:
        return _objects([row[:length] for row, length in zip(rows, lengths.tolist(), strict=True)])
    return _lists(lengths, _dense(rows[np.arange(rows.shape[1]) < lengths[:, None]]))


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType)


def _common(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """Nulls and empty lists fit any type."""
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if _is_list(one) and _is_list(other):
        items = _common(one.value_type, other.value_type)
        return None if items is None else pa.list_(items)
    if pa.types.is_struct(one) and pa.types.is_struct(other) and [f.name for f in one] == [f.name for f in other]:
        fields = {a.name: _common(a.type, b.type) for a, b in zip(one, other, strict=True)}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    return None


def conformed(table: pa.Table, types: pa.Schema) -> pa.Table:
    return table if table.schema == types else table.select(types.names).cast(types)


@dataclass(frozen=True)
class Output:
    """What the last step gives. `who` names the steps in a message."""

    who: str
    padded: bool

    @classmethod
    def of(cls, maker: BlockMaker) -> Output:
        names = [each.name for each in maker.maps]
        padded = isinstance(maker.maps[-1].view, Padded) if names else not isinstance(maker.batches, RowBatches)
        return cls(" then ".join(names) or "the loader", padded)

    def _error(self, ids: np.ndarray, problem: str) -> LoaderError:
        return about_samples(LoaderError(f"prepare: {self.who} returned {problem}."), ids)

    def joined(self, before: pa.Schema | None, types: pa.Schema, ids: np.ndarray) -> pa.Schema:
        """The types of all rows so far, given the `types` of the samples `ids`."""
        if before is None or before == types:
            return types
        if set(before.names) != set(types.names):
            odd = first_few(list(map(repr, sorted(set(before.names) ^ set(types.names)))))
            raise self._error(ids, f"{odd} for some batches only. Return the same columns each time")
        fields = {}
        for name, was in zip(before.names, before.types, strict=True):
            now = types.field(name).type
            if (common := _common(was, now)) is None:
                raise self._error(ids, f"{name!r} as {now}, and for other rows as {was}. Give it one type")
            fields[name] = common
        return pa.schema(fields)

    def add_widths(self, known: Widths, widths: Widths, ids: np.ndarray) -> None:
        """Add those of the samples `ids`. One that differs from batch to batch holds padding."""
        for name, own in widths.items():
            if known.setdefault(name, own) != own:
                fix = (
                    f"Return it as [rows, time, ...] with '{name}_lengths' and no other such axis, or as a list of rows"
                )
                raise self._error(ids, f"{name!r} with a width that depends on the batch, and so with padding. {fix}")

    def _table(self, draft: BatchDraft, samples: OrderedSamples, widths: Widths | None) -> pa.Table:
        """`widths` has those of earlier batches that were padded, and is None if this one is not."""
        columns = {name: values for name, values in draft.final().items() if name not in ("id", "valid")}
        arrays = {}
        for name, values in columns.items():
            if isinstance(values, np.ndarray) and values.shape[:1] != draft.ids.shape:
                raise self._error(draft.ids, f"{name!r} with no row for each sample, as flattened batches have")
            key = f"{name}_lengths" if f"{name}_lengths" in columns else samples.lengths_keys.get(name, "")
            lengths = as_numpy(columns[key]) if self.padded and key in columns else None
            if widths is not None and isinstance(values, np.ndarray) and values.ndim > 1:
                self.add_widths(widths, {name: list(values.shape[1 if lengths is None else 2 :])}, draft.ids)
            try:
                arrays[name] = _array(values, lengths)
            except _UNFIT as error:
                raise self._error(draft.ids, f"{name!r}, which no column can hold: {error}") from None
        implied = {f"{name}_lengths" for name, array in arrays.items() if self.padded and _is_list(array.type)}
        return pa.table({name: array for name, array in arrays.items() if name not in implied})

    def rows(self, blocks: Sequence[Block], samples: OrderedSamples) -> tuple[pa.Table, np.ndarray, Widths]:
        """The valid rows in the order of their ids, those ids, and the widths."""
        tables, drafts = [], []
        types, widths = None, Widths()
        for block in blocks:
            has_padding = (block.padding[:, 0] < block.padding[:, 1]) & (self.padded and not samples.by_file)
            for step, draft in zip(bounds([len(each.sizes) for each in block.drafts]), block.drafts, strict=False):
                tables.append(self._table(draft, samples, widths if has_padding[step] else None))
                types = self.joined(types, tables[-1].schema, draft.ids)
                drafts.append(draft)
        ids = np.concatenate([draft.ids for draft in drafts])
        order = np.argsort(ids, kind="stable")
        order = order[np.concatenate([draft.marks.valid for draft in drafts])[order]]
        table = pa.concat_tables([conformed(table, types) for table in tables])
        in_order = not table.num_columns or np.array_equal(order, np.arange(len(ids)))
        return table if in_order else table.take(order), ids[order], widths
