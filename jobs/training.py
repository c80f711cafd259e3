"""What the training jobs share: a DDP loop with checkpoints, and exact validation.

The workers get their data from the trainer's `datasets=`. `rl.DataConfig` gives them the same kind of shard for a Ray
Dataset and for a Loader, so one loop serves both.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch import nn

import raydata_loaders as rl
from jobs import checkpoints, flags, paths

# A model maps a batch to per-row values `[B]`: a "loss", and any other metrics. If it has a method `summarise`, that
# turns their means over the validation data into what is reported.
MakeModel = Callable[[], nn.Module]
# From the keywords that all `read_*` functions share to the Dataset to train on.
MakeDataset = Callable[..., "ray.data.Dataset"]

_SPLIT_SEEDS = 200
# The numbers among the flags that have no say in the model's shape or in the samples.
_FREE_FLAGS = ("workers", "actors", "epochs", "checkpoint_every", "max_failures", "split_seed")


def say(line: str) -> None:
    """Ray Train would show a worker's `print` twice."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


@dataclass(frozen=True)
class HoldOut:
    """A `share` of the samples, or of the groups `by`, to validate on.

    If the training loader augments its samples, `plain` is one over the same samples that does not.
    """

    share: float
    by: str | None = None
    plain: rl.Loader | None = None

    def split(
        self, loader: rl.Loader, args: argparse.Namespace, saved: checkpoints.Saved, dataset: str = ""
    ) -> tuple[rl.Loader, rl.Loader | None]:
        """A resumed run keeps the split that it began with, or held-out samples would be trained on.

        `dataset` is the loader's name, if it goes into a mixture.
        """
        how = saved.split(dataset) if saved.parts else self._choose(loader, args)
        if how is None:
            say("This run began with none of its data held out, so it is not validated.")
            return loader, None
        if args.split_seed not in (None, how["seed"]):
            raise rl.LoaderError(f"This run began with --split-seed {how['seed']}. Keep it, or pass another --name.")
        train, valid = loader.split(self._sizes, **how)
        say(f"held out: {valid.num_samples:,} samples, by {how['by'] or 'sample'}, with --split-seed {how['seed']}")
        return train, valid if self.plain is None else self.plain.split(self._sizes, **how)[1]

    @property
    def _sizes(self) -> list[float]:
        return [round(1 - self.share, 9), self.share]

    def _choose(self, loader: rl.Loader, args: argparse.Namespace) -> dict[str, Any]:
        """Among a few groups a stable split may leave a part empty, so the first seed that does not is taken."""
        for seed in range(_SPLIT_SEEDS) if args.split_seed is None else [args.split_seed]:
            with contextlib.suppress(rl.LoaderError):
                loader.split(self._sizes, by=self.by, seed=seed)
                return {"by": self.by, "seed": seed}
        if args.split_seed is not None:
            raise rl.LoaderError(f"--split-seed {args.split_seed} leaves a part of the split empty. Leave it out.")
        loader.split(self._sizes, by=self.by, stable=False)  # This says why no split can be made.
        raise rl.LoaderError("The data is too little to hold some out. Add more, or pass another --split-seed.")


def loading(loader: rl.Loader) -> str:
    """Whether loading is the bottleneck."""
    stats = loader.stats()
    if stats["cpus_needed"] is None:
        return "loading: too few steps to tell"
    return (
        f"loading: waited {stats['wait_share']:.1%} of the time; a batch takes {stats['cpu_seconds_per_batch']:.2g} "
        f"CPU seconds, and {stats['cpus_needed']:.2g} CPUs keep all workers fed"
    )


def _sums(values: Mapping[str, torch.Tensor], valid: torch.Tensor) -> torch.Tensor:
    """Over all ranks: the number of valid rows, and then the sum of each value over them."""
    sums = torch.stack([valid.sum(), *(value.detach()[valid].double().sum() for value in values.values())])
    dist.all_reduce(sums)
    return sums


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """One update on the mean loss of all ranks' valid rows. Returns their number and their summed loss."""
    losses, valid = model(batch)["loss"], batch["valid"]
    optimizer.zero_grad()
    rl.valid_mean(losses, valid).backward()
    optimizer.step()
    return _sums({"loss": losses}, valid).cpu()


@torch.no_grad()
def evaluate(model: nn.Module, loader: rl.Loader) -> dict[str, float]:
    """Each metric's mean over every sample exactly once, whatever the number of ranks."""
    model.eval()
    total: Any = 0
    for batch in loader.iter_torch_batches(epoch=0):  # Epoch 0 each time, for the same crops and cuts.
        values = model(batch)
        total = total + _sums(values, batch["valid"])
    model.train()
    means = {name: float(total[at] / total[0].clamp(min=1)) for at, name in enumerate(values, 1)}
    return {"rows": int(total[0]), **getattr(model, "summarise", dict)(means)}


