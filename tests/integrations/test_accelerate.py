import accelerate
import pytest
import torch

import raydata_loaders as rl
from tests import inputs
from tests.integrations import ranks
from tests.streams import ids


def parts(folder, batch_size):
    """49 samples, so the last step of each epoch has fillers."""
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := torch.nn.Linear(16, 1)).parameters(), 0.1, momentum=0.5)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return model, optimizer, schedule, rl.byte_loader(folder / "raw", 16, batch_size, engine="inline")


def losses(model, batch):
    return (model(batch["source"])[:, 0] - batch["id"] % 5) ** 2


def train(folder, batch_size, resume):
    accelerator = accelerate.Accelerator(cpu=True, step_scheduler_with_optimizer=False)
    model, optimizer, schedule, loader = accelerator.prepare(*parts(folder, batch_size))
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(folder / "7")
    for epoch in range(loader.epoch, 3):
        for batch in loader.iter_torch_batches(epoch=epoch, device=accelerator.device):
            optimizer.zero_grad()
            accelerator.backward(rl.valid_mean(losses(model, batch), batch["valid"]))
            optimizer.step()
            schedule.step()
            if schedule.scheduler.last_epoch == 7:
                accelerator.save_state(folder / "7")
    assert loader.stats()["steps_delivered"] == (8 if resume else 15)
    torch.testing.assert_close(accelerator.unwrap_model(model).state_dict(), torch.load(folder / "alone.pt"))


def launches(folder):
    inputs.byte_files(folder / "raw", [16 * 49])
    model, optimizer, schedule, loader = parts(folder, 12)
    for batch in (batch for _ in range(3) for batch in loader):
        optimizer.zero_grad()
        losses(model, batch).mean().backward()
        optimizer.step()
        schedule.step()
    torch.save(model.state_dict(), folder / "alone.pt")
    ranks.launch(2, train, folder, 6, False)
    ranks.launch(3, train, folder, 4, True)


@pytest.mark.cluster
def test_two_ranks_resumed_on_three_end_at_the_weights_of_one_process(tmp_path):
    ranks.run_apart(launches, tmp_path)


def accumulate():
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = torch.nn.Embedding.from_pretrained(torch.zeros(18, 1), freeze=False)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1))
    loader = rl.table_loader({"x": list(range(18))}, 1, engine="inline")
    for epoch in (1, 2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(-12 * model(batch["x"]).sum())
                optimizer.step()
                optimizer.zero_grad()
        assert accelerator.unwrap_model(model).weight.flatten().tolist() == [epoch] * 18
    assert not accelerator.gradient_state.in_dataloader


def gather_metrics():
    """The last step has uneven slices at 16 samples, and a filler at 14."""
    accelerator = accelerate.Accelerator(cpu=True)
    for count in (16, 14):
        tensors, objects = [], []
        for batch in rl.table_loader({"x": list(range(count))}, 4, shuffle=False, engine="inline"):
            tensors += accelerator.gather_for_metrics({"x": batch["x"][:, None]})["x"].flatten().tolist()
            objects += accelerator.gather_for_metrics([str(int(x)) for x in batch["x"]])
            with pytest.raises(rl.LoaderError, match="pad_across_processes"):
                accelerator.gather_for_metrics(torch.zeros(1, 1 + accelerator.process_index))
        assert tensors == list(range(count)) == list(map(int, objects))
    assert accelerator.gather_for_metrics(torch.ones(2)).tolist() == [1] * 6


def share_batches_within_a_replica():
    accelerator = accelerate.Accelerator(cpu=True)
    # Accelerate makes no mesh on CPUs.
    accelerator.state.parallelism_config = accelerate.ParallelismConfig(dp_replicate_size=1, dp_shard_size=2, tp_size=2)
    loader = rl.table_loader({"x": list(range(8))}, 2, shuffle=False, engine="inline")
    expected = [[0, 1, 4, 5], [2, 3, 6, 7]][accelerator.process_index // 2]
    assert len(loader) == 2 and ids(loader) == expected


def as_a_prepared_dataloader(_):
    ranks.launch(3, accumulate)
    ranks.launch(3, gather_metrics)
    ranks.launch(4, share_batches_within_a_replica)


@pytest.mark.cluster
def test_accumulation_metrics_and_replicas_are_those_of_a_prepared_dataloader(tmp_path):
    ranks.run_apart(as_a_prepared_dataloader, tmp_path)
