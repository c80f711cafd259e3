import contextlib
import itertools

import lightning
import pytest
import torch

import raydata_loaders as rl
from tests import inputs
from tests.integrations import ranks
from tests.streams import assert_same, ids

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.zeros(1)), [], []

    def training_step(self, batch, _):
        self.seen.append(batch["id"].tolist())
        return (self.weight * batch["target"]).sum()

    def validation_step(self, batch, _):
        self.validated += batch["id"].tolist()

    def predict_step(self, batch, _):
        return batch["id"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(folder, **options):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **options.pop("save", {}))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", callbacks=[saver], **{"max_epochs": 3} | quiet | options)


def windows(folder, batch_size, **options):
    """28 samples."""
    return rl.byte_loader(inputs.byte_files(folder / "raw"), 16, batch_size, engine="inline", **options)


def order(loader, epochs=3):
    return [sample for epoch in range(epochs) for sample in ids(loader.with_options().iter_torch_batches(epoch=epoch))]


def flat(batches):
    return [sample for batch in batches for sample in batch]


@pytest.mark.parametrize("save", [{"every_n_train_steps": 1}, {}])
@pytest.mark.parametrize("limit", [7, 3])
def test_epochs_reshuffle_and_every_checkpoint_resumes_at_the_right_place(limit, save, tmp_path):
    loader = rl.byte_loader(inputs.byte_files(tmp_path / "raw"), 16, 4, engine="inline")
    expected = [loader.batch(k, epoch)["id"].tolist() for epoch in range(3) for k in range(limit)]
    trainer(tmp_path, limit_train_batches=limit, save=save).fit(model := Recorder(), loader)
    assert model.seen == expected
    for step in range(1, 2 * limit + 1) if save else (limit, 2 * limit):
        resumed = trainer(tmp_path / "again", limit_train_batches=limit)
        resumed.fit(model := Recorder(), loader.with_options(), ckpt_path=tmp_path / f"step={step}.ckpt")
        assert model.seen == expected[step:], step


