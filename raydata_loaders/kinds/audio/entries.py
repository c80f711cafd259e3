"""The first pass over manifests, archives and tables: their rows are checked, and saved in chunks.

A sample of this scan is an entry: a row as it is listed. `utterances.py` makes the loader's samples of them.
"""

from __future__ import annotations

import functools
import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from raydata_loaders.arrays import Ragged
from raydata_loaders.columns import blobs, labels
from raydata_loaders.columns.codebook import save_table
from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import File, Listing, composed
from raydata_loaders.files.maps import check_unchanged
from raydata_loaders.files.streams import Stretch, in_memory
from raydata_loaders.formats import tars
from raydata_loaders.formats.dialect import EXTENSIONS, Dialect
from raydata_loaders.formats.records import counted_in
from raydata_loaders.index.parts import FileRef
from raydata_loaders.index.scanner import Draft, Found, PartWriter, Piece, Runner, Scanner
from raydata_loaders.kinds.audio import decoder
from raydata_loaders.kinds.audio.decoder import UNSEEN, Clip
from raydata_loaders.kinds.audio.formats import manifests
from raydata_loaders.kinds.audio.formats.cells import Embedded
from raydata_loaders.kinds.audio.formats.fields import ROLES, Fields, ManifestRow, Picker, TimeSpan
from raydata_loaders.kinds.audio.formats.manifests import SpeechManifest
from raydata_loaders.kinds.audio.probe import Levels, check_levels, probe
from raydata_loaders.kinds.audio.scan import VERSION, FeatureOptions

FULL_SCALE = 32768
# What holds the sound: each entry's own file, a member of its archive, or a column of the catalog.
PATHS, MEMBERS, FILE, AUDIO, MEL = "paths", "members", blobs.CELL, "audio", "mel"

_PIECE_BYTES = 4 << 20
_CHUNK_ROWS = 1 << 14
_CHUNK_BYTES = 64 << 20
_COLUMNS = {
    "row": pa.int64(),
    "clip": pa.large_string(),
    **dict(zip(TimeSpan._fields, (pa.float64(), pa.float64(), pa.int8()), strict=True)),
    "channels": pa.int64(),
    **dict.fromkeys(Clip._fields, pa.int64()),  # A ready mel's `samples` are its frames.
    "speaker": pa.large_string(),
    "transcript": pa.large_string(),
    "is_ids": pa.bool_(),  # The transcript is token ids, with spaces between them.
}


class EntryChunk(NamedTuple):
    """`count` entries from id `first` on, which follow `rows_before` rows of the input `file`."""

    ref: FileRef
    file: int
    first: int
    count: int  # type: ignore[assignment]
    rows_before: int


def place_in(name: str, by_line: Sequence[str]) -> str:
    """What a row's number counts in this file."""
    return "line" if name in by_line else counted_in(name)


def narrowed(sound: np.ndarray) -> np.ndarray:
    """A waveform as it is stored: at the scale of 16 bits, and in 16 bits if that is exact."""
    scaled = sound * np.float32(FULL_SCALE)
    whole = scaled.clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16)
    return whole if np.array_equal(whole, scaled) else scaled


def table_of(rows: Sequence[Sequence[Any]], columns: Sequence[str]) -> pa.Table:
    """Each row has `_COLUMNS`, and then the spelling and the kind of each label."""
    types = _COLUMNS | {f"{part}/{name}": pa.large_string() for name in columns for part in ("label", "kind")}
    return pa.table(list(zip(*rows, strict=True)), schema=pa.schema(types))


def _text(what: str, value: Any) -> str | None:
    """A number in a JSON file may stand for a name or a word."""
    if value is None or (isinstance(value, str) and value.isascii()):
        return value
    if isinstance(value, float) and math.isnan(value):  # pandas's empty cell
        return None
    if isinstance(value, int | float):
        return str(value)
    if not isinstance(value, str) or value.encode(errors="ignore").decode() != value:
        raise BadData(
            f"its {what} is {value!a:.40}, which is not text", f"Mend it, or name another column with {what}="
        )
    return composed(value)


