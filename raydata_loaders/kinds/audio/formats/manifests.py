"""Manifests: the files that list a speech corpus's utterances, and the rows of any of them."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import itertools
import json
import posixpath
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raydata_loaders.errors import BadData, first_few
from raydata_loaders.files.listing import File
from raydata_loaders.files.parsers import parsing
from raydata_loaders.files.text import Text
from raydata_loaders.formats.dialect import EXTENSIONS, Dialect, ending_of
from raydata_loaders.formats.headers import TITLE_ROWS
from raydata_loaders.formats.names import folded
from raydata_loaders.formats.quotes import JUDGED_TOP, Evidence, marks_by_row
from raydata_loaders.formats.records import Records, quiet
from raydata_loaders.formats.rows import HEAD_ROWS, Notify, RecordColumns, python_values
from raydata_loaders.kinds.audio.formats import kaldi, lhotse
from raydata_loaders.kinds.audio.formats.cells import cells
from raydata_loaders.kinds.audio.formats.fields import Fields, ManifestRow
from raydata_loaders.options import Limits

ENDINGS = (*EXTENSIONS, ".scp", ".list", ".lst")
_COMMON_VOICE_DURATIONS = "clip_durations.tsv"
_UNSETTLED = ["audio", "column 2", "column 3"]  # a list in which either may be the transcript
_LENGTHS = ("audio_lengths", "mel_lengths", "valid")


def is_kaldi(name: str) -> bool:
    return name.lower().endswith(".scp") or posixpath.basename(name) == kaldi.SEGMENTS


def _first_record(file: File, dialect: Dialect, limits: Limits) -> dict[str, Any]:
    """Empty unless the first line is a JSON object."""
    with contextlib.suppress(BadData, ValueError, RecursionError, StopIteration):
        first = json.loads(next(filter(str.strip, Text(file, dialect.encoding, limits).lines())))
        return first if isinstance(first, dict) else {}
    return {}


def is_json_lines(file: File, dialect: Dialect, limits: Limits) -> bool:
    """Whether a file that is called .json has a record on each line, as NeMo's have."""
    return any(isinstance(value, str) for value in _first_record(file, dialect, limits).values())


def is_lhotses(file: File, dialect: Dialect, limits: Limits) -> bool:
    return lhotse.kind_of(list(_first_record(file, dialect, limits))) is not None


def as_json_lines(name: str) -> str:
    """The name under which such a file is split into pieces, and its rows are counted in lines."""
    return re.sub(r"(?i)\.json(?=(\.\w+)?$)", ".jsonl", name)


def _renamed(name: str, old: str, new: str) -> str | None:
    return name.replace(old, new) if old in name and ending_of(name) in (".json", ".jsonl") else None


def leader(name: str) -> str | None:
    """The file that, if it lies beside one of this name, lists the utterances in its place."""
    return kaldi.SEGMENTS if name == kaldi.SCRIPT else _renamed(name, lhotse.RECORDINGS, lhotse.SUPERVISIONS)


def companions(name: str, fields: Fields) -> list[str]:
    """The files that, if they lie beside one of this name, say more about its utterances."""
    if name in (kaldi.SCRIPT, kaldi.SEGMENTS):
        return [other for other in kaldi.companions(fields) if other != name]
    if other := _renamed(name, lhotse.SUPERVISIONS, lhotse.RECORDINGS):
        return [other]
    return [_COMMON_VOICE_DURATIONS] if name.endswith(".tsv") else []


