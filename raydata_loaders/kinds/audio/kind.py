"""What `inspect` knows of sound: which files list utterances, and which keywords suit a corpus."""

from __future__ import annotations

import contextlib
import dataclasses
import posixpath
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.columns.schema import Schema
from raydata_loaders.errors import BadData, LoaderError, first_few
from raydata_loaders.files.listing import File, Listing, list_files
from raydata_loaders.files.location import is_uri, resolve
from raydata_loaders.formats import tars
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.index.store import manifest as stores
from raydata_loaders.kinds import figures
from raydata_loaders.kinds.audio import inputs, sounds
from raydata_loaders.kinds.audio.decoder import DECODABLE, MELS, SOUNDS, UNDECODABLE
from raydata_loaders.kinds.audio.formats import kaldi, manifests
from raydata_loaders.kinds.audio.formats.cells import Embedded
from raydata_loaders.kinds.audio.formats.fields import Fields, Picker
from raydata_loaders.kinds.audio.formats.manifests import SpeechManifest
from raydata_loaders.kinds.audio.reader import AudioReader
from raydata_loaders.kinds.audio.recipe import audio_loader
from raydata_loaders.kinds.figures import Batch
from raydata_loaders.kinds.kind import Given, Guess, Kind, Shapes, some_files
from raydata_loaders.loader import Loader, maker_of
from raydata_loaders.options import Limits

_KEYWORDS = {"len_crop", "max_frames", "features", "fields", "outputs"}  # No other recipe has these.

_CROPS = (128, 64, 32, 16, 8, 4, 2, 1)
_FILLING = 0.9  # A crop suits if this share of the utterances fill it.
_OPENED = 100  # clips, for their rates and channels
_MOST_BANDS = 256  # A wider array is no mel.
_LIKELIEST = ("train", "metadata", "validated")


