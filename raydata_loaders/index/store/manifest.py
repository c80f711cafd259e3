"""A store's manifest: all that opening it needs to know."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.arrays import Coding
from raydata_loaders.digests import checksum_of, digest
from raydata_loaders.errors import LoaderError, Skipped, StorageError
from raydata_loaders.files.listing import STORE_MARK
from raydata_loaders.files.location import Location, is_refusal
from raydata_loaders.index.index import NO_CHECKSUM, by_file, text_column
from raydata_loaders.index.store.checked_shards import BatchRun, ColumnForm
from raydata_loaders.notices import Notice

FORMAT = "raydata-loaders store"
VERSION = 3
MANIFEST = "manifest.json"
MEND = "Run prepare again, which redoes only such shards."
_INDEX_COLUMNS = "light"  # their key in the file


class Input(NamedTuple):
    """A file that the store was made from."""

    name: str
    size: int
    mtime: int
    samples: int
    speaker: str | None = None


def input_columns(inputs: Sequence[Input]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The inputs as columns of an index, and the summary that a manifest may have in place of their list."""
    stats = np.array([(item.size, item.mtime, 0) for item in inputs], np.int64)
    samples = np.array([item.samples for item in inputs], np.int64)
    checksums = np.full(len(inputs), NO_CHECKSUM, np.int64)
    columns, summary = by_file([item.name for item in inputs], stats, samples, checksums)
    speakers = {} if inputs[0].speaker is None else text_column("speaker", [item.speaker or "" for item in inputs])
    return speakers | columns, summary


class Shard(NamedTuple):
    """`form` is an index into the manifest's `forms`, and `indexed` its bytes in the index file of version 2."""

    file: str
    rows: int
    bytes: int
    form: int = 0
    runs: Sequence[BatchRun] = ()
    indexed: int = 0
    damaged: Mapping[str, Sequence[str]] = {}  # by row, the samples that are kept as zeros


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """docs/formats.md describes each key. Those after `shards` are not in version 1, nor those after
    `notices` in version 2.
    """

    version: int = VERSION
    recipe: str
    options: dict[str, Any]
    meta: dict[str, Any]
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    tables: Mapping[str, Any]
    skipped: Sequence[Skipped] = ()
    inputs: Sequence[Input]
    shuffle: dict[str, Any] | None = None
    shards: Sequence[Shard] = ()
    index_columns: Sequence[str] = ()
    forms: Sequence[Sequence[ColumnForm]] = ()
    index: str | None = None
    contents: str | None = None
    notices: Sequence[Notice] = ()
    array_files: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    plans: Mapping[str, str] = dataclasses.field(default_factory=dict)
    many_inputs: Mapping[str, Any] | None = None
    checksum: str = ""

    @property
    def index_files(self) -> list[str]:
        return list(self.array_files or filter(None, [self.index]))


def is_store(folder: Location) -> bool:
    try:
        return (folder / STORE_MARK).stat() is not None
    except StorageError as error:
        if is_refusal(error) and folder.stat():  # Who may not list a bucket is not told which keys are missing.
            return False
        raise


def checksum(blocks: Iterable[Any]) -> str:
    return f"{checksum_of(blocks):08x}"


def fits_its_name(name: str, blocks: Iterable[Any]) -> bool:
    """The name of a shard or an index file ends in its checksum."""
    return name.rpartition(".")[0].endswith(f"-{checksum(blocks)}")


def checksum_in(name: str) -> int:
    return int(name.rpartition(".")[0][-8:], 16)


def read_manifest(folder: Location) -> Manifest:
    location = folder / MANIFEST
    if location.stat() is None:
        raise LoaderError(f"{folder}: this store is not complete. Run prepare again to finish it.")
    damaged = LoaderError(f"{location}: the manifest is damaged. Run prepare again, which keeps the good shards.")
    try:
        saved = json.loads(location.read())
    except (ValueError, RecursionError):
        raise damaged from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT or type(saved.get("version")) is not int:
        raise damaged
    if saved["version"] > VERSION:
        raise LoaderError(
            f"{location}: the store has version {saved['version']}, and this release reads up to {VERSION}. "
            "Upgrade raydata-loaders."
        )
    if saved.get("checksum") != digest({name: value for name, value in saved.items() if name != "checksum"}):
        raise damaged
    return _typed(saved)


def finished_manifest(folder: Location) -> Manifest | None:
    """That of an earlier run, if one got so far and it is sound."""
    try:
        return read_manifest(folder)
    except StorageError:
        raise
    except LoaderError:
        return None


def _typed(saved: dict[str, Any]) -> Manifest:
    def form(name: str, dtype: str, shape: list[int], coding: list[Any], ragged: bool) -> ColumnForm:
        return ColumnForm(name, dtype, tuple(shape), Coding(coding[0], coding[1], tuple(coding[2])), ragged)

    del saved["format"]
    saved["index_columns"] = saved["meta"].pop(_INDEX_COLUMNS, saved.pop(_INDEX_COLUMNS, ()))  # Version 1 has it there.
    saved["skipped"] = [Skipped(**item) for item in saved["skipped"]]
    saved["inputs"] = [Input(**item) for item in saved["inputs"]]
    saved["shards"] = [
        Shard(**item | {"runs": [BatchRun(*run) for run in item.get("runs", ())]}) for item in saved["shards"]
    ]
    saved["forms"] = [[form(*column) for column in columns] for columns in saved.get("forms", ())]
    saved["notices"] = [Notice(**item) for item in saved.get("notices", ())]
    return Manifest(**saved)


def write_manifest(folder: Location, manifest: Manifest) -> None:
    def entry(item: Any) -> dict[str, Any]:
        defaults = item._field_defaults
        return {
            name: value for name, value in item._asdict().items() if name not in defaults or value != defaults[name]
        }

    saved = {"format": FORMAT, **{field.name: getattr(manifest, field.name) for field in dataclasses.fields(manifest)}}
    del saved["checksum"]
    saved[_INDEX_COLUMNS] = saved.pop("index_columns")
    for name in ("skipped", "inputs", "shards", "notices"):
        saved[name] = list(map(entry, saved[name]))
    (folder / MANIFEST).write_bytes(json.dumps(saved | {"checksum": digest(saved)}, separators=(",", ":")).encode())
