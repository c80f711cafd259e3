"""The input's own columns that a choice or `keep` names. A pass over the files copies them to the cache."""

from __future__ import annotations

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.arrays import groups
from raydata_loaders.columns import numerals
from raydata_loaders.columns.cells import one_array
from raydata_loaders.columns.codebook import load_table, packed_schema, save_table, unpacked_schema
from raydata_loaders.columns.store_as_file import AsFile
from raydata_loaders.errors import BadData, LoaderError, first_few
from raydata_loaders.files.listing import STORE_MARK, Listing, shown_path
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.formats.names import find_column
from raydata_loaders.formats.records import Records, counted_in, quiet
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.parts import FileRef
from raydata_loaders.index.reader import Reader
from raydata_loaders.index.scanner import Draft, Found, PartWriter, Piece, Runner, Scanner
from raydata_loaders.index.store.manifest import read_manifest
from raydata_loaders.index.store.scan import list_shards
from raydata_loaders.options import Options, strings
from raydata_loaders.runtime.catalogs import scan

_VERSION = 3  # Raise it when this scan alone would give another result for the same files.
_NUMBER = "#record"
_CHUNK_ROWS = 1 << 14
_CHUNK_BYTES = 4 << 20
_PIECE_BYTES = 16 << 20
_SPELT = b"spelt"  # In the metadata of a field whose cells are text with no type: the spellings that they have
_KEEP = "keep"
_DTYPES = {pa.int64(): "int64", pa.float64(): "float64", pa.bool_(): "bool"}


