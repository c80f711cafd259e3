"""Recording sessions: a file is a session, and a sample is one of its trials."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import Column, Ragged, bounds, groups
from raydata_loaders.files.listing import composed
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.metadata import SampleColumn
from raydata_loaders.index.protocols import Description, Rows, Storage
from raydata_loaders.index.reader import BadRows, Read, Reader, Request
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.kinds.sessions.scan import ADJUSTED
from raydata_loaders.plan.batching import Batching, ByFile
from raydata_loaders.plan.state import Identity, differences
from raydata_loaders.transforms.draws import hashes
from raydata_loaders.transforms.padding import Rectangles, fill_of, padded


class Session(NamedTuple):
    """`shape` is (trials, the longest's time steps, neurons), of the first key if there are several."""

    name: str
    shape: tuple[int, ...]


class _Noted(NamedTuple):
    """What the index notes of a session. `left_out` has the rows of its table of trials that gave none."""

    name: str
    shapes: dict[str, list[int]]
    left_out: Sequence[int]


def _padded(values: np.ndarray, lengths: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    """Trials that lie end to end, as batches of those `shapes` that lie end to end."""
    sizes = np.array([shape[0] for shape in shapes])
    numbers = lengths * np.repeat([math.prod(shape[2:]) for shape in shapes], sizes)
    return Rectangles.around(numbers, sizes).filled(Ragged(values, numbers))


class SessionReader(Reader):
    batching: Batching = ByFile()

    @functools.cached_property
    def _sessions(self) -> list[_Noted]:
        noted = self.catalog.about.meta["sessions"]
        return [_Noted(each["name"], dict(each["shapes"]), each.get("left_out", ())) for each in noted]

    @functools.cached_property
    def _keys(self) -> list[str]:
        return list(self._sessions[0].shapes)

    @functools.cached_property
    def _ragged(self) -> list[str]:
        """The keys whose trials differ in length within any session."""
        return [key for key in self._keys if f"sample/{key}/length" in self.catalog.index.arrays]

    def _lengths(self, key: str, ids: np.ndarray | None) -> np.ndarray:
        return self.catalog.index_column(f"{key}/length", ids).astype(np.int64)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """The first id of each session. A skipped file is none."""
        return np.unique(self.catalog.index.starts)

    @functools.cached_property
    def _row_bytes(self) -> np.ndarray:
        """Of each session's longest trial."""
        return np.array([4 * sum(math.prod(shape[1:]) for shape in each.shapes.values()) for each in self._sessions])

    def options(self) -> dict[str, Any]:
        return dict(self.catalog.about.options)

    def row_bytes(self) -> int:
        return int(self._row_bytes.min())

    def ragged_keys(self) -> Sequence[str]:
        return self._ragged

    def tables(self) -> dict[str, Any]:
        return {"sessions": [Session(each.name, tuple(each.shapes[self._keys[0]])) for each in self._sessions]}

    def earlier_defaults(self, saved: Identity, now: Identity) -> str:
        same_files = differences(saved.stream, now.stream).keys() == {"contents"}
        return " Earlier releases read NWB files as with as_stored=True." if same_files else ""

    def id_tables(self) -> dict[str, Sequence[str]]:
        return {"sessions": self.group_names("file")}

    def groups(self, by: str, ids: np.ndarray) -> np.ndarray:
        return self._labels(ids)["session"]

    def group_names(self, by: str) -> Sequence[str]:
        return [composed(session.name) for session in self.tables()["sessions"]]

    def names(self, by: str | None, ids: np.ndarray) -> np.ndarray:
        """By a trial's row in its table, so that another `align` moves none to another part of a stable split."""
        of_session = super().names("file", ids)
        return of_session if by else hashes(of_session, self._labels(ids)["trial"])

    def place(self, sample: int, row: int) -> dict[str, int]:
        return {"trial": int(self._labels(np.array([sample]))["trial"][0])}

    def settings(self) -> Any:
        return self._own_options()

    def stamps(self, ids: np.ndarray, gather: Gatherer) -> np.ndarray:
        return self._labels(ids)["session"].astype(np.uint64)

    def sorting_lengths(self, ids: np.ndarray) -> np.ndarray | None:
        return self._lengths(self._ragged[0], ids) if self._ragged else None

    def row_numbers(self, ids: np.ndarray) -> np.ndarray:
        return self._labels(ids)["trial"]

    def _labels(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        session = np.searchsorted(self._starts, ids, side="right") - 1
        trial = ids - self._starts[session]
        for number, at in groups(session):
            if left_out := self._sessions[number].left_out:
                trial[at] += np.searchsorted(left_out - np.arange(len(left_out)), trial[at], side="right")
        return {"session": session, "trial": trial}

    def metadata(self) -> dict[str, SampleColumn]:
        sessions = SampleColumn.of_classes(functools.partial(self.groups, "file"), self.group_names("file"))
        columns = {"session": sessions, "trial": SampleColumn.of_rows(self.row_numbers)}
        columns["length"] = SampleColumn(lambda ids: self.describe(ids).lengths)
        for key in self._ragged:
            lengths = functools.partial(self._lengths, key)
            columns[f"{key}_lengths"] = SampleColumn(lengths, lengths, listed=len(self._keys) > 1)
        return columns

    def across_files(self, pad_values: Mapping[str, float] | None) -> Reader:
        return _AcrossSessions(self.catalog, pad_values)

    def read(self, request: Request) -> Read:
        ids, sizes = request.ids, request.sizes
        labels, read = self._labels(ids), Read({})
        sessions = [self._sessions[number] for number in labels["session"][bounds(sizes)[:-1]].tolist()]
        lengths = {key: self._lengths(key, ids) for key in self._ragged}
        shapes = {
            key: [(rows, *each.shapes[key][1:]) for rows, each in zip(sizes.tolist(), sessions, strict=True)]
            for key in self._keys
        }
        for key, steps in lengths.items():
            widths = Rectangles.around(steps, sizes).widths
            shapes[key] = [(old[0], width, *old[2:]) for old, width in zip(shapes[key], widths.tolist(), strict=True)]
            read.count_padding(steps, widths, sizes)
        self.catalog.limits.check_batch(
            4 * max(sum(map(math.prod, batch)) for batch in zip(*shapes.values(), strict=True))
        )
        fetched = request.gather.fetch(ids, self._keys)
        for key in self._keys:
            values = fetched.end_to_end(key)
            values = _padded(values, lengths[key], shapes[key]) if key in lengths else values
            read.columns[key] = Column.flat(values, shapes[key], "float32")
        numbers = {f"{key}_lengths": steps for key, steps in lengths.items()} | labels
        read.columns |= {name: Column.of(values) for name, values in numbers.items()}
        return read

    def samples(self, ids: np.ndarray, gather: Gatherer) -> tuple[Samples, BadRows]:
        return gather.whole(ids, self._keys), {}

    def storage(self) -> Storage:
        sizes = np.diff(self.catalog.index.starts)
        used = sizes > 0
        numbers = np.zeros(len(self._sessions), np.int64)
        for key in self._keys:
            shapes = [each.shapes[key] for each in self._sessions]
            if key in self._ragged:
                numbers += self.catalog.sum_by_file(f"{key}/length")[used] * [math.prod(shape[2:]) for shape in shapes]
            else:
                numbers += [math.prod(shape) for shape in shapes]
        sizes[used] = 4 * numbers
        # One new file can make a key ragged, and so change the shards of all others.
        ragged = self._ragged or None
        if self.catalog.index.tables.get(ADJUSTED):
            return Storage(sizes, {ADJUSTED: True}, [ragged, ADJUSTED], files_mix=False)
        return Storage(sizes, key=ragged, files_mix=False)

    def rows(self, request: Request) -> tuple[Rows, BadRows]:
        labels, lengths = self._labels(request.ids), {key: self._lengths(key, request.ids) for key in self._ragged}
        fetched, rows = request.gather.fetch(request.ids, self._keys), {}
        for key in self._keys:
            shapes = [self._sessions[number].shapes[key][1:] for number in labels["session"].tolist()]
            if key in lengths:
                shapes = [[steps, *shape[1:]] for steps, shape in zip(lengths[key].tolist(), shapes, strict=True)]
            trials = np.split(fetched.end_to_end(key).astype(np.float32), bounds(list(map(math.prod, shapes)))[1:-1])
            rows[key] = list(map(np.reshape, trials, shapes))
        arrays = {key: trials if trials[0].ndim else np.array(trials) for key, trials in rows.items()}
        return arrays | {f"{key}_lengths": steps for key, steps in lengths.items()} | labels, {}

    def describe(self, ids: np.ndarray) -> Description:
        if (key := self._keys[0]) in self._ragged:
            return Description("time steps", self._lengths(key, ids))
        steps = np.array([each.shapes[key][1] for each in self._sessions])
        return Description("time steps", steps[self._labels(ids)["session"]])


class _AcrossSessions(SessionReader):
    """A batch may mix sessions, so every axis is padded to its largest there."""

    batching = Batching()

    def __init__(self, catalog: Catalog, pad_values: Mapping[str, float] | None) -> None:
        super().__init__(catalog)
        self._pad_values = pad_values

    def row_bytes(self) -> int:
        return int(self._row_bytes.max())

    def rows(self, request: Request) -> tuple[Rows, BadRows]:
        rows: dict[str, Any] = dict(super().rows(request)[0])
        for key in self._keys:
            if len({tuple(each.shapes[key][1:2]) for each in self._sessions}) > 1:
                rows[f"{key}_lengths"] = np.array(list(map(len, rows[key])))
        return rows, {}

    def read(self, request: Request) -> Read:
        rows: Mapping[str, Any] = self.rows(request)[0]
        sizes = request.sizes
        read = Read({key: padded(key, values, sizes, fill_of(key, self._pad_values)) for key, values in rows.items()})
        for key in self._keys:
            if shapes := read.columns[key].shapes:
                widths = np.array([math.prod(shape[1:]) for shape in shapes])
                read.count_padding(np.array(list(map(np.size, rows[key]))), widths, sizes)
        return read
