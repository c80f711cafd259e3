"""Which of a table's columns a batch has, and the classes of those that hold strings."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydata_loaders.columns import labels as label_rules
from raydata_loaders.columns.cells import Cells, to_arrow
from raydata_loaders.columns.numerals import is_number, spelling
from raydata_loaders.columns.schema import ARRAY, BYTES, NUMBER, ROW, TEXT, Field, Schema, dense
from raydata_loaders.digests import digest
from raydata_loaders.errors import BadData, LoaderError, first_few
from raydata_loaders.formats.names import find_column, folded, two_spellings
from raydata_loaders.index.array_file import Arrays
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.gather import Gatherer
from raydata_loaders.index.index import text_column
from raydata_loaders.index.scanner import Call, Runner
from raydata_loaders.notices import Notice, refuse_doubts

_COUNTED_BYTES = 64 << 20
_JUDGED_ROWS = 1000


def schema_of(catalog: Catalog) -> Schema:
    """Of a table, of chess shards, or of the store of a user's `Source`."""
    meta, rows = catalog.about.meta, catalog.index.num_samples
    if "schema" in meta:
        return Schema.parse(meta["schema"])
    if "keys" in meta:
        return Schema(rows, tuple(dense(name, *form) for name, form in meta["keys"].items()))
    fields = [
        # That its lengths may differ is all that matters of them.
        Field(name, ARRAY, dtype, tuple(shape), 0, 1) if ragged else dense(name, dtype, shape)
        for name, (dtype, shape, ragged) in meta["forms"].items()
    ]
    return Schema(rows, tuple(fields))


@dataclass(frozen=True)
class Choice:
    """The `fields` of a batch. `classes` holds the JSON of each class column's names, which may be many."""

    fields: Sequence[Field]
    named: Sequence[str] | None = None
    classes: Arrays | None = None
    classes_digest: str | None = None

    @property
    def has_bytes(self) -> bool:
        return any(field.kind == BYTES for field in self.fields)

    def labels(self) -> dict[str, list[str]]:
        return {} if self.classes is None else json.loads(self.classes.open()["labels"].tobytes())


def null_is_bad(field: Field) -> bool:
    """A single decimal that is null arrives as NaN."""
    return field.nulls > 0 and not (field.kind == NUMBER and "float" in field.dtype)


def everything(schema: Schema) -> Choice:
    return Choice([field for field in schema.fields if field.kind in (NUMBER, ARRAY) and field.name != ROW])


def _named(name: str, schema: Schema) -> list[Field]:
    """A struct's name stands for its fields that are numbers."""
    names = [field.name for field in schema.fields if field.name != ROW]
    try:
        at = find_column(name, names)
    except BadData as bad:
        raise LoaderError(f"In the table, {bad}") from None
    inner = [field for field in everything(schema).fields if field.name.startswith(f"{name}.")]
    if at is None and not inner:
        raise LoaderError(
            f"The table has no column {name!r} of numbers or text, only {first_few(list(map(repr, names)), 30)}."
        )
    fields = inner if at is None else [next(field for field in schema.fields if field.name == names[at])]
    if fields[0].kind not in (NUMBER, ARRAY, TEXT, BYTES):
        raise LoaderError(f"The column {name!r} holds {fields[0]}, which no batch can. Leave it out of columns=.")
    return fields


def _distinct(field: Field, start: int, stop: int, catalog: Catalog) -> set[str]:
    found: Any = Gatherer(catalog).whole(np.arange(start, stop), [field.key])[field.key]
    return set(to_arrow(field, Cells(found.values, found.lengths)).unique().to_pylist())


def _counted(field: Field, catalog: Catalog, run: Runner) -> list[str]:
    """A store lists the values of a column that has few, so that opening it reads no shard."""
    if (values := catalog.index.tables.get("values", {}).get(field.name)) is None:
        total = catalog.index.num_samples
        step = max(
            1, _COUNTED_BYTES // (100 + max(catalog.stored_row_bytes, int(catalog.summary(f"{field.key}/length").mean)))
        )
        spans = [(start, min(start + step, total)) for start in range(0, total, step)]
        calls = [Call(functools.partial(_distinct, field, *span), [str(catalog.places.base)]) for span in spans]
        values = functools.reduce(set.__ior__, run("Counting", calls, catalog), set())
    classes = sorted(set(map(label_rules.class_name, values)) - {""})
    words = [name for name in classes if not is_number(name)]
    if field.spellings and 0 < 2 * len(words) < len(classes):
        raise LoaderError(
            f"The column {field.name!r} has numbers, and among them {first_few(list(map(repr, words)), 3)}. Leave "
            f"missing values empty or, if these are classes, list them with labels={{{field.name!r}: [...]}}."
        )
    return classes


