"""Each member, and chains of them, against plain lists."""

import copy
import itertools
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from ray.data.expressions import col

import raydata_loaders as rl
from tests.choosing.rows import assert_guarantees, assert_passes, assert_shares, epoch, loader_over, plain_rows
from tests.streams import assert_same, ids, real, run_ranks

KINDS = ["sentences", "dict", "table", "items"]
FILTERS = [
    (pc.field("label") != "b", lambda row: row["label"] != "b"),
    (col("score") > 0, lambda row: row["score"] is not None and row["score"] > 0),
    (pc.field("score").is_null() | (pc.field("n") < 40), lambda row: row["score"] is None or row["n"] < 40),
    (col("author").not_in(["u1", "u2"]), lambda row: row["author"] not in ("u1", "u2")),
    (~pc.field("author").isin(["u3"]) & (pc.field("id") > 1), lambda row: row["author"] != "u3" and row["n"] > 1),
]


def narrowing(rng, whole, rows):
    """A member that keeps some samples, and the test of a row that it stands for."""
    member = rng.choice(["filter", "filter", "select", "split"])
    if member == "filter":
        expression, test = rng.choice(FILTERS)
        return lambda loader: loader.filter(expression), test
    if member == "select":
        invert = rng.random() < 0.5
        listed = rng.choices(range(len(rows)), k=6 if invert else 2 * len(rows))
        return lambda loader: loader.select(listed, invert=invert), lambda row: (row["n"] in listed) != invert
    authors = {rows[at]["author"] for at in ids(whole.split([0.8, 0.2], by="author", seed=1)[0])}
    return lambda loader: loader.split([0.8, 0.2], by="author", seed=1)[0], lambda row: row["author"] in authors


def chain(seed, folder, drawing=None, after_splits=False):
    """A loader after some members in a random order, and the rows that they keep."""
    rng, rows = random.Random(seed), plain_rows(seed=seed)
    loader = whole = loader_over(KINDS[seed % 4], rows, folder, seed=seed)
    steps = [narrowing(rng, whole, rows) for _ in range(1 + seed % 3)]
    if sum("split" in call.__code__.co_names for call, _ in steps) > 1:
        steps = steps[:1]
    calls = [call for call, _ in steps]
    if drawing:
        splits = [at + 1 for at, call in enumerate(calls) if after_splits and "split" in call.__code__.co_names]
        calls.insert(rng.randint(max(splits, default=0), len(calls)), drawing)
    for call in calls:
        loader = call(loader)
    return rng, loader, rows, [row for row in rows if all(test(row) for _, test in steps)]


@pytest.mark.parametrize("seed", range(12))
def test_filters_lists_and_splits_give_the_stream_of_a_loader_over_the_kept_rows(seed, tmp_path):
    rng, loader, _, kept = chain(seed, tmp_path)
    reference = rl.table_loader({"n": [row["n"] for row in kept]}, 4, seed=seed, engine="inline")
    for number in (0, 1):
        expected = [batch["n"].tolist() for batch in epoch(reference, number)]
        assert [batch["id"].tolist() for batch in epoch(loader, number)] == expected
        assert [batch["n"].tolist() for batch in epoch(loader, number)] == expected
    named = ["label", "author", "score"]
    assert loader.metadata(named).to_pylist() == [{"id": row["n"], **{key: row[key] for key in named}} for row in kept]
    assert loader.num_samples == len(kept)
    assert_guarantees(loader, rng)


