"""The way back from a sample to its row in the user's file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from raydata_loaders.columns.schema import batch_key
from raydata_loaders.errors import BadData
from raydata_loaders.files.listing import File
from raydata_loaders.files.maps import check_if_local
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.formats.names import find_column
from raydata_loaders.formats.records import Records
from raydata_loaders.kinds.tables import tensor_files
from raydata_loaders.options import Limits


class PartOrigin(NamedTuple):
    """Where a part's samples, from the id `first` on, came from: the piece from `start` to `stop` of their file.

    A row's number in the piece is `base` plus its `ROW`, and the file has `before` more above the piece.
    """

    first: int
    base: int
    before: int
    start: int
    stop: int


def is_shard(name: str) -> bool:
    return name.lower().endswith(tensor_files.EXTENSIONS)


def _in_shard(file: File, number: int, limits: Limits) -> dict[str, Any]:
    found = {}
    with tensor_files.open_tensors(file, limits) as shard:
        for name, read in shard.items():
            try:
                tensor = read()
            except BadData:  # It was left out of columns=, so it need not be a column at all.
                continue
            if tensor.strings and tensor.column.values.ndim == 1 and number <= len(tensor.column.values):
                found[name] = str(tensor.column.values[number - 1])
    return found


def _in_records(records: Records, origin: PartOrigin, number: int) -> dict[str, Any]:
    names = records.columns()
    for block in records.blocks((), origin.start, origin.stop, names):
        batch = block.batch()
        if batch is not None:
            at = int(batch.numbers.searchsorted(number))
            batch = batch._replace(numbers=batch.numbers[at : at + 1], columns=batch.columns.slice(at, 1))
        for found, values in block.rows() if batch is None else batch.rows():
            if found == number:
                return {} if isinstance(values, BadData) else dict(zip(names, values, strict=True))
    return {}


def unread_strings(
    file: File, origin: PartOrigin, number: int, options: Mapping[str, Any], limits: Limits
) -> dict[str, str]:
    """Those that the scan left in the file, since the `columns` among its `options` did not name them."""
    check_if_local(file)
    dialect = Dialect.among(options)
    row = (
        _in_shard(file, number, limits)
        if is_shard(file.name)
        else _in_records(Records(file, dialect, limits), origin, number)
    )
    return {
        batch_key(name): value
        for name, value in row.items()
        if isinstance(value, str) and find_column(name, options["columns"]) is None
    }
