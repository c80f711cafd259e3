"""The columns that samples are chosen by. One that the index lacks is fetched once, and kept in the cache."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import groups
from raydata_loaders.batches.selection import CHUNK, Choosable, Selection
from raydata_loaders.choosing.input_columns import Kept, copy_columns, header_of
from raydata_loaders.columns.cells import nested_lists, one_array
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.formats.names import find_column
from raydata_loaders.index.metadata import Lookup, SampleColumn
from raydata_loaders.options import Options

_FLOAT32_DIGITS = 7


def _as_written(values: np.ndarray) -> np.ndarray:
    """float32 as the short decimals that it was rounded from, so that a label of 0.7 is not less than 0.7."""
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        scale = 10 ** np.clip(_FLOAT32_DIGITS - np.ceil(np.log10(np.abs(wide))), 0, 22)
        short = np.rint(wide * scale) / scale
        return np.where(short.astype(np.float32) == values, short, wide)


def as_arrow(values: Any) -> pa.Array:
    """Of what a `SampleColumn` gives, with nothing changed."""
    if not isinstance(values, np.ndarray):
        return one_array(values)
    return nested_lists(values.astype(np.int64, copy=False) if values.dtype.kind in "iu" else values)


def plain(values: pa.Array) -> pa.Array:
    """Most of Arrow's functions take no dictionary, and no float16."""
    if pa.types.is_float16(values.type):
        return values.cast(pa.float32())
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def looked_up(column: SampleColumn, ids: np.ndarray) -> pa.Array:
    values = column.values(ids)
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind == "f":
        return pa.array(_as_written(values) if values.dtype == np.float32 else values, from_pandas=True)
    return as_arrow(values)


def _fetched_once(selection: Selection, name: str, values: Lookup, ids: np.ndarray) -> pa.Array:
    """From a copy in the cache, which is made for a stretch of stored samples at a time."""
    catalog = selection.reader.catalog

    def fetch(number: int) -> dict[str, np.ndarray]:
        slots = np.arange(number * CHUNK, min((number + 1) * CHUNK, catalog.index.num_samples))
        table = pa.table({name: values(catalog.layout.ids(slots) if catalog.layout else slots)})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return {"ipc": np.frombuffer(sink.getvalue(), np.uint8)}

    stretches, within = np.divmod(catalog.slots(ids), CHUNK)
    found, places = [], []
    for number, at in groups(stretches):
        key = [name, number, CHUNK]
        copy = Selection(selection.reader).cached("column", key, functools.partial(fetch, number))
        found += pa.ipc.open_stream(pa.py_buffer(np.asarray(copy.open()["ipc"]))).read_all()[0].take(within[at]).chunks
        places.append(at)
    return pa.concat_arrays(found).take(np.concatenate(places).argsort(kind="stable"))


class Metadata:
    """The columns of some samples. `constants` are more of them, with one value for all."""

    def __init__(self, samples: Choosable, options: Options, constants: Mapping[str, str] | None = None) -> None:
        self.samples = samples
        self._options = options
        self.declared = {
            name: SampleColumn(lambda ids, value=value: pa.repeat(value, len(ids)), key=value)  # type: ignore[misc]
            for name, value in (constants or {}).items()
        }
        for name, column in samples.metadata().items():
            self.declared[f"{name}_" if name in self.declared else name] = self._with_copy(name, column)

    def _with_copy(self, name: str, column: SampleColumn) -> SampleColumn:
        samples = self.samples
        if not (column.stored and isinstance(samples, Selection)) or samples.reader.catalog.access == "local":
            return column
        values = functools.partial(_fetched_once, samples, name, column.values)
        in_dataset = column.in_dataset and functools.partial(
            _fetched_once, samples, f"{name} as rows", column.in_dataset
        )
        return column._replace(values=values, in_dataset=in_dataset)

    def _unknown(self, name: str, header: Sequence[str] = (), way_out: str = "Check the name") -> LoaderError:
        known = [*self.declared, *(cell for cell in header if cell not in self.declared)]
        return LoaderError(
            f"The samples have no column {name!r}, only {first_few(list(map(repr, known)), 40)}. {way_out}."
        )

    def column(self, name: str) -> SampleColumn:
        if not isinstance(name, str):
            raise TypeError(f"a column's name must be a string, not {name!r}")
        if name in self.declared:
            return self.declared[name]
        if not isinstance(self.samples, Selection):
            raise self._unknown(name, way_out="Check the name, or work out the ids yourself and pass them to select")
        reader = self.samples.reader
        own = name[:-1] if name.endswith("_") and name[:-1] in self.declared else name
        if reader.beside and (column := reader.beside.column(own, reader.record_numbers)):
            return column
        first = next(self.samples.chunks(1))
        dialect = reader.dialect()
        if dialect is None or reader.record_numbers(first) is None:
            stored = "A store has only what its loader read: name the column in columns=, and prepare it again"
            unread = "Check the name" + ", or add it to columns=" * bool(reader.catalog.about.options.get("columns"))
            raise self._unknown(name, way_out=stored if reader.catalog.about.prepared else unread)
        try:
            kept = Kept([own], copy_columns(reader, [own], dialect, self._options, "the choice"), for_choice=True)
        except LoaderError:
            header = [*header_of(reader, dialect, first), *(reader.beside.names() if reader.beside else ())]
            if find_column(own, header) is None:
                raise self._unknown(name, header) from None
            raise
        return SampleColumn(lambda ids: kept.columns(reader, ids)[own], key=["copy", own])

    def table(self, names: Sequence[str] | None) -> pa.Table:
        listed = [name for name, column in self.declared.items() if column.listed]
        columns = {name: self.column(name) for name in (listed if names is None else ["id", *names])}

        def chunk(name: str, ids: np.ndarray) -> pa.Array:
            values = looked_up(columns[name], ids)
            return values if name == "file" else plain(values)

        tables = [pa.table({name: chunk(name, ids) for name in columns}) for ids in self.samples.chunks()]
        return pa.concat_tables(tables, promote_options="permissive").unify_dictionaries()
