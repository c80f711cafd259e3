"""Plans that are built by parts have the orders of one sort in memory."""

import tracemalloc

import numpy as np
import pytest

import raydata_loaders as rl
from raydata_loaders.plan import external_sort
from raydata_loaders.plan.batching import Budget, ByLength, InParts
from raydata_loaders.plan.buckets import sort_each
from raydata_loaders.plan.packing import BestFit
from raydata_loaders.transforms.draws import hashes, key


@pytest.fixture(params=[1 << 21, 64], ids=["one part", "many parts"])
def parts(request, monkeypatch):
    monkeypatch.setattr(external_sort, "PART", request.param)
    monkeypatch.setattr(external_sort, "_MARKS_IN_A_PART", 8)


def divide(batching, lengths):
    samples = InParts(
        len(lengths[None]), lambda part, name: lengths[name][part], lambda part: np.arange(part.start, part.stop), str
    )
    order, sizes, rows = batching.divide_in_parts(samples).whole()
    return [bucket.tolist() for bucket in np.split(order, sizes.cumsum()[:-1])], rows


def tied(count, ties):
    draws = hashes(key("ties"), np.arange(count)).tolist()
    return sorted(range(count), key=draws.__getitem__) if ties == "random" else list(range(count))


def random_lengths(seed):
    rng = np.random.default_rng(seed)
    count, longest = rng.choice([1, 63, 64, 65, 700]), rng.choice([1, 4, 90, 100_000])
    return {name: rng.integers(0, longest + 1, count).astype(np.int32) for name in (None, "a", "b")}


@pytest.mark.parametrize("ties", ["order", "random"])
@pytest.mark.parametrize("structure", [(3,), ((2, 40, 10**12),), (4, 5), ((0, 3), 2), (1000, (1, 50))])
def test_buckets_by_structure(parts, structure, ties):
    for lengths in map(random_lengths, range(12)):
        wanted = [tied(len(lengths[None]), ties)]
        for name, rule in zip("ab", structure, strict=False):
            length, divided = lengths[name].tolist(), []
            for bucket in (sorted(bucket, key=length.__getitem__) for bucket in wanted):
                if isinstance(rule, int):
                    size = -(-len(bucket) // rule)
                    divided += [bucket[at : at + size] for at in range(0, len(bucket), size)]
                else:
                    bins = zip((-1, *rule), (*rule, 10**13), strict=True)
                    divided += [[at for at in bucket if low < length[at] <= high] for low, high in bins]
            wanted = [bucket for bucket in divided if bucket]
        assert divide(ByLength(("a", "b")[: len(structure)], structure, ties=ties), lengths)[0] == wanted


@pytest.mark.parametrize("ties", ["order", "random"])
def test_buckets_by_budget_and_their_members_in_stored_order(parts, ties):
    for lengths in map(random_lengths, range(20)):
        length = lengths[None].tolist()
        left, budget, wanted = sorted(tied(len(length), ties), key=length.__getitem__), 7 * max(length) + 1, []
        while left:
            rows = budget // max(1, length[left[-1]])
            alike = sum(length[at] >= 0.95 * length[left[-1]] for at in left)
            size = -(-alike // rows) * rows
            wanted.insert(0, (left[-size:], rows))
            left = left[:-size]
        buckets, rows = divide(Budget(budget, "max_tokens", ties=ties), lengths)
        assert list(zip(buckets, rows.tolist(), strict=True)) == wanted
        members = np.array_split(np.concatenate(buckets), 5)
        in_order = np.concatenate(list(sort_each(members, np.array(list(map(len, buckets))), len(length))))
        assert in_order.tolist() == [at for bucket in buckets for at in sorted(bucket)]


def test_the_longest_sample_is_named_if_it_is_over_the_budget(parts):
    lengths = np.ones(300, np.int32)
    lengths[[10, 200, 250]] = 20, 30, 30
    with pytest.raises(rl.LoaderError, match="200: its length, 30, is over max_tokens=9"):
        divide(Budget(9, "max_tokens", ties="random"), {None: lengths})


def test_best_fit_lists_documents_by_the_length_of_their_rest(parts):
    lengths = np.random.default_rng(0).integers(0, 50, 900) * (np.arange(900) // 100 != 3)
    members = np.concatenate(list(BestFit.tables(lambda: np.split(lengths, 9), 16)["members"][2]()))
    assert members[:-1].tolist() == sorted(np.flatnonzero(lengths % 16), key=lambda at: lengths[at] % 16)


def test_memory_does_not_follow_the_number_of_samples(monkeypatch):
    def lengths(part, name):
        return (np.arange(part.start, part.stop) * 7919 % 50 + 1).astype(np.int32)

    monkeypatch.setattr(external_sort, "PART", 1 << 14)
    monkeypatch.setattr(external_sort, "_MARKS_IN_A_PART", 1 << 7)
    samples = InParts(600_000, lengths, lambda part: np.arange(part.start, part.stop), str)
    tracemalloc.start()
    try:
        divided = Budget(500, "max_tokens", ties="random").divide_in_parts(samples)
        assert sum(int(chunk.sum()) for chunk in divided.order()) == 600_000 * 599_999 // 2
        assert tracemalloc.get_traced_memory()[1] < 4 * 600_000
    finally:
        tracemalloc.stop()
