"""The frames of an MP3 file."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from raydata_loaders.files.streams import Stretch, in_memory

_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef]")
_INFO = re.compile(rb"\0{7}(?:Xing|Info)\0{3}[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
_TAG = re.compile(rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}", re.DOTALL)
_MPEG1_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MPEG2_RESERVOIR = 255
_HEAD_BYTES = 1 << 14
_ID3V1_BYTES = 128
_LEEWAY = 8  # frames: for the info frame, the encoder's delay and the decoder's own run-up

LOWEST_MPEG1_RATE = 32000


def _frames(data: bytes, rate: int) -> Iterator[tuple[int, int]]:
    """The start and end of each Layer III frame that another follows, which rules out look-alikes in tags."""
    scale, kbits = (144_000, _MPEG1_KBITS) if rate >= LOWEST_MPEG1_RATE else (72_000, _MPEG2_KBITS)
    at = 0
    while frame := _FRAME.search(data, at):
        start, flags = frame.start(), frame[0][2]
        at = start + scale * kbits[flags >> 4] // rate + (flags >> 1 & 1)
        if _FRAME.match(data, at):
            yield start, at
        else:
            at = start + 1


def count_samples(data: bytes, rate: int) -> int:
    return sum(1 for _ in _frames(data, rate)) * (1152 if rate >= LOWEST_MPEG1_RATE else 576)


def _tag_bytes(head: bytes) -> int:
    """The size of the ID3v2 tag that begins with `head`, or 0 if none does."""
    if not _TAG.match(head):
        return 0
    footer = 10 if head[5] & 16 else 0
    return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10]))) + footer


def _may_be_mp3(stretch: Stretch) -> bool:
    head = stretch.get(0, 10)
    return bool(_TAG.match(head) or _FRAME.match(head))


def without_inner_tags(stretch: Stretch) -> Stretch:
    """MP3s that were joined have tags between their frames, which FFmpeg takes for damage."""
    if not _may_be_mp3(stretch):
        return stretch
    data, kept, at = stretch.get(), [], 0
    while tag := _TAG.search(data, at or _tag_bytes(data)):
        ends_in_a_tag = data.startswith(b"TAG", tag.start() - _ID3V1_BYTES)
        kept.append(data[at : tag.start() - _ID3V1_BYTES * ends_in_a_tag])
        at = tag.start() + _tag_bytes(tag[0])
    return in_memory(b"".join([*kept, data[at:]]), stretch.file.name)


def is_cut(stretch: Stretch) -> bool:
    """Whether it is an MP3 that has fewer bytes than its Xing or Info frame says."""
    if not _may_be_mp3(stretch):
        return False
    tag_bytes = _tag_bytes(stretch.get(0, 10))
    found = _INFO.search(stretch.get(tag_bytes, _HEAD_BYTES))
    stated = int.from_bytes(found[1], "big") if found else 0
    counts_the_tag = abs(stated - stretch.size) <= _ID3V1_BYTES  # as some encoders do
    return stated > 1.01 * (stretch.size - tag_bytes) and not counts_the_tag


def silent_around(data: bytes, rate: int, sample: int) -> bytearray:
    """An MPEG-2 file in which the frames around `sample` say that they hold no sound.

    A frame's sound may begin in the frames before it, which a decoder lacks after a seek. At these rates mpg123 then
    prints an error that libsndfile cannot turn off. The frames keep their bytes, so those after them decode as ever.
    The other quiet way, decoding from the top, takes twice as long.
    """
    out, landing, carried = bytearray(data), sample // 576, 0
    for number, (start, end) in itertools.islice(enumerate(_frames(data, rate)), max(1, landing - _LEEWAY), None):
        side = start + (4 if data[start + 1] & 1 else 6)
        body = side + (9 if data[start + 3] >> 6 == 3 else 17)
        out[side + 1 : body] = bytes(body - side - 1)
        carried += (end - body) * (number > landing + _LEEWAY // 2)
        if carried > _MPEG2_RESERVOIR:
            break
    return out
