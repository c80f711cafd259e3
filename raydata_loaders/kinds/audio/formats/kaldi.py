"""Kaldi's data folders: `wav.scp`, and the files beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raydata_loaders.errors import BadData
from raydata_loaders.files.listing import File
from raydata_loaders.files.text import Text
from raydata_loaders.kinds.audio.formats.fields import IS_SEGMENT, Fields, ManifestRow, command

SCRIPT, SEGMENTS = "wav.scp", "segments"


def companions(fields: Fields) -> list[str]:
    """The files that may lie beside the script. A column is in `utt2<name>`, `spk2<name>` or a file of its name."""
    named = [f"{prefix}{name}" for name in fields.required for prefix in ("utt2", "spk2", "")]
    return list(dict.fromkeys([SCRIPT, "text", "utt2spk", "utt2dur", *named]))


def _lines(text: Text) -> Iterator[tuple[int, str, str]]:
    for number, line in enumerate(text.lines(), 1):
        if cells := line.split(None, 1):
            yield number, cells[0], cells[1].strip() if len(cells) > 1 else ""


def _table(name: str, file: File, open_text: Callable[[File], Text]) -> dict[str, str]:
    table: dict[str, str] = {}
    try:
        for number, key, value in _lines(open_text(file)):
            if table.setdefault(key, value) != value:
                raise BadData(f"line {number:,} gives {key!r} a second value", "Keep one")
    except BadData as bad:
        raise BadData(f"in {name} beside it, {bad.problem}", bad.fix) from None
    return table


def _segment(rest: str, script: Mapping[str, str]) -> tuple[dict[str, Any], int]:
    cells = rest.split()
    if len(cells) not in (1, 3, 4) or (len(cells) == 4 and not (cells[3].isdecimal() and int(cells[3]) < 63)):
        raise BadData("it is not an utterance, a recording, a start, an end and perhaps a channel", "Mend the line")
    if cells[0] not in script:
        raise BadData(f"its recording, {cells[0]!r}, is not in {SCRIPT}", "Add it")
    record = {"audio": script[cells[0]], IS_SEGMENT: True, **dict(zip(("start", "end"), cells[1:], strict=False))}
    return record, 1 << int(cells[3]) if len(cells) == 4 else 0


def rows(
    file: File, beside: Mapping[str, File], fields: Fields, open_text: Callable[[File], Text]
) -> Iterator[ManifestRow]:
    """Of `segments`, or else of the script itself."""
    tables = {name: _table(name, other, open_text) for name, other in beside.items()}
    segmented = file.location.name == SEGMENTS
    if segmented and SCRIPT not in tables:
        raise BadData(f"there is no {SCRIPT} beside it", "Add it")
    files = {"text": "text", "speaker": "utt2spk", "duration": "utt2dur"}
    for name in fields.required:
        files[name] = next(
            (each for each in (f"utt2{name}", f"spk2{name}", name) if each in tables), files.get(name, "")
        )
    columns = [(name, tables[each], each.startswith("spk2")) for name, each in files.items() if each in tables]
    for number, key, rest in _lines(open_text(file)):
        try:
            record, channels = _segment(rest, tables[SCRIPT]) if segmented else ({"audio": rest}, 0)
            if record["audio"].endswith("|"):
                raise command(record["audio"])
        except BadData as bad:
            yield ManifestRow(number, bad)
            continue
        speaker = tables.get("utt2spk", {}).get(key, "")
        more = {name: table.get(speaker if by_speaker else key) for name, table, by_speaker in columns}
        yield ManifestRow(number, {**more, **record}, channels)
