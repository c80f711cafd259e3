"""JSON Lines, and JSON files of records."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from raydata_loaders.errors import BadData
from raydata_loaders.formats import json_arrow
from raydata_loaders.formats.arrow_files import select
from raydata_loaders.formats.dialect import ending_of
from raydata_loaders.formats.json_stream import check_depth, json_values
from raydata_loaders.formats.names import NoColumn, Path, dotted, fields_of, find_path, follow, no_column
from raydata_loaders.formats.rows import HEAD_ROWS, Format, RecordBlock, RecordColumns, Row, Wanted, in_blocks

_CALL_IT_JSON = "If the file is one JSON list, call it .json"


class _Picker:
    """Takes the wanted values from records. The first records say how the file spells each name."""

    def __init__(self, wanted: Wanted, names: Sequence[str] | None, head: Sequence[Any]) -> None:
        self.wanted, self._names = wanted, names
        self.paths = [self._spelling(name, head) for name in wanted.names]
        self._sought = list(zip(wanted.names, self.paths, strict=True))
        # A record that lacks one of these is searched for it. If the first ones lack "a.b", it may yet be nested.
        unseen = (name for name in wanted.optional if "." in name and not any(find_path(name, each) for each in head))
        self.searched = {*wanted.required, *unseen}

    @staticmethod
    def _spelling(name: str, head: Sequence[Any]) -> Path:
        if any(isinstance(record, dict) and name in record for record in head):
            return (name,)
        return next(filter(None, (find_path(name, record) for record in head)), (name,))

    def _value(self, record: dict[str, Any], name: str, path: Path) -> Any:
        try:
            return follow(record, path)
        except (KeyError, TypeError):
            other = find_path(name, record) if name in self.searched else None
        if other is None and name in self.wanted.required:
            raise no_column(name, dotted(record))
        return None if other is None else follow(record, other)

    def __call__(self, record: Any) -> Sequence[Any] | BadData:
        required, optional = self.wanted
        if isinstance(record, BadData):
            return record
        if isinstance(record, dict):
            try:
                return [self._value(record, name, path) for name, path in self._sought]
            except BadData as bad:
                return bad
        if isinstance(record, list) and self._names and len(record) == len(self._names):
            return [None if at is None else record[at] for at in self.wanted.places(self._names)]
        if isinstance(record, list) and any(isinstance(item, str) and " " in item.strip() for item in record):
            return BadData("it is a list of fields, not of tokens", "Name the fields with names=")
        if isinstance(record, str | list) and len(required) == 1:
            return [record, *[None] * len(optional)]
        return BadData("it is not a JSON object", "Mend the record")


class Json(Format):
    """Numbers count lines, except in a file called .json, where they count records however it is laid out."""

    typed = True

    def _load(self, line: str) -> Any:
        try:
            check_depth(line, self.limits)
            return json.loads(line)
        except BadData as bad:
            return bad
        except (ValueError, RecursionError) as error:
            fix = _CALL_IT_JSON if line.replace(" ", "").strip() in ("[", "[{") else "Mend the line"
            return BadData(f"it is not valid JSON ({getattr(error, 'msg', error)})", fix)

    def _first_lines(self, count: int) -> list[Any]:
        return list(map(self._load, itertools.islice(filter(str.strip, self.text.lines()), count)))

    @functools.cached_property
    def _by_line(self) -> bool:
        if self.dialect.format_of(self.file.name) == "jsonl":
            return True
        if not next(self.text.blocks()).lstrip().startswith("{"):
            return False
        lines = self._first_lines(2)
        return len(lines) == 2 and isinstance(lines[0], dict)

    def _records(self, wanted: Wanted) -> Iterator[Any]:
        """The records of a file that may be one object of columns, or one object around a list of records."""
        values = json_values(self.text, self.limits)
        head = list(itertools.islice(values, 2))
        if len(head) == 1 and not head[0][0] and isinstance(whole := head[0][1], dict):
            lists = [value for value in whole.values() if isinstance(value, list)]
            around = len(lists) == 1 and all(isinstance(record, dict) for record in lists[0])
            sought = wanted.required or ([] if around else list(whole))
            picked = _Picker(Wanted(sought), None, [whole])(whole)
            if isinstance(picked, BadData) or not picked:
                if around:
                    return iter(lists[0])
            elif all(isinstance(column, list | dict) for column in picked):
                more = {name: whole[name] for name in wanted.optional if isinstance(whole.get(name), list | dict)}
                return _transpose(dict(zip(sought, picked, strict=True)) | more)
        return (value for _, value in itertools.chain(head, values))

    def _head(self, wanted: Wanted) -> list[Any]:
        """The first records, each a JSON value or what is wrong with its line."""
        if self._by_line:
            head = self._first_lines(HEAD_ROWS)
            if head and isinstance(head[0], BadData) and head[0].fix == _CALL_IT_JSON:
                raise head[0]
            return head
        return list(itertools.islice(self._records(wanted), HEAD_ROWS))

    def columns(self) -> list[str]:
        head = self._head(Wanted(()))
        keys = dict.fromkeys(key for record in head if isinstance(record, dict) for key in record)
        return list(keys or self.dialect.names or ["text"])

    def keys(self, start: int, stop: int) -> Iterator[str]:
        def telling(run: str) -> Iterable[Any]:
            lines = list(filter(str.strip, run.split("\n")))
            first = list(map(self._load, lines[:HEAD_ROWS]))
            return first if json_arrow.has_only_keys_of(run, first) else map(self._load, lines)

        for records in map(telling, self.text.runs(start, stop)) if self._by_line else [self._records(Wanted(()))]:
            yield from dict.fromkeys(key for record in records if isinstance(record, dict) for key in record)

    def blocks(self, wanted: Wanted, start: int, stop: int) -> Iterator[RecordBlock]:
        head = self._head(wanted)
        pick = _Picker(wanted, self.dialect.names, head)
        # If the first records all lack a column, that is one fault of the file and not one of each row.
        lacks = [bad for bad in map(pick, head) if isinstance(bad, NoColumn)]
        if head and len(lacks) == len(head):
            raise lacks[0]
        if not self._by_line:
            yield from in_blocks(self.numbered(map(pick, self._records(wanted))), wanted.names, strings=False)
            return
        for run in self.text.runs(start, stop):
            if ending_of(self.file.name) == ".json" and not (run := "\n".join(filter(str.strip, run.split("\n")))):
                continue
            first, self.count = self.count + 1, self.count + run.count("\n") + 1
            yield RecordBlock(
                functools.partial(self._rows, run, first, pick), functools.partial(self._batch, run, first, pick)
            )

    def _rows(self, run: str, first: int, pick: _Picker) -> Iterator[Row]:
        return ((number, pick(self._load(line))) for number, line in enumerate(run.split("\n"), first) if line.strip())

    def _batch(self, run: str, first: int, pick: _Picker) -> RecordColumns | None:
        parsed = json_arrow.parse(run, [path[0] for path in pick.paths], self.limits)
        if parsed is None:
            return None
        paths = [path if _has(parsed.fields.schema, path) else None for path in pick.paths]
        columns = select(parsed.fields, paths, pick.wanted.names)
        # To Arrow a key that is missing, or spelt another way, is the same as null.
        for place, (name, column) in enumerate(zip(pick.wanted.names, columns.columns, strict=True)):
            if not (column.null_count and name in pick.searched):
                continue
            for line in parsed.lines.filter(pc.is_null(column)).to_pylist():
                values = pick(self._load(line))
                if isinstance(values, BadData) or values[place] is not None:
                    return None
        return RecordColumns(first + parsed.places.astype(np.int64), columns)


def _has(node: Any, path: Path) -> bool:
    inner = dict(fields_of(node))
    return not path or (path[0] in inner and _has(inner[path[0]], path[1:]))


def _transpose(columns: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    keys = [list(column) if isinstance(column, dict) else range(len(column)) for column in columns.values()]
    if any(other != keys[0] for other in keys):
        raise BadData("its columns differ in length")
    return ({name: column[key] for name, column in columns.items()} for key in keys[0])
