"""What a loader does under PyTorch Lightning: its rank, its passes that are not training, and its checkpoints.

On a resume, Lightning would go by the steps that the saved run had counted. That count is wrong on another world size
or at another batch size, and ends the epoch early or late. So the loader's position decides, and Lightning's counters
are set from it. Lightning hands a loader no reference to itself, and a callback could be forgotten, so its loops are
taken from the call stack. Their counters are not public API. They are those of Lightning 2.5 and later, and an earlier
one resumes by its own count.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sized
from types import FrameType
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOOPS = ("loops.fit_loop", "loops.evaluation_loop", "loops.prediction_loop")


def _nearest(modules: tuple[str, ...], function: str | None = None) -> Any:
    """The `self` of the innermost running method of these Lightning modules."""
    names = {f"{package}.{module}" for package in _PACKAGES if package in sys.modules for module in modules}
    frame: FrameType | None = sys._getframe(1) if names else None
    while frame:
        if frame.f_globals.get("__name__") in names and function in (None, frame.f_code.co_name):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def data_parallel_rank() -> tuple[int, int] | None:
    """The rank and world size that the running strategy gives a sampler. Model-parallel ranks share theirs."""
    trainer = _nearest(("trainer.trainer",), "_run")
    place = trainer and trainer.distributed_sampler_kwargs
    return (place["rank"], place["num_replicas"]) if place else None


def calling_loop(caller: FrameType) -> Any:
    """The fit, evaluation or prediction loop, if `caller` is Lightning's own code and not a user's hook."""
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    return _nearest(_LOOPS) if package in ("lightning", "lightning_fabric", "pytorch_lightning") else None


def _is_fit(loop: Any) -> bool:
    return hasattr(loop, "epoch_loop")


def _can_resume(loop: Any) -> bool:
    return hasattr(loop, "restarted_mid_epoch")


def repeats_one_pass(loop: Any) -> bool:
    """Whether each pass of `loop` is to have the same batches, as all do but those of ordinary training."""
    return not _is_fit(loop) or loop.trainer.overfit_batches > 0


def log_exactly(loop: Any) -> None:
    """Make the means and sums of `self.log` those over the samples, though the ranks' numbers of rows differ."""
    results = (loop.epoch_loop if _is_fit(loop) else loop)._results
    if results is not None and loop.trainer.world_size > 1:
        results.update_metrics = functools.partial(_update_metrics, results)


def _update_metrics(results: Any, key: str, value: Any, rows: int) -> None:
    metric = results[key]
    valid = results.batch.get("valid") if isinstance(results.batch, dict) else None
    if metric.is_tensor and getattr(valid, "shape", None) == (1,) and not valid:  # a filler
        rows = 0
        value = value.nan_to_num(0, 0, 0) * (not metric.meta.is_sum_reduction)
    # Lightning averages the ranks' counts in their own type, so whole numbers would be rounded down.
    type(results).update_metrics(results, key, value, float(rows))


# Saving


def batches_not_trained(loop: Any) -> int:
    """The last batches that it fetched, and that have not changed the weights. A checkpoint has no gradients."""
    fetcher: Any = loop._data_fetcher if _is_fit(loop) else None
    if not hasattr(fetcher, "prefetch_batches"):  # Or else `training_step` fetches as many as it likes.
        return 0
    batches = loop.epoch_loop.batch_progress
    trained = batches.current.processed
    if not (batches.is_last_batch and trained == fetcher.fetched):
        trained -= trained % loop.trainer.accumulate_grad_batches
    return max(fetcher.fetched - trained, 0)


# Resuming


def watch_for_checkpoint(loop: Any) -> None:
    """Mend the loop's counters as soon as it has those of a checkpoint, since it reads them before any `set_epoch`."""
    if _can_resume(loop):
        _reopen_epoch(loop)
        # `estimated_stepping_batches` makes Lightning set up the data before it loads the checkpoint.
        loop.load_state_dict = functools.partial(_load_counters, loop)


