"""The cells of an Arrow column that holds audio: paths, whole files, waveforms or mels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_loaders.columns.arrow_types import LISTS, extension_of


class Embedded(NamedTuple):
    """A file's bytes or an array, with what Hugging Face's struct says of it."""

    value: Any
    path: str | None = None
    rate: int | None = None


def _array(values: pa.Array) -> np.ndarray:
    if not isinstance(values.type, LISTS):
        return values.to_numpy(zero_copy_only=False)
    even = len(values.value_lengths().unique()) == 1
    return _array(values.flatten()).reshape(len(values), -1) if even else np.zeros((0, 0))


def _cell(scalar: pa.Scalar, shape: list[int] | None) -> Any:
    if not scalar.is_valid:
        return None
    if isinstance(scalar.type, LISTS):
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
    parameters, plain = extension_of(field.type, field.metadata)[1], getattr(column, "storage", column)
    shape = parameters.get("shape") if isinstance(parameters, dict) else parameters
    if pa.types.is_string(plain.type) or pa.types.is_large_string(plain.type):
        return list(plain.to_pylist())
    return [_cell(scalar, shape) for scalar in plain]
