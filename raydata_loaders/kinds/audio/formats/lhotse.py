"""Lhotse's manifests: cuts, or recordings with supervisions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from raydata_loaders.errors import BadData
from raydata_loaders.formats.records import Records
from raydata_loaders.kinds.audio.formats.fields import SLACK_SECONDS, ManifestRow, command

RECORDINGS, SUPERVISIONS = "recordings", "supervisions"

_RECORDING = ("id", "sources", "duration", "transforms")
_SUPERVISION = ("id", "recording_id", "start", "duration", "channel", "text", "speaker", "language", "gender", "custom")
_CUT = ("id", "start", "duration", "channel", "supervisions", "recording", "custom", "type")
_SAVE = "Write the audio out with Lhotse's save_audios, and pass the cuts that it returns"

Record = Mapping[str, Any]


def kind_of(header: Sequence[str]) -> str | None:
    if "recording" in header or "tracks" in header or SUPERVISIONS in header:
        return "cuts"
    return RECORDINGS if "sources" in header else SUPERVISIONS if {"recording_id", "start"} <= set(header) else None


def _source(recording: Record, channel: Any) -> tuple[str, int]:
    """The one file that has these channels, and a bit for the place of each in it."""
    # Resampling changes no times, and the loader resamples anyway.
    if changes := [each["name"] for each in recording.get("transforms") or () if each["name"] != "Resample"]:
        raise BadData(f"its recording has the transform {changes[0]}, which only Lhotse can apply", _SAVE)
    sources = recording["sources"]
    every = [number for source in sources for number in source["channels"]]
    wanted = set(every if channel is None else channel if isinstance(channel, list) else [channel])
    source = next((source for source in sources if wanted <= set(source["channels"])), None)
    if source is None:
        raise BadData(f"no one file of its recording has the channels {sorted(wanted)}", _SAVE)
    if source["type"] == "command":
        raise command(source["source"])
    if source["type"] not in ("file", "url"):
        raise BadData(f"its audio is of the type {source['type']!r}, not a file", _SAVE)
    bits = sum(1 << at for at, number in enumerate(source["channels"][:63]) if number in wanted)
    return str(source["source"]), 0 if len(wanted) == len(source["channels"]) else bits


def _utterance(recording: Record, span: Record, *notes: Record) -> tuple[Record, int]:
    """`notes` have its other columns, and the last wins."""
    path, channels = _source(recording, span.get("channel"))
    record = {name: value for note in notes for name, value in {**(note.get("custom") or {}), **note}.items()}
    # In these manifests only Lhotse's own keys say where the sound is.
    fixed = dict.fromkeys(("offset", "begin_time", "start_time", "end_time", "end", "stop", "audio_filepath"))
    return {**record, **fixed, "audio": path, "start": span.get("start"), "duration": span["duration"]}, channels


def _leaves(supervision: Record, cut: Record) -> bool:
    start = supervision.get("start", 0)
    return start < -SLACK_SECONDS or start + supervision.get("duration", 0) > cut["duration"] + SLACK_SECONDS


def _cutting() -> Callable[[Record], list[tuple[Record, int]]]:
    """A cut that holds one supervision is an utterance. In any other, each supervision is one, with its whole span.

    Lhotse lists a supervision in every cut that it overlaps, and only the first of those gives it.
    """
    seen: dict[int, bool] = {}  # by the hash of each supervision, whether it had a cut to itself

    def is_new(supervision: Record, cut: Record, alone: bool) -> bool:
        name = supervision.get("id") or cut["start"] + supervision.get("start", 0)
        key = hash((cut["recording"].get("id"), name, supervision.get("duration"), str(supervision.get("text"))))
        repeated = key in seen
        both_alone = seen.setdefault(key, alone) and alone  # A cut that is listed twice is meant to come twice.
        return not repeated or both_alone

    def utterances(cut: Record) -> list[tuple[Record, int]]:
        if not cut["recording"]:
            raise BadData(f"it is a {cut['type'] or 'cut'} with no recording of its own", _SAVE)
        if not (supervisions := cut[SUPERVISIONS]):
            return [_utterance(cut["recording"], cut, cut)]
        alone = len(supervisions) == 1 and not _leaves(supervisions[0], cut)
        new = [each for each in supervisions if is_new(each, cut, alone)]
        if alone:
            return [_utterance(cut["recording"], cut, cut, each) for each in new]
        spans = [{**each, "start": cut["start"] + each["start"]} for each in new]
        return [_utterance(cut["recording"], span, cut, span) for span in spans]

    return utterances


def _records(records: Records, keys: Sequence[str], start: int = 0, stop: int | None = None) -> Iterator[ManifestRow]:
    for number, values in records.rows((), start, stop, keys):
        yield ManifestRow(number, values if isinstance(values, BadData) else dict(zip(keys, values, strict=True)))


def _supervising(recordings: Records | None) -> Callable[[Record], list[tuple[Record, int]]]:
    if recordings is None:
        fix = f"Put their manifest beside it, named as it is but with {RECORDINGS!r} for {SUPERVISIONS!r}"
        raise BadData("it has supervisions, and their recordings were not found", fix)
    rows = (row.record for row in _records(recordings, _RECORDING))
    by_id = {str(record["id"]): record for record in rows if not isinstance(record, BadData)}

    def utterances(supervision: Record) -> list[tuple[Record, int]]:
        if (name := str(supervision["recording_id"])) not in by_id:
            raise BadData(f"its recording, {name!r}, is missing or damaged in the manifest of recordings", "Mend that")
        return [_utterance(by_id[name], supervision, supervision)]

    return utterances


def rows(records: Records, kind: str, recordings: Records | None, start: int, stop: int) -> Iterator[ManifestRow]:
    keys = {"cuts": _CUT, RECORDINGS: _RECORDING, SUPERVISIONS: _SUPERVISION}[kind]
    utterances = _supervising(recordings) if kind == SUPERVISIONS else _cutting()
    for number, record, _ in _records(records, keys, start, stop):
        try:
            if isinstance(record, BadData):
                raise record
            found = [_utterance(record, record, record)] if kind == RECORDINGS else utterances(record)
            yield from (ManifestRow(number, *each) for each in found)
        except (KeyError, TypeError, AttributeError) as error:
            yield ManifestRow(number, BadData(f"it is not as Lhotse writes it ({error!r})", "Mend it"))
        except BadData as bad:
            yield ManifestRow(number, bad)