class Scheduled(Recorder):
    """It asks for the number of steps before Lightning has restored anything, as one-cycle schedules do."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


SAVES = {
    "after a step": ({"every_n_train_steps": 1}, {}),
    "after an epoch": ({"save_on_train_epoch_end": True}, {}),
    "after validation": ({"save_on_train_epoch_end": False}, {}),
    "after validation inside an epoch": ({"save_on_train_epoch_end": False}, {"val_check_interval": 0.5}),
}


@pytest.mark.parametrize("limits", [{}, {"max_steps": 1000}], ids=["epochs", "steps"])
@pytest.mark.parametrize("when", SAVES)
def test_every_checkpoint_resumes_at_other_batch_sizes_with_each_sample_once(when, limits, tmp_path):
    save, options = SAVES[when]
    options = options | limits | {"num_sanity_val_steps": 0}
    loader = windows(tmp_path, 7)
    valid = loader.with_options(batch_size=28)
    trainer(tmp_path, save=save, **options).fit(Scheduled(), loader, valid)
    checkpoints = {int(path.stem[5:]): path for path in tmp_path.glob("*.ckpt")}
    assert len(checkpoints) >= 3
    for step in checkpoints.keys() & {1, 2, 3, 4, 6}:
        for batch_size in (3, 10):
            resumed = trainer(tmp_path / "again", **options)
            resumed.fit(
                model := Scheduled(), loader.with_options(batch_size=batch_size), valid, ckpt_path=checkpoints[step]
            )
            assert flat(model.seen) == order(loader)[7 * step :], (step, batch_size)
            assert resumed.optimizers[0].param_groups[0]["lr"] == 0.1 / 8 and resumed.current_epoch == 3


def test_a_run_that_is_resumed_again_and_again_loses_and_repeats_nothing(tmp_path):
    loader, seen, path = windows(tmp_path, 4), [], None
    for run, (batch_size, steps) in enumerate([(4, 7), (5, 2), (9, 2), (3, 1), (14, 2), (2, 3)]):
        folder, step = tmp_path / str(run), steps + (int(path.stem[5:]) if path else 0)
        fitter = trainer(folder, save={"every_n_train_steps": 1}, max_epochs=4)
        fitter.fit(model := Recorder(), loader.with_options(batch_size=batch_size), ckpt_path=path)
        assert seen + flat(model.seen) == order(loader, 4), run
        seen, path = seen + flat(model.seen[:steps]), folder / f"step={step}.ckpt"


def test_a_run_that_max_steps_ended_goes_on_inside_its_epoch(tmp_path):
    loader = windows(tmp_path, 4)
    (first := trainer(tmp_path, max_steps=9)).fit(Recorder(), loader)
    first.save_checkpoint(tmp_path / "end.ckpt")
    for name in ("step=9.ckpt", "end.ckpt"):
        trainer(tmp_path / "again", max_steps=99).fit(
            model := Recorder(), loader.with_options(), None, None, tmp_path / name
        )
        assert flat(model.seen) == order(loader)[36:]


class Interrupted(Scheduled):
    """At its batch `at`, it raises or asks to stop as `max_time` does. `stepped` has what reached the weights."""

    def __init__(self, at=None, how=None):
        super().__init__()
        self.at, self.how, self.stepped = at, how, []

    def on_before_batch_transfer(self, batch, _):
        if self.training and len(self.seen) == self.at and self.how == "transfer":
            raise MemoryError
        return batch

    def training_step(self, batch, at):
        if len(self.seen) == self.at and self.how == "step":
            raise MemoryError
        self.trainer.should_stop = len(self.seen) == self.at
        return super().training_step(batch, at)

    def on_before_optimizer_step(self, _):
        self.stepped = flat(self.seen)


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("how", ["step", "transfer", "stop"])
def test_a_run_that_raised_or_was_stopped_trains_on_each_sample_once(how, accumulation, tmp_path):
    loader = windows(tmp_path, 4)
    options = {"max_epochs": 2, "accumulate_grad_batches": accumulation, "num_sanity_val_steps": 0}
    for at in (3, 4, 7, 11) if how == "transfer" else (3, 4, 6, 7, 11, 13):
        first = trainer(tmp_path / str(at), save={"save_on_exception": True, "save_last": True}, **options)
        with contextlib.suppress(MemoryError):
            first.fit(before := Interrupted(at, how), loader.with_options(), loader)
        path = tmp_path / str(at) / "last.ckpt"
        resumed = trainer(tmp_path / "again", **options)
        resumed.fit(after := Interrupted(), loader.with_options(), loader, ckpt_path=path)
        assert before.stepped + after.stepped == order(loader, 2), at
        assert resumed.optimizers[0].param_groups[0]["lr"] == 0.1 / 4, at
        assert (before.validated + after.validated)[-56:] == 2 * order(loader, 1), at


def test_a_stop_in_the_last_epoch_resumes_where_lightning_sets_up_the_data_late(tmp_path):
    class Late(Interrupted):
        configure_optimizers = Recorder.configure_optimizers

    loader = windows(tmp_path, 4)
    trainer(tmp_path, max_epochs=1).fit(Late(2, "stop"), loader)
    trainer(tmp_path / "again", max_epochs=1).fit(model := Late(), loader, ckpt_path=tmp_path / "step=3.ckpt")
    assert flat(model.seen) == order(loader, 1)[12:]


def test_a_new_run_starts_at_the_top_after_a_search_for_the_rate_or_a_break(tmp_path):
    loader, model = windows(tmp_path, 4), Recorder()
    list(itertools.islice(loader, 3))
    trainer(tmp_path, max_epochs=1).fit(model, loader)
    assert flat(model.seen) == order(loader, 1)
    fitter, model = trainer(tmp_path, max_epochs=2, default_root_dir=tmp_path), Recorder()
    lightning.pytorch.tuner.Tuner(fitter).lr_find(model, loader, num_training=4, update_attr=False)
    model.seen.clear()
    fitter.fit(model, loader)
    assert flat(model.seen) == order(loader, 2)


@pytest.mark.parametrize("shuffle", [True, False])
def test_every_validation_has_the_same_crops_and_leaves_training_alone(shuffle, tmp_path):
    class Keeper(Recorder):
        def validation_step(self, batch, _):
            self.validated.append(batch)

    loader = windows(tmp_path, 7, shuffle=shuffle)
    trainer(tmp_path, val_check_interval=2, limit_val_batches=3).fit(model := Keeper(), loader, loader)
    first = [loader.batch(k) for k in range(3)]
    assert_same(model.validated, first[:2] + 6 * first)
    assert flat(model.seen) == order(loader)


def test_overfit_batches_are_the_same_in_every_epoch(tmp_path):
    loader = windows(tmp_path, 4)
    trainer(tmp_path, overfit_batches=2).fit(model := Recorder(), loader)
    assert flat(model.seen) == 3 * order(loader)[:8]


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_each_of_several_loaders_resumes_where_it_stood(mode, tmp_path):
    class Two(Recorder):
        def training_step(self, batch, _):
            self.seen.append([each and each["id"].tolist() for each in batch])
            return self.weight.sum()

    loader = windows(tmp_path, 4)

    def loaders():
        both = [loader.with_options(batch_size=10), loader.with_options()]
        return lightning.pytorch.utilities.CombinedLoader(both, mode)

    trainer(tmp_path, save={"every_n_train_steps": 1}).fit(whole := Two(), loaders())
    for step in range(1, 9):
        trainer(tmp_path / "again").fit(model := Two(), loaders(), ckpt_path=tmp_path / f"step={step}.ckpt")
        assert model.seen == whole.seen[step:], step


def test_an_epoch_with_no_whole_batch_left_is_ended(tmp_path):
    loader = windows(tmp_path, 4, drop_last=True)
    trainer(tmp_path, save={"every_n_train_steps": 6}).fit(Scheduled(), loader)
    resumed = trainer(tmp_path / "again")
    resumed.fit(model := Scheduled(), loader.with_options(batch_size=7), ckpt_path=tmp_path / "step=6.ckpt")
    assert flat(model.seen) == order(loader)[28:] and resumed.optimizers[0].param_groups[0]["lr"] == 0.1 / 8


def test_the_longest_of_several_loaders_decides_what_is_left_of_the_epoch(tmp_path):
    class Two(Recorder):
        def training_step(self, batch, at):
            return super().training_step(batch["long"], at)

    long = windows(tmp_path, 4)
    short = long.with_options(batch_size=14)
    trainer(tmp_path, save={"every_n_train_steps": 5}).fit(Two(), {"short": short, "long": long})
    loaders = {"short": short.with_options(), "long": long.with_options(batch_size=3)}
    trainer(tmp_path / "again").fit(model := Two(), loaders, ckpt_path=tmp_path / "step=5.ckpt")
    assert flat(model.seen) == order(long)[20:]


def test_the_length_is_known_before_lightning_has_given_out_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert len(windows(tmp_path, 4)) == 3


def test_training_validation_and_prediction_on_ray(ray_cluster, tmp_path):
    train, valid = rl.byte_loader(inputs.byte_files(tmp_path / "raw"), 16, 4).split([20, 8])
    fitter = trainer(tmp_path, num_sanity_val_steps=0)
    fitter.fit(model := Recorder(), train, valid)
    assert model.seen == [train.batch(k, epoch)["id"].tolist() for epoch in range(3) for k in range(5)]
    assert sorted(model.validated) == sorted(3 * torch.cat(fitter.predict(model, valid)).tolist())


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(16, dtype=torch.float64))

    def training_step(self, batch, _):
        return rl.valid_mean(((batch["source"] - 0.55).double() @ self.weight - batch["id"] % 5) ** 2, batch["valid"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def resume_in_forked_ranks(folder):
    """In a process of its own, which has Ray before Lightning forks it. 49 samples leave fillers in the last step."""
    loader = rl.byte_loader(inputs.byte_files(folder / "raw", [16 * 49]), 16, 12)
    assert len(loader) == 5 and len(list(loader.with_options())) == 5
    forked = {"strategy": "ddp_notebook", "save": {"every_n_train_steps": 1}}
    trainer(folder / "one").fit(alone := Regression(), loader.with_options())
    trainer(folder / "two", devices=2, **forked).fit(two := Regression(), loader.with_options(batch_size=6))
    assert alone.weight.abs().min() > 1e-4
    torch.testing.assert_close(two.weight, alone.weight)
    path = folder / "two" / "step=7.ckpt"
    trainer(folder, devices=3, **forked).fit(three := Regression(), loader.with_options(batch_size=4), ckpt_path=path)
    torch.testing.assert_close(three.weight, alone.weight)
    # At the same batch size, the 5 batches that are left of the second epoch take two steps.
    resumed = trainer(folder / "wide", devices=3, max_epochs=2, **forked)
    resumed.fit(Regression(), loader.with_options(batch_size=6), ckpt_path=path)
    assert {path.name for path in (folder / "wide").glob("*.ckpt")} == {"step=8.ckpt", "step=9.ckpt"}


@pytest.mark.cluster
def test_two_notebook_ranks_resumed_on_three_end_at_the_weights_of_one_process(tmp_path):
    ranks.run_apart(resume_in_forked_ranks, tmp_path)


class Mean(lightning.LightningModule):
    def configure_model(self):
        """`ModelParallelStrategy` asks for it."""

    def validation_step(self, batch, _):
        self.log("mean", batch["x"].mean(), sync_dist=True, batch_size=len(batch["x"]))
        self.log("sum", batch["x"].sum(), sync_dist=True, reduce_fx="sum")


def validated(count, devices, strategy):
    values = [float(number**2) for number in range(count)]
    quiet = {"logger": False, "enable_progress_bar": False}
    validator = lightning.Trainer(accelerator="cpu", devices=devices, strategy=strategy, **quiet)
    logged = validator.validate(Mean(), rl.table_loader({"x": values}, 4, engine="inline"), verbose=False)[0]
    assert logged["mean"] == pytest.approx(sum(values) / count, rel=1e-6), logged
    return logged["sum"] / sum(values)


def log_the_mean(world_size):
    """With 29 or 37 samples, the last step has fillers on 7 or 3 ranks."""
    assert [validated(count, world_size, "ddp") for count in (29, 37)] == [1, 1]


def share_batches_within_a_replica():
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    assert validated(37, 2, strategy) == 2  # Both ranks saw every sample.


def log_at_each_world_size(_):
    for world_size in (1, 3, 7):
        ranks.launch(world_size, log_the_mean, world_size)
    ranks.launch(2, share_batches_within_a_replica)


@pytest.mark.cluster
def test_the_usual_log_gives_the_exact_mean_at_any_world_size_and_with_a_parallel_model(tmp_path):
    ranks.run_apart(log_at_each_world_size, tmp_path)
