"""SpecAugment: hiding random bands and stretches of a mel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from raydata_loaders.errors import LoaderError
from raydata_loaders.options import check_int
from raydata_loaders.transforms.draws import Drawing, column
from raydata_loaders.transforms.padding import ragged


@dataclass(frozen=True, kw_only=True)
class SpecAugment(Drawing):
    """Hide `band_masks` runs of up to `bands` mel bands, and `time_masks` runs of up to `frames` frames, in each `mel`.

    A run of frames is also at most `time_share` of the row's real length. Hidden values become `value`, or else the
    row's mean, and padding is left alone.

        loader = audio_loader("train.json", max_frames=20_000, augment=SpecAugment())
        dataset = read_audio("train.json").map_batches(LogMel()).map_batches(SpecAugment())
    """

    band_masks: int = 2
    bands: int = 27
    time_masks: int = 2
    frames: int = 100
    time_share: float = 0.2
    value: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("band_masks", "bands", "time_masks", "frames"):
            check_int(name, getattr(self, name), 0)
        if not 0 <= self.time_share <= 1:
            raise LoaderError(f"time_share={self.time_share} must be from 0 to 1.")

    def _draws(self, draw: Callable[[str], np.ndarray]) -> np.ndarray:
        """`[rows, masks, 2]`, for the size and the place of each mask. `draw` gives a number for each row."""
        count = self.band_masks + self.time_masks
        pairs = [[draw(f"mask {at} size"), draw(f"mask {at} place")] for at in range(max(1, count))]
        return np.array(pairs)[:count].transpose(2, 0, 1)

    def _apply(self, real: np.ndarray, draws: np.ndarray) -> None:
        """In place, on the real frames `[T, n_mels]` of one row."""
        value = real.mean() if self.value is None and real.size else self.value
        for at, (size, place) in enumerate(draws.tolist() if real.size else ()):
            if at < self.band_masks:
                along, most = real.T, min(self.bands, real.shape[1])
            else:
                along, most = real, min(self.frames, int(self.time_share * len(real)))
            width = int(size * (most + 1))
            first = int(place * (len(along) - width + 1))
            along[first : first + width] = value

    def __call__(
        self, batch: Mapping[str, np.ndarray], generator: np.random.Generator | None = None
    ) -> dict[str, np.ndarray]:
        mels = column(batch, "mel")
        out = ragged([np.array(mel) for mel in mels]) if mels.dtype == object else np.array(mels)
        lengths = batch.get("length", batch.get("mel_lengths", [None] * len(out)))
        if generator is None or self.seed is not None:
            draws = self._draws(lambda name: self._draw(batch, len(out), name))
        else:
            draws = self._draws(lambda name: generator.random(len(out)))
        for mel, length, own in zip(out, lengths, draws, strict=True):
            self._apply(mel[:length], own)
        return {**batch, "mel": out}
