"""Scanning tables. Each part is written as its own rows suggest, and written again if the whole table disagrees."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import Column, Ragged
from raydata_loaders.columns.arrow_types import chunk_of
from raydata_loaders.columns.cells import Cells, Chunk, checked_bytes, conformed, joined, one_array
from raydata_loaders.columns.numerals import is_number, spelling, spellings
from raydata_loaders.columns.record import cells_of, chunk_from, pack
from raydata_loaders.columns.schema import NUMBERS, ROW, ROW_FIELD, TEXT, Schema, finished, join, join_all
from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import File
from raydata_loaders.formats.dialect import EXTENSIONS, Dialect, ending_of
from raydata_loaders.formats.names import NoColumn, two_spellings
from raydata_loaders.formats.records import Records
from raydata_loaders.index.assembly import read_spans
from raydata_loaders.index.catalog import Places
from raydata_loaders.index.parts import FileRef, Part, Span
from raydata_loaders.index.scanner import Call, Draft, Found, PartWriter, Piece, Runner, Scanner
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.kinds.tables import tensor_files
from raydata_loaders.kinds.tables.origins import PartOrigin, is_shard
from raydata_loaders.kinds.tables.shards import scan_shard

_VERSION = 4  # Raise it when this scan alone would give another result for the same files.
CHUNK_BYTES = 32 << 20
# Each piece of an Arrow stream reads through those before it, so only a huge one is cut.
_PIECE_BYTES = {"parquet": 32 << 20, "arrow": 1 << 30}
_TEXT_PIECE_BYTES = 8 << 20
_JUDGED_ROWS = 1000
_NAME_OF_IDS = re.compile(r"(?i:(^|[\W_])(id|idx|uid|key))$|[a-z]I[dD]$")


def _array(span: Span, places: Places) -> np.ndarray:
    return next(read_spans([span], places, places.cache.limits.requests))


def write_chunk(chunk: Chunk, numbers: np.ndarray, out: PartWriter, beside: Samples) -> Schema:
    """One part, of the rows with these `numbers`. The columns `beside` them are stored as they are."""
    schema = Schema(chunk.schema.rows, (*chunk.schema.fields, ROW_FIELD))
    columns = cells_of(chunk, chunk.schema) | {ROW: Cells(numbers - numbers[0])}
    out.write(schema.rows, {**pack(columns, schema.rows, schema), **beside}, {})
    return schema


def _rewrite(part: Part, own: Schema, whole: Schema, places: Places) -> tuple[Part, list[FileRef], Schema]:
    samples: dict[str, Column | Ragged] = {}
    for name, stored in part.columns.items():
        values = _array(stored.values, places)
        ends = stored.offsets and _array(stored.offsets, places)
        samples[name] = Column(values, stored.coding) if ends is None else Ragged(values, np.diff(ends))
    chunk, out = conformed(chunk_from(samples, own), whole), PartWriter(places.cache, places.cache.limits)
    keys = {NUMBERS, *(field.key for field in own.fields)}
    beside = {name: values for name, values in samples.items() if name not in keys}
    out.write(part.rows, pack(cells_of(chunk, whole), part.rows, whole) | beside, {})
    return out.parts[0][1], out.files, chunk.schema


def _chunks(
    records: Records, piece: Piece, named: Sequence[str] | None, loose: bool, out: PartWriter
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Of about `CHUNK_BYTES`, each with the numbers of its rows."""
    chunks, numbers, size = list[Chunk](), list[np.ndarray](), 0
    # A record of JSON that lacks a key has a null there, unless the user named that key.
    optional = records.all_columns(piece.start, piece.stop) if named is None and loose and records.typed else ()
    for late, first in records.respelt.items():
        out.notice(*two_spellings(first, late))
    for rows, columns in records.batches(() if optional else named, out.reject, piece.start, piece.stop, optional):
        chunks.append(chunk_of(columns, loose, not records.typed))
        numbers.append(rows)
        if (size := size + chunks[-1].table.nbytes) >= CHUNK_BYTES:
            full = joined(chunks), np.concatenate(numbers)
            chunks, numbers, size = [], [], 0  # They are freed before the caller makes its own copies.
            yield full
            del full
    if chunks:
        yield joined(chunks), np.concatenate(numbers)


def _notice_quoted_numbers(chunk: Chunk, row: int, out: PartWriter) -> None:
    for field in chunk.schema.fields:
        first = one_array(chunk.table[field.name][:_JUDGED_ROWS])
        if (
            field.kind == TEXT
            and not _NAME_OF_IDS.search(field.name)
            and (kinds := set(spellings(first)))
            and kinds <= {"int", "float"}
        ):
            problem = f"the column {field.name!r} has numbers in quotes, which may be meant as numbers or as text"
            fix = "Write them without quotes, or list the columns that you want in columns="
            out.notice("quoted_numbers", problem, fix, row)


