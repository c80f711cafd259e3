"""Scanning texts: whole files and the rows of tables are tokenized once, into the cache."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.arrays import Ragged, bounds
from raydata_loaders.columns.arrow_types import canonical
from raydata_loaders.columns.texts import Bytes, notice_lists
from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import File, Listing
from raydata_loaders.files.text import Text
from raydata_loaders.formats.dialect import EXTENSIONS
from raydata_loaders.formats.names import NoColumn, find_column
from raydata_loaders.formats.records import Records
from raydata_loaders.formats.rows import RecordColumns
from raydata_loaders.index.scanner import Draft, Found, PartWriter, Piece
from raydata_loaders.kinds.tokens import inputs
from raydata_loaders.kinds.tokens.chat_scan import scan_chats
from raydata_loaders.kinds.tokens.documents import Documents
from raydata_loaders.kinds.tokens.ends import Ends, item_of_each, repeated
from raydata_loaders.kinds.tokens.masks import ATTENTION, apply_masks, count_hidden, mask_names, notice_doubtful
from raydata_loaders.kinds.tokens.scan import LABELLED, Keywords, Seen, TokenMeta, TokenScanner, bad_rows
from raydata_loaders.transforms.tokenizer import name_the_end

PIECE_BYTES = (4 << 20, 32 << 20)  # A large file has larger pieces, as each leaves a file in the cache.
# A tokenizer takes about a hundred bytes for each character, so it gets a long file in stretches.
STRETCH_CHARACTERS = 1 << 20
_STRETCHES_AT_ONCE = 4
_BLANKS = ["\n", "\n\n", " "]
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")


def _stretches(blocks: Iterable[str]) -> Iterator[tuple[list[str], bool]]:
    """A few stretches at a time, and whether they are the last. Tokenizers break before a word's space anyway."""
    taken, text = list[str](), ""
    for block in blocks:
        text += block
        while len(text) > STRETCH_CHARACTERS:
            space = _BETWEEN_WORDS.search(text, STRETCH_CHARACTERS * 3 // 4, STRETCH_CHARACTERS)
            cut = space.start() if space else text.rfind("\n", 0, STRETCH_CHARACTERS) + 1 or STRETCH_CHARACTERS
            taken.append(text[:cut])
            text = text[cut:]
            if len(taken) == _STRETCHES_AT_ONCE:
                yield taken, False
                taken = []
    yield [*taken, text], True


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.large_string(), pa.null())


def _is_ids(kind: pa.DataType) -> bool:
    return pa.types.is_large_list(kind) and (pa.types.is_integer(kind.value_type) or kind.value_type == pa.null())


