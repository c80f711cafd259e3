"""The scanning half of a source, and the task that runs it on a few files."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import Chunked
from raydata_loaders.errors import BadData, Skipped
from raydata_loaders.files.listing import File, Listing, shown_path
from raydata_loaders.files.regions import checksums
from raydata_loaders.formats.records import counted_in
from raydata_loaders.index.cache import Cache
from raydata_loaders.index.index import About
from raydata_loaders.index.linked_files import Stats
from raydata_loaders.index.parts import Checks, FileRef, Part, Span, Stored
from raydata_loaders.index.store import shards
from raydata_loaders.notices import Notice
from raydata_loaders.options import Limits

T = TypeVar("T")

PART_BYTES = 64 << 20
_CHECKED_BYTES = 4096
_SMALL_ROW_BYTES = 256


class Call(NamedTuple):
    """Work for one task, the files to name if it crashes or hangs, and its cost as a multiple of a usual one's."""

    run: Callable[..., Any]
    files: Sequence[str]
    cost: float = 1.0


class Runner(Protocol):
    def __call__(self, label: str, calls: Sequence[Call], shared: Any = None) -> Iterator[Any]:
        """Run `calls` on the loader's engine, and yield their results in order. `label` is for a progress bar.

        Any `shared` value is sent to each worker once, and is each call's argument.
        """


class Piece(NamedTuple):
    """The samples that begin in a range of a file's bytes."""

    file: File
    start: int
    stop: int


class Found(NamedTuple):
    """What a scan found in a piece, all JSON-able. `lines` is how many row numbers the piece spans."""

    samples: int
    info: Any = None
    counts: Mapping[str, int] = {}
    lines: int = 0


@dataclass
class Report:
    """What was bad or doubtful in a piece. A row of None stands for the whole file."""

    rejected: list[tuple[int | None, str, str]]  # row, problem and fix
    noticed: dict[str, tuple[int | None, Notice]]  # by kind, with its first row
    contents: int | None = None  # the CRC-32 of what was read


class TooManyErrors(Exception):
    pass