@pytest.mark.parametrize("seed", range(12))
def test_resample_gives_shares_and_passes_wherever_it_stands_in_a_chain(seed, tmp_path):
    given = {"a": 1, "b": 0.3, "c": 2.5, "d": 0}
    how = [{}, {"power": 0.5}, {"power": 1, "epoch_samples": 9}, {"power": -1, "epoch_samples": 50}][seed // 3]
    rng, loader, rows, kept = chain(seed, tmp_path, lambda loader: loader.resample("label", **how))
    sizes = Counter(row["label"] for row in kept)
    weights = {name: size ** how.get("power", 0) for name, size in sizes.items()}
    if seed == 0:
        weights = {name: given[name] for name in sizes}
        loader = chain(seed, tmp_path)[1].resample("label", weights=weights)
    epochs = [ids(epoch(loader, number)) for number in range(4)]
    for drawn in epochs:
        assert len(drawn) == loader.num_samples == how.get("epoch_samples", len(kept))
        assert_shares([rows[at]["label"] for at in drawn], weights)
    for name in sizes:
        drawn = [at for at in itertools.chain(*epochs) if rows[at]["label"] == name]
        assert_passes(drawn, [row["n"] for row in kept if row["label"] == name])
    assert_guarantees(loader, rng)
    steps, states = run_ranks(loader, 2, epoch=1)
    rest = run_ranks(loader.with_options(batch_size=3), 3, states[0])[0]
    assert ids(real(rest)) == ids(real(steps[1:]))


@pytest.mark.parametrize("seed", range(8))
def test_batch_by_gives_whole_groups_of_different_samples_wherever_it_stands_in_a_chain(seed, tmp_path):
    groups, each = [(2, 2), (3, 1)][seed // 4]
    rng, loader, rows, kept = chain(
        seed, tmp_path, lambda loader: loader.batch_by("label", groups, each), after_splits=True
    )
    assert (loader.batch_size, len(loader)) == (groups * each, -(-len(kept) // (groups * each)))
    batches = [batch for number in range(6) for batch in epoch(loader, number)]
    for batch in batches:
        labels = np.array([rows[at]["label"] for at in batch["id"]]).reshape(groups, each)
        assert (labels == labels[:, :1]).all() and len(set(labels[:, 0])) == groups
        assert len(set(batch["id"].tolist())) == groups * each
    assert set(ids(batches)) == {row["n"] for row in kept}
    for name, size in Counter(row["label"] for row in kept).items():
        drawn, whole = [at for at in ids(batches) if rows[at]["label"] == name], size - size % each
        assert all(
            len(set(drawn[at : at + whole])) == len(drawn[at : at + whole]) for at in range(0, len(drawn), whole)
        )
    assert_guarantees(loader, rng)
    for batch in run_ranks(loader, len(loader) + 5)[0][0]:  # A slice or a filler has whole groups.
        assert len(batch["id"]) % each == 0 and len({rows[at]["label"] for at in batch["id"][:each]}) == 1


@pytest.mark.parametrize("seed", range(6))
def test_a_mixture_of_chosen_loaders_and_a_choice_of_a_mixture_keep_the_guarantees(seed, tmp_path):
    rng, rows = random.Random(seed), plain_rows(24)
    one = loader_over("table", rows, tmp_path, seed=1)
    other = [lambda: one.resample("label"), lambda: one.batch_by("label", 2, 2), lambda: one][seed % 3]()
    parts = {"one": one, "other": other.with_options(seed=2)}
    expression = (pc.field("n") != 5) & ((pc.field("dataset") == "other") | (pc.field("label") != "a"))
    mixed = rl.mix(parts, {"one": 1, "other": 2}, seed=seed).filter(expression)
    parts = [parts["one"].filter(pc.field("label") != "a").select([5], True), parts["other"].select([5], True)]
    batches = [batch for number in range(3) for batch in epoch(mixed, number)]
    for number, part in enumerate(parts):
        drawn = [at for batch in batches for at in batch["id"][batch["dataset"] == number].tolist()]
        assert drawn == ids(itertools.islice(part.iter_torch_batches(repeat=True), len(drawn)))[: len(drawn)]
    table = mixed.metadata("label").to_pydict()
    assert table["dataset"] == [
        name for name, part in zip(mixed.datasets, parts, strict=True) for _ in part.metadata()["id"]
    ]
    assert table["label"] == [rows[at]["label"] for at in table["id"]]
    assert_guarantees(mixed, rng)


def test_a_mixture_is_weighed_by_the_sizes_of_its_datasets_or_grouped_within_each(tmp_path):
    parts = {name: loader_over("table", plain_rows(count), tmp_path / name) for name, count in (("a", 16), ("b", 64))}
    mixed = rl.mix(parts, {"a": 1, "b": 0})
    assert_same(mixed.resample("dataset", 0.5, epoch_samples=30), rl.mix(parts, {"a": 1, "b": 2}, epoch_samples=30))
    for batch in rl.mix(parts, {"a": 1, "b": 1}).batch_by("label", 3, 2):
        assert len(set(batch["dataset"].tolist())) == 1 and list(Counter(batch["label"].tolist()).values()) == [2] * 3


@pytest.mark.parametrize("seed", range(8))
def test_skip_lands_where_so_many_steps_would_have(seed, tmp_path):
    rng, loader, _, _ = chain(seed, tmp_path, [None, lambda loader: loader.resample("label")][seed % 2])
    world_size, place = rng.choice([1, 2, 3]), 0
    states = [state for number in range(4) for state in run_ranks(loader, world_size, epoch=number)[1]]
    while (place := place + (steps := rng.randint(1, 6))) <= len(states):
        assert loader.skip(steps, world_size).state_dict() == states[place - 1]
        assert loader.skip(0, world_size).state_dict() == states[place - 1]


@pytest.mark.parametrize("repeat", [False, True])
def test_a_running_iteration_goes_on_after_the_skipped_steps(repeat, tmp_path):
    loader, place = loader_over("table", plain_rows(), tmp_path, 3), {"rank": 1, "world_size": 3, "repeat": repeat}

    def steps(each):
        while True:
            yield from each.iter_torch_batches(**place)

    expected, found = list(itertools.islice(steps(copy.copy(loader)), 30)), []
    for batch in itertools.islice(steps(loader), 12):
        found.append(batch)
        if len(found) in (2, 3, 7):
            loader.batch(0)  # A look has no say in how steps are counted.
            loader.skip(1).skip({2: 1, 3: 3, 7: 0}[len(found)])
    assert_same(found, [expected[at] for at in (0, 1, 4, 9, 10, 11, 12, 14, 15, 16, 17, 18)])


def test_filters_by_the_values_of_another_tables_column_do_not_share_their_result():
    loader = rl.table_loader({"x": list(range(100))}, 4, engine="inline")
    for middle in (50, 51):
        wanted = [*range(30), middle, *range(70, 100)]
        kept = loader.filter(pc.is_in(pc.field("x"), pa.table({"x": wanted})["x"]))
        assert kept.metadata()["x"].to_pylist() == wanted
    with pytest.raises(rl.LoaderError, match="names a column by its place"):
        loader.filter(pc.field(0) < 5)
