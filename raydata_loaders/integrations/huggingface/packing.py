"""Whether a model keeps the documents of a packed row apart.

That depends on its layers, its attention backend and any hooks, and no flag tells. So the model is tried.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from transformers.trainer_utils import unwrap_peft_model

from raydata_loaders.arrays import NO_LABEL
from raydata_loaders.errors import LoaderError
from raydata_loaders.integrations.huggingface.inputs import Signature
from raydata_loaders.loader import Loader, maker_of

NO_PACKING = 'Pass packing="none" to the loader, which gives each document a row of its own'

# A trial row has four documents. Those of two tokens are the neighbours, and those of three are watched.
_POSITIONS = (0, 1, 0, 1, 2, 0, 1, 0, 1, 2)
_NEIGHBOURS = [0, 1, 5, 6]
_WATCHED = [2, 3, 4, 7, 8, 9]
# Other neighbours leave all shapes as they were, so the results are equal in any precision, and the faint leak of an
# untrained model shows. Two cases change shapes, and so the rounding. They may differ by these shares of how far a
# token's log-probabilities lie from their median.
_AMONG_EXPERTS = 0.01
_ALONE = 0.2


def flattened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Packed rows as one, with the bounds that flash attention takes. Their padding stays, as a document."""
    shape = arguments["input_ids"].shape
    flat = {
        key: value.reshape(1, -1) if torch.is_tensor(value) and value.shape == shape else value
        for key, value in arguments.items()
    }
    firsts = arguments["position_ids"] == 0
    firsts[:, 0] = True
    firsts = firsts.flatten()
    if "labels" in flat:
        flat["labels"] = flat["labels"].masked_fill(firsts, NO_LABEL)
    edges = torch.nn.functional.pad(firsts.nonzero()[:, 0], (0, 1), value=len(firsts)).int()
    longest = int(edges.diff().max())
    return flat | {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _distances(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """For each token, without the ids that a model rules out."""
    return (one - other).abs().nanmean(-1)


@dataclass(frozen=True)
class _Trial:
    """Two packed rows of a batch's `tokens`, which are ids that the model knows."""

    model: torch.nn.Module
    signature: Signature
    tokens: torch.Tensor

    @functools.cached_property
    def _rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows, and the same with other neighbours in the first."""
        known = self.tokens.unique()
        drawn = torch.randint(len(known), (2, len(_POSITIONS)), generator=torch.Generator().manual_seed(0))
        changed = drawn.clone()
        changed[0, _NEIGHBOURS] += 1
        return known[drawn], known[changed % len(known)]

    def _scores(self, ids: torch.Tensor, packed: bool = True, flat: bool = False) -> torch.Tensor:
        """Log-probabilities, `[*ids.shape, vocabulary]`."""
        batch = {"input_ids": ids, "labels": ids}
        if packed:
            batch["position_ids"] = ids.new_tensor([_POSITIONS] * len(ids))
        batch = flattened(batch) if flat else batch
        with _evaluating(self.model):
            outputs = self.model(**self.signature.arguments(batch))
        if isinstance(outputs, tuple):
            outputs = next((each for each in outputs if getattr(each, "ndim", 0) == 3), None)
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        if not torch.is_tensor(logits) or logits.ndim != 3:
            raise LoaderError(
                f"{type(self.model).__name__} returns no `logits` for each token, so it cannot be shown to keep "
                f"packed documents apart. {NO_PACKING}, or return them."
            )
        logits = logits[:, -batch["input_ids"].shape[1] :]  # Prompt tuning puts tokens in front.
        return logits.float().log_softmax(-1).reshape(*ids.shape, -1)

    @functools.cached_property
    def _in_rows(self) -> list[torch.Tensor]:
        return [self._scores(ids)[:, _WATCHED] for ids in self._rows]

    @functools.cached_property
    def _alone(self) -> torch.Tensor:
        watched = self._rows[0][:, _WATCHED]
        return self._scores(watched.reshape(-1, 3), packed=False).reshape(*watched.shape, -1)

    def passes(self, flat: bool) -> bool:
        """Whether the watched documents do not notice other neighbours, and come out as they do alone."""
        # The second row did not change. A mixture of experts rounds it differently all the same.
        noise = _distances(*self._in_rows)[1].max()
        spread = (self._alone - self._alone.median(-1, keepdim=True).values).abs().median()
        before, after = [self._scores(ids, flat=True)[:, _WATCHED] for ids in self._rows] if flat else self._in_rows
        leak = _distances(before, after)[0].quantile(0.75)
        drift = _distances(before, self._alone).median()
        has_experts = any("expert" in name for name, _ in self.model.named_parameters())
        return bool(leak <= 2 * noise + has_experts * _AMONG_EXPERTS * spread and drift <= _ALONE * spread)

    def passes_flattened(self) -> bool:
        """As `passes`, for a model that may not take the flat form at all."""
        try:
            return self.passes(flat=True)
        except (TypeError, ValueError, IndexError, RuntimeError):
            return False


def _shows_answers(batch: Mapping[str, Any], least: int) -> bool:
    """Whether the labels are the input itself. Fewer than `least` may be so by chance."""
    ids, labels = batch.get("input_ids"), batch.get("labels")
    if ids is None or labels is None or ids.shape != labels.shape:
        return False
    labelled = labels != NO_LABEL
    return bool(labelled.sum() >= least and (labels == ids)[labelled].all())


def _restarts(batch: Mapping[str, Any]) -> bool:
    """Whether a batch that the user made has positions that mark documents."""
    positions = batch.get("position_ids")
    if positions is None or positions.ndim != 2 or "attention_mask" in batch or "input_ids" not in batch:
        return False
    return bool((positions[:, 1:] == 0).any())


@dataclass(frozen=True)
class PackingCheck:
    """Of a `model` and a loader with these `packings`. `on_all_ranks` says whether something holds on each."""

    model: torch.nn.Module
    signature: Signature
    packings: Collection[str]
    on_all_ranks: Callable[[bool], bool] = bool

    def _on_any_rank(self, holds: bool) -> bool:
        return not self.on_all_ranks(not holds)

    def is_packed(self, batch: Mapping[str, Any]) -> bool:
        """From the loader's first batch. It refuses rows of documents that no layout would mend."""
        if not self.packings:
            return self._on_any_rank(_restarts(batch))
        if getattr(self.signature.config, "is_encoder_decoder", False) and self._on_any_rank(_shows_answers(batch, 1)):
            raise LoaderError(
                f"{type(self.model).__name__} has an encoder, and token_loader's rows would show it the answer. Use "
                "sentence_loader(text=, target=, tokenizer=), which keeps the two apart."
            )
        if getattr(self.model, "loss_type", None) == "ForMaskedLM" and self._on_any_rank(_shows_answers(batch, 8)):
            raise LoaderError(
                f"{type(self.model).__name__} learns hidden tokens, and token_loader's rows hide none. Add "
                ".map_batches(transforms.MaskTokens(tokenizer)) to the loader."
            )
        return any(packing != "none" for packing in self.packings)

    def needs_flattening(self, batch: Mapping[str, Any]) -> bool:
        """Whether packed rows like these keep their documents apart only in the flat form. If in neither, it raises."""
        mask = batch.get("attention_mask")
        if mask is not None and mask.ndim > 2:  # It says itself which token sees which.
            return False
        if "input_ids" not in batch or (
            "none" not in self.packings and (mask is not None or "position_ids" not in batch)
        ):
            raise LoaderError(
                "A model tells packed documents apart only from input_ids with position_ids and no attention_mask, and "
                f"map_batches has changed those keys. {NO_PACKING}, or keep them."
            )
        trial = _Trial(self.model, self.signature, batch["input_ids"].long())
        flat = "cu_seq_lens_q" in batch
        if self.on_all_ranks(trial.passes(flat)):
            return False
        if not flat and self.on_all_ranks(trial.passes_flattened()):
            return True
        backend = getattr(self.signature.config, "_attn_implementation", None)
        raise LoaderError(
            f"{type(self.model).__name__}{f', with {backend} attention,' if backend else ''} does not treat the "
            f"documents of a packed row as it treats each alone, so they would attend to each other. {NO_PACKING}."
        )


def check_packing(model: torch.nn.Module, loader: Loader) -> None:
    """Raise a `LoaderError`, with the way out, unless `model` keeps the documents of the loader's rows apart.

        check_packing(model.cuda(), loader)

    It runs the model on a few tokens, packed and alone, and changes nothing. Call it on every rank, once the model has
    its device and attention backend, and under your autocast. It takes for granted that your loop passes a batch's
    `position_ids`, and `use_cache=False`.
    """
    inner = unwrap_peft_model(extract_model_from_parallel(model, keep_torch_compile=False))
    parameters = inspect.signature(inner.forward).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    signature = Signature(parameters, takes_any, getattr(inner, "config", None))
    device = next(model.parameters()).device
    batch = {key: value.to(device) if torch.is_tensor(value) else value for key, value in loader.batch(0).items()}
    check = PackingCheck(model, signature, maker_of(loader).batches.packings())
    if check.is_packed(batch) and check.needs_flattening(batch):
        raise LoaderError(
            f"{type(inner).__name__} keeps packed documents apart only in batches with no padding. Pass flatten=True "
            'to the loader and give the model its cu_seq_lens_* and max_length_* too, or pass packing="none".'
        )
