"""Scanning a folder of audio: the length of each clip, as sound or as a ready mel."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_loaders.arrays import Column, Ragged, computable
from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import File
from raydata_loaders.files.parsers import parsing
from raydata_loaders.files.stage import local_copy
from raydata_loaders.files.streams import Stretch, open_binary
from raydata_loaders.formats.torch_files import TorchFile, as_column
from raydata_loaders.index.index import text_column
from raydata_loaders.index.scanner import Draft, Found, PartWriter, Piece, Runner, Scanner
from raydata_loaders.kinds.audio import decoder
from raydata_loaders.kinds.audio.decoder import READY, Clip
from raydata_loaders.kinds.audio.probe import Levels, probe
from raydata_loaders.kinds.audio.speaker_folders import nested_speakers, speaker_folders, speaker_of
from raydata_loaders.options import Limits
from raydata_loaders.transforms.features import Features
from raydata_loaders.transforms.waves import resampled_length

INDEX_COLUMNS = ("frames", *Clip._fields)
VERSION = 9  # Raise it when the scans of audio alone would give another result for the same files.

_HEADER_BYTES = 1 << 15
_DECODED = (*decoder.LOSSY, *decoder.UNDECODABLE)
_USUAL_BANDS = (40, 64, 80, 100, 128)


@dataclass(frozen=True)
class FeatureOptions:
    """The keywords that decide a clip's mel. `given` has the features that the user named."""

    features: Features
    given: Sequence[str] = ()
    channel: int | None = None
    bands_first: bool | None = None

    @property
    def levels(self) -> Levels:
        return Levels(self.channel, "gain" in self.given)

    def options(self) -> dict[str, Any]:
        """Those with their default are left out, so that stores and states keep their form."""
        more = {"channel": self.channel, "bands_first": self.bands_first or None}
        return {"features": self.features.recorded(), **{name: v for name, v in more.items() if v is not None}}

    def checked_mel(self, mel: np.ndarray) -> np.ndarray:
        """A ready mel as `[frames, n_mels]` float32."""
        if mel.ndim != 2 or mel.dtype.kind != "f" or not mel.size:
            raise BadData(f"it holds {mel.dtype} {list(mel.shape)}, not a float mel [frames, n_mels]")
        if not np.isfinite(mel).all():
            raise BadData("it has values that are NaN or infinite")
        mel = mel.T if self.bands_first else mel
        if "n_mels" in self.given and mel.shape[1] != self.features.n_mels:
            problem = f"it is {list(mel.shape)}, not [frames, {self.features.n_mels}]"
            raise BadData(problem, f"Transpose it with bands_first={not self.bands_first}, or rebuild it")
        return np.array(mel, np.float32, order="C")

    def bands_of(self, draft: Draft, clips: Mapping[tuple[int, int], int]) -> int:
        """The bands that all have. `clips` has the number of a file for each shape of mel, with 0 frames for sound."""
        ((_, width), first), *others = clips.items()
        for (_, other), number in others:
            if other != width:
                raise LoaderError(
                    f"{draft.shown(number)}: it gives {other} mel bands, but {draft.listing.names[first]} gives "
                    f"{width}. Save every mel with one n_mels that agrees with features=, and if they are [n_mels, "
                    "frames], pass bands_first=True. Or pick one kind of file with a glob or a manifest."
                )
        shapes = {shape: number for shape, number in clips.items() if shape[0]}
        if shapes and self.features.padded:
            problem = "it is a ready mel, and Whisper's features are made from sound"
            raise LoaderError(f"{draft.shown(next(iter(shapes.values())))}: {problem}. Drop features=.")
        if len(shapes) == 1 and self.bands_first is None and "n_mels" not in self.given:
            ((frames, bands),) = shapes
            unusual = bands not in _USUAL_BANDS and (frames in _USUAL_BANDS or bands > max(frames, *_USUAL_BANDS))
            if unusual or frames == self.features.n_mels != bands:
                problem = f"every mel is [{frames}, {bands}], which may be {frames} frames or {frames} bands"
                fix = "Pass bands_first=True if they are [n_mels, frames], or bands_first=False if not"
                draft.notice("transposed_mels", draft.shown(shapes[frames, bands]), problem, fix)
        return width


