"""Blobs: the bytes of a sample that another library decodes, such as a clip or an image.

| A blob is | The scan writes | And then |
| a whole input | nothing | `declare` |
| a member of a tar | `of_members` | `declare` |
| a cell of a table | `of_cells` | nothing |
| a file that a table names | a column of text | `named_files.open_named` |

A reader gets all of them from `decoded`.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raydata_loaders.arrays import Column, Ragged
from raydata_loaders.files.listing import File
from raydata_loaders.files.maps import check_unchanged
from raydata_loaders.files.prefetch import REQUEST_BYTES, held
from raydata_loaders.files.requests import Requests, Traffic, metering
from raydata_loaders.files.streams import Stretch, in_memory
from raydata_loaders.formats.tars import TarMember
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.scanner import Draft

T = TypeVar("T")

CELL = "file"  # the column that has the bytes of cells

_OFFSET = "blob_offset"
_SIZE = "blob_size"
_HEAD_BYTES = 1 << 16
_PROBE_BYTES = 1 << 15
# Up to these sizes, reading all of a blob costs less than finding a part of it.
_SMALL_BYTES = 1 << 18
_SMALL_REMOTE_BYTES = 1 << 20


class Blob(NamedTuple):
    """A sample that another library decodes, such as a clip: `size` bytes of `file`, from `offset` on."""

    file: File
    offset: int
    size: int


def of_members(members: Sequence[TarMember]) -> dict[str, Column | Ragged]:
    """The columns for blobs that are read where they lie in their input."""
    offsets, sizes = np.array([(member.offset, member.size) for member in members], np.int64).T
    return {_OFFSET: Column.of(offsets), _SIZE: Column.of(sizes)}


def of_cells(cells: Sequence[bytes], column: str) -> dict[str, Column | Ragged]:
    """The column for blobs that are copied to the cache."""
    return {column: Ragged(np.frombuffer(b"".join(cells), np.uint8), np.array(list(map(len, cells))))}


def declare(draft: Draft) -> None:
    """Say that the blobs lie in the inputs. Call it in `Scanner.merge`, after setting any other index columns."""
    draft.blobs = True
    if draft.parts and _OFFSET in draft.parts[0][1].columns:
        draft.index_columns = [*draft.index_columns, _OFFSET, _SIZE]


def are_members(catalog: Catalog) -> bool:
    return _OFFSET in catalog.about.index_columns


def _located(gather: Gatherer, ids: np.ndarray) -> Iterator[Blob]:
    catalog = gather.catalog
    numbers = catalog.index.find(ids)[0]
    offsets, sizes = np.zeros_like(numbers), catalog.index.arrays["sizes"][numbers]
    if are_members(catalog):
        offsets, sizes = catalog.index_column(_OFFSET, ids), catalog.index_column(_SIZE, ids)
    staged = None
    catalog.index.fetch_files(numbers)
    if catalog.places.base.remote and gather.stage and len(ids) and not catalog.has_too_many_blobs:
        staged = catalog.fetcher.at_hand(numbers, offsets, sizes)  # good while the catalog lives
    for at, (number, offset, size) in enumerate(np.stack([numbers, offsets, sizes], axis=1).tolist()):
        file = catalog.input(number)
        if file.location.remote is None and size >= 0:
            check_unchanged(file)
        elif staged and (data := staged.view(at, size)) is not None:
            file = file.holding([(offset, data)])
        yield Blob(file, offset, size)


def blobs(gather: Gatherer, ids: np.ndarray, most: int) -> Iterator[Blob]:
    """Each sample's blob in turn, if they are files or members. A blob is good until the iterator ends.

    Remote ones are fetched ahead: whole up to `most` bytes, and otherwise their head, with the rest read on demand.
    """
    ahead, behind = itertools.tee(_located(gather, ids))
    wanted = ((file, [(offset, size if size <= most else _HEAD_BYTES)]) for file, offset, size in ahead)
    for file, blob in zip(held(wanted, gather.catalog.limits.requests), behind, strict=True):
        yield blob._replace(file=file)


def decoded(
    gather: Gatherer, ids: np.ndarray, whole: np.ndarray, work: Callable[[int, Stretch], T], column: str = CELL
) -> Iterator[T]:
    """`work(place, blob)` for each sample in turn. `whole` `[N]` says where that reads all of the blob.

    Cells are in `column`. A named file that was missing when it was listed has the size -1.
    """
    catalog, ids = gather.catalog.payloads(ids)
    gather = Gatherer(catalog, gather.stage)
    if f"part/{column}" not in catalog.index.arrays:
        return _decoded_in_place(gather, ids, whole, work)
    cells = gather.fetch(ids, [column]).ragged(column)
    return (work(at, in_memory(cell, "cell")) for at, cell in enumerate(cells.split()))


def _decoded_in_place(
    gather: Gatherer, ids: np.ndarray, whole: np.ndarray, work: Callable[[int, Stretch], T]
) -> Iterator[T]:
    """A remote blob that is small or wanted whole is fetched ahead. In any other, what to fetch depends on what was
    found, so `work` itself runs on a thread. Either way the requests of many samples are in flight together.
    """
    in_flight, waiting = gather.catalog.limits.requests, enumerate(_located(gather, ids))
    ahead: deque[tuple[int, Stretch, Future[Any] | None, bool]] = deque()

    with Requests(in_flight) as requests:

        def send(at: int, blob: Blob) -> tuple[int, Stretch, Future[Any] | None, bool]:
            location = blob.file.location
            stretch = Stretch(*blob, ahead=blob.size if blob.size <= _SMALL_BYTES else _PROBE_BYTES)
            if location.remote is None or location.held or blob.size < 0:
                return at, stretch, None, False
            if blob.size <= (REQUEST_BYTES if whole[at] else _SMALL_REMOTE_BYTES):
                return at, stretch, requests.send(stretch.keep, 0, blob.size), False
            return at, stretch, requests.send(work, at, stretch), True

        while True:
            ahead.extend(itertools.starmap(send, itertools.islice(waiting, in_flight - len(ahead))))
            if not ahead:
                return
            at, stretch, future, worked = ahead.popleft()
            result = future and requests.take(future)
            yield result if worked else work(at, stretch)  # type: ignore[misc]
            if future:
                with metering() as traffic:
                    traffic.add(Traffic(stretch.traffic.requests - 1, stretch.traffic.bytes))
