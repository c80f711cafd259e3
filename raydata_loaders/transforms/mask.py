"""Next-byte prediction: cut a window at random, and hide the target and all that follows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_loaders.arrays import Coding, Column, widen
from raydata_loaders.errors import LoaderError
from raydata_loaders.options import check_int
from raydata_loaders.transforms.draws import Drawing, column
from raydata_loaders.transforms.narrow import travelling
from raydata_loaders.transforms.padding import array_of

MASK = 0xFF


def byte_coding(normalize: bool) -> Coding:
    return Coding("float32", "bytes") if normalize else Coding("int64")


def cut_and_mask(windows: np.ndarray, lengths: np.ndarray, draws: np.ndarray, normalize: bool) -> dict[str, Column]:
    """Mask `windows` `[N, C]` uint8 in place, each at a cut drawn uniformly from 2 to its length."""
    count, width = windows.shape
    position = 1 + (draws * (lengths - 1)).astype(np.int64)
    target = windows[np.arange(count), position][:, None]
    # Row C - p of this view has p zeros and then 0xFF, so masking is a gather and an OR.
    masks = np.lib.stride_tricks.sliding_window_view(np.repeat(np.array([0, MASK], np.uint8), width), width)
    step = max(1, (1 << 18) // width)
    for at in range(0, count, step):
        windows[at : at + step] |= masks[width - position[at : at + step]]
    coding = byte_coding(normalize)
    return {"source": Column(windows, coding), "target": Column(target, coding), "position": Column.of(position)}


@dataclass(frozen=True, kw_only=True)
class CutAndMask(Drawing):
    """Turn the `window` and `length` of `read_bytes` into `source`, `target` and `position`.

        ds = read_bytes("src/", context_size=256).map_batches(CutAndMask())

    With `narrow=True`, `source` and `target` travel as bytes, and `collate` widens them.
    """

    normalize: bool = True
    narrow: bool = False

    def columns(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray | Column]:
        """For a chain of maps: it masks `window` in place, and leaves its new columns narrow."""
        windows, lengths = np.asarray(column(batch, "window"), np.uint8), column(batch, "length")
        masked = cut_and_mask(windows, lengths, self._draw(batch, len(windows), "cut"), self.normalize)
        return {**{name: values for name, values in batch.items() if name not in ("window", "length")}, **masked}

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        batch = {**batch, "window": np.array(column(batch, "window"))}
        return dict(
            travelling(name, values, self.narrow) if isinstance(values, Column) else (name, values)
            for name, values in self.columns(batch).items()
        )


def encode_bytes(prompts: bytes | Sequence[bytes], context_size: int, *, normalize: bool = True) -> np.ndarray:
    """A model's input for inference: padded with 0xFF and not cut.

    One prompt gives `[context_size]` and several `[B, context_size]`, in the dtype of a batch's `source`.
    """
    single = isinstance(prompts, bytes | bytearray)
    rows: Sequence[Any] = [prompts] if single else prompts
    out = np.full((len(rows), check_int("context_size", context_size, 2)), MASK, np.uint8)
    for row, prompt in zip(out, rows, strict=True):
        if len(prompt) > context_size:
            raise LoaderError(f"A prompt has {len(prompt):,} bytes, over context_size={context_size}. Cut it.")
        row[: len(prompt)] = np.frombuffer(prompt, np.uint8)
    return widen(out[0] if single else out, byte_coding(normalize))


def decode_bytes(values: Any) -> np.ndarray:
    """The nearest bytes to scaled values, from an array or a tensor: uint8 of the same shape."""
    return np.clip(np.rint((array_of(values).astype(np.float64) - 0.5) * 2048), 0, 255).astype(np.uint8)
