"""Packing, against best-fit decreasing done one item at a time."""

import random
from collections import Counter

import numpy as np
import pytest

from raydata_loaders.plan import external_sort
from raydata_loaders.plan.packing import BestFit, Concat


def packed(packer, size, lengths, chunk=7):
    tables = packer.tables(lambda: (np.array(lengths[at : at + chunk]) for at in range(0, len(lengths), chunk)), size)
    arrays = {name: np.concatenate(list(chunks())).astype(dtype) for name, (dtype, _, chunks) in tables.items()}
    assert all(arrays[name].shape == shape for name, (_, shape, _) in tables.items())
    return packer(arrays, size)


def rows_of(rows, epoch, seed=0, ids=None):
    ids = np.arange(rows.totals.rows) if ids is None else ids
    counts, *columns = rows.pieces(ids, np.broadcast_to(epoch, ids.shape), seed)
    found = iter(zip(*(column.tolist() for column in columns), strict=True))
    return [[next(found) for _ in range(count)] for count in counts]


def rooms_by_hand(lengths, size):
    rooms = [0] * sum(length // size for length in lengths)
    for rest in sorted((length % size for length in lengths if length % size), reverse=True):
        room = min((room for room in rooms if room >= rest), default=size)
        if room < size:
            rooms.remove(room)
        rooms.append(room - rest)
    return sorted(rooms)


@pytest.mark.parametrize("trial", range(60))
def test_best_fit_leaves_the_room_of_best_fit_decreasing_and_cuts_only_long_documents(trial, monkeypatch):
    rng = random.Random(trial)
    monkeypatch.setattr(external_sort, "_MARKS_IN_A_PART", 2)
    monkeypatch.setattr(external_sort, "PART", rng.choice([5, 1000]))
    size = rng.choice([2, 3, 8, 50, 300])
    longest = rng.choice([2, size // 2 + 1, size, 3 * size])
    lengths = [rng.randint(1, longest) for _ in range(rng.choice([1, 2, 30, 300]))]
    rows = packed(BestFit, size, lengths)
    expected = [(at, skip, min(size, n - skip)) for at, n in enumerate(lengths) for skip in range(0, n, size)]
    for epoch, seed in ((0, None), (0, 1), (7, 1)):
        found = rows_of(rows, epoch, seed)
        assert sorted(size - sum(piece[2] for piece in row) for row in found) == rooms_by_hand(lengths, size)
        assert sorted(piece for row in found for piece in row) == expected
    assert rows.totals[1:4] == (len(lengths), sum(lengths), sum(length > size for length in lengths))


@pytest.mark.parametrize("trial", range(10))
def test_concat_cuts_the_tokens_end_to_end(trial):
    rng = random.Random(trial)
    size, lengths = rng.choice([2, 9, 40]), [rng.randint(1, 30) for _ in range(rng.choice([1, 40]))]
    tokens = [(at, place) for at, length in enumerate(lengths) for place in range(length)]
    rows = packed(Concat, size, lengths)
    found = [[(at, skip + i) for at, skip, length in row for i in range(length)] for row in rows_of(rows, trial)]
    assert found == [tokens[at : at + size] for at in range(0, len(tokens), size)]
    assert rows.totals.cut == sum(n > 1 for n in Counter(at for row in rows_of(rows, 0) for at, _, _ in row).values())


@pytest.mark.parametrize("lengths", [[16] * 2000, [4 + at * 7 % 40 for at in range(2000)]], ids=["equal", "mixed"])
def test_neighbours_change_with_the_epoch_and_the_seed(lengths):
    rows = packed(BestFit, 64, lengths, 500)

    def pairs(epoch, seed):
        return {(a[0], b[0]) for row in rows_of(rows, epoch, seed) for a in row for b in row if a < b}

    first = pairs(0, 0)
    # What stays together by chance, if the documents of each length are shuffled outright.
    order = np.argsort(lengths, kind="stable")
    moved = dict(zip(order, np.lexsort((np.random.default_rng(0).random(len(lengths)), lengths)), strict=True))
    chance = len(first & {tuple(sorted((moved[a], moved[b]))) for a, b in first})
    for others in ([(epoch, 0) for epoch in range(1, 9)], [(0, seed) for seed in range(1, 9)]):
        assert (
            np.mean([len(first & pairs(*other)) for other in others]) < 1.5 * chance + len(first) / 50 < len(first) / 3
        )
    assert pairs(0, None) == pairs(5, None)


def test_any_rows_of_any_epochs_in_one_call_are_those_rows():
    rng = np.random.default_rng(0)
    rows = packed(BestFit, 32, rng.integers(1, 70, 400).tolist())
    ids, epochs = rng.integers(0, rows.totals.rows, 100), rng.choice([0, 3, 4, 9, 11, 10**9], 100)
    assert rows_of(rows, epochs, ids=ids) == [rows_of(rows, e, ids=ids[[at]])[0] for at, e in enumerate(epochs)]


@pytest.mark.parametrize("packer", [BestFit, Concat])
def test_a_document_of_a_trillion_tokens_is_found_by_position(packer):
    rows = packed(packer, 1000, [10**12 + 5, 7])
    assert rows.totals.rows == 10**9 + 1
    assert rows_of(rows, 0, ids=np.array([10**9 - 1])) == [[(0, 10**12 - 1000, 1000)]]
    assert sorted(rows_of(rows, 0, ids=np.array([10**9]))[0]) == [(0, 10**12, 5), (1, 0, 7)]
