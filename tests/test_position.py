"""The position under ordinary habits: peeks, breaks, `zip` and other batch sizes."""

import itertools
import json
import random
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import raydata_loaders as rl
from tests import inputs
from tests.streams import ids, real, run_ranks
from tests.test_stored import V1, cases

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def rows_of(batches):
    """Each valid row's id, and what was drawn for it."""
    return [
        (int(batch["id"][at]), int(batch["position"][at]))
        for batch in batches
        for at in range(len(batch["id"]))
        if batch["valid"][at]
    ]


@pytest.fixture
def loader(tmp_path):
    return rl.byte_loader(inputs.byte_files(tmp_path / "data", [16 * 53]), 16, 4, engine="inline")


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_habits_trains_on_each_sample_once_an_epoch_in_order(seed, loader):
    """The model is a list of every epoch's rows, and a count of those that were trained on."""
    rng, count, whole = random.Random(seed), 53, loader.with_options(batch_size=53)
    model = rows_of(whole.batch(0, epoch) for epoch in range(14))
    done, state, repeat = 0, loader.state_dict(), rng.random() < 0.3
    for _ in range(4):
        size, world_size = rng.choice([1, 2, 3, 5, 8]), rng.choice([1, 2, 3])
        ranks = [loader.with_options(batch_size=size) for _ in range(world_size)]
        for each in ranks:
            each.load_state_dict(json.loads(json.dumps(state)))

        def iterate(rank, ranks=ranks, **options):
            return ranks[rank].iter_torch_batches(rank=rank, world_size=len(ranks), **options)

        held = [iterate(0)] if rng.random() < 0.3 and count - done % count > size * world_size else []
        for peek in held:
            next(peek)
        for _ in range(rng.choice([1, 2])):
            stop = rng.randrange(2, 6) if repeat else rng.choice([None, None, 2, 5])
            # `zip` never asks the later ranks for more than they have.
            for step, batches in enumerate(
                zip(*(iterate(r, repeat=repeat) for r in range(world_size)), strict=False), 1
            ):
                trained = rows_of(batches)
                assert trained == model[done : done + len(trained)]
                done += len(trained)
                if rng.random() < 0.3 and step > 1 and (repeat or done % count):
                    list(itertools.islice(iterate(rng.randrange(world_size), repeat=True), rng.choice([1, 2])))
                state = ranks[0].state_dict()
                assert state["epoch"] * count + state["samples"] == done
                assert all(each.state_dict() == state for each in ranks)
                if step == stop:
                    break
            if done % count or repeat:
                break
    assert done >= 8


@pytest.mark.parametrize("options", [{"drop_last": True}, {"shuffle_run": 2}, {"shuffle": False}])
def test_the_same_global_batch_on_other_ranks_makes_the_same_steps(options, loader):
    before, after = (loader.with_options(batch_size=size, **options) for size in (6, 4))
    steps, states = run_ranks(before, 2)
    resumed = run_ranks(after, 3, states[0])[0]
    assert list(map(rows_of, resumed)) == list(map(rows_of, steps[1:]))


def test_crops_of_audio_and_padded_sentences_resume_at_another_batch_size(tmp_path):
    clips = rl.audio_loader(inputs.clips(tmp_path / "clips"), 8, 4, engine="inline")
    words = rl.sentence_loader(inputs.corpus(tmp_path / "text"), 4, engine="inline").split([0.8, 0.2])[0]
    for each, key in ((clips, "start"), (words, "text_lengths")):
        steps, states = run_ranks(each, 1)
        rest = real(run_ranks(each.with_options(batch_size=3), 2, states[0])[0])
        for name in ("id", key):
            assert torch.equal(*(torch.cat([batch[name] for batch in part]) for part in (rest, real(steps[1:]))))


def test_a_bucketed_plan_says_why_it_keeps_its_batch_size(tmp_path):
    bucketed = inputs.RECIPES["sentences"][1](inputs.corpus(tmp_path), engine="inline")
    with pytest.raises(rl.LoaderError, match="batch_size was 4 and is 5. Its batches are drawn bucket by bucket"):
        bucketed.with_options(batch_size=5).load_state_dict(bucketed.state_dict())
    assert bucketed.state_dict()["samples"] is None and bucketed.batch_size == 4
    assert rl.sentence_loader(tmp_path, max_tokens=99, engine="inline").batch_size is None


def test_a_state_of_version_1_resumes_at_another_batch_size():
    case = cases(V1)[0]
    loader = rl.byte_loader(V1 / "bytes", engine="inline", **{**case["options"], "batch_size": 4})
    loader.load_state_dict(case["state"])
    assert ids(itertools.islice(loader, 2))[:6] == case["batch"]["id"]


def test_an_epoch_that_was_handed_out_whole_is_over(loader):
    for epoch in range(3):
        batches = iter(loader)
        assert ids(next(batches) for _ in range(len(loader)))[:4] == loader.batch(0, epoch)["id"].tolist()
        assert loader.epoch == epoch + 1


