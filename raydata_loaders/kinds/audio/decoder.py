"""Decoding a span of a clip, with the library that suits its format."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.errors import BadData, need
from raydata_loaders.files.streams import Stretch, in_memory
from raydata_loaders.kinds.audio import ffmpeg
from raydata_loaders.kinds.audio.formats import mp3
from raydata_loaders.kinds.audio.formats.flac import Flac, open_flac

LOSSY = (".mp3", ".ogg", ".oga", ".opus")
_PCM = (".wave", ".sph", ".nist", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64", ".rf64")
DECODABLE = (".wav", ".flac", *LOSSY, *_PCM)
# libsndfile reads none of these, and PyAV does.
UNDECODABLE = (".m4a", ".m4b", ".mp4", ".aac", ".wma", ".webm", ".mka", ".amr", ".ape", ".wv", ".ac3", ".shn", ".spx")
SOUNDS = (*DECODABLE, *UNDECODABLE)
MELS = (".pt", ".npy")

BLOCK = 1 << 20  # No more samples than this are decoded at once.
_SYSTEM_ERROR = 2
# Ogg puts the centre second and the bass last. By their number, these are its channels in all other formats' order.
_FROM_OGG = {3: [0, 2, 1], 5: [0, 2, 1, 3, 4], 6: [0, 2, 1, 5, 3, 4], 7: [0, 2, 1, 6, 5, 3, 4]}
_FROM_OGG[8] = [0, 2, 1, 7, 5, 6, 3, 4]

Blocks = Generator[np.ndarray, None, None]  # each `[samples, channels]` float32


class Clip(NamedTuple):
    """`samples` is the decoded length. Stores have these columns, so `run_up` holds both `preroll` and `by_ffmpeg`."""

    samples: int
    rate: int
    run_up: int

    @property
    def preroll(self) -> int:
        """How many samples early a seek must land. The clip's length means that it is decoded from its top."""
        return abs(self.run_up)

    @property
    def by_ffmpeg(self) -> bool:
        return self.run_up < 0

    def with_preroll(self, preroll: int) -> Clip:
        return self._replace(run_up=-preroll if self.by_ffmpeg else preroll)


READY = Clip(0, 0, 0)  # It is a mel already.
UNSEEN = Clip(0, -1, 0)  # The scan did not open it.


class Refused(BadData):
    """libsndfile does not take the file at all."""


@contextlib.contextmanager
def sound_file(stretch: Stretch) -> Iterator[Any]:
    soundfile = need("soundfile", "audio")
    with stretch.parsed():
        sound = None
        try:
            with soundfile.SoundFile(stretch if stretch.path is None else os.fsencode(stretch.path)) as sound:
                yield sound
        except soundfile.LibsndfileError as error:
            if error.code == _SYSTEM_ERROR and stretch.path:
                stretch.file.location.read(0, 1)
                raise OSError(error.error_string) from error
            problem = f"it cannot be decoded ({error.error_string.rstrip('.')})"
            raise (Refused if sound is None else BadData)(problem, ffmpeg.CONVERT) from None


def _channel_order(stretch: Stretch, sound: Any) -> list[int] | slice:
    if sound.format != "OGG" or sound.channels not in _FROM_OGG:
        return slice(None)
    # Only Opus's mapping family 1 is for loudspeakers.
    is_surround = sound.subtype != "OPUS" or stretch.get(0, 512).partition(b"OpusHead")[2][10:11] == b"\1"
    return _FROM_OGG[sound.channels] if is_surround else slice(None)