def index_columns_of(frames: np.ndarray, clip: Sequence[Any]) -> dict[str, Column]:
    values = zip(INDEX_COLUMNS, (frames, *clip), strict=True)
    return {name: Column.of(np.full(len(frames), value, np.int64)) for name, value in values}


def _read_mel(file: File, limits: Limits) -> np.ndarray:
    if file.suffix == ".npy":
        with open_binary(file) as stream, parsing("a .npy file of numbers", file=file):
            return np.lib.format.read_array(stream, allow_pickle=False)
    with local_copy(file) as path:
        column = as_column(TorchFile(path, limits, file=file).value, "its content")
        return np.array(computable(column.values, column.coding.dtype))


class ClipScanner(Scanner):
    """Probes each file, and gives its `Clip` as the `info`."""

    recipe = "audio"
    extensions: Sequence[str] = (*decoder.SOUNDS, *decoder.MELS)

    def __init__(self, levels: Levels) -> None:
        self._levels = levels

    def identity(self) -> Any:
        return ["clips", self._levels, VERSION]

    def cost(self, name: str, size: int) -> int:
        lowered = name.lower()
        return (32 << 10) + size * (4 if lowered.endswith(_DECODED) else lowered.endswith(decoder.MELS))

    def reads_all(self, file: File) -> bool:
        return file.suffix in (*_DECODED, *decoder.MELS)

    def ahead(self, piece: Piece) -> list[tuple[int, int]]:
        return [(0, piece.file.size if self.reads_all(piece.file) else _HEADER_BYTES)]

    def _probe(self, file: File, out: PartWriter) -> Clip:
        return probe(Stretch(file, ahead=_HEADER_BYTES), out.limits, self._levels, out.notice)

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        return Found(1, self._probe(piece.file, out))


class AudioScanner(ClipScanner):
    def __init__(self, feature_options: FeatureOptions) -> None:
        super().__init__(feature_options.levels)
        self._feature_options = feature_options

    def options(self) -> dict[str, Any]:
        return self._feature_options.options()

    def identity(self) -> Any:
        options = self._feature_options
        return [self.options(), "n_mels" in options.given, options.bands_first, options.levels, VERSION]

    def scan(self, piece: Piece, out: PartWriter) -> Found:
        features = self._feature_options.features
        if piece.file.suffix in decoder.MELS:
            clip, mel = READY, self._feature_options.checked_mel(_read_mel(piece.file, out.limits))
            frames = len(mel)
        else:
            clip, mel = self._probe(piece.file, out), np.empty((0, features.n_mels), np.float32)
            frames = features.frames(resampled_length(clip.samples, clip.rate, features.sample_rate))
        out.add({"mel": Ragged(mel, np.array([len(mel)])), **index_columns_of(np.array([frames]), clip)})
        return Found(1, mel.shape)

    def merge(self, draft: Draft, run: Runner) -> None:
        shapes, names = draft.infos(), draft.listing.names
        sounds = {posixpath.splitext(names[number])[0]: number for number, shape in shapes.items() if not shape[0]}
        firsts = dict[tuple[int, int], int]()
        for number, (frames, width) in shapes.items():
            firsts.setdefault((frames, width), number)
            if frames and (twin := sounds.get(posixpath.splitext(names[number])[0])) is not None:
                raise LoaderError(
                    f"{draft.shown(number)}: it lies beside {names[twin]}, so the clip would be there twice. "
                    "Pick one kind with a glob, such as folder/**/*.wav."
                )
        draft.meta = {"n_mels": self._feature_options.bands_of(draft, firsts)}
        draft.index_columns, draft.blobs = INDEX_COLUMNS, bool(sounds)
        paths = [posixpath.join(draft.listing.base.path, name) for name in names]
        draft.arrays |= text_column("speaker", list(map(speaker_of, paths)))
        draft.tables["nested speakers"] = nested_speakers(speaker_folders(names))
