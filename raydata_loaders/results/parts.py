"""Parts: what each holds, and which of an earlier run's serve again."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raydata_loaders.digests import digest
from raydata_loaders.errors import Skipped
from raydata_loaders.files.location import Location
from raydata_loaders.files.requests import each
from raydata_loaders.index.store.folder import delete_files
from raydata_loaders.results.samples import KeyedFile, OrderedSamples
from raydata_loaders.results.tables import Widths

NOTES = ".prepare"  # The folder with a note for each finished part. Readers of Parquet pass over it.

_BATCH_BYTES = 512 << 10  # What the steps make of a batch is not known, so it counts as at least this.
_ROW_BYTES = 512  # and a row as this, with its file's name and the copies that ordering and encoding make
_FEWEST_BATCHES = 16  # so that sorting by length pays
_FEWEST_PARTS = 32  # so that all actors have work
_NOTES_AT_ONCE = 32


class SampleRange(NamedTuple):
    """Samples `start` to `stop` of the input with that key. They gave `rows` rows, and none for the `bad` ones."""

    input: str
    start: int
    stop: int
    rows: int = 0
    bad: Sequence[Skipped] = ()


@dataclass(frozen=True)
class ResultPart:
    """The rows of some `spans`. Once it is written, it has `types`, and a `file` unless no row was left."""

    spans: Sequence[SampleRange]
    types: str | None = None
    file: str | None = None
    bytes: int = 0
    widths: Widths = field(default_factory=dict)
    layout: Any = None  # the encoder's own, JSON-able
    shard: Any = field(default=None, compare=False)  # and what it needs for the end of this run only

    @property
    def key(self) -> str:
        return digest([span[:3] for span in self.spans])

    @property
    def samples(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    @property
    def bad(self) -> list[Skipped]:
        return [item for span in self.spans for item in span.bad]


def write_note(folder: Location, part: ResultPart) -> None:
    saved = vars(replace(part, shard=None))
    (folder / NOTES / f"{part.key}.json").write_bytes(json.dumps([saved, digest(saved)]).encode())


def _note_names(folder: Location) -> list[str]:
    return [name for name in (folder / NOTES).files() if name.endswith(".json")]


def read_notes(folder: Location) -> list[ResultPart]:
    """A damaged one only costs its part."""

    def read(name: str) -> ResultPart | None:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            saved, checksum = json.loads((folder / NOTES / name).read())
            if checksum == digest(saved):
                spans = [SampleRange(*span[:4], [Skipped(*item) for item in span[4]]) for span in saved["spans"]]  # type: ignore[call-arg]
                return ResultPart(**saved | {"spans": spans})
        return None

    return [part for part in each(read, _note_names(folder), _NOTES_AT_ONCE) if part]


def delete_notes(folder: Location, kept: Collection[str]) -> None:
    delete_files(folder / NOTES, [name for name in _note_names(folder) if name.removesuffix(".json") not in kept])


class Reusable(NamedTuple):
    """The spans `first` to `last` of an earlier part. They are now the samples at the places `start` to `stop`."""

    start: int
    stop: int
    part: ResultPart
    first: int
    last: int

    @property
    def is_whole(self) -> bool:
        return self.last - self.first == len(self.part.spans)


class Planner:
    """The files of this run, end to end."""

    def __init__(self, inputs: Sequence[KeyedFile]) -> None:
        self._keys = [each.key for each in inputs]
        self._starts = [0, *itertools.accumulate(each.samples for each in inputs)]
        self._start_of = dict(zip(self._keys, self._starts, strict=False))

    def _remains(self, part: ResultPart) -> Iterator[Reusable]:
        """What is left of it, where files were changed or removed, or new ones came between."""
        found = None
        for at, span in enumerate(part.spans):
            if (offset := self._start_of.get(span.input)) is None:
                continue
            if found and (found.stop, found.last) == (offset + span.start, at):
                found = found._replace(stop=offset + span.stop, last=at + 1)
                continue
            if found:
                yield found
            found = Reusable(offset + span.start, offset + span.stop, part, at, at + 1)
        if found:
            yield found

    def reusable(self, parts: Sequence[ResultPart]) -> list[Reusable]:
        """In order, with no sample twice."""
        remains = [each for part in parts for each in self._remains(part)]
        chosen: list[Reusable] = []
        for found in sorted(remains, key=lambda each: (each.start, -each.stop, not each.is_whole)):
            if not chosen or found.start >= chosen[-1].stop:
                chosen.append(found)
        return chosen

    def _part(self, start: int, stop: int) -> ResultPart:
        files = range(bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))
        edges = ((self._keys[at], self._starts[at], self._starts[at + 1]) for at in files)
        return ResultPart(
            [SampleRange(key, max(start, first) - first, min(stop, end) - first) for key, first, end in edges]
        )

    def plan(
        self, done: Sequence[tuple[int, ResultPart]], batch_rows: int, part_rows: int
    ) -> list[tuple[int, ResultPart]]:
        """All parts, each with its first place: those that are `done`, and new ones between them.

        New ones end where they would in an undisturbed run. The very first is one batch, which tries the steps.
        """
        planned, start = [], 0
        for end, part in [*done, (self._starts[-1], None)]:
            while start < end:
                stop = min(end, batch_rows if start == 0 else start - (start - batch_rows) % part_rows + part_rows)
                planned.append((start, self._part(start, stop)))
                start = stop
            if part is not None:
                planned.append((end, part))
                start = end + part.samples
        return planned


def part_rows(samples: OrderedSamples, shard_bytes: int) -> int:
    rows = samples.batch_rows
    most = shard_bytes // max(_BATCH_BYTES, rows * max(_ROW_BYTES, samples.row_bytes()))
    enough = max(_FEWEST_BATCHES, -(-samples.count // (rows * _FEWEST_PARTS)))
    return rows * max(1, min(most, enough))