def _is_whole(field: Field) -> bool:
    return field.kind == NUMBER and field.dtype.startswith(("int", "uint", "bool"))


def _where(catalog: Catalog) -> str:
    return str(catalog.places.base) if catalog.about.prepared or catalog.index.num_files > 1 else catalog.shown(0)


def choose(
    catalog: Catalog, columns: Sequence[str] | None, frozen: Mapping[str, list[str]], run: Runner, strings: bool
) -> Choice:
    """A store supplies the columns and the classes that went into it, where the user gives none.

    With `strings`, rows also carry the columns that are not chosen, such as integers with nulls. So the choice
    may be empty.
    """
    schema, tables = schema_of(catalog), catalog.index.tables
    named = columns or tables.get("columns")
    fields = [field for name in named for field in _named(name, schema)] if named else everything(schema).fields
    if strings and not named:
        fields = [field for field in fields if not null_is_bad(field)]
    if not (fields or strings):
        refuse_doubts(_numbers_among_text(catalog))
        found = first_few([repr(field.name) for field in schema.fields if field.kind == TEXT])
        raise LoaderError(
            f"{_where(catalog)}: no column holds numbers. To get class ids, name strings in columns=; for text, "
            f"use sentence_loader; for the strings as they are, use read_table(strings=True). "
            f"The strings are: {found or 'none'}. If one of those is several columns, pass delimiter=."
        )
    listed = {**tables.get("labels", {}), **frozen}
    classed = {
        field.name: field for field in fields if field.kind == TEXT or (field.name in listed and _is_whole(field))
    }
    if unknown := [name for name in frozen if name not in classed]:
        raise LoaderError(
            f"labels= lists classes for {unknown[0]!r}, which is no column of strings or integers in columns=."
        )
    if not classed:
        return Choice(fields, named)
    given = {name: classes for name, classes in listed.items() if name in classed}

    def build() -> dict[str, Any]:
        classes = {
            name: given[name] if name in given else _counted(field, catalog, run) for name, field in classed.items()
        }
        return text_column("labels", [json.dumps(classes)])

    choice = Choice(fields, named, catalog.derived("labels", [list(classed), given], build))
    return replace(choice, classes_digest=digest(choice.labels()))


def _numbers_among_text(catalog: Catalog) -> Iterator[Notice]:
    """The columns of CSV that are text, and have numbers for at least half of their first distinct values."""
    for field in schema_of(catalog).fields:
        if field.kind != TEXT or not {"int", "float", "comma", "grouped"} & set(field.spellings or ()):
            continue
        values = _distinct(field, 0, min(catalog.index.num_samples, _JUDGED_ROWS), catalog) - {""}
        if 2 * sum(map(is_number, values)) >= len(values):
            odd = sorted(value for value in values if spelling(value) in ("word", "grouped"))
            example = f", such as {odd[0]!r:.40}" if odd else ""
            problem = f"the column {field.name!r} has numbers, and cells that are no plain number{example}"
            fix = "Mend those cells, or list the columns that you want in columns="
            yield Notice("numbers_among_text", _where(catalog), problem, fix)


def _respelt(catalog: Catalog, fields: Sequence[Field]) -> Iterator[Notice]:
    """Columns whose names differ only as those of one column may, and which each lack the other's rows."""
    firsts: dict[str, Field] = {}
    for field in fields:
        first = firsts.setdefault(folded(field.name), field)
        if first is not field and first.nulls + field.nulls >= catalog.index.num_samples:
            kind, problem, fix = two_spellings(first.name, field.name)
            yield Notice(kind, _where(catalog), problem, fix)


def review(catalog: Catalog, choice: Choice, settled: Sequence[str]) -> Iterator[Notice]:
    """What is doubtful about the choice. The user has listed the classes of the columns `settled`."""
    for field in choice.fields:
        if field.kind == NUMBER and field.nulls and "float" in field.dtype:
            problem = f"the column {field.name!r} has nulls, which arrive as NaN"
            yield Notice("nulls_as_nan", "", problem, "Fill them in, or replace them in map_batches", field.nulls)
    # A store was prepared from a loader, whose columns and classes stand.
    if not (choice.named or catalog.about.prepared):
        yield from _numbers_among_text(catalog)
        yield from _respelt(catalog, choice.fields)
    for name, classes in choice.labels().items():
        if name not in settled and name not in catalog.index.tables.get("labels", {}):
            yield from label_rules.review_classes(_where(catalog), name, classes)
