"""From blocks to tensors. This is all the work that the trainer's process does."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from raydata_loaders.arrays import NO_LABEL, Coding, Column, widen
from raydata_loaders.batches.blocks import Block, Stack
from raydata_loaders.batches.maps import Map
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.notices import warn

_OWN_BYTES = 1 << 14  # in a batch. A copy of less costs less than making its tensor does.
_MOST_LOANS = 8
_MOST_IN_CHUNK = 256
_AS_IT_IS = contextlib.nullcontext()
_CHUNK_BYTES = 1 << 20  # Small batches are widened together, up to about this much.


def widen_tensor(values: torch.Tensor, coding: Coding) -> torch.Tensor:
    """`columns.widen`, on whichever device `values` is."""
    dtype = getattr(torch, coding.dtype)
    if coding.codec == "plain":
        return values.view(dtype) if coding.dtype == "bfloat16" else values.to(dtype)
    if coding.codec == "bytes":
        return values.to(dtype) / 2048 + 0.5
    if coding.codec == "labels":
        return values.to(dtype) + NO_LABEL
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=values.device)
    bits = ((values[:, :, None] >> shifts) & 1).flatten(1)[:, : math.prod(coding.shape)]
    if coding.codec == "positions":
        places = torch.arange(bits.shape[1], dtype=dtype, device=values.device)
        starts = bits * places
        starts = starts.cpu() if starts.is_mps else starts  # MPS has no cummax up to torch 2.7.
        return places - starts.cummax(1).values.to(values.device)
    if coding.codec == "bits":
        return bits.to(dtype, memory_format=torch.contiguous_format, copy=True).reshape(-1, *coding.shape)
    whole = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    marks = values[:, -dtype.itemsize :].flatten().clone().view(whole)
    return (bits * marks[:, None]).view(dtype).reshape(-1, *coding.shape)


def _needs_no_copy(stack: Stack, column: Column) -> bool:
    """Whether it is large, final and alone in its memory. Only a block from the object store is not writable."""
    values = column.values
    if values.nbytes < _OWN_BYTES * len(stack.sizes) or column.coding != Coding(values.dtype.name):
        return False
    sharing = sum(np.may_share_memory(values, other.values) for other in stack.columns.values())
    return values.flags.writeable and values.flags.c_contiguous and sharing == 1


class _Loan:
    """The columns of a block whose memory is handed out as it is.

    One batch that the user keeps then holds all of the block, so once several are held, batches are copies.
    """

    _open: ClassVar[weakref.WeakSet[_Loan]] = weakref.WeakSet()

    @classmethod
    def if_allowed(cls) -> _Loan | None:
        return cls() if len(cls._open) < _MOST_LOANS else None

    def add(self, column: Column) -> Column:
        """The same, in an array to which all its views refer."""
        values = np.asarray(column.values.data)
        self._open.add(self)
        weakref.finalize(values, id, self).atexit = False  # Until then it holds this loan.
        return replace(column, values=values)


class Delivery:
    """Where batches go: the CPU, pinned memory, or another device."""

    def __init__(self, device: Any, pin_memory: bool) -> None:
        self.device = torch.device("cpu" if device is None else device)
        # MPS shares the host's memory, and torch cannot pin for it.
        self.pin = pin_memory and torch.accelerator.is_available() and not torch.backends.mps.is_available()
        if pin_memory and not self.pin:
            warn("pin_memory=True does nothing here, as there is no accelerator that takes pinned memory.")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    def _tensors(self, column: Column, edges: list[int], first: int, own: bool) -> list[torch.Tensor]:
        """The column's batches between `edges`. No two share a tensor's storage, or its version counter."""
        narrow = column.values[edges[0] : edges[-1]]
        spans = [slice(start - edges[0], stop - edges[0]) for start, stop in zip(edges, edges[1:], strict=False)]
        shapes = column.shapes and column.shapes[first : first + len(spans)]
        if self.device.type == "cpu":
            wide = narrow if own else widen(narrow, column.coding)
            arrays = [wide[span] for span in spans]
            tensors = list(map(torch.from_numpy, map(np.ndarray.reshape, arrays, shapes) if shapes else arrays))
            if column.coding.dtype == "bfloat16":
                tensors = [tensor.view(torch.bfloat16) for tensor in tensors]
            return [tensor.pin_memory() for tensor in tensors] if self.pin else tensors
        # The block is read-only, so it is copied once on the host, still narrow.
        host = torch.empty(narrow.shape, dtype=getattr(torch, narrow.dtype.name), device="cpu", pin_memory=self.pin)
        host.numpy()[...] = narrow
        moved = widen_tensor(host.to(self.device, non_blocking=self.pin), column.coding)
        tensors = [moved] if len(spans) == 1 else [moved[span].clone() for span in spans]
        return [tensor.reshape(shape) for tensor, shape in zip(tensors, shapes, strict=True)] if shapes else tensors

    def _column(self, stack: Stack, column: Column, own: bool) -> Iterator[torch.Tensor]:
        count, edges = len(stack.sizes), stack.edges(column).tolist()
        step = _CHUNK_BYTES * count // max(1, column.wide_bytes)
        step = _MOST_IN_CHUNK if own and not self.pin else max(1, min(_MOST_IN_CHUNK, step))
        for first in range(0, count, step):
            # These tensors may be handed out after the caller's inference mode has ended.
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS:
                tensors = self._tensors(column, edges[first : first + step + 1], first, own)[::-1]
            while tensors:
                yield tensors.pop()

    def _stack(self, stack: Stack, loan: _Loan | None) -> Iterator[dict[str, torch.Tensor]]:
        columns: list[Iterator[Any]] = []
        for column in stack.columns.values():
            if column.coding.codec == "number":
                columns.append(iter(column.values.tolist()))
            elif loan is not None and _needs_no_copy(stack, column):
                columns.append(self._column(stack, loan.add(column), True))
            else:
                columns.append(self._column(stack, column, False))
        named = list(zip(stack.columns, columns, strict=True))
        return ({name: next(tensors) for name, tensors in named} for _ in range(len(stack.sizes)))

    def batches(self, block: Block) -> Iterator[dict[str, torch.Tensor]]:
        """It keeps no batch that it has handed out, so the next can reuse memory that is still in the CPU's cache."""
        loan = _Loan.if_allowed() if self.device.type == "cpu" else None
        stacks = [self._stack(stack, loan) for stack in block.stacks]
        return stacks[0] if len(stacks) == 1 else (next(stacks[number]) for number in block.order.tolist())


