"""What a manifest's row says about an utterance, whatever its columns are called."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raydata_loaders.columns.numerals import spelling
from raydata_loaders.errors import BadData, first_few
from raydata_loaders.formats.names import find_column, folded
from raydata_loaders.formats.records import quiet
from raydata_loaders.formats.rows import Notify

# For each role, the columns that may have it. The first that has a value counts.
ROLES: dict[str, Sequence[str]] = {
    "audio": (
        *("audio_filepath", "audio", "wav", "audio_file", "audio_path", "wav_path", "wav_filename", "file_name"),
        *("path", "filepath", "file_path", "filename", "file", "waveform"),
    ),
    "mel": ("mel",),
    "sample_rate": ("sample_rate", "sampling_rate", "sr"),
    "start": ("offset", "begin_time", "start_time", "start"),
    "end": ("end_time", "end"),
    "stop": ("stop",),  # In SpeechBrain's manifests, it and `start` count samples.
    "duration": ("duration",),
    "channel": ("channel",),
    "speaker": ("speaker", "speaker_id", "speaker_name", "spk_id", "spk", "client_id"),
    "text": ("text", "sentence", "transcript", "transcription", "normalized_text", "wrd", "words", "txt"),
}
SLACK_SECONDS = 0.1  # A stated time may be off by this much, as it was rounded or came from another decoder.

_TIMES = ("start", "end", "stop", "duration")
_PAIRS = {"begin": "end", "onset": "offset"}  # These names are a span's start only beside their partner.
_LIKE_START = re.compile(r"\b(start|begin|onset)|^(from|[tx]min|t0)$")
_LIKE_END = re.compile(r"\b(end|stop|finish|offset|dur|len)|^(to|until|[tx]max|t1)$")
_SIDES = {"a": 0, "b": 1, "left": 0, "right": 1, **{str(number): number for number in range(63)}}
_JUDGED_ROWS = 1000
_MOST_SECONDS = 1000  # Longer spans count samples, and so many samples are too few for a word.
IS_SEGMENT = "#segment"  # a key of the records that come from Kaldi's `segments`
_OVERSHOOT_SECONDS = 0.5  # Kaldi's own tools cut a segment that ends this far past its recording.


class Reach(enum.IntEnum):
    """What a span's `stop` means."""

    WHOLE = 0  # how long the whole clip is said to be, or NaN
    AT_MOST = 1  # NeMo's duration with no offset: it cuts a longer clip
    FOR = 2  # the span's seconds, or NaN for the rest of the clip
    UNTIL = 3  # the second at which it ends
    SAMPLES = 4  # the sample at which it ends, and `start` is a sample too
    SEGMENT = 5  # as `UNTIL`, and it may overshoot the clip


class TimeSpan(NamedTuple):
    start: float = 0.0
    stop: float = math.nan
    reach: int = Reach.WHOLE

    @property
    def seconds(self) -> float:
        """NaN if that takes a look at the clip."""
        return math.nan if self.reach == Reach.SAMPLES else self.stop - self.start * (self.reach >= Reach.UNTIL)

    def check_duration(self, seconds: float) -> None:
        """Raise if the row says how long its whole clip is, and the clip has other `seconds`."""
        is_longer = self.reach == Reach.WHOLE and seconds > self.stop + SLACK_SECONDS
        if is_longer or (self.reach <= Reach.AT_MOST and seconds < self.stop - SLACK_SECONDS):
            raise BadData(
                f"its sound lasts {seconds:g} s, and the manifest says {self.stop:g}",
                'Mend the duration, or give the row an "offset" if it is a span, or pass fields={"duration": None} to '
                "read every clip whole",
            )

    def within(self, samples: int, rate: int) -> tuple[int, int]:
        """Its first sample and its end, in a clip of that length."""
        if self.reach == Reach.WHOLE or (self.reach == Reach.AT_MOST and samples / rate <= self.stop + SLACK_SECONDS):
            return 0, samples
        scale = 1 if self.reach == Reach.SAMPLES else rate
        first = round(self.start * scale)
        last = samples if math.isnan(self.stop) else round(self.stop * scale) + first * (self.reach == Reach.FOR)
        slack = _OVERSHOOT_SECONDS if self.reach == Reach.SEGMENT else SLACK_SECONDS
        if first >= samples or last > samples + slack * rate:
            problem = f"{first / rate:g} to {last / rate:g} s is past its end, at {samples / rate:g} s"
            fix = 'Mend the times, or if the clips are cut to them already, pass fields={"start": None, "end": None}'
            raise BadData(f"the span from {problem}", fix)
        return first, max(first + 1, min(last, samples))


