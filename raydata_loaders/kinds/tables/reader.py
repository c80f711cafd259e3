"""Tables: a sample is one row."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_loaders.arrays import Column, carrier
from raydata_loaders.columns.cells import Cells, for_people, to_arrow, to_cells
from raydata_loaders.columns.keys import keys_of
from raydata_loaders.columns.labels import class_ids, class_name, numbered
from raydata_loaders.columns.record import Record, stored_apart, unpack
from raydata_loaders.columns.schema import ARRAY, BYTES, NUMBER, NUMBERS, ROW, TEXT, Field, batch_key
from raydata_loaders.errors import BadData, LoaderError, Skipped
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.formats.records import counted_in
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Fetched, Gatherer
from raydata_loaders.index.metadata import Lookup, SampleColumn
from raydata_loaders.index.protocols import Description, Rows, Storage, damaged_rows
from raydata_loaders.index.reader import BadRows, Read, Reader, Request
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.kinds.tables.choice import Choice, everything, null_is_bad, schema_of
from raydata_loaders.kinds.tables.origins import PartOrigin, is_shard, unread_strings
from raydata_loaders.plan.batching import Budget

_FILL_IN = "Fill it in or leave the column out with columns="


class TableReader(Reader):
    of_records = True
    derived: tuple[str, ...] = ("labels",)

    def __init__(self, catalog: Catalog, choice: Choice | None = None, max_tokens: int | None = None) -> None:
        super().__init__(catalog)
        self._schema, self._max_tokens = schema_of(catalog), max_tokens
        self._choice = choice or everything(self._schema)
        self._fields = self._choice.fields
        self._record = Record(self._schema) if "schema" in catalog.about.meta else None
        arrays = [field for field in self._fields if field.kind == ARRAY]
        self._measured = [field for field in arrays if field.varies] or arrays
        if max_tokens is not None:
            if not arrays:
                raise LoaderError(
                    "max_tokens goes by the lengths of lists, and no column of the batch has any. Drop it."
                )
            self.batching = Budget(max_tokens, "max_tokens")

    def options(self) -> dict[str, Any]:
        columns = sorted(
            (field.key, field.dtype or (BYTES if field.kind == BYTES else "class"), *field.item)
            for field in self._fields
        )
        described = ", ".join(" ".join(map(str, column)) for column in columns)
        return {"columns": described, "labels": self._choice.classes_digest, "max_tokens": self._max_tokens}

    @functools.cached_property
    def _labels(self) -> dict[str, list[str]]:
        return self._choice.labels()

    @functools.cached_property
    def _class_ids(self) -> dict[str, dict[str, int]]:
        return {column: numbered(names) for column, names in self._labels.items()}

    def tables(self) -> dict[str, Any]:
        return {"labels": {column: list(names) for column, names in self._labels.items()}}

    def id_tables(self) -> dict[str, Sequence[str]]:
        return {f"{column!r} classes": names for column, names in self._labels.items()}

    def ragged_keys(self) -> Sequence[str]:
        return [field.key for field in self._fields if field.varies]

    def _lengths(self, field: Field, ids: np.ndarray | None) -> np.ndarray:
        if field.ragged:
            return self.catalog.index_column(f"{field.key}/length", ids)
        return np.full(self._schema.rows if ids is None else len(ids), field.longest if field.kind == ARRAY else 1)

    def lengths(self, ids: np.ndarray | None, key: str | None = None) -> np.ndarray:
        return np.max([self._lengths(field, ids) for field in self._measured], axis=0)

    def length_options(self) -> Any:
        return sorted(field.key for field in self._measured)

    def _mean_bytes(self, fields: Sequence[Field]) -> int:
        def items(field: Field) -> float:
            if field.ragged:
                return self.catalog.summary(f"{field.key}/length").mean
            return field.longest if field.kind == ARRAY else 1

        return int(sum(carrier(f.dtype or "uint8").itemsize * math.prod(f.item) * items(f) for f in fields))

    def row_bytes(self) -> int:
        return self._mean_bytes(self._fields)

    def keys(self, ids: np.ndarray) -> np.ndarray | None:
        return keys_of(self.catalog, ids)

    # Reading

    def _skipped(self, sample: int, bad: BadData) -> Skipped:
        files, rows = self.catalog.index.find(np.array([sample]))
        unit, number = list(self._position(sample, int(rows[0])).items())[-1]
        return bad.at(self.catalog.shown(int(files[0])), f"{unit} {number:,}")

    def first_null(self) -> list[Skipped]:
        """Of those that are bad data, if the batch's columns have any."""
        fields = sorted(filter(null_is_bad, self._fields), key=lambda field: field.first_null)
        return [
            self._skipped(f.first_null, BadData(f"{f.name} is null ({f.nulls:,} in all)", _FILL_IN)) for f in fields[:1]
        ]

    def _classes(self, field: Field, values: pa.Array, faults: dict[int, BadData]) -> Column:
        return Column.of(class_ids(field.name, values, self._class_ids[field.name], faults))

    def _fetch(self, ids: np.ndarray, gather: Gatherer) -> tuple[Fetched, dict[str, Column], BadRows]:
        """All that was fetched, and the columns whose rows have one shape."""
        record, fields, faults = self._record, self._fields, dict[int, BadData]()
        names = [field.key for field in fields if record is None or stored_apart(field)]
        packed = record is not None and any(field.kind == NUMBER or field.nulls for field in fields)
        fetched, columns = gather.fetch(ids, [NUMBERS, *names] if packed else names), {}
        records: Any = fetched.rows(NUMBERS).values if packed else None
        for field in fields:
            if record and null_is_bad(field):
                rows = np.flatnonzero(record.nulls(records, field.name)).tolist()
                faults = dict.fromkeys(rows, BadData(f"{field.name} is null", _FILL_IN)) | faults
            if record and field.kind == NUMBER:
                columns[field.key] = Column.of(record.number(records, field.name), field.dtype)
            elif field.kind == TEXT:
                texts: Any = fetched.whole(field.key)
                columns[field.key] = self._classes(field, to_arrow(field, Cells(texts.values, texts.lengths)), faults)
            elif not field.ragged:
                columns[field.key] = fetched.rows(field.key)
            elif field.kind == ARRAY and not field.varies:
                values = np.zeros((len(ids) * field.longest, *field.item), carrier(field.dtype))
                fetched.copy(field.key, values, np.arange(len(ids)) * field.longest)
                columns[field.key] = Column.of(values.reshape(len(ids), field.longest, *field.item), field.dtype)
            if field.kind == NUMBER and field.name in self._labels:
                columns[field.key] = self._classes(field, pa.array(columns[field.key].wide()), faults)
        bad = {row: self._skipped(int(ids[row]), fault) for row, fault in faults.items()}
        return fetched, columns, bad | damaged_rows(self.catalog, ids)

    def read(self, request: Request) -> Read:
        fetched, columns, bad = self._fetch(request.ids, request.gather)
        out = Read({}, bad)
        for field in self._fields:
            if field.varies:
                lengths, item = self._lengths(field, request.ids), np.zeros(field.item, carrier(field.dtype))
                fetched.copy(field.key, *out.add_ragged(field.key, lengths, request, item, field.dtype))
            else:
                out.columns[field.key] = columns[field.key]
        return out

    def rows(self, request: Request) -> tuple[Rows, BadRows]:
        fetched, columns, bad = self._fetch(request.ids, request.gather)
        rows: dict[str, Any] = {}
        for field in self._fields:
            values: Any = columns[field.key] if field.key in columns else fetched.whole(field.key)
            rows[field.key] = to_arrow(field, Cells(values.values, values.lengths)) if field.kind == BYTES else values
        return rows, bad

    def others(self, ids: np.ndarray, gather: Gatherer) -> dict[str, Any]:
        """The strings, bytes, nested values and numbers with nulls that stay out of a batch, as Arrow arrays."""
        unfit = (f for f in self._schema.fields if f.kind not in (NUMBER, ARRAY) or null_is_bad(f))
        fields = [field for field in unfit if field not in self._fields]
        return {batch_key(name): values for name, values in self._as_arrow(fields, ids, gather).items()}

    def _as_arrow(self, fields: Sequence[Field], ids: np.ndarray, gather: Gatherer) -> dict[str, pa.Array]:
        if not fields or self._record is None:
            return {}
        samples = gather.whole(ids, [NUMBERS, *(field.key for field in fields if stored_apart(field))])
        return {field.name: for_people(field, unpack(samples, self._record, field)) for field in fields}

    # Looking

    @functools.cached_property
    def _origins(self) -> list[PartOrigin]:
        return [PartOrigin(*saved) for saved in self.catalog.index.tables.get("origins", ())]

    def _origin(self, sample: int) -> tuple[PartOrigin, int]:
        """With the row's number in its piece."""
        assert self._record is not None
        origin = self._origins[bisect.bisect(self._origins, sample, key=lambda origin: origin.first) - 1]
        records = Gatherer(self.catalog, stage=False).fetch(np.array([sample]), [NUMBERS]).rows(NUMBERS).values
        return origin, origin.base + int(self._record.number(records, ROW)[0])

    def _position(self, sample: int, row: int) -> dict[str, int]:
        name = self.catalog.index.name(int(self.catalog.index.find(np.array([sample]))[0][0]))
        if not self._origins or is_shard(name) or name.lower().endswith((".parquet", ".arrow", ".feather")):
            return {"row": row}
        origin, number = self._origin(sample)
        return {"row": row, counted_in(name): origin.before + number}

    def place(self, sample: int, row: int) -> dict[str, Any]:
        ids, about = np.array([sample]), self.catalog.about
        found = {name: values[0].as_py() for name, values in self.others(ids, Gatherer(self.catalog, False)).items()}
        if about.options.get("columns") and not about.prepared:
            file = self.catalog.input(int(self.catalog.index.find(ids)[0][0]))
            found |= unread_strings(file, *self._origin(sample), about.options, self.catalog.limits)
        place = self._position(sample, row)
        return place | {f"{name}_" if name in ("file", *place) else name: value for name, value in found.items()}

    def describe(self, ids: np.ndarray) -> Description:
        columns = self._fetch(ids, Gatherer(self.catalog, stage=False))[1] if self._labels else {}
        classes = {
            field.name: [self._labels[field.name][at] for at in columns[field.key].values.tolist() if at >= 0]
            for field in self._fields
            if field.name in self._labels
        }
        return Description("items", self.lengths(ids) if self._measured else np.ones(len(ids), np.int64), classes)

    def preview(self, batch: Mapping[str, Any], row: int) -> str:
        cells = []
        for field in self._fields:
            value = batch[field.key][row]
            shown = (
                self._labels[field.name][value]
                if field.name in self._labels
                else list(value.shape) or f"{value.item():.6g}"
            )
            cells.append(f"{field.name}={shown}")
        return " ".join(cells)

    # Choosing

    def _arrow(self, field: Field, ids: np.ndarray) -> pa.Array:
        gather = Gatherer(self.catalog, stage=False)
        if self._record is None:
            return for_people(field, Cells(gather.fetch(ids, [field.key]).rows(field.key).wide()))
        if stored_apart(field):
            return self._as_arrow([field], ids, gather)[field.name]
        return for_people(field, unpack({NUMBERS: Column.of(gather.sweep(ids, NUMBERS))}, self._record, field))

    def _class_names(self, field: Field, ids: np.ndarray) -> pa.Array:
        coded = self._arrow(field, ids).dictionary_encode()
        names = pa.array([class_name(name) or None for name in coded.dictionary.to_pylist()], pa.string())
        return names.take(coded.indices)

    def _in_batch(self, field: Field, ids: np.ndarray) -> np.ndarray:
        values = self._arrow(field, ids)
        if field.name in self._labels:
            return self._classes(field, values.fill_null("" if field.kind == TEXT else 0), {}).values
        return to_cells(field, values).values

    def _carries(self, field: Field) -> bool:
        """Whether a Dataset has this column as it is, though no batch does."""
        return False

    def _column(self, field: Field) -> SampleColumn:
        values = functools.partial(self._arrow, field)
        small = field.kind in (NUMBER, TEXT)
        in_dataset: Lookup | None = values if self._carries(field) else None
        if small and field in self._fields:
            in_dataset = functools.partial(self._in_batch, field)
            values = functools.partial(self._class_names, field) if field.kind == TEXT else values
        return SampleColumn(values, in_dataset, stored=True, listed=small and "complex" not in field.dtype)

    def metadata(self) -> dict[str, SampleColumn]:
        fields = [field for field in self._schema.fields if not field.name.startswith("#")]
        columns = {field.key: self._column(field) for field in fields if self._record or not field.ragged}
        varying = [field for field in self._fields if field.varies]
        for field in varying:
            lengths = functools.partial(self._lengths, field)
            columns.setdefault(f"{field.key}_lengths", SampleColumn(lengths, lengths, listed=len(varying) > 1))
        own = {"length_" if "length" in columns else "length": SampleColumn(self.lengths)} if varying else {}
        return own | columns

    # Results

    def sorting_lengths(self, ids: np.ndarray) -> np.ndarray | None:
        return self.lengths(ids) if self._measured else self._sizes(self._fields, ids)

    def _sizes(self, fields: Sequence[Field], ids: np.ndarray) -> np.ndarray | None:
        lengths = [self._lengths(field, ids) for field in fields if field.ragged]
        return np.sum(lengths, axis=0) if lengths else None

    def dialect(self) -> Dialect | None:
        return None if any(map(is_shard, self.catalog.index.names())) else super().dialect()

    def record_numbers(self, ids: np.ndarray) -> np.ndarray | None:
        if not (self._record and self._origins):
            return None
        firsts, offsets = np.array([(origin.first, origin.before + origin.base) for origin in self._origins]).T
        records = Gatherer(self.catalog, stage=False).fetch(ids, [NUMBERS]).rows(NUMBERS).values
        return offsets[firsts.searchsorted(ids, side="right") - 1] + self._record.number(records, ROW)

    def originals(self, ids: np.ndarray, gather: Gatherer, names: Collection[str] | None = None) -> dict[str, pa.Array]:
        fields = [f for f in self._schema.fields if not f.name.startswith("#") and (names is None or f.name in names)]
        return self._as_arrow(fields, ids, gather)

    # Storing

    def _stored_names(self) -> list[str]:
        apart = [field.key for field in self._schema.fields if self._record is None or stored_apart(field)]
        index_columns = [
            name for name in self.catalog.about.index_columns if f"sample/{name}" in self.catalog.index.arrays
        ]
        return [*(apart if self._record is None else [NUMBERS, *sorted(apart)]), *index_columns]

    def samples(self, ids: np.ndarray, gather: Gatherer) -> tuple[Samples, BadRows]:
        return gather.whole(ids, self._stored_names()), damaged_rows(self.catalog, ids)

    def storage(self) -> Storage:
        index, index_columns = self.catalog.index, self.catalog.about.index_columns
        forms = [index.form(name) for name in self._stored_names() if name not in index_columns]
        sizes = np.diff(index.starts) * sum(form.item_bytes for form in forms if not form.ragged)
        for field in filter(lambda field: field.ragged, self._schema.fields):
            sizes += self.catalog.sum_by_file(f"{field.key}/length") * index.form(field.key).item_bytes
        if self._record is None:
            return Storage(sizes, index.tables)
        key = [self._schema.layout, self._units()]
        return Storage(sizes, {**index.tables, "columns": self._choice.named, **self.tables()}, key)

    def _units(self) -> dict[str, str]:
        """Another file can change them."""
        return {field.name: field.unit for field in self._schema.fields if field.unit}

    def settings(self) -> Any:
        return [super().settings(), self._units()]


class TableRows(TableReader):
    """For a Dataset, which can carry `strings` too. With `marked`, the column `valid` says which rows are good."""

    def __init__(self, catalog: Catalog, choice: Choice, strings: bool, marked: bool) -> None:
        super().__init__(catalog, choice)
        self._strings, self._marked = strings, marked

    def row_bytes(self) -> int:
        return self._mean_bytes(self._schema.fields if self._strings else self._fields)

    def settings(self) -> Any:
        return [super().settings(), self._strings]

    def _carries(self, field: Field) -> bool:
        return self._strings and field.kind != ARRAY

    def sorting_lengths(self, ids: np.ndarray) -> np.ndarray | None:
        return self._sizes(self._schema.fields, ids) if self._strings else super().sorting_lengths(ids)

    def rows(self, request: Request) -> tuple[Rows, BadRows]:
        rows, bad = super().rows(request)
        more = self.others(request.ids, request.gather) if self._strings else {}
        valid = {"valid": ~np.isin(np.arange(len(request.ids)), list(bad))} if self._marked else {}
        return {**rows, **more, **valid}, bad