class AudioKind(Kind):
    name = "audio"
    loader = staticmethod(audio_loader)
    defaults = {"len_crop": 128, "batch_size": 16}
    endings = (*DECODABLE, *UNDECODABLE)
    bucket_keywords = "len_crop=None, max_frames={}"

    def takes_arrays(self, file: File, shapes: Shapes, given: Given) -> bool:
        return file.suffix in MELS and list(shapes) == [""] and len(shapes[""]) == 2 and shapes[""][1] <= _MOST_BANDS

    def takes_records(self, listing: Listing, given: Given) -> bool:
        if "context_size" in given:
            return False
        if _KEYWORDS & set(given) or any(posixpath.basename(name) == kaldi.SCRIPT for name in listing.names):
            return True
        dialect = Dialect.among(given)
        for file in some_files(listing, (*manifests.ENDINGS, tars.ENDINGS[0], kaldi.SEGMENTS)):
            with contextlib.suppress(BadData):
                if _names_sound(file, dialect):
                    return True
        return False

    def takes_table_store(self, manifest: stores.Manifest, given: Given) -> bool:
        names = {field.name for field in Schema.parse(manifest.meta["schema"]).fields}
        return bool(
            _KEYWORDS & set(given) or {"audio", "sample_rate"} <= names or {"audio.bytes", "audio.array"} & names
        )

    def keywords(self, advised: Given, given: Given) -> dict[str, Any]:
        whole = {"len_crop": None} if "max_frames" in given else {}
        return super().keywords({**advised, **whole}, given)

    def inspect(self, guess: Guess, engine: str | None) -> tuple[Guess, Loader]:
        """The fullest reading that opens, with keywords that suit it."""
        loader = None
        if fuller := _fuller(guess):
            try:
                loader, guess = fuller[0].open(engine), fuller[0]
                guess.notes.append(fuller[1])
            except LoaderError as error:
                guess.notes.append(f"Only the clips were read. {error}")
        self.fit(guess, loader or guess.open(engine))
        return guess, guess.open(engine)

    def fit(self, guess: Guess, loader: Loader) -> None:
        """Set the guess's `len_crop`, unless it was given: none where there are transcripts, or else one that suits."""
        reader = _reader(loader)
        if "len_crop" not in guess.given and "max_frames" not in guess.given:
            whole = reader.meta.has_text and guess.given.get("text") is not False
            guess.keywords["len_crop"] = None if whole else _crop(reader.catalog.index_column("frames"))

    def add_facts(self, found: dict[str, Any], guess: Guess, loader: Loader, batch: Batch, epoch: int) -> None:
        reader = _reader(loader)
        catalog, features = reader.catalog, reader.features
        frames = catalog.index_column("frames")
        heard = np.flatnonzero(catalog.index_column("rate"))
        forms = sounds.forms_of(catalog, heard[:: 1 + len(heard) // _OPENED])
        found["sound"] = {
            "hours": float(frames.sum() * features.hop / features.sample_rate / 3600),
            "frames_a_second": features.sample_rate / features.hop,
            "opened": len(forms),
            "sample_rates": dict(Counter(rate for rate, _ in forms).most_common()),
            "channels": dict(Counter(channels for _, channels in forms).most_common()),
            "crop": (crop := _crop(frames)),
            "filling_the_crop": float((frames >= crop).mean()),
            "transcripts": None,
        }
        if reader.meta.has_text:
            found["sound"]["transcripts"] = {
                "tokens": int(catalog.index_column("text/length").sum()),
                "vocabulary": loader.vocab and len(loader.vocab),
                "first": reader.locate(0)["text"],
            }

    def summary_lines(self, found: Mapping[str, Any]) -> list[str]:
        sound = found["sound"]
        hours, seconds = sound["hours"], sound["crop"] / sound["frames_a_second"]
        time = f"{hours:,.1f} hours" if hours >= 1 else f"{hours:.2g} hours ({hours * 60:.2g} minutes)"
        lines = [f"  sound      {time}, at {sound['frames_a_second']:.4g} frames a second"]
        if sound["opened"]:
            rates = first_few([f"{rate:,} Hz ({count})" for rate, count in sound["sample_rates"].items()])
            channels = first_few([f"{number} ({count})" for number, count in sound["channels"].items()])
            lines += [f"  rates      {rates}, among {sound['opened']} that were opened", f"  channels   {channels}"]
        said = "none"
        if texts := sound["transcripts"]:
            kinds = f", from a vocabulary of {texts['vocabulary']:,}" if texts["vocabulary"] else ""
            said = f"{texts['tokens']:,} tokens{kinds}; the first transcript is {texts['first'][:60]!r}"
        filling = sound["filling_the_crop"]
        crop = f"len_crop={sound['crop']} is {seconds:.2g} s, and {filling:.0%} of the utterances fill it"
        return [*lines, f"  text       {said}", f"  crop       {crop}"]

    def draw(self, figure: Any, guess: Guess, loader: Loader, batch: Batch) -> None:
        figures.series(figure, loader, batch, "magma", xlabel="frame", ylabel="mel band")


def _names_sound(file: File, dialect: Dialect) -> bool:
    """Going by its first row. A column such as "path" may name any kind of file."""
    if file.name.lower().endswith(tars.ENDINGS):
        return tars.Tar(file, Limits()).begins_with(SOUNDS)
    as_lines = manifests.is_json_lines(file, dialect, Limits())
    file = file._replace(name=manifests.as_json_lines(file.name)) if as_lines else file
    manifest, pick = SpeechManifest(file, {}, Fields({"text": None}), dialect, Limits()), Picker(Fields())
    if not manifest.recognised():
        return False
    if manifest.is_a_toolkits:
        return True
    for _, record, _ in manifest.rows(0, file.size):
        if isinstance(record, BadData) or not (column := pick.roles(record).get("audio")):
            break
        if isinstance(cell := record[column], Embedded):
            return column.lower() in ("audio", "wav", "waveform")
        return str(cell).strip().lower().endswith(SOUNDS) or (file.location.parent / "wavs").is_folder()
    return False


def _reader(loader: Loader) -> AudioReader:
    batches = maker_of(loader).batches
    assert isinstance(batches, Indexed) and isinstance(batches.reader, AudioReader)
    return batches.reader


def _crop(frames: np.ndarray) -> int:
    return next(crop for crop in _CROPS if (frames >= crop).mean() >= _FILLING)


def _fuller(guess: Guess) -> tuple[Guess, str] | None:
    """A reading of a folder that uses its manifest or its transcripts, and a note that says so."""
    if guess.listing is None or not resolve(guess.path).is_folder():
        return None
    base, names = guess.listing.base, guess.listing.names
    found = inputs.leaders(inputs.recognised(guess.listing, Fields(), Dialect(), Limits()), Limits()).names
    clips = {posixpath.splitext(name)[0] for name in names if name.lower().endswith(SOUNDS)}
    if found and (clips or not any(name.lower().endswith((*inputs.COLUMNAR, *tars.ENDINGS)) for name in names)):
        name = min(found, key=lambda name: [word not in name.lower() for word in _LIKELIEST])
        folder, *query = guess.path.partition("?") if is_uri(guess.path) else [guess.path]
        path = f"{folder.rstrip('/')}/{name}{''.join(query)}"
        others = f" It also has {first_few([other for other in found if other != name])}." * (len(found) > 1)
        note = f"This is what {base / name} lists, not all that the folder holds.{others}"
        return dataclasses.replace(guess, path=path, listing=list_files([base / name], None)), note
    texts = {stem for stem, ending in map(posixpath.splitext, names) if ending in (".txt", ".lab")}
    if clips and "text" not in guess.given and (clips <= texts or any(stem.endswith(".trans") for stem in texts)):
        note = "text=True reads the transcripts that lie beside the clips."
        return dataclasses.replace(guess, keywords=guess.keywords | {"text": True}), note
    return None