class PartWriter:
    """Collects the parts of one task, in order, and writes to the cache what cannot be read in place."""

    def __init__(self, cache: Cache, limits: Limits, tolerance: float = 0) -> None:
        self.cache, self.limits = cache, limits
        self.parts: list[tuple[int | None, Part]] = []
        self.files: list[FileRef] = []
        self.linked: Stats = {}  # as they were before the scan read them
        self._tolerance = tolerance
        self._waiting: list[shards.Samples] = []
        self._waiting_bytes = 0
        # Of the current piece:
        self.file: File | None = None
        self.report = Report([], {})
        self._piece = 0

    def begin(self, piece: int, file: File) -> None:
        """Go on to the task's piece of this number, or forget what an earlier attempt at it left."""
        if piece != self._piece:
            self._tolerance -= len(self.report.rejected)
        while self.parts and self.parts[-1][0] == piece:
            self.parts.pop()
        self.file = file
        self.report = Report([], {})
        self._piece = piece

    def save(self, data: Any, suffix: str = ".arrow") -> FileRef:
        self.files.append(self.cache.write(lambda: [data], suffix))
        return self.files[-1]

    def _shard(self, samples: shards.Samples) -> Part:
        data = shards.encode(samples)
        part = shards.describe(data, self.save(data))[0]

        def summed(span: Span) -> Span:
            return span._replace(checksum=crc32(data.slice(span.offset, span.nbytes)))

        columns = {
            name: stored._replace(values=summed(stored.values), offsets=stored.offsets and summed(stored.offsets))
            for name, stored in part.columns.items()
        }
        return Part(part.rows, self._with_checks(columns, data.slice))

    def _with_checks(self, columns: Mapping[str, Stored], read: Callable[[int, int], Any]) -> dict[str, Stored]:
        """Bytes can be damaged on a disk or on the way, so the scan notes a checksum for each piece that it has."""
        pieces, tables = {}, {}
        for name, stored in columns.items():
            span, row = stored.values, max(1, stored.values.row_bytes)
            pieces[name] = _CHECKED_BYTES if stored.ragged else row * max(1, _CHECKED_BYTES // row)
            step = pieces[name] * max(1, (8 << 20) // pieces[name])
            blocks = (read(span.offset + at, min(step, span.nbytes - at)) for at in range(0, span.nbytes, step))
            tables[name] = np.concatenate([np.zeros(0, np.uint32), *(checksums(b, pieces[name]) for b in blocks)])
        ref, offset, checked = self.save(b"".join(map(bytes, tables.values())), ".checksums"), 0, {}
        for name, stored in columns.items():
            span, table = stored.values, Span(ref, offset, "uint32", tables[name].shape, checksum=crc32(tables[name]))
            checked[name] = stored._replace(
                checks=Checks(span.offset, span.offset + span.nbytes, pieces[name], table=table)
            )
            offset += table.nbytes
        return checked

    def worth_a_request(self, row_bytes: int) -> bool:
        """Whether such rows should be read in place. A small column of a remote file is better copied."""
        return self.file is None or self.file.location.remote is None or row_bytes >= _SMALL_ROW_BYTES

    def note_contents(self, values: np.ndarray) -> None:
        """For a scanner that does not `read_all`: what it did read, so that a state is refused if that changes."""
        self.report.contents = crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8), self.report.contents or 0)

    def add(self, samples: shards.Samples) -> None:
        """Samples that share a part with other files' samples. So the file must be known to be good."""

        def form(chunk: shards.Samples) -> list[tuple[int, ...]]:
            return [column.values.shape[1:] for column in chunk.values()]

        if self._waiting and (self._waiting_bytes >= PART_BYTES or form(samples) != form(self._waiting[0])):
            self.flush()
        self._waiting.append(samples)
        self._waiting_bytes += sum(column.values.nbytes for column in samples.values())

    def flush(self) -> None:
        if self._waiting:
            self.parts.append((None, self._shard(shards.concatenate(self._waiting))))
            self._waiting, self._waiting_bytes = [], 0

    def write(self, rows: int, copied: shards.Samples, in_place: Mapping[str, Stored]) -> None:
        """A part of the current piece alone, which is dropped if its file turns out to be bad."""
        self.flush()
        if in_place and self.file and self.file.location.held:
            in_place = self._with_checks(in_place, self.file.location.read)
        self.parts.append((self._piece, Part(rows, {**(self._shard(copied).columns if copied else {}), **in_place})))

    def reject(self, row: int | None, bad: BadData) -> None:
        """Give no id to a row, or to the whole file."""
        self.report.rejected.append((row, bad.problem, bad.fix))
        if len(self.report.rejected) > self._tolerance:
            raise TooManyErrors

    def notice(self, kind: str, problem: str, fix: str, row: int | None = None, cases: int = 1) -> None:
        """Something doubtful in a row, or in the whole file."""
        row, first = self.report.noticed.get(kind, (row, Notice(kind, "", problem, fix, 0)))
        self.report.noticed[kind] = row, first._replace(cases=first.cases + cases)


@dataclass
class Draft:
    """An index in the making. `found` has the results for each good file's pieces, by file number."""

    listing: Listing
    cache: Cache
    limits: Limits
    about: About
    found: dict[int, list[Found]] = field(default_factory=dict)
    parts: list[tuple[int | None, Part]] = field(default_factory=list)
    files: list[FileRef] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[tuple[int | None, Notice]] = field(default_factory=list)  # each with the number of its file
    damaged: dict[int, Skipped] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    index_columns: Sequence[str] = ()
    blobs: bool = False  # Whether the reader opens the input files themselves, through `columns/blobs.py`.
    contents: dict[int, int] = field(default_factory=dict)  # the CRC-32 of what was read of each file
    tables: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray | Chunked] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def shown(self, number: int) -> str:
        return shown_path(str(self.listing.base / self.listing.names[number]))

    def pieces(self) -> Iterator[tuple[int, int, Found]]:
        """For each piece of the good files: its file's number, the rows of that file before it, and what was found."""
        for number, pieces in self.found.items():
            rows_before = 0
            for found in pieces:
                yield number, rows_before, found
                rows_before += found.lines

    def infos(self) -> dict[int, Any]:
        """The `info` of each file that has samples, for sources that do not split files."""
        return {number: found[0].info for number, found in self.found.items() if found[0].samples}

    def drop(self, number: int, bad: BadData) -> None:
        del self.found[number]
        self.skipped.append(bad.at(self.shown(number)))

    def notice(self, kind: str, where: str, problem: str, fix: str, cases: int = 1) -> None:
        self.notices.append((None, Notice(kind, where, problem, fix, cases)))

    def keep_majority(self, describe: Callable[[Any], str]) -> Any:
        """Drop the files whose `info` reads differently from that of most, and return the common one."""
        infos = self.infos()
        texts = {number: describe(info) for number, info in infos.items()}
        common = Counter(texts.values()).most_common(1)[0][0]
        model = next(number for number, text in texts.items() if text == common)
        for number, text in texts.items():
            if text != common:
                problem = f"it has {text}, but {self.listing.names[model]} has {common}"
                self.drop(number, BadData(problem, "Rebuild the file"))
        return infos[model]


