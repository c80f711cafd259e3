"""Finding where the games of a PGN file begin.

python-chess ends a game at a blank line. Real files lack those between games, or have them inside one.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from raydata_loaders.files import compression
from raydata_loaders.files.listing import File

ENDINGS = (".pgn", *(f".pgn{ending}" for ending in compression.ENDINGS))

_RESULT = r"(?:1-0|0-1|1/2-1/2|\*)"
_TAG = r'\[\w+\s+"'
_BETWEEN_GAMES = re.compile(rf"{_RESULT}[ \t]*[\r\n](?:\s*[\r\n])?(?={_TAG})".encode())
# Files that were joined with `cat` can have a BOM in the middle, and a tag on the line of the last result.
_BOMS = "\ufeff\xef\xbb\xbf"
_JOINED = re.compile(rf"(?:(?<=1-0)|(?<=0-1)|(?<=1/2)|(?<=\*))[ \t{_BOMS}]*(?={_TAG})")
_COMMENT = re.compile(r"\{[^}]*\}|;.*|(\{).*")


def game_start(file: File, offset: int) -> int:
    """The start of the first game whose predecessor ends at `offset` or later."""
    if offset == 0:
        return 0
    for at in range(offset, file.size, 1 << 16):
        if found := _BETWEEN_GAMES.search(file.location.read(at, (1 << 16) + 4096)):
            return at + found.end()
    return file.size


def _pieces(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        line = line.lstrip(_BOMS).strip()
        yield from _JOINED.split(line) if '"' in line and line[0] != "[" else (line,)


def game_texts(lines: Iterable[str]) -> Iterator[str]:
    """Each game, with one blank line after its tags and no other."""
    tags, moves = list[str](), list[str]()
    in_comment = after_blank = False
    for line in _pieces(lines):
        if not line or (line[0] in "%;" and not in_comment):
            after_blank = after_blank or not line
            continue
        tag = re.match(_TAG, line)
        finished = bool(moves) and moves[-1].endswith(("1-0", "0-1", "1/2-1/2", "*"))
        if moves:  # A result before a tag ends even a comment, as it does for `game_start`.
            begins = (tag and finished) if in_comment else (tag or (finished and after_blank))
        else:
            begins = tag and after_blank and any(earlier.startswith(tag[0]) for earlier in tags)
        if begins:
            yield "\n".join([*tags, "", *moves])
            tags, moves, in_comment = [], [], False
        after_blank = False
        if line[0] == "[" and not moves:
            tags.append(line)
        else:
            moves.append(line)
            in_comment = any(_COMMENT.findall("{" * in_comment + line))
    if tags or moves:
        yield "\n".join([*tags, "", *moves])