class Casting(Delivery):
    """With Ray's `dtypes`: one for each of some keys, or one for all but `id` and `valid`."""

    def __init__(self, device: Any, pin_memory: bool, dtypes: torch.dtype | Mapping[str, torch.dtype]) -> None:
        super().__init__(device, pin_memory)
        self.dtypes = dtypes

    def batches(self, block: Block) -> Iterator[dict[str, torch.Tensor]]:
        for batch in super().batches(block):
            dtypes = self.dtypes
            if not isinstance(dtypes, Mapping):
                dtypes = dict.fromkeys(batch.keys() - {"id", "valid"}, dtypes)
            if unknown := dtypes.keys() - batch.keys():
                raise LoaderError(
                    f"dtypes names {first_few(sorted(unknown))}, and a batch has {first_few(list(batch))}."
                )
            yield batch | {name: batch[name].to(dtype) for name, dtype in dtypes.items()}


class Collated(Delivery):
    """Whatever a `collate_fn` makes of each batch of a ragged block. As in Ray, it runs in the trainer."""

    def __init__(self, device: Any, pin_memory: bool, collate: Map, seed: int) -> None:
        super().__init__(device, pin_memory)
        self.collate, self.seed = collate, seed

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.pin_memory() if self.pin and tensor.is_cpu else tensor).to(self.device, non_blocking=self.pin)

    def batches(self, block: Block) -> Iterator[Any]:
        for batch in (batch for draft in block.drafts for batch in draft.batches()):
            (done,) = self.collate.apply([batch.own_rows()], self.seed, -1)
            yield tree_map_only(torch.Tensor, self._moved, done.columns["batch"])
