"""The index of a corpus's utterances, with their transcripts, speakers and labels as numbers."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.arrays import Column, Ragged
from raydata_loaders.columns.cells import bytes_of
from raydata_loaders.columns.codebook import Codebook, contradictions, load_table
from raydata_loaders.columns.texts import Tokenizing, as_ragged, count_blank
from raydata_loaders.columns.vocab import WordRules
from raydata_loaders.digests import digest
from raydata_loaders.errors import LoaderError, enforce_budget
from raydata_loaders.files.listing import Listing
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.index.build import cached_index, refuse_nothing
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.index import About, hash_files
from raydata_loaders.index.parts import FileRef
from raydata_loaders.index.scanner import Call, Draft, Found, PartWriter, Runner
from raydata_loaders.index.second_pass import second_pass
from raydata_loaders.kinds.audio.checker import Checked, EntryChecker, hashed
from raydata_loaders.kinds.audio.decoder import Clip
from raydata_loaders.kinds.audio.entries import EntriesMeta, EntryChunk, chunks_of
from raydata_loaders.kinds.audio.formats.fields import Fields, TimeSpan
from raydata_loaders.kinds.audio.scan import INDEX_COLUMNS, VERSION, AudioScanner, FeatureOptions
from raydata_loaders.kinds.audio.sidecars import Sidecars
from raydata_loaders.kinds.audio.speaker_folders import merged_speakers, nested_speakers
from raydata_loaders.options import Options
from raydata_loaders.runtime.calls import runner
from raydata_loaders.transforms.draws import hashes
from raydata_loaders.transforms.features import Features

# `bulk` is an utterance's id in the catalog that has its sound. `name` and `clip_name` are hashes, for splits.
_COPIED = ("bulk", "row", "name", "clip_name", "channels", *TimeSpan._fields)
_FOLDER_CHUNK = 4096


class AudioMeta(NamedTuple):
    """The `meta` of a catalog of audio. A folder of clips has only `n_mels`, and no `encoding`."""

    n_mels: int
    encoding: str | None = None  # a digest of all that turned transcripts and labels into numbers
    has_text: bool = False
    characters: bool = False
    columns: Sequence[str] = ()
    stated: bool = False  # Some lengths are a manifest's word, and may be a little off.
    sources: str | None = None  # a digest of the files, besides the inputs, that the samples come from
    by_line: Sequence[str] = ()  # the inputs that are called .json and hold JSON Lines


def _tokenizer_option(given: Tokenizing) -> Any:
    """As states and stores record it. A vocabulary says for itself how it was made."""
    if given.subwords:
        return given.subwords.summary_for_rows
    rules = given.rules or WordRules()
    if given.vocab or (given.characters and rules == WordRules()):
        return None
    return {**rules.option(), "characters": given.characters}


@dataclass(frozen=True)
class SpeechOptions:
    """The keywords that say how to read utterances. `text` is None if transcripts are taken where there are any."""

    feature_options: FeatureOptions
    fields: Fields
    dialect: Dialect
    text: bool | None
    tokenizing: Tokenizing
    labels: Mapping[str, list[str]]
    root: str | os.PathLike[str] | None
    by_folder: bool  # A clip's folder names its speaker, unless a manifest does.

    def options(self) -> dict[str, Any]:
        given = {
            "fields": dict(self.fields.named) or None,
            "columns": list(self.fields.labels) or None,
            "tokenizer": _tokenizer_option(self.tokenizing),
        }
        return self.feature_options.options() | {name: value for name, value in given.items() if value is not None}


class StoreOpener(AudioScanner):
    """Only says whether a store honours the keywords."""

    def __init__(self, corpus: SpeechOptions) -> None:
        super().__init__(corpus.feature_options)
        self._corpus = corpus

    def options(self) -> dict[str, Any]:
        return self._corpus.options()

    def contradictions(self, manifest: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        found = super().contradictions(manifest)
        stored, given = found.pop("features", ({}, {}))
        for name in self._feature_options.given:
            if stored.get(name) != given.get(name):
                found[name] = (stored.get(name), given.get(name))
        stored, given = found.pop("fields", (None, {}))
        for role, name in given.items():
            if name != (stored or {}).get(role, "") and (role, name) != ("text", None):
                found[role] = ((stored or {}).get(role), name)
        return found | contradictions(self._corpus.tokenizing, self._corpus.labels, manifest["tables"])


@dataclass(frozen=True)
class _Encoder:
    """The last pass. The `codebook` has no tokenizer if the transcripts are token ids already."""

    features: Features
    has_text: bool
    speakers: list[str]
    codebook: Codebook

    def encode(self, share: tuple[FileRef, int], out: PartWriter) -> Found:
        """A chunk's utterances, given with the id of the first. The `info` is their share of a checksum of all."""
        ref, first = share
        table, counts = load_table(out.cache, ref), Counter[str]()
        length, ready = table["length"].to_numpy(), table["rate"].to_numpy() == 0
        numbers = {name: table[name].to_numpy() for name in (*Clip._fields, *_COPIED)}
        numbers["frames"] = np.where(ready, length, self.features.frames(length))
        speakers = pa.array(self.speakers, pa.large_string())
        numbers["speaker"] = pc.index_in(table["speaker"], speakers).to_numpy().astype(np.int64)
        for name in self.codebook.dtypes:
            numbers[f"label/{name}"] = self.codebook.encode_label(name, table[f"label/{name}"], counts)
        columns: dict[str, Column | Ragged] = {name: Column.of(values) for name, values in numbers.items()}
        columns["clip"] = Ragged(*bytes_of(table["clip"]))
        if self.has_text:
            texts = table["transcript"].combine_chunks()
            if tokenizing := self.codebook.tokenizing:
                columns["text"] = tokenizing.encode(tokenizing.split(texts, counts), counts)
            else:
                ids = [list(map(int, text.split())) for text in texts.to_pylist()]
                columns["text"] = as_ragged(pa.array(ids, pa.large_list(pa.int32())))
            columns["transcript"] = Ragged(*bytes_of(texts))
            counts["empty_texts"] = count_blank(texts)
        said = ["name", "length", *["transcript"] * self.has_text, *(f"label/{name}" for name in self.codebook.dtypes)]
        rows = np.array(list(map(hashed, *(table[name].to_pylist() for name in said)))).view(np.uint64)
        out.write(len(table), columns, {})
        return Found(len(table), int(hashes(rows, first + np.arange(len(rows))).sum()), counts)