def _waveform(cell: Embedded, rate: Any, levels: Levels) -> tuple[np.ndarray, int]:
    values, rate = cell.value, cell.rate or rate
    if not isinstance(rate, int | float) or not 0 < rate < 1 << 24 or rate % 1:
        raise BadData(f"its waveform has the sample rate {rate!r:.20}", 'Give each row a column "sample_rate"')
    if values.ndim > 2 or not values.size or not (values.dtype.kind == "f" or values.dtype == np.int16):
        raise BadData(f"it holds {values.dtype} {list(values.shape)}, not a waveform of floats or int16", "Mend it")
    values = values.reshape(len(values), -1).astype(np.float32) / (FULL_SCALE if values.dtype == np.int16 else 1)
    if not np.isfinite(values).all():
        raise BadData("it has samples that are NaN or infinite", "Mend it")
    by_sample = values.T if values.shape[0] < values.shape[1] else values
    check_levels(by_sample, levels)
    return decoder.mixed(by_sample, 0 if levels.channel is None else 1 << levels.channel), int(rate)


class Collector:
    """The entries of one piece."""

    def __init__(self, pick: Picker, feature_options: FeatureOptions, typed: bool, out: PartWriter) -> None:
        self._pick, self._feature_options, self._typed, self._out = pick, feature_options, typed, out
        self._rows, self._bulk, self._bytes = list[Sequence[Any]](), list[Any](), 0
        self._chunks, self._shapes = list[tuple[FileRef, int]](), dict[tuple[int, int], None]()
        self._holds: str | None = None
        self._has_text = False

    def _probe(self, stretch: Stretch, row: int) -> Clip:
        notice = functools.partial(self._out.notice, row=row)
        return probe(stretch, self._out.limits, self._feature_options.levels, notice)

    def _sound(self, record: Mapping[str, Any], cells: Mapping[str, Any], row: int) -> tuple[str, str, Clip, Any]:
        """What holds it, its name, its length, and what to keep of it. `cells` has the row's values by role."""
        cell = cells["audio" if "audio" in cells else "mel"]
        if isinstance(cell, tars.TarMember):
            assert self._out.file
            clip = self._probe(Stretch(self._out.file, cell.offset, cell.size, 1 << 14), row)
            return MEMBERS, cell.name.encode(errors="backslashreplace").decode(), clip, cell
        if isinstance(cell, str) and "audio" in cells and "\0" not in cell:
            return PATHS, cell.strip(), UNSEEN, None
        if not isinstance(cell, Embedded):
            raise BadData(f"its audio is {cell!r:.40}, not a path, a file's bytes, a waveform or a mel", "Mend it")
        if isinstance(cell.value, bytes):
            holds, values = FILE, np.frombuffer(cell.value, np.uint8)
            clip = self._probe(in_memory(cell.value, cell.path or "clip"), row)
        elif record.get("valid") is False:
            raise BadData("it is marked as not valid", "Filter it out")
        elif "audio" in cells:
            sound, rate = _waveform(cell, cells.get("sample_rate"), self._feature_options.levels)
            holds, values = AUDIO, narrowed(sound[: record.get("audio_lengths") or None])
            clip = Clip(len(values), rate, 0)
        else:
            holds, values = MEL, self._feature_options.checked_mel(cell.value)[: record.get("mel_lengths") or None]
            clip, self._shapes[values.shape] = Clip(len(values), 0, 0), None
        # With no name of its own, a clip is known by its contents.
        return holds, cell.path or f"{crc32(values):08x}-{len(values)}", clip, values

    def _add(self, row: int, record: Mapping[str, Any] | BadData, channels: int | None) -> None:
        """Raises `BadData` for a bad row."""
        if isinstance(record, BadData):
            raise record
        roles = self._pick.roles(record)
        if "audio" not in roles and "mel" not in roles:
            raise BadData("it names no clip", "Fill it in")
        cells = {role: record[name] for role, name in roles.items()}
        span = TimeSpan()
        # Beside audio that is in the row, times and a channel only tell where it was cut from.
        if isinstance(cells.get("audio"), str):
            span = self._pick.span(record, roles)
            channels = self._pick.channels(record, roles) if channels is None else channels
        said: Any = cells.get("text")
        is_ids = isinstance(said, list) and all(type(each) is int and 0 <= each < 1 << 31 for each in said)
        text = " ".join(map(str, said)) if is_ids else _text("text", said)
        text = text and (text if self._typed else text.strip())
        pairs = zip(self._pick.fields.labels, self._pick.labels(record), strict=True)
        spelt = [part for name, value in pairs for part in labels.spell(name, value, self._typed)]
        speaker = _text("speaker", cells.get("speaker"))
        holds, name, clip, bulk = self._sound(record, cells, row)
        if holds != (self._holds or holds):
            raise BadData(f"it holds {holds}, and the rows above it hold {self._holds}", "Use one kind")
        if holds == MEL and self._bulk and bulk.shape[1] != self._bulk[-1].shape[1]:
            self._flush()
        if not name.isascii():
            _text("audio", name)
        self._holds, self._has_text = holds, self._has_text or text is not None
        self._rows.append((row, name, *span, channels or 0, *clip, speaker and speaker.strip(), text, is_ids, *spelt))
        self._bulk.append(bulk)
        self._bytes += getattr(bulk, "nbytes", 0)
        if len(self._rows) >= _CHUNK_ROWS or self._bytes >= _CHUNK_BYTES:
            self._flush()

    def _flush(self) -> None:
        if not self._rows:
            return
        table, out = table_of(self._rows, self._pick.fields.labels), self._out
        self._chunks.append((save_table(out, table), len(table)))
        if self._holds == MEMBERS:
            out.write(len(table), blobs.of_members(self._bulk), {})
        elif self._holds and self._holds != PATHS:
            lengths = np.array(list(map(len, self._bulk)))
            out.write(len(table), {self._holds: Ragged(np.concatenate(self._bulk), lengths)}, {})
        self._rows, self._bulk, self._bytes = [], [], 0

    def collect(self, rows: Iterator[ManifestRow]) -> Found:
        for listed in rows:
            try:
                self._add(*listed)
            except BadData as bad:
                self._out.reject(listed.number, bad)
        self._flush()
        # Two shapes are enough to show that they differ, and so are two widths.
        shapes = [*list(self._shapes)[:2], *{shape[1]: shape for shape in self._shapes}.values()]
        info = PieceSummary(self._chunks, self._holds, self._has_text, shapes)
        return Found(sum(count for _, count in self._chunks), info)


