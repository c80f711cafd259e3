"""The transcripts that lie beside the clips of a folder: LibriSpeech's `.trans.txt`, or a text file for each clip."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raydata_loaders.errors import BadData, LoaderError, StorageError
from raydata_loaders.files.listing import Listing, composed, list_files
from raydata_loaders.files.prefetch import held
from raydata_loaders.files.text import Text
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.kinds.audio.decoder import Clip
from raydata_loaders.kinds.audio.entries import table_of
from raydata_loaders.kinds.audio.formats.fields import TimeSpan

_SHARED = ".trans.txt"
_OWN = (".txt", ".lab", ".normalized.txt")  # The last is LibriTTS's.


@dataclass(frozen=True)
class Sidecars:
    """`of_clip` has the number in `listing` of each sample's transcript file, or -1."""

    listing: Listing
    of_clip: np.ndarray
    encoding: str | None

    @classmethod
    def find(cls, clips: Catalog, encoding: str | None) -> Sidecars:
        base, index = clips.places.base, clips.index
        try:
            listing = list_files([base], _OWN)
        except StorageError:
            raise
        except LoaderError as error:
            raise LoaderError(f"text=True needs a {_SHARED}, .txt or .lab file beside the clips. {error}") from None
        numbers = {composed(name): at for at, name in enumerate(listing.names)}
        of_clip = np.empty(index.num_samples, np.int64)
        for at, number in enumerate(np.flatnonzero(np.diff(index.starts)).tolist()):
            stem = composed(posixpath.splitext(index.name(number))[0])
            names = [*(stem + ending for ending in _OWN), stem.rpartition("-")[0] + _SHARED]
            of_clip[at] = next((numbers[name] for name in names if name in numbers), -1)
        used = np.unique(of_clip[of_clip >= 0])
        return cls(listing.subset(used.tolist()), np.where(of_clip < 0, -1, np.searchsorted(used, of_clip)), encoding)

    def _texts(self, clips: Catalog, numbers: list[int]) -> dict[int, dict[str, str] | BadData]:
        """For each file, its transcripts by the name of their clip, or its only one under ""."""
        files, texts = map(self.listing.file, numbers), dict[int, dict[str, str] | BadData]()
        wanted = ((file, [(0, file.size)]) for file in files)
        for number, file in zip(numbers, held(wanted, clips.limits.requests), strict=True):
            try:
                lines = [composed(line.strip()) for line in Text(file, self.encoding, clips.limits).lines()]
                pairs = ([*line.split(None, 1), ""][:2] for line in lines if line)
                texts[number] = dict(pairs) if file.name.endswith(_SHARED) else {"": " ".join(filter(None, lines))}
            except BadData as bad:
                texts[number] = BadData(f"in {file.name}, {bad.problem}", bad.fix)
        return texts

    def entries(self, clips: Catalog, ids: np.ndarray) -> tuple[pa.Table, dict[int, BadData]]:
        """As a chunk of entries has them, and by place what is wrong with a transcript file."""
        numbers = self.of_clip[ids]
        texts, rows, bad = self._texts(clips, np.unique(numbers[numbers >= 0]).tolist()), [], {}
        by_clip = zip(*(clips.index_column(name, ids).tolist() for name in ("frames", *Clip._fields)), strict=True)
        for at, (file, number, stored) in enumerate(
            zip(clips.index.find(ids)[0].tolist(), numbers.tolist(), by_clip, strict=True)
        ):
            name, (frames, samples, rate, run_up) = composed(clips.index.name(file)), stored
            if isinstance(found := texts.get(number, {}), BadData):
                bad[at], found = found, {}
            text = found.get("", found.get(posixpath.splitext(posixpath.basename(name))[0]))
            name = name.encode(errors="backslashreplace").decode()
            speaker = clips.index.text("speaker", file).encode(errors="backslashreplace").decode()
            rows.append((0, name, *TimeSpan(), 0, samples or frames, rate, run_up, speaker, text, False))
        return table_of(rows, ()), bad
