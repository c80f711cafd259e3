"""Data that is already in memory. It is written to the cache once, and from there on is a file like any."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import bounds
from raydata_loaders.columns.arrow_types import BFLOAT16
from raydata_loaders.columns.cells import nested_lists
from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import Listing
from raydata_loaders.files.locks import local_lock
from raydata_loaders.formats.names import find_column, find_columns, in_order
from raydata_loaders.formats.torch_files import as_column
from raydata_loaders.index.cache import Cache
from raydata_loaders.index.parts import FileRef
from raydata_loaders.options import Options


def _one(make: Callable[[], Any]) -> list[Any]:
    return [make()]


def spill(recipe: str, files: Sequence[tuple[str, Callable[[], Any]]], options: Options) -> Listing:
    """`files` are (suffix, a function that makes the contents). Names hold a hash, and so does the fingerprint."""
    hashes = [hashlib.sha256(make()).hexdigest()[:12] for _, make in files]
    names = [f"memory-{at}-{mark}{suffix}" for at, (mark, (suffix, _)) in enumerate(zip(hashes, files, strict=True))]
    cache = Cache.open(
        options,
        {"recipe": recipe, "path": "in memory", "contents": hashlib.sha256("".join(names).encode()).hexdigest()},
    )
    with local_lock(cache.folder, "inputs.lock"):
        refs = cache.load("inputs")
        if refs is None or not all(cache.is_sound(FileRef(*ref)) for ref in refs):
            refs = [
                cache.keep(name, functools.partial(_one, make)) for name, (_, make) in zip(names, files, strict=True)
            ]
            cache.save("inputs", refs, refs)
    return Listing(cache.folder, names, np.array([FileRef(*ref).stat for ref in refs]))


def is_in_memory(data: Any) -> bool:
    """Whether it is a dict of columns, or a table that Arrow can read, such as a DataFrame."""
    if hasattr(data, "map_batches"):
        raise TypeError("A Ray Dataset has no fixed order. Write it with prepare(dataset, out), and pass that store.")
    return isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__")


def as_numpy(value: Any) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    return value


def _spill_arrow(recipe: str, table: pa.Table, options: Options) -> Listing:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(unify_dictionaries=True)) as writer:
        writer.write_table(table, 8192)
    contents = sink.getvalue()
    return spill(recipe, [(".arrow", lambda: contents)], options)


def _check_rows(arrays: Mapping[str, pa.Array]) -> None:
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(array):,}" for name, array in arrays.items())
        raise LoaderError(f"The dict's columns differ in rows: {lengths}. Make them equally long.")


def _dense(values: Any) -> np.ndarray:
    """Of a tensor or an array, in its own dtype. bfloat16 becomes its bits."""
    if hasattr(values, "detach"):
        return as_column(values.cpu(), "the tensor").values
    convert = np.ma.asarray if np.ma.is_masked(values) else np.asarray  # Arrow makes nulls of what is masked.
    return convert(values, values.dtype.newbyteorder("="))


def _of_array(values: np.ndarray) -> pa.Array:
    return _table_column(values.tolist()) if values.dtype.kind == "O" else nested_lists(values)


def _table_column(values: Any) -> pa.Array:
    if isinstance(values, np.ndarray) or hasattr(values, "detach"):
        if not values.ndim:
            raise ValueError("it is a single number, with no rows")
        return _of_array(_dense(values))
    if isinstance(values, list | tuple) and values and all(getattr(row, "ndim", 0) for row in values):
        rows = list(map(_dense, values))
        join = np.ma.concatenate if any(map(np.ma.is_masked, rows)) else np.concatenate
        return pa.LargeListArray.from_arrays(bounds(list(map(len, rows))), _of_array(join(rows)))
    return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(in_order("a column", values))


def spill_table(data: Any, wanted: Sequence[str] | None, options: Options) -> Listing:
    """A dict of columns, or a table that Arrow can read, such as a DataFrame. Strings stay, for `locate`."""
    if not isinstance(data, Mapping):
        try:
            return _spill_arrow("table", pa.table(data), options)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise LoaderError(f"The table cannot be read ({error}). Give each column one type, or drop it.") from None
    arrays, fields = {}, []
    for name, values in data.items():
        try:
            arrays[str(name)] = array = _table_column(values)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            if wanted and find_column(str(name), wanted) is None:
                continue
            raise LoaderError(f"In the dict, {name!r} cannot be read ({error}). Give all its rows one type.") from None
        first = values[0] if isinstance(values, list | tuple) and values else values
        is_bfloat16 = str(getattr(first, "dtype", "")) == "torch.bfloat16"
        fields.append(pa.field(str(name), array.type, metadata=BFLOAT16 if is_bfloat16 else None))
    _check_rows(arrays)
    if not any(map(len, arrays.values())):
        raise LoaderError("The dict has no rows. Pass a column for each name.")
    return _spill_arrow("table", pa.table(list(arrays.values()), schema=pa.schema(fields)), options)


def spill_corpus(data: Any, wanted: Sequence[str], options: Options) -> Listing:
    """Of a dict only the `wanted` columns, as Python's own types. States hold a hash of exactly these bytes."""
    if not isinstance(data, Mapping):
        return spill_table(data, wanted, options)
    keys = list(data)
    try:
        chosen = [keys[at] for at in find_columns(wanted, list(map(str, keys)))]
    except BadData as bad:
        raise LoaderError(f"In the dict, {bad.problem}. Name its keys with text= and columns=.") from None
    arrays = {}
    for name, key in zip(wanted, chosen, strict=True):
        try:
            rows = (as_numpy(row) for row in as_numpy(in_order("a column", data[key])))
            arrays[name] = pa.array([row.tolist() if isinstance(row, np.ndarray | np.generic) else row for row in rows])
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise LoaderError(f"In the dict, {key!r} cannot be read ({error}). Give all its rows one type.") from None
    _check_rows(arrays)
    return _spill_arrow("sentences", pa.table(arrays), options)
