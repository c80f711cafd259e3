"""Mixtures, against the datasets' own epochs."""

import copy
import itertools
import json
import os
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.loader import maker_of
from raydata_loaders.plan.interleaving import Interleaving
from raydata_loaders.plan.ranks import Steps
from tests import inputs
from tests.streams import assert_same, assert_stream, real, run_ranks, same
from tests.test_stored import V2

pytestmark = pytest.mark.filterwarnings("ignore:The mixture changes")


def numbers(count, first=0, batch_size=4, **options):
    """Row i holds the number `first + i`, once to five times."""
    rows = [[first + at] * (1 + at % 5) for at in range(count)]
    return rl.sentence_loader({"text": rows}, batch_size, pad=-1, engine="inline", **options)


def drawn(mixed, batches):
    """For each dataset, the ids of its valid rows."""
    found = {name: [] for name in mixed.datasets}
    for batch in batches:
        for number, sample in zip(batch["dataset"][batch["valid"]], batch["id"][batch["valid"]], strict=True):
            found[mixed.datasets[number]].append(int(sample))
    return found


def passes(loader, count):
    """The first `count` ids of the loader's own epochs."""
    batches = copy.copy(loader).iter_torch_batches(repeat=True)
    return list(itertools.islice((sample for batch in batches for sample in batch["id"].tolist()), count))


def random_mixture(rng):
    kind = rng.choice(["rows", "rows", "sizes", "buckets"])
    options = [
        {"batch_size": rng.choice([2, 3, 5]) if kind == "sizes" else 3, "seed": seed}
        for seed in rng.sample(range(9), 3)
    ]
    if kind == "buckets":
        options[0] |= {"bucket_order": "text", "bucket_structure": [2]}
        options[1] |= {"max_tokens": 12}
    loaders = {name: numbers(rng.choice([1, 7, 20]), 100 * at, **options[at]) for at, name in enumerate("abc")}
    stages = [(start, {name: rng.choice([0, 1, 2.5]) + (name == "b") for name in loaders}) for start in (0, 17, 50)]
    return loaders, rl.mix(
        loaders, rng.choice([stages, stages[0][1]]), epoch_samples=rng.choice([None, 31]), seed=rng.randrange(9)
    )


