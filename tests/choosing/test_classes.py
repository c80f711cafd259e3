"""Drawing by class: shares, passes, buckets, packed rows and recordings."""

import itertools
import random
from collections import Counter

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.batches import selection
from raydata_loaders.plan import external_sort
from raydata_loaders.plan.classes import Grouping, Quotas, Resampling, capped
from raydata_loaders.plan.shuffle import permute_many
from raydata_loaders.transforms.draws import hashes
from tests import inputs
from tests.choosing.rows import assert_guarantees, assert_passes, assert_shares, epoch, loader_over, plain_rows
from tests.streams import assert_same, ids


def test_77_classes_of_very_unequal_sizes_each_get_their_share_and_repeat_nothing_early(monkeypatch):
    largest = 2000
    monkeypatch.setattr(external_sort, "PART", 4096)
    monkeypatch.setattr(selection.Selection.chunks, "__defaults__", (largest // 2,))
    rng = np.random.default_rng(0)
    sizes = np.geomspace(1, largest, 77).astype(int)
    labels = rng.permutation(np.repeat(np.arange(77), sizes))
    loader = rl.table_loader({"label": [f"c{at}" for at in labels]}, 512, columns="label", engine="inline")
    epochs = [np.array(ids(epoch(loader.resample(by="label"), number))) for number in range(3)]
    for drawn in epochs:
        assert len(drawn) == len(labels)
        assert_shares(labels[drawn].tolist(), dict.fromkeys(range(77), 1))
        for part in np.array_split(labels[drawn], 4):
            assert np.abs(np.bincount(part) - len(part) / 77).max() < 8
    drawn = np.concatenate(epochs)
    for label in range(77):
        assert_passes(drawn[labels[drawn] == label].tolist(), np.flatnonzero(labels == label).tolist())
    rare = drawn[labels[drawn] == 30].tolist()
    assert rare[: sizes[30]] != rare[sizes[30] : 2 * sizes[30]]
    assert 0.5 / 77 < (labels[epochs[0]] == labels[epochs[1]]).mean() < 2.5 / 77


@pytest.mark.parametrize("seed", range(8))
def test_turns_count_each_classs_places_through_the_epochs_however_late(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random(rng.choice([1, 3, 200])) ** 6 * (rng.random() + 1)
    weights[rng.random(len(weights)) < 0.1 * (len(weights) > 3)] = 0
    places, first = rng.choice([1, 50, 2011]), rng.choice([0, 2**20 - 2, 10**8])
    dealer, counts = Resampling(weights, places, seed), Quotas(weights, places).of(np.array([first]))[1][0]
    assert counts.sum() == first * places
    assert (np.abs(counts - first * places * weights / weights.sum()) < 21 + first / 2**20).all()
    for number in range(first, first + 4):
        found, turns = dealer.draws(np.full(places, number), np.arange(places))
        assert_shares(found.tolist(), dict(enumerate(weights)))
        for each in np.unique(found):
            assert turns[found == each].tolist() == list(range(counts[each], counts[each] + (found == each).sum()))
        counts += np.bincount(found, minlength=len(weights))


@pytest.mark.parametrize("seed", range(8))
def test_groups_differ_within_a_batch_follow_their_weights_and_meet_all_others(seed):
    rng = np.random.default_rng(seed)
    count = rng.choice([4, 9, 20])
    lanes = rng.choice([2, 3, count])
    weights = capped(0.5 + rng.random(count) ** 8 * 3, lanes)
    found, turns = Grouping(weights, lanes, seed).draws(np.arange(6000))
    assert (np.diff(found, axis=1) > 0).all()
    for each in range(count):
        assert turns[found == each].tolist() == list(range((found == each).sum()))
    assert np.abs(np.bincount(found.ravel()) - found.size * weights / weights.sum()).max() < 12
    if weights.max() < 0.9 * weights.sum() / lanes or lanes > 2:
        pairs = {pair for batch in found.tolist() for pair in itertools.combinations(batch, 2)}
        assert len(pairs) > 0.95 * count * (count - 1) / 2
    some = np.array([5, 77, 4000])
    assert np.array_equal(Grouping(weights, lanes, seed).draws(some), (found[some], turns[some]))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 16, 17, 1000])
def test_a_pass_is_a_permutation_in_which_each_sample_comes_anywhere(size):
    keys = np.repeat(hashes(1, np.arange(40_000 // size)), size)
    orders = permute_many(np.arange(len(keys)) % size, np.full(len(keys), size), keys).reshape(-1, size)
    assert (np.sort(orders) == np.arange(size)).all()
    if size < 20:
        assert np.allclose(np.bincount(orders[:, -1]) / len(orders), 1 / size, rtol=0.25)
    else:
        assert (np.abs(np.diff(orders)) == 1).mean() < 4 / size


def test_a_class_with_less_than_one_sample_an_epoch_comes_in_its_turn(tmp_path):
    loader = loader_over("table", plain_rows(), tmp_path).resample("author", epoch_samples=3)
    drawn = ids(itertools.islice(loader.iter_torch_batches(repeat=True), 64))
    authors = Counter(plain_rows()[at]["author"] for at in drawn)
    assert len(authors) == 12 and all(abs(count - 16) <= 1 for count in authors.values())


def test_equal_classes_in_groups_give_each_sample_once_and_resample_sets_the_groups_shares():
    labels = np.arange(96) % 12
    loader = rl.table_loader({"label": labels}, 5, engine="inline")
    for options in ({}, {"shuffle": False}):
        assert sorted(ids(epoch(loader.with_options(**options).batch_by("label", 4, 2), 3))) == list(range(96))
    weights = {label: 3 if label < 2 else label > 5 for label in range(12)}
    one = loader.resample("label", weights=weights, epoch_samples=480).batch_by("label", 4, 2)
    assert_same(epoch(one), epoch(loader.batch_by("label", 4, 2).resample("label", 0, weights, 480)))
    assert Counter(labels[ids(one)].tolist()) == {label: 40 * weight for label, weight in weights.items() if weight}


@pytest.mark.parametrize("buckets", [{"max_tokens": 30}, {"bucket_order": "text", "bucket_structure": [[4, 6]]}])
def test_buckets_keep_their_bounds_and_classes_their_shares(buckets, tmp_path):
    rows = plain_rows(120)
    whole = loader_over("sentences", rows, tmp_path, **buckets)
    loader, bucket_of = whole.resample("label", epoch_samples=60), {}
    for batch in loader.with_options(shuffle=False), *(epoch(loader, number) for number in range(1, 3)):
        for each in batch:
            if "max_tokens" in buckets:
                assert each["text"].numel() <= 30
            else:
                bucket_of = {np.searchsorted([4, 6], length) for length in each["text_lengths"].tolist()}
                assert len(bucket_of) == 1
    drawn = Counter(at for number in range(30) for at in ids(epoch(loader, number)))
    for name, size in Counter(row["label"] for row in rows).items():
        counts = [drawn[row["n"]] for row in rows if row["label"] == name]
        assert sum(counts) == pytest.approx(450, rel=0.05) and max(counts) - min(counts) <= 2 + 0.15 * 450 / size
    assert_guarantees(loader, random.Random(0))


def test_a_sample_that_comes_twice_in_an_epoch_has_two_crops_and_two_masks(tmp_path):
    windows = rl.byte_loader(inputs.byte_files(tmp_path, [64, 2000]), 64, 8, engine="inline").resample("file")
    assert len({int(cut) for batch in windows for cut in batch["position"][batch["id"] == 0]}) > 8
    rows = rl.sentence_loader({"text": [list(range(5, 45))] * 21, "y": [0] + [1] * 20}, 7, columns="y", engine="inline")
    masks = rl.transforms.MaskTokens(mask_id=1, vocab_size=50)
    for loader in (
        rows.resample("y"),
        rl.mix({"a": rows.select([0]), "b": rows.select([0])}, {"a": 1, "b": 1}, epoch_samples=21),
    ):
        for masked in (loader.map_batches(masks), loader.map_batches(masks).map_batches(lambda batch: batch)):
            found = [tuple(row) for batch in masked for row in batch["labels"][batch["id"] == 0].tolist()]
            assert len(set(found)) == len(found) >= 10


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_documents_are_chosen_and_then_packed_class_by_class(packing):
    languages = ["en"] * 50 + ["sw"] * 6 + ["de"] * 4
    random.Random(0).shuffle(languages)
    data = {"text": [[1 + at] * (2 + at % 5) for at in range(60)], "lang": languages}
    whole = rl.token_loader(data, 12, 3, packing=packing, engine="inline")
    kept = [at for at in range(60) if languages[at] != "de" and at != 7]
    chosen = whole.filter(pc.field("lang") != "de").select([7], invert=True)
    tokens = Counter(token for batch in chosen for token in batch["input_ids"].flatten().tolist() if token)
    assert tokens == {1 + at: 2 + at % 5 for at in kept}
    loader, by_language = chosen.resample("lang"), {"en": [], "sw": []}
    for batch in itertools.chain(loader, loader, loader):
        for row, found in zip(batch["input_ids"].tolist(), loader.locate(batch["id"].tolist()), strict=True):
            (language,) = {languages[token - 1] for token in row if token}
            by_language[language].append([token for token in row if token])
            assert [each["document"] + 1 for each in found["documents"]] == list(dict.fromkeys(filter(None, row)))
    assert abs(len(by_language["en"]) - len(by_language["sw"])) <= 2
    rows = loader.stats()["classes"]["sw"]["samples"]
    for first in (0, rows):
        one_pass = Counter(itertools.chain(*by_language["sw"][first : first + rows]))
        assert one_pass == {1 + at: 2 + at % 5 for at in kept if languages[at] == "sw"}
    assert_guarantees(loader, random.Random(0))


@pytest.mark.parametrize("stored", [False, True])
def test_every_step_has_every_recording_with_its_neurons_padded(stored, tmp_path):
    path = inputs.recordings(tmp_path / "raw")
    sessions = [torch.from_numpy(np.load(file)) for file in sorted(path.iterdir())]
    if stored:
        rl.prepare(rl.session_loader(path, engine="inline"), path := tmp_path / "store", shuffle=True)
    loader = rl.session_loader(path, pad_values={"data": -1}, engine="inline").batch_by("session", groups=3, each=2)
    for batch in loader:
        assert batch["session"].tolist() == [0, 0, 1, 1, 2, 2] and batch["data"].dtype == torch.float32
        assert batch["data_lengths"].tolist() == [5, 5, 6, 6, 2, 2]
        for row, session, trial in zip(batch["data"], batch["session"], batch["trial"], strict=True):
            expected = torch.full((6, 4), -1.0)
            expected[: sessions[session].shape[1], : sessions[session].shape[2]] = sessions[session][trial]
            assert torch.equal(row, expected)
    assert_guarantees(loader, random.Random(0))
    balanced = rl.session_loader(path, batch_size=2, engine="inline").resample("session", epoch_samples=24)
    assert Counter(tuple(batch["session"].tolist()) for batch in balanced) == {(0, 0): 4, (1, 1): 4, (2, 2): 4}
