"""Log-mel features of a whole clip, or of any span of its frames."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_loaders.errors import LoaderError, need
from raydata_loaders.options import from_keywords, whole
from raydata_loaders.transforms.draws import column, hashes, key
from raydata_loaders.transforms.highpass import HighPass
from raydata_loaders.transforms.padding import ragged

_FRAMES_AT_ONCE = 128  # Their windows and spectra fit in the CPU's cache.
_DITHER_PERIOD = 1 << 16
_RESAMPLER_MARGIN = 512


@dataclass(frozen=True)
class Features:
    """The numbers that `features=` can set. `highpass_hz=0` turns the filter off."""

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

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(getattr(Features, name), int):
                object.__setattr__(self, name, whole(f"features[{name!r}]", value))
            elif isinstance(value, numbers.Real) and 0 <= float(value) < math.inf:
                object.__setattr__(self, name, float(value))
            else:
                raise LoaderError(f"features[{name!r}]={value!r} must be a finite number, 0 or more.")
        nyquist = self.sample_rate / 2
        if not (self.fmin < self.fmax <= nyquist and self.highpass_hz < nyquist):
            raise LoaderError(f"features: fmin < fmax <= {nyquist:g} and highpass_hz < {nyquist:g} must hold.")
        if self.n_fft % 2 or not self.floor:
            raise LoaderError("features: n_fft must be even, and floor above 0.")

    def resampled(self, samples: int, rate: int) -> int:
        return -(-samples * self.sample_rate // rate)

    def frames(self, samples: int, rate: int) -> int:
        return 1 + self.resampled(samples, rate) // self.hop


@functools.cache
def mel_bank(features: Features) -> np.ndarray:
    """librosa's filters, `[n_mels, n_fft / 2 + 1]` float32. Importing it takes seconds, so do it once."""
    f = features
    return need("librosa", "audio").filters.mel(
        sr=f.sample_rate, n_fft=f.n_fft, n_mels=f.n_mels, fmin=f.fmin, fmax=f.fmax
    )


def resample(samples: np.ndarray, rate: int, features: Features) -> np.ndarray:
    if rate == features.sample_rate:
        return samples
    out = need("soxr", "audio").resample(samples, rate, features.sample_rate, quality="HQ")
    size = features.resampled(len(samples), rate)
    return out[:size] if len(out) >= size else np.pad(out, (0, size - len(out)))


class Spectrogram:
    """Computes frames of a clip from only the samples that they depend on."""

    def __init__(self, features: Features, bank: np.ndarray) -> None:
        self.features = f = features
        self._fft = need("scipy.fft", "audio")
        self._bank = need("scipy.sparse", "audio").csr_array(bank)
        self._window = need("scipy.signal", "audio").get_window("hann", f.n_fft).astype(np.float32)
        # The dither depends on the position alone, so a prepared store equals the raw files.
        noise = hashes(key("dither"), np.arange(_DITHER_PERIOD)) * 2.0**-64 - 0.5
        self._noise = (noise * f.dither).astype(np.float32)
        self._highpass = HighPass(f.highpass_hz, f.highpass_order, f.sample_rate) if f.highpass_hz else None
        self._margin = max(_RESAMPLER_MARGIN, self._highpass.margin if self._highpass else 0)

    def fill(
        self, out: np.ndarray, first: int, read: Callable[[int, int], np.ndarray], samples: int, rate: int
    ) -> None:
        """Write frames `first` onward into `out` `[T, n_mels]`.

        The clip has `samples` mono samples at `rate`, and `read(start, stop)` gives a span of them.
        """
        f = self.features
        total = f.resampled(samples, rate)
        low = first * f.hop - f.n_fft // 2
        high = low + (len(out) - 1) * f.hop + f.n_fft
        # Reflection at an end of the clip needs samples as far from it as the padding is long.
        begin, end = max(0, min(low, 2 * total - high - 1)), min(total, max(high, 1 - low))
        # Resampling lines up with the whole clip's only if it starts on a sample that both rates share.
        common = math.gcd(rate, f.sample_rate)
        ticks = max(0, begin - self._margin) // (f.sample_rate // common)
        origin = ticks * (f.sample_rate // common)
        stop = min(samples, -(-(end + self._margin) * rate // f.sample_rate))
        x = resample(read(ticks * (rate // common), stop), rate, f)
        x = self._highpass(x, begin - origin, end - origin) if self._highpass else x[begin - origin : end - origin]
        x = x * np.float32(f.gain)
        phase = begin % _DITHER_PERIOD
        head = self._noise[phase : phase + len(x)]
        x[: len(head)] += head
        for at in range(len(head), len(x), _DITHER_PERIOD):
            x[at : at + _DITHER_PERIOD] += self._noise[: len(x) - at]
        before, after = max(0, -low), max(0, high - total)
        if before or after:
            x = np.pad(x, (before, after), mode="reflect")
        windows = np.lib.stride_tricks.sliding_window_view(x[low - begin + before :], f.n_fft)[:: f.hop]
        for at in range(0, len(out), _FRAMES_AT_ONCE):
            target = out[at : at + _FRAMES_AT_ONCE]
            magnitude = np.abs(self._fft.rfft(windows[at : at + len(target)] * self._window))
            target[:] = (self._bank @ magnitude.T).T
        np.log(np.maximum(out, f.floor, out=out), out=out)


@functools.lru_cache(maxsize=4)
def _spectrogram(features: Features) -> Spectrogram:
    return Spectrogram(features, mel_bank(features))


class LogMel:
    """Replace each mono `audio` `[samples]`, at the features' rate, by its `mel` `[frames, n_mels]`.

    Rows that have a `mel` already, as those of a prepared store, pass through.
    """

    def __init__(self, features: Mapping[str, Any] | None = None) -> None:
        self._features = from_keywords(Features, "feature", features)

    def _mel(self, audio: np.ndarray) -> np.ndarray:
        f = self._features
        if not len(audio):
            raise LoaderError("A clip is empty. Filter it out before LogMel.")
        out = np.empty((f.frames(len(audio), f.sample_rate), f.n_mels), np.float32)
        _spectrogram(f).fill(out, 0, lambda start, stop: audio[start:stop], len(audio), f.sample_rate)
        return out

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if "mel" in batch and "audio" not in batch:
            return dict(batch)
        rates = set(np.unique(batch.get("sample_rate", [])).tolist()) - {self._features.sample_rate}
        if rates:
            raise LoaderError(f"The audio is at {rates.pop()} Hz. Give read_audio and LogMel the same features=.")
        mels = [self._mel(np.asarray(audio, np.float32)) for audio in column(batch, "audio")]
        rest = {name: values for name, values in batch.items() if name not in ("audio", "audio_lengths")}
        return rest | {"mel": ragged(mels), "mel_lengths": np.array([len(mel) for mel in mels])}
