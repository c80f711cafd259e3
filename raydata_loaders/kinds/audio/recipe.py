"""Speech and other sound: crops or whole utterances, as log-mels or waveforms."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import Unpack

from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.selection import Selection
from raydata_loaders.columns.vocab import Vocab
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import Paths
from raydata_loaders.files.location import resolve_output
from raydata_loaders.formats.dialect import Dialect, DialectKeywords
from raydata_loaders.kinds.audio.catalog import corpus_of, open_audio
from raydata_loaders.kinds.audio.reader import AudioReader
from raydata_loaders.kinds.audio.row_options import RowOptions
from raydata_loaders.kinds.audio.speakers import find_speakers, load_embeddings
from raydata_loaders.loader import Loader
from raydata_loaders.options import (
    LoaderKeywords,
    Options,
    ReaderKeywords,
    check_int,
    shared,
    shared_by_datasets,
)
from raydata_loaders.recipes.routes import as_dataset, subset_of
from raydata_loaders.transforms.features import Given
from raydata_loaders.transforms.normalize import Normalize

if TYPE_CHECKING:
    from ray.data import Dataset

Embeddings = Mapping[str, Any] | str | os.PathLike[str]
Speaker = str | Callable[[str], str]
Names = str | Sequence[str]


class AudioKeywords(DialectKeywords, total=False):
    text: str | bool | None
    tokenizer: Any
    vocab: Vocab | str | os.PathLike[str] | None
    columns: Names
    labels: Mapping[str, Sequence[str]] | None
    fields: Mapping[str, str | None] | None
    channel: int | None
    bands_first: bool | None
    features: Given
    root: str | os.PathLike[str] | None
    speaker: Speaker | None
    speakers: Sequence[str] | None
    speaker_embeddings: Embeddings | None
    speed: float | Sequence[float] | None
    augment: Any
    min_seconds: float | None
    max_seconds: float | None


class AudioLoaderKeywords(AudioKeywords, LoaderKeywords):
    pass


class AudioReaderKeywords(AudioKeywords, ReaderKeywords):
    pass


def _open(paths: Paths | Mapping[str, Any], keywords: AudioKeywords, options: Options) -> tuple[Any, ...]:
    """The catalog and its speakers."""
    speaker = keywords.get("speaker")
    corpus = corpus_of(keywords)
    embeddings = keywords.get("speaker_embeddings")
    exclude = []
    if isinstance(embeddings, str | os.PathLike):
        location = resolve_output(embeddings, options.filesystem)
        embeddings, exclude = load_embeddings(location, options.limits), [location.path]
    catalog = open_audio(paths, corpus, options, exclude)
    return catalog, find_speakers(catalog, speaker if callable(speaker) else None, keywords.get("speakers"), embeddings)


def _kept(selection: Selection, shaping: RowOptions) -> Selection:
    """The utterances of the wanted length, to within a frame."""
    reader = selection.reader
    assert isinstance(reader, AudioReader)
    least, most, features = shaping.min_seconds, shaping.max_seconds, reader.features

    def within() -> dict[str, np.ndarray]:
        ids = selection.ids()
        frames = reader.catalog.index_column("frames", ids)
        low, high = (features.frames(round(seconds * features.sample_rate)) for seconds in (least or 0, most or 0))
        kept = np.flatnonzero((frames >= low) & ((frames <= high) | (most is None)))
        if not len(kept):
            shortest, longest = np.array([frames.min(), frames.max()]) * features.hop / features.sample_rate
            raise LoaderError(
                f"min_seconds={least} and max_seconds={most} leave nothing: the utterances are about {shortest:.2f} to "
                f"{longest:.2f} s long."
            )
        return {"ids": kept if ids is None else ids[kept]}

    chosen = selection
    if least is not None or most is not None:
        chosen = dataclasses.replace(selection, subset=selection.cached("seconds", None, within, portable=True))

    def first_overlong() -> dict[str, np.ndarray]:
        return {"place": np.flatnonzero(reader.overlong(reader.catalog.index_column("frames", chosen.ids())))[:1]}

    if not reader.overlong(np.array([reader.catalog.summary("frames").greatest]))[0]:
        return chosen
    for place in chosen.cached("overlong", None, first_overlong, portable=True).open()["place"].tolist():
        raise LoaderError(
            f"{chosen.shown(place)}: it can be longer than the 30 s that Whisper's features hold. "
            f"Pass max_seconds={30 * min((1, *shaping.speed)):g} to leave such clips out, or len_crop=3000 for crops."
        )
    return chosen


def audio_loader(
    paths: Paths | Mapping[str, Any],
    len_crop: int | None = None,
    batch_size: int = 16,
    *,
    scale: Any = None,
    shift: Any = None,
    max_frames: int | None = None,
    outputs: Names = ("mel",),
    sync_buckets: int = 1,
    **keywords: Unpack[AudioLoaderKeywords],
) -> Loader:
    """Utterances or random crops of them, from clips, manifests, tars or tables. Only a row's own span is decoded.

        loader = audio_loader("train.json", max_frames=20_000, features="kaldi", speed=(0.9, 1.0, 1.1))

    A batch has `mel` `[B, T, n_mels]` float32 as (mel + shift) / scale, each row's `start` frame and real `length`,
    `speaker` as an index into `loader.speakers`, and any `speaker_embedding` and `columns`. With "audio" in `outputs`
    it has `audio` `[B, samples]` and `audio_lengths`. T is `len_crop`, or else the longest row's length; whole
    utterances have any `text` and `text_lengths`, and `max_frames` bounds their B x T in place of B. `features` is
    "whisper", "kaldi", "hifigan" or a dict.

    `fields`, `labels`, `channel`, `bands_first`, `names`, `encoding`, `delimiter`, `quoting` and `format` say how to
    read the files: see docs/speech.md. See `Loader` for the shared keywords.
    """
    chosen = shared(keywords, AudioLoaderKeywords, batch_size=check_int("batch_size", batch_size))
    shaping = RowOptions.checked(len_crop, max_frames, Normalize(scale, shift), outputs, keywords, sync_buckets)
    catalog, who = _open(paths, keywords, chosen)
    reader = AudioReader(catalog, who, shaping, keywords.get("text") is not False, Dialect.among(keywords))
    return Loader(Indexed(_kept(Selection(reader), shaping), chosen))


def read_audio(
    paths: Paths | Mapping[str, Any],
    *,
    len_crop: int | None = None,
    outputs: Names | None = None,
    **keywords: Unpack[AudioReaderKeywords],
) -> Dataset:
    """A Dataset with a row for each utterance: `id`, `valid`, `speaker`, and any `text`, `text_lengths` and `columns`.

    A row also has mono `audio` at the features' rate, with `audio_lengths` and `sample_rate`, for `LogMel`. With
    ready mels, a store of mels or `outputs="mel"`, it has `mel` `[frames, n_mels]` and `mel_lengths` instead.
    With `len_crop` only a crop is decoded, and the row has a loader's `mel`, `start` and `length`. The other keywords
    are those of `audio_loader`.
    """
    chosen = shared_by_datasets(keywords, AudioReaderKeywords)
    shaping = RowOptions.checked(len_crop, None, Normalize(), "mel" if outputs is None else outputs, keywords)
    catalog, who = _open(paths, keywords, chosen)
    if outputs is None and len_crop is None and not shaping.masks and catalog.summary("rate").least:
        shaping = dataclasses.replace(shaping, outputs=("audio",))
    reader = AudioReader(catalog, who, shaping, keywords.get("text") is not False, Dialect.among(keywords))
    return as_dataset(_kept(subset_of(Selection(reader), chosen.subset), shaping), chosen)
