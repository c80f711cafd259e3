"""The batches of one scanned source, in which a row is a sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydata_loaders.arrays import bounds
from raydata_loaders.batches.base import Batches
from raydata_loaders.batches.planned import Scanned
from raydata_loaders.batches.runs import LISTED_ORDER, Runs, batching_name, stored_buckets
from raydata_loaders.batches.selection import Selection
from raydata_loaders.errors import LoaderError, Skipped, first_few
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.protocols import GivingBatches
from raydata_loaders.index.reader import Read, Request
from raydata_loaders.notices import Notice
from raydata_loaders.options import Options
from raydata_loaders.plan.batching import Batching, Budget, ByFile, Sorting
from raydata_loaders.plan.sketch import FLOATS
from raydata_loaders.transforms.padding import LABEL_PADDING

_REQUEST_BYTES = 1 << 20  # From about here on, a request's bytes cost more than its latency.


class Indexed(Scanned):
    def __init__(self, selection: Selection, options: Options) -> None:
        self.selection, self.reader, self.catalog = selection, selection.reader, selection.reader.catalog
        self.batching_name = batching_name(self.reader, options.bucket_ties)
        runs = Runs.of(self.catalog, options, self.batching_name)
        buckets, self._order = (
            stored_buckets(selection) if runs.as_stored else selection.buckets(runs.length > 1, options.bucket_ties)
        )
        rows = self.reader.batching.rows(buckets, options.batch_size)
        self.batch_size = options.batch_size if type(self.reader.batching) is Batching else None
        super().__init__(options, buckets.sizes, rows, self.reader.batching.sync, runs)
        if buckets.rows is None:
            options.limits.check_batch(int(np.minimum(buckets.sizes, rows).max()) * self.reader.row_bytes())
        self.rows = options.batch_size if buckets.rows is None else None
        self.num_files = self.catalog.about.used_files
        self.derived = ("data", "contents", FLOATS, LISTED_ORDER, "samples", *self.reader.derived)
        self._by_slot = runs.length > 1 and self.catalog.layout is not None

    def _padding_as_read(self) -> dict[str, float | None]:
        return self.reader.padding()

    def _other_padding(self) -> dict[str, float]:
        labels = {name: LABEL_PADDING[name] for name in self.reader.ragged_keys() if name in LABEL_PADDING}
        return labels | super()._other_padding()

    def ids_at(self, places: np.ndarray) -> np.ndarray:
        return self._ids(places)

    def read(self, ids: np.ndarray, epochs: np.ndarray, sizes: np.ndarray, valid: np.ndarray) -> Read:
        assert isinstance(self.reader, GivingBatches)
        return self.reader.read(Request(ids, epochs, sizes, self.options.seed, Gatherer(self.catalog)))

    def _batching_fingerprint(self) -> dict[str, Any]:
        by_length = isinstance(self.reader.batching, Sorting)
        return {"bucket_ties": "random"} if by_length and self.options.bucket_ties == "random" else {}

    def with_options(self, options: Options) -> Indexed:
        return type(self)(self.selection, options)

    def as_saved(self, saved: Mapping[str, Any]) -> Batches:
        if (reader := self.reader.as_saved(saved)) is not self.reader:
            return self.with_selection(replace(self.selection, reader=reader)).as_saved(saved)
        return super().as_saved(saved)

    def without_augmentation(self) -> Indexed:
        reader = self.reader.without_augmentation()
        return self if reader is self.reader else self.with_selection(replace(self.selection, reader=reader))

    def with_selection(self, selection: Selection) -> Indexed:
        return type(self)(selection, self.options)

    def locate(self, sample: int, epoch: int) -> dict[str, Any]:
        if sample >= self.catalog.index.num_samples:
            raise LoaderError(f"There is no sample {sample:,}: ids end at {self.catalog.index.num_samples - 1:,}.")
        return self.reader.locate(sample)

    def helpful_run(self) -> int | None:
        fixed = len(self.plan.sizes) == 1 or isinstance(self.reader.batching, ByFile)
        fixed &= "listed" not in (self.catalog.about.shuffle or {})
        if not (fixed and self.options.shuffle and (row_bytes := self.catalog.stored_row_bytes)):
            return None
        return self._run_up_to(_REQUEST_BYTES // row_bytes)

    def skipped(self) -> Sequence[Skipped]:
        return self.catalog.index.skipped

    def notices(self) -> Sequence[Notice]:
        notices, plan = list(self.catalog.notices), self.plan
        # A budget's one short bucket is no different from the short batch of any other.
        small = (plan.sizes < plan.rows) & self.options.drop_last & (not isinstance(self.reader.batching, Budget))
        if small.any():
            firsts = self.ids_at(bounds(plan.sizes)[:-1][small][:11]).tolist()
            if isinstance(self.reader.batching, ByFile):
                names = self.reader.group_names("file")
                which = "the sessions " + first_few([names[at] for at in self.reader.groups("file", np.array(firsts))])
            else:
                which = "the buckets of samples " + first_few(firsts)
            problem = f"with drop_last=True, {which} are never seen, as each has less than one batch"
            notices.append(
                Notice("unseen_buckets", "", problem, "Pass drop_last=False, or a smaller batch_size", int(small.sum()))
            )
        return notices
