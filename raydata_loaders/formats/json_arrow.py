"""JSON Lines through Arrow's parser, for runs of lines that it reads exactly as Python would."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pj

from raydata_loaders.formats.arrow_files import leaves_of
from raydata_loaders.formats.json_stream import depth
from raydata_loaders.formats.names import fields_of
from raydata_loaders.formats.rows import without_times
from raydata_loaders.options import Limits

_SAMPLES = 8


class Parsed(NamedTuple):
    """Of a run's lines that are not blank: their places in the run, their text and their fields."""

    places: np.ndarray
    lines: pa.Array
    fields: pa.RecordBatch


def _read(data: bytes, schema: pa.Schema | None, others: str) -> pa.RecordBatch:
    reading = pj.ReadOptions(use_threads=False, block_size=len(data) + 1)
    table = pj.read_json(
        pa.BufferReader(data), reading, pj.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others)
    )
    table.validate(full=True)
    return table.combine_chunks().to_batches()[0]


def _is_plain(kind: pa.DataType) -> bool:
    """Whether a few values tell all about this type. Objects can gain keys, and null tells nothing."""
    return _is_plain(kind.value_type) if pa.types.is_list(kind) else not (pa.types.is_struct(kind) or kind == pa.null())


def _may_be_rounded(values: pa.Array) -> bool:
    """Arrow makes a double of an integer that is among decimals, or too large for int64."""
    floats = (leaf for leaf in leaves_of(values) if pa.types.is_floating(leaf.type))
    return any(pc.greater_equal(pc.abs(leaf), 2.0**53).true_count for leaf in floats)


def _fields(data: bytes, lines: pa.Array, keys: Sequence[str]) -> pa.RecordBatch:
    # With the types of a few lines, Arrow can pass over the other keys, however mixed they are.
    with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
        samples = [json.loads(line) for line in lines[:: max(1, len(lines) // _SAMPLES)].to_pylist()]
        schema = pa.schema({key: pa.array([sample.get(key) for sample in samples]).type for key in keys})
        if all(map(_is_plain, schema.types)):
            return _read(data, schema, "ignore")
    fields = _read(data, None, "infer")
    # Arrow takes strings such as "2024-05-01" for times, and text must stay text.
    schema = pa.schema({key: without_times(kind, pa.string()) for key, kind in fields_of(fields.schema) if key in keys})
    same = all(fields.schema.field(field.name).type == field.type for field in schema)
    return fields if same else _read(data, schema, "ignore")


def has_only_keys_of(run: str, records: Sequence[object]) -> bool:
    """Whether all lines of a run certainly have no keys but those of these `records`."""
    try:
        _read(run.encode(), pa.schema(fields_of(pa.array(records).type)), "error")
    except (pa.ArrowException, TypeError, OverflowError, ValueError, IndexError):
        return False
    return True


def parse(run: str, keys: Sequence[str], limits: Limits) -> Parsed | None:
    """At least those of `keys` that the lines have. None means that Python must look at each line."""
    data = run.encode()
    lines = pc.ascii_trim_whitespace(pc.split_pattern(pa.array([data], pa.large_string()), "\n").flatten())
    places = np.flatnonzero(pc.binary_length(lines).to_numpy())
    lines = lines if len(places) == len(lines) else lines.take(places)
    # Arrow lets an object span lines, or share one. With these two checks and the count below, none does.
    if not pc.all(pc.and_(pc.starts_with(lines, "{"), pc.ends_with(lines, "}"))).as_py():
        return None
    if depth(data) > limits.json_depth:
        return None
    try:
        fields = _fields(data, lines, keys)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    rounded = any(_may_be_rounded(fields[key]) for key in keys if key in fields.schema.names)
    return Parsed(places, lines, fields) if fields.num_rows == len(lines) and not rounded else None
