"""Parquet, and Arrow's own files and streams."""

from __future__ import annotations

import abc
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.errors import BadData
from raydata_loaders.files.parsers import parsing
from raydata_loaders.files.streams import open_binary
from raydata_loaders.formats.names import Path, dotted, find_path, no_column
from raydata_loaders.formats.rows import Format, RecordBlock, RecordColumns, Wanted, in_blocks

_BATCH_BYTES = 8 << 20
_BATCH_ROWS = 1 << 16
_PARQUET_ROWS = 8192
_WORST_BYTES = 64 << 20  # of a batch in which every row has the longest value of each dictionary
_BUFFER_BYTES = 4 << 20  # for all columns of a local file together
_REMOTE_BUFFER_BYTES = 256 << 20  # Filling a buffer takes a request.
_ASSUMED_BYTES = 1 << 16
_MESSAGE = b"\xff\xff\xff\xff"  # Each one of an Arrow stream begins so.
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def select(batch: pa.RecordBatch, paths: Sequence[Path | None], names: Sequence[str]) -> pa.RecordBatch:
    """The columns or nested fields at `paths`, and nulls for None. The types' and fields' metadata stay."""
    fields, arrays = [], []
    for path, name in zip(paths, names, strict=True):
        array = batch.column(path[0]) if path else pa.nulls(batch.num_rows)
        for key in path[1:] if path else ():
            array = pc.struct_field(array, [key])
        metadata = batch.schema.field(path[0]).metadata if path and len(path) == 1 else None
        fields.append(pa.field(name, array.type, metadata=metadata))
        arrays.append(array)
    return pa.record_batch(arrays, schema=pa.schema(fields, batch.schema.metadata))


def leaves_of(array: pa.Array) -> Iterator[pa.Array]:
    """The arrays of plain values, or of dictionary codes, in a column that may be nested."""
    if isinstance(array, pa.ExtensionArray):
        yield from leaves_of(array.storage)
    elif pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from leaves_of(field)
    elif isinstance(array.type, _LISTS):
        yield from leaves_of(array.flatten())
    else:
        yield array


def _longest(array: pa.Array, measure: Callable[[pa.Array], pa.Array] = pc.binary_length) -> int:
    """The length of the longest string, or with a dictionary of the longest that could occur. 0 for other types."""
    array = array.dictionary if pa.types.is_dictionary(array.type) else array
    array = array.cast(pa.large_string()) if array.type == pa.string_view() else array
    texts, binary = (pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())
    if array.type in texts or (array.type in binary and measure is pc.binary_length):
        return pc.max(measure(array)).as_py() or 0
    return 0


class _Columnar(Format):
    typed = True
    what: str

    @abc.abstractmethod
    def _open(self, stream: BinaryIO) -> tuple[Any, pa.Schema]:
        """The library's reader, and the file's schema."""

    @abc.abstractmethod
    def _batches(self, reader: Any, stream: BinaryIO, paths: list[Path], start: int, stop: int) -> Iterator[Any]:
        """The record batches of a range, with at least the fields at `paths`."""

    @contextlib.contextmanager
    def _stream(self) -> Iterator[BinaryIO]:
        with open_binary(self.file) as stream, parsing(self.what, file=self.file):
            yield stream

    def columns(self) -> list[str]:
        with self._stream() as stream:
            # pandas stores the index of a filtered frame under such a name.
            return [name for name in self._open(stream)[1].names if not re.fullmatch(r"__index_level_\d+__", name)]

    def blocks(self, wanted: Wanted, start: int, stop: int) -> Iterator[RecordBlock]:
        with self._stream() as stream:
            reader, schema = self._open(stream)
            paths = [find_path(name, schema) for name in wanted.names]
            for name, path in zip(wanted.required, paths, strict=False):
                if path is None:
                    raise no_column(name, dotted(schema))
            for whole in self._batches(reader, stream, [path for path in paths if path], start, stop):
                # Damaged offsets would otherwise send Arrow's kernels outside their buffers.
                for top in {path[0] for path in paths if path}:
                    whole.column(top).validate(full=True)
                columns = select(whole, paths, wanted.names)
                step = self._rows_at_once(columns)
                for at in range(0, columns.num_rows, step):
                    part = columns.slice(at, step)
                    numbers = self.count + 1 + np.arange(part.num_rows)
                    self.count += part.num_rows
                    yield RecordBlock.of(RecordColumns(numbers, part))

    def _rows_at_once(self, columns: pa.RecordBatch) -> int:
        """It also refuses a text that is too long, as the formats of text do."""
        worst = 0
        for leaf in (leaf for column in columns.columns for leaf in leaves_of(column)):
            if (longest := _longest(leaf)) > self.limits.line_length:
                self.limits.check("line_length", _longest(leaf, pc.utf8_length), "the length of a text")
            if pa.types.is_dictionary(leaf.type):
                worst += longest * len(leaf)
        return _batch_rows(columns.num_rows, columns.nbytes, worst)