def _side(value: Any) -> int | None:
    """The channel that a cell names, if any. pandas writes 1.0 in a column that has gaps."""
    return _SIDES.get(str(value).strip().lower().removesuffix(".0"))


def _looks_like(pattern: re.Pattern[str], header: Iterable[str]) -> list[str]:
    return [name for name in header if pattern.search(folded(name))]


@dataclass(frozen=True)
class Fields:
    """What to take from each row. `named` has the user's column for a role, or None to leave the role out."""

    named: Mapping[str, str | None] = field(default_factory=dict)
    labels: Sequence[str] = ()

    def candidates(self, role: str) -> Sequence[str]:
        if role == "stop" and "end" in self.named:
            return ()
        if role not in self.named:
            return () if role == "audio" and self.named.get("mel") else ROLES[role]
        return [name] if (name := self.named[role]) else []

    def among(self, header: Sequence[str]) -> list[str]:
        """The columns to read: those of `header` that may have a role, and all that the user named."""
        found = [name for role in ROLES for name in self.candidates(role) if find_column(name, header) is not None]
        times = [*_looks_like(_LIKE_START, header), *_looks_like(_LIKE_END, header)]
        names = list(dict.fromkeys([*found, *self.required]))
        return names + [name for name in dict.fromkeys(times) if find_column(name, names) is None]

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys([*filter(None, self.named.values()), *self.labels]))

    def names_audio(self, header: Sequence[str]) -> bool:
        names = (name for role in ("audio", "mel") for name in self.candidates(role))
        return any(find_column(name.partition(".")[0], header) is not None for name in names)


class _Keys(NamedTuple):
    """What the keys of a record are for. `roles` has the best key for each role last."""

    roles: list[tuple[str, str]]
    labels: list[str]
    unpaired: list[tuple[str, str]]  # keys that may be half of a span, each with the role that no key has


