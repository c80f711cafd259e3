"""`dataset_loader`, against torch's own collation."""

import collections
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import raydata_loaders as rl
from tests.streams import assert_same, assert_stream, by_id, ids, real, run_ranks, same


class Augmented(torch.utils.data.Dataset):
    """Draws from all three generators. It notes each time that it is unpickled, if given a file for that."""

    def __init__(self, count=23, log=None):
        self.count, self.log = count, log

    def __setstate__(self, state):
        vars(self).update(state)
        if self.log:
            with open(self.log, "a") as log:
                log.write("unpickled\n")

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        noise = {"torch": torch.rand(3), "numpy": np.random.random(2), "python": random.random()}
        return {"x": torch.full((2, 2), index, dtype=torch.bfloat16), "noise": noise, "name": f"item {index}"}


def load(dataset, batch_size=4, collate_fn=None, **options):
    return rl.dataset_loader(dataset, batch_size, collate_fn=collate_fn, engine="inline", **options)


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_random_augmentation_is_the_same_on_both_engines_and_at_any_world_size(ray_cluster, tmp_path):
    inline, on_ray = load(Augmented()), rl.dataset_loader(Augmented(log=tmp_path / "log"), 4)
    for epoch in (0, 1):
        expected = list(inline)
        for world_size in (1, 3):
            assert_stream(run_ranks(on_ray, world_size, epoch=epoch)[0], expected)
    assert len((tmp_path / "log").read_text().split()) <= 4  # Once in each worker, and not for each of 30 batches.


def test_draws_follow_the_seed_the_epoch_and_the_id_and_leave_the_generators_alone():
    def noise(loader, epoch):
        rows = by_id(loader.iter_torch_batches(epoch=epoch))
        return np.array([[row["noise.torch"][0], row["noise.numpy"][0], row["noise.python"]] for row in rows])

    before, loader = generators(), load(Augmented())
    first = noise(loader, 0)
    assert np.array_equal(first, noise(load(Augmented(), 7, shuffle=False), 0)) and len(np.unique(first)) == first.size
    assert (first != noise(loader, 1)).all() and (first != noise(load(Augmented(), seed=1), 0)).all()
    assert loader.locate(5) == {"name": "item 5", "index": 5} and generators() == before
    batch = loader.batch(0)
    assert batch["x"].dtype == torch.bfloat16 and torch.equal(batch["x"][:, 0, 0].long(), batch["id"])


@pytest.mark.parametrize("workers", [1, 2])
def test_a_loader_is_refused_in_a_dataloaders_workers_and_works_without_them(workers):
    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(load(Augmented()))

    with pytest.raises(rl.LoaderError, match="num_workers=0"):
        list(torch.utils.data.DataLoader(Wrapped(), None, num_workers=workers, multiprocessing_context="fork"))
    assert sorted(ids(torch.utils.data.DataLoader(Wrapped(), None, num_workers=0))) == list(range(23))


