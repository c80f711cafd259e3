"""From a user's paths and keywords to the catalog of some audio."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raydata_loaders.columns.in_memory import is_in_memory, spill_table
from raydata_loaders.columns.labels import listed, lookalikes
from raydata_loaders.columns.texts import Tokenizing
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import Paths, resolve_all
from raydata_loaders.files.location import Location, resolve
from raydata_loaders.formats import tars
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.formats.folders import globs_of
from raydata_loaders.formats.held_out import refuse_held_out
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.store.manifest import read_manifest
from raydata_loaders.kinds.audio import inputs
from raydata_loaders.kinds.audio.clips import open_clips
from raydata_loaders.kinds.audio.entries import PATHS, EntriesMeta, EntryScanner
from raydata_loaders.kinds.audio.formats.fields import ROLES, Fields
from raydata_loaders.kinds.audio.scan import AudioScanner, FeatureOptions
from raydata_loaders.kinds.audio.sidecars import Sidecars
from raydata_loaders.kinds.audio.speaker_folders import NAME_THEM
from raydata_loaders.kinds.audio.utterances import SpeechOptions, StoreOpener, open_utterances
from raydata_loaders.notices import Notice, refuse_doubts
from raydata_loaders.options import Options, check_choice, check_int, refuse_unknown, strings
from raydata_loaders.runtime.catalogs import scan, store_among
from raydata_loaders.transforms.features import as_dict, features_of

_NAMED_BY_FIELDS = tuple(role for role in ROLES if role not in ("text", "speaker", "stop"))


def _fields(fields: Any, text: Any, speaker: Any, columns: Any) -> Fields:
    if not isinstance(fields, Mapping | None):
        raise TypeError(f'fields must be a dict such as {{"audio": "noisy_wav"}}, not {fields!r}')
    named = dict(fields or {})
    refuse_unknown("key of fields", named, _NAMED_BY_FIELDS)
    strings("fields", [name for name in named.values() if name is not None])
    if not isinstance(text, str | bool | None):
        raise TypeError(f"text must be the name of a column, True or False, not {text!r}")
    if not (isinstance(speaker, str | None) or callable(speaker)):
        raise TypeError(f"speaker must be the name of a column, or a function from a path to a name, not {speaker!r}")
    named |= {"text": text or None} if text is False or isinstance(text, str) else {}
    named |= {"speaker": speaker} if isinstance(speaker, str) else {}
    return Fields(named, tuple(dict.fromkeys(strings("columns", columns))))


def corpus_of(keywords: Mapping[str, Any]) -> SpeechOptions:
    features, channel, bands_first = map(keywords.get, ("features", "channel", "bands_first"))
    text, tokenizer, vocab = map(keywords.get, ("text", "tokenizer", "vocab"))
    check_choice("bands_first", bands_first, (None, True, False))
    if channel is not None and check_int("channel", channel, 0) > 62:
        raise LoaderError(f"channel={channel} is too large. Channels count from 0 to 62.")
    feature_options = FeatureOptions(
        features_of(features), tuple(as_dict(features)), channel and int(channel), bands_first
    )
    asked = _fields(keywords.get("fields"), text, keywords.get("speaker"), keywords.get("columns", ()))
    tables = listed(keywords.get("labels"), asked.labels)
    tokenizing = Tokenizing.checked(tokenizer, vocab, transcripts=True)
    wanted = None if text is None and tokenizer is None and vocab is None else text is not False
    by_folder = keywords.get("speaker") is None
    dialect = Dialect.among(keywords)
    return SpeechOptions(feature_options, asked, dialect, wanted, tokenizing, tables, keywords.get("root"), by_folder)


def _of_clips(found: inputs.AudioInputs, corpus: SpeechOptions, options: Options) -> Catalog:
    refuse_doubts(inputs.review(found, corpus.by_folder))
    if names := [*corpus.fields.required, *corpus.labels]:
        raise LoaderError(
            f"{found.listing.base}: it was read as clips, which have no column {names[0]!r}. Pass the path of a "
            "manifest, or text=True for transcripts that lie beside the clips."
        )
    clips = scan(AudioScanner(corpus.feature_options), found.listing, options)
    if not corpus.text:
        return clips
    return open_utterances(clips, None, Sidecars.find(clips, corpus.dialect.encoding), corpus, options)


def _alike(speakers: Sequence[str]) -> list[str]:
    """pandas writes the speaker 19 as 19.0 in a file where another is missing."""
    known = set(speakers)
    pairs = ([name, f"{name}.0"] for name in speakers if f"{name}.0" in known)
    return lookalikes(speakers) or next(pairs, [])


def _of_lists(scanner: EntryScanner, paths: Any, corpus: SpeechOptions, options: Options) -> Catalog:
    if unasked := set(corpus.labels).difference(corpus.fields.labels):
        raise LoaderError(f"labels= has {unasked.pop()!r}. Add it to columns=.")
    entries = scan(scanner, paths, options)
    clips = None
    if EntriesMeta(**entries.about.meta).holds == PATHS:
        root = None if corpus.root is None else resolve(corpus.root, options.filesystem)
        clips = open_clips(entries, root, corpus.feature_options.levels, options)
    catalog = open_utterances(entries, clips, None, corpus, options)
    if corpus.by_folder and (merged := catalog.index.tables["merged folders"]):
        refuse_doubts([Notice("merged_speakers", catalog.shown(0), merged, NAME_THEM)])
    if corpus.by_folder and (alike := _alike(catalog.index.tables["speakers"])):
        problem = f"it has {' and '.join(map(repr, alike))} as separate speakers"
        fix = "Spell them one way or, if they differ, name their column or a function with speaker="
        refuse_doubts([Notice("lookalike_speakers", catalog.shown(0), problem, fix)])
    return catalog


def _of_manifest_among_clips(found: inputs.AudioInputs, corpus: SpeechOptions, options: Options) -> Catalog | None:
    """A folder with one manifest that names all its clips, as LJSpeech is shipped, stands for that manifest."""
    if len(found.unused) != 1 or tars.is_tar(found.unused[0]):
        return None
    base = found.listing.base
    try:
        catalog = _of_files([base / found.unused[0]], corpus, options, ())
    except LoaderError as error:
        raise LoaderError(f"{error} For the clips alone, pass {globs_of(found.listing)}.") from error
    assert catalog.bulk
    named = {(catalog.bulk.places.base / name).path for name in catalog.bulk.index.names()}
    return catalog if all((base / name).path in named for name in found.listing.names) else None


def _of_files(roots: Sequence[Location], corpus: SpeechOptions, options: Options, exclude: Collection[str]) -> Catalog:
    found = inputs.find(roots, exclude, corpus.fields, corpus.dialect, options.limits)
    refuse_held_out(roots, found.listing.base, [*found.listing.names, *(found.unused if found.has_clips else ())])
    if found.has_clips:
        by_manifest = _of_manifest_among_clips(found, corpus, options)
        return by_manifest or _of_clips(found, corpus, options)
    scanner = EntryScanner(corpus.fields, corpus.dialect, corpus.feature_options, found.beside, found.by_line)
    catalog = _of_lists(scanner, found.listing, corpus, options)
    if found.unused and corpus.text is not False and not catalog.about.meta["has_text"]:
        raise LoaderError(
            f"{roots[0]}: its tars have no transcripts, and the manifest {found.unused[0]} cannot name clips that are "
            f"in a tar. Unpack them and pass the manifest, or for the clips alone {globs_of(found.listing)}."
        )
    return catalog


def open_audio(
    paths: Paths | Mapping[str, Any], corpus: SpeechOptions, options: Options, exclude: Collection[str]
) -> Catalog:
    of_table = EntryScanner(corpus.fields, corpus.dialect, corpus.feature_options)
    if is_in_memory(paths):
        where = "The table"
        listing = spill_table(paths, None, options)
        catalog = _of_lists(of_table, listing, replace(corpus, root=corpus.root or os.getcwd()), options)
    else:
        roots = resolve_all(paths, options.filesystem)
        where, store = str(roots[0]), store_among(roots, inputs.ENDINGS)
        if store and read_manifest(store).recipe == "table":
            catalog = _of_lists(of_table, store, corpus, options)
        elif store:
            catalog = scan(StoreOpener(corpus), store, options)
        else:
            catalog = _of_files(roots, corpus, options, exclude)
    if corpus.text and not catalog.about.meta.get("has_text"):
        raise LoaderError(
            f"{where}: it has no transcripts. Name their column with text=, or drop the keywords for them."
        )
    return catalog
