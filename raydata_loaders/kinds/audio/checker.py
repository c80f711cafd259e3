"""The second pass over a corpus: each entry meets its clip, and those that can be heard become utterances."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.columns import blobs, labels
from raydata_loaders.columns.codebook import ValueCounts, load_table, save_table
from raydata_loaders.columns.texts import Tokenizing
from raydata_loaders.errors import BadData, Skipped
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.parts import FileRef
from raydata_loaders.index.scanner import PartWriter
from raydata_loaders.kinds.audio.decoder import UNSEEN, Clip
from raydata_loaders.kinds.audio.entries import EntryChunk, place_in
from raydata_loaders.kinds.audio.formats.fields import Reach, TimeSpan
from raydata_loaders.kinds.audio.sidecars import Sidecars
from raydata_loaders.kinds.audio.speaker_folders import speaker_folders, speaker_of
from raydata_loaders.transforms.features import Features
from raydata_loaders.transforms.waves import resampled_length

_NOBODY = "unknown"


def hashed(*parts: object) -> int:
    """A signed 64-bit number that stands for `parts`. Stable splits depend on these exact values."""
    return int.from_bytes(
        hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest(), "little", signed=True
    )


@dataclass
class Checked:
    """What was found in one chunk. `ref` has its utterances, and `per_file` how many each input gave."""

    ref: FileRef | None = None
    per_file: Counter[int] = field(default_factory=Counter)
    skipped: list[Skipped] = field(default_factory=list)
    speakers: set[str] = field(default_factory=set)
    folders: dict[str, bool] = field(default_factory=dict)  # as `speaker_folders` gives them
    unseen: bool = False
    is_ids: set[bool] = field(default_factory=set)
    examples: dict[str, labels.Examples] = field(default_factory=dict)
    tally: ValueCounts = field(default_factory=ValueCounts)


@dataclass(frozen=True)
class EntryChecker:
    """`entries` is the catalog of manifests, which name `clips`, or of archives or tables, or of a folder with
    `sidecars`.
    """

    entries: Catalog
    clips: Catalog | None
    sidecars: Sidecars | None
    features: Features
    tokenizing: Tokenizing | None  # None if there are no transcripts
    columns: Sequence[str]
    frozen: Mapping[str, Sequence[str]]

    def _load(self, chunk: EntryChunk, ids: np.ndarray) -> tuple[pa.Table, dict[int, BadData]]:
        if self.sidecars:
            return self.sidecars.entries(self.entries, ids)
        return load_table(self.entries.places.cache, chunk.ref), {}

    def _clips(self, table: pa.Table, ids: np.ndarray, bad: dict[int, BadData]) -> tuple[np.ndarray, list[Clip]]:
        """Each entry's id in the catalog that has its sound, and its clip."""
        if self.clips is None:
            return ids, list(map(Clip, *(table[name].to_pylist() for name in Clip._fields)))
        catalog = self.clips
        numbers = catalog.index.arrays["of_entry"][ids]
        for at in np.flatnonzero(catalog.index.arrays["sizes"][numbers] < 0).tolist():
            problem = f"its clip, {catalog.shown(numbers[at])}, is missing"
            bad[at] = BadData(problem, "Restore it, or pass root= the folder that the paths count from")
        for at, number in enumerate(numbers.tolist() if catalog.index.damaged else ()):
            if damage := catalog.index.damaged.get(number):
                bad[at] = BadData(f"its clip, {damage.file}: {damage.reason}", damage.fix)
        return numbers, list(map(Clip._make, catalog.index.arrays["clips"][numbers].tolist()))

    def _length(self, clip: Clip, span: TimeSpan) -> int:
        """In samples at the features' rate, or for a ready mel in frames."""
        if clip == UNSEEN:
            self.entries.limits.check("clip_seconds", span.seconds, "its length in seconds")
            return max(1, round(span.seconds * self.features.sample_rate))
        if not clip.rate:
            return clip.samples
        first, last = span.within(clip.samples, clip.rate)
        return int(resampled_length(last - first, clip.rate, self.features.sample_rate))

    def _refusals(self, table: pa.Table) -> dict[int, BadData]:
        bad: dict[int, BadData] = {}
        for name, classes in self.frozen.items():
            labels.class_ids(name, table[f"label/{name}"].combine_chunks(), labels.numbered(classes), bad)
        for at in np.flatnonzero(table["transcript"].is_null().to_numpy()).tolist() if self.tokenizing else ():
            bad[at] = BadData("it has no transcript", "Add one, or pass text=False to do without any")
        return bad

    def _survey(self, table: pa.Table, files: np.ndarray, found: Checked) -> None:
        found.per_file = Counter(files.tolist())
        found.speakers = set(table["speaker"].unique().to_pylist())
        tokens, classes = [], {}
        if self.tokenizing:
            found.is_ids = set(table["is_ids"].unique().to_pylist())
            if self.tokenizing.builds_vocab:
                tokens.append(self.tokenizing.split(table["transcript"].combine_chunks(), Counter()))
        for name in self.columns:
            values, kinds = table[f"label/{name}"], table[f"kind/{name}"]
            for kind, (at, value) in labels.first_of_each(values, kinds).items():
                where = ", ".join(self._place(files[at], table["row"][at].as_py()))
                found.examples.setdefault(name, {})[kind] = (where, value)
            classes[name] = values.filter(pc.is_in(kinds, pa.array(["word", "missing", "int"], kinds.type)))
        found.tally = ValueCounts.of(tokens, classes)

    def _place(self, file: int, row: int) -> tuple[str, str]:
        unit = place_in(self.entries.index.name(file), self.entries.about.meta.get("by_line", ()))
        return self.entries.shown(file), f"{unit} {row:,}" if row else ""

    def check(self, chunk: EntryChunk) -> Checked:
        ids, found = np.arange(chunk.first, chunk.first + chunk.count), Checked()
        table, bad = self._load(chunk, ids)
        bad = self._refusals(table) | bad
        bulk, clips = self._clips(table, ids, bad)
        files = self.entries.index.find(ids)[0]
        numbers = table["row"].to_numpy() + chunk.rows_before
        spans = map(TimeSpan, *(table[name].to_pylist() for name in TimeSpan._fields))
        cells = zip(clips, spans, *(table[name].to_pylist() for name in ("clip", "channels", "speaker")), strict=True)
        # Two archives may each have a 0001.wav.
        prefix = self.entries.index.name(chunk.file) if blobs.are_members(self.entries) else ""
        # Durations that count something else, such as milliseconds, say nothing new.
        in_seconds = self.clips is None or self.clips.index.tables["units"][chunk.file] in (None, 1)
        kept, rows, speakers = [], [], []
        by_folder = []
        for at, (clip, span, name, channels, speaker) in enumerate(cells):
            try:
                if at in bad:
                    raise bad[at]
                if clip.rate > 0 and in_seconds:
                    span.check_duration(clip.samples / clip.rate)
                length = self._length(clip, span)
            except BadData as error:
                found.skipped.append(error.at(*self._place(files[at], numbers[at])))
                continue
            is_span = span.reach >= Reach.FOR
            if span.reach == Reach.SAMPLES:
                span = TimeSpan(span.start / clip.rate, span.stop / clip.rate, Reach.UNTIL)
            if not speaker:
                by_folder.append(name)
            clip_name = hashed(prefix, name)
            own = (
                hashed(clip_name, *map("{:.4f}".format, (span.start, span.seconds)), channels) if is_span else clip_name
            )
            kept.append(at)
            speakers.append(speaker or speaker_of(name) or _NOBODY)
            rows.append((length, *clip, own, clip_name, *span))
            found.unseen |= clip == UNSEEN
        found.folders = speaker_folders(by_folder)
        if kept:
            names = ("length", *Clip._fields, "name", "clip_name", *TimeSpan._fields)
            fresh = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
            fresh |= {"bulk": bulk[kept], "row": numbers[kept], "speaker": pa.array(speakers, pa.large_string())}
            table = table.take(kept)
            table = pa.table({name: table[name] for name in table.schema.names} | fresh)
            self._survey(table, files[kept], found)
            found.ref = save_table(PartWriter(self.entries.places.cache, self.entries.limits), table)
        return found
