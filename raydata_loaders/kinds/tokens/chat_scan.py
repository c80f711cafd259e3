"""Scanning a table of chats."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from raydata_loaders.arrays import Ragged
from raydata_loaders.errors import BadData
from raydata_loaders.formats.records import Records
from raydata_loaders.formats.rows import Row
from raydata_loaders.index.scanner import PartWriter, Piece
from raydata_loaders.kinds.tokens.chats import Chats, Marked
from raydata_loaders.kinds.tokens.documents import Documents
from raydata_loaders.kinds.tokens.inputs import is_columnar
from raydata_loaders.kinds.tokens.messages import BESIDE, chat_of, from_arrow
from raydata_loaders.kinds.tokens.scan import Keywords

_CHATS_AT_ONCE = 128


def _rows(given: Keywords, records: Records, piece: Piece) -> Iterator[Row]:
    assert given.messages is not None
    for block in records.blocks([given.messages], piece.start, piece.stop, BESIDE):
        if is_columnar(piece.file.name, given.dialect) and (batch := block.batch()):
            fields = list(batch.columns.schema)
            rows: Any = batch.rows()
            yield from ((number, list(map(from_arrow, values, fields))) for number, values in rows)
        else:
            yield from block.rows()


def _marked(chats: Chats, rows: Iterator[Row], documents: Documents, out: PartWriter) -> Iterator[tuple[int, Marked]]:
    """The good chats, with the numbers of their rows."""
    for number, values in rows:
        try:
            if isinstance(values, BadData):
                raise values
            if chat := chat_of(*values):
                yield number, chats.mark(chat)
            else:
                documents.empty += 1
        except BadData as bad:
            out.reject(number, bad)


def scan_chats(
    given: Keywords, records: Records, piece: Piece, dtype: str, documents: Documents, out: PartWriter
) -> None:
    chats, tokenizer = given.chats, given.tokenizer
    assert chats and tokenizer
    documents.texts = True
    marked = _marked(chats, _rows(given, records, piece), documents, out)
    while some := dict(itertools.islice(marked, _CHATS_AT_ONCE)):
        ids, labelled = chats.encode(list(some.values()), tokenizer)
        documents.add(Ragged(ids.values.astype(dtype), ids.lengths), np.array(list(some)), labelled)