class PieceSummary(NamedTuple):
    """Of one piece."""

    chunks: list[tuple[FileRef, int]]
    holds: str | None
    has_text: bool
    mel_shapes: list[tuple[int, int]]


class EntriesMeta(NamedTuple):
    holds: str
    has_text: bool
    n_mels: int | None  # of ready mels
    by_line: Sequence[str] = ()


def chunks_of(tables: Mapping[str, Any]) -> list[EntryChunk]:
    return [EntryChunk(FileRef(*ref), *rest) for ref, *rest in tables["chunks"]]


@dataclass(frozen=True)
class EntryScanner(Scanner):
    """`beside` and `by_line` are as `Inputs` has them."""

    recipe = "audio"
    extensions = (*manifests.ENDINGS, *tars.ENDINGS)

    fields: Fields
    dialect: Dialect
    feature_options: FeatureOptions
    beside: Mapping[str, Mapping[str, File]] = field(default_factory=dict)
    by_line: Sequence[str] = ()

    def identity(self) -> Any:
        options = self.feature_options
        beside = [file[1:] for files in self.beside.values() for file in files.values()]
        mels = [options.bands_first, "n_mels" in options.given and options.features.n_mels, options.features.padded]
        return ["entries", asdict(self.fields), self.dialect.options(), options.levels, mels, beside, VERSION]

    def _parsed_as(self, name: str) -> str:
        return manifests.as_json_lines(name) if name in self.by_line else name

    def reads_in_natural_order(self, listing: Listing) -> bool:
        return all(name.lower().endswith(EXTENSIONS) for name in listing.names)

    def pieces(self, name: str, size: int) -> list[tuple[int, int]]:
        if tars.is_tar(name) or manifests.is_kaldi(name) or name in self.beside:
            return [(0, size)]
        name = self._parsed_as(name)
        return self.dialect.pieces(name, size, _CHUNK_BYTES if counted_in(name) == "record" else _PIECE_BYTES)

    def reads_all(self, file: File) -> bool:
        return not tars.is_tar(file.name) and self.dialect.format_of(file.name) not in ("parquet", "arrow")

    def ahead(self, piece: Piece) -> list[tuple[int, int]]:
        """An archive's headers lie all through it, and a request for each would take longer than its bytes do."""
        whole = piece.stop - piece.start == piece.file.size
        return [(0, piece.file.size)] if whole else super().ahead(piece)

    def wants_a_copy(self, file: File) -> bool:
        return tars.is_tar(file.name)

    def place(self, name: str, row: int) -> str:
        return f"{place_in(name, self.by_line)} {row:,}"

    def _of_tar(self, piece: Piece, fields: Fields, out: PartWriter) -> Iterator[ManifestRow]:
        ending, tar, stems = self.fields.named.get("audio"), tars.Tar(piece.file, out.limits), dict[str, str]()
        wanted = [*ROLES["text"], "lab", *ROLES["speaker"], *map(str.lower, fields.required)]
        samples = tar.samples([f".{ending.lower().lstrip('.')}"] if ending else decoder.SOUNDS)
        if not samples:
            raise BadData(
                "none of its members is a sound file", 'If they have another ending, pass fields={"audio": ...}'
            )
        for row, sample in enumerate(samples, 1):
            stem, own_ending = posixpath.splitext(sample.main.name)
            if (first := stems.setdefault(stem, own_ending)) != own_ending:
                problem = f"{sample.main.name} lies beside {stem}{first}, so one clip may be there twice"
                out.notice("twin_clips", problem, f'Pick one ending, as with fields={{"audio": "{first[1:]}"}}', row)
            try:
                record = tar.record(sample, wanted)
                yield ManifestRow(row, {"txt": record.get("lab"), **record, "audio": sample.main}, 0)
            except BadData as bad:
                yield ManifestRow(row, bad)

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        if tars.is_tar(piece.file.name):
            fields = Fields({**self.fields.named, "audio": "audio"}, self.fields.labels)
            return Collector(Picker(fields), self.feature_options, False, out).collect(self._of_tar(piece, fields, out))
        beside = self.beside.get(piece.file.name, {})
        file = piece.file._replace(name=self._parsed_as(piece.file.name))
        opened = functools.partial(SpeechManifest, file, beside, self.fields, self.dialect, out.limits)
        manifest = opened(out.notice)
        pick = Picker(self.fields, lambda: opened().rows(0, self.pieces(piece.file.name, file.size)[0][1]), out.notice)
        rows = manifest.rows(piece.start, piece.stop)
        found = Collector(pick, self.feature_options, manifest.typed, out).collect(rows)
        for file in beside.values():
            check_unchanged(file)
        return found._replace(lines=manifest.count)

    def merge(self, draft: Draft, run: Runner) -> None:
        chunks, has_text, first = [], False, 0
        holders, shapes = dict[str | None, int](), dict[tuple[int, int], int]()
        for number, before, found in draft.pieces():
            summary = PieceSummary(*found.info)
            for ref, count in summary.chunks:
                chunks.append(EntryChunk(FileRef(*ref), number, first, count, before))
                holders.setdefault(summary.holds, number)
                first += count
            for frames, width in summary.mel_shapes:
                shapes.setdefault((frames, width), number)
            has_text |= summary.has_text
        (holds, one), *others = holders.items()
        for other, number in others:
            raise LoaderError(
                f"{draft.shown(number)}: it holds {other}, and {draft.listing.names[one]} holds {holds}. "
                "Pass one kind, or make a loader of each and mix() them."
            )
        n_mels = self.feature_options.bands_of(draft, shapes) if shapes else None
        draft.tables = {"chunks": chunks}
        draft.meta = EntriesMeta(holds or PATHS, has_text, n_mels, self.by_line)._asdict()
        if holds == MEMBERS:
            blobs.declare(draft)
