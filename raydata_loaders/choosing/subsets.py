"""Keeping some samples: those for which an expression holds, those of a list, or the parts of a split."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import Chunked
from raydata_loaders.batches.selection import CHUNK, Choosable, Selection
from raydata_loaders.choosing.expressions import Predicate
from raydata_loaders.choosing.metadata import looked_up, plain
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.index.metadata import Lookup, SampleColumn
from raydata_loaders.index.narrow_ids import dtype_below
from raydata_loaders.plan import split
from raydata_loaders.transforms import draws

S = TypeVar("S", bound=Choosable)

_NAMED = 1 << 23  # `Reader.names` hashes the names of all files at each call.

# For some ids: whether each is kept, and how many had a null in a column that decided this.
Test = Callable[[np.ndarray], tuple[np.ndarray, int]]


def _marked(chunks: Callable[[], Iterable[np.ndarray]], marks: Iterable[np.ndarray], dtype: str = "int64") -> Chunked:
    """Of each chunk of ids, those that its entry in `marks` keeps. Until they are written, a sample takes one bit."""
    packed = []
    count = 0
    for kept in marks:
        packed.append(np.packbits(kept))
        count += int(np.count_nonzero(kept))

    def listed() -> Iterator[np.ndarray]:
        for ids, bits in zip(chunks(), packed, strict=True):
            yield ids.compress(np.unpackbits(bits, count=len(ids)).view(bool))

    return Chunked(dtype, (count,), listed)


def _narrowed(samples: S, test: Test, key: Any, note: dict[str, Any], if_empty: str) -> S:
    """It leaves the id of each sample that it keeps in the cache."""
    nulls = checksum = 0

    def marks() -> Iterator[np.ndarray]:
        nonlocal nulls, checksum
        for ids in samples.chunks():
            passed, missing = test(ids)
            checksum = crc32(ids.compress(passed).astype("<i8", copy=False), checksum)
            nulls += missing
            yield passed

    def build() -> dict[str, Any]:
        listed = _marked(samples.chunks, marks(), dtype_below(samples.id_limit))
        if not (kept := listed.shape[0]):
            raise LoaderError(f"{note['how']} keeps none of the {len(samples):,} samples. {if_empty}.")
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

    by_ids = "id" in (sources.values() if sources else names)
    note = {"how": str(predicate), "key": predicate.key or str(predicate), "by ids": by_ids}
    # With no key, only its results tell it from the filters in the cache.
    own = predicate.key or [hashlib.sha256(np.packbits(test(ids)[0]).data).hexdigest() for ids in samples.chunks()]
    key = [own, sources, digest({name: column.key for name, column in columns.items()})]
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
            f"select got {first_few(wrong[:1000].tolist(), 5)}, and the column 'id' goes from 0 to {limit - 1:,}. "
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


class SplitUnit(NamedTuple):
    """What a split keeps together. `note` stands for it in a fingerprint, and `name` and `plural` in a message."""

    note: dict[str, Any]
    name: str
    plural: str
    names: Lookup  # a hash of each sample's unit, which no other sample changes
    groups: Lookup | None  # a number that the samples of a unit share, if it may have several
    column_key: str | None = None  # if it is the value of a column


def own_unit(samples: Choosable, by: str | None) -> SplitUnit:
    """A sample, or one of the reader's `groupings`. An item goes by its index, which survives additions at the end."""
    if not isinstance(samples, Selection):
        return SplitUnit({}, "sample", "samples", functools.partial(draws.hashes, draws.key("index")), None)
    reader, name = samples.reader, by or "sample"
    reader.check_split(by)
    groups = None if by is None else functools.partial(reader.groups, by)
    return SplitUnit({"by": by}, name, f"{name}s", functools.partial(reader.names, by), groups)


def _part(samples: S, unit: SplitUnit, note: dict[str, Any], build: Callable[[int], Chunked]) -> S:
    key = note if unit.column_key is None else [note, unit.column_key]
    kept = samples.cached("split", key, lambda: {"ids": build(note["part"])}, portable=unit.column_key is None)
    return samples.part(kept, note)


def split_by_count(samples: S, sizes: Sequence[float], unit: SplitUnit, seed: int) -> list[S]:
    groups_of = unit.groups
    if groups_of is not None:
        groups = np.unique(np.concatenate([np.unique(groups_of(ids)) for ids in samples.chunks()]))
    counts = split.share_out(sizes, len(samples if groups_of is None else groups), unit.plural)

    def build(part: int) -> Chunked:
        own = split.members(counts, part, seed)
        if groups_of is None:
            return _marked(functools.partial(samples.chunks, CHUNK), np.split(own, range(CHUNK, len(own), CHUNK)))
        return _marked(samples.chunks, (own[groups.searchsorted(groups_of(ids))] for ids in samples.chunks()))

    notes = ({"counts": counts, "part": part, **unit.note, "seed": seed} for part in range(len(counts)))
    return [_part(samples, unit, note, build) for note in notes]


def split_by_name(samples: S, sizes: Sequence[float], unit: SplitUnit, seed: int) -> list[S]:
    shares, depth = split.fractions(sizes), len(samples.splits)
    chunks = functools.partial(samples.chunks, _NAMED if unit.column_key is None else CHUNK)

    def build(part: int) -> Chunked:
        found = _marked(chunks, (split.parts_by_name(unit.names(ids), shares, seed, depth) == part for ids in chunks()))
        if not found.shape[0]:
            raise LoaderError(
                f"By chance, a stable split into {shares} gives part {part} no {unit.name}. Before any "
                "training on it, pass another seed= or a larger share, or stable=False for exact sizes."
            )
        return found

    note = {"sizes": shares, **unit.note, "seed": seed, "stable": True}
    return [_part(samples, unit, {**note, "part": part}, build) for part in range(len(shares))]