def test_loaders_in_several_threads_draw_what_each_draws_alone():
    class Waiting(Augmented):
        def __getitem__(self, index):
            time.sleep(0.001)  # which lets the other threads run
            return super().__getitem__(index)

    before, loaders = generators(), [load(Waiting(), seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(list, loaders))
    for seed, batches in enumerate(together):
        assert_same(batches, load(Augmented(), seed=seed))
    assert generators() == before


SPARE = np.random.default_rng(0)


def test_a_datasets_own_generators_are_seeded_like_the_global_ones(ray_cluster):
    class Transform:
        def __init__(self):
            self.generators = random.Random(0), np.random.RandomState(0), np.random.default_rng(0), torch.Generator()

    class Own(Augmented):
        def __getitem__(self, index):
            *others, of_torch = self.transforms[0].generators
            return np.array([*(each.random() for each in (*others, SPARE)), torch.rand((), generator=of_torch)])

    def noise(loader, epoch):
        return np.stack([row["item"] for row in by_id(loader.iter_torch_batches(epoch=epoch))])

    dataset, before = Own(), SPARE.bit_generator.state
    dataset.transforms = [Transform()]
    inline = np.stack([noise(load(dataset, 7, shuffle=False), epoch) for epoch in (0, 1)])
    assert len(np.unique(inline)) == inline.size and SPARE.bit_generator.state == before
    assert np.array_equal(noise(rl.dataset_loader(dataset, 4), 1), inline[1])


@pytest.mark.parametrize("engine", ["ray", "inline"])
def test_each_epoch_has_the_dataset_and_the_functions_as_they_are_then(engine, ray_cluster):
    class Levels(Augmented):
        def __getitem__(self, index):
            return {"level": self.level}

    def with_rate(batch):
        return {**batch, "rate": np.full(len(batch["id"]), rates[-1])}

    dataset, rates = Levels(200), []
    loader = rl.dataset_loader(dataset, 4, engine=engine).map_batches(with_rate)
    for dataset.level, rate in [(0, 5), (1, 5), (1, 6), (1, 6), (2, 7)]:
        rates[:] = [rate]
        assert {(int(row["level"]), int(row["rate"])) for row in by_id(loader)} == {(dataset.level, rate)}
    dataset.count = 300
    with pytest.raises(rl.LoaderError, match="had 200 items.*new dataset_loader"):
        list(loader)


Pair = collections.namedtuple("Pair", "image label")


@pytest.mark.parametrize(
    ("item", "keys"),
    [
        (lambda at: (torch.ones(2, 3) * at, at), ["0", "1"]),
        (lambda at: [np.float32([at, 1]), at > 1], ["0", "1"]),
        (lambda at: Pair(np.uint8([at]), at / 2), ["image", "label"]),
        (lambda at: {"id": 10 + at, "y": np.int16(at)}, ["id_", "y"]),
        (lambda at: torch.tensor([at, 2]), ["item"]),
    ],
)
def test_items_arrive_as_torch_would_collate_them(item, keys):
    items = list(map(item, range(4)))
    batch, expected = load(items, shuffle=False).batch(0), default_collate(items)
    parts = expected.values() if isinstance(expected, dict) else [expected] if keys == ["item"] else expected
    assert same(batch, {**dict(zip(keys, parts, strict=True)), "id": batch["id"], "valid": batch["valid"]})


def test_a_hugging_face_dataset_is_padded_and_bucketed():
    import datasets

    lists = [list(range(1, 1 + length)) for length in np.random.default_rng(0).integers(0, 12, 50)]
    dataset = datasets.Dataset.from_dict({"input_ids": lists, "length": list(map(len, lists)), "text": ["a"] * 50})
    loader = load(dataset, lengths=dataset["length"], max_tokens=24)
    assert [row["input_ids"][: row["input_ids_lengths"]].tolist() for row in by_id(loader)] == lists
    assert all(batch["input_ids"].numel() <= 24 and "text" not in batch for batch in loader)
    assert loader.stats()["padding_share"] < 0.15
    with pytest.raises(rl.LoaderError, match=r"dataset\[\d+\]: its length, 11, is over max_tokens=10"):
        load(dataset, lengths=dataset["length"], max_tokens=10)


def test_a_collate_fn_may_draw_and_may_return_any_shapes():
    def collate(items):
        return {"flat": torch.cat(items) + torch.rand(1), "longest": max(map(len, items)), "names": ["a"] * len(items)}

    loader = load([torch.zeros(at) for at in range(10)], 4, collate)
    batches = list(loader)
    for k, batch in enumerate(batches):
        assert list(batch) == ["flat", "longest", "id", "valid"] and batch["longest"] == batch["id"].max()
        assert batch["flat"].shape == (batch["id"].sum(),) and torch.equal(batch["flat"], loader.batch(k)["flat"])
    assert len({float(batch["flat"][0]) for batch in batches}) == 3


def test_splits_are_disjoint_resume_and_if_stable_survive_new_items():
    train, valid = load(Augmented(40)).split([30, 10])
    assert sorted(ids(train) + ids(valid)) == list(range(40)) and valid.num_samples == 10
    steps, states = run_ranks(train, 2)
    assert ids(real(run_ranks(train.with_options(batch_size=3), 3, states[1])[0])) == ids(real(steps[2:]))
    with pytest.raises(rl.LoaderError, match="items was 40 and is 41"):
        load(Augmented(41)).split([31, 10])[0].load_state_dict(states[1])
    small, grown = (set(ids(load(Augmented(count)).split([0.7, 0.3], stable=True)[1])) for count in (40, 60))
    assert small == {sample for sample in grown if sample < 40}


def test_a_dataset_can_be_mixed_with_another():
    mixed = rl.mix({"a": load([0.5] * 8), "b": load([(1, 2)] * 8)}, {"a": 1, "b": 1})
    assert sorted(list(batch)[0] for batch in mixed) == ["0", "0", "item", "item"]


class Failing:
    def __init__(self, errors):
        self.errors = errors

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index in self.errors:
            raise self.errors[index]
        return {"x": np.full(2, index + 1)}


def test_an_item_that_raises_is_named_and_may_be_skipped():
    dataset = Failing({1: ValueError("no good"), 2: OSError("cannot identify image"), 3: KeyError("k")})
    with pytest.raises(rl.LoaderError, match=r"dataset\[1\]: it raised ValueError: no good") as raised:
        list(load(dataset, shuffle=False))
    assert isinstance(raised.value.__cause__, ValueError)
    loader = load(dataset, 2, shuffle=False, on_error="skip")
    batches = list(loader)
    assert ids(batches) == [0, 4, 5, 6, 7] and [batch["x"][:, 0].tolist() for batch in batches[:2]] == [[1, 0], [0, 0]]
    assert [item["id"] for item in loader.stats()["skipped"]] == [1, 2, 3]
    with pytest.raises(rl.LoaderError, match=r"dataset\[6\]: cannot read it"):
        list(load(Failing({6: FileNotFoundError(2, "No such file")}), on_error="skip"))


def test_what_cannot_be_loaded_is_refused_with_its_index():
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            yield 1

    locked = Failing(threading.Lock())
    refusals = {
        r"dataset\[2\] cannot be pickled": lambda: rl.dataset_loader([1, 2, threading.Lock()], 2),
        "attribute 'errors' cannot be pickled": lambda: rl.dataset_loader(locked, 2),
        r"dataset\[1\] has .*object.* as 'x'": lambda: load([{"x": 1}, {"x": object()}]).batch(0),
        r"dataset\[1\] has y, but dataset\[0\] has x": lambda: load([{"x": 1}, {"y": 1}], shuffle=False).batch(0),
        "Only the first axis may differ": lambda: load([np.ones((2, 2)), np.ones((2, 3))]).batch(0),
        "has no number or array": lambda: load(["a", "b"]).batch(0),
        "has no items": lambda: load([]),
        "for each of the dataset's 2 items": lambda: load([1, 2], lengths=[1]),
    }
    for message, call in refusals.items():
        with pytest.raises(rl.LoaderError, match=message):
            call()
    for wrong in (Stream(), {"train": [1]}, iter([1])):
        with pytest.raises(TypeError, match="must have len"):
            load(wrong)


@pytest.mark.parametrize("collate_fn", [None, default_collate])
def test_the_tokens_of_a_skipped_item_have_no_labels(collate_fn):
    class Tokens(Failing):
        def __getitem__(self, index):
            return dict.fromkeys(("input_ids", "labels"), super().__getitem__(index)["x"])

    batch = load(Tokens({1: ValueError()}), 2, collate_fn, shuffle=False, on_error="skip").batch(0)
    assert batch["input_ids"].tolist() == [[1, 1], [0, 0]] and batch["labels"].tolist() == [[1, 1], [-100, -100]]


@pytest.mark.parametrize(
    ("targets", "labels"),
    [
        ([1, 0], ["dog", "cat"]),
        (torch.tensor([1, -1]), ["dog", None]),
        (["dog", "cat"], ["dog", "cat"]),
        ([[0, 1], [1, 1]], [[0, 1], [1, 1]]),
        ([[0, 1], [1]], [[0, 1], [1]]),
    ],
)
@pytest.mark.parametrize("classes", [["cat", "dog"], np.array(["cat", "dog"])])
def test_targets_are_the_column_label_in_whatever_form_a_dataset_has_them(targets, labels, classes):
    class Pets(collections.UserList):
        pass

    dataset = Pets([1, 2])
    vars(dataset).update(targets=targets, classes=classes)
    assert load(dataset).metadata()["label"].to_pylist() == labels


def test_hashes_of_64_bits_are_not_rounded():
    hashes = [2**63 + 1, 2**62 + 1]
    assert load(hashes, shuffle=False).batch(0)["item"].tolist() == hashes
    with pytest.raises(rl.LoaderError, match="No dtype holds 'item'"):
        load([*hashes, -1]).batch(0)