def _by_libsndfile(stretch: Stretch, clip: Clip, first: int, stop: int) -> Blocks:
    if first and clip.preroll and clip.rate < mp3.LOWEST_MPEG1_RATE and stretch.get(0, 4) not in (b"OggS", b"fLaC"):
        stretch = in_memory(mp3.silent_around(stretch.get(), clip.rate, first), stretch.file.name)
    with sound_file(stretch) as sound:
        order = _channel_order(stretch, sound)
        if first:
            sound.seek(first)
        # After each read soundfile seeks to where it already is, which costs FLAC a search and upsets MP3.
        sound.seekable = lambda: False
        for at in range(first, stop, BLOCK):
            count = min(BLOCK, stop - at)
            if stretch.path is None:
                stretch.keep(stretch.tell(), stretch.size * count // clip.samples + 1024)
            if sound.subtype == "PCM_16":  # The same values, and NumPy scales them faster than libsndfile.
                block = sound.read(count, dtype="int16", always_2d=True) * np.float32(1 / 32768)
            else:
                block = sound.read(count, dtype="float32", always_2d=True)
            yield block[:, order]
            if len(block) < count:
                return


def _by_miniaudio(flac: Flac, start: int, stop: int, samples: int) -> np.ndarray | None:
    """It is nearly twice as fast as libsndfile, but passes over a damaged frame. None leaves the verdict to that."""
    if (cut := flac.cut(start, stop, samples)) is None:
        return None
    (data, first, last), miniaudio = cut, need("miniaudio", "audio")
    library, ffi = miniaudio.lib, miniaudio.ffi
    out = np.empty((last - first + 1, flac.channels), np.float32)
    if not (decoder := library.ma_dr_flac_open_memory(data, len(data), ffi.NULL)):
        return None
    try:
        count = library.ma_dr_flac_read_pcm_frames_f32(decoder, len(out), ffi.from_buffer("float[]", out))
    finally:
        library.ma_dr_flac_close(decoder)
    return out[start - first : stop - first] if count == last - first else None


def blocks(stretch: Stretch, clip: Clip, start: int, stop: int) -> Blocks:
    """Samples `start` to `stop`, or fewer if the clip ends before that."""
    flac = open_flac(stretch)
    while flac and flac.bits <= 24 and start < stop:
        if (block := _by_miniaudio(flac, start, min(stop, start + BLOCK), clip.samples)) is None:
            break
        yield block
        start += len(block)
    if start >= stop:
        return
    at = max(0, start - clip.preroll)
    decoded = ffmpeg.blocks(stretch, at) if clip.by_ffmpeg else _by_libsndfile(stretch, clip, at, stop)
    with contextlib.closing(decoded):
        for block in decoded:
            if at + len(block) > start:
                yield block[max(0, start - at) : stop - at]
            if (at := at + len(block)) >= stop:
                return


def mixed(block: np.ndarray, channels: int) -> np.ndarray:
    """`[samples]`: the mean of the channels whose bits are set in `channels`, or of all for 0."""
    count = block.shape[1]
    if channels >> count:
        raise BadData(
            f"it has no channel {channels.bit_length() - 1}, as they count from 0",
            'Name one that it has, or pass fields={"channel": None}',
        )
    chosen = [at for at in range(count) if not channels or channels >> at & 1]
    if len(chosen) == 1:
        return np.ascontiguousarray(block[:, chosen[0]])
    return functools.reduce(np.add, (block[:, at] for at in chosen)) / np.float32(len(chosen))


class Cursor:
    """Reads mono spans of a clip, up to sample `stop`. If they move forward, which lets them overlap, it decodes each
    sample once and never holds much more than a span.
    """

    def __init__(self, stretch: Stretch, clip: Clip, channels: int, stop: int) -> None:
        self._stretch, self._clip, self._channels, self._stop = stretch, clip, channels, stop
        self._blocks: Blocks | None = None
        self._first, self._kept = 0, np.zeros(0, np.float32)

    def _read(self, start: int, stop: int) -> np.ndarray:
        # A read that fails spends the generator, so another attempt begins afresh.
        source, self._blocks = self._blocks, None
        parts = [self._kept[start - self._first :]]
        if source is None or not self._first <= start <= self._first + len(self._kept):
            source, parts = blocks(self._stretch, self._clip, start, self._stop), []
        while sum(map(len, parts)) < stop - start and (block := next(source, None)) is not None:
            parts.append(mixed(block, self._channels))
        self._blocks, self._first = source, start
        self._kept = parts[0] if len(parts) == 1 else np.concatenate([self._kept[:0], *parts])
        return self._kept[: stop - start]

    def __call__(self, start: int, stop: int) -> np.ndarray:
        span = self._stretch.file.location.retry("read", lambda: self._read(start, stop))
        if len(span) < stop - start:
            raise BadData(f"it ends early: its header promises {self._clip.samples:,} samples")
        if not np.isfinite(span).all():
            raise BadData("it has samples that are NaN or infinite")
        return span
