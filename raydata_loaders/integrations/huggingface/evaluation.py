"""Gathering an evaluation over ranks whose batches differ in rows, and may be fillers or copies."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply

from raydata_loaders.errors import LoaderError
from raydata_loaders.integrations.huggingface.feed import Feed
from raydata_loaders.integrations.huggingface.inputs import Inputs
from raydata_loaders.loader import Loader, maker_of
from raydata_loaders.runtime.accelerate import gather_rows


def plain(loader: Loader, train: Any) -> Loader:
    """`loader` as it is evaluated: unshuffled, whole, at the top of epoch 0 and with no augmentation."""
    if isinstance(train, Loader):
        _refuse_other_ids(maker_of(train).batches.id_tables(), maker_of(loader).batches.id_tables())
    return Loader(maker_of(loader).without_augmentation()).with_options(shuffle=False, drop_last=False)


def _refuse_other_ids(trained: Mapping[str, Sequence[str]], tables: Mapping[str, Sequence[str]]) -> None:
    for what in sorted(tables.keys() & trained.keys()):
        if what == "speakers" and len(tables) > 1:  # Beside transcripts or classes, held-out speakers are the rule.
            continue
        if list(tables[what]) != list(trained[what][: len(tables[what])]):
            raise LoaderError(
                f"The loaders for training and evaluation number their {what} differently, so the model would be "
                "scored on ids that mean something else. Give both the same tokenizer=, vocab=, labels= or speakers=, "
                "or split one loader."
            )


class Evaluation:
    """One pass over a feed. The Trainer's loop iterates over it, and calls `step` and `gather` for each batch."""

    def __init__(self, feed: Feed, accelerator: Accelerator, only_finite: bool) -> None:
        """With `only_finite`, a batch whose loss is NaN or infinite stays out of the mean."""
        self._feed = feed
        self._accelerator = accelerator
        self._only_finite = only_finite
        ranks = accelerator.gather(torch.tensor([feed.rank], device=accelerator.device)).tolist()
        self._speaks = ranks.index(feed.rank) == accelerator.process_index  # for all that have the same batches
        self._sums = torch.zeros(2, dtype=torch.float64)  # of losses times counts, and of counts
        self._ids: list[np.ndarray] = []
        self._rows, self._loss_is_next, self._flat = 0, False, False
        self.dataset = range(feed.loader.num_samples)  # The Trainer reports its length.

    def __len__(self) -> int:
        return len(self._feed)

    def __iter__(self) -> Iterator[Inputs]:
        for inputs in self._feed:
            self._rows = len(inputs.ids)
            self._flat = inputs.flat
            self._ids.append(self.gather(inputs.ids).cpu().numpy())
            yield inputs

    def step(self, prediction_step: Callable[..., Any], model: Any, inputs: Inputs, *args: Any, **kwargs: Any) -> Any:
        """Around the Trainer's `prediction_step`, or a subclass's. Rows that it flattens come back as rows."""
        arguments = copy.copy(inputs)
        arguments.update(self._feed.laid_out(inputs))
        loss, *results = prediction_step(model, arguments, *args, **kwargs)
        if self._feed.flattens:
            shape = inputs["input_ids"].shape
            results = recursively_apply(
                lambda flat: flat.reshape(*shape, *flat.shape[2:]),
                results,
                test_type=lambda flat: torch.is_tensor(flat) and flat.shape[:2] == (1, shape.numel()),
            )
        self._loss_is_next = loss is not None
        if loss is not None and inputs.count and (loss.isfinite() or not self._only_finite):
            self._sums += torch.tensor([loss.item() * inputs.count, inputs.count], dtype=torch.float64)
        return loss, *results

    def gather(self, results: Any) -> Any:
        """The valid rows of all ranks, from a tensor or a nest of them."""
        if self._loss_is_next:  # It comes first, repeated for a full batch of the Trainer's own batch size.
            results, self._loss_is_next = results[:1].expand(1 if self._flat else self._rows), False
        return recursively_apply(self._gather, results)

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(tensor)[: None if self._speaks and self._rows else 0]
        return gather_rows(self._accelerator, rows)

    def mean_loss(self) -> float:
        """Over all rows, or the labels of packed ones. Ranks with the same batches add to both sums alike."""
        sums = self._accelerator.gather(self._sums.float().to(self._accelerator.device)[None]).sum(0)
        return (sums[0] / sums[1]).item()

    @property
    def num_samples(self) -> int:
        return sum(map(len, self._ids))

    def row_ids(self) -> np.ndarray | None:
        """The id of each gathered row, unless a row holds several samples."""
        return None if self._flat else np.concatenate(self._ids)