class Scanner(abc.ABC):
    """Finds the samples of files. It is pickled to tasks, and holds only the options that the index needs."""

    recipe: ClassVar[str]
    other_stores: ClassVar[tuple[str, ...]] = ()  # the other recipes whose stores it opens
    natural: ClassVar[bool] = False
    parses: ClassVar[bool] = True  # False if it takes each file as it is, whatever its format
    has_parts: ClassVar[bool] = True  # Whether a folder's `train` and `test` are parts that must stay apart.
    task_bytes: ClassVar[int] = 32 << 20
    extensions: Sequence[str] | None

    @property
    def reads_tables(self) -> bool:
        """If so, a folder from `save_to_disk` gives it only the rows, and so does the store of a table."""
        return self.parses and ".arrow" in (self.extensions or ())

    def for_stored_table(self) -> Scanner | None:
        """The scanner that reads a table's store as a file of records, if this kind does."""
        return self if self.reads_tables else None

    def options(self) -> dict[str, Any]:
        """JSON-able, with None for what the user left open. A store records them."""
        return {}

    def identity(self) -> Any:
        """All that decides the scan's result, besides the files."""
        return self.options()

    def contradictions(self, manifest: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The options that a store cannot honour, as (stored, given)."""
        stored = manifest["options"]
        return {
            name: (stored.get(name), value)
            for name, value in self.options().items()
            if value is not None and value != stored.get(name)
        }

    def reads_in_natural_order(self, listing: Listing) -> bool:
        """Whether part2 comes before part10. Files of rows have that order in every kind, so that their ids agree."""
        return self.natural

    def pieces(self, name: str, size: int) -> list[tuple[int, int]]:
        return [(0, size)]

    def reads_all(self, file: File) -> bool:
        """Whether `scan` reads every byte of its pieces. Their checksum then goes into the fingerprint."""
        return file.suffix != ".parquet"

    def ahead(self, piece: Piece) -> list[tuple[int, int]]:
        """The (offset, size) ranges of a remote file to fetch before `scan`. Reading others costs a request each."""
        if not self.reads_all(piece.file):
            return [(0, piece.file.size)] if self.wants_a_copy(piece.file) else []
        # A line that begins in the piece may end after it, and a header is at the top.
        start, margin = max(0, piece.start - 1), 1 << 17
        return [(0, piece.stop + margin)] if start <= 1 << 20 else [(0, 1 << 20), (start, piece.stop + margin - start)]

    def wants_a_copy(self, file: File) -> bool:
        """Whether `scan` needs a `local_copy`, so that a large remote file is better fetched to the disk once."""
        return False

    def cost(self, name: str, size: int) -> int:
        """The work of scanning, in bytes' worth."""
        return size + (16 << 10)

    def place(self, name: str, row: int) -> str:
        return f"{counted_in(name)} {row:,}"

    @abc.abstractmethod
    def scan(self, piece: Piece, out: PartWriter) -> Found:
        """Runs in a task. Raises `BadData` for a bad file."""

    def merge(self, draft: Draft, run: Runner) -> None:  # noqa: B027 - Many kinds need none.
        """Runs once, with at least one sample found: checks files against each other and fills in `meta`.

        If the samples could not be written before all rows were seen, it calls `second_pass`.
        """
