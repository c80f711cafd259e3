"""The two forms of a folder of results: plain Parquet, and the store of a table."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import pyarrow as pa

from raydata_loaders.columns.arrow_types import chunk_of
from raydata_loaders.columns.cells import Chunk
from raydata_loaders.columns.codebook import packed_schema
from raydata_loaders.columns.keys import key_field
from raydata_loaders.columns.schema import Schema
from raydata_loaders.columns.store_as_file import plain_table
from raydata_loaders.columns.table_store import TableIndex, TableShard, alike, store_chunk, stored_chunk
from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import INCOMPLETE_MARK, PART_NAME, STORE_MARK
from raydata_loaders.files.location import Location
from raydata_loaders.files.locks import local_lock
from raydata_loaders.files.requests import each
from raydata_loaders.index.scanner import Call, Runner
from raydata_loaders.index.store.folder import claim, delete_files, writing
from raydata_loaders.index.store.manifest import fits_its_name
from raydata_loaders.results.parts import NOTES, ResultPart, write_note
from raydata_loaders.results.tables import conformed


@dataclass(frozen=True)
class Encoder(abc.ABC):
    folder: Location

    @property
    @abc.abstractmethod
    def mark(self) -> Location:
        """The file that says that the folder is ours."""

    @abc.abstractmethod
    def writing(self) -> AbstractContextManager[None]: ...

    @abc.abstractmethod
    def _encode(self, part: ResultPart, table: pa.Table, number: int | None) -> ResultPart: ...

    def write(self, part: ResultPart, table: pa.Table, number: int | None = None) -> ResultPart:
        """A part counts as finished once it has its note. With no `number`, its place is not known yet."""
        part = self._encode(part, table, number) if part.rows else part
        write_note(self.folder, part)
        return part

    @abc.abstractmethod
    def read(self, part: ResultPart) -> pa.Table: ...

    @abc.abstractmethod
    def sound(self, parts: Sequence[ResultPart], run: Runner) -> list[ResultPart]:
        """Those whose files are there and whole."""

    def begin(self, kept: Mapping[int, ResultPart], count: int) -> dict[int, ResultPart]:
        """Make room for `count` parts, of which those with these numbers are there already."""
        return dict(kept)

    @abc.abstractmethod
    def finish(self, parts: Sequence[ResultPart], types: pa.Schema, run: Runner) -> int:
        """Give all parts these `types`, and complete the folder. Returns its bytes."""


def _part_name(part: ResultPart, number: int | None) -> str:
    return f"{NOTES}/part-0000000-{part.key}.parquet" if number is None else f"part-{number:07}-{part.key}.parquet"


class ParquetEncoder(Encoder):
    """Readers take every part that they see, so outdated ones go before any new one comes."""

    @property
    def mark(self) -> Location:
        return self.folder / NOTES / "about.txt"

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        about = b"With these notes, prepare of raydata-loaders redoes only the parts that changed.\n"
        if claim(self.folder, self.mark, about, "Parquet that prepare wrote"):
            self._mark_incomplete()
        with local_lock(self.folder / NOTES, "lock"):
            yield

    def _mark_incomplete(self) -> None:
        (self.folder / INCOMPLETE_MARK).write_bytes(b"Some parts are missing. Run prepare again to finish them.\n")

    def _encode(self, part: ResultPart, table: pa.Table, number: int | None) -> ResultPart:
        import pyarrow.parquet as pq

        sink, name = pa.BufferOutputStream(), _part_name(part, number)
        texts = [field.name for field in table.schema if field.type in (pa.string(), pa.large_string())]
        try:
            pq.write_table(table, sink, use_dictionary=texts, write_page_checksum=True)
        except pa.ArrowException as error:
            raise LoaderError(f"prepare: Parquet cannot hold a column ({error}). Convert it in a step.") from None
        return replace(part, file=name, bytes=(self.folder / name).write_bytes(sink.getvalue()).size)

    def read(self, part: ResultPart) -> pa.Table:
        import pyarrow.parquet as pq

        location = self.folder / str(part.file)
        data = pa.BufferReader(location.read())
        try:
            return pq.ParquetFile(data, page_checksum_verification=True).read(use_threads=False)
        except (OSError, pa.ArrowException):
            raise LoaderError(f"{location}: the part is damaged. Delete it, and run prepare again.") from None

    def _files(self) -> dict[str, int]:
        """The size of each of ours, parts and unfinished writes alike."""
        files = {name: stat.size for name, stat in self.folder.files().items()}
        own = (
            name for name in files if PART_NAME.fullmatch(name.removeprefix(f"{NOTES}/")) or name.endswith(".partial")
        )
        return {name: files[name] for name in own}

    def sound(self, parts: Sequence[ResultPart], run: Runner) -> list[ResultPart]:
        """A part is found by its key, as its number may have changed."""
        names = {(name.removesuffix(".parquet").rpartition("-")[2], size): name for name, size in self._files().items()}
        found = [replace(part, file=names.get((part.key, part.bytes))) for part in parts]
        return [part for part in found if part.file or not part.rows]

    def _sweep(self, parts: Sequence[ResultPart]) -> None:
        delete_files(self.folder, self._files().keys() - {part.file for part in parts})

    def begin(self, kept: Mapping[int, ResultPart], count: int) -> dict[int, ResultPart]:
        placed = {at: replace(part, file=_part_name(part, at)) if part.file else part for at, part in kept.items()}
        if len(kept) < count or self._files().keys() != {part.file for part in placed.values() if part.file}:
            self._mark_incomplete()
            self._sweep(list(kept.values()))
            moves = [(str(kept[at].file), str(part.file)) for at, part in placed.items() if part != kept[at]]
            each(lambda names: (self.folder / names[0]).move(self.folder / names[1]), moves, 16)
        return placed

    def _retype(self, part: ResultPart, number: int, types: pa.Schema) -> ResultPart:
        return self.write(replace(part, types=packed_schema(types)), conformed(self.read(part), types), number)

    def finish(self, parts: Sequence[ResultPart], types: pa.Schema, run: Runner) -> int:
        """A reader takes the types from the first part, where a column may have had only nulls."""
        parts, packed = list(parts), packed_schema(types)
        odd = [at for at, part in enumerate(parts) if part.file and part.types != packed]
        calls = [Call(functools.partial(self._retype, parts[at], at, types), [str(parts[at].file)]) for at in odd]
        for at, part in zip(odd, run("Converting", calls), strict=True):
            parts[at] = part
        self._sweep(parts)
        if missing := {part.file for part in parts if part.file} - self._files().keys():
            raise LoaderError(f"{self.folder / min(missing)}: something deleted it meanwhile. Run prepare again.")
        (self.folder / INCOMPLETE_MARK).delete()
        return sum(part.bytes for part in parts)


@dataclass(frozen=True)
class StoreEncoder(Encoder):
    """A part is a shard. `key` is the column that a stable split goes by."""

    key: str | None = None

    @property
    def mark(self) -> Location:
        return self.folder / STORE_MARK

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            with writing(self.folder):
                yield
        except BadData as bad:
            raise LoaderError(f'In the results, {bad} Or pass format="parquet".') from None

    def _with_shard(self, part: ResultPart, shard: TableShard) -> ResultPart:
        stored = shard.written.shard
        return replace(part, file=stored.file, bytes=stored.bytes, layout=shard.schema.dump(), shard=shard)

    def _stored(self, part: ResultPart, chunk: Chunk) -> ResultPart:
        if self.key:
            key_field(chunk, self.key)
        return self._with_shard(part, store_chunk(self.folder, chunk, key=self.key))

    def _encode(self, part: ResultPart, table: pa.Table, number: int | None) -> ResultPart:
        return self._stored(part, chunk_of(table))

    def read(self, part: ResultPart) -> pa.Table:
        return plain_table(self.folder / str(part.file), Schema.parse(part.layout))[0]

    def _checked(self, part: ResultPart) -> ResultPart | None:
        if part.file is None:
            return part
        if not (self.folder / part.file).stat() or not fits_its_name(
            part.file, [data := (self.folder / part.file).read()]
        ):
            return None
        checked = self._stored(part, stored_chunk(pa.py_buffer(data), Schema.parse(part.layout)))
        if checked.file != part.file:  # It had another key.
            write_note(self.folder, checked)
        return checked

    def sound(self, parts: Sequence[ResultPart], run: Runner) -> list[ResultPart]:
        """The manifest needs sums over all rows, so each shard is read."""
        calls = [Call(functools.partial(self._checked, part), [str(part.file)]) for part in parts]
        return [part for part in run("Checking", calls) if part]

    def finish(self, parts: Sequence[ResultPart], types: pa.Schema, run: Runner) -> int:
        filled = [part for part in parts if part.file]
        index = TableIndex(self.folder, self.key)
        for part, shard in zip(filled, alike([part.shard for part in filled], self.folder, run, self.key), strict=True):
            if shard is not part.shard:
                write_note(self.folder, self._with_shard(part, shard))
            index.add(shard)
        return index.finish()["bytes"]
