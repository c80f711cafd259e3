"""Audio: a sample is one utterance, which is a whole clip or a span of one, as sound or as a ready mel."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from raydata_loaders import user_code
from raydata_loaders.arrays import Column, Ragged
from raydata_loaders.columns.vocab import vocab_from
from raydata_loaders.digests import digest
from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import STORE_MARK
from raydata_loaders.formats import tars
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.metadata import SampleColumn
from raydata_loaders.index.protocols import Description, Rows, Storage
from raydata_loaders.index.reader import BadRows, Read, Reader, Request
from raydata_loaders.index.store.shards import Samples
from raydata_loaders.kinds.audio.decoder import READY
from raydata_loaders.kinds.audio.entries import AUDIO, MEL, narrowed, place_in
from raydata_loaders.kinds.audio.formats.fields import Fields, Reach, TimeSpan
from raydata_loaders.kinds.audio.formats.manifests import SpeechManifest, is_kaldi
from raydata_loaders.kinds.audio.renderer import Rendered, Renderer
from raydata_loaders.kinds.audio.row_options import RowOptions
from raydata_loaders.kinds.audio.scan import INDEX_COLUMNS, index_columns_of
from raydata_loaders.kinds.audio.speaker_folders import NAME_THEM
from raydata_loaders.kinds.audio.speakers import Speakers, has_numbered_speakers
from raydata_loaders.kinds.audio.utterances import AudioMeta
from raydata_loaders.plan.batching import Budget
from raydata_loaders.plan.state import Identity, differences, earlier_records
from raydata_loaders.transforms.draws import hashes
from raydata_loaders.transforms.features import Features, mel_bank

_KEYS = {"id", "valid", "mel", "audio", "start", "length", "speed", "text"}
_KEYS |= {"speaker", "speaker_embedding", "sample_rate"}


def _batch_key(column: str) -> str:
    """A column that is called as one of a batch's own keys gets an underscore."""
    return f"{column}_" if column.removesuffix("_lengths") in _KEYS else column