class TextScanner(TokenScanner):
    def __init__(self, keywords: Keywords) -> None:
        super().__init__(keywords)
        if keywords.tokenizer and keywords.eos is None:
            raise LoaderError(
                f"The tokenizer does not say which token ends a text. {name_the_end(keywords.tokenizer)}."
            )
        self._encoder = keywords.tokenizer or Bytes()
        self._eos = Bytes.eos if keywords.eos is None else keywords.eos
        self._size_of_texts = max(self._encoder.size, self._eos + 1)
        ids = self._encoder.encode(pa.array(_BLANKS, pa.large_string())).values.tolist()
        blanks = tuple(each for each in ids if not self._encoder.decode([each]).strip())
        self._of_texts = Ends(*self._encoder.marks, self._eos, blanks)
        # Ids that the user made have whatever marks they need, but for the end token.
        self._of_ids = Ends((), (), keywords.eos, blanks if keywords.tokenizer else ())

    def identity(self) -> Any:
        return [super().identity(), self.keywords.lists_as_text, PIECE_BYTES, STRETCH_CHARACTERS]

    def reads_in_natural_order(self, listing: Listing) -> bool:
        return all(name.lower().endswith(EXTENSIONS) for name in listing.names)

    def pieces(self, name: str, size: int) -> list[tuple[int, int]]:
        if not inputs.is_table(name, self.keywords.dialect):
            return [(0, size)]
        return self.keywords.dialect.pieces(name, size, min(max(size // 16, PIECE_BYTES[0]), PIECE_BYTES[1]))

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        given, documents = self.keywords, Documents(out)
        if not inputs.is_table(piece.file.name, given.dialect):
            if given.masked or given.text != "text":
                raise BadData("it is plain text, which has no columns", "Name only tables, or say its format=")
            self._whole_file(piece.file, documents, out)
            return documents.finish(shared=True)
        records = Records(piece.file, given.dialect, out.limits, out.notice)
        try:
            if given.messages is not None:
                scan_chats(given, records, piece, self._dtype(True), documents, out)
            else:
                masks = self._mask_columns(piece, out)
                for batch in records.batches([*given.prompt, given.text], out.reject, piece.start, piece.stop, masks):
                    self._rows(batch, documents, out)
        except NoColumn as bad:
            fix = 'Name the column with text=, prompt= or messages=. To take whole files as texts, pass format="txt"'
            raise BadData(bad.problem, fix) from None
        found = documents.finish(shared=piece.stop - piece.start == piece.file.size)
        return found._replace(counts=Counter(found.counts) + records.counts, lines=records.count)

    def _dtype(self, of_texts: bool) -> str:
        size = self._size_of_texts if of_texts else self.size
        return "uint16" if size <= 1 << 16 else "int32"

    def _whole_file(self, file: File, documents: Documents, out: PartWriter) -> None:
        encoder, begun = self._encoder, False
        documents.texts = True
        for texts, last in _stretches(Text(file, self.keywords.dialect.encoding, out.limits, "\r").blocks()):
            ids = encoder.encode(pa.array(texts, pa.large_string())).values
            if len(ids) or (begun and last):
                body = Ragged(ids, np.array([len(ids)]))
                parts = [body] if begun else [self._of_texts.opening([body]), body]
                parts += [self._of_texts.closing(body)] if last else []
                ids = np.concatenate([part.values for part in parts], dtype=self._dtype(True), casting="unsafe")
                documents.add(Ragged(ids, np.array([len(ids)])), np.zeros(1, np.int64), continues=begun)
                begun = True
        documents.empty += not begun

    def _column(self, name: str, values: pa.Array, bad: dict[int, BadData]) -> Ragged:
        """A column's ids. `bad` gets the rows that have none."""
        if _is_text(values.type):
            return self._encoder.encode(values.cast(pa.large_string()).fill_null(""))
        if not _is_ids(values.type):
            for at in np.flatnonzero(values.is_valid()).tolist():
                fix = "For chats, name the column with messages=" if pa.types.is_nested(values.type) else "Mend it"
                bad[at] = BadData(f"{name} is {values[at].as_py()!r:.40}, not text or a list of ids", fix)
            return repeated((), np.zeros(len(values), bool))
        lengths = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
        ids = values.flatten().cast(pa.int64(), safe=False).fill_null(-1).to_numpy()
        bad |= bad_rows(ids, bounds(lengths), self.size)
        return Ragged(ids, lengths)

    def _mask_columns(self, piece: Piece, out: PartWriter) -> list[str]:
        """Those that the table has, if it holds ids."""
        given = self.keywords
        records = Records(piece.file, given.dialect, out.limits)
        names = mask_names(given.train_on)

        def among(columns: Sequence[str]) -> list[str]:
            others = (name for name in names if name not in (*given.prompt, given.text))
            return [name for name in others if find_column(name, columns) is not None]

        if not records.typed or (inputs.is_columnar(piece.file.name, given.dialect) and not among(records.columns())):
            return []
        rows = records.rows([given.text], piece.start, piece.stop)
        first = next((values[0] for _, values in rows if not isinstance(values, BadData) and values[0]), None)
        return among(records.all_columns(piece.start, piece.stop)) if isinstance(first, list) else []

    def _rows(self, batch: RecordColumns, documents: Documents, out: PartWriter) -> None:
        given, count = self.keywords, len(batch.numbers)
        masks = dict(zip(batch.columns.schema.names, map(canonical, batch.columns.columns), strict=True))
        columns = {name: masks.pop(name) for name in (*given.prompt, given.text)}
        leading = next(iter(columns))  # A list may well be the answer to a prompt.
        if columns[leading].type == pa.large_string() and not given.lists_as_text:
            notice_lists(leading, columns[leading], batch.numbers, out.notice)
        bad: dict[int, BadData] = {}
        *prompts, body = (self._column(name, values, bad) for name, values in columns.items())
        filled = [column.type for column in columns.values() if column.null_count < count]
        texts, ids = any(map(_is_text, filled)), any(map(_is_ids, filled))
        documents.texts, documents.ids = documents.texts or texts, documents.ids or ids
        notice_doubtful(masks, batch.numbers, out.notice)
        body, learned = apply_masks(body, masks, bad)
        prompted = np.any([np.zeros(count), *(prompt.lengths for prompt in prompts)], axis=0)
        if (again := prompted & (body.lengths > 1) & np.isin(item_of_each(body, 0), self._of_texts.before[:1])).any():
            starts = bounds(body.lengths)[:-1][again]  # These answers have a start token of their own.
            body = Ragged(np.delete(body.values, starts), body.lengths - again)
            learned = np.delete(learned, starts)
        for at in np.flatnonzero((body.lengths == 0) & prompted).tolist():
            problem = f"{given.text} is empty after its prompt, so no token of it has a label"
            bad.setdefault(at, BadData(problem, "Give it an answer"))
        marks = Ragged(learned, body.lengths)
        documents.masks |= bool(masks and count_hidden(marks, prompted, bad))
        for at in sorted(bad):
            out.reject(int(batch.numbers[at]), bad[at])
        kept = body.lengths > 0
        kept[list(bad)] = False
        documents.empty += count - len(bad) - int(kept.sum())
        ends = self._of_texts if texts else self._of_ids
        before, closing = [ends.opening([*prompts, body]), *prompts], ends.closing(body)
        labelled = None
        if prompts or masks.keys() - {ATTENTION}:
            first = [Ragged(np.full(len(part.values), given.train_on == "all"), part.lengths) for part in before]
            last = Ragged((item_of_each(marks, -1) > 0).repeat(closing.lengths), closing.lengths)
            labelled = _joined([*first, marks, last], kept, "bool").values
        documents.add(_joined([*before, body, closing], kept, self._dtype(texts)), batch.numbers[kept], labelled)

    def _is_masked(self, draft: Draft, masking: Sequence[int]) -> bool:
        """Rows whose masks hide nothing are ordinary documents, which may be cut. The files `masking` have others."""
        if not (masking or self.keywords.masked):
            for _, part in draft.parts:
                part.columns.pop(LABELLED, None)
            return False
        if any(LABELLED not in part.columns for _, part in draft.parts):
            raise LoaderError(
                f"{draft.shown(masking[0])} has rows with masks, and other files or rows have none. Give all rows a "
                "mask, or make a loader of each kind and mix them."
            )
        return True

    def meta(self, draft: Draft, seen: Sequence[tuple[int, Seen]], continued: int) -> TokenMeta:
        given = self.keywords
        texts, ids = [number for number, it in seen if it.texts], [number for number, it in seen if it.ids]
        if texts and ids and not given.tokenizer:
            raise LoaderError(
                f"{draft.shown(ids[0])} has lists of ids, and {draft.shown(texts[0])} has text, which would become "
                "bytes. Pass the tokenizer that made the ids."
            )
        masked = self._is_masked(draft, [number for number, it in seen if it.masks])
        if not (texts or given.tokenizer):
            return TokenMeta(None, self.size, given.eos, masked, False, continued)
        return TokenMeta(self._encoder.table, self._size_of_texts, self._eos, masked, False, continued)


def _joined(parts: Sequence[Ragged], kept: np.ndarray, dtype: str) -> Ragged:
    """For each row that is `kept`, its share of all `parts` in turn."""
    lengths = np.stack([part.lengths[kept] for part in parts], axis=1)
    owners = np.tile(np.arange(len(parts), dtype=np.uint8), len(lengths)).repeat(lengths.ravel())
    ids = np.empty(len(owners), dtype)
    for number, part in enumerate(parts):
        if len(part.values):
            ids[owners == number] = part.values if kept.all() else part.values[kept.repeat(part.lengths)]
    return Ragged(ids, lengths.sum(axis=1))
