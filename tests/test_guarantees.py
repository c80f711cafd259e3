"""Guarantees 1 to 4, over seeded random sizes, for every kind of plan."""

import copy
import itertools
import json
import pickle
import random
import shutil

import pytest

import raydata_loaders as rl
from tests import inputs
from tests.streams import assert_same, assert_stream, ids, real, run_ranks, same


def random_loader(kind, folder, rng, **options):
    count, size = rng.choice([1, 2, 3, 7, 12, 25, 41]), rng.choice([1, 2, 3, 8])
    options = {
        "batch_size": size,
        "seed": rng.randrange(99),
        "shuffle": rng.random() < 0.8,
        "engine": "inline",
        **options,
    }
    if kind in ("bytes", "runs"):
        run = (
            {"shuffle_run": size, "batch_size": size * rng.choice([1, 2]) + rng.choice([0, 1])}
            if kind == "runs"
            else {}
        )
        return rl.byte_loader(inputs.byte_files(folder, [8 * count]), 8, **{**options, **run}), count
    if kind == "chess":
        return rl.chess_loader(inputs.chess_shards(folder, [count, 2]), **options), count + 2
    if kind == "recordings":
        options["batch_size"] = rng.choice([None, size])
        return rl.session_loader(inputs.recordings(folder, [(count, 3, 2), (1, 2, 5), (5, 1, 1)]), **options), count + 6
    if kind == "clips":
        return rl.audio_loader(inputs.clips(folder, min(count, 7)), None, max_frames=90, **options), min(count, 7)
    if kind == "source":
        inputs.write(folder / "a.num", "".join("7 " * rng.randint(1, 5) + "\n" for _ in range(count)))
        budget = rng.choice([{}, {"max_tokens": 9, "batch_size": None}])
        return rl.Loader(inputs.Numbers(), folder, **{**options, **budget}), count
    buckets = {"bucket_order": "text", "bucket_structure": [rng.choice([3, [4, 9]])]}
    extra = {"buckets": buckets, "budget": {"max_tokens": 40}, "synced": {**buckets, "sync_buckets": 3}}[kind]
    return rl.sentence_loader(inputs.corpus(folder, count, 1), **extra, **options), count


KINDS = ["bytes", "runs", "chess", "buckets", "budget", "synced", "recordings", "clips", "source"]


