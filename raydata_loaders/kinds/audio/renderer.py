"""Making the mels and waveforms of some rows, padded to their batches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raydata_loaders import buffers
from raydata_loaders.errors import BadData, LoaderError, Skipped
from raydata_loaders.index.array_file import Arrays
from raydata_loaders.index.gather import Fetched, Gatherer, ItemRange
from raydata_loaders.index.protocols import damaged_rows
from raydata_loaders.index.reader import Request
from raydata_loaders.kinds.audio.entries import MEL
from raydata_loaders.kinds.audio.formats.fields import SLACK_SECONDS
from raydata_loaders.kinds.audio.row_options import RowOptions
from raydata_loaders.kinds.audio.sounds import Cut, Sound, Sounds
from raydata_loaders.pickling import WithoutCaches
from raydata_loaders.transforms.crop import draw_crops
from raydata_loaders.transforms.draws import hashes, key
from raydata_loaders.transforms.features import Features
from raydata_loaders.transforms.mel import Spectrogram, finish
from raydata_loaders.transforms.padding import Rectangles
from raydata_loaders.transforms.waves import Wave, resampled_length


@dataclass
class PaddedRows:
    """Rows end to end in `values` `[items, ...]`. Each has `filled` `[N]` items at the start of its box."""

    values: np.ndarray
    boxes: Rectangles
    filled: np.ndarray

    def row(self, at: int) -> np.ndarray:
        return self.values[self.boxes.starts[at] : self.boxes.starts[at + 1]]

    def tighten(self, sizes: np.ndarray) -> None:
        """Boxes are made before the clips are opened, so they may be wider than a batch's longest row."""
        boxes, flat = Rectangles.around(self.filled, sizes), self.values.reshape(-1)
        item = flat.size // len(self.values)
        for at in np.flatnonzero(boxes.starts[:-1] != self.boxes.starts[:-1]).tolist():
            old, new, size = self.boxes.starts[at] * item, boxes.starts[at] * item, self.filled[at] * item
            flat[new : new + size] = flat[old : old + size]
        self.values, self.boxes = self.values[: boxes.starts[-1]], boxes


@dataclass
class Rendered:
    """`starts` and `lengths` `[N]` count frames."""

    starts: np.ndarray
    lengths: np.ndarray
    speeds: np.ndarray
    outputs: dict[str, PaddedRows] = field(default_factory=dict)
    bad: dict[int, BadData | Skipped] = field(default_factory=dict)


