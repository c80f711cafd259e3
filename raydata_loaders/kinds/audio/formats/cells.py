"""The cells of an Arrow column that holds audio: paths, whole files, waveforms or mels."""

from __future__ import annotations

import contextlib
import json
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa


class Embedded(NamedTuple):
    """A file's bytes or an array, with what Hugging Face's struct says of it."""

    value: Any
    path: str | None = None
    rate: int | None = None


def _fixed_shape(field: pa.Field) -> list[int] | None:
    """Of a tensor type of Arrow's or Ray's. One that is not registered in this process leaves it in the metadata."""
    if shape := getattr(field.type, "shape", None):
        return list(shape)
    with contextlib.suppress(KeyError, TypeError, ValueError):
        saved = json.loads(field.metadata[b"ARROW:extension:metadata"])
        return list(saved["shape"] if isinstance(saved, dict) else saved)
    return None


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _array(values: pa.Array) -> np.ndarray:
    if not _is_list(values.type):
        return values.to_numpy(zero_copy_only=False)
    even = len(values.value_lengths().unique()) == 1
    return _array(values.flatten()).reshape(len(values), -1) if even else np.zeros((0, 0))


def _cell(scalar: pa.Scalar, shape: list[int] | None) -> Any:
    if not scalar.is_valid:
        return None
    if _is_list(scalar.type):
        values = _array(scalar.values)
        return Embedded(values.reshape(shape) if shape and np.prod(shape) == values.size else values)
    if not pa.types.is_struct(scalar.type):
        return Embedded(value) if isinstance(value := scalar.as_py(), bytes) else value
    if "data" in scalar and "shape" in scalar:
        return _cell(scalar["data"], scalar["shape"].as_py())
    path, rate = (scalar[key].as_py() if key in scalar else None for key in ("path", "sampling_rate"))
    inner = next(
        (_cell(scalar[key], None) for key in ("bytes", "array") if key in scalar and scalar[key].is_valid), None
    )
    return Embedded(inner.value, path, rate) if isinstance(inner, Embedded) else path


def cells(column: pa.Array, field: pa.Field) -> list[Any]:
    """For each row a path, an `Embedded` or None. Arrays never become Python numbers."""
    shape, plain = _fixed_shape(field), getattr(column, "storage", column)
    if pa.types.is_string(plain.type) or pa.types.is_large_string(plain.type):
        return list(plain.to_pylist())
    return [_cell(scalar, shape) for scalar in plain]
