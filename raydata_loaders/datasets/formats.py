"""The forms in which Ray Data hands rows to a function, for a Dataset's steps on the loader's runtime.

Workers import this, so it imports Ray Data, which takes a second, only for a format that needs it.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_loaders.batches.drafts import BatchDraft, concatenated
from raydata_loaders.batches.views import View
from raydata_loaders.errors import first_few
from raydata_loaders.transforms.padding import Values


def _tensors(rows: Any) -> bool:
    """Whether Ray would make one array of these rows."""
    listed = isinstance(rows, list | tuple) or getattr(rows, "dtype", None) == np.dtype(object)
    return listed and all(hasattr(row, "shape") for row in rows) and len({row.shape for row in rows}) == 1


def _with_nulls(frame: Any) -> dict[str, Values]:
    """A DataFrame's integers and texts that have any. In NumPy the integers would be floats, and a null text NaN."""
    found: dict[str, Values] = {}
    for name, rows in frame.items():
        if (rows.dtype.type is str or rows.dtype.kind in "biu") and rows.hasnans:
            kind = pa.string() if rows.dtype.type is str else pa.from_numpy_dtype(rows.dtype.numpy_dtype)
            found[name] = pa.array(rows.to_numpy(object, na_value=None), kind)
    return found


class Numpy(View):
    """A function may return any of the formats, or yield its result in parts."""

    def call(self, fn: Callable[..., Any], given: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = fn(given, *args, **kwargs)
        if inspect.iscoroutine(result):
            return asyncio.run(result)
        # Each part is copied at once, as the function may use its buffers again.
        return concatenated(list(map(self.columns, result))) if inspect.isgenerator(result) else result

    def columns(self, result: Any) -> dict[str, Values]:
        if isinstance(result, pa.Table):
            from raydata_loaders.datasets.arrow import columns_of

            return columns_of(result)
        if hasattr(result, "iloc") and hasattr(result, "columns"):
            exact = _with_nulls(result)
            others = self.columns({name: rows.to_numpy() for name, rows in result.items() if name not in exact})
            return {name: exact[name] if name in exact else others[name] for name in result.columns}
        columns = super().columns(result)
        return {name: np.stack(list(rows)) if _tensors(result[name]) else rows for name, rows in columns.items()}  # type: ignore[arg-type]


class Arrow(Numpy):
    def given(self, draft: BatchDraft) -> Any:
        from raydata_loaders.datasets.arrow import table_of

        return table_of(draft.columns)


class Pandas(Arrow):
    def given(self, draft: BatchDraft) -> Any:
        from ray.data.block import BlockAccessor

        return BlockAccessor.for_block(super().given(draft)).to_pandas().copy()


class EachRow(Arrow):
    """For `Dataset.map`."""

    def given(self, draft: BatchDraft) -> Any:
        from ray.data.block import BlockAccessor

        return list(BlockAccessor.for_block(super().given(draft)).iter_rows(public_row_format=True))

    def call(self, fn: Callable[..., Any], given: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        rows = (fn(row, *args, **kwargs) for row in given)
        return [asyncio.run(row) if inspect.iscoroutine(row) else row for row in rows]

    def columns(self, result: Any) -> dict[str, Values]:
        for row in result:
            if not isinstance(row, Mapping):
                raise ValueError(f"returned {type(row).__name__}. Return a dict for each row")
            if row.keys() != result[0].keys():
                raise ValueError(
                    f"returned {first_few(list(row))} for one row and {first_few(list(result[0]))} for another"
                )
        return super().columns({name: [row[name] for row in result] for name in result[0]})


FORMATS: Mapping[str | None, type[Numpy]] = {
    "numpy": Numpy,
    "default": Numpy,
    "pyarrow": Arrow,
    None: Arrow,
    "pandas": Pandas,
}


class Collating(View):
    """For a `collate_fn`, which gets `id` and `valid` too. Whatever it returns is the draft's one column, "batch"."""

    def __init__(self, batch_format: str | None) -> None:
        self._format = FORMATS[batch_format]()

    def given(self, draft: BatchDraft) -> Any:
        return self._format.given(replace(draft, columns=draft.marked()))

    def taken(self, result: Any, draft: BatchDraft) -> BatchDraft:
        return replace(draft, columns={"batch": result})