def _check(
    draft: Draft, checker: EntryChecker, chunks: Sequence[EntryChunk], options: Options, run: Runner
) -> tuple[Checked, list[Any]]:
    """What all chunks have together, and each one's utterances with their first id and their file's name."""
    names, whole, refs = draft.listing.names, Checked(), []
    calls = [Call(functools.partial(EntryChecker.check, chunk=chunk), [names[chunk.file]]) for chunk in chunks]
    for chunk, found in zip(chunks, run("Checking", calls, checker), strict=True):
        draft.skipped += found.skipped
        enforce_budget(draft.skipped, options.on_error, options.max_errors)
        refs += [((found.ref, whole.per_file.total()), [names[chunk.file]])] if found.ref else []
        whole.per_file.update(found.per_file)
        whole.speakers |= found.speakers
        whole.folders |= found.folders
        whole.is_ids |= found.is_ids
        whole.unseen |= found.unseen
        whole.tally.add(found.tally)
        for name, examples in found.examples.items():
            whole.examples[name] = examples | whole.examples.get(name, {})
    return whole, refs


def _fill(draft: Draft, corpus: SpeechOptions, checker: EntryChecker, options: Options, run: Runner) -> None:
    entries, sidecars, clips = checker.entries, checker.sidecars, checker.clips
    if sidecars:
        starts, total = range(0, entries.index.num_samples, _FOLDER_CHUNK), entries.index.num_samples
        files = entries.index.find(np.array(starts))[0].tolist()
        chunks = [
            EntryChunk(FileRef("", 0), file, at, min(_FOLDER_CHUNK, total - at), 0)
            for file, at in zip(files, starts, strict=True)
        ]
    else:
        chunks = chunks_of(entries.index.tables)
    draft.skipped = list(entries.index.skipped)
    whole, refs = _check(draft, checker, chunks, options, run)
    draft.found = {number: [Found(count)] for number, count in whole.per_file.items()}
    refuse_nothing(draft)
    if len(whole.is_ids) > 1:
        raise LoaderError(f"{draft.shown(0)}: some transcripts are text, and some token ids. Use one kind throughout.")
    tokenizing = corpus.tokenizing if False in whole.is_ids else None
    codebook = Codebook.build(draft, tokenizing, corpus.labels, whole.examples, whole.tally)
    speakers = sorted(whole.speakers)
    encoder = _Encoder(corpus.feature_options.features, bool(whole.is_ids), speakers, codebook)
    checksum = sum(second_pass(draft, run, _Encoder.encode, encoder, refs))
    for (ref, _), _ in refs:
        draft.cache.file(ref).location.delete()
    notices = [*entries.index.notices, *(clips.index.notices if clips else ())]
    draft.notices += [(None, notice) for notice in notices]
    draft.about = dataclasses.replace(draft.about, contents=digest([entries.about.contents, checksum % (1 << 64)]))
    draft.tables = {"speakers": speakers}
    codebook.finish(draft)
    option = codebook.tokenizing and _tokenizer_option(codebook.tokenizing)
    encoding = digest([draft.tables["vocab"], codebook.classes, codebook.dtypes, option])
    draft.tables["merged folders"] = merged_speakers(whole.folders)
    draft.tables["nested speakers"] = entries.index.tables.get("nested speakers") or nested_speakers(whole.folders)
    draft.index_columns = [*INDEX_COLUMNS, *_COPIED, "speaker", *(f"label/{name}" for name in codebook.dtypes)]
    others = clips.index.arrays["stats"] if clips else sidecars.listing.stats if sidecars else np.zeros((0, 3))
    sources = digest([hash_files([], others[:, :2]), draft.about.contents if clips else None])
    characters = bool(tokenizing and tokenizing.characters)
    n_mels = entries.about.meta["n_mels"] or checker.features.n_mels
    meta = AudioMeta(n_mels, encoding, encoder.has_text, characters, list(codebook.dtypes), whole.unseen, sources)
    draft.meta = meta._replace(by_line=entries.about.meta.get("by_line", ()))._asdict()


