"""What the header of an uncompressed sound file, or the pages of an Ogg file, say about its size."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from raydata_loaders.files.streams import Stretch

_MOST_CHUNKS = 1000
_LONGEST_PAGE = 65307


class Sizes(NamedTuple):
    """The bytes of sound that the header promises, and those that follow it."""

    promised: int
    present: int

    @property
    def open_ended(self) -> bool:
        """A program that writes to a pipe cannot go back, so it promises nothing, or a huge or round amount."""
        is_round = self.promised > 10**8 and (self.promised + 64) % 10**9 < 128
        return self.promised <= 0 < self.present or (
            self.promised > self.present and (self.promised >= 0x7E000000 or is_round)
        )

    @property
    def cut(self) -> bool:
        return self.promised > self.present + 1 and not self.open_ended


class _Chunks(NamedTuple):
    """How a format's chunks are laid out. Some count their own header in their size."""

    first: int
    name_bytes: int
    size_bytes: int
    order: Literal["little", "big"]
    align: int
    with_header: bool = False


_RIFF = _Chunks(12, 4, 4, "little", 2)
_LAYOUTS = {
    b"RIFF": _RIFF,
    b"RF64": _RIFF,
    b"BW64": _RIFF,
    b"RIFX": _RIFF._replace(order="big"),
    b"FORM": _RIFF._replace(order="big"),
    b"riff": _Chunks(40, 16, 8, "little", 8, with_header=True),
    b"caff": _Chunks(8, 4, 8, "big", 1),
}


def _chunks(stretch: Stretch, layout: _Chunks) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's name, and the offset and size of its contents."""
    at, header_bytes = layout.first, layout.name_bytes + layout.size_bytes
    for _ in range(_MOST_CHUNKS):
        if len(header := stretch.get(at, header_bytes)) < header_bytes:
            return
        size = int.from_bytes(header[layout.name_bytes :], layout.order) - header_bytes * layout.with_header
        yield header[:4], at + header_bytes, size
        at += header_bytes + max(0, size) + -size % layout.align


def _nist(stretch: Stretch) -> Sizes | None:
    head = stretch.get(0, 1024)
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -(?:i|s\d) (\d{1,18})\s", head)}
    if b"sample_count" not in fields or b"shorten" in head or not head[8:16].strip().isdigit():
        return None
    promised = fields[b"sample_count"] * fields.get(b"channel_count", 1) * fields.get(b"sample_n_bytes", 1)
    return Sizes(promised, stretch.size - int(head[8:16]))


def sizes_of(stretch: Stretch) -> Sizes | None:
    """For WAV, RF64, Wave64, AIFF, CAF, AU and SPHERE. None for any other format."""
    head = stretch.get(0, 12)
    if head[:4] in (b".snd", b"dns."):
        start, size = (int.from_bytes(head[at : at + 4], "big" if head[:1] == b"." else "little") for at in (4, 8))
        return Sizes(size, stretch.size - start)
    if head[:4] == b"NIST":
        return _nist(stretch)
    large = None
    for name, start, size in _chunks(stretch, _LAYOUTS[head[:4]]) if head[:4] in _LAYOUTS else ():
        if name == b"ds64":
            large = int.from_bytes(stretch.get(start + 8, 8), "little")
        if name in (b"data", b"SSND"):
            skip = 8 if name == b"SSND" else 0
            return Sizes((size if large is None else large) - skip, stretch.size - start - skip)
    return None


def ogg_is_closed(stretch: Stretch) -> bool:
    """Whether the last page is whole, and marks the end of its stream."""
    tail = stretch.get(max(0, stretch.size - _LONGEST_PAGE))
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    return len(page) > 27 and page[5] & 4 > 0 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