def _sizing(args: argparse.Namespace, route: str) -> dict[str, Any]:
    """For a shard's iterator. A Loader has its batch size already."""
    return {"batch_size": flags.loader_options(args)["batch_size"]} if route == "dataset" else {}


def _shaping_flags(args: argparse.Namespace) -> dict[str, int]:
    """Only numbers, since a path may hold a key."""
    return {name: value for name, value in vars(args).items() if type(value) is int and name not in _FREE_FLAGS}


def _restore(args: argparse.Namespace, saved: checkpoints.Saved, module: nn.Module, train: rl.Loader) -> None:
    """Load the model and the loader, or raise with the flags that are not those of the saved run."""
    try:
        train.load_state_dict(saved.parts["loader"], strict=not args.new_data)
        before, now = saved.parts["model"], module.state_dict()
        for name in {**before, **now}:
            if name not in before or name not in now or before[name].shape != now[name].shape:
                raise rl.LoaderError(
                    f"The saved model's {name} does not fit the model that these flags and this data make, and "
                    "--new-data cannot change a model's shape."
                )
        module.load_state_dict(before)
    except rl.LoaderError as error:
        began = saved.parts.get("flags", {})
        changed = [f"--{name.replace('_', '-')} {began[name]}" for name in began if began[name] != vars(args).get(name)]
        hint = f" The run began with {' '.join(changed)}." if changed else ""
        raise rl.LoaderError(f"{saved.path}: {error}{hint} For a new run, pass another --name.") from None


def _say_resumed(args: argparse.Namespace, saved: checkpoints.Saved, train: rl.Loader, rate: float) -> None:
    for path in saved.damaged:
        say(f"{path} is damaged, so the checkpoint before it is used.")
    say(f"resumed from {saved.path}: epoch {train.epoch}, batch {train.state_dict()['batches']}, --lr {rate:g}")
    if train.epoch >= args.epochs:
        say(f"The run has had its --epochs {args.epochs}. To train on, raise that.")


def _train(
    args: argparse.Namespace, make_model: MakeModel, partial: bool, validates: bool, notes: Mapping[str, Any]
) -> None:
    """`notes` go into each checkpoint as they are."""
    train: Any = ray.train.get_dataset_shard("train")
    valid: Any = ray.train.get_dataset_shard("valid") if validates else None
    torch.manual_seed(args.seed)
    module = make_model()
    model = ray.train.torch.prepare_model(module, parallel_strategy_kwargs={"find_unused_parameters": partial})
    optimizer = torch.optim.AdamW(model.parameters(), flags.LEARNING_RATE)
    args.name = ray.train.get_context().get_experiment_name()  # Ray names a run that has no name.
    saved = checkpoints.latest(args)
    if saved.parts:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # The driver has said what became of the data.
            _restore(args, saved, module, train)
        optimizer.load_state_dict(saved.parts["optimizer"])
    if args.lr is not None:
        optimizer.param_groups[0]["lr"] = args.lr
    if saved.parts and dist.get_rank() == 0:
        _say_resumed(args, saved, train, optimizer.param_groups[0]["lr"])
    del saved
    state = {"model": module, "optimizer": optimizer, "loader": train, **notes}
    for epoch in range(train.epoch, args.epochs):
        sums, began, steps = torch.zeros(2, dtype=torch.float64), time.perf_counter(), 0
        for steps, batch in enumerate(train.iter_torch_batches(**_sizing(args, notes["route"])), 1):
            sums += step(model, optimizer, batch)
            # The epoch's last step is saved below, once it has been validated.
            if steps % args.checkpoint_every == 0 and train.state_dict()["epoch"] == epoch:
                checkpoints.report({"epoch": epoch}, state)
        rate = float(sums[0]) / (time.perf_counter() - began)
        metrics = {
            "epoch": epoch,
            "steps": steps,
            "rows": int(sums[0]),
            "loss": float(sums[1] / sums[0]),
            "samples/s": rate,
        }
        if valid is not None:
            metrics |= {f"valid_{name}": value for name, value in evaluate(module, valid).items()}
        if dist.get_rank() == 0:
            say("  ".join(f"{name} {round(value, 6)}" for name, value in metrics.items()))
            say(loading(train))
        checkpoints.report(metrics, state)


def _connect(args: argparse.Namespace, resources: Mapping[str, float]) -> None:
    """Join Ray and check its size. A cluster may grow, and Ray waits for that. The embedded Ray never does."""
    embedded = rl.connect()
    for name, each in resources.items():
        needed = args.workers * each
        total = ray.cluster_resources().get(name, 0)
        if needed <= total:
            continue
        flag = "--gpu" if name == "GPU" else f"--cpus {each:g}"
        problem = f"--workers {args.workers} with {flag} needs {needed:g} {name}s, and Ray has {total:g}."
        if embedded:
            raise rl.LoaderError(f"{problem} Ask for less, or submit the job to a cluster.")
        say(f"{problem} The job waits for another node.")