def _batch_rows(rows: int, usual: int, worst: int) -> int:
    """How many rows make a batch, if `rows` of them take `usual` bytes, and `worst` at most."""
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(1, usual), rows * _WORST_BYTES // max(1, worst)))


def _parquet(stream: BinaryIO, buffer_size: int = 1 << 20, **options: Any) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(stream, page_checksum_verification=True, buffer_size=buffer_size, pre_buffer=False, **options)


class Parquet(_Columnar):
    """A piece has the row groups that start in its range."""

    what = "a Parquet file"

    def _open(self, stream: BinaryIO) -> tuple[Any, pa.Schema]:
        reader = _parquet(stream)
        return reader, reader.schema_arrow

    def _int96_unit(self, reader: Any, stream: BinaryIO, groups: list[int], leaves: Sequence[int]) -> str:
        """Arrow reads Spark's INT96 times in ns, where a year such as 9999 wraps round. If there is one, in us."""
        times = [leaf for leaf in leaves if reader.schema.column(leaf).physical_type == "INT96"]
        if not times:
            return "ns"
        coarse = _parquet(stream, metadata=reader.metadata, coerce_int96_timestamp_unit="us")
        for batch in coarse.reader.iter_batches(_BATCH_ROWS, groups, times, use_threads=False):
            for leaf in (leaf for column in batch.columns for leaf in leaves_of(column)):
                if (pc.max(pc.abs(leaf.view(pa.int64()))).as_py() or 0) > (1 << 63) // 1000:
                    return "us"
        return "ns"

    def _batches(self, reader: Any, stream: BinaryIO, paths: list[Path], start: int, stop: int) -> Iterator[Any]:
        groups = [reader.metadata.row_group(at) for at in range(reader.num_row_groups)]
        self.limits.check("decompressed_bytes", sum(group.total_byte_size for group in groups), "its decompressed size")
        # Whatever offsets the footer claims, each group falls to one piece, and they stay in order.
        claimed = [min(max(0, group.column(0).data_page_offset), self.file.size - 1) for group in groups]
        mine = [at for at, offset in enumerate(np.maximum.accumulate(claimed)) if start <= offset < stop]
        if not mine:
            return
        names = list(map(".".join, paths))
        wanted = set(paths)
        leaves = [
            at
            for at, path in enumerate(reader.reader.column_paths)
            if not wanted.isdisjoint(itertools.accumulate((name,) for name in path))
        ]
        rows = min(self._safe_rows(reader, stream, at, leaves) for at in mine)
        # Each column that is read has a buffer of its own.
        room = _REMOTE_BUFFER_BYTES if self.file.location.remote else _BUFFER_BYTES
        buffer_size = min(1 << 20, max(4096, room // max(1, len(leaves))))
        unit = self._int96_unit(reader, stream, mine, leaves)
        reader = _parquet(stream, buffer_size, metadata=reader.metadata, coerce_int96_timestamp_unit=unit)
        yield from reader.iter_batches(rows, mine, names, use_threads=False)

    def _safe_rows(self, reader: Any, stream: BinaryIO, number: int, leaves: Sequence[int]) -> int:
        """How many rows of a row group to decode at once. The footer has only sizes of pages, which are encoded."""
        group = reader.metadata.row_group(number)
        if not group.num_rows:
            return _PARQUET_ROWS
        usual = worst = 0
        for leaf in leaves:
            chunk, column = group.column(leaf), reader.schema.column(leaf)
            size = chunk.total_uncompressed_size
            usual += max(size, chunk.num_values * (column.length or 4))
            if chunk.physical_type != "BYTE_ARRAY":
                continue
            if column.logical_type.type == "STRING":  # Before a page is unpacked. A character takes up to 4 bytes.
                least = (size - _ASSUMED_BYTES) / max(1, chunk.num_values) / 4
                self.limits.check("line_length", least, "the length of a text")
            if "DELTA_BYTE_ARRAY" in chunk.encodings:  # A value may repeat the last one, and nothing tells its size.
                worst += chunk.num_values * min(size, _ASSUMED_BYTES)
            elif chunk.has_dictionary_page and chunk.num_values * size > _WORST_BYTES // len(leaves):
                coded = _parquet(stream, metadata=reader.metadata, read_dictionary=[column.path])
                first = next(coded.reader.iter_batches(1, [number], [leaf], use_threads=False))
                worst += chunk.num_values * max(map(_longest, leaves_of(first.column(0))))
            elif chunk.has_dictionary_page:
                worst += chunk.num_values * size
        return min(_PARQUET_ROWS, _batch_rows(group.num_rows, usual, worst))


class Ipc(_Columnar):
    """Arrow's file format, which Feather is, or its stream format, which `datasets` writes."""

    what = "an Arrow file"
    _lost: BadData | None = None

    def _open(self, stream: BinaryIO) -> tuple[Any, pa.Schema]:
        indexed = stream.read(6) == b"ARROW1"
        stream.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        reader = (pa.ipc.open_file if indexed else pa.ipc.open_stream)(stream, options=options)
        return reader, reader.schema

    def _batches(self, reader: Any, stream: BinaryIO, paths: list[Path], start: int, stop: int) -> Iterator[Any]:
        total = 0
        indexed = isinstance(reader, pa.ipc.RecordBatchFileReader)
        for batch in self._indexed(reader, start, stop) if indexed else self._streamed(reader, stream, start, stop):
            total += batch.get_total_buffer_size()
            self.limits.check("decompressed_bytes", total, "its decompressed size")
            yield batch

    def _indexed(self, reader: Any, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        count = reader.num_record_batches
        return (reader.get_batch(at) for at in range(count) if start <= at * self.file.size // count < stop)

    def _streamed(self, reader: Any, stream: BinaryIO, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        while (offset := stream.tell()) < stop:
            try:
                batch = reader.read_next_batch()
            except StopIteration:
                if offset >= start and stream.read(len(_MESSAGE)) == _MESSAGE:
                    self._lost = BadData("another Arrow stream follows the end mark", "Give each stream its own file")
                return
            if offset >= start:
                yield batch
        if offset == self.file.size == stop:
            problem = "the Arrow stream has no end mark, so its writer may have stopped here"
            self._lost = BadData(problem, "Write it again, and close the writer")

    def blocks(self, wanted: Wanted, start: int, stop: int) -> Iterator[RecordBlock]:
        """What a stream lacks, or hides behind its end, is one bad row. So `on_error="skip"` gives the others."""
        self._lost = None
        yield from super().blocks(wanted, start, stop)
        if self._lost:
            yield from in_blocks([(self.count + 1, self._lost)], wanted.names, strings=False)
