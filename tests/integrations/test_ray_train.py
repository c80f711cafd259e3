"""`DataConfig` and its shards."""

import inspect
import json

import accelerate
import numpy as np
import pytest
import ray.data
import ray.train.torch
import torch
from ray.data.collate_fn import ArrowBatchCollateFn

import raydata_loaders as rl
from raydata_loaders.transforms import CutAndMask
from tests import inputs
from tests.streams import assert_same, ids

pytestmark = pytest.mark.usefixtures("ray_cluster")


def numbers(count=23, **options):
    return rl.read_table({"x": np.arange(count), "tags": [[1] * (1 + n % 3) for n in range(count)]}, **options)


def shards(dataset, world_size=1, **config):
    return [each["train"] for each in rl.DataConfig(**config).configure({"train": dataset}, world_size, None, None)]


def fit(loop, datasets, folder, workers=2, config=None, failures=0):
    return ray.train.torch.TorchTrainer(
        loop,
        datasets=datasets,
        dataset_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=workers, resources_per_worker={"CPU": 0.25}),
        run_config=ray.train.RunConfig(
            storage_path=str(folder / "runs"), failure_config=ray.train.FailureConfig(max_failures=failures)
        ),
    ).fit()


def test_a_run_that_fails_midway_trains_every_row_once_beside_the_other_kinds_of_shard(tmp_path):
    windows = rl.read_bytes(inputs.byte_files(tmp_path / "raw"), 16, shuffle=True, seed=3).map_batches(CutAndMask())
    loader = rl.byte_loader(tmp_path / "raw", 16, 4, seed=3, engine="inline")
    saved = tmp_path / "state.json"

    def loop():
        rank, shard = ray.train.get_context().get_world_rank(), ray.train.get_dataset_shard("train")
        resumed = saved.exists()
        if resumed:
            shard.load_state_dict(json.loads(saved.read_text()))
        for epoch in range(shard.epoch, 2):
            for step, batch in enumerate(shard.iter_torch_batches(batch_size=4 if resumed else 3)):
                with open(tmp_path / f"rank{rank}.txt", "a") as log:
                    for row in batch["valid"].nonzero().flatten().tolist():
                        print(epoch, int(batch["id"][row]), int(batch["position"][row]), file=log)
                torch.distributed.barrier()
                if step == 1 and not resumed:
                    if rank == 0:
                        saved.write_text(json.dumps(shard.state_dict()))
                    torch.distributed.barrier()
                    raise RuntimeError("on purpose")
        others = {
            name: [n for batch in ray.train.get_dataset_shard(name).iter_torch_batches() for n in batch["id"].tolist()]
            for name in ("whole", "loader", "rays")
        }
        (tmp_path / f"others{rank}.json").write_text(json.dumps(others))

    datasets = {"train": windows, "whole": numbers(11), "loader": loader, "rays": ray.data.range(10)}
    config = rl.DataConfig(["train", "loader", "rays"], on_ray_data=["rays"])
    fit(loop, datasets, tmp_path, config=config, failures=1)
    lines = [line for rank in range(2) for line in (tmp_path / f"rank{rank}.txt").read_text().splitlines()]
    expected = [
        f"{epoch} {sample} {position}"
        for epoch in range(2)
        for batch in loader.iter_torch_batches(epoch=epoch)
        for sample, position in zip(batch["id"].tolist(), batch["position"].tolist(), strict=True)
    ]
    assert sorted(lines) == sorted(expected)
    one, other = (json.loads((tmp_path / f"others{rank}.json").read_text()) for rank in range(2))
    assert one["whole"] == other["whole"] == list(range(11))
    assert sorted(one["loader"] + other["loader"]) == list(range(loader.num_samples))
    assert sorted(one["rays"] + other["rays"]) == list(range(10))


def test_what_cannot_be_served_is_refused_before_any_worker_starts(tmp_path):
    with pytest.raises(rl.LoaderError, match=r"datasets\['train'\].*Sort.*prepare.*on_ray_data"):
        fit(lambda: None, {"train": numbers().sort("x")}, tmp_path, config=rl.DataConfig())
    with pytest.raises(rl.LoaderError, match="datasets_to_split names trian"):
        fit(lambda: None, {"train": numbers()}, tmp_path, config=rl.DataConfig(["trian"]))


def test_a_loader_with_rays_own_config_says_what_to_add(tmp_path):
    with pytest.raises(Exception, match=r"dataset_config=raydata_loaders.DataConfig\(\)"):
        fit(lambda: ray.train.get_dataset_shard("train"), {"train": rl.table_loader({"x": [1, 2]}, 1)}, tmp_path, 1)


