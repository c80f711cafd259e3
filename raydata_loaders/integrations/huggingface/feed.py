"""What the Trainer iterates over, in place of a DataLoader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from raydata_loaders.arrays import NO_LABEL
from raydata_loaders.errors import LoaderError
from raydata_loaders.integrations.huggingface.inputs import Inputs, Signature, copied
from raydata_loaders.integrations.huggingface.packing import NO_PACKING, PackingCheck, flattened
from raydata_loaders.loader import Loader, maker_of


class Feed:
    """One data-parallel rank's batches, as a model's inputs.

    The model is tried at the first batch, when the Trainer has placed and sharded it. That sets `flattens`.
    """

    def __init__(self, loader: Loader, signature: Signature, trainer: Any) -> None:
        self.loader = loader
        self.flattens = False
        self._signature = signature
        self._trainer = trainer
        self._packings = maker_of(loader).batches.packings()
        self._packed: bool | None = None
        self._spare: dict[str, Any] | None = None
        # The ranks of one replica are neighbours, in the meshes of both Accelerate and transformers.
        sharing = trainer.get_tp_size() * trainer.get_cp_size()
        place = trainer.accelerator.process_index // sharing, trainer.accelerator.num_processes // sharing
        group = maker_of(loader).batches.options.group
        rank, world_size = group.rank_and_size() if group else place
        self.rank: int = rank
        self.world_size: int = world_size
        if trainer.get_cp_size() > 1 and self._packings - {"none"}:
            raise _context_parallel()

    def _batches(self, epoch: int | None = None) -> Any:
        args = self._trainer.args
        pin = args.dataloader_pin_memory and args.device.type not in ("cpu", "mps")
        return self.loader.iter_torch_batches(
            epoch=epoch, rank=self.rank, world_size=self.world_size, device=args.device, pin_memory=pin
        )

    def __len__(self) -> int:
        """The steps of a whole epoch, as any but the current one is."""
        return len(self._batches(self.loader.epoch + 1))

    def steps_left(self) -> int:
        return len(self._batches())

    def __iter__(self) -> Iterator[Inputs]:
        return map(self._inputs, self._batches())

    def _inputs(self, batch: Mapping[str, Any]) -> Inputs:
        if self._packed is None:
            self._packed = self._check(batch)
        return self._signature.inputs(batch, self._packed)

    def _on_all_ranks(self, holds: bool) -> bool:
        accelerator = self._trainer.accelerator
        return bool(accelerator.gather(torch.tensor([int(holds)], device=accelerator.device)).all())

    def _check(self, batch: Mapping[str, Any]) -> bool:
        """Whether the rows are packed. It raises unless their documents stay apart."""
        trainer = self._trainer
        check = PackingCheck(trainer.model, self._signature, self._packings, self._on_all_ranks)
        packed = check.is_packed(batch)
        if packed and trainer.get_cp_size() > 1:
            raise _context_parallel()
        self.flattens = packed and check.needs_flattening(batch)
        if trainer.args.n_gpu > 1 and (self.flattens or "cu_seq_lens_q" in batch):
            raise LoaderError(
                "In one process the Trainer divides a batch's rows among the GPUs, and a flattened batch is one row. "
                f"{NO_PACKING}, or start a process for each GPU with torchrun."
            )
        return packed

    def laid_out(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """In the form that keeps documents apart."""
        return flattened(arguments) if self.flattens and "position_ids" in arguments else dict(arguments)

    def _trimmed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Rows of one document each are as wide as `seq_len`. Only compiled and context-parallel models need that."""
        mask = arguments.get("attention_mask")
        fixed = self._trainer.args.torch_compile or self._trainer.get_cp_size() > 1
        encodes = getattr(self._signature.config, "is_encoder_decoder", False)
        if fixed or encodes or "none" not in self._packings or mask is None or mask.ndim != 2:
            return arguments
        width = mask.shape[1] - int(mask.any(0).flip(0).int().argmax())
        return {
            key: value[:, :width].contiguous() if torch.is_tensor(value) and value.shape[:2] == mask.shape else value
            for key, value in arguments.items()
        }

    def arguments_to_train_on(self, inputs: Inputs) -> dict[str, Any]:
        """Its own, unless it has no valid row. Then any will do whose loss is finite, as NaN times 0 is NaN."""
        if len(inputs.ids):
            arguments = self._trimmed(self.laid_out(inputs))
            if self._spare is None and ("labels" not in arguments or arguments["labels"].ne(NO_LABEL).any()):
                self._spare = copied(arguments)
            return arguments
        if self._spare:
            return copied(self._spare)
        labelled = {key: value.clamp(min=0) if key.endswith("labels") else value for key, value in inputs.items()}
        return self.laid_out(labelled)


def _context_parallel() -> LoaderError:
    return LoaderError(
        f"Context parallelism drops the mask between packed documents, which then attend to each other. {NO_PACKING}."
    )