@pytest.mark.parametrize("trial", range(5))
@pytest.mark.parametrize("kind", KINDS)
def test_any_world_size_gets_the_same_stream_once_and_resumes_from_every_step(kind, trial, tmp_path):
    rng = random.Random(f"{kind}{trial}")
    loader, count = random_loader(kind, tmp_path, rng)
    stream = list(loader.iter_torch_batches(epoch=3))
    assert sorted(ids(stream)) == list(range(count))
    assert len(stream) == len(loader) == len(list(loader.iter_torch_batches(epoch=8)))
    assert all(same(loader.batch(k, epoch=3), batch) for k, batch in enumerate(stream))
    for world_size in (2, 3, 5):
        steps, states = run_ranks(loader, world_size, epoch=3)
        assert len(steps) == -(-len(stream) // world_size)
        assert_stream(steps, stream)
        assert all(len(batch["id"]) for step in steps for batch in step)
        for taken, state in enumerate(states[:-1], 1):
            rest = run_ranks(loader, rng.choice([1, 2, 4]), json.loads(json.dumps(state)))[0]
            assert_stream(rest, stream[taken * world_size :])
    assert_stream(run_ranks(loader, 2, states[-1])[0], loader.iter_torch_batches(epoch=4))


@pytest.mark.filterwarnings("ignore:with drop_last=True")
@pytest.mark.parametrize("kind", KINDS)
def test_drop_last_gives_equal_steps_of_valid_batches_and_counts_the_rest(kind, tmp_path):
    checked = 0
    for trial in range(8):
        loader, count = random_loader(kind, tmp_path / str(trial), random.Random(f"{kind}{trial}"))
        for world_size in (1, 3):
            try:
                dropping = loader.with_options(drop_last=True)
                steps = run_ranks(dropping, world_size)[0]
            except rl.LoaderError as error:
                assert "drop_last=False" in str(error)
                continue
            seen = ids(real(steps))
            assert all(batch["valid"].all() for step in steps for batch in step)
            next(dropping.iter_torch_batches(rank=0, world_size=world_size))
            assert len(seen) == len(set(seen)) == count - dropping.stats()["dropped"]
            assert dropping.stats()["batches"] - len(steps) * world_size < world_size
            checked += 1
    assert checked >= 3


@pytest.fixture
def loader(tmp_path):
    return rl.byte_loader(inputs.byte_files(tmp_path / "data"), 16, 4, engine="inline")


def test_drop_last_drops_the_short_batch(loader):
    assert [len(batch["id"]) for batch in loader.with_options(drop_last=True)] == [4] * (loader.num_samples // 4)


def test_repeat_runs_through_the_epochs_with_no_filler_and_resumes(loader):
    stream = [batch for epoch in range(5) for batch in copy.copy(loader).iter_torch_batches(epoch=epoch)]
    for rank in range(3):
        own = loader.with_options()
        taken = itertools.islice(own.iter_torch_batches(repeat=True, rank=rank, world_size=3), 7)
        assert_same(taken, stream[rank:21:3])
    loader.load_state_dict(own.state_dict())
    assert_same(itertools.islice(loader.iter_torch_batches(repeat=True), 9), stream[21:30])


def test_a_peek_does_not_move_the_start(loader):
    first = next(iter(loader))
    assert loader.state_dict()["batches"] == 1
    assert same(next(iter(loader)), first)
    assert loader.epoch == 0 and len(list(loader)) == len(loader) and loader.epoch == 1
    assert not same(next(iter(loader)), first)


def test_set_epoch_keeps_a_resumed_place_in_the_current_epoch_only(loader):
    loader.load_state_dict({**loader.state_dict(), "epoch": 2, "batches": 3})
    loader.set_epoch(2)
    assert same(next(iter(loader)), loader.batch(3, epoch=2))
    assert same(next(loader.iter_torch_batches(epoch=1)), loader.batch(0, epoch=1))
    loader.set_epoch(5)
    assert same(next(iter(loader)), loader.batch(0, epoch=5))


def test_a_resume_reads_nothing_that_was_consumed(tmp_path):
    log = tmp_path / "log"
    inputs.write(tmp_path / "a.num", "1\n" * 400)
    loader = rl.Loader(inputs.Numbers(log), tmp_path, 4, shuffle=False, engine="inline")
    loader.load_state_dict({**loader.state_dict(), "batches": 90})
    log.write_text("")
    next(iter(loader))
    assert log.read_text().split() == ["read", "360", "361", "362", "363"]


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_a_copy_of_the_data_elsewhere_resumes_and_the_loader_pickles_small(recipe, tmp_path):
    make, load = inputs.RECIPES[recipe]
    loader = load(make(tmp_path / "here"), engine="inline")
    rest = iter(loader)
    next(rest)
    moved = load(
        shutil.copytree(tmp_path / "here", tmp_path / "far" / "away", copy_function=shutil.copy), engine="inline"
    )
    moved.load_state_dict(loader.state_dict())
    assert len(pickle.dumps(moved)) < 8000
    assert_same(pickle.loads(pickle.dumps(moved)), rest)


def test_state_from_other_data_or_options_is_refused_with_what_differs(loader, tmp_path):
    state = loader.state_dict()
    with pytest.raises(rl.LoaderError, match="seed was 0 and is 1; shuffle was True and is False"):
        loader.with_options(seed=1, shuffle=False).load_state_dict(state)
    with pytest.raises(rl.LoaderError, match="split was"):
        loader.split([0.5, 0.5])[0].load_state_dict(state)
    with pytest.raises(rl.LoaderError, match="Upgrade"):
        loader.load_state_dict({**state, "version": 3})
    inputs.write(tmp_path / "data" / "part0" / "f0.txt", b"x" * 71)
    with pytest.raises(rl.LoaderError, match="names, sizes or sample counts differ"):
        rl.byte_loader(tmp_path / "data", 16, 4, engine="inline").load_state_dict(state)


def test_neighbouring_seeds_and_epochs_share_neither_order_nor_draws(tmp_path):
    loader = rl.byte_loader(inputs.byte_files(tmp_path, [64 * 50]), 64, 50, engine="inline")
    batches = [loader.with_options(seed=seed).batch(0, epoch) for seed in (0, 1) for epoch in (0, 1)]
    for one, other in itertools.combinations(batches, 2):
        assert (one["id"] == other["id"]).sum() < 8
        assert (one["position"][one["id"].argsort()] == other["position"][other["id"].argsort()]).sum() < 8


def test_setting_the_position_inside_a_loop_is_never_undone(loader):
    with pytest.raises(rl.LoaderError, match="Start a new one"):
        for _ in loader:
            loader.load_state_dict({**loader.state_dict(), "batches": 5})
    assert loader.state_dict()["batches"] == 5
    for step, _ in enumerate(loader, 6):
        loader.set_epoch(7 if step == len(loader) else 0)
    assert loader.epoch == 7
