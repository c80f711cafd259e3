"""What `features=` can say: the numbers of a log-mel spectrogram, and the presets that other libraries define."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from raydata_loaders.errors import LoaderError, need
from raydata_loaders.options import check_choice, check_int, from_keywords

_UNFILTERED = {"highpass_hz": 0, "gain": 1, "dither": 0}
_PRESETS: dict[str, dict[str, Any]] = {
    "whisper": {**_UNFILTERED, "n_fft": 400, "hop": 160, "floor": 1e-10},
    "kaldi": {**_UNFILTERED, "gain": 32768, "fmin": 20, "floor": 2.0**-23},
    "hifigan": {**_UNFILTERED, "sample_rate": 22050},
}
_WHISPER_SECONDS = 30

Given = str | Mapping[str, Any] | None


@dataclass(frozen=True)
class Features:
    """`highpass_hz=0` turns the filter off. A frame has `window` samples, or else `n_fft`.

    The `preset` decides what numbers cannot: where frames lie, the shape of the window and the filters, and whether
    they weigh magnitude or power.
    """

    sample_rate: int = 16000
    highpass_hz: float = 30.0
    highpass_order: int = 5
    gain: float = 0.96
    dither: float = 1e-6
    n_fft: int = 1024
    hop: int = 256
    n_mels: int = 80
    fmin: float = 0.0
    fmax: float = 8000.0
    floor: float = 1e-5
    window: int | None = None
    preset: str | None = None

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if name == "preset" or (name, value) == ("window", None):
                continue
            if not isinstance(getattr(Features, name), float):
                object.__setattr__(self, name, check_int(f"features[{name!r}]", value))
            elif isinstance(value, numbers.Real) and 0 <= float(value) < math.inf:
                object.__setattr__(self, name, float(value))
            else:
                raise LoaderError(f"features[{name!r}]={value!r} must be a finite number, 0 or more.")
        nyquist = self.sample_rate / 2
        if not (self.fmin < self.fmax <= nyquist and self.highpass_hz < nyquist):
            raise LoaderError(f"features: fmin < fmax <= {nyquist:g} and highpass_hz < {nyquist:g} must hold.")
        if self.n_fft % 2 or not self.floor:
            raise LoaderError("features: n_fft must be even, and floor above 0.")
        if (self.window or 0) > self.n_fft or (self.preset and self.hop > self.n_fft):
            raise LoaderError(f"features: window and hop must be at most n_fft={self.n_fft}.")

    def recorded(self) -> dict[str, Any]:
        """As states and stores have them."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def width(self) -> int:
        """The samples that a frame spans. Only Kaldi puts a shorter window at the start of the FFT's input."""
        return self.window if self.window and self.preset == "kaldi" else self.n_fft

    @property
    def lead(self) -> int:
        """How many samples before the clip its first frame begins."""
        return {"kaldi": 0, "hifigan": (self.n_fft - self.hop) // 2}.get(self.preset or "", self.n_fft // 2)

    @property
    def padded(self) -> int | None:
        """The frames that every whole clip is padded to, if there is such a number."""
        return _WHISPER_SECONDS * self.sample_rate // self.hop if self.preset == "whisper" else None

    @property
    def tail(self) -> int:
        """Where a clip is padded with silence, how many frames after its last still reach back into it."""
        return -(-self.lead // self.hop) if self.padded else 0

    def frames(self, samples: Any) -> Any:
        """Of clips with that many samples at `sample_rate`: a number or an array. Each has at least one."""
        if self.padded:
            return -(-samples // self.hop)
        return np.maximum(1, 1 + (samples + 2 * self.lead - self.width) // self.hop)

    def most_samples(self, frames: Any) -> Any:
        """The longest clips that have that many frames."""
        return frames * self.hop + (0 if self.padded else self.width - 2 * self.lead - 1)


def as_dict(given: Given) -> Mapping[str, Any]:
    return {"preset": given} if isinstance(given, str) else {} if given is None else given


def features_of(given: Given) -> Features:
    """From the keyword: a preset's name, or a dict with changes and perhaps a `preset`."""
    changes = as_dict(given)
    if not isinstance(changes, Mapping) or (preset := changes.get("preset")) is None:
        return from_keywords(Features, "feature", changes)
    check_choice("features", preset, tuple(_PRESETS))
    defaults = _PRESETS[preset]
    if preset == "kaldi":  # It counts in milliseconds, so all follows from the rate.
        rate = check_int("features['sample_rate']", changes.get("sample_rate", Features.sample_rate))
        window = check_int("features['window']", changes.get("window", rate // 40))
        defaults = defaults | {"window": window, "hop": rate // 100, "n_fft": 1 << (window - 1).bit_length()}
        defaults["fmax"] = rate / 2
    return from_keywords(Features, "feature", defaults | dict(changes))


@functools.cache
def mel_bank(features: Features) -> np.ndarray:
    """The filters, `[n_mels, n_fft / 2 + 1]` float32. Importing librosa takes seconds, so do it once."""
    f = features
    if f.preset != "kaldi":
        filters = need("librosa", "audio").filters
        return filters.mel(sr=f.sample_rate, n_fft=f.n_fft, n_mels=f.n_mels, fmin=f.fmin, fmax=f.fmax)
    # Kaldi's triangles are straight on the mel scale, and librosa's in hertz.
    low, high = np.log1p(np.array([f.fmin, f.fmax]) / 700)
    centres, step = np.linspace(low, high, f.n_mels + 2, retstep=True)
    bins = np.log1p(np.fft.rfftfreq(f.n_fft, 1 / f.sample_rate) / 700)
    return np.maximum(0, 1 - np.abs(bins - centres[1:-1, None]) / step).astype(np.float32)
