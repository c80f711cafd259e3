"""Probing a clip: its true length, how it can be sought, and what is wrong or doubtful about it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from raydata_loaders.errors import BadData, need
from raydata_loaders.files.streams import Stretch
from raydata_loaders.formats.rows import Notify
from raydata_loaders.kinds.audio import ffmpeg
from raydata_loaders.kinds.audio.decoder import BLOCK, Clip, Refused, blocks, sound_file
from raydata_loaders.kinds.audio.formats import mp3
from raydata_loaders.kinds.audio.formats.flac import open_flac
from raydata_loaders.kinds.audio.formats.sound_headers import ogg_is_closed, sizes_of
from raydata_loaders.options import Limits

_UNKNOWN = 1 << 62  # libsndfile's length of a stream that states none
_PREROLLS = (16384, 65536)  # A lossy decoder needs the frames before a position to give the right samples there.
_TRIED = 2048  # the samples that are compared after a seek
_LONG_SECONDS = 60
_MP3_SLACK = 8 * 1152  # Info frames, and the encoder's delay and padding, are not decoded.
_STATED_SLACK_SECONDS = 0.25
_HEARD = 4096  # the samples whose levels are looked at, in each of three places
_LOUDEST = 16
_SILENT_POWER = 1e-8  # Below it, an offset of a few bits in each channel may be all that there is.


class Levels(NamedTuple):
    """What the user has settled: the keyword `channel`, and by naming a gain, that floats may have any size."""

    channel: int | None = None
    any_peak: bool = False


class Probe(NamedTuple):
    """`decoded` `[samples, channels]` is all of a short clip that had to be decoded.

    Of any such clip, `marks` has a few spans by their start, to try seeking against.
    """

    clip: Clip
    channels: int
    decoded: np.ndarray | None = None
    marks: Mapping[int, np.ndarray] = {}


def _check_size(samples: int, rate: int, channels: int, limits: Limits) -> None:
    limits.check("clip_seconds", samples / rate, "its length in seconds")
    limits.check("decompressed_bytes", samples * channels * 4, "its decoded size")


def _decode_all(stretch: Stretch, clip: Clip, limits: Limits) -> Probe:
    """`clip` has the length that is expected, or `_UNKNOWN`."""
    samples, channels, kept, marks, due = 0, 1, list[np.ndarray](), {}, _PREROLLS[0] + 1
    for block in blocks(stretch, clip, 0, clip.samples):
        while due + _TRIED <= samples + len(block):
            due = max(due, samples)
            marks[due] = block[due - samples :][:_TRIED].copy()
            due += max(due // 3, 10_000)
        samples, channels = samples + len(block), block.shape[1]
        _check_size(samples, clip.rate, channels, limits)
        kept = [*kept, block] if samples <= 2 * BLOCK else []
    if not samples:
        raise BadData("it has no sound in it", "Remove it")
    last = samples - len(tail := block[-_TRIED:])
    marks = dict(list(marks.items())[:: 1 + len(marks) // 6]) | ({last: tail} if len(tail) else {})
    whole = clip._replace(samples=samples).with_preroll(samples)
    return Probe(whole, channels, np.concatenate(kept) if kept else None, marks)


def _seeks(stretch: Stretch, clip: Clip, marks: Mapping[int, np.ndarray]) -> bool:
    for start, wanted in marks.items():
        span = np.concatenate([wanted[:0], *blocks(stretch, clip, start, start + len(wanted))])
        # AAC fills some bands with random noise. That matters less than decoding a long clip from its top each time.
        loose = clip.by_ffmpeg and clip.samples > _LONG_SECONDS * clip.rate
        if len(span) < len(wanted) or np.abs(span - wanted).max() > 2e-7 + loose * 0.1 * np.abs(wanted).max():
            return False
    return True


def _with_preroll(stretch: Stretch, found: Probe) -> Probe:
    """With the shortest preroll that gives the samples of the whole, if any does."""
    for clip in map(found.clip.with_preroll, _PREROLLS if found.marks else ()):
        with contextlib.suppress(BadData):
            if clip.samples > 4 * clip.preroll and _seeks(stretch, clip, found.marks):
                return found._replace(clip=clip)
    return found


def _by_ffmpeg(stretch: Stretch, limits: Limits, refusal: BadData) -> Probe:
    if not ffmpeg.installed():
        raise BadData(refusal.problem, f'Install PyAV with `pip install ".[av]"`, which reads more. {refusal.fix}')
    stream = ffmpeg.describe(stretch)
    decoded = _decode_all(stretch, Clip(_UNKNOWN, stream.rate, -_UNKNOWN), limits)
    if (seconds := decoded.clip.samples / stream.rate) + _STATED_SLACK_SECONDS < (stream.seconds or 0):
        raise BadData(f"it is cut short: only {seconds:.1f} of its {stream.seconds:.1f} seconds decode")
    return decoded


def _by_libsndfile(stretch: Stretch, limits: Limits) -> Probe:
    with sound_file(stretch) as sound:
        samples, rate, channels, form = sound.frames, sound.samplerate, sound.channels, sound.format
        seekable = sound.seekable()
        form = "MP3" if sound.subtype.startswith("MPEG") else form  # A WAV file may hold one.
    if not samples:
        raise Refused("it has no sound in it", "Remove it")
    if samples < _UNKNOWN:
        _check_size(samples, rate, channels, limits)
        if form not in ("MP3", "OGG"):
            return Probe(Clip(samples, rate, 0 if seekable else samples), channels)
    decoded = _decode_all(stretch, Clip(min(samples, _UNKNOWN), rate, _UNKNOWN), limits)
    found = decoded.clip.samples
    # An MP3 header may overstate, which is no fault.
    if form == "MP3" and mp3.count_samples(stretch.get(), rate) > found + _MP3_SLACK:
        raise Refused("only a part of it decodes, as when MP3s are joined or have no length header", ffmpeg.CONVERT)
    if form == "OGG" and stretch.get().count(b"OggS\0\x02") > 1:
        raise BadData("it has several Ogg streams, and only the first decodes", ffmpeg.CONVERT)
    if form == "OGG" and found < samples < _UNKNOWN:
        raise BadData(f"only {found:,} of its {samples:,} samples decode")
    return decoded


def measure(stretch: Stretch, limits: Limits) -> Probe:
    """For one reading of a clip, which makes it not worth finding out how to seek."""
    need("soundfile", "audio")
    if (flac := open_flac(stretch)) and flac.samples and flac.bits in (8, 16, 24):
        _check_size(flac.samples, flac.rate, flac.channels, limits)
        return Probe(Clip(flac.samples, flac.rate, 0), flac.channels)
    sizes = sizes_of(stretch)
    if mp3.is_cut(stretch):
        problem = "it is cut short: it has fewer bytes than its header says"
        raise BadData(problem, "Copy it again, or if it was trimmed on purpose, encode it anew")
    if (sizes and sizes.cut) or (stretch.get(0, 4) == b"OggS" and not ogg_is_closed(stretch)):
        raise BadData("it is cut short")
    try:
        return _by_libsndfile(stretch, limits)
    except Refused as refusal:
        if not stretch.size or (sizes and sizes.present <= 0) or stretch.get(0, 4) == b"fLaC":
            raise
        return _by_ffmpeg(stretch, limits, refusal)


def check_levels(heard: np.ndarray, levels: Levels) -> None:
    """`heard` `[samples, channels]` is a clip, or some of it."""
    if not levels.any_peak and (peak := np.abs(heard).max()) > _LOUDEST:
        raise BadData(
            f"it has values up to {peak:,.0f}, as of whole numbers, and sound in floats goes up to 1",
            'Save it as 16-bit, or if all clips are so, pass features={"gain": 1 / 32768}',
        )
    if levels.channel is None and heard.shape[1] > 1:
        power = np.square(heard, dtype=np.float64).mean()
        mixed_power = np.square(heard.mean(axis=1), dtype=np.float64).mean()
        if power > _SILENT_POWER and mixed_power < 0.01 * power:
            raise BadData("its channels nearly cancel each other when they are mixed", "Pass channel=0")


def listen(stretch: Stretch, probe: Probe, levels: Levels) -> None:
    """Check the levels of a clip that may hold floats, or whose channels are to be mixed."""
    clip, heard, sizes = probe.clip, probe.decoded, sizes_of(stretch)
    floats = sizes and sizes.present >= 4 * clip.samples * probe.channels
    if not floats and (probe.channels == 1 or levels.channel is not None):
        return
    if heard is None:
        # Where a seek means decoding from the top, a longer stretch is heard there.
        seeks = clip.preroll < clip.samples
        starts = [clip.samples * quarter // 4 for quarter in (1, 2, 3)] if seeks else [0]
        count = _HEARD if seeks else BLOCK
        try:
            heard = np.concatenate(
                [b for at in starts for b in blocks(stretch, clip, at, min(clip.samples, at + count))]
            )
        except (BadData, ValueError):  # Damage beyond the header is for the reader to find.
            return
    if np.isfinite(heard).all() and heard.size:
        check_levels(heard, levels)


def probe(stretch: Stretch, limits: Limits, levels: Levels, notice: Notify) -> Clip:
    """For the scan."""
    found = _with_preroll(stretch, measure(stretch, limits))
    if levels.channel is not None and levels.channel >= found.channels:
        raise BadData(f"it has no channel {levels.channel}, as they count from 0", "Pass another channel=")
    listen(stretch, found, levels)
    sizes, flac = sizes_of(stretch), open_flac(stretch)
    if (sizes and sizes.open_ended) or (flac and not flac.samples):
        problem = "its header has no real size, as when it was written to a pipe, so it was read to the file's end"
        notice("streamed_clips", problem, "Save it again to give it one")
    return found.clip
