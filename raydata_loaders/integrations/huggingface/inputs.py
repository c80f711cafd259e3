"""From a loader's batch to a model's keyword arguments, as the stock Trainer's collators would give them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from raydata_loaders.arrays import NO_LABEL
from raydata_loaders.errors import LoaderError, first_few

# Models take these through **kwargs, so no signature names them.
_UNNAMED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "shift_labels")
_LABEL_KEYS = ("labels", "label", "label_ids")  # The first that a batch has becomes `labels`.


class Inputs(dict[str, Any]):
    """A model's keyword arguments, and what they count for."""

    ids: torch.Tensor  # of the valid rows
    count: int  # those rows, or their labels if they are packed
    flat: bool  # whether the loader joined all rows into one, as `[1, total]`
    weight: float = 1.0  # `count` over its mean on all ranks, once that is known


def _is_ours(key: str) -> bool:
    return key in ("id", "valid", "dataset") or key.endswith("_lengths")


def copied(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in arguments.items()}


def without_rows(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value[:0] if torch.is_tensor(value) else value for key, value in arguments.items()}


def _typed(key: str, value: Any) -> Any:
    """A table keeps its own types, and the layers and losses of `transformers` take int64 and float32."""
    if not torch.is_tensor(value):
        return value
    if value.dtype == torch.float64 and key.endswith(("labels", "_values", "_features", "_embeds")):
        return value.float()
    if not value.is_floating_point() and key.endswith(("labels", "_ids", "_positions")):
        return value.long()
    return value


@dataclass(frozen=True)
class Signature:
    """What a model takes. With `others` it is also given the keys that it does not name, except the loader's own.

    `decoder_inputs` makes `decoder_input_ids` of labels, for a Trainer that keeps the labels from the model.
    """

    names: Collection[str]
    others: bool
    config: Any = None
    decoder_inputs: Callable[[torch.Tensor], torch.Tensor] | None = None

    def _takes(self, key: str) -> bool:
        return key in self.names or key in _UNNAMED or (self.others and not _is_ours(key))

    def _padding(self, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The mask and the padding id that a tokenizer or a feature extractor would give rows of unequal length."""
        # Speech models with group norm were trained on zeros and no mask.
        key = "input_values" if getattr(self.config, "feat_extract_norm", None) == "layer" else "input_ids"
        if key not in batch or f"{key}_lengths" not in batch or batch[key].ndim != 2:
            return {}
        values = batch[key]
        real = torch.arange(values.shape[1], device=values.device) < batch[f"{key}_lengths"][:, None]
        found = {}
        # A mask would hide the bounds of documents that positions mark.
        if "attention_mask" in self.names and not batch.keys() & {"attention_mask", "position_ids"}:
            found["attention_mask"] = real.long()
        pad = getattr(self.config, "pad_token_id", None)
        if key == "input_ids" and isinstance(pad, int) and pad > 0:  # Decoders that classify look for it.
            found[key] = values.where(real, pad)
        return found

    def arguments(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        labels = [batch[key] for key in _LABEL_KEYS if key in batch]
        named = {key: value for key, value in batch.items() if key not in _LABEL_KEYS}
        named |= {"labels": labels[0]} if labels else {}
        named = {key: _typed(key, value) for key, value in named.items()}
        named |= self._padding(named)
        if self.decoder_inputs and labels and "decoder_input_ids" not in named:
            named["decoder_input_ids"] = self.decoder_inputs(named["labels"])
        arguments = {key: value for key, value in named.items() if self._takes(key)}
        if not arguments.keys() - {"labels"}:
            raise LoaderError(
                f"The model takes none of the batch's keys {first_few(list(batch))} as its input. Rename them with "
                f"map_batches to what its forward takes: {first_few(list(self.names))}."
            )
        if "position_ids" in arguments and "use_cache" in self.names:
            arguments["use_cache"] = False  # With a cache, packed documents attend to each other.
        return arguments

    def inputs(self, batch: Mapping[str, Any], packed: bool) -> Inputs:
        """Rows that are not valid are taken out. A batch with no valid row stays whole, as every rank must step."""
        inputs = Inputs(self.arguments(batch))
        valid = batch["valid"]
        inputs.ids = batch["id"][valid]
        inputs.count = len(inputs.ids)
        inputs.flat = "cu_seq_lens_q" in batch
        # In the flat form, the labels of rows that are not valid are ignored already.
        if 0 < inputs.count < len(valid) and not inputs.flat:
            for key, value in inputs.items():
                if torch.is_tensor(value) and value.shape[:1] == valid.shape:
                    inputs[key] = value[valid]
        if packed and inputs.count and "labels" in inputs:
            inputs.count = int(inputs["labels"][..., 1:].ne(NO_LABEL).sum())
        return inputs
