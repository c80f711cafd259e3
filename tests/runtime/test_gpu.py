"""What needs CUDA."""

import numpy as np
import pytest
import torch

import raydata_loaders as rl
from tests import inputs
from tests.streams import assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


def test_a_stage_has_the_gpu_which_its_tasks_lack_and_draws_the_same_there_each_time(ray_cluster, tmp_path):
    class Encoder:
        def __init__(self):
            self.table = torch.arange(256.0, device="cuda") * 3

        def __call__(self, batch):
            features = self.table[torch.from_numpy(batch["source"]).long().cuda()]
            noise = torch.rand(len(features), device="cuda")
            return {**batch, "features": features.cpu().numpy(), "noise": noise.cpu().numpy()}

    def in_task(batch):
        import ray

        return {**batch, "task_gpus": np.full(len(batch["id"]), len(ray.get_gpu_ids()))}

    loader = rl.byte_loader(inputs.byte_files(tmp_path, [16 * 400]), 16, 8, normalize=False).map_batches(in_task)
    staged = loader.map_batches(Encoder, num_gpus=1)
    for part in staged.split([0.5, 0.5]):  # With one GPU, the second would wait for ever unless they share the pool.
        batches = list(part)
        assert all((batch["features"] == 3.0 * batch["source"]).all() for batch in batches)
        assert not any(batch["task_gpus"].any() for batch in batches)
        assert len({float(batch["noise"][0]) for batch in batches}) == len(batches)
        assert_same(batches, part.with_options(engine="inline"))


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_batches_on_the_gpu_equal_those_on_the_cpu(recipe, pin_memory, tmp_path):
    make, load = inputs.RECIPES[recipe]
    loader = load(make(tmp_path / "raw"), engine="inline")
    batches = list(loader.with_options().iter_torch_batches(device="cuda", pin_memory=pin_memory))
    assert all(tensor.is_cuda for batch in batches for tensor in batch.values())
    assert_same([{key: tensor.cpu() for key, tensor in batch.items()} for batch in batches], loader)
