"""From a dataset's items, or from what the user's `collate_fn` makes of them, to a dict of arrays."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raydata_loaders.arrays import Column, groups
from raydata_loaders.batches.blocks import Stack, stacked
from raydata_loaders.columns.schema import batch_key
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.transforms.padding import LABEL_PADDING, fill_of, pad, repadded

_STRINGS = (str, bytes, os.PathLike)


@dataclass
class Batch:
    """The keys in `bfloat16_keys` hold the bits of bfloat16. `real` of the `padded` items are not padding."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    bfloat16_keys: set[str] = field(default_factory=set)
    real: int = 0
    padded: int = 0

    def blank(self, rows: list[int], size: int, pad_values: Mapping[str, float] | None) -> None:
        """Zero those of its `size` rows. The labels of their tokens become padding, since a 0 would be learned."""
        for name, values in self.arrays.items():
            if values.shape[:1] == (size,):
                of_tokens = values.ndim == 2 and not self.arrays.keys().isdisjoint(("input_ids", f"{name}_lengths"))
                labels = name in LABEL_PADDING and of_tokens and values.dtype.kind == "i"
                values[rows] = fill_of(name, pad_values) if labels and name not in self.bfloat16_keys else 0


def _is_record(value: Any, top: bool) -> bool:
    """A tuple has fields, and so has a whole item that is a list, unless of numbers. Any other list is an array."""
    listed = top and isinstance(value, list) and not all(isinstance(each, int | float | np.number) for each in value)
    return isinstance(value, tuple) or listed


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    fields: Any = None
    if isinstance(value, Mapping):
        fields = value.items()
    elif dataclasses.is_dataclass(value):
        fields = ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value))
    elif _is_record(value, not name):
        fields = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if fields is None:
        yield batch_key(name or "item"), value
        return
    for inner, each in fields:
        yield from _leaves(each, f"{name}.{inner}" if name else str(inner))


def _is_text(value: Any) -> bool:
    return isinstance(value, _STRINGS) or (isinstance(value, list) and bool(value) and all(map(_is_text, value)))


def strings_of(item: Any) -> dict[str, Any]:
    return {name: value for name, value in _leaves(item) if _is_text(value)}


def _array(value: Any, name: str, whose: str, batch: Batch) -> np.ndarray:
    import torch

    try:
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
            value = torch.stack(value)
        if isinstance(value, torch.Tensor):
            if value.dtype == torch.bfloat16:
                value = value.detach().view(torch.int16)
                batch.bfloat16_keys.add(name)
            return value.numpy(force=True)
        if (array := np.asarray(value)).dtype.kind in "biufc":
            return array.astype(array.dtype.newbyteorder("="), copy=False)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise LoaderError(
        f"{whose} has {value!r:.60} as {name!r}, which is no number or array. Convert it in the dataset, or pass a "
        "collate_fn that does."
    )


def collate(
    items: Sequence[Any], ids: Sequence[int], with_lengths: bool, pad_values: Mapping[str, float] | None
) -> Batch:
    """Stacks each key. Rows that differ in their first axis are padded, and get `<key>_lengths`."""
    batch, rows, lengths = Batch(), [dict(_leaves(item)) for item in items], {}
    for sample, row in zip(ids, rows, strict=True):
        if row.keys() != rows[0].keys():
            raise LoaderError(
                f"dataset[{sample}] has {first_few(list(row))}, but dataset[{ids[0]}] has {first_few(list(rows[0]))}. "
                "Give all items the same keys."
            )
    for name in rows[0]:
        values = [row[name] for row in rows]
        if any(map(_is_text, values)) or all(value is None for value in values):
            continue
        arrays = [_array(value, name, f"dataset[{sample}]", batch) for sample, value in zip(ids, values, strict=True)]
        for sample, array in zip(ids, arrays, strict=True):
            if (array.ndim, array.shape[1:]) != (arrays[0].ndim, arrays[0].shape[1:]):
                raise LoaderError(
                    f"dataset[{sample}] has {name!r} of shape {list(array.shape)}, but dataset[{ids[0]}] has "
                    f"{list(arrays[0].shape)}. Only the first axis may differ: resize them, or pass a collate_fn."
                )
        if {array.dtype.name for array in arrays} == {"int64", "uint64"}:  # NumPy would round them to float64.
            if any((array < 0).any() for array in arrays):
                raise LoaderError(f"No dtype holds {name!r} of all the items {first_few(ids)}. Convert it to int64.")
            arrays = [array.astype(np.uint64) for array in arrays]
        counts = np.array([len(array) if array.ndim else 1 for array in arrays])
        ragged = counts.min() < counts.max()
        fill = fill_of(name, pad_values)
        if name not in batch.bfloat16_keys:
            batch.arrays[name] = pad(arrays, fill) if ragged else np.array(arrays)
        elif len({array.dtype for array in arrays if array.size}) > 1:
            raise LoaderError(
                f"Only some of the items {first_few(ids)} have {name!r} as bfloat16. Give it one dtype in all items."
            )
        elif ragged:
            batch.arrays[name] = repadded(Column.of(pad(arrays), "bfloat16"), counts, fill).values
        else:
            batch.arrays[name] = np.array(arrays)
        if ragged or (with_lengths and arrays[0].ndim):
            lengths[f"{name}_lengths"] = counts
            batch.real, batch.padded = batch.real + int(counts.sum()), batch.padded + len(ids) * int(counts.max())
    if not batch.arrays:
        raise LoaderError(
            f"dataset[{ids[0]}] has no number or array. Pass a collate_fn that makes some, such as a tokenizer's."
        )
    batch.arrays |= {name: counts for name, counts in lengths.items() if name not in batch.arrays}
    return batch


def by_function(collate_fn: Callable[[list[Any]], Any], items: list[Any], ids: Sequence[int]) -> Batch:
    batch, whose = Batch(), f"The batch that collate_fn made of the items {first_few(ids)}"
    try:
        made = collate_fn(items)
    except Exception as error:
        raise LoaderError(
            f"collate_fn raised {type(error).__name__} for the items {first_few(ids)}: {error}"
        ) from error
    for name, value in _leaves(made):
        if value is not None and not _is_text(value):
            batch.arrays[name] = _array(value, name, whose, batch).copy()  # It may use its buffers again.
    if not batch.arrays:
        raise LoaderError(f"{whose} has no number or array. Return a dict or a tuple of tensors.")
    return batch


def stacks_of(batches: Sequence[Batch]) -> tuple[list[Stack], np.ndarray]:
    """As `stacked`, with bfloat16 as itself."""
    stacks, order = stacked([batch.arrays for batch in batches])
    for stack, (_, places) in zip(stacks, groups(order), strict=True):
        for name in batches[places[0]].bfloat16_keys:
            column = stack.columns[name]
            stack.columns[name] = (
                Column.of(column.wide(), "bfloat16")
                if column.shapes is None
                else Column.flat(column.values, column.shapes, "bfloat16")
            )
    return stacks, order
