"""How a map's function sees a batch, and what it may return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydata_loaders.arrays import NO_LABEL
from raydata_loaders.batches.drafts import BatchDraft, Marks, as_numpy
from raydata_loaders.errors import first_few
from raydata_loaders.transforms import CutAndMask, padding
from raydata_loaders.transforms.padding import Values


def _own(array: np.ndarray) -> np.ndarray:
    """A copy, down to its rows."""
    if array.dtype != object or array.ndim != 1:
        return array.copy()
    return padding.ragged([_own(row) if isinstance(row, np.ndarray) else row for row in array])


def _writable(array: np.ndarray) -> np.ndarray:
    first = array[0] if array.dtype == object and array.ndim == 1 and len(array) else None
    return (
        array if array.flags.writeable and (not isinstance(first, np.ndarray) or first.flags.writeable) else _own(array)
    )


def _is_row(value: Any) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def _result(values: Any) -> np.ndarray:
    """A copy, because the function may reuse its buffers. A list of rows stays ragged, even if they are alike."""
    listed = isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype == object)
    if listed and any(map(_is_row, values)):
        return padding.ragged([_own(padding.array_of(row)) if _is_row(row) else row for row in values])
    array = padding.array_of(list(values) if listed else values)
    # NumPy's own strings lose their trailing NULs.
    return padding.ragged(list(values)) if listed and array.dtype.kind in "SU" else array.copy()


def _unlabelled(columns: dict[str, Values], marks: Marks) -> dict[str, Values]:
    """With no label on any token of a row that is not valid. A flat batch has no other way to leave one out."""
    labels = columns.get("labels")
    if "input_ids" not in columns or not isinstance(labels, np.ndarray) or labels.ndim != 2 or labels.dtype.kind != "i":
        return columns
    if marks.flat_lengths is None:
        if len(labels) != len(marks.valid):
            raise ValueError('cleared "valid" in a flat batch that its dataset has mapped. Clear it in that map')
        valid = marks.valid[:, None]
    elif labels.shape == (1, marks.flat_lengths.sum()):
        valid = marks.valid.repeat(marks.flat_lengths)
    else:
        raise ValueError('cleared "valid" in a flat batch whose "labels" have another length now. Clear it first')
    return {**columns, "labels": np.where(valid, labels, NO_LABEL)}


class View:
    """A Dataset's NumPy format: ragged rows, and only the columns that Ray would give. Rows may change places."""

    def chunks(self, batch: BatchDraft, most: int | None) -> list[BatchDraft]:
        return batch.chunks(most)

    def given(self, draft: BatchDraft) -> Any:
        columns = {name: _writable(as_numpy(values)) for name, values in draft.columns.items()}
        return columns | {name: columns[name].copy() for name in ("id", "valid") if name in columns}

    def call(self, fn: Callable[..., Any], given: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return fn(given, *args, **kwargs)

    def columns(self, result: Any) -> dict[str, Values]:
        if not isinstance(result, Mapping):
            raise ValueError(f"returned {type(result).__name__}. Return a dict of arrays")
        return {name: _result(values) for name, values in result.items()}

    def _check_rows(self, name: str, values: Values, draft: BatchDraft) -> None:
        shape = values.shape if isinstance(values, np.ndarray) else (len(values),)
        if shape[:1] != draft.ids.shape:
            raise ValueError(
                f"returned {name!r} as {list(shape)} for {len(draft.ids)} rows. Keep the rows: to leave one out, clear "
                'its "valid", or prepare a Dataset as a store'
            )

    def _reordered(self, draft: BatchDraft, ids: np.ndarray) -> BatchDraft:
        if not np.array_equal(np.sort(ids), np.sort(draft.ids)):
            raise ValueError('changed "id". It is the number of the sample, so give your own column another name')
        order = np.empty(len(ids), np.int64)
        order[np.argsort(ids, kind="stable")] = np.argsort(draft.ids, kind="stable")
        return replace(draft, marks=draft.marks.at(order))

    def taken(self, result: Any, draft: BatchDraft) -> BatchDraft:
        """`draft` with the result's columns. A ValueError says what the function did wrong."""
        columns = self.columns(result)
        if not columns:
            raise ValueError("returned no column. Return a dict of arrays")
        for name, values in columns.items():
            self._check_rows(name, values, draft)
        if "id" in columns and not np.array_equal(ids := as_numpy(columns["id"]), draft.ids):
            draft = self._reordered(draft, ids)
        marks = draft.marks
        valid = as_numpy(columns.get("valid", marks.valid))
        if valid.shape != marks.valid.shape:
            raise ValueError('changed the shape of "valid". Keep one value for each row')
        cleared = marks.valid & ~valid.astype(bool)
        marks = marks._replace(valid=marks.valid & ~cleared)
        return replace(draft, columns=_unlabelled(columns, marks) if cleared.any() else columns, marks=marks)


class Whole(View):
    """For a transform of ours, which gets all batches of a task in one call and leaves its result narrow."""

    def call(self, fn: Callable[..., Any], given: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return fn.columns(given) if isinstance(fn, CutAndMask) and not fn.narrow else fn(given)

    def columns(self, result: Any) -> dict[str, Values]:
        return result


class Columns(Whole):
    """For a function of ours that only picks or renames columns, and so needs none of them widened."""

    def given(self, draft: BatchDraft) -> Any:
        return dict(draft.columns)


class Padded(View):
    """A loader's: padded arrays with `id` and `valid`. A list of rows in the result gets `<key>_lengths`."""

    def chunks(self, batch: BatchDraft, most: int | None) -> list[BatchDraft]:
        by_row = all(
            np.shape(values)[:1] == batch.ids.shape
            for values in batch.columns.values()
            if isinstance(values, np.ndarray)
        )
        return batch.chunks(most if by_row else None)

    def given(self, draft: BatchDraft) -> Any:
        columns = super().given(replace(draft, columns=draft.final()))
        for name, values in columns.items():
            if values.dtype == object and _holds_numbers(values):
                columns[name] = padding.padded_batch(name, values, padding.fill_of(name, draft.pad_values))
            elif values.dtype == object and isinstance(values[0], bytes):
                columns[name] = list(values)
        return columns

    def taken(self, result: Any, draft: BatchDraft) -> BatchDraft:
        made = super().taken(result, draft)
        columns = dict(made.columns)
        for name, rows in made.columns.items():
            if isinstance(rows, np.ndarray) and rows.dtype == object and _holds_numbers(rows):
                if len({(np.ndim(row), np.shape(row)[1:]) for row in rows}) > 1:
                    shapes = first_few(sorted(set(map(np.shape, rows))), 3)
                    raise ValueError(
                        f"returned {name!r} with rows of shapes {shapes}. Rows may differ in their first axis only"
                    )
                columns[f"{name}_lengths"] = _lengths(rows, columns.get(f"{name}_lengths"), draft.columns.get(name))
        return replace(made, columns=columns)

    def _check_rows(self, name: str, values: Values, draft: BatchDraft) -> None:
        """A key that had no row for each sample, as in flattened tokens, keeps its first axis."""
        before = draft.columns.get(name)
        if not (isinstance(before, np.ndarray) and before.shape[:1] == getattr(values, "shape", ())[:1]):
            super()._check_rows(name, values, draft)

    def _reordered(self, draft: BatchDraft, ids: np.ndarray) -> BatchDraft:
        raise ValueError('changed "id". Keep the rows in order')


def _holds_numbers(rows: np.ndarray) -> bool:
    """Whether an object array's rows are arrays, and not of text."""
    arrays = [row for row in rows if isinstance(row, np.ndarray)]
    return bool(arrays) and all(row.dtype.kind in "biufc" or not row.size for row in arrays)


def _lengths(rows: np.ndarray, stated: Values | None, before: Values | None) -> Values:
    """Of a list of `rows`. Equally long ones may still hold padding, which the `stated` lengths leave out."""
    lengths = np.array(list(map(len, rows)))
    if stated is None or lengths.min() < lengths.max():
        return lengths
    if before is None or (known := as_numpy(stated)).shape != lengths.shape:
        return stated
    width = max(len(np.atleast_1d(row)) for row in as_numpy(before))
    return lengths if (known == width).all() else np.minimum(known, lengths)
