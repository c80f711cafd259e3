"""An epoch's last step, when it has fewer batches than there are ranks."""

import random

import pytest
import torch

import raydata_loaders as rl
from tests.streams import assert_stream, ids, run_ranks


def numbers(count, batch_size, **options):
    return rl.table_loader({"x": [float(at) for at in range(count)]}, batch_size, engine="inline", **options)


@pytest.mark.parametrize("world_size", [1, 3, 7])
def test_a_loop_that_ignores_valid_gets_the_mean_over_the_samples(world_size):
    steps = run_ranks(numbers(92, 4), world_size)[0]
    values = torch.cat([batch["x"] for step in steps for batch in step])
    assert len(values) == 92 and values.mean() == 45.5


@pytest.mark.parametrize("seed", range(30))
def test_each_rank_has_rows_of_its_own_unless_there_are_fewer_rows_than_ranks(seed):
    rng = random.Random(seed)
    count, batch_size, world_size = rng.randrange(1, 60), rng.randrange(1, 9), rng.randrange(2, 9)
    loader = numbers(count, batch_size, seed=seed)
    steps = run_ranks(loader, world_size)[0]
    assert_stream(steps, loader)
    left = (count - 1) % (batch_size * world_size) + 1
    busy = min(left, world_size)
    assert all(batch["valid"].all() and len(batch["id"]) for batch in steps[-1][:busy])
    assert [batch["valid"].tolist() for batch in steps[-1][busy:]] == [[False]] * (world_size - busy)


def test_a_slice_has_what_a_function_drew_and_computed_for_the_whole_batch():
    def centred(batch, rng):
        return {"x": batch["x"] - batch["x"].mean(), "noise": rng.random(len(batch["x"]))}

    loader = numbers(32, 8).map_batches(centred, random=True)
    steps = run_ranks(loader, 3)[0]
    assert [len(batch["id"]) for batch in steps[-1]] == [2, 3, 3]
    assert_stream(steps, loader)


def test_a_batch_with_time_first_is_collated_anew_and_not_cut_along_time():
    items = [torch.arange(4) + 10 * at for at in range(4)]
    loader = rl.dataset_loader(items, 4, collate_fn=lambda rows: {"x": torch.stack(rows, 1)}, engine="inline")
    (step,) = run_ranks(loader, 2)[0]
    assert sorted(ids(step)) == [0, 1, 2, 3]
    assert all(batch["x"].T.tolist() == [items[at].tolist() for at in batch["id"]] for batch in step)


class OneBad:
    def __len__(self):
        return 6

    def __getitem__(self, at):
        return 1 / (at - 4)


def test_a_bad_row_is_counted_by_the_rank_whose_slice_has_it():
    skipped = []
    for rank in range(3):
        loader = rl.dataset_loader(OneBad(), 6, shuffle=False, on_error="skip", engine="inline")
        list(loader.iter_torch_batches(rank=rank, world_size=3))
        skipped.append([item["id"] for item in loader.stats()["skipped"]])
    assert skipped == [[], [], [4]]