def _load_counters(loop: Any, *args: Any, **kwargs: Any) -> None:
    type(loop).load_state_dict(loop, *args, **kwargs)
    _reopen_epoch(loop)


def _reopen_epoch(loop: Any) -> None:
    """Lightning counts a step that raised as taken, and an epoch that was stopped, as by `max_time`, as over."""
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    epoch = epochs.current.started - 1
    states = [state for state in loop._combined_loader_states_to_load if isinstance(state, dict)]
    if not any(state.get("epoch") == epoch for state in states):
        return
    if batches.current.ready > batches.current.processed:
        batches.is_last_batch = False
        for counted in (batches.total, batches.current):
            counted.ready = counted.started = counted.completed = counted.processed
    elif not batches.is_last_batch and epochs.current.processed > epoch:
        for counted in (epochs.total, epochs.current):
            counted.processed = counted.completed = epoch
        loop.restarting = True


def begin_epoch(loop: Any, loader: Any, epoch: int) -> None:
    """Do the work of `set_epoch` for Lightning."""
    if repeats_one_pass(loop):
        if hasattr(loop, "batch_progress"):  # A validation that a checkpoint cut short is made again in full.
            loop.batch_progress.reset_on_run()
    elif _can_resume(loop) and loop.restarting:
        _resume(loop, loader)
    elif loop.restarting:
        loader.set_epoch(epoch)
    else:
        _go_to_top(loader, epoch)


def _go_to_top(loader: Any, epoch: int) -> None:
    loader.set_epoch(loader.epoch + 1)  # or else the next line would leave it inside the current epoch
    loader.set_epoch(epoch)


def _resume(loop: Any, loader: Any) -> None:
    """Make Lightning take just the steps that are left of the epoch."""
    # Lightning never loads the state if `estimated_stepping_batches` made it set up the data early.
    loop._load_combined_loader_states()
    epochs, batches, limit = loop.epoch_progress, loop.epoch_loop.batch_progress, loop.max_batches
    epoch = epochs.current.processed
    if not _sets_the_pace(loader, loop._combined_loader):
        return _follow(loop, loader, epoch)
    if batches.is_last_batch and epoch < epochs.current.started:  # Only validation and the epoch's end are left.
        loop._data_fetcher.done = True
        return _count(batches, limit)

    state = loader.state_dict()
    begun = bool(state["batches"] or state["samples"]) and not batches.is_last_batch and loader.epoch == epoch
    loader.set_epoch(epoch)
    for counted in (epochs.total, epochs.current):
        counted.ready = counted.started = epoch + begun
        counted.processed = counted.completed = epoch
    loop._restart_stage = "restarted_mid_epoch" if begun else "none"
    left, batches.is_last_batch = len(iter(loader)), False
    _count(batches, min(len(loader) - left, limit - 1))
    if not left:  # With drop_last, too few batches are left for this many ranks. The last one would have done this.
        loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)


def _follow(loop: Any, loader: Any, epoch: int) -> None:
    """Inside an epoch, one of several loaders stays where it was saved, which may be in a later cycle."""
    batches, combined = loop.epoch_loop.batch_progress, loop._combined_loader
    if batches.is_last_batch or not batches.current.ready:
        _go_to_top(loader, epoch)
    elif combined._mode == "max_size" and loader.epoch > epoch:  # It had run out, and this mode does not cycle.
        combined._iterator.iterators[combined.flattened.index(loader)] = iter(())


def _sets_the_pace(loader: Any, combined: Any) -> bool:
    """Whether its length is that of Lightning's epoch, when there are several training loaders."""
    lengths = [len(each) if isinstance(each, Sized) else float("inf") for each in combined.flattened]
    return len(loader) == (min if combined._mode == "min_size" else max)(lengths)


def _count(batches: Any, steps: int) -> None:
    """All four counters move alike, as their differences tell Lightning in which hook it saved."""
    batches.current.increment_by(steps - batches.current.ready)