def _list_names(rows: Sequence[Sequence[str]]) -> list[str] | None:
    """The columns of a list with no header: LJSpeech's, or Tacotron's with or without speakers' numbers."""
    paths = all(re.search(r"\.[A-Za-z]\w{1,3}$", row[0].strip()) for row in rows)
    if len(rows[0]) < 3:
        return ["audio", "text"][: len(rows[0])] if paths or len(rows[0]) == 2 else None
    full = [row for row in rows if len(row) == 3]
    for at in (1, 2) if len(rows[0]) == 3 else ():
        if all(row[at].strip().isdigit() for row in full):
            return ["audio", "speaker", "text"] if at == 1 else ["audio", "text", "speaker"]
    if len(rows[0]) > 3 or (paths and not any(row[1] == row[2] for row in full)):
        return None
    pairs = ((row[1][:100].casefold(), row[2][:100].casefold()) for row in full[:20])
    likeness = statistics.mean(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
    return ["audio", "original", "text"] if likeness > 0.5 else _UNSETTLED


@dataclasses.dataclass(frozen=True)
class SpeechManifest:
    """One manifest, with the files `beside` it by their names. A bad one raises `BadData`."""

    file: File
    beside: Mapping[str, File]
    fields: Fields
    dialect: Dialect
    limits: Limits
    notice: Notify = quiet

    def _text(self, file: File) -> Text:
        return Text(file, self.dialect.encoding, self.limits, self.dialect.for_stray_cr)

    def _title_lines(self) -> int:
        """How many lines stand above a header, as in any table. A title has fewer cells, or a blank line after it."""
        above: list[int] = []
        for line in itertools.islice(self._text(self.file).lines(), HEAD_ROWS):
            row = [name for cell in re.split("[,;|\t]", line) if (name := cell.strip('" '))]
            is_below_title = len(row) > max(above, default=0) or above[-1:] == [0]
            if is_below_title and len(set(map(folded, row))) == len(row) > 1 and self.fields.names_audio(row):
                return len(above)
            above.append(len(row))
            if sum(map(bool, above)) > TITLE_ROWS + 1:
                break
        return 0

    def settled(self) -> Dialect:
        """The user's dialect, with what the first lines show."""
        dialect = self.dialect
        if dialect.format_of(self.file.name) not in ("txt", "csv", "tsv"):
            return dialect
        below_title = itertools.islice(self._text(self.file).lines(), self._title_lines(), None)
        lines = list(itertools.islice(filter(str.strip, below_title), HEAD_ROWS)) or [""]
        mark = dialect.delimiter or next((mark for mark in "|\t" if mark in lines[0]), None)
        rows = [line.split(mark) if mark else [line] for line in lines]
        headed = self.fields.names_audio(
            [cell.strip('" ') for cell in (rows[0] if mark else re.split("[,;]", lines[0]))]
        )
        if mark is None and (headed or dialect.format_of(self.file.name) == "csv"):
            return dataclasses.replace(dialect, format="csv")
        names = dialect.names or (None if headed else _list_names(rows))
        quoting = dialect.quoting
        if quoting is None and mark == "|" and not headed:  # Lists wrap no field, unless they were saved again as CSV.
            marks = marks_by_row(self._text(self.file).lines(), mark, len(names or ()), JUDGED_TOP)
            quoting = None if Evidence(lines, marks).quoted else False
        form = dialect.format_of(self.file.name) if mark not in ("|", None) else "tsv"
        return Dialect(
            names, dialect.encoding, mark or "|", quoting, "tsv" if form == "txt" else form, dialect.stray_cr
        )

    @functools.cached_property
    def _records(self) -> Records:
        return Records(self.file, self.settled(), self.limits, self.notice)

    @functools.cached_property
    def _header(self) -> list[str]:
        return self._records.columns()

    @property
    def _is_json(self) -> bool:
        return self.dialect.format_of(self.file.name) in ("json", "jsonl")

    @property
    def typed(self) -> bool:
        return not is_kaldi(self.file.name) and self._records.typed

    @property
    def count(self) -> int:
        """After reading a range, how many row numbers it spans."""
        return 0 if is_kaldi(self.file.name) else self._records.count

    def _by_key(self) -> list[dict[str, Any]]:
        """SpeechBrain's JSON: one object, with a record under each utterance's name."""
        if ending_of(self.file.name) == ".json":
            with parsing("JSON", file=self.file):
                whole, _ = json.JSONDecoder().raw_decode("".join(self._text(self.file).blocks()).lstrip())
            records = list(whole.values()) if isinstance(whole, dict) else []
            if all(isinstance(record, dict) for record in records) and self.fields.names_audio(list(*records[:1])):
                return records
        names = [repr(name[:40]) for name in self._header]
        raise BadData(
            f"none of its columns is known to name clips. It has {first_few(names)}",
            'Name that column with fields={"audio": ...}, and give names= if the file has no header',
        )

    @property
    def is_a_toolkits(self) -> bool:
        """Whether it is Kaldi's or Lhotse's, which are no plain tables."""
        if is_kaldi(self.file.name):
            return self.file.location.name in (kaldi.SCRIPT, kaldi.SEGMENTS)
        return self._is_json and bool(lhotse.kind_of(self._header))

    def recognised(self) -> bool:
        """Whether its first rows show that it lists utterances."""
        try:
            if self.is_a_toolkits or is_kaldi(self.file.name):
                return self.is_a_toolkits
            if self.fields.names_audio(self._header):
                return True
            return self.file.size < 1 << 26 and bool(self._by_key())
        except BadData:
            return False

    def _of_batch(self, batch: RecordColumns) -> Iterator[ManifestRow]:
        names, heavy = batch.columns.schema.names, {*self.fields.candidates("audio"), *self.fields.candidates("mel")}
        columns = [
            cells(column, field) if field.name in heavy else python_values(column)
            for column, field in zip(batch.columns.columns, batch.columns.schema, strict=True)
        ]
        for number, *values in zip(batch.numbers.tolist(), *columns, strict=True):
            yield ManifestRow(number, dict(zip(names, values, strict=True)))

    def _of_table(self, start: int, stop: int) -> Iterator[ManifestRow]:
        names = self.fields.among(self._records.all_columns(start, stop))
        required = self.fields.required
        optional = [name for name in names if name not in required]
        optional += [name for name in _LENGTHS if name in self._header and name not in names]
        for block in self._records.blocks(required, start, stop, optional):
            if batch := block.batch():
                yield from self._of_batch(batch)
                continue
            for number, values in block.rows():
                if isinstance(values, BadData):
                    yield ManifestRow(number, values)
                    continue
                record = dict(zip(required + optional, values, strict=True))
                if isinstance(audio := record.get("audio"), dict):
                    record["audio"] = audio.get("path")
                yield ManifestRow(number, record)

    def _with_durations(self, rows: Iterator[ManifestRow], file: File) -> Iterator[ManifestRow]:
        listed = Records(file, Dialect(quoting=False), self.limits).rows(["clip", "duration[ms]"])
        pairs = (values for _, values in listed if not isinstance(values, BadData))
        seconds = {clip: int(length) / 1000 for clip, length in pairs if length.isdecimal()}
        for row in rows:
            if isinstance(row.record, dict):
                row.record.setdefault("duration", seconds.get(row.record.get("path")))
            yield row

    def rows(self, start: int, stop: int) -> Iterator[ManifestRow]:
        """Those that begin in a range of its bytes. A file that has others beside it is read whole."""
        if is_kaldi(self.file.name):
            return kaldi.rows(self.file, self.beside, self.fields, self._text)
        other = next(iter(self.beside.values()), None)
        if not self._header or not self.file.size:
            return iter(())
        if self._header == _UNSETTLED and "text" not in self.fields.named:
            problem = "its third column is no normalised form of its second, so either may be the transcript"
            raise BadData(problem, 'Say which, as with names=["audio", "text", "speaker"]')
        if self._is_json and (kind := lhotse.kind_of(self._header)) and not self.fields.names_audio(self._header):
            return lhotse.rows(self._records, kind, other and Records(other, Dialect(), self.limits), start, stop)
        if not self.fields.names_audio(self._header):
            return itertools.starmap(ManifestRow, enumerate(self._by_key(), 1))
        rows = self._of_table(start, stop)
        return self._with_durations(rows, other) if other and "client_id" in self._header else rows
