"""Whether files have only grown at their ends.

A stable split knows most samples by their file and row. A row that is inserted or deleted renames all after it, and
held-out samples would then be trained on. So the state of such a split has a record of each file.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_loaders.digests import checksum_of
from raydata_loaders.errors import LoaderError
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.index import NO_CHECKSUM
from raydata_loaders.index.reader import Reader
from raydata_loaders.plan.state import damaged

_RECORD = np.dtype([("name", "<u8"), ("size", "<i8"), ("checksum", "<i8")])


def needed(reader: Reader, fingerprint: Mapping[str, Any]) -> bool:
    """Whether a stable split chose the samples by their rows in their files."""
    by_sample = any(note.get("stable") and note["by"] is None for note in fingerprint["split"])
    return by_sample and reader.keys(np.zeros(1, np.int64)) is None


def _records(reader: Reader) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the files that have samples, and a record of each."""
    index = reader.catalog.index
    numbers = np.flatnonzero(np.diff(index.starts))
    records = np.empty(len(numbers), _RECORD)
    records["name"] = reader.file_hashes()[numbers]
    records["size"] = index.arrays["sizes"][numbers]
    records["checksum"] = index.arrays["file_checksums"][numbers]
    return numbers, records


def record(reader: Reader) -> str:
    """What `refuse_edits` needs later. The only sample of a file cannot move within it, so those are left out."""
    numbers, records = _records(reader)
    several = np.diff(reader.catalog.index.starts)[numbers] > 1
    return base64.b64encode(records[several].tobytes()).decode()


def _begins_with(catalog: Catalog, number: int, size: int, checksum: int) -> bool:
    return checksum_of(catalog.input(number).location.blocks(0, size)) == checksum


def refuse_edits(reader: Reader, recorded: str) -> None:
    """Raise unless each recorded file is gone, is as it was, or still begins with the bytes that it had."""
    try:
        saved = np.frombuffer(base64.b64decode(recorded), _RECORD)
    except (TypeError, ValueError):
        raise damaged() from None
    before = {name: (size, checksum) for name, size, checksum in saved.tolist()}
    numbers, records = _records(reader)
    for number, (name, size, checksum) in zip(numbers.tolist(), records.tolist(), strict=True):
        old_size, old_checksum = before.get(name, (size, checksum))
        comparable = NO_CHECKSUM not in (checksum, old_checksum)
        if size == old_size and (checksum == old_checksum or not comparable):
            continue
        if size > old_size and comparable and _begins_with(reader.catalog, number, old_size, old_checksum):
            continue
        raise LoaderError(
            f"{reader.catalog.shown(number)}: it has changed since the state was saved, and its old bytes cannot be "
            "found at its start. A stable split goes by a sample's row, so held-out samples could be trained on. "
            "Restore the file, and add new samples as files of their own."
        )
