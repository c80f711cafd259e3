"""What a loader does under Hugging Face Accelerate, whose `prepare` passes it by.

Accelerate keeps its state for the whole process, so a loader finds it there once an `Accelerator` exists.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any

from raydata_loaders.errors import LoaderError

if TYPE_CHECKING:
    import torch


def _state(name: str) -> Any:
    kind: Any = getattr(sys.modules.get("accelerate.state"), name, None)
    return kind() if kind and kind._shared_state else None


def data_parallel_rank() -> tuple[int, int] | None:
    """The rank and world size of this process's replica, if the model is parallel. Its ranks are neighbours."""
    state = _state("AcceleratorState")
    config = getattr(state, "parallelism_config", None)
    sharing = config.tp_size * config.cp_size if config else 1
    return (state.process_index // sharing, state.num_processes // sharing) if sharing > 1 else None


class _Pass:
    """Stands in Accelerate's list of running DataLoaders."""

    end_of_dataloader = False  # `accumulate` steps the optimizer at the last batch.
    remainder = 0
    valid: torch.Tensor | None = None  # A `collate_fn` may leave it out.


def announced(batches: Generator[Any, None, None], count_steps: Callable[[], int] | None) -> Generator[Any, None, None]:
    """`batches`, as a pass that Accelerate knows of."""
    gradients = _state("GradientState")
    return batches if gradients is None else _announced(batches, count_steps, gradients)


def _announced(
    batches: Generator[Any, None, None], count_steps: Callable[[], int] | None, gradients: Any
) -> Generator[Any, None, None]:
    _let_gather_know_of_passes()
    running = _Pass()
    steps = count_steps() if count_steps else None
    if gradients.in_dataloader and steps is None:  # The pass that does end sets the pace.
        return (yield from batches)
    gradients._add_dataloader(running)
    try:
        with contextlib.closing(batches):
            for step, batch in enumerate(batches, 1):
                running.end_of_dataloader = step == steps
                running.valid = batch.get("valid") if isinstance(batch, Mapping) else None
                yield batch
    finally:
        if gradients.initialized:
            gradients._remove_dataloader(running)


@functools.cache
def _let_gather_know_of_passes() -> None:
    """`gather_for_metrics` needs as many rows on every rank, and has no hook before it gathers. So it is wrapped."""
    from accelerate import Accelerator

    stock = Accelerator.gather_for_metrics

    @functools.wraps(stock)
    def gather_for_metrics(self: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        running = self.gradient_state.active_dataloader
        if not isinstance(running, _Pass):
            return stock(self, input_data, use_gather_object)
        if running.valid is None:
            raise LoaderError('gather_for_metrics must know which rows count. Return "valid" from collate_fn.')
        return _gather_valid(self, input_data, running.valid.tolist(), use_gather_object)

    Accelerator.gather_for_metrics = gather_for_metrics


def _gather_valid(accelerator: Any, results: Any, valid: list[bool], as_objects: bool) -> Any:
    """What is not one for each row, such as a batch's loss, is left out only for a batch with no valid row."""
    import torch
    from accelerate.utils import gather_object, recursively_apply

    def kept(count: int) -> list[int]:
        return [row for row in range(count) if (valid[row] if count == len(valid) else any(valid))]

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(tensor)
        shapes = accelerator.gather(torch.tensor([rows.shape], device=rows.device))[:, 1:]
        if (shapes != shapes[0]).any():
            raise LoaderError("The ranks' rows differ in length. Pad them with pad_across_processes(dim=1) first.")
        return gather_rows(accelerator, rows[kept(len(rows))])

    try:
        recursively_apply(lambda tensor: tensor, results, error_on_other_type=True)
    except TypeError:
        as_objects = True
    if not as_objects:
        return recursively_apply(gather, results)
    return gather_object([results[row] for row in kept(len(results))] if isinstance(results, list) else results)


def gather_rows(accelerator: Any, rows: torch.Tensor) -> torch.Tensor:
    """The rows of all ranks, which may have any number of them. Shorter rows are padded with zeros."""
    import torch

    if accelerator.num_processes == 1:
        return rows
    shapes = accelerator.gather(torch.tensor([rows.shape], device=rows.device))
    padded = rows.new_zeros(shapes.amax(0).clamp(min=1).tolist())
    padded[tuple(map(slice, rows.shape))] = rows
    parts = accelerator.gather(padded).split(len(padded))
    return torch.cat([part[:count] for part, count in zip(parts, shapes[:, 0].tolist(), strict=True)])
