"""The index: how many samples there are, where each lies and how long it is."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import Coding, bounds
from raydata_loaders.errors import Skipped
from raydata_loaders.files.listing import composed
from raydata_loaders.files.regions import REGION
from raydata_loaders.index.intervals import Intervals
from raydata_loaders.index.parts import FileRef
from raydata_loaders.notices import Notice


def text_column(name: str, values: Sequence[str]) -> dict[str, np.ndarray]:
    """Strings as two arrays, which `Index.text` reads one string at a time."""
    encoded = [value.encode("utf-8", "surrogateescape") for value in values]
    return {name: np.frombuffer(b"".join(encoded), np.uint8), f"{name}/ends": bounds(list(map(len, encoded)))}


NO_CHECKSUM = -1  # of a file that the scan did not read


def hash_files(names: Sequence[str], *numbers: Any) -> str:
    hasher = hashlib.sha256("\0".join(names).encode("utf-8", "surrogateescape"))
    for values in numbers:
        hasher.update(np.asarray(values, "<i8").tobytes())
    return hasher.hexdigest()[:24]


def by_file(
    names: Sequence[str], stats: np.ndarray, samples: np.ndarray, checksums: np.ndarray
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The columns with an entry for each input, and the fields of `About` that sum them up."""
    # A bad or empty file has no say in the stream, so deleting it does not spoil a saved state.
    used = np.flatnonzero(samples)
    data = hash_files([composed(names[number]) for number in used.tolist()], stats[used, 0], samples[used])
    columns = {"sizes": stats[:, 0], "stats": stats, "file_checksums": checksums, "starts": bounds(samples)}
    return text_column("names", names) | columns, {"data": data, "files": len(names), "used_files": len(used)}


# Where a part has a column: row r is `stride * (r // group)` bytes and `r % group` rows after `offset`.
PART = np.dtype([(name, "<i8") for name in ("region", "offset", "group", "stride", "form")])


class Form(NamedTuple):
    """The stored dtype and shape of a column's rows, or of its items if it is ragged."""

    dtype: str
    shape: tuple[int, ...]
    coding: Coding
    ragged: bool

    @property
    def item_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class About:
    """What an index knows of the data as a whole. All of it is JSON-able."""

    recipe: str
    options: dict[str, Any]  # those that the scan depended on
    how: str = ""  # a digest of all else that it did, such as its version, its limits and a tokenizer's rules
    data: str = ""  # a digest of the files' names, sizes and sample counts
    contents: str | None = None  # and one of those of their bytes that the scan read
    files: int = 0
    used_files: int = 0  # those that have samples
    blob_bytes: int = 0  # of the inputs, if they are remote and hold blobs. Each is then one of the first regions.
    counts: dict[str, int] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)  # the source's own: it reads this into a type of its own
    index_columns: Sequence[str] = ()  # the columns that the index holds itself
    prepared: bool = False
    shuffle: dict[str, Any] | None = None  # of a pre-shuffled store: its `seed`, and `within` "all" or each "file"
    # Of a store, as in its manifest: the file with more of the index's columns, those with plans, and their contents
    index: str | None = None
    plans: Mapping[str, str] = field(default_factory=dict)
    array_files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def note(arrays: Mapping[str, np.ndarray], name: str) -> Any:
    return json.loads(arrays[f"note/{name}"].tobytes())


class Index:
    """Columns over files, parts and samples, mapped or read by pages. Opening it reads none of them.

    By input file: `names`, `sizes`, `stats`, `file_checksums`, and `starts`, the id of its first sample. By file that
    holds stored samples: `holders` and `holder_stats`, with the `regions` in them. By part: `part_starts`, and
    `part/...` for each column. By slot: the index columns `sample/...`, such as lengths and labels.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        short = ("holder", "part")  # Each task needs most of these.
        self.arrays = {name: np.asarray(array) if name.startswith(short) else array for name, array in arrays.items()}
        self.starts = arrays["starts"]
        self.num_files = len(self.starts) - 1
        self.num_samples = int(self.starts[-1])
        self._files = Intervals(self.starts)

    def text(self, column: str, number: int) -> str:
        start, stop = self.arrays[f"{column}/ends"][number : number + 2]
        return self.arrays[column][start:stop].tobytes().decode("utf-8", "surrogateescape")

    def name(self, number: int) -> str:
        return self.text("names", number)

    def names(self) -> list[str]:
        data, edges = self.arrays["names"].tobytes(), self.arrays["names/ends"].tolist()
        return [data[start:stop].decode("utf-8", "surrogateescape") for start, stop in itertools.pairwise(edges)]

    def file(self, number: int) -> FileRef:
        """An input, or from `num_files` on a file that holds stored samples."""
        if number < self.num_files:
            return FileRef(self.name(number), *self.arrays["stats"][number].tolist())
        size, mtime, mark, cached = self.arrays["holder_stats"][number - self.num_files].tolist()
        return FileRef(self.text("holders", number - self.num_files), size, mtime, mark, bool(cached))

    def fetch_files(self, numbers: np.ndarray) -> None:
        """If the index is read by pages, have those of these inputs at hand, so that `file` waits for none."""
        if not isinstance(self.arrays["stats"], np.ndarray):
            self.arrays["stats"][numbers]
        if not isinstance(self.arrays["names"], np.ndarray):
            ends = self.arrays["names/ends"][np.stack([numbers, numbers + 1])]
            self.arrays["names"][ends - [[0], [1]]]

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The file of each sample, and the sample's row in it."""
        files = self._files.of(ids)
        return files, ids - self.starts[files]

    @property
    def regions(self) -> np.ndarray:
        return self.arrays["regions"].view(REGION)[:, 0]

    def parts(self, column: str) -> np.ndarray:
        return self.arrays[f"part/{column}"].view(PART)[:, 0]

    @functools.cached_property
    def _parts(self) -> Intervals:
        return Intervals(self.arrays["part_starts"])

    def parts_of(self, slots: np.ndarray) -> np.ndarray:
        return self._parts.of(slots)

    @functools.cached_property
    def forms(self) -> list[Form]:
        saved = note(self.arrays, "forms")
        return [Form(dtype, tuple(shape), Coding(c[0], c[1], tuple(c[2])), ragged) for dtype, shape, c, ragged in saved]

    @functools.cached_property
    def item_bytes(self) -> np.ndarray:
        """Of each form."""
        return np.array([form.item_bytes for form in self.forms], np.int64)

    def form(self, column: str) -> Form:
        """As the first part has it."""
        return self.forms[self.parts(column)["form"][0]]

    @functools.cached_property
    def about(self) -> About:
        return About(**note(self.arrays, "about"))

    @functools.cached_property
    def skipped(self) -> list[Skipped]:
        return [Skipped(*item) for item in note(self.arrays, "skipped")]

    @functools.cached_property
    def tables(self) -> dict[str, Any]:
        """Large values that reading does not need, such as a vocabulary."""
        return note(self.arrays, "tables")

    @functools.cached_property
    def notices(self) -> list[Notice]:
        return [Notice(*item) for item in note(self.arrays, "notices")]

    @functools.cached_property
    def damaged(self) -> dict[int, Skipped]:
        """By slot, the rows that a store keeps as zeros."""
        return {slot: Skipped(*item) for slot, item in note(self.arrays, "damaged")}
