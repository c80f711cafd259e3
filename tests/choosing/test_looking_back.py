"""Orders that are as random as they look, and `locate` and states that are right or ask."""

import itertools
import json

import numpy as np
import pytest

import raydata_loaders as rl
from tests.streams import ids

pytestmark = pytest.mark.filterwarnings("ignore:The mixture changes")


def documents(count=60, **options):
    """Document i holds the token i + 1, and all are equally long."""
    return rl.token_loader({"text": [[1 + at] * 4 for at in range(count)]}, 16, 3, engine="inline", **options)


def table(count=200, **options):
    return rl.table_loader({"x": np.arange(count)}, 8, engine="inline", **options)


def test_equally_long_documents_share_rows_as_by_chance_in_every_epoch():
    loader = documents(2000).with_options(batch_size=500)
    for epoch in range(40):
        rows = loader.batch(0, epoch)["input_ids"][:, ::4].numpy() - 1
        assert sorted(rows.ravel()) == list(range(2000))
        assert (np.ptp(rows * 4 // 2000, axis=1) >= 2).mean() > 0.6 and (
            np.ptp(rows * 4 // 2000, axis=1) == 0
        ).mean() < 0.05
        assert np.unique(np.diff(rows) % 2000, return_counts=True)[1].max() < 12


def test_datasets_with_one_seed_have_their_own_orders_and_draws_and_keep_them_through_changes():
    def drawing():
        return table().map_batches(lambda batch, rng: {**batch, "u": rng.random(len(batch["id"]))}, random=True)

    def taken(mixed, steps):
        batches = list(itertools.islice(mixed, steps))
        return {
            name: {key: np.concatenate([b[key][b["dataset"] == at] for b in batches]) for key in ("id", "u")}
            for at, name in enumerate(mixed.datasets)
        }

    def mix(names):
        return rl.mix({name: drawing() for name in names}, dict.fromkeys(names, 1))

    whole = taken(mix("ab"), 50)
    assert whole["a"]["id"].tolist() == ids(table())
    assert all((whole["a"][key] == whole["b"][key]).mean() < 0.05 for key in ("id", "u"))
    mixed, found = mix("ab"), []
    for names in ("cba", "bc", "b"):
        found += taken(mixed, 5)["b"]["id"].tolist()
        state, mixed = mixed.state_dict(), mix(names)
        if names == "cba":
            mixed.load_state_dict(state, strict=False)
            new = taken(mixed.with_options(), 20)["c"]["id"]
            assert all((new == whole[name]["id"][: len(new)]).mean() < 0.1 for name in "ab")
        mixed.load_state_dict(state, strict=False)
    assert found == whole["b"]["id"][: len(found)].tolist()


def test_a_renamed_dataset_goes_on_where_it_was_unless_it_may_be_either_of_two():
    def mix(**parts):
        return rl.mix(parts, dict.fromkeys(parts, 1))

    def of_last(mixed):
        return [at for batch in itertools.islice(mixed, 10) for at in batch["id"][batch["dataset"] == 1].tolist()]

    old = mix(code=table(199), web=table())
    first = of_last(old)
    new = mix(code=table(199), web_v1=table())
    new.load_state_dict(old.state_dict(), strict=False)
    state = new.state_dict()
    second = of_last(new)
    assert len(second) == 40 and first + second == of_last(unchanged := mix(code=table(199), web=table())) + of_last(
        unchanged
    )
    again = mix(code=table(199), web_v1=table())
    again.load_state_dict(state)
    assert of_last(again) == second
    with pytest.warns(UserWarning, match="what is new begins at its top: 'books'"):
        mix(code=table(199), books=table(50)).load_state_dict(old.state_dict(), strict=False)
    with pytest.raises(rl.LoaderError, match="'c' is new to the state, and has the data of each of a, b"):
        mix(c=table()).load_state_dict(mix(a=table(), b=table()).state_dict(), strict=False)


@pytest.mark.parametrize("where", ["origin", "reached"])
@pytest.mark.parametrize(
    "damage",
    [{"place": -8}, {"epoch": -1}, {"samples": "0"}, {"cursors": {"a": -3}}, {"cursors": [1]}, {"place": 1 << 70}],
)
def test_a_mixtures_state_with_an_impossible_number_is_refused(where, damage):
    mixed = rl.mix({"a": table()}, {"a": 1})
    state = mixed.state_dict()
    identity = json.loads(state["fingerprint"])
    identity["own"][where] |= damage
    with pytest.raises(rl.LoaderError, match="damaged"):
        mixed.load_state_dict(state | {"fingerprint": json.dumps(identity)}, strict=False)


def held(batch, row=0):
    return [token - 1 for token in batch["input_ids"][row, ::4].tolist()]


def located(loader, batch, row=0, **how):
    how |= {"dataset": batch["dataset"][row]} if "dataset" in batch else {}
    return [each["document"] for each in loader.locate(batch["id"][row], **how)["documents"]]


@pytest.mark.parametrize("repeat", [False, True])
def test_locate_names_the_documents_of_the_epoch_that_a_row_came_in_or_asks(repeat):
    loader = documents()
    stream = loader.iter_torch_batches(repeat=True) if repeat else itertools.chain(loader, loader)
    first = next(stream)
    for number, batch in enumerate(itertools.islice(stream, 7), 1):
        assert located(loader, batch) == held(batch)
        if number < 5:
            assert located(loader, first) == held(first)
    row = next(row for row in range(3) if first["id"][row] not in batch["id"])
    with pytest.raises(rl.LoaderError, match="Pass its epoch="):
        located(loader, first, row)
    assert located(loader, first, row, epoch=0) == held(first, row)
    assert located(loader, late := loader.batch(2, epoch=9)) == held(late)
    resumed = documents()
    resumed.load_state_dict(loader.state_dict())
    assert located(resumed, batch) == held(batch)


def test_in_a_mixture_locate_finds_the_datasets_pass_or_asks():
    mixed = rl.mix({"large": documents(400), "small": documents(24)}, {"large": 1, "small": 1}, epoch_samples=60)
    batches = []
    for batch in mixed:
        batches.append(batch)
        found = mixed.locate(batch["id"], dataset=batch["dataset"])
        assert [[each["document"] for each in row["documents"]] for row in found] == [
            held(batch, row) for row in range(3)
        ]
    early = [(batch, row) for batch in batches[:-1] for row in range(3) if batch["id"][row] not in batches[-1]["id"]]
    for how in ({}, {"epoch": 0}):
        for batch, row in early:
            if batch["dataset"][row] == 0:
                assert located(mixed, batch, row, **how) == held(batch, row)
            else:
                with pytest.raises(rl.LoaderError, match=r"Call batch\(k, epoch\)"):
                    located(mixed, batch, row, **how)