class AudioReader(Reader):
    """With `text`, whole utterances come with their transcripts, if the data has any."""

    derived = ("speakers", "vocabulary and labels")
    lengths_keys = MappingProxyType({"mel": "length"})

    def __init__(self, catalog: Catalog, speakers: Speakers, shaping: RowOptions, text: bool, dialect: Dialect) -> None:
        super().__init__(catalog)
        self._dialect = dialect
        self._speakers, self._shaping, self.meta = speakers, shaping, AudioMeta(**catalog.about.meta)
        self.features = features = Features(**catalog.about.options["features"])
        self._text = text and self.meta.has_text and shaping.len_crop is None
        self._listed = self.meta.encoding is not None  # The samples are rows, not whole inputs.
        self.groupings = ("file", "speaker", *["clip"] * self._listed)
        if shaping.max_frames is not None:
            fix = "Raise it, leave long clips out with max_seconds=, or pass len_crop="
            self.batching = Budget(shaping.max_frames, "max_frames", fix, sync=shaping.sync)
        for name, value in (("scale", shaping.normalize.scale), ("shift", shaping.normalize.shift)):
            if value.size not in (1, self.meta.n_mels):
                raise LoaderError(
                    f"{name} has {value.size} values. Pass one, or {self.meta.n_mels}: one for each band."
                )
        rates, bank = catalog.summary("rate"), None
        if shaping.needs_sound and not rates.least:
            raise LoaderError(
                f"{catalog.places.base}: it has ready mels, and audio, speed= and augment= need sound. Pass the clips, "
                "or a store that was prepared from a loader with one of those."
            )
        if "mel" in shaping.outputs and rates.greatest:
            name = f"bank-{digest(features.recorded())}"
            bank = catalog.places.cache.arrays(name, lambda: ({"bank": mel_bank(features)}, []))
        self._renderer = Renderer(features, self.meta.n_mels, shaping, bank, self.meta.stated)

    def options(self) -> dict[str, Any]:
        normalize, options, meta = self._shaping.normalize, self.catalog.about.options, self.meta
        return {
            **self._shaping.options(),
            "scale and shift": digest([normalize.scale.tolist(), normalize.shift.tolist()]),
            "features": digest(self.features.recorded()),
            "speakers": self._speakers.fingerprint,
            **{name: options[name] for name in ("channel", "bands_first") if name in options},
            **({"text": self._text, "columns": list(meta.columns)} if self._listed else {}),
            **({"vocabulary and labels": meta.encoding} if self._text or meta.columns else {}),
        }

    def row_bytes(self) -> int:
        frames = self._renderer.width or int(self.catalog.summary("frames").mean)
        per_frame = {"mel": self.meta.n_mels, "audio": self.features.hop}
        return 4 * frames * sum(per_frame[name] for name in self._shaping.outputs)

    @functools.cached_property
    def _vocab(self) -> Any:
        return vocab_from(self.catalog.index.tables.get("vocab"), self.meta.characters)

    def tables(self) -> dict[str, Any]:
        labels = {name: list(classes) for name, classes in self.catalog.index.tables.get("labels", {}).items()}
        return {
            "speakers": list(self._speakers.names),
            **({"vocab": self._vocab, "labels": labels} if self._listed else {}),
        }

    def padding(self) -> dict[str, float | None]:
        return {"mel": None}

    def without_augmentation(self) -> AudioReader:
        shaping = self._shaping
        if not (shaping.speed or shaping.augments or shaping.masks):
            return self
        plain = dataclasses.replace(shaping, speed=(), augments=(), masks=())
        return AudioReader(self.catalog, self._speakers, plain, self._text, self._dialect)

    def earlier_defaults(self, saved: Identity, now: Identity) -> str:
        found = differences(saved.stream, now.stream)
        if "text" in now.stream and "text" not in saved.stream:
            return " Earlier releases passed over a folder's manifest, as a glob such as folder/**/*.wav does."
        if "speakers" in found and has_numbered_speakers(self.catalog):
            return " Earlier releases numbered a store's speakers anew, as with speakers= their ids sorted as text."
        if "speakers" in found and found.keys() <= {"speakers", "split", "samples"}:
            keyword = 'speaker=lambda path: path.split("/")[-2]'
            return f" Earlier releases took LibriSpeech's chapters for speakers, as with {keyword}."
        advice = earlier_records(saved, now)
        if "text" in now.stream and "data" in found and saved.files == now.files:
            advice += ' Earlier releases kept a clip whose duration is off, as with fields={"duration": None}.'
        return advice

    def id_tables(self) -> dict[str, Sequence[str]]:
        labels = self.catalog.index.tables.get("labels", {})
        tables = {"speakers": self._speakers.names, **{f"{name!r} classes": names for name, names in labels.items()}}
        if self._text:
            tables["tokens"] = self._vocab.tokens if self._vocab else [str(self.catalog.about.options.get("tokenizer"))]
        return tables

    def check_split(self, by: str | None) -> None:
        if by == "speaker" and self._speakers.nested:
            raise LoaderError(f"{self.catalog.places.base}: {self._speakers.nested}. {NAME_THEM}.")

    def group_names(self, by: str) -> Sequence[str]:
        return self._speakers.names if by == "speaker" else super().group_names(by)

    def groups(self, by: str, ids: np.ndarray) -> np.ndarray:
        if by == "clip":
            return self.catalog.index_column("clip_name", ids)
        return self._speakers.numbers(self.catalog, ids) if by == "speaker" else super().groups(by, ids)

    def keys(self, ids: np.ndarray) -> np.ndarray | None:
        return self.catalog.index_column("name", ids).view(np.uint64) if self._listed else None

    def names(self, by: str | None, ids: np.ndarray) -> np.ndarray:
        if self._listed and by == "clip":
            return self.catalog.index_column("clip_name", ids).view(np.uint64)
        return super().names(by, ids)

    def place(self, sample: int, row: int) -> dict[str, Any]:
        if not self._listed:
            return {}
        catalog, ids, found = self.catalog, np.array([sample]), dict[str, Any]()
        fetched = Gatherer(catalog, stage=False).fetch(ids, ["clip", *["transcript"] * self.meta.has_text])
        if row := int(catalog.index_column("row", ids)[0]):
            unit = place_in(catalog.index.name(int(catalog.index.find(ids)[0][0])), self.meta.by_line)
            found = {unit: row, "clip": fetched.strings("clip")[0]}
        if catalog.bulk and "clips" in catalog.bulk.index.arrays:
            found["clip"] = catalog.bulk.shown(int(catalog.index_column("bulk", ids)[0]))
        span = TimeSpan(*(catalog.index_column(name, ids)[0].item() for name in TimeSpan._fields))
        if span.reach >= Reach.FOR:
            found |= {"offset": span.start} | ({} if math.isnan(span.seconds) else {"duration": round(span.seconds, 6)})
        return found | ({"text": fetched.strings("transcript")[0]} if self.meta.has_text else {})

    def lengths(self, ids: np.ndarray | None, key: str | None = None) -> np.ndarray:
        """The most frames that a whole utterance's row can have."""
        most = self._renderer.most_frames(self.catalog.index_column("frames", ids), min(self._shaping.speed, default=1))
        return np.full_like(most, self._renderer.width) if self._renderer.width else most

    def length_options(self) -> Any:
        return [min(self._shaping.speed, default=None), self._renderer.width]

    def _seconds(self, ids: np.ndarray) -> np.ndarray:
        """Exact where the index has a clip's samples or a span's times, and else to within a frame."""
        frames, samples, rates = (self.catalog.index_column(name, ids) for name in ("frames", "samples", "rate"))
        features = self.features
        stated = [samples / np.maximum(rates, 1)]
        if self._listed:
            start, stop, reach = (self.catalog.index_column(name, ids) for name in TimeSpan._fields)
            stated[:0] = [stated[0] - start, stop - start * (reach >= Reach.UNTIL)]
        seconds = frames * features.hop / features.sample_rate
        for exact in stated:
            fits = (exact > 0) & (features.frames(np.rint(exact * features.sample_rate)) == frames)
            seconds = np.where(fits, exact.round(9), seconds)
        return seconds

    def _strings(self, name: str, ids: np.ndarray) -> pa.Array:
        return self.originals(ids, Gatherer(self.catalog, stage=False), [name])[name]

    def metadata(self) -> dict[str, SampleColumn]:
        catalog, classes = self.catalog, self.catalog.index.tables.get("labels", {})
        columns = {
            "seconds_" if "seconds" in self.meta.columns else "seconds": SampleColumn(self._seconds),
            "speaker": SampleColumn.of_classes(functools.partial(self.groups, "speaker"), self._speakers.names),
        }
        for name in ["clip", *["text"] * self.meta.has_text] if self._listed else ():
            columns[name] = SampleColumn(functools.partial(self._strings, name), stored=True, listed=False)
        if self._text:
            columns["text_lengths"] = SampleColumn.of_rows(functools.partial(catalog.index_column, "text/length"))
        for name in self.meta.columns:
            values = functools.partial(catalog.index_column, f"label/{name}")
            columns[_batch_key(name)] = SampleColumn.of_label(values, classes.get(name))
        return columns

    def overlong(self, frames: np.ndarray) -> np.ndarray:
        """Whether the features would have to cut utterances of so many frames."""
        shaping = self._shaping
        if shaping.len_crop or not self._renderer.width:
            return np.zeros(len(frames), bool)
        return self._renderer.most_frames(frames, min(shaping.speed, default=1), slack=False) > self._renderer.width

    def _bad(self, ids: np.ndarray, rendered: Rendered) -> BadRows:
        bad: BadRows = {}
        for at, error in rendered.bad.items():
            if not isinstance(error, BadData):
                bad[at] = error
                continue
            where = self.locate(int(ids[at]))
            place = "".join(f"{name} {where[name]:,}" for name in ("line", "record", "sample") if name in where)
            problem = f"its clip, {where['clip']}: {error.problem}" if "clip" in where else error.problem
            bad[at] = BadData(problem, error.fix).at(where["file"], place)
        return bad

    def _notes(self, ids: np.ndarray, rendered: Rendered) -> dict[str, np.ndarray]:
        """The keys that have one value or vector for each row, besides the crop's."""
        speed = {"speed": rendered.speeds.astype(np.float32)} if self._shaping.speed else {}
        labels = {_batch_key(name): self.catalog.index_column(f"label/{name}", ids) for name in self.meta.columns}
        return self._speakers.columns(self.catalog, ids) | speed | labels

    def read(self, request: Request) -> Read:
        ids, sizes = request.ids, request.sizes
        rendered, fetched = self._renderer.render(request, ["text"] * self._text)
        out = Read({}, self._bad(ids, rendered))
        for name, padded in rendered.outputs.items():
            out.columns[name] = Column.flat(padded.values, padded.boxes.shapes(sizes, *padded.values.shape[1:]))
            out.lengths[name] = rendered.lengths if name == "mel" else padded.filled
        first = next(iter(rendered.outputs.values()))
        out.count_padding(rendered.lengths if "mel" in out.columns else first.filled, first.boxes.widths, sizes)
        if audio := rendered.outputs.get("audio"):
            out.columns["audio_lengths"] = Column.of(audio.filled)
        rest = {"start": rendered.starts, "length": rendered.lengths, **self._notes(ids, rendered)}
        out.columns |= {name: Column.of(values) for name, values in rest.items()}
        if self._text:
            lengths = self.catalog.index_column("text/length", ids)
            counted = out.real, out.padded  # Only the sound's padding counts.
            fetched.copy("text", *out.add_ragged("text", lengths, request, np.zeros((), np.int32), "int64"))
            out.real, out.padded = counted
        return out

    def rows(self, request: Request) -> tuple[Rows, BadRows]:
        ids, rows = request.ids, dict[str, Any]()
        alone = dataclasses.replace(request, sizes=np.ones(len(ids), np.int64))
        rendered, fetched = self._renderer.render(alone, ["text"] * self._text)
        cropped = self._shaping.len_crop is not None
        for name, padded in rendered.outputs.items():
            if cropped or (name == "mel" and self._renderer.width):
                rows[name] = padded.values.reshape(len(ids), -1, *padded.values.shape[1:])
            else:
                rows[name] = Ragged(padded.values, padded.filled)
            if name == "audio" or not cropped:
                rows[f"{name}_lengths"] = padded.filled if name == "audio" else rendered.lengths
        rows |= {"sample_rate": np.full(len(ids), self.features.sample_rate)} if "audio" in rows else {}
        rows |= {"start": rendered.starts, "length": rendered.lengths} if cropped else {}
        if self._text:
            rows["text"] = Ragged(fetched.end_to_end("text"), self.catalog.index_column("text/length", ids), "int64")
        bad = self._bad(ids, rendered)
        return {**rows, **self._notes(ids, rendered), "valid": ~np.isin(np.arange(len(ids)), list(bad))}, bad

    def samples(self, ids: np.ndarray, gather: Gatherer) -> tuple[Samples, BadRows]:
        """Mels, or waveforms at the features' rate if this loader needs sound."""
        kind, ones = AUDIO if self._shaping.needs_sound else MEL, np.ones(len(ids), np.int64)
        renderer = dataclasses.replace(self._renderer, shaping=RowOptions(outputs=(kind,)), storing=True)
        ragged = ["clip", *("text", "transcript") * self.meta.has_text] if self._listed else []
        rendered, fetched = renderer.render(Request(ids, 0 * ones, ones, 0, gather), ragged)
        values, lengths = rendered.outputs[kind].values, rendered.outputs[kind].filled
        clip = (lengths, self.features.sample_rate, 0) if kind == AUDIO else READY
        samples = {
            kind: Ragged(narrowed(values) if kind == AUDIO else values, lengths),
            **index_columns_of(self.catalog.index_column("frames", ids), clip),
            **{name: fetched.whole(name) for name in ragged},
            **gather.whole(ids, [name for name in self.catalog.about.index_columns if name not in INDEX_COLUMNS]),
        }
        if self._listed:
            samples |= {"bulk": Column.of(0 * ones), "speaker": Column.of(self.groups("speaker", ids))}
        return samples, self._bad(ids, rendered)

    def storage(self) -> Storage:
        index, sound = self.catalog.index, self._shaping.needs_sound
        frames = self.catalog.sum_by_file("frames")
        sizes = 4 * frames * (self.features.hop if sound else self.meta.n_mels)
        tables, names = {**index.tables, "speakers": list(self._speakers.names)}, self._speakers.names
        tables["nested speakers"] = self._speakers.nested
        if self._listed:
            tables["merged folders"] = None
            return Storage(sizes, tables, [sound, self.meta.encoding, self.meta.sources, self._speakers.numbering])
        speakers = [names[number] for number in self._speakers.of_unit]
        return Storage(sizes, tables, AUDIO if sound else None, speakers)

    def settings(self) -> Any:
        return [self._own_options(), user_code.fingerprint_of([self._shaping.augments, self._shaping.masks])]

    def stamps(self, ids: np.ndarray, gather: Gatherer) -> np.ndarray:
        """Other files decide the numbers of speakers, classes and tokens, and may hold transcripts and spans."""
        catalog = self.catalog
        columns = [catalog.index_column(name, ids) for name in catalog.about.index_columns if name != "bulk"]
        columns += self._speakers.columns(catalog, ids).values()
        rows = np.hstack([np.ascontiguousarray(values).reshape(len(ids), -1).view(np.uint8) for values in columns])
        stamps = np.array(list(map(crc32, rows)), np.uint64)
        texts: Any = gather.whole(ids, ["transcript", "text"]) if self.meta.has_text else {}
        for ragged in texts.values():
            stamps = hashes(stamps, np.array(list(map(crc32, ragged.split()))))
        return stamps if (of_clips := super().stamps(ids, gather)) is None else hashes(stamps, of_clips)

    def dialect(self) -> Dialect | None:
        catalog = self.catalog
        if catalog.about.prepared or not self._listed or not catalog.index_column("row", np.zeros(1, np.int64))[0]:
            return None
        file = catalog.input(int(catalog.index.find(np.zeros(1, np.int64))[0][0]))
        if is_kaldi(file.name) or tars.is_tar(file.name):
            return None
        if file.name in self.meta.by_line:
            return dataclasses.replace(self._dialect, format="jsonl")
        fields = Fields(catalog.about.options.get("fields", {}), self.meta.columns)
        return (
            self._dialect
            if file.name == STORE_MARK
            else SpeechManifest(file, {}, fields, self._dialect, catalog.limits).settled()
        )

    def record_numbers(self, ids: np.ndarray) -> np.ndarray | None:
        return self.catalog.index_column("row", ids) if self._listed else None

    def originals(self, ids: np.ndarray, gather: Gatherer, names: Collection[str] | None = None) -> dict[str, pa.Array]:
        found = {"speaker": pa.array(self._speakers.names, pa.string()).take(self.groups("speaker", ids))}
        texts = {"clip": "clip"} | ({"text": "transcript"} if self.meta.has_text else {}) if self._listed else {}
        fetched = gather.fetch(ids, list(texts.values()))
        return found | {name: pa.array(fetched.strings(key), pa.string()) for name, key in texts.items()}

    def describe(self, ids: np.ndarray) -> Description:
        classes = {"speakers": [self._speakers.names[number] for number in self.groups("speaker", ids)]}
        for name, names in self.catalog.index.tables.get("labels", {}).items():
            classes[name] = [names[number] for number in self.catalog.index_column(f"label/{name}", ids)]
        return Description("frames", self.catalog.index_column("frames", ids), classes)
