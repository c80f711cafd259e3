"""Text as people save it: any encoding, BOM, line end or gzip becomes lines that end in LF."""

from __future__ import annotations

import codecs
import itertools
import re
import zlib
from collections.abc import Iterator

from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import File
from raydata_loaders.options import Limits

_BLOCK = 1 << 20
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # It starts with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# In these encodings the bytes of CR and LF mean nothing else, so reading can start at any line.
_SPLITTABLE = ("utf-8", "ascii", "iso8859", "cp125", "koi8", "mac-")


def codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise LoaderError(f'encoding={encoding!r} is not known. Pass a name such as "cp1252".') from None


class Text:
    """A text file. A BOM decides its encoding; failing that `encoding`, and then UTF-8."""

    def __init__(self, file: File, encoding: str | None, limits: Limits) -> None:
        self.file, self.limits = file, limits
        self.compressed = file.location.read(0, 2) == b"\x1f\x8b"
        head = next(self._bytes(0, file.size, 4096), b"")
        self._bom, self.encoding = next(
            ((len(bom), name) for bom, name in _BOMS if head.startswith(bom)), (0, encoding or "utf-8")
        )
        self.splittable = not self.compressed and self.encoding.startswith(_SPLITTABLE)

    def _bytes(self, start: int, stop: int, size: int) -> Iterator[bytes]:
        blocks = self.file.location.blocks(start, stop, size)
        return self._inflate(blocks) if self.compressed else blocks

    def _inflate(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        inflater, total = zlib.decompressobj(31), 0
        try:
            for data in blocks:
                while data := data.lstrip(b"\0") if inflater.eof else data:
                    if inflater.eof:  # Concatenated gzip files are one file.
                        inflater = zlib.decompressobj(31)
                    out = inflater.decompress(data, _BLOCK)
                    data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                    total += len(out)
                    self.limits.check("decompressed_bytes", total, "its decompressed size")
                    if out:
                        yield out
        except zlib.error as error:
            raise BadData(f"the gzip data is damaged ({error})") from None
        if not inflater.eof:
            raise BadData("the gzip data is cut short")

    def _line_start(self, offset: int) -> int:
        """The start of the first line that begins at `offset` or later."""
        if offset <= 0 or offset >= self.file.size:
            return min(offset, self.file.size)
        at = offset - 1
        for block in self.file.location.blocks(at, self.file.size, 1 << 16):
            if end := re.search(rb"[\r\n]", block):
                at += end.start()
                return at + (2 if self.file.location.read(at, 2) == b"\r\n" else 1)
            at += len(block)
            self.limits.check("line_length", (at - offset) / 4, "the length of a line")
        return self.file.size

    def lines_before(self, offset: int, most: int) -> int:
        """How many lines begin before the byte at `offset`, counting up to `most`."""
        return sum(1 for _ in itertools.islice(self.lines(0, offset), most)) if offset else 0

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """The lines that begin in a range of bytes, in blocks that may end in mid-line.

        A file that cannot be split belongs whole to the range that starts at 0.
        """
        stop = self.file.size if stop is None else stop
        if self.splittable:
            start, stop = self._line_start(start), self._line_start(stop)
        elif start:
            return
        else:
            stop = self.file.size
        skip = self._bom if start == 0 else 0
        decoder = codecs.getincrementaldecoder(self.encoding)()
        offset, carry = start + skip, ""
        source = self._bytes(start, stop, _BLOCK)
        while True:
            data = next(source, None)
            last = data is None
            data, skip = (data or b"")[skip:], 0
            offset += len(data)
            try:
                text = carry + decoder.decode(data, last)
            except UnicodeError as error:
                back = len(error.object) - error.start if isinstance(error, UnicodeDecodeError) else 0
                raise BadData(
                    f"the byte at offset {offset - back:,} is not {self.encoding}",
                    'Name its encoding with encoding=, such as encoding="cp1252"',
                ) from None
            if "\0" in text:
                raise BadData("it holds NUL bytes", 'If it is UTF-16 with no BOM, pass encoding="utf-16-le"')
            carry = "\r" if text.endswith("\r") and not last else ""
            yield text[: len(text) - len(carry)].replace("\r\n", "\n").replace("\r", "\n")
            if last:
                return

    def lines(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """Lines without their ends. Only LF, CRLF and CR end one."""
        rest = ""
        for block in self.blocks(start, stop):
            lines = (rest + block).split("\n")
            self.limits.check("line_length", max(map(len, lines)), "the length of a line")
            rest = lines.pop()
            yield from lines
        if rest:
            yield rest
