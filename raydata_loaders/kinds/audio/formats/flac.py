"""Finding the frames of a FLAC file that hold some samples, without decoding any.

Each frame's header has its number. So a few short reads find a span, in memory or on object storage, and a decoder
that is given only those frames shows by their count that it passed over none.
"""

from __future__ import annotations

from typing import NamedTuple

from raydata_loaders.files.streams import Stretch

_MAGIC = b"fLaC"
_INFO_END = 42
_LONGEST_HEADER = 16
_GUESSES = 6  # After so many by proportion, which silence can mislead, the search halves its range.


def _crc_step(byte: int) -> int:
    for _ in range(8):
        byte = (byte << 1 ^ 7 * (byte >> 7)) & 255
    return byte


_CRC8 = bytes(map(_crc_step, range(256)))


class _Mark(NamedTuple):
    """Frame `number` begins at `offset`."""

    offset: int
    number: int


def _number_at(data: bytes, at: int) -> int | None:
    """Of the frame whose header is at `at`, if one is. The number is coded as UTF-8 codes a character."""
    header = data[at : at + _LONGEST_HEADER]
    if len(header) < _LONGEST_HEADER:
        return None
    ones = 8 - (header[4] ^ 255).bit_length()
    number, end = header[4] & 127 >> ones, 4 + max(1, ones)
    for byte in header[5:end]:
        number = number << 6 | byte & 63
    end += {6: 1, 7: 2}.get(header[2] >> 4, 0) + {12: 1, 13: 2, 14: 2}.get(header[2] & 15, 0)
    crc = 0
    for byte in header[: end + 1]:
        crc = _CRC8[crc ^ byte]
    return None if crc else number


class Flac(NamedTuple):
    """A stream whose frames all have `block` samples, but for the last. `head` is all that decoding them needs."""

    stretch: Stretch
    head: bytes
    rate: int
    channels: int
    bits: int
    samples: int  # 0 if it was written to a pipe
    block: int

    def _first_frame(self) -> int:
        at, last = len(_MAGIC), False
        while not last and at < self.stretch.size:
            header = self.stretch.get(at, 4)
            at, last = at + 4 + int.from_bytes(header[1:], "big"), header[0] > 127
        return at

    def _next(self, sync: bytes, start: int, stop: int, low: int, high: int) -> _Mark | None:
        """The first frame that begins from `start` to `stop`, with a number between `low` and `high`."""
        step = self.block * self.channels * self.bits // 8
        for origin in range(start, stop, step):
            data, at = self.stretch.get(origin, min(step, stop - origin) + _LONGEST_HEADER), -1
            while (at := data.find(sync, at + 1)) >= 0:
                if (number := _number_at(data, at)) is not None and low < number < high:
                    return _Mark(origin + at, number)
        return None

    def _find(self, sync: bytes, number: int, low: _Mark, high: _Mark) -> _Mark | None:
        stop, tries = high.offset, 0  # No frame begins from `stop` to `high`.
        while low.number < number and low.offset + 1 < stop:
            share = (number - low.number - 0.6) / (high.number - low.number) if tries < _GUESSES else 0.5
            guess, tries = low.offset + max(1, int(share * (stop - low.offset))), tries + 1
            found = self._next(sync, guess, stop, low.number, high.number)
            if found and found.number <= number:
                low = found
            else:
                high, stop = found or high, guess
        return low if low.number == number else None

    def cut(self, start: int, stop: int, samples: int) -> tuple[bytes, int, int] | None:
        """A FLAC file with samples `start` to `stop` of all `samples` in it, and where it begins and ends in them.

        None if the frames are not where they should be.
        """
        count, top = -(-samples // self.block), _Mark(self._first_frame(), 0)
        sync, end = self.stretch.get(top.offset, 3), _Mark(self.stretch.size, count)
        # The last frame is shorter, so its header differs. It is never looked for.
        first = self._find(sync, max(0, min(start // self.block, count - 2)), top, end)
        if first is None or sync[:2] != b"\xff\xf8":
            return None
        number = -(-stop // self.block)
        self.stretch.keep(first.offset, (end.offset - top.offset) * (number - first.number + 2) * 6 // (5 * count))
        last = end if number >= count - 1 else self._find(sync, number, first, end)
        if last is None:
            return None
        data = self.head + self.stretch.get(first.offset, last.offset - first.offset)
        return data, first.number * self.block, min(samples, last.number * self.block)


def open_flac(stretch: Stretch) -> Flac | None:
    """None if it is no FLAC file, or one of the few whose frames vary in length."""
    head = stretch.get(0, _INFO_END)
    if len(head) < _INFO_END or head[:4] != _MAGIC or head[4] & 127 or head[8:10] != head[10:12]:
        return None
    fields, block = int.from_bytes(head[18:26], "big"), int.from_bytes(head[8:10], "big")
    rate, channels, bits = fields >> 44, (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1
    alone = _MAGIC + b"\x80" + head[5:]
    return Flac(stretch, alone, rate, channels, bits, fields & (1 << 36) - 1, block) if rate and block > 15 else None
