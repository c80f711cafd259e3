"""Text as people save it: any encoding, BOM, line end or compression becomes lines that end in LF."""

from __future__ import annotations

import codecs
import functools
import itertools
import re
from collections.abc import Iterator

from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.compression import codec_of, unpacked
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
# At either end of a line, as in CR CR LF, a CR divides nothing.
_INNER_CR = re.compile(r"(?<![\r\n])\r+(?=[^\r\n])")


def codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise LoaderError(f'encoding={encoding!r} is not known. Pass a name such as "cp1252".') from None


class Text:
    """A text file. A BOM decides its encoding; failing that `encoding`, and then UTF-8.

    LF, CRLF and CR end a line. A lone CR among LFs is stray: it is counted, and `stray_cr` takes its place.
    """

    def __init__(self, file: File, encoding: str | None, limits: Limits, stray_cr: str = "\n") -> None:
        self.file, self.limits, self._stray_cr = file, limits, stray_cr
        head = file.location.read(0, 16)
        self._codec = codec_of(head)
        if self._codec:
            head = next(self._bytes(0, file.size, 16), b"")
        self._bom, self.encoding = next(
            ((len(bom), name) for bom, name in _BOMS if head.startswith(bom)), (0, encoding or "utf-8")
        )
        self.splittable = not self._codec and self.encoding.startswith(_SPLITTABLE)
        self.strays = 0

    def _bytes(self, start: int, stop: int, size: int) -> Iterator[bytes]:
        if self._codec:
            return unpacked(self.file, self._codec, size, self.limits)
        return self.file.location.blocks(start, stop, size)

    @functools.cached_property
    def _top_has_lf(self) -> bool:
        """If so, any CR may be stray, and no piece of the file begins after one."""
        return b"\n" in self.file.location.read(0, 1 << 16)

    def _line_start(self, offset: int) -> int:
        """The start of the first line that begins at `offset` or later."""
        if offset <= 0 or offset >= self.file.size:
            return min(offset, self.file.size)
        at = offset - 1
        for block in self.file.location.blocks(at, self.file.size, 1 << 16):
            if end := re.search(rb"\n" if self._top_has_lf else rb"[\r\n]", block):
                at += end.start()
                return at + (2 if self.file.location.read(at, 2) == b"\r\n" else 1)
            at += len(block)
            self.limits.check("line_length", (at - offset) / 4, "the length of a line")
        return self.file.size

    def is_end(self, stop: int) -> bool:
        """Whether no later range has a line, if one stops at this byte."""
        return not self.splittable or self._line_start(stop) == self.file.size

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
        has_lf = start > 0 and self._top_has_lf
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
            text, has_lf = text[: len(text) - len(carry)], has_lf or "\n" in text
            if "\r" in text:
                text = text.replace("\r\n", "\n")
                self.strays += len(_INNER_CR.findall(text)) if has_lf else 0
                text = text.replace("\r", self._stray_cr if has_lf else "\n")
            yield text
            if last:
                return

    def runs(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """About a megabyte of whole lines at a time, with an LF between them and none after the last."""
        rest = ""
        for block in self.blocks(start, stop):
            block = rest + block
            if len(block) > self.limits.line_length:
                self.limits.check("line_length", max(map(len, block.split("\n"))), "the length of a line")
            run, end, rest = block.rpartition("\n")
            if end:
                yield run
        if rest:
            yield rest

    def lines(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """Lines without their ends."""
        for run in self.runs(start, stop):
            yield from run.split("\n")
