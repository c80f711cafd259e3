"""A column as classes to draw from, or as groups that a split keeps whole."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import Chunked
from raydata_loaders.batches.by_class import Shares
from raydata_loaders.batches.classes import Classes
from raydata_loaders.batches.selection import CHUNK
from raydata_loaders.choosing.metadata import Metadata, looked_up
from raydata_loaders.choosing.subsets import SplitUnit
from raydata_loaders.columns.keys import key_hashes
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.index.metadata import SampleColumn
from raydata_loaders.options import check_int

_MOST_EPOCH_SAMPLES = 1 << 40


def _distinct(name: str, column: SampleColumn, ids: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """The values that these samples have, and which of them each has."""
    values = looked_up(column, ids)
    if pa.types.is_nested(values.type):
        raise LoaderError(f"The column {name!r} holds {values.type}. Name one with a single value for each sample.")
    nulls = values.is_null(nan_is_null=pa.types.is_floating(values.type))
    if (at := pc.index(nulls, True).as_py()) >= 0:
        raise LoaderError(
            f"The column {name!r} is null for the sample {ids[at]:,}, which so belongs nowhere. Fill it in, or first "
            f"leave such samples out, with filter(pyarrow.compute.field({name!r}).is_valid())."
        )
    coded = values if pa.types.is_dictionary(values.type) else values.dictionary_encode()
    which = coded.indices.to_numpy()
    used = np.bincount(which, minlength=len(coded.dictionary)) > 0
    return coded.dictionary.filter(used), which if used.all() else (used.cumsum() - 1)[which]


def by_column(metadata: Metadata, name: str) -> SplitUnit:
    """A value goes by how it is spelt, so 7 keeps its side if new rows make its column one of decimals or of text."""
    if name == "id":
        raise LoaderError(
            "An id is a sample's place, and moves when the data changes. Leave by= out, or for the input's own column "
            'of that name, pass by="id_".'
        )
    column = metadata.column(name)

    def names(ids: np.ndarray) -> np.ndarray:
        values, which = _distinct(name, column, ids)
        if "binary" in str(values.type):
            return key_hashes(values.cast(pa.large_binary()))[which]
        return key_hashes(pc.utf8_trim_whitespace(values.cast(pa.large_string())))[which]

    return SplitUnit({"by": name, "column": True}, repr(name), f"values of {name!r}", names, names, digest(column.key))


def _class_names(name: str, values: pa.Array) -> list[Any]:
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        try:
            values = values.cast(pa.int64())
        except pa.ArrowInvalid:
            raise LoaderError(
                f"The column {name!r} holds decimals, which are no classes. Name one of text or of whole numbers."
            ) from None
    return [value if isinstance(value, str | int) else str(value) for value in values.to_pylist()]


def classes_of(metadata: Metadata, name: str) -> Classes:
    samples, column = metadata.samples, metadata.column(name)

    def build() -> dict[str, Any]:
        counts: dict[Any, int] = {}
        for ids in samples.chunks():
            values, which = _distinct(name, column, ids)
            for value, count in zip(_class_names(name, values), np.bincount(which).tolist(), strict=True):
                counts[value] = counts.get(value, 0) + count
        names = sorted(counts)
        number_of = {value: number for number, value in enumerate(names)}
        dtype, checksum = np.min_scalar_type(len(names)), np.zeros(1, np.int64)

        def of_id() -> Iterator[np.ndarray]:
            """0 for the ids that are not among the samples."""
            done = checksum[0] = 0
            for ids in samples.chunks():
                values, which = _distinct(name, column, ids)
                found = np.array([number_of[value] for value in _class_names(name, values)], dtype)[which]
                checksum[0] = crc32(found, int(checksum[0]))
                for start in range(done, done := int(ids[-1]) + 1, CHUNK):
                    out = np.zeros(min(CHUNK, done - start), dtype)
                    at = slice(*ids.searchsorted([start, start + CHUNK]))
                    out[ids[at] - start] = found[at]
                    yield out

        return {
            "names": np.frombuffer(json.dumps(names).encode(), np.uint8),
            "sizes": np.array([counts[value] for value in names]),
            "of_id": Chunked(dtype.name, (max(int(ids[-1]) for ids in samples.chunks()) + 1,), of_id),
            "checksum": Chunked("int64", (1,), lambda: [checksum]),  # It is complete once `of_id` is written.
        }

    key = digest([name, column.key])
    return Classes(name, key, samples.cached("classes", key, build))


def _checked_weights(weights: Any, column: str, names: list[Any]) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict from each class of {column!r} to a number, not {weights!r:.60}")
    given, known = {str(name): weight for name, weight in weights.items()}, set(map(str, names))
    for name, weight in given.items():
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise LoaderError(
                f"The class {name!r} of {column!r} has the weight {weight!r}. Pass a finite number, 0 or more."
            )
        if name not in known:
            raise LoaderError(
                f"There is a weight for {name!r}, and among these samples {column!r} has only "
                f"{first_few(list(map(repr, names)), 20)}. Check the name."
            )
    if unweighted := [repr(name) for name in names if str(name) not in given]:
        raise LoaderError(
            f"Some classes of {column!r} have no weight: {first_few(unweighted)}. Give each one, which may be 0."
        )
    if not any(given.values()):
        raise LoaderError(f"The weights of all classes of {column!r} are zero. Give at least one a weight above 0.")
    return {name: float(weight) for name, weight in given.items()}


def checked_shares(column: str, names: list[Any], power: Any, weights: Any, epoch_samples: Any) -> Shares:
    if isinstance(power, bool) or not isinstance(power, numbers.Real):
        raise TypeError(f"power must be a number, not {power!r}")
    if not math.isfinite(power):
        raise LoaderError(f"power={power} gives the classes of {column!r} no shares. Pass 0 for equal ones.")
    if weights is not None and power:
        raise LoaderError(f"power= and weights= both set the shares of the classes of {column!r}. Pass one.")
    if epoch_samples is not None and (epoch_samples := check_int("epoch_samples", epoch_samples)) > _MOST_EPOCH_SAMPLES:
        raise LoaderError(f"epoch_samples={epoch_samples} is too large. For no end, iterate with repeat=True.")
    return Shares(float(power), None if weights is None else _checked_weights(weights, column, names), epoch_samples)
