"""The plan: which samples form batch k of an epoch. It does not depend on the world size."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from raydata_loaders.arrays import bounds, groups, ranges
from raydata_loaders.plan.shuffle import permute, permute_each, permute_runs, permute_shifted_runs, shift_step
from raydata_loaders.transforms.draws import key


class Plan:
    """Batches over buckets that lie end to end. An unbucketed plan is one bucket.

    Bucket b has `sizes[b]` samples, `rows[b]` to a batch. Runs of `sync` batches share a bucket. A `run` of adjacent
    samples is shuffled as one, and may differ by bucket. With `shift`, runs begin at other places in each epoch.
    """

    def __init__(
        self,
        sizes: np.ndarray,
        rows: np.ndarray,
        *,
        seed: int,
        shuffle: bool,
        run: np.ndarray | int = 1,
        shift: bool = False,
        drop_last: bool = False,
        sync: int = 1,
    ) -> None:
        self.sizes, self.rows = sizes, rows
        self._seed, self._shuffle, self._sync = seed, shuffle, sync
        self._runs: list[int] = np.broadcast_to(run, sizes.shape).tolist()
        self._shift = shift
        self._starts = bounds(sizes)
        self._batches = sizes // rows if drop_last else -(-sizes // rows)
        self._run_starts = bounds(self._batches // sync)
        self.num_samples = int(self._starts[-1])
        self.num_batches = int(self._batches.sum())
        self.in_short_batches = int((sizes % rows).sum())

    def _slots(self, epoch: int, ks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bucket of each batch, and its number among that bucket's batches.

        A uniform order of all batches draws each bucket in proportion to what it has left.
        """
        if len(self.sizes) == 1:
            return np.zeros_like(ks), ks
        bucket, number = np.empty_like(ks), np.empty_like(ks)
        runs = int(self._run_starts[-1])
        whole = ks < runs * self._sync
        run, within = np.divmod(ks[whole], self._sync)
        if self._shuffle:
            run = permute(run, runs, key(self._seed, epoch, "batches"))
        bucket[whole] = np.searchsorted(self._run_starts, run, side="right") - 1
        number[whole] = (run - self._run_starts[bucket[whole]]) * self._sync + within
        if not whole.all():
            turns = np.arange(len(self.sizes))
            if self._shuffle:
                turns = permute(turns, len(turns), key(self._seed, epoch, "leftovers"))
            ends = bounds(self._batches[turns] % self._sync)
            left = ks[~whole] - runs * self._sync
            turn = np.searchsorted(ends, left, side="right") - 1
            bucket[~whole] = turns[turn]
            number[~whole] = self._batches[turns[turn]] - (ends[turn + 1] - left)
        return bucket, number

    def _key(self, epoch: int, bucket: int) -> int:
        return key(self._seed, epoch, "rows", bucket)

    @staticmethod
    def places_of_many(plans: Sequence[Plan], which: np.ndarray, epochs: np.ndarray, turns: np.ndarray) -> np.ndarray:
        """As `places`, for each turn in the plan number `which`. They have no buckets."""
        pairs, pair = np.unique((epochs - (first := int(epochs.min()))) * len(plans) + which, return_inverse=True)
        used = [(plans[number % len(plans)], first + number // len(plans)) for number in pairs.tolist()]
        if all(plan._shuffle and plan._runs == [1] for plan, _ in used):
            return permute_each(turns, pair, [p.num_samples for p, _ in used], [p._key(epoch, 0) for p, epoch in used])
        places = np.empty_like(turns)
        for number, at in groups(pair):
            places[at] = used[number][0].places(used[number][1], turns[at])
        return places

    def places(self, epoch: int, turns: np.ndarray, bucket: int = 0) -> np.ndarray:
        """The places in a bucket that an epoch serves at these turns."""
        if not self._shuffle:
            return turns
        size, run = int(self.sizes[bucket]), self._runs[bucket]
        if not self._shift or min(run, size) == 1:
            return permute_runs(turns, size, run, self._key(epoch, bucket))
        shift = key(self._seed, "shift", bucket) + epoch * shift_step(min(run, size))
        return permute_shifted_runs(turns, size, run, self._key(epoch, bucket), shift)

    def batches(self, epoch: int, ks: np.ndarray, offset: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The samples of batches `ks` end to end, as places in the buckets, and the size of each batch.

        Only a plan with no buckets takes an `offset`.
        """
        bucket, number = self._slots(epoch, ks)
        first = number * self.rows[bucket] + offset
        sizes = np.minimum(self.rows[bucket], self.sizes[bucket] - first)
        places = ranges(first, sizes)
        owner = np.repeat(bucket, sizes)
        if self._shuffle:
            for b, at in groups(owner) if len(self.sizes) > 1 else [(0, slice(None))]:
                places[at] = self.places(epoch, places[at], b)
        return places + self._starts[owner], sizes
