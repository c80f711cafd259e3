"""The classes of a column, and the samples sorted by them."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_loaders.arrays import Chunked
from raydata_loaders.batches.selection import Choosable, Opens
from raydata_loaders.pickling import WithoutCaches
from raydata_loaders.plan.external_sort import Sorted

# All samples: a bucket's number and some of its ids at a time.
Listing = Iterable[tuple[int, np.ndarray]]


@dataclass(frozen=True)
class Classes(WithoutCaches):
    """The distinct values that `column` has among some samples, in sorted order.

    `stored` has their `names` as JSON, their `sizes`, the number of the class `of_id`, and a `checksum` of that.
    """

    column: str
    key: str  # of `stored` in the cache
    stored: Opens

    @functools.cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return self.stored.open()

    @functools.cached_property
    def names(self) -> list[Any]:
        return json.loads(self._arrays["names"].tobytes())

    @property
    def sizes(self) -> np.ndarray:
        return np.array(self._arrays["sizes"])

    @property
    def checksum(self) -> int:
        return int(self._arrays["checksum"][0])

    def of(self, ids: np.ndarray) -> np.ndarray:
        return self._arrays["of_id"][ids]

    def cells(self, samples: Choosable, buckets: Any, listing: Listing) -> Opens:
        """A cell is what one bucket has of one class. `buckets` is JSON-able, and stands for the `listing`.

        The result has the `buckets`, `classes` and `sizes` of all cells that are not empty, and their `ids` end to end.
        """
        return samples.cached("cells", [self.key, buckets], lambda: self._cells(listing))

    def _cells(self, listing: Listing) -> dict[str, Any]:
        count = len(self.sizes)
        ordered = Sorted((bucket * count + self.of(ids).astype(np.int64), ids) for bucket, ids in listing)
        runs = [np.unique(keys, return_counts=True) for keys, _ in ordered]
        cells, which = np.unique(np.concatenate([keys for keys, _ in runs]), return_inverse=True)
        sizes = np.bincount(which, np.concatenate([counts for _, counts in runs])).astype(np.int64)
        ids = Chunked("int64", (int(sizes.sum()),), lambda: (ids for _, ids in ordered))
        return {"buckets": cells // count, "classes": cells % count, "sizes": sizes, "ids": ids}
