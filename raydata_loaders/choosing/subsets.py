"""Keeping some samples: those for which an expression holds, or those of a list."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from raydata_loaders.batches.selection import Choosable
from raydata_loaders.choosing.expressions import Predicate
from raydata_loaders.choosing.metadata import looked_up, plain
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError, some
from raydata_loaders.index.array_file import Chunked
from raydata_loaders.index.metadata import SampleColumn
from raydata_loaders.index.narrow_ids import dtype_below

S = TypeVar("S", bound=Choosable)

# For some ids: whether each is kept, and how many had a null in a column that decided this.
Test = Callable[[np.ndarray], tuple[np.ndarray, int]]


def _narrowed(samples: S, test: Test, key: Any, note: dict[str, Any], if_empty: str) -> S:
    """It holds a bit for each sample while it works, and leaves the id of each that it keeps in the cache."""

    def build() -> dict[str, Any]:
        marks, kept, nulls, checksum = [], 0, 0, 0
        for ids in samples.chunks():
            passed, missing = test(ids)
            marks.append(np.packbits(passed))
            checksum = crc32(ids.compress(passed).astype("<i8", copy=False), checksum)
            kept += int(np.count_nonzero(passed))
            nulls += missing
        if not kept:
            raise LoaderError(f"{note['how']} keeps none of the {len(samples):,} samples. {if_empty}.")

        def chunks() -> Iterator[np.ndarray]:
            for ids, bits in zip(samples.chunks(), marks, strict=True):
                yield ids.compress(np.unpackbits(bits, count=len(ids)).view(bool))

        listed = Chunked(dtype_below(samples.id_limit), (kept,), chunks)
        return {"counts": np.array([kept, nulls, checksum]), "ids": listed}

    stored = samples.cached("choice", key, build)
    counts = dict(zip(("kept", "nulls", "checksum"), stored.open()["counts"].tolist(), strict=True))
    return samples.narrowed(stored, note | counts | {"of": len(samples)})


def filtered(
    samples: S, predicate: Predicate, find: Callable[[str], SampleColumn], sources: Mapping[str, Any] | None = None
) -> S:
    """`find` gives the column of a name. For a Dataset, `sources` has what the reader calls each."""
    first = next(samples.chunks())[:1]
    names = predicate.columns(lambda name: plain(looked_up(find(name), first)))
    columns = {name: find(name) for name in names or ["id"]}

    def test(ids: np.ndarray) -> tuple[np.ndarray, int]:
        table = pa.table({name: plain(looked_up(column, ids)) for name, column in columns.items()})
        nulls = [column.is_null().to_numpy() for column in table.columns if column.null_count]
        return predicate.holds(table), int(np.count_nonzero(np.any(nulls, axis=0)))

    note = {"how": str(predicate), "key": predicate.key, "by ids": "id" in (sources.values() if sources else names)}
    key = [predicate.key, sources, digest({name: column.key for name, column in columns.items()})]
    return _narrowed(samples, test, key, note, f"See what metadata({names}) holds")


def checked_ids(given: Any, limit: int) -> np.ndarray:
    """Sorted, and each once."""
    if isinstance(given, Set | Iterator):
        given = list(given)
    ids = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
    if ids.ndim != 1 or (ids.dtype.kind not in "iu" and len(ids)):
        hint = " For a mask over metadata(), pass the ids where it is true." if ids.dtype == bool else ""
        raise TypeError(f"ids must be a list of whole numbers, not {given!r:.60}.{hint}")
    if len(wrong := ids[(ids < 0) | (ids >= limit)]):
        raise LoaderError(
            f"select got {some(wrong[:1000].tolist(), 5)}, and the column 'id' goes from 0 to {limit - 1:,}. "
            "To choose by a key of your own, use filter with isin."
        )
    ids = np.sort(ids.astype(np.int64))
    return ids[np.diff(ids, prepend=-1) > 0]


def selected(samples: S, given: Any, invert: bool) -> S:
    wanted = checked_ids(given, samples.id_limit)

    def test(ids: np.ndarray) -> tuple[np.ndarray, int]:
        near = wanted[wanted.searchsorted(ids[0]) : wanted.searchsorted(ids[-1], side="right")]
        places, found = ids.searchsorted(near), np.full(len(ids), invert)
        found[places[ids[places] == near]] = not invert
        return found, 0

    key = digest([hashlib.sha256(wanted.data).hexdigest(), invert])
    note = {"how": f"select({len(wanted):,} ids{', invert=True' * invert})", "key": key, "by ids": True}
    return _narrowed(samples, test, key, note, "Take the ids from the column 'id' of this loader's metadata()")