def _typed(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if column.type == kind:
        return column
    if pa.types.is_null(kind):
        return pa.nulls(len(column))
    if column.type == pa.string() and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        column = pc.if_else(pc.equal(column, ""), None, column)
    return column.cast(kind)


def _as_in_a_table(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if column.type == pa.string() and kind in _DTYPES:
        return numerals.as_numbers(column, _DTYPES[kind])
    return _typed(column, kind)


def _spelt_type(cells: pa.ChunkedArray) -> pa.DataType:
    """For `keep`, the cells of a CSV file are numbers only if those spell them again, so "007" and "1.10" stay text."""
    if cells.type != pa.string():  # The name of a folder gave it.
        return cells.type
    if pc.all(pc.equal(cells, "")).as_py():
        return pa.null()
    for kind in (pa.int64(), pa.float64()):
        with contextlib.suppress(pa.ArrowInvalid):
            again = _typed(cells, kind).cast(cells.type)
            if pc.all(pc.equal(again, pc.replace_substring_regex(cells, r"\.0$", ""))).as_py():
                return kind
    return pa.string()


def _spelt_field(who: str, name: str, cells: pa.ChunkedArray) -> pa.Field:
    if who == _KEEP:
        return pa.field(name, _spelt_type(cells), metadata={_SPELT: ""})
    return pa.field(name, pa.null(), metadata={_SPELT: " ".join(numerals.spellings(one_array(cells.cast("string"))))})


def _joined(who: str, name: str, fields: Sequence[pa.Field]) -> pa.Field:
    """For a choice, cells are the numbers that they are in a table's batch."""
    spelt = [field for field in fields if _SPELT in (field.metadata or {})]
    seen = {spelling for field in spelt for spelling in field.metadata[_SPELT].decode().split()}
    if seen or any(field.type == pa.string() for field in spelt):
        kind = pa.type_for_alias(numerals.dtype_of(seen) or "string")
        fields = [field.with_type(kind) if _SPELT in (field.metadata or {}) else field for field in fields]
    try:
        return pa.unify_schemas([pa.schema([field]) for field in fields], promote_options="permissive").field(0)
    except pa.ArrowException as error:
        raise LoaderError(f"{who} names {name!r}, whose type differs between rows ({error}). Give it one.") from None


def _lacks(where: object, who: str, name: str, others: Sequence[str]) -> LoaderError:
    only = f", only {first_few(list(map(repr, others)), 30)}" if others else ""
    return LoaderError(f"{where}: {who} names {name!r}, and there is no such column{only}. Check the name.")


class _Copier(Scanner):
    """The loader's own scan has judged the rows, so a bad one is only passed over."""

    recipe = "kept"
    extensions = None

    def __init__(self, names: Sequence[str], dialect: Dialect, texts: Sequence[str], who: str) -> None:
        """`texts` are the loader's columns. By those, a .txt file is plain lines or a table."""
        self._who = who
        self._names, self._dialect, self._texts = list(names), dialect, list(texts)

    def identity(self) -> Any:
        return [self.recipe, self._names, self._dialect.options(), self._texts, self._who, _VERSION]

    def pieces(self, name: str, size: int) -> list[tuple[int, int]]:
        return self._dialect.pieces(name, size, _PIECE_BYTES)

    def _is_spelt(self, records: Records, name: str) -> bool:
        return not records.typed and name not in self._texts

    def _cells(self, records: Records, name: str, column: pa.Array) -> pa.Array:
        blank_is_null = self._who != _KEEP and self._is_spelt(records, name) and column.type == pa.string()
        return numerals.without_blanks(column) if blank_is_null else column

    def _tables(self, records: Records, piece: Piece) -> Iterator[pa.Table]:
        waiting: list[pa.RecordBatch] = []
        form = self._dialect.format_of(piece.file.name)
        names = list(dict.fromkeys([*self._texts, *self._names])) if form == "txt" else self._names
        required, optional = ([], names) if form in ("json", "jsonl") else (names, [])
        for numbers, columns in records.batches(required, quiet, piece.start, piece.stop, optional):
            cells = [self._cells(records, name, columns[name]) for name in self._names]
            batch = pa.record_batch([*cells, pa.array(numbers)], [*self._names, _NUMBER])
            is_full = sum(map(len, waiting)) >= _CHUNK_ROWS or sum(each.nbytes for each in waiting) >= _CHUNK_BYTES
            if waiting and (is_full or batch.schema != waiting[0].schema):
                yield pa.Table.from_batches(waiting)
                waiting = []
            waiting.append(batch)
        if waiting:
            yield pa.Table.from_batches(waiting)

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        try:
            return self._copy(piece, out)
        except BadData as bad:  # The loader could read the file, so skipping it is no way out.
            where = shown_path(str(piece.file.location))
            raise LoaderError(
                f"{where}: {self._who} names {first_few(list(map(repr, self._names)))}, and {bad.problem}."
            ) from None

    def _copy(self, piece: Piece, out: PartWriter) -> Found:
        records = Records(piece.file, self._dialect, out.limits)
        header, chunks, rows = records.columns(), [], 0
        absent = [name for name in self._names if find_column(name, header) is None]
        for table in self._tables(records, piece):
            fields = [
                _spelt_field(self._who, name, table[name]) if self._is_spelt(records, name) else table.field(name)
                for name in self._names
            ]
            absent = [name for name in absent if table[name].null_count == len(table)]
            chunks.append((table[_NUMBER][-1].as_py(), save_table(out, table), packed_schema(pa.schema(fields))))
            rows += len(table)
        return Found(rows, {"chunks": chunks, "absent": absent, "header": header}, lines=records.count)

    def merge(self, draft: Draft, run: Runner) -> None:
        """A key that only some records of JSON have is null in the others.

        A file's chunk has its records up to the number `last`, each with its number less `before`.
        """
        chunks = defaultdict[str, list[Any]](list)
        schemas = dict[str, None]()
        for number, before, found in draft.pieces():
            for last, ref, schema in found.info["chunks"]:
                chunks[draft.listing.names[number]].append((before + last, before, ref))
                schemas[schema] = None
        infos = [found.info for _, _, found in draft.pieces()]
        for name in self._names:
            if all(name in info["absent"] for info in infos):
                raise _lacks(draft.shown(0), self._who, name, infos[0]["header"])
        types = list(map(unpacked_schema, schemas))
        fields = [
            _joined(self._who, name, [each.field(name) for each in types]).remove_metadata() for name in self._names
        ]
        draft.tables = {"chunks": chunks, "types": packed_schema(pa.schema(fields))}


def copy_columns(reader: Reader, names: Sequence[str], dialect: Dialect, options: Options, who: str) -> Catalog:
    """An error says `who` named them."""
    index, base = reader.catalog.index, reader.catalog.places.base
    options_of_scan = reader.catalog.about.options
    texts = strings("text", options_of_scan["text"] or "text") if "text" in options_of_scan else ()
    scanner: Scanner = _Copier(names, dialect, texts, who)
    listing = Listing(base, index.names(), np.array(index.arrays["stats"]))
    if listing.names == [STORE_MARK]:
        manifest = read_manifest(base)
        scanner, listing = AsFile(scanner, manifest), list_shards(base, manifest)
    else:
        listing = listing.subset(np.flatnonzero(np.diff(index.starts)).tolist())
    return scan(scanner, listing, replace(options, on_error="raise"))


def header_of(reader: Reader, dialect: Dialect | None, sample: np.ndarray) -> list[str]:
    catalog = reader.catalog
    if dialect is not None:
        with contextlib.suppress(BadData):
            return Records(catalog.input(int(catalog.index.find(sample)[0][0])), dialect, catalog.limits).columns()
    return []


@dataclass(frozen=True)
class Kept:
    """Of the `names`, `copies` has those that come from the files. The reader's index has the others."""

    names: Sequence[str] = ()
    copies: Catalog | None = None
    for_choice: bool = False

    @classmethod
    def open(cls, reader: Reader | None, names: Sequence[str], options: Options) -> Kept:
        if not names:
            return cls()
        if reader is None:
            raise LoaderError("keep is for samples that are rows of files. Drop it, or return the column from a step.")
        first = np.zeros(1, np.int64)
        dialect, held = reader.dialect(), reader.originals(first, Gatherer(reader.catalog, stage=False))
        header = header_of(reader, dialect, first) if held else []
        copied = [name for name in names if name not in held or find_column(name, header) is not None]
        if not copied:
            return cls(names)
        if dialect is None:
            raise _lacks(reader.catalog.places.base, _KEEP, copied[0], list(held))
        return cls(names, copy_columns(reader, copied, dialect, options, _KEEP))

    @property
    def types(self) -> str | None:
        return self.copies.index.tables["types"] if self.copies else None

    def _of_file(self, name: str, numbers: np.ndarray, shown: str) -> Iterator[pa.Table]:
        """The records with these ascending `numbers`."""
        assert self.copies and self.types
        types, own = unpacked_schema(self.types), self.copies.index.tables["chunks"][name]
        typed = _as_in_a_table if self.for_choice else _typed
        while len(numbers):
            last, before, ref = own[min(len(own) - 1, bisect.bisect_left(own, numbers[0], key=lambda chunk: chunk[0]))]
            wanted, numbers = np.split(numbers, [max(1, int(numbers.searchsorted(last, side="right")))])
            table = load_table(self.copies.places.cache, FileRef(*ref))
            rows = pc.index_in(wanted - before, table[_NUMBER].combine_chunks())
            if rows.null_count:
                place = f"{counted_in(name)} {wanted[pc.index(rows.is_null(), True).as_py()]:,}"
                raise LoaderError(
                    f"{shown}, {place}: a value of {first_few(types.names)} does not fit its column. Mend it."
                )
            table = table.take(rows)
            try:
                yield pa.table([typed(table[field.name], field.type) for field in types], schema=types)
            except pa.ArrowException as error:
                raise LoaderError(
                    f"{shown}: {first_few(types.names)} does not fit one type ({error}). Mend it."
                ) from None

    def columns(self, reader: Reader | None, ids: np.ndarray) -> dict[str, Any]:
        """Of the ascending `ids`."""
        if reader is None or not self.names:
            return {}
        catalog, found = reader.catalog, {}
        if self.copies:
            numbers = reader.record_numbers(ids)
            assert numbers is not None
            table = pa.concat_tables(
                table
                for file, at in groups(catalog.index.find(ids)[0])
                for table in self._of_file(catalog.index.name(file), numbers[at], catalog.shown(file))
            )
            found = dict(zip(table.column_names, table.columns, strict=True))
        if len(found) < len(self.names):
            found = reader.originals(ids, Gatherer(catalog, stage=False), self.names) | found
        return {name: found[name] for name in self.names}