@pytest.mark.parametrize("seed", range(16))
def test_each_dataset_follows_its_own_passes_at_any_world_size_and_resumes_from_every_step(seed):
    rng = random.Random(seed)
    loaders, mixed = random_mixture(rng)
    epochs = [list(mixed.with_options().iter_torch_batches(epoch=epoch)) for epoch in range(3)]
    for name, found in drawn(mixed, sum(epochs, [])).items():
        assert found == passes(loaders[name], len(found))
    for batch in sum(epochs, []):
        value, lengths = batch["id"] + 100 * batch["dataset"], 1 + batch["id"] % 5
        assert torch.equal(batch["text_lengths"], lengths)
        assert torch.equal(
            batch["text"], torch.where(torch.arange(lengths.max()) < lengths[:, None], value[:, None], -1)
        )
    assert all(same(mixed.batch(k, 1), batch) for k, batch in enumerate(epochs[1]))
    for world_size in (2, 3):
        steps, states = run_ranks(mixed, world_size, epoch=1)
        assert len(steps) == -(-len(epochs[1]) // world_size)
        assert_stream(steps, epochs[1])
        for taken, state in enumerate(states, 1):
            rest = run_ranks(mixed, rng.choice([1, 4]), json.loads(json.dumps(state)))[0]
            assert_stream(rest, epochs[1][taken * world_size :] or epochs[2])


@pytest.mark.parametrize("seed", range(6))
def test_every_prefix_is_within_a_few_of_each_weight_even_after_trillions(seed):
    rng = np.random.default_rng(seed)
    weights = list(map(Fraction, rng.random(rng.choice([2, 7, 100])) ** 4))
    dealer = Interleaving(weights, seed)
    for start in (0, 10**12 + 7, 2**61):
        datasets, turns = dealer.draws(start + np.arange(3000))
        counts = dealer.counts(start).tolist()
        assert sum(counts) == start
        for place, (dataset, turn) in enumerate(zip(datasets.tolist(), turns.tolist(), strict=True), start + 1):
            assert turn == counts[dataset]
            counts[dataset] += 1
            if place % 97 == 0:
                assert all(
                    abs(count - place * w / total) < 4
                    for total in [sum(weights)]
                    for count, w in zip(counts, weights, strict=True)
                )


@pytest.mark.parametrize(("weight", "world_size"), [(1, 2), (7, 8), (3, 4)])
def test_whole_batches_tie_no_dataset_to_a_rank(weight, world_size):
    mixed = rl.mix({"a": numbers(9, 0, 1), "b": numbers(9, 0, 2)}, {"a": weight, "b": 2}, epoch_samples=1200)
    of_b = Counter(k % world_size for k, batch in enumerate(mixed) if batch["dataset"][0])
    assert (
        mixed.stats()["mixed"] == "batches" and min(of_b[rank] for rank in range(world_size)) > max(of_b.values()) / 5
    )
    assert mixed.stats()["datasets"]["b"]["share"] == pytest.approx(2 / (2 + weight), abs=0.005)


def test_stages_begin_at_their_sample_and_stats_give_shares_and_passes():
    mixed = rl.mix({"a": numbers(10), "b": numbers(20)}, [(0, {"a": 1}), (25, {"a": 1, "b": 3})], epoch_samples=105)
    datasets = torch.cat([batch["dataset"] for batch in mixed])
    assert (len(datasets), datasets[:25].sum(), datasets[25:].sum(), len(mixed)) == (105, 0, 60, 27)
    assert mixed.stats()["datasets"] == {"a": {"share": 45 / 105, "passes": 4.5}, "b": {"share": 60 / 105, "passes": 3}}
    delivered = list(mixed.with_options())
    padding = 1 - sum(b["text_lengths"].sum() for b in delivered) / sum(b["text"].numel() for b in delivered)
    assert mixed.stats()["padding_share"] == pytest.approx(float(padding), abs=0.03)


@pytest.mark.parametrize("seed", range(12))
def test_through_new_weights_datasets_and_sizes_nothing_is_replayed_or_left_out(seed):
    rng, state, seen = random.Random(seed), None, {name: [] for name in "abcd"}
    bucketed = numbers(14, 300, bucket_order="text", bucket_structure=[2], seed=3)

    def make(names, size, weights):
        loaders = {name: numbers(11 + at, 100 * at, size, seed=at) for at, name in enumerate("abc")} | {"d": bucketed}
        return loaders, rl.mix({name: loaders[name] for name in names}, weights)

    for _ in range(5):
        names = rng.sample("abcd", rng.choice([1, 2, 3]))
        config = names, rng.choice([2, 5]), {name: rng.uniform(0.2, 1) for name in names}
        for strict in (False, True):  # A change, and then a plain restart.
            loaders, mixed = make(*config)
            if state:
                mixed.load_state_dict(state, strict=strict)
            steps, states = run_ranks(mixed, rng.choice([1, 2, 3]))
            taken = rng.randrange(len(steps)) + 1
            state = json.loads(json.dumps(states[taken - 1]))
            for name, found in drawn(mixed, real(steps[:taken])).items():
                seen[name] += found
    assert all(found == passes(loaders[name], len(found)) for name, found in seen.items())


def test_mixed_rows_resume_at_another_batch_size_and_one_loader_goes_on_in_a_mixture():
    one, other = numbers(30), numbers(9, 100)
    mixed = rl.mix({"a": one, "b": other}, {"a": 2, "b": 1})
    steps, states = run_ranks(mixed, 2)
    rest = run_ranks(mixed.with_options(batch_size=3), 3, states[0])[0]
    assert drawn(mixed, real(rest)) == drawn(mixed, real(steps[1:])) and len(rest[0][0]["id"]) == 3
    state = run_ranks(one, 3)[1][0]
    with pytest.raises(rl.LoaderError, match="strict=False"):
        mixed.load_state_dict(state)
    mixed.load_state_dict(state, strict=False)
    found = drawn(mixed, mixed)["a"]
    assert found == passes(one, 12 + len(found))[12:]


def test_crops_maps_and_whole_clips_are_those_of_each_datasets_pass(tmp_path):
    clips = inputs.clips(tmp_path, 6)
    short, long = rl.audio_loader(clips, None, 3, engine="inline").split([0.5, 0.5])
    louder = long.map_batches(lambda batch: {**batch, "mel": batch["mel"] + 1})
    mixed = rl.mix({"short": short, "louder": louder}, {"short": 1, "louder": 1}, epoch_samples=12)
    assert mixed.stats()["mixed"] == "rows" and mixed.speakers == short.speakers
    whole = rl.audio_loader(clips, None, 1, shuffle=False, engine="inline")
    for batch in mixed:
        for mel, length, sample, number in zip(
            *(batch[key] for key in ("mel", "length", "id", "dataset")), strict=True
        ):
            expected = whole.batch(int(sample))["mel"][0] + number
            assert torch.equal(mel[:length], expected) and (mel[length:] == expected.min()).all()
    windows = rl.byte_loader(inputs.byte_files(tmp_path / "b", [64]), 16, 4, engine="inline")
    assert_same(
        *(
            [{k: v for k, v in each.batch(0, e).items() if k != "dataset"} for e in range(3)]
            for each in (windows, rl.mix({"w": windows}, {"w": 1}))
        )
    )


def test_loaders_with_other_keys_come_in_whole_batches_on_ray_as_inline(ray_cluster, tmp_path):
    loaders = {name: load(make(tmp_path / name)) for name, (make, load) in inputs.RECIPES.items()}
    loaders["images"] = rl.image_loader(tmp_path / "images", 16, 4, class_level=0)  # `label` is the sentences'.
    mixed = rl.mix(loaders, dict.fromkeys(loaders, 1))
    assert_same(batches := list(mixed), mixed.with_options(engine="inline"))
    for batch in batches:
        name = mixed.datasets[batch["dataset"][0]]
        assert set(batch) == {*loaders[name].batch(0), "dataset"}
        assert mixed.locate(batch["id"], dataset=batch["dataset"]) == loaders[name].locate(batch["id"])


def test_a_members_own_code_runs_only_in_tasks_and_still_decides_how_rows_mix(ray_cluster, tmp_path):
    trainer = os.getpid()

    def away(batch):
        assert os.getpid() != trainer
        return batch

    class Away(inputs.Numbers):
        def read(self, file, rows, draws):
            return away(super().read(file, rows, draws))

    (tmp_path / "a.num").write_text("1 2\n" * 8)
    plain = numbers(8).with_options(engine="ray").map_batches(away)
    wider = plain.map_batches(lambda batch: {**batch, "twice": 2 * batch["id"]})
    smaller, own = plain.with_options(batch_size=2), rl.Loader(Away(), tmp_path / "a.num", 4)
    for first, second, how in [(plain, plain, "rows"), (plain, wider, "batches"), (own, own, "rows")]:
        mixed = rl.mix({"a": first, "b": second}, {"a": 1, "b": 1})
        assert mixed.stats()["mixed"] == how
        assert {name: sorted(ids) for name, ids in drawn(mixed, mixed).items()} == dict.fromkeys("ab", [*range(8)])
    unequal = rl.mix({"a": plain, "b": smaller}, {"a": 1, "b": 1})
    assert [each.stats()["mixed"] for each in (unequal, unequal.with_options(batch_size=8))] == ["batches", "rows"]
    with pytest.raises(ZeroDivisionError):
        rl.mix({"a": plain, "b": plain.map_batches(lambda batch: 1 / 0)}, {"a": 1, "b": 1})


def test_a_bad_row_is_counted_under_its_dataset(tmp_path):
    for name, text in (("a", "1\nbad\n3\n"), ("b", "4\n5\n6\n")):
        inputs.write(tmp_path / f"{name}.num", text)
    strict = rl.Loader(inputs.Numbers(), tmp_path / "b.num", 2, engine="inline")
    lenient = rl.Loader(inputs.Numbers(), tmp_path / "a.num", 2, on_error="skip", engine="inline")
    mixed = rl.mix({"b": strict, "a": lenient}, {"a": 1, "b": 1})
    assert {name: sorted(found) for name, found in drawn(mixed, mixed).items()} == {"a": [0, 2], "b": [0, 1, 2]}
    assert [(item["dataset"], item["id"]) for item in mixed.stats()["skipped"]] == [("a", 1)]


def test_what_would_mislead_is_refused_with_the_way_out(tmp_path):
    loaders = {"a": numbers(5), "b": numbers(6)}
    words = [rl.sentence_loader({"text": [text]}, engine="inline") for text in ("one cat", "two dogs")]
    mixed = rl.mix(loaders, {"a": 1, "b": 1})
    state = mixed.state_dict()
    refusals = {
        "weight of 'a' is -1": lambda: rl.mix(loaders, {"a": -1, "b": 2}),
        "weight of 'a' is nan": lambda: rl.mix(loaders, {"a": float("nan"), "b": 2}),
        "all weights are zero": lambda: rl.mix(loaders, {"a": 0, "b": 0}),
        "a weight for 'c'": lambda: rl.mix(loaders, {"a": 1, "b": 1, "c": 1}),
        "'b' has no weight": lambda: rl.mix(loaders, {"a": 1}),
        "Begin the first at 0": lambda: rl.mix(loaders, [(5, {"a": 1, "b": 1})]),
        "number their tokens differently.*vocab=": lambda: rl.mix(
            dict(zip("ab", words, strict=True)), {"a": 1, "b": 1}
        ),
        "is a mixture itself": lambda: rl.mix({"m": mixed}, {"m": 1}),
        "weights was.*strict=False": lambda: rl.mix(loaders, {"a": 2, "b": 1}).load_state_dict(state),
        "'b' is not what the state has": lambda: rl.mix({**loaders, "b": numbers(7)}, {"a": 1, "b": 1}).load_state_dict(
            state, strict=False
        ),
        "Pass dataset=": lambda: mixed.locate(0),
        "Split what it is made of": lambda: mixed.split([0.5, 0.5]),
    }
    for message, call in refusals.items():
        with pytest.raises(rl.LoaderError, match=message):
            call()


def stored_mixture(case):
    windows = rl.byte_loader(V2 / "bytes", 4, 5, engine="inline")
    other = rl.chess_loader(V2 / "chess", 2, engine="inline") if case == "batches" else windows.with_options(seed=1)
    return rl.mix({"a": windows, "b": other}, [(0, {"a": 0.3, "b": 0.7}), (60, {"a": 3, "b": 1})], seed=2)


@pytest.mark.parametrize("case", ["rows", "batches"])
def test_a_stored_state_of_a_changed_mixture_resumes_at_the_same_rows(case):
    stored, mixed = json.loads((V2 / "mixtures.json").read_text())[case], stored_mixture(case)
    mixed.load_state_dict(stored["state"])
    assert [[batch["dataset"].tolist(), batch["id"].tolist()] for batch in itertools.islice(mixed, 12)] == stored[
        "next"
    ]


def test_the_files_of_a_failing_task_are_named_without_reading_a_sample(tmp_path):
    class Crashing(list):
        def __getitem__(self, at):
            assert not armed
            return super().__getitem__(at)

    armed = False
    items = rl.dataset_loader(Crashing({"label": at % 2} for at in range(8)), 4, shuffle=False, engine="inline")
    path = inputs.write(tmp_path / "a.jsonl", '{"text": "abc"}\n' * 20)
    by_class = items.resample("label")
    mixed = rl.mix({"items": items, "text": rl.token_loader(path, 8, 4, engine="inline")}, {"items": 1, "text": 1})
    armed = True
    steps = Steps.of_batches(np.zeros(2, np.int64), np.arange(2), np.zeros(2, np.int64))
    assert sorted(maker_of(by_class).batches.files(steps)) == [f"dataset[{at}]" for at in range(8)]
    assert maker_of(mixed).batches.files(steps) == ["items", str(path)]