@dataclass(frozen=True)
class Renderer(WithoutCaches):
    """`bank` has the mel filters if any are needed. If it is `storing`, mels are whole and not yet final."""

    features: Features
    n_mels: int
    shaping: RowOptions
    bank: Arrays | None
    stated: bool
    storing: bool = False

    @functools.cached_property
    def _spectrogram(self) -> Spectrogram:
        assert self.bank is not None
        return Spectrogram(self.features, self.bank.open()["bank"])

    @property
    def width(self) -> int | None:
        """The frames of every row's mel, if they do not depend on its batch."""
        padded = self.features.padded if "mel" in self.shaping.outputs and not self.storing else None
        return self.shaping.len_crop or padded

    def _played(self, speeds: Any) -> Any:
        return np.rint(self.features.sample_rate * np.asarray(speeds)).astype(np.int64)

    def most_samples(self, frames: np.ndarray, speeds: Any, slack: bool = True) -> np.ndarray:
        """No utterance that the index gives `frames` is longer, at these speeds."""
        rate = self.features.sample_rate
        extra = round(1.05 * SLACK_SECONDS * rate) if self.stated and slack else 0
        return resampled_length(self.features.most_samples(frames) + extra, self._played(speeds), rate)

    def most_frames(self, frames: np.ndarray, speeds: Any, slack: bool = True) -> np.ndarray:
        return (
            self.features.frames(self.most_samples(frames, speeds, slack))
            if self.stated or self.shaping.speed
            else frames
        )

    def _cut(self, draw: float, samples: int) -> Cut:
        f, frames = self.features, int(self.features.frames(samples))
        length = min(frames, self.width or frames)
        if self.shaping.len_crop is None:
            return Cut(frames, 0, length, 0, samples)
        start = int(draw * (frames - length + 1))  # as `draw_crops`
        low, high = min(samples - 1, start * f.hop), min(samples, (start + length) * f.hop)
        if "mel" in self.shaping.outputs:
            begin, end = self._spectrogram.span(start, self._filled(frames, start), samples)
            low, high = min(low, begin), max(high, end)
        return Cut(frames, start, length, low, high)

    def _filled(self, frames: Any, starts: Any) -> Any:
        """The frames of a row's mel that are computed, and not padding."""
        left = frames - starts + self.features.tail
        return left if self.width is None else np.minimum(left, self.width)

    def _augmented(self, sound: Sound, seed: int) -> Wave:
        wave, cut = sound
        values, generator = wave.copy(cut.low, np.empty(cut.high - cut.low, np.float32)), np.random.default_rng(seed)
        for augment in self.shaping.augments:
            result = augment(values, generator)
            values = np.array(result, np.float32) if hasattr(result, "__len__") else np.zeros((), np.float32)
            if values.shape != (cut.high - cut.low,) or not np.isfinite(values).all():
                raise LoaderError(
                    f"augment returned {type(result).__name__} {list(values.shape)} for {cut.high - cut.low:,} "
                    "samples. Return as many finite numbers as it was given, and change the length with speed=."
                )
        return Wave.of(values, cut.low, wave.samples)

    def _write(self, out: Rendered, at: int, wave: Wave, cut: Cut) -> None:
        if mel := out.outputs.get("mel"):
            filled = self._filled(cut.frames, cut.start)
            self._spectrogram.fill(mel.row(at)[:filled], cut.start, wave)
        if audio := out.outputs.get("audio"):
            first = cut.start * self.features.hop
            count = min(wave.samples - first, len(audio.row(at)))
            audio.filled[at] = len(wave.copy(first, audio.row(at)[:count]))
        if mel:
            mel.filled[at] = filled
        out.starts[at], out.lengths[at] = cut.start, cut.length

    def _sounds(
        self, request: Request, places: np.ndarray, draws: np.ndarray, out: Rendered, also: Any
    ) -> Fetched | None:
        ids, played = request.ids[places], self._played(out.speeds[places])
        own, seeds = draws[places].tolist(), hashes(hashes(key(request.seed, "augment"), request.epochs[places]), ids)
        cropped = self.shaping.len_crop is not None
        sounds = Sounds(
            request.gather, ids, self.features.sample_rate, played, lambda at, n: self._cut(own[at], n), cropped
        )
        loaded, fetched = sounds.load(also)
        for at, seed, sound in zip(places.tolist(), seeds.tolist(), loaded, strict=True):
            try:
                if isinstance(sound, BadData):
                    raise sound
                self._write(out, at, self._augmented(sound, seed) if self.shaping.augments else sound.wave, sound.cut)
            except BadData as error:
                out.bad[at] = error
        return fetched

    def _ready(self, request: Request, places: np.ndarray, draws: np.ndarray, out: Rendered, also: Any) -> Fetched:
        catalog, mel = request.gather.catalog, out.outputs["mel"]
        bulk, ids = catalog.payloads(request.ids[places])
        frames = bulk.index_column(f"{MEL}/length", ids).astype(np.int64) - self.features.tail
        starts, lengths = np.zeros_like(frames), np.minimum(frames, self.width or frames)
        if self.shaping.len_crop is not None:
            starts, lengths = draw_crops(frames, self.shaping.len_crop, draws[places])
        out.starts[places], out.lengths[places], mel.filled[places] = starts, lengths, self._filled(frames, starts)
        fetched = Gatherer(bulk, request.gather.stage).fetch(ids, {MEL: ItemRange(starts, mel.filled[places]), **also})
        fetched.copy(MEL, mel.values, mel.boxes.starts[places])
        return fetched

    def _blank(self, request: Request, frames: np.ndarray, speeds: np.ndarray) -> Rendered:
        """Room for every row. One that turns out to be bad keeps the length that it has here."""
        f, len_crop, sizes, limits = self.features, self.shaping.len_crop, request.sizes, request.gather.catalog.limits
        most = self.most_frames(frames, speeds)
        lengths = np.minimum(np.minimum(frames, most), self.width or frames)
        out = Rendered(np.zeros_like(frames), lengths, speeds)
        for name in self.shaping.outputs:
            if name == "mel":
                room, item = np.full_like(frames, self.width) if self.width else most + f.tail, (self.n_mels,)
                filled = self._filled(lengths, 0)
            else:
                room = np.full_like(frames, len_crop * f.hop) if len_crop else self.most_samples(frames, speeds)
                filled, item = np.minimum(room, f.most_samples(lengths)), ()  # type: ignore[assignment]
            boxes = Rectangles.around(room, sizes)
            if not self.storing:
                limits.check_batch(4 * int((boxes.widths * sizes).max() * np.prod(item)))
            out.outputs[name] = PaddedRows(
                buffers.empty((boxes.starts[-1], *item), np.float32), boxes, np.array(filled)
            )
        return out

    def _finish_mels(self, request: Request, out: Rendered) -> None:
        mel = out.outputs["mel"]
        unfinished = (mel.filled < np.diff(mel.boxes.starts)) | bool(self.features.padded)
        for at in np.flatnonzero(unfinished).tolist():
            finish(self.features, mel.row(at), mel.filled[at])
        self.shaping.normalize._apply(mel.values)
        for number, masks in enumerate(self.shaping.masks):
            prefix = f"{number} " if number else ""
            for at, draws in enumerate(masks._draws(lambda name: request.draws(prefix + name))):  # noqa: B023
                masks._apply(mel.row(at)[: out.lengths[at]], draws)

    def render(self, request: Request, also: Sequence[str]) -> tuple[Rendered, Fetched]:
        """With the columns `also`, which are fetched along with the mels or the waveforms if they lie beside those."""
        catalog, ids, shaping = request.gather.catalog, request.ids, self.shaping
        speeds = np.ones(len(ids))
        if shaping.speed:
            speeds = np.array(shaping.speed)[(request.draws("speed") * len(shaping.speed)).astype(int)]
        out = self._blank(request, catalog.index_column("frames", ids), speeds)
        draws = np.zeros(len(ids)) if shaping.len_crop is None else request.draws("crop")
        ready, wanted = catalog.index_column("rate", ids) == 0, np.ones(len(ids), bool)
        out.bad |= damaged_rows(catalog, ids)
        wanted[list(out.bad)] = False
        fetched = None
        for fill, rows in ((self._ready, ready & wanted), (self._sounds, ~ready & wanted)):
            if not rows.any():
                continue
            if rows.all() and catalog.bulk is None:
                fetched = fill(request, np.arange(len(ids)), draws, out, dict.fromkeys(also))
            else:
                fill(request, np.flatnonzero(rows), draws, out, {})
        for name, padded in out.outputs.items():
            if (self.width if name == "mel" else shaping.len_crop) is None:
                padded.tighten(request.sizes)
            for at in out.bad:
                padded.row(at)[:] = 0
        if "mel" in out.outputs and not self.storing:
            self._finish_mels(request, out)
            for at in out.bad:
                out.outputs["mel"].row(at)[:] = 0
        if audio := out.outputs.get("audio"):
            for at in np.flatnonzero(audio.filled < np.diff(audio.boxes.starts)).tolist():
                audio.row(at)[audio.filled[at] :] = 0
        return out, fetched or request.gather.fetch(ids, also)