class Picker:
    """Reads rows, which are dicts. `rows` gives the file's from its top, whose first settle their units."""

    def __init__(
        self, fields: Fields, rows: Callable[[], Iterable[ManifestRow]] = tuple, notice: Notify = quiet
    ) -> None:
        self.fields, self._rows, self._notice = fields, rows, notice
        self._keys = functools.lru_cache(maxsize=64)(self._find_keys)

    def _find_keys(self, header: tuple[str, ...]) -> _Keys:
        def key(name: str) -> str:
            return "" if (at := find_column(name, header)) is None else header[at]

        fields = self.fields
        if missing := [name for name in fields.required if not key(name)]:
            fix = "Name one of those with text=, speaker=, columns= or fields="
            raise BadData(f"it has no {missing[0]!r}, only {first_few(list(map(repr, header)), 30)}", fix)
        roles = [(role, key(name)) for role in ROLES for name in reversed(fields.candidates(role)) if key(name)]
        times = {name for role, name in roles if role in _TIMES}
        for first, last in _PAIRS.items() if not fields.named.keys() & {"start", "end"} else ():
            # Beside a duration, "offset" is NeMo's name for the start.
            if key(first) and key(last) in times and times <= {key(last), key("duration") if last == "end" else ""}:
                roles = [pair for pair in roles if pair[1] != key(last)] + [("start", key(first)), ("end", key(last))]
        labels = list(map(key, fields.labels))
        taken = {role for role, _ in roles} | fields.named.keys()
        free = [name for name in header if name not in labels and name not in (name for _, name in roles)]
        unpaired = []
        if "start" not in taken:
            has_end = _looks_like(_LIKE_END, header)
            suspects = [*_looks_like(_LIKE_START, free if has_end else ()), *(n for role, n in roles if role == "end")]
            unpaired = [(name, "start") for name in suspects]
        elif fields.named.get("start", True) and not taken & {"end", "stop", "duration"}:
            unpaired = [(name, "end") for name in _looks_like(_LIKE_END, free)]
        return _Keys(roles, labels, unpaired)

    def roles(self, record: Mapping[str, Any]) -> dict[str, str]:
        """The key that has each role in this row. An empty transcript is one, and any other empty cell is not."""
        return {
            role: name
            for role, name in self._keys(tuple(record)).roles
            if (value := record[name]) is not None and (role == "text" or not isinstance(value, str) or value.strip())
        }

    @functools.cached_property
    def _head(self) -> list[dict[str, Any]]:
        """The values of the first rows, by role."""
        head = []
        for _, record, _ in itertools.islice(self._rows(), _JUDGED_ROWS):
            if not isinstance(record, BadData):
                with contextlib.suppress(BadData):  # The scan reports it when it gets to that row.
                    head.append({role: record[name] for role, name in self.roles(record).items()})
        return head

    @functools.cached_property
    def _has_decimal_commas(self) -> bool:
        return any(spelling(str(row.get(role))) == "comma" for row in self._head for role in _TIMES)

    @functools.cached_property
    def _stop_counts_samples(self) -> bool:
        longest = 0.0
        for row in self._head:
            start, stop = (self._time(row.get(role)) for role in ("start", "stop"))
            if start is not None and stop is not None:
                if start % 1 or stop % 1:
                    return False
                longest = max(longest, stop - start)
        return longest > _MOST_SECONDS

    @functools.cached_property
    def _has_channels(self) -> bool:
        """A column of that name may also say where a recording was published."""
        sides = [_side(row["channel"]) for row in self._head if "channel" in row]
        return "channel" in self.fields.named or None not in sides

    def _time(self, value: Any) -> float | None:
        if isinstance(value, str) and "," in value and self._has_decimal_commas:
            value = value.replace(",", ".")
        try:
            return number if not isinstance(value, bool) and -1 <= (number := float(value)) < 1e12 else None
        except (TypeError, ValueError, OverflowError):
            return None

    def _times(self, record: Mapping[str, Any], roles: Mapping[str, str]) -> dict[str, float]:
        """By role. One half of a span is not enough, as the transcript would not fit the sound."""
        keys, times = self._keys(tuple(record)), {}
        for role in filter(roles.__contains__, _TIMES):
            if (time := self._time(value := record[roles[role]])) is None:
                fix = "Write it as seconds with a decimal point, or name another column with fields="
                raise BadData(f"its {roles[role]} is {value!r:.40}, which is no time", fix)
            times[role] = time
        for name, role in keys.unpaired:
            if self._time(record[name]) is not None:
                problem = f"the column {name!r} looks like half of a span, and no column is known to be its {role}"
                fix = f'Name the seconds with fields={{"start": ..., "end": ...}}, or pass fields={{"{role}": None}}'
                self._notice("half_a_span", problem, fix)
        ends = times.keys() - {"start"}
        lacks = {"start"} if ends - {"duration"} else {"end", "stop"} if times and not ends else set()
        for role, name in keys.roles:
            if role in lacks and role not in times:
                raise BadData(f"its {name} is empty, so it has only half of a span", "Fill it in")
        return times

    def span(self, record: Mapping[str, Any], roles: Mapping[str, str]) -> TimeSpan:
        times = self._times(record, roles)
        start, duration = times.get("start", 0.0), times.get("duration", math.nan)
        if "end" in times:
            until = Reach.SEGMENT if IS_SEGMENT in record else Reach.UNTIL
            span = TimeSpan(start, math.nan, Reach.FOR) if times["end"] == -1 else TimeSpan(start, times["end"], until)
        elif "stop" in times and "start" in times:
            span = TimeSpan(start, times["stop"], Reach.SAMPLES if self._stop_counts_samples else Reach.UNTIL)
            if span.reach == Reach.SAMPLES and (span.start % 1 or span.stop % 1):
                problem = f"its span is from {span.start:g} to {span.stop:g}, and the first rows count samples"
                raise BadData(problem, 'Mend it, or for seconds pass fields={"end": "stop"}')
        elif "start" in times:
            span = TimeSpan(start, duration if duration > 0 else math.nan, Reach.FOR)
        elif duration > 0:
            span = TimeSpan(0, duration, Reach.AT_MOST if roles["audio"].lower() == "audio_filepath" else Reach.WHOLE)
        else:
            span = TimeSpan()
        if span.start < 0 or (span.reach >= Reach.UNTIL and span.stop <= span.start):
            raise BadData(f"its span, from {span.start:g} to {span.stop:g}, is empty or begins before 0", "Mend it")
        return span

    def channels(self, record: Mapping[str, Any], roles: Mapping[str, str]) -> int:
        """A bit for each channel to mix, or none for all."""
        if "channel" not in roles or not self._has_channels:
            return 0
        if (side := _side(value := record[roles["channel"]])) is None:
            fix = 'Count channels from 0, or pass fields={"channel": None} to mix them all'
            raise BadData(f"its {roles['channel']} is {value!r:.40}, which is no channel", fix)
        return 1 << side

    def labels(self, record: Mapping[str, Any]) -> list[Any]:
        return [record[name] for name in self._keys(tuple(record)).labels]


class ManifestRow(NamedTuple):
    """A row of a manifest, as its format's reader gives it. If `channels` is None, a column of the row may say."""

    number: int
    record: Mapping[str, Any] | BadData
    channels: int | None = None


def command(text: str) -> BadData:
    return BadData(
        f"it holds a command, {textwrap.shorten(text, 60, placeholder=' ...')!r}, and commands are never run",
        "Run it yourself, save the sound as a file, and name that file",
    )