def test_a_look_in_mid_training_leaves_the_state_to_the_running_iteration(loader):
    loader.set_epoch(2)
    for step, _ in enumerate(loader, 1):
        if step in (1, 5):
            next(iter(loader))
        if step == 6:
            next(held := iter(loader))
        if step == 8:
            assert len(list(loader.iter_torch_batches(epoch=0))) == 14 and loader.epoch == 2
        if step < 14:
            assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (2, step)
    assert loader.state_dict()["epoch"] == loader.epoch == 3 and held


def test_a_whole_pass_over_the_running_epoch_leaves_no_state_until_the_next_step(loader):
    batches = iter(loader)
    list(itertools.islice(batches, 5))
    list(loader.iter_torch_batches(epoch=0))
    with pytest.raises(rl.LoaderError, match="open at batch 5.*with_options"):
        loader.state_dict()
    next(batches)
    assert (loader.epoch, loader.state_dict()["batches"]) == (0, 6)
    list(loader)
    batches.close()
    assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (1, 0)


@pytest.mark.parametrize("options", [{}, {"repeat": True}])
def test_a_shuffled_loader_goes_on_after_a_break(options, loader):
    stream = [loader.batch(k)["id"].tolist() for k in range(28)]
    taken = []
    for steps in (4, 2, 5, 3, 4):
        assert next(iter(loader))["id"].tolist() == stream[len(taken)]
        taken += [batch["id"].tolist() for batch in itertools.islice(loader.iter_torch_batches(**options), steps)]
        state = loader.state_dict()
        assert (state["epoch"], state["batches"]) == divmod(len(taken), 14)
    assert taken == stream[:18]


def test_an_unshuffled_loader_starts_from_the_top_after_a_break(loader):
    loader = loader.with_options(shuffle=False)
    loader.load_state_dict({**loader.state_dict(), "batches": 2})
    assert ids(itertools.islice(loader, 3)) == list(range(8, 20))
    assert loader.state_dict()["batches"] == 5
    for _ in range(2):
        assert ids(itertools.islice(loader, 3)) == list(range(12))


def test_a_mixture_goes_on_after_a_break(loader):
    mixed = rl.mix({"a": loader.with_options(shuffle=False), "b": loader}, {"a": 1, "b": 1})
    whole = ids(mixed.with_options())
    assert ids(itertools.islice(mixed, 3)) + ids(mixed) == whole


def test_an_abandoned_iterator_does_not_hold_training_in_its_epoch(loader):
    list(itertools.islice(abandoned := iter(loader), 5))
    assert len({tuple(ids(loader)) for _ in range(3)}) == 3
    assert loader.state_dict()["epoch"] == 3 and abandoned


def test_a_pass_over_an_earlier_epoch_moves_nothing_and_is_not_saved_as_training(loader):
    for epoch in (0, 1, 2, 0):
        list(loader.iter_torch_batches(epoch=epoch))
    with pytest.raises(rl.LoaderError, match="reached epoch 3.*set_epoch.*with_options"):
        loader.state_dict()
    assert ids(loader)[:4] == loader.batch(0, epoch=3)["id"].tolist()
    next(loader.iter_torch_batches(epoch=0))
    assert loader.state_dict()["epoch"] == 4
    loader.set_epoch(0)
    list(loader.iter_torch_batches(epoch=0))
    assert loader.state_dict()["epoch"] == 1
    validation = loader.with_options()
    for _ in range(2):
        list(validation.iter_torch_batches(epoch=0))
        assert validation.state_dict()["epoch"] == 1


def test_a_pass_over_an_earlier_epoch_that_is_saved_as_it_runs_is_training(loader):
    list(loader.iter_torch_batches(epoch=5))
    states = [loader.state_dict() for _ in loader.iter_torch_batches(epoch=0)]
    assert [(state["epoch"], state["batches"]) for state in states] == [divmod(step, 14) for step in range(1, 15)]
    assert loader.epoch == 1


def test_an_iteration_has_the_length_that_is_left(loader):
    loader.load_state_dict({**loader.state_dict(), "batches": 3})
    batches = loader.iter_torch_batches(rank=0, world_size=2)
    assert len(batches) == 6 == len(list(batches)) == len(batches) and len(iter(loader)) == 14
    with pytest.raises(TypeError):
        len(loader.iter_torch_batches(repeat=True))


def test_a_state_survives_distributed_checkpoints_and_a_difference_is_not_lost(loader, tmp_path):
    warnings.filterwarnings("ignore", "torch.distributed is")
    list(itertools.islice(loader, 3))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path / "new")
    dcp.load({"loader": (resumed := loader.with_options(batch_size=5))}, checkpoint_id=tmp_path / "new")
    assert ids(resumed) == ids(loader.with_options())[12:]
    with pytest.raises(BaseException, match="split was"):
        dcp.load({"loader": loader.split([0.5, 0.5])[0]}, checkpoint_id=tmp_path / "new")
    case = cases(V1)[0]
    dcp.save({"loader": case["state"]}, checkpoint_id=tmp_path / "old")
    dcp_to_torch_save(tmp_path / "old", tmp_path / "old.pt")
    old = rl.byte_loader(V1 / "bytes", engine="inline", **case["options"])
    old.load_state_dict(torch.load(tmp_path / "old.pt")["loader"])
    assert next(iter(old))["id"].tolist() == case["batch"]["id"]
