"""Every kind of data. Where two take the same files, the earlier one gets them."""

from __future__ import annotations

from raydata_loaders.kinds.audio.kind import AudioKind
from raydata_loaders.kinds.bytes.kind import ByteKind
from raydata_loaders.kinds.images.kind import ImageKind
from raydata_loaders.kinds.kind import Kind
from raydata_loaders.kinds.sentences.kind import SentenceKind
from raydata_loaders.kinds.sessions.kind import SessionKind
from raydata_loaders.kinds.tables.chess_kind import ChessKind, PgnKind
from raydata_loaders.kinds.tables.kind import TableKind
from raydata_loaders.kinds.tokens.kind import TokenKind

KINDS: dict[str, Kind] = {
    kind.name: kind()
    for kind in (TokenKind, ImageKind, AudioKind, ChessKind, TableKind, SessionKind, SentenceKind, PgnKind, ByteKind)
}
