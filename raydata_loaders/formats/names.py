"""Matching the names that a user gives to the columns and nested fields that a file has."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from raydata_loaders.errors import BadData, first_few
from raydata_loaders.files.listing import composed

Path = tuple[str, ...]


class NoColumn(BadData):
    pass


def in_order(what: str, values: Any) -> Any:
    """`values`, unless a loop over them would give keys, letters, or another order in each process."""
    if isinstance(values, Mapping | set | frozenset | str | bytes):
        raise TypeError(f"{what} must be a list in a fixed order, not a {type(values).__name__}")
    return values


def folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", composed(name)).strip().casefold()


def find_column(name: str, header: Sequence[str]) -> int | None:
    """Where a column is, if anywhere. Failing an exact match, case, spacing and accents' form are ignored."""
    matches = [at for at, cell in enumerate(header) if cell == name]
    matches = matches or [at for at, cell in enumerate(header) if folded(cell) == folded(name)]
    if len(matches) > 1:
        fix = "Rename all but one, or give names= if the file has no header"
        raise BadData(f"{len(matches)} columns are called {name!r:.60}", fix)
    return matches[0] if matches else None


def no_column(name: str, header: Sequence[str]) -> NoColumn:
    return NoColumn(
        f"there is no column {name!r}, only {first_few([repr(cell[:40]) for cell in header], 30)}",
        "Name the columns with text= and columns=, and give names= if the file has no header",
    )


def two_spellings(one: str, other: str) -> tuple[str, str, str]:
    """The kind, the problem and the fix of a notice."""
    problem = f"some rows have the column {one!r} and others {other!r}"
    return "respelt_columns", problem, "Spell it one way, or list one of them in columns=, which then stands for both"


def find_columns(wanted: Sequence[str], header: Sequence[str]) -> list[int]:
    """Where each wanted column is. One that is missing is an error."""
    places = []
    for name in wanted:
        if (place := find_column(name, header)) is None:
            raise no_column(name, header)
        places.append(place)
    return places


def fields_of(node: Any) -> list[tuple[str, Any]]:
    """The (name, node) pairs inside a JSON value, an Arrow schema or an Arrow type."""
    if isinstance(node, Mapping):
        return list(node.items())
    return [(field.name, field.type) for field in node] if isinstance(node, pa.Schema | pa.StructType) else []


def find_path(name: str, node: Any) -> Path | None:
    """The keys that lead to `name`, such as "translation.en". A column that has a dot in its own name wins."""
    inner = fields_of(node)
    keys = [key for key, _ in inner]
    if (at := find_column(name, keys)) is not None:
        return (keys[at],)
    for dot in re.finditer(r"\.", name):
        at = find_column(name[: dot.start()], keys)
        if at is not None and (rest := find_path(name[dot.end() :], inner[at][1])):
            return (keys[at], *rest)
    return None


def follow(record: Any, path: Path) -> Any:
    for key in path:
        record = record[key]
    return record


def dotted(node: Any) -> list[str]:
    """The names inside a node, with those one level down as "outer.inner", for a message."""
    names = []
    for key, child in fields_of(node):
        names += [f"{key}.{inner}" for inner, _ in fields_of(child)] or [key]
    return names
