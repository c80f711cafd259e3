"""The columns that a map-style dataset has at hand, so that no item need be loaded to choose among them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_loaders.columns.schema import batch_key
from raydata_loaders.errors import LoaderError
from raydata_loaders.index.metadata import SampleColumn, texts
from raydata_loaders.transforms.padding import array_of


def _of_arrow(dataset: Any, name: str, ids: np.ndarray) -> pa.ChunkedArray:
    """One column alone, with none of the dataset's transforms or decoders."""
    return dataset.select_columns([name]).with_format("arrow")[ids.tolist()][name]


def _named(numbers: np.ndarray, classes: Sequence[Any]) -> pa.Array:
    """A negative number marks a missing label."""
    return texts(list(map(str, classes))).take(pa.array(numbers, mask=numbers < 0))


def _of_targets(targets: np.ndarray, classes: Sequence[Any] | None, ids: np.ndarray) -> np.ndarray | pa.Array:
    values = targets[ids]
    numbered = values.ndim == 1 and values.dtype.kind in "iu"
    if numbered and classes is not None and len(classes):
        return _named(values, classes)
    return pa.array(values.tolist()) if values.dtype == object else values


def _of_hugging_face(dataset: Any, name: str) -> SampleColumn:
    feature, values = dataset.features[name], functools.partial(_of_arrow, dataset, name)
    if type(feature).__name__ != "ClassLabel":
        return SampleColumn(values, listed=type(feature).__name__ == "Value" and "binary" not in feature.dtype)
    return SampleColumn(lambda ids: _named(values(ids).fill_null(-1).to_numpy(), feature.names))


def _of_records(records: Sequence[Mapping[str, Any]], name: str, ids: np.ndarray) -> pa.Array:
    cells = [records[at].get(name) for at in ids.tolist()]
    try:
        return pa.array([cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells])
    except (pa.ArrowException, OverflowError) as error:
        raise LoaderError(f"The items' {name!r} cannot be read as a column ({error}). Give it one type.") from None


def columns_of(dataset: Any) -> dict[str, SampleColumn]:
    """Those of a Hugging Face dataset or of a list of dicts, or the `targets` that torchvision's datasets have."""
    if hasattr(dataset, "select_columns") and hasattr(dataset, "features"):
        return {batch_key(name): _of_hugging_face(dataset, name) for name in dataset.features}
    if isinstance(dataset, list | tuple) and isinstance(dataset[0], Mapping):
        return {
            batch_key(name): SampleColumn(
                functools.partial(_of_records, dataset, name),
                listed=isinstance(value, str | int | float) or getattr(value, "ndim", None) == 0,
            )
            for name, value in dataset[0].items()
        }
    targets, classes = getattr(dataset, "targets", ()), getattr(dataset, "classes", None)
    if not hasattr(targets, "__len__") or len(targets) != len(dataset):
        return {}
    return {"label": SampleColumn(functools.partial(_of_targets, array_of(targets), classes))}
