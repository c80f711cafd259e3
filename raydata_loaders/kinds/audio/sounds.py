"""Loading the sound of some samples, from wherever it lies: only the part that each row needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raydata_loaders.arrays import bounds
from raydata_loaders.columns import blobs
from raydata_loaders.errors import BadData
from raydata_loaders.files.streams import Stretch
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Fetched, Gatherer, ItemRange
from raydata_loaders.kinds.audio.decoder import UNSEEN, Clip, Cursor, mixed
from raydata_loaders.kinds.audio.entries import AUDIO, FULL_SCALE
from raydata_loaders.kinds.audio.formats.fields import Reach, TimeSpan
from raydata_loaders.kinds.audio.probe import Levels, Probe, listen, measure
from raydata_loaders.transforms.waves import AT_ONCE, Wave, resampled_length, source_span

_WHOLE = TimeSpan()


class Cut(NamedTuple):
    """Of an utterance's `frames`, a row has `length` from `start` on, and needs its samples `low` to `high`."""

    frames: int
    start: int
    length: int
    low: int
    high: int


class Sound(NamedTuple):
    """`wave` is the whole utterance, at the features' rate and its drawn speed. Only the cut's samples can be read."""

    wave: Wave
    cut: Cut


class _Route(NamedTuple):
    """From the `samples` of an utterance at `rate`, to the features' rate `to`, and on as if that were `played`."""

    samples: int
    rate: int
    to: int
    played: int

    @property
    def length(self) -> int:
        return int(resampled_length(resampled_length(self.samples, self.rate, self.to), self.played, self.to))

    def source(self, cut: Cut) -> tuple[int, int]:
        between = source_span(
            cut.low, cut.high, resampled_length(self.samples, self.rate, self.to), self.played, self.to
        )
        return source_span(*between, self.samples, self.rate, self.to)

    def sound(self, read: Callable[[int, int], np.ndarray], cut: Cut) -> Sound:
        # In two steps, so that a store of waveforms gives what the raw files do.
        wave = Wave(read, self.samples).resampled(self.rate, self.to).resampled(self.played, self.to)
        is_short = cut.high - cut.low <= AT_ONCE
        return Sound(Wave.of(wave.read(cut.low, cut.high), cut.low, wave.samples) if is_short else wave, cut)


@dataclass(frozen=True)
class Sounds:
    """Those of the samples `ids`, each played as if it had the rate `played` `[N]`.

    `cut(place, samples)` says what a row has of an utterance that turns out to be that long.
    """

    gather: Gatherer
    ids: np.ndarray
    rate: int
    played: np.ndarray
    cut: Callable[[int, int], Cut]
    cropped: bool

    def _index_column(self, name: str) -> list[int]:
        return self.gather.catalog.index_column(name, self.ids).tolist()

    def _decoding(self) -> tuple[Callable[[int, Stretch], Sound | BadData], np.ndarray]:
        """What turns a row's encoded clip into its sound, and for which rows that reads all of the clip."""
        catalog, count = self.gather.catalog, len(self.ids)
        clips, spans, masks = list(map(Clip, *map(self._index_column, Clip._fields))), [_WHOLE] * count, [0] * count
        if catalog.bulk:
            spans, masks = (
                list(map(TimeSpan, *map(self._index_column, TimeSpan._fields))),
                self._index_column("channels"),
            )
        channel = catalog.about.options.get("channel")

        def first_look(stretch: Stretch) -> Probe:
            assert catalog.bulk
            probe = measure(stretch, catalog.limits)
            listen(stretch, probe, Levels(**catalog.bulk.about.options))
            return probe

        def decode(at: int, stretch: Stretch) -> Sound | BadData:
            clip, span, decoded = clips[at], spans[at], None
            channels = masks[at] or (0 if channel is None else 1 << channel)
            try:
                if clip == UNSEEN:
                    clip, _, decoded, _ = stretch.file.location.retry("read", lambda: first_look(stretch))
                    span.check_duration(clip.samples / clip.rate)
                first, last = span.within(clip.samples, clip.rate)
                route = _Route(last - first, clip.rate, self.rate, int(self.played[at]))
                cut = self.cut(at, route.length)
                if decoded is None:
                    cursor = Cursor(stretch, clip, channels, first + route.source(cut)[1])
                    return route.sound(lambda start, stop: cursor(first + start, first + stop), cut)
                return route.sound(Wave.of(mixed(decoded[first:last], channels)).read, cut)
            except BadData as error:
                return error

        def is_whole(clip: Clip, span: TimeSpan) -> bool:
            return (not self.cropped and span.reach < Reach.FOR) or clip.preroll >= clip.samples > 0

        return decode, np.array(list(map(is_whole, clips, spans)))

    def _of_waveforms(
        self, bulk: Catalog, ids: np.ndarray, also: Mapping[str, None]
    ) -> tuple[Iterator[Sound], Fetched]:
        lengths = zip(
            bulk.index_column(f"{AUDIO}/length", ids).tolist(),
            self._index_column("rate"),
            self.played.tolist(),
            strict=True,
        )
        routes = [_Route(samples, rate, self.rate, played) for samples, rate, played in lengths]
        cuts = [self.cut(at, route.length) for at, route in enumerate(routes)]
        low, high = np.array([route.source(cut) for route, cut in zip(routes, cuts, strict=True)]).T
        fetched = Gatherer(bulk, self.gather.stage).fetch(ids, {AUDIO: ItemRange(low, high - low), **also})
        values, firsts = fetched.end_to_end(AUDIO), (bounds(high - low)[:-1] - low).tolist()

        def sound(route: _Route, cut: Cut, first: int) -> Sound:
            return route.sound(
                lambda start, stop: values[first + start : first + stop] * np.float32(1 / FULL_SCALE), cut
            )

        return map(sound, routes, cuts, firsts), fetched

    def load(self, also: Mapping[str, None]) -> tuple[Iterator[Sound | BadData], Fetched | None]:
        """Each in turn. If they are waveforms, the columns `also` of their catalog are fetched with them."""
        bulk, ids = self.gather.catalog.payloads(self.ids)
        if f"part/{AUDIO}" in bulk.index.arrays:
            return self._of_waveforms(bulk, ids, also)
        decode, whole = self._decoding()
        return blobs.decoded(self.gather, self.ids, whole, decode), None


def forms_of(catalog: Catalog, ids: np.ndarray) -> list[tuple[int, int]]:
    """The sample rate and the number of channels of each of these samples whose clip opens."""
    bulk, _ = catalog.payloads(ids)
    if f"part/{AUDIO}" in bulk.index.arrays or not len(ids):
        return [(rate, 1) for rate in catalog.index_column("rate", ids).tolist()]

    def form(_: int, stretch: Stretch) -> tuple[int, int] | None:
        with contextlib.suppress(BadData):
            found = measure(stretch, catalog.limits)
            return found.clip.rate, found.channels
        return None

    return list(filter(None, blobs.decoded(Gatherer(catalog, stage=False), ids, np.zeros(len(ids), bool), form)))