def _number_in_doubtful_header(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str | None:
    """A name that is a number, unless the first rows show that the header is no row."""
    columns = [[cell for cell in cells if cell.strip()] for cells in zip(*rows, strict=True)]
    for name, cells in zip(header, columns, strict=False):
        is_word = name.strip() and spelling(name) == "word"
        if is_word and cells and all(map(is_number, cells)):
            return None
    # pandas numbers the columns of an array. A row would not be the only one with whole numbers.
    named = [(name, cells) for name, cells in zip(header, columns, strict=False) if name.strip()]
    counted = all(name == str(at) and not any(map(str.isdecimal, cells)) for at, (name, cells) in enumerate(named))
    return None if counted and len(named) > 2 else next(filter(is_number, header), None)


class TableScanner(Scanner):
    recipe = "table"
    other_stores: ClassVar[tuple[str, ...]] = ("chess", "custom")  # Those are plain tables too.
    extensions = (*(ending for ending in EXTENSIONS if ending_of(f"a{ending}") != ".txt"), *tensor_files.EXTENSIONS)
    natural = True

    def __init__(self, columns: Sequence[str] | None, dialect: Dialect) -> None:
        self._columns, self._dialect = columns, dialect

    def options(self) -> dict[str, Any]:
        return {"columns": self._columns and list(self._columns), **self._dialect.options()}

    def identity(self) -> Any:
        return [self.options(), CHUNK_BYTES, _VERSION]

    def contradictions(self, manifest: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        return {name: pair for name, pair in super().contradictions(manifest).items() if name != "columns"}

    def _columnar(self, name: str) -> bool:
        return self._dialect.format_of(name) in _PIECE_BYTES

    def pieces(self, name: str, size: int) -> list[tuple[int, int]]:
        if is_shard(name):
            return [(0, size)]
        return self._dialect.pieces(name, size, _PIECE_BYTES.get(self._dialect.format_of(name), _TEXT_PIECE_BYTES))

    def cost(self, name: str, size: int) -> int:
        return (16 << 10) + (size // 4 if is_shard(name) else size if self._columnar(name) else 4 * size)

    def reads_all(self, file: File) -> bool:
        """A checksum of a columnar file would fetch it a second time, so one is taken of the values."""
        return not self._columnar(file.name)

    def wants_a_copy(self, file: File) -> bool:
        return is_shard(file.name)

    def _scan_records(self, records: Records, piece: Piece, out: PartWriter) -> Iterator[tuple[Schema, int]]:
        loose, checks = not self._columnar(piece.file.name), defaultdict[str, list[int]](lambda: [0, 0, 0])
        header_is_open = not (records.typed or piece.start or self._columns or self._dialect.names)
        if header_is_open and (number := _number_in_doubtful_header(*records.peek())):
            problem = f"its first row has the number {number!r}, so it may be a header or a sample"
            fix = "For a sample, name each column with names=. For a header, list the columns to read in columns="
            out.notice("numbers_in_header", problem, fix)
            return
        for chunk, numbers in _chunks(records, piece, self._columns, loose, out):
            rows = chunk.schema.rows
            for name, cells in () if loose else cells_of(chunk, chunk.schema).items():
                checks[name] = [crc32(*pair) for pair in zip(checked_bytes(cells, rows), checks[name], strict=True)]
            if loose and records.typed and self._columns is None:
                _notice_quoted_numbers(chunk, int(numbers[0]), out)
            yield write_chunk(chunk, numbers, out, {}), int(numbers[0])
        if not loose:
            out.note_contents(np.array([checks[name] for name in sorted(checks)], "<u4"))

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        try:
            if is_shard(piece.file.name):
                parts, counts, lines = list(scan_shard(piece.file, self._columns, out)), Counter[str](), 0
            else:
                records = Records(piece.file, self._dialect, out.limits, out.notice)
                parts, counts, lines = list(self._scan_records(records, piece, out)), records.counts, records.count
        except NoColumn as bad:
            raise NoColumn(bad.problem, bad.fix.replace("text= and columns=", "columns=")) from None
        info = [(schema.dump(), base, piece.start, piece.stop) for schema, base in parts]
        return Found(sum(schema.rows for schema, _ in parts), info, counts, lines)

    def _agreeing(self, draft: Draft) -> dict[int, list[Schema]]:
        """The schemas of each good file's parts. A file is bad if it does not fit those of the commonest kind."""
        schemas = {
            number: [Schema.parse(entry[0]) for found in pieces for entry in found.info]
            for number, pieces in draft.found.items()
            if any(found.samples for found in pieces)
        }
        kinds = {
            number: frozenset((f.layout[:4], f.is_time, f.declared and f.longest) for f in parts[0].fields)
            for number, parts in schemas.items()
        }
        counts, model, common = Counter(kinds.values()), "", None
        for number in sorted(schemas, key=lambda number: -counts[kinds[number]]):
            name = draft.listing.names[number]
            try:
                own = join_all(schemas[number])
            except BadData as bad:
                draft.drop(number, bad)
                continue
            try:
                common, model = (own, name) if common is None else (join(common, own), model)
            except BadData as bad:
                draft.drop(number, BadData(f"it does not fit {model}: {bad.problem}", bad.fix))
        if common is None:
            raise LoaderError(f"{draft.skipped[-1]}. {draft.skipped[-1].fix}.")
        return {number: parts for number, parts in schemas.items() if number in draft.found}

    def merge(self, draft: Draft, run: Runner) -> None:
        schemas = [schema for parts in self._agreeing(draft).values() for schema in parts]
        whole, places = finished(join_all(schemas)), Places(draft.listing.base, draft.cache)
        draft.parts = [(owner, part) for owner, part in draft.parts if owner in draft.found]
        odd = [at for at, schema in enumerate(schemas) if not schema.is_stored_as(whole)]
        calls = [
            Call(functools.partial(_rewrite, part, schemas[at], whole, places), [draft.listing.names[owner or 0]])
            for at in odd
            for owner, part in [draft.parts[at]]
        ]
        for at, (part, files, schema) in zip(odd, run("Converting", calls), strict=True):
            draft.parts[at], schemas[at] = (draft.parts[at][0], part), schema
            draft.files += files
        draft.meta = {"schema": finished(join_all(schemas)).dump()}
        draft.tables = {"columns": self.options()["columns"], "origins": list(_origins(draft))}


def _origins(draft: Draft) -> Iterator[PartOrigin]:
    first = 0
    for _, before, found in draft.pieces():
        for (rows, _), base, start, stop in found.info:
            yield PartOrigin(first, base, before, start, stop)
            first += rows
