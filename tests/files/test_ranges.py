"""Copying and joining byte ranges, against plain loops."""

import numpy as np
import pytest

from raydata_loaders.files.memory import InMemory
from raydata_loaders.files.ranges import join_ranges
from raydata_loaders.index.intervals import Intervals


@pytest.mark.parametrize("longest", [1, 9, 700, 4096, 8192, 40_000])
def test_ranges_of_many_buffers_are_copied_exactly_and_nothing_between_them_is_touched(longest):
    rng = np.random.default_rng(longest)
    sources = [rng.integers(1, 256, 50_000 + 10**6 * (at % 2), np.uint8) for at in range(5)]
    which, sizes, starts = rng.integers(0, 5, 600), rng.integers(0, longest + 1, 600), rng.integers(0, 10_000, 600)
    targets = np.cumsum(sizes + rng.integers(0, 3, 600)) - sizes
    out, expected = np.zeros((2, targets[-1] + sizes[-1] + 5), np.uint8)
    for source, size, start, target in zip(which, sizes, starts, targets, strict=True):
        expected[target : target + size] = sources[source][start : start + size]
    ranges = InMemory(np.array([source.ctypes.data for source in sources])[which] + starts)
    ranges.copy(sizes, out, targets)
    assert np.array_equal(out, expected)
    rows = [sources[source][start : start + longest] for source, start in zip(which, starts, strict=True)]
    assert np.array_equal(ranges.rows(longest), rows)
    with pytest.raises(IndexError):
        ranges.copy(sizes, out[:-6], targets)


@pytest.mark.parametrize("seed", range(30))
def test_joined_ranges_cover_each_given_one_and_add_a_tenth_at_most(seed):
    rng = np.random.default_rng(seed)
    count = rng.choice([1, 2, 40, 300])
    regions, low = rng.integers(0, 4, count), rng.integers(0, 3000, count)
    high = low + rng.integers(1, rng.choice([2, 30, 900]), count)
    joined, of_region, first, last = join_ranges(regions, low, high)
    assert ((of_region[joined] == regions) & (first[joined] <= low) & (high <= last[joined])).all()
    wanted = {(region, at) for region, start, stop in zip(regions, low, high, strict=True) for at in range(start, stop)}
    assert (last - first).sum() <= 1.1 * len(wanted)
    assert len(first) <= sum((region, at - 1) not in wanted for region, at in wanted)


@pytest.mark.parametrize(("files", "largest"), [(1, 5000), (7, 3), (300, 40), (300, 4000), (20_000, 200)])
def test_each_sample_is_found_in_its_file_among_empty_and_uneven_ones(files, largest):
    rng = np.random.default_rng(files)
    counts = rng.integers(1, largest + 1, files) * (rng.random(files) < 0.7) + (np.arange(files) == files // 2)
    owners = np.repeat(np.arange(files), counts)
    intervals = Intervals(np.append(0, np.cumsum(counts)))
    for ids in (rng.integers(0, len(owners), 5000), np.arange(len(owners)), np.array([len(owners) - 1])):
        assert intervals.of(ids).tolist() == owners[ids].tolist()
