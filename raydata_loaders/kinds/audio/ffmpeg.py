"""Decoding with FFmpeg, through PyAV, what libsndfile cannot."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from raydata_loaders.errors import BadData, need
from raydata_loaders.files.parsers import parsing
from raydata_loaders.files.streams import Stretch
from raydata_loaders.kinds.audio.formats import mp3

CONVERT = "Convert it to FLAC or WAV, for example with ffmpeg"

# FFmpeg goes by a file's contents, and some of its formats are playlists that would make it open other files or URLs.
_FORMATS = "mov,matroska,aac,asf,amr,ape,wv,ac3,eac3,shn,ogg,mp3,wav,w64,aiff,au,caf,nistsphere"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_TIMED = ("mov", "matroska")  # These state their length, and the time of each packet.
_FRAMES_AT_ONCE = 32
_JITTER_SECONDS = 0.1  # A packet that is later than this follows a pause in the recording.
_FRAMING_BYTES = 128  # More than this between two packets is a part of the file that FFmpeg could not parse.


class AudioStream(NamedTuple):
    rate: int
    seconds: float | None  # if the container says so, and does not merely estimate it


def installed() -> bool:
    return importlib.util.find_spec("av") is not None


@contextlib.contextmanager
def _opened(stretch: Stretch) -> Iterator[Any]:
    av = need("av", "av")
    stretch = mp3.without_inner_tags(stretch)
    with stretch.parsed(), parsing("a sound file", CONVERT, stretch.file):
        try:
            with av.open(stretch, "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
                if not container.streams.audio:
                    raise BadData("it has no sound in it", "Remove it")
                stream = container.streams.audio[0]
                stream.codec_context.thread_count = 1
                yield stream
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise BadData(f"it cannot be decoded ({error.strerror})", CONVERT) from None


def describe(stretch: Stretch) -> AudioStream:
    with _opened(stretch) as stream:
        container, frame = stream.container, next(stream.container.decode(stream), None)
        if frame is None:
            raise BadData("it has no sound in it", "Remove it")
        seconds = float(stream.duration * stream.time_base) if stream.duration else None
        if seconds is None and container.duration and len(container.streams) == 1:
            seconds = (container.duration - (container.start_time or 0)) / 1e6
        return AudioStream(frame.sample_rate, seconds if container.format.name.startswith(_TIMED) else None)


def _frames(stream: Any) -> Iterator[tuple[Any, bool]]:
    """Each frame, and whether bytes of the file were passed over since the frame before."""
    end, passed_over = 0, False
    for packet in stream.container.demux():
        if packet.pos is not None:
            passed_over |= packet.pos - end > _FRAMING_BYTES
            end = packet.pos + packet.size
        for frame in packet.decode() if packet.stream.index == stream.index else ():
            yield frame, passed_over
            passed_over = False


def _played(stream: Any, first: int) -> Iterator[np.ndarray]:
    """As `blocks`, a frame at a time."""
    frames = _frames(stream)
    if (head := next(frames, None)) is None:
        return
    top, to_floats = head[0], need("av", "av").AudioResampler("flt")
    rate, channels = top.sample_rate, top.layout.nb_channels
    samples_a_tick = float(stream.time_base * rate)
    is_timed = stream.container.format.name.startswith(_TIMED)
    if first:
        stream.container.seek(int(top.pts + first / samples_a_tick), stream=stream)
    at = None if first else 0  # the sample that comes next
    for frame, passed_over in _frames(stream) if first else itertools.chain([head], frames):
        if (frame.sample_rate, frame.layout.nb_channels) != (rate, channels):
            raise BadData("its sample rate or its channels change midway", CONVERT)
        is_stamped = at is None or (is_timed and frame.pts is not None)
        due = round((frame.pts - top.pts) * samples_a_tick) if is_stamped else 0
        if at is None or due - at > _JITTER_SECONDS * rate:
            if at is not None and passed_over:
                raise BadData(f"it is damaged: nothing decodes from {at / rate:.1f} to {due / rate:.1f} seconds")
            # A player is silent in a pause. So are we where a seek landed late, which is within the preroll.
            for start in range(max(at or 0, first), due, rate):
                yield np.zeros((min(rate, due - start), channels), np.float32)
            at = due
        for floats in to_floats.resample(frame):
            yield floats.to_ndarray()[0].reshape(-1, channels)[max(0, first - at) :]
            at += floats.samples


def blocks(stretch: Stretch, first: int) -> Generator[np.ndarray, None, None]:
    """`[samples, channels]` float32, from sample `first` to the end. After a seek, that rests on the timestamps."""
    with _opened(stretch) as stream:
        frames = _played(stream, first)
        while some := list(itertools.islice(frames, _FRAMES_AT_ONCE)):
            yield np.concatenate(some)