def open_utterances(
    entries: Catalog, clips: Catalog | None, sidecars: Sidecars | None, corpus: SpeechOptions, options: Options
) -> Catalog:
    """The catalog of the utterances that `entries` lists. See `EntryChecker` for the first three."""
    index, cache, features = entries.index, entries.places.cache, corpus.feature_options.features
    tokenizing = corpus.tokenizing if sidecars or EntriesMeta(**entries.about.meta).has_text else None
    checker = EntryChecker(entries, clips, sidecars, features, tokenizing, corpus.fields.labels, corpus.labels)
    listing = Listing(entries.places.base, index.names(), np.array(index.arrays["stats"]))
    how = ["utterances", VERSION, corpus.options(), corpus.tokenizing.identity(), corpus.labels]
    about = About(entries.about.recipe, corpus.options(), digest([how, entries.about.how]))
    how += [entries.arrays.file.name, clips and clips.arrays.file.name]
    how += [hash_files(sidecars.listing.names, sidecars.listing.stats), sidecars.encoding] if sidecars else []
    with runner(options) as run:
        fill = functools.partial(_fill, corpus=corpus, checker=checker, options=options, run=run)
        arrays = cached_index(how, listing, cache, about, fill)
    catalog = Catalog(arrays, entries.places, options.limits, bulk=clips or entries)
    enforce_budget(catalog.index.skipped, options.on_error, options.max_errors)
    return catalog
