"""The Trainer: where its loop stands in a loader's stream, and what each batch weighs."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, EvalLoopOutput

from raydata_loaders.arrays import NO_LABEL
from raydata_loaders.errors import LoaderError
from raydata_loaders.integrations.huggingface.evaluation import Evaluation, plain
from raydata_loaders.integrations.huggingface.feed import Feed
from raydata_loaders.integrations.huggingface.inputs import Inputs, Signature, without_rows
from raydata_loaders.loader import Loader

_STATE_NAME = "loader_state.json"
_PADDERS = (
    transformers.DefaultDataCollator,
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
)


def _only_pads(collator: Any) -> bool:
    """Whether it does no more than a loader has done."""
    pads = type(collator) in _PADDERS and getattr(collator, "label_pad_token_id", NO_LABEL) == NO_LABEL
    return pads or collator is transformers.default_data_collator


@contextlib.contextmanager
def _setting(owner: Any, **values: Any) -> Iterator[None]:
    """Give `owner` these attributes for a while."""
    before = {name: vars(owner)[name] for name in values.keys() & vars(owner).keys()}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that also takes loaders as its datasets, and resumes them exactly.

        trainer = Trainer(model, TrainingArguments("out"), train_dataset=train, eval_dataset=valid)
        trainer.train(resume_from_checkpoint=True)

    The loader's batch size holds, not that of the arguments. Losses and updates are the stock Trainer's on the valid
    rows, and packed documents stay apart or it refuses. `predicted_ids` has the id of each row that `predict` gave.
    """

    predicted_ids: np.ndarray | None = None
    _feed: Feed | None = None
    _strict = True
    _first_step = 0  # `global_step` when this run began
    _before_fetch: tuple[int, dict[str, Any]] | None = None  # `global_step`, and the loader's state at that step

    def _feed_of(self, loader: Loader) -> Feed:
        if self.get_sp_size() > 1:
            raise LoaderError("DeepSpeed's sequence parallelism deals out batches itself. Use cp_size, not sp_size.")
        if not _only_pads(self.data_collator):
            raise LoaderError(
                "data_collator would not be used, as a loader's batches are finished. Do its work in "
                "loader.map_batches, as transforms.MaskTokens does for masking, and leave it out."
            )
        self._set_signature_columns_if_needed()
        keeps_labels = self.label_smoother is not None or self.compute_loss_func is not None
        signature = Signature(
            self._signature_columns or (),
            not self.args.remove_unused_columns,
            getattr(self.model, "config", None),
            getattr(self.model, "prepare_decoder_input_ids_from_labels", None) if keeps_labels else None,
        )
        return Feed(loader, signature, self)

    # The position

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        *,
        strict: bool = True,
    ) -> Any:
        """As in `transformers`. `strict` is passed to the loader's `load_state_dict` on a resume."""
        self._strict = strict
        return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._feed, self._before_fetch = None, None
        if isinstance(loader := self.train_dataset, Loader):
            if self.args.auto_find_batch_size:
                raise LoaderError("auto_find_batch_size cannot change a loader. Set the loader's batch_size instead.")
            self._first_step = self._seek(loader, kwargs.get("resume_from_checkpoint"))
            sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled or self.is_distributed_loading_by_transformers
            if self.accelerator.num_processes > 1 and self.model_wrapped is self.model and not sharded:
                # An earlier evaluation sets this. Accelerate would then leave out DDP, and each rank train alone.
                vars(self.model).pop("_is_accelerate_prepared", None)
        return super()._inner_training_loop(*args, **kwargs)

    def _seek(self, loader: Loader, checkpoint: str | None) -> int:
        """Move the loader to where training begins, and return `global_step` there."""
        saved = transformers.TrainerState()
        if checkpoint is not None:
            saved = saved.load_from_json(str(Path(checkpoint, TRAINER_STATE_NAME)))
        if checkpoint is None or self.args.ignore_data_skip:
            loader.set_epoch(loader.epoch + 1)  # or else the next line would leave it inside the current epoch
            loader.set_epoch(int(saved.epoch or 0))
        elif (path := Path(checkpoint, _STATE_NAME)).exists():
            loader.load_state_dict(json.loads(path.read_text()), strict=self._strict)
        else:
            raise LoaderError(
                f"{path} is missing, so the checkpoint is not from a run on a loader. Set ignore_data_skip=True to go "
                "on from the top of its epoch."
            )
        return saved.global_step

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._feed is not None and self.args.should_save:
            # A checkpoint on SIGTERM comes after a step's batches were fetched, and before they changed the weights.
            step, state = self._before_fetch or (None, None)
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            state = state if step == self.state.global_step else self._feed.loader.state_dict()
            (folder / _STATE_NAME).write_text(json.dumps(state))
        super()._save_checkpoint(model, trial)

    def _updates_done(self, feed: Feed) -> int:
        """The optimizer steps of the current epoch that are behind, had they all been at the present sizes."""
        accumulation = self.args.gradient_accumulation_steps
        return math.ceil(len(feed) / accumulation) - math.ceil(feed.steps_left() / accumulation)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """After a change of the global batch, `global_step` no longer says how many epochs are behind."""
        values = super().set_initial_training_values(args, dataloader)
        if (feed := self._feed) is None:
            return values
        epochs, per_epoch, *others, max_steps = values
        ahead = self._first_step - feed.loader.epoch * per_epoch - self._updates_done(feed)
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - ahead) / per_epoch)
        else:
            max_steps += ahead
        return epochs if max_steps > self._first_step else feed.loader.epoch, per_epoch, *others, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        trained = super()._init_training_state(*args, **kwargs)
        if (feed := self._feed) is None:
            return trained
        return feed.loader.epoch, self._updates_done(feed) * self.args.gradient_accumulation_steps

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if (feed := self._feed) is not None:
            feed.loader.set_epoch(kwargs["epoch"])
            # Accumulation starts afresh where the loader stands, so the short last step may have moved.
            behind = self._updates_done(feed) * self.args.gradient_accumulation_steps
            kwargs["steps_in_epoch"] = behind + feed.steps_left()
        super()._run_epoch(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        self._feed = self._feed_of(self.train_dataset)
        return self._feed

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self._feed is not None else super().get_resumed_dataloader(dataloader, num_batches)

    def num_examples(self, dataloader: Any) -> int:
        return dataloader.loader.num_samples if isinstance(dataloader, Feed) else super().num_examples(dataloader)

    def get_total_train_batch_size(self, args: Any) -> int:
        if (feed := self._feed) is None:
            return super().get_total_train_batch_size(args)
        rows = feed.loader.batch_size or math.ceil(feed.loader.num_samples / len(feed) / feed.world_size)
        return rows * feed.world_size * args.gradient_accumulation_steps

    # The loss

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        if self._feed is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        self._before_fetch = self.state.global_step, self._feed.loader.state_dict()
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        counts = self.accelerator.gather(torch.tensor([[inputs.count for inputs in batches]], device=device))
        for inputs, total in zip(batches, counts.sum(0).tolist(), strict=True):
            inputs.weight = inputs.count * len(counts) / max(total, 1)
        items = self._get_num_items_in_batch(
            [each if len(each.ids) else without_rows(each) for each in batches], device
        )
        return batches, items.where(items > 0, 1) if torch.is_tensor(items) else items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if self._feed is None:
            return super().training_step(model, inputs, num_items_in_batch)
        if not isinstance(inputs, Inputs):
            raise LoaderError(
                "training_step got a copy of its inputs, which has lost their weight. Change them in place."
            )
        # The Trainer divides by this only where a loss is its own batch's mean. Ranks may have unequal shares.
        divisor = self.current_gradient_accumulation_steps / inputs.weight if inputs.weight else math.inf
        scaled = self.loss_is_scaled_for_ga if inputs.weight else False
        with _setting(self, current_gradient_accumulation_steps=divisor, loss_is_scaled_for_ga=scaled):
            loss = super().training_step(model, self._feed.arguments_to_train_on(inputs), num_items_in_batch)
        if not len(inputs.ids):  # The Trainer goes on to count their tokens.
            inputs.update(without_rows(inputs))
        return loss

    # Evaluation and prediction

    def _evaluation_of(self, loader: Loader) -> Evaluation:
        feed = self._feed_of(plain(loader, self.train_dataset))
        return Evaluation(feed, self.accelerator, self.args.logging_nan_inf_filter)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own: Any = self.eval_dataset
        chosen = own[eval_dataset] if isinstance(eval_dataset, str) else own if eval_dataset is None else eval_dataset
        return self._evaluation_of(chosen) if isinstance(chosen, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._evaluation_of(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def _items_of_this_rank(self, count: Callable[..., Any], *args: Any) -> Any:
        """The Trainer divides its `count` by the ranks that share a batch, as if it had summed over all."""
        items = count(*args)
        return None if items is None else items * self.get_tp_size()

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(*arguments)
        # Each rank's loss is that of its own batch, so the mean is the same on any number of them.
        averages = self.args.average_tokens_across_devices and self.args.world_size == 1
        methods = {
            "gather_function": dataloader.gather,
            "prediction_step": functools.partial(dataloader.step, self.prediction_step),
            "_get_num_items_in_batch": functools.partial(self._items_of_this_rank, self._get_num_items_in_batch),
        }
        with _setting(self, **methods), _setting(self.args, average_tokens_across_devices=averages):
            output = super().evaluation_loop(*arguments)
        if output.metrics and f"{metric_key_prefix}_loss" in output.metrics:
            output.metrics[f"{metric_key_prefix}_loss"] = dataloader.mean_loss()
        output = output._replace(num_samples=dataloader.num_samples)
        return self._in_order(output, dataloader.row_ids()) if description == "Prediction" else output

    def _in_order(self, output: EvalLoopOutput, ids: np.ndarray | None) -> EvalLoopOutput:
        """By id, as buckets and ranks give rows in another order."""
        self.predicted_ids = ids
        if ids is None or not self.args.eval_do_concat_batches:
            return output
        order = np.argsort(ids, kind="stable")
        self.predicted_ids = ids[order]
        predictions, labels = recursively_apply(
            lambda rows: rows[order],
            (output.predictions, output.label_ids),
            test_type=lambda rows: isinstance(rows, np.ndarray) and len(rows) == len(order),
        )
        return output._replace(predictions=predictions, label_ids=labels)