def _check_storage(args: argparse.Namespace) -> None:
    try:
        paths.check_output(args.storage)
        probe = paths.join(args.storage, f".{uuid.uuid4().hex}")
        paths.write(probe, b"")
        paths.delete(probe)
    except rl.LoaderError as error:
        raise rl.LoaderError(f"--storage: {error}") from None


def launch(args: argparse.Namespace, loop: Callable[[], None], datasets: dict[str, Any]) -> ray.train.Result:
    """Run `loop` on each worker. `datasets` are Ray Datasets or Loaders."""
    _check_storage(args)
    # Small workers leave CPUs for the data tasks, even on a machine with two.
    cpus = args.cpus if args.cpus is not None else 0 if args.gpu else int(100 / max(2, args.workers)) / 100
    if cpus > 1 and cpus % 1:
        raise rl.LoaderError(f"--cpus {cpus:g}: above 1, Ray takes only whole numbers.")
    resources = {"CPU": cpus, **({"GPU": 1} if args.gpu else {})}
    _connect(args, resources)
    try:
        return ray.train.torch.TorchTrainer(
            loop,
            datasets=datasets,
            dataset_config=rl.DataConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=args.workers, use_gpu=args.gpu, resources_per_worker=resources
            ),
            run_config=ray.train.RunConfig(
                name=args.name,
                storage_path=checkpoints.storage(args),
                failure_config=ray.train.FailureConfig(max_failures=args.max_failures),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            ),
        ).fit()
    except ray.train.WorkerGroupError as failure:
        for error in failure.worker_failures.values():
            if isinstance(error, rl.LoaderError):
                raise error from None
        raise


def _route(args: argparse.Namespace, saved: checkpoints.Saved, has_dataset: bool) -> str:
    """What goes in `datasets=`. A run keeps its choice, as a loader's state need not fit the job's Dataset."""
    if saved.parts:
        route, why = saved.parts.get("route", "loader"), "the run began so"
    elif not has_dataset:
        route, why = "loader", "this job needs options that only a loader has"
    else:
        return args.route or "dataset"
    if args.route not in (None, route):
        say(f"--route {route} is used, since {why}.")
    return route


def _shuffled(args: argparse.Namespace, dataset: MakeDataset, subset: rl.Loader) -> ray.data.Dataset:
    try:
        return dataset(**{"subset": subset, "shuffle": True, "seed": args.seed, **flags.reading_options(args)})
    except TypeError as error:
        if not args.set:
            raise
        raise rl.LoaderError(f"--set: {error} For a keyword that only a loader has, pass --route loader.") from None


def fit(
    args: argparse.Namespace,
    make_model: MakeModel,
    train: rl.Loader,
    valid: rl.Loader | HoldOut | None = None,
    *,
    partial: bool = False,
    dataset: MakeDataset | None = None,
    draw: Callable[[rl.Loader], rl.Loader] | None = None,
    tables: Mapping[str, Any] | None = None,
    steps: Mapping[str, Any] | None = None,
) -> ray.train.Result:
    """Train under Ray Train. `partial` says that a batch uses only some of the model's parameters.

    `train` says which samples to train on. The workers get the `dataset` of those, or with none `train` itself.
    `draw` then says how to draw from what is not held out, as by `resample` or `batch_by`.

    `tables` go into each checkpoint, so that a resumed job can give its words, classes and speakers the same ids. So do
    `steps`, the values of the flags that shape a `map_batches` step, of which a state knows nothing.
    """
    saved, steps = checkpoints.latest(args), steps or {}
    for flag, value in saved.parts.get("steps", {}).items():
        if steps.get(flag) != value:
            raise rl.LoaderError(f"{saved.path}: the run began with another {flag}. Keep it, or pass another --name.")
    if isinstance(valid, HoldOut):
        train, valid = valid.split(train, args, saved)
    train = draw(train) if draw else train
    route = _route(args, saved, dataset is not None)
    datasets: dict[str, Any] = {"train": train}
    if dataset is not None and route == "dataset":
        datasets["train"] = _shuffled(args, dataset, train)
        train = rl.dataset_loader(datasets["train"], args.batch_size)
    if valid is not None:
        datasets["valid"] = valid.with_options(shuffle=False)
    if saved.parts:
        _restore(args, saved, make_model(), train.with_options())
    del saved
    validates = valid is not None
    notes = {"route": route, "tables": tables or {}, "steps": steps, "flags": _shaping_flags(args)}
    result = launch(args, lambda: _train(args, make_model, partial, validates, notes), datasets)
    print(f"checkpoint: {result.checkpoint and result.checkpoint.path}")
    return result