@pytest.mark.skipif("state_dict" not in inspect.signature(ray.train.get_dataset_shard).parameters, reason="newer Ray")
def test_a_state_given_to_get_dataset_shard_is_not_ignored(tmp_path):
    state = shards(numbers())[0].state_dict()
    with pytest.raises(Exception, match=r"shard.load_state_dict\(state\)"):
        fit(lambda: ray.train.get_dataset_shard("train", state), {"train": numbers()}, tmp_path, 1, rl.DataConfig())


def test_shards_lose_no_row_and_take_equal_steps():
    found = [list(shard.iter_torch_batches(batch_size=2)) for shard in shards(numbers(11), 2)]
    assert len(found[0]) == len(found[1]) and sorted(ids(found[0] + found[1])) == list(range(11))
    dropping = [shard.iter_torch_batches(batch_size=2, drop_last=True) for shard in shards(numbers(11), 2)]
    assert [len(ids(batches)) for batches in dropping] == [4, 4]


def test_the_iterable_is_an_epoch_each_time_and_keeps_its_place_when_the_batch_size_changes():
    (shard,) = shards(numbers(shuffle=True, seed=2))
    reference = rl.table_loader({"x": np.arange(23)}, 4, seed=2, engine="inline")
    batches = shard.iter_torch_batches(batch_size=4)
    assert [ids(batches), ids(batches)] == [ids(reference), ids(reference)] and len(batches) == 6
    assert ids(shard.iter_torch_batches(batch_size=5)) == ids(reference) and shard.epoch == 3
    assert ids(shard.iter_torch_batches(batch_size=4, epoch=0)) == ids(reference.iter_torch_batches(epoch=0))
    assert shard.stats()["samples_delivered"] == 4 * 23


@pytest.mark.parametrize(
    "arguments", [{}, {"drop_last": True}, {"local_shuffle_buffer_size": 9, "local_shuffle_seed": 4}]
)
def test_a_state_is_loaded_before_the_iterators_arguments_are_known(arguments):
    (first,), (second,) = shards(numbers()), shards(numbers())
    batches = iter(first.iter_torch_batches(batch_size=4, **arguments))
    taken = [next(batches), next(batches)]
    assert (ids(taken) == list(range(8))) == ("local_shuffle_seed" not in arguments)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.state_dict() == first.state_dict()
    assert_same(second.iter_torch_batches(batch_size=4, **arguments), batches)


@pytest.mark.parametrize("other", [{"count": 24, "shuffle": True}, {"shuffle": True, "seed": 1}, {}])
def test_a_state_of_other_data_or_options_is_refused_when_it_is_loaded(other):
    state = shards(numbers(shuffle=True))[0].state_dict()
    with pytest.raises(rl.LoaderError, match="same data and options"):
        shards(numbers(**other))[0].load_state_dict(state)


class Lengths(ArrowBatchCollateFn):
    def __call__(self, batch):
        return {"n": torch.tensor([len(tags) for tags in batch["tags"].to_pylist()])}


def test_rays_dtypes_and_collate_fn_are_honoured():
    (shard,) = shards(numbers(5))

    def first(**arguments):
        return next(iter(shard.iter_torch_batches(batch_size=3, **arguments)))

    assert {name: values.dtype for name, values in first(dtypes=torch.half).items()} == {
        **dict.fromkeys(["x", "tags", "tags_lengths"], torch.half),
        "id": torch.int64,
        "valid": torch.bool,
    }
    assert first(dtypes={"x": torch.float64})["x"].dtype == torch.float64
    assert_same([first(collate_fn=rl.collate)], [first()])
    assert first(collate_fn=Lengths())["n"].tolist() == [1, 2, 3]

    def pair(batch):
        return torch.tensor(batch["x"]), [len(tags) for tags in batch["tags"]]

    found = [list(each.iter_torch_batches(batch_size=8, collate_fn=pair)) for each in shards(numbers(5), 2)]
    assert [(x.tolist(), lengths) for ((x, lengths),) in found] == [([0, 1], [1, 2]), ([2, 3, 4], [3, 1, 2])]
    with pytest.raises(AttributeError, match="on_ray_data"):
        shard.iter_rows()


def test_under_accelerate_a_collate_fn_may_drop_valid_unless_metrics_are_gathered():
    accelerator, (shard,) = accelerate.Accelerator(cpu=True), shards(numbers(5))
    found = []
    for values in shard.iter_torch_batches(batch_size=3, collate_fn=lambda batch: torch.tensor(batch["x"])):
        found += values.tolist()
        with pytest.raises(rl.LoaderError, match='"valid"'):
            accelerator.gather_for_metrics(values)
    assert found == [0, 1, 2, 3, 4]
