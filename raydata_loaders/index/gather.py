"""Reading samples by id, from wherever the index says that they lie: input, cache or store."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raydata_loaders import buffers
from raydata_loaders.arrays import Coding, Column, Ragged, bounds, carrier, groups, widen
from raydata_loaders.errors import Outage
from raydata_loaders.files.listing import File
from raydata_loaders.files.maps import check_unchanged
from raydata_loaders.files.memory import InMemory
from raydata_loaders.files.outages import waiting_at_most
from raydata_loaders.files.requests import Requests
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.index import Form

_NEAR_BYTES = 1 << 14  # A sample's columns are fetched as one range if no more than this lies between them.
_SWEPT = 4  # A sweep reads up to so many rows for each that is wanted.


class ItemRange(NamedTuple):
    """Of each ragged sample, the `counts` items that follow the first `skip`."""

    skip: np.ndarray | int
    counts: np.ndarray


class _Ranges(NamedTuple):
    """One column of some samples: `[N]` each. A sample that is not ragged is one item."""

    regions: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    forms: np.ndarray
    counts: np.ndarray


class Fetched:
    """Columns of some samples, in memory where they lie. Each method makes new arrays of them.

    `confirm` follows each copy, and raises if a file changed meanwhile.
    """

    def __init__(
        self,
        forms: Sequence[Form],
        columns: Mapping[str, tuple[_Ranges, InMemory]],
        confirm: Callable[[], None] = lambda: None,
    ) -> None:
        self._confirm = confirm
        self._forms = forms
        self._columns = columns

    def _by_form(self, name: str) -> list[tuple[Form, np.ndarray]]:
        return [(self._forms[number], at) for number, at in groups(self._columns[name][0].forms)]

    def _rows(self, name: str, form: Form, at: np.ndarray | slice) -> np.ndarray:
        data = self._columns[name][1][at].rows(form.item_bytes)
        return data.view(form.dtype).reshape(len(data), *form.shape)

    def rows(self, name: str) -> Column:
        """`[N, ...]`, still narrow if all the parts in use are narrowed alike."""
        (form, _), *others = by_form = self._by_form(name)
        if others:
            shape = (len(self._columns[name][0].sizes), *(form.coding.shape or form.shape))
            column = Column(buffers.empty(shape, carrier(form.coding.dtype)), Coding(form.coding.dtype))
            for form, at in by_form:
                column.values[at] = widen(self._rows(name, form, at), form.coding)
        else:
            column = Column(self._rows(name, form, slice(None)), form.coding)
        self._confirm()
        return column

    def end_to_end(self, name: str) -> np.ndarray:
        """The values of a column whose samples differ in shape: flat, in the narrowest dtype that holds them."""
        ranges, data = self._columns[name]
        by_form = self._by_form(name)
        dtype = np.result_type(*{form.dtype for form, _ in by_form})
        itemsizes, alike = np.empty(len(ranges.sizes), np.int64), np.empty(len(ranges.sizes), bool)
        for form, at in by_form:
            itemsizes[at] = np.dtype(form.dtype).itemsize
            alike[at] = form.dtype == dtype
        edges = bounds(ranges.sizes // itemsizes)
        out = buffers.empty([int(edges[-1])], dtype)
        data[alike].copy(ranges.sizes[alike], out, edges[:-1][alike] * out.itemsize)
        for row in np.flatnonzero(~alike).tolist():
            stored = data[row : row + 1].rows(ranges.sizes[row])
            out[edges[row] : edges[row + 1]] = stored.view(self._forms[ranges.forms[row]].dtype)
        self._confirm()
        return out

    def copy(self, name: str, out: np.ndarray, to: np.ndarray) -> None:
        """Put the items of each ragged sample into `out` `[items, ...]`, from `to` on."""
        ranges, data = self._columns[name]
        for form, _ in self._by_form(name):
            if (out.dtype, out.shape[1:]) != (form.dtype, form.shape):
                raise TypeError(f"{name} is stored as {form.dtype} {form.shape}, not {out.dtype} {out.shape[1:]}")
            data.copy(ranges.sizes, out, to * form.item_bytes)
            break
        self._confirm()

    def ragged(self, name: str) -> Ragged:
        ranges = self._columns[name][0]
        shape = self._forms[ranges.forms[0]].shape
        return Ragged(self.end_to_end(name).reshape(int(ranges.counts.sum()), *shape), ranges.counts)

    def strings(self, name: str) -> list[str]:
        """A ragged column of UTF-8."""
        data = self.end_to_end(name).tobytes()
        edges = bounds(self._columns[name][0].counts).tolist()
        return [data[start:stop].decode() for start, stop in itertools.pairwise(edges)]

    def whole(self, name: str) -> Column | Ragged:
        return self.ragged(name) if self._forms[self._columns[name][0].forms[0]].ragged else self.rows(name)


def copy_all(fetched: Sequence[Fetched], name: str, out: np.ndarray, to: np.ndarray) -> None:
    """As `Fetched.copy` for each in turn, at the cost of one call. The items are single numbers."""
    ranges, data = zip(*(each._columns[name] for each in fetched), strict=True)
    sizes = np.concatenate([each.sizes for each in ranges])
    if (sizes != np.concatenate([each.counts for each in ranges]) * out.itemsize).any():
        raise TypeError(f"{name} is not stored as {out.dtype}")
    InMemory.joined(data).copy(sizes, out, to * out.itemsize)
    for each in fetched:
        each._confirm()


def _check_if_reachable(file: File) -> None:
    with waiting_at_most(0), contextlib.suppress(Outage):
        check_unchanged(file)


class Gatherer:
    """One task's access to a catalog. A single pass over the data should not `stage` it."""

    def __init__(self, catalog: Catalog, stage: bool = True) -> None:
        self.catalog, self.stage = catalog, stage

    @contextlib.contextmanager
    def _watching_inputs(self, ids: np.ndarray) -> Iterator[None]:
        """Their copies in the cache are still right, so this may take its time, and waits for no outage."""
        catalog = self.catalog
        numbers = np.array(list(set(catalog.index.find(ids[:: 1 + len(ids) // 64])[0].tolist())))
        if catalog.places.base.remote is None:
            for number in catalog.watch.some(numbers):
                check_unchanged(catalog.input(number))
            yield
        elif (drawn := catalog.watch.one(numbers)) is None:
            yield
        else:  # beside the task's own requests, so that it adds no round trip
            with Requests(catalog.limits.requests) as requests:
                look = requests.send(_check_if_reachable, catalog.input(drawn))
                yield
                look.result()

    def _ranges(self, name: str, slots: np.ndarray, parts: np.ndarray, items: ItemRange | None) -> _Ranges:
        index = self.catalog.index
        where = index.parts(name)
        offsets, forms = where["offset"][parts], where["form"][parts]
        item_bytes, counts = index.item_bytes[forms], np.ones(len(slots), np.int64)
        if (starts := index.arrays.get(f"sample/{name}/start")) is None:
            groups_before, within = np.divmod(slots - index.arrays["part_starts"][parts], where["group"][parts])
            offsets += groups_before * where["stride"][parts] + within * item_bytes
        else:
            offsets += starts[slots]
        if (lengths := index.arrays.get(f"sample/{name}/length")) is not None:
            counts = lengths[slots]
            if items is not None:
                if (np.asarray(items.skip) < 0).any() or (items.skip + items.counts > counts).any():
                    raise IndexError(f"items past the end of a sample of {name}")
                offsets, counts = offsets + items.skip * item_bytes, items.counts
        return _Ranges(where["region"][parts], offsets, counts * item_bytes, forms, counts)

    def _fetch(
        self, ids: np.ndarray, regions: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
    ) -> tuple[InMemory, Callable[[], None]]:
        fetcher = self.catalog.fetcher
        confirm = functools.partial(fetcher.confirm, regions, offsets, sizes)
        with contextlib.nullcontext() if self.catalog.about.prepared else self._watching_inputs(ids):
            return fetcher.fetch(regions, offsets, sizes, self.stage), confirm

    def fetch(self, ids: np.ndarray, columns: Iterable[str] | Mapping[str, ItemRange | None]) -> Fetched:
        """Ask for all of a task's columns in one call, so that all their requests are in flight together."""
        index, wanted = self.catalog.index, columns if isinstance(columns, Mapping) else dict.fromkeys(columns)
        slots = self.catalog.slots(ids)
        parts = index.parts_of(slots)
        ranges = {name: self._ranges(name, slots, parts, items) for name, items in wanted.items()}
        asked = list(ranges.values())
        if not asked:
            return Fetched(index.forms, {})
        if len(asked) == 1:
            fetched, confirm = self._fetch(ids, asked[0].regions, asked[0].offsets, asked[0].sizes)
            return Fetched(index.forms, dict.fromkeys(ranges, (asked[0], fetched)), confirm)
        regions, offsets, sizes = (np.stack([each[field] for each in asked]) for field in range(3))
        low, high = np.where(sizes > 0, offsets, np.iinfo(np.int64).max).min(axis=0), (offsets + sizes).max(axis=0)
        if (regions == regions[0]).all() and (high - low <= sizes.sum(axis=0) + _NEAR_BYTES).all():
            low = np.minimum(low, high)
            fetched, confirm = self._fetch(ids, regions[0], low, high - low)
            data = [fetched.after(starts - low) for starts in offsets]
        else:
            fetched, confirm = self._fetch(ids, regions.ravel(), offsets.ravel(), sizes.ravel())
            data = [fetched[at * len(ids) : (at + 1) * len(ids)] for at in range(len(asked))]
        return Fetched(index.forms, {name: (ranges[name], data[at]) for at, name in enumerate(ranges)}, confirm)

    def sweep(self, ids: np.ndarray, name: str) -> np.ndarray:
        """`[N, ...]` of a column with one form, as it is stored. If most of a stretch is wanted, all of it is read.

        That takes a range for each run of adjacent rows, where `fetch` has one for each row.
        """
        index, slots = self.catalog.index, self.catalog.slots(ids)
        start, stop, form = int(slots.min()), int(slots.max()) + 1, index.form(name)
        if stop - start > _SWEPT * len(ids):
            return self.fetch(ids, [name]).rows(name).values
        first, last = index.parts_of(np.array([start, stop - 1])).tolist()
        edges, where = index.arrays["part_starts"][first : last + 2], index.parts(name)[first : last + 1]
        steps = np.where(where["stride"] == where["group"] * form.item_bytes, np.diff(edges).clip(1), where["group"])
        low = edges[:-1] + np.maximum(start - edges[:-1], 0) // steps * steps
        firsts = np.concatenate(list(map(np.arange, low, np.minimum(edges[1:], stop), steps))).clip(start)
        runs = self._ranges(name, firsts, index.parts_of(firsts), None)
        runs = runs._replace(sizes=runs.sizes * np.diff(firsts, append=stop))
        data, confirm = self._fetch(ids, runs.regions, runs.offsets, runs.sizes)
        rows = Fetched(index.forms, {name: (runs, data)}, confirm).end_to_end(name).reshape(stop - start, *form.shape)
        return rows if len(rows) == len(ids) and (np.diff(slots) == 1).all() else rows.take(slots - start, axis=0)

    def whole(self, ids: np.ndarray, names: Sequence[str]) -> dict[str, Column | Ragged]:
        """These columns as they are stored, the index's included."""
        index_columns = self.catalog.about.index_columns
        fetched = self.fetch(ids, [name for name in names if name not in index_columns])
        return {
            name: Column.of(self.catalog.index_column(name, ids)) if name in index_columns else fetched.whole(name)
            for name in names
        }
