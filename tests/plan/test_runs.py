"""Runs that shift from epoch to epoch, and the layouts of stores."""

import itertools
import random

import numpy as np
import pytest

from raydata_loaders.plan.batches import Plan
from raydata_loaders.plan.layout import IDS, SLOTS, Listed, suited_run


def epoch_of(size, batch, run, epoch, seed=0, **options):
    plan = Plan(np.array([size]), np.array([batch]), seed=seed, shuffle=True, run=run, shift=True, **options)
    places, sizes = plan.batches(epoch, np.arange(plan.num_batches))
    return [each.tolist() for each in np.split(places, sizes.cumsum()[:-1])]


def test_shifted_runs_give_each_sample_once_in_an_order_that_no_batch_size_changes():
    rng = random.Random(0)
    for _ in range(200):
        size, run, epoch = rng.randint(1, 300), rng.randint(2, 40), rng.randint(0, 9)
        one, other = (sum(epoch_of(size, rng.randint(1, 50), run, epoch), []) for _ in range(2))
        assert one == other and sorted(one) == list(range(size))


def test_no_batch_recurs_in_the_next_epoch_and_nearly_all_are_adjacent():
    rng = random.Random(1)
    for seed in range(100):
        batch = rng.choice([4, 6, 8, 25, 32])
        run = batch << rng.randint(0, 3)
        size = rng.randint(16 * run, 20 * run)
        epochs = [epoch_of(size, batch, run, epoch, seed, drop_last=True) for epoch in range(3)]
        for one, other in itertools.pairwise(epochs):
            assert not set(map(frozenset, one)) & set(map(frozenset, other))
        pieces = [1 + np.count_nonzero(np.diff(sorted(each)) > 1) for each in epochs[0]]
        assert np.mean(pieces) < 1.3


def test_drop_last_drops_other_samples_in_each_epoch():
    dropped = [frozenset(range(1003)).difference(*epoch_of(1003, 8, 32, epoch, drop_last=True)) for epoch in range(20)]
    assert len(set(dropped)) >= 19 and {len(each) for each in dropped} == {3}


@pytest.mark.parametrize(
    ("batch", "rows", "row_bytes", "run"),
    [(256, 10**6, 4096, 256), (12, 10**6, 4096, 192), (8, 200, 4096, 8), (8, 10**9, 16, 4096), (256, 10**6, 10**5, 64)],
)
def test_a_run_is_whole_batches_of_about_a_megabyte_or_a_part_of_a_large_one(batch, rows, row_bytes, run):
    assert suited_run(batch, rows, rows * row_bytes) == run


def test_a_listed_layout_looks_up_only_the_ids_that_it_has_not_just_given():
    class Watched:
        def __getitem__(self, at):
            asked.extend(at.tolist())
            return np.argsort(order)[at]

    order, asked = np.random.default_rng(0).permutation(100), []
    layout = Listed({IDS: order, SLOTS: Watched()})
    first, second = layout.ids(np.arange(10)), layout.ids(np.arange(50, 60))
    assert layout.slots(first).tolist() == list(range(10)) and not asked
    assert layout.slots(np.array([second[3], order[99], first[2], second[3]])).tolist() == [53, 99, 2, 53]
    assert asked == [order[99]]
