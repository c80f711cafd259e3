"""Weighting a loss by `valid`, over all ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def valid_mean(losses: torch.Tensor, valid: torch.Tensor, *, group: Any = None) -> torch.Tensor:
    """The loss to call `backward` on, so that DDP steps on the mean over the valid rows of all ranks.

        valid_mean(cross_entropy(logits, labels, reduction="none"), batch["valid"]).backward()

    `losses` is `[B]` or `[B, ...]`, and `valid` `[B]` or a mask of more of its axes, such as of tokens. DDP averages
    gradients over ranks, so a short batch or a filler would otherwise count as much as a full one. Every rank of the
    process `group` must call this in every step. The values that it returns average to that mean over the ranks.
    """
    import torch
    import torch.distributed as dist

    if losses.shape[: valid.ndim] != valid.shape or not valid.ndim:
        raise ValueError(
            f'losses is {list(losses.shape)} and valid {list(valid.shape)}. Compute the loss with reduction="none".'
        )
    mask = (
        valid.to(losses.device, torch.bool).reshape(*valid.shape, *[1] * (losses.ndim - valid.ndim)).expand_as(losses)
    )
    count, ranks = mask.sum(), 1
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(count, group=group)
        ranks = dist.get_world_size(group)
    total = torch.where(mask, losses, 0).sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return total * ranks / count.clamp(min=1)
