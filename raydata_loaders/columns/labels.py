"""Label columns: which are numbers and which are classes is decided over the whole corpus."""

from __future__ import annotations

import decimal
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.columns.numerals import as_numbers, dtype_of, is_number, spelling
from raydata_loaders.errors import BadData, LoaderError
from raydata_loaders.files.listing import composed
from raydata_loaders.formats.names import in_order
from raydata_loaders.notices import Notice

LIST_AS_TEXT = r"""^\s*\[\s*(['"].*['"]|[-+.0-9][-+.,0-9e\s]*)\s*\]\s*$"""
KEEP_LISTS = "Save the table as JSON Lines or Parquet, with the column as real lists"
_EXACT_IN_FLOAT32 = 1 << 24
_OTHER_SPELLING = {"false": "0", "true": "1", "0": "False", "1": "True"}  # of a truth value

# For each spelling in a column, where it first occurs and the value there
Examples = dict[str, tuple[str, str]]


def check_text(text: str) -> None:
    """JSON can hold what is no Unicode."""
    if not text.isascii() and text.encode(errors="ignore").decode() != text:
        raise BadData("it has half of a surrogate pair, which is not text", "Mend it")


@functools.lru_cache(maxsize=1 << 16)
def _spelt(text: str, typed: bool) -> tuple[str, str]:
    check_text(text)
    kind = spelling(text)
    return class_name(text), "word" if typed and kind != "float" else kind


def spell(name: str, value: Any, typed: bool) -> tuple[str, str]:
    """A label as text, and its spelling. In a `typed` format a string is a word, unless it is a decimal."""
    if isinstance(value, str) and value.strip():
        return _spelt(value, typed)
    if isinstance(value, int) and abs(value) < 1 << 63:
        return str(int(value)), "int"
    if isinstance(value, decimal.Decimal) and value.as_tuple().exponent == 0 and abs(value) < 1 << 63:
        return f"{value}.0", "whole" if abs(value) <= _EXACT_IN_FLOAT32 else "int"
    if isinstance(value, float | decimal.Decimal) and math.isfinite(value):
        return repr(float(value)), "float"
    if isinstance(value, list) and value and set(map(type, value)) <= {bool, int, float}:
        whole = all(isinstance(item, int) and abs(item) < 1 << 63 for item in value)
        items = [int(item) if isinstance(item, bool) else item for item in value]
        return json.dumps(items), f"{len(value)} {'ints' if whole else 'floats'}"
    if isinstance(value, list | dict):
        raise BadData(f"{name} is nested, and a label is a number, a string or a list of numbers", "Flatten it")
    raise BadData(f"it has no usable {name}: {value!r:.40}", "Fill it in")


def spell_column(name: str, values: Any, typed: bool, bad: dict[int, BadData]) -> tuple[pa.Array, pa.Array]:
    """`spell` for each of a canonical Arrow array or a list. `bad` gets the places of those that are no label."""
    codes = np.arange(len(values))
    if isinstance(values, pa.Array):
        if pa.types.is_floating(values.type):
            values = values.cast(pa.float64())
        if values.type in (pa.large_string(), pa.float64(), pa.bool_()) or pa.types.is_integer(values.type):
            coded = values.dictionary_encode(null_encoding="encode")
            values, codes = coded.dictionary, coded.indices.to_numpy()
        values = values.to_pylist()
    spelt: list[tuple[str, str]] = []
    faults = {}
    for code, value in enumerate(values):
        try:
            spelt.append(spell(name, value, typed))
        except BadData as fault:
            faults[code] = fault
            spelt.append(("", ""))
    for at in np.flatnonzero(np.isin(codes, list(faults))).tolist():
        bad.setdefault(at, faults[codes[at]])
    texts, kinds = (pa.array(each, pa.large_string()).take(codes) for each in zip(*spelt, strict=True))
    return texts, kinds


def class_name(value: str | int) -> str:
    return composed(value.strip()) if isinstance(value, str) else str(int(value))


def numbered(classes: Sequence[str]) -> dict[str, int]:
    return {name: at for at, name in enumerate(classes)}


def class_ids(column: str, values: pa.Array, known: Mapping[str, int], bad: dict[int, BadData]) -> np.ndarray:
    """`[N]` int64, of strings or integers. `bad` gets the places of those that are not `known`, whose id is -1."""
    coded = values.dictionary_encode()
    names = list(map(class_name, coded.dictionary.to_pylist()))
    distinct = [
        known[name] if name in known else known.get(_OTHER_SPELLING.get(name.lower(), name), -1) for name in names
    ]
    codes = coded.indices.to_numpy()
    ids = np.array(distinct, np.int64)[codes]
    for at in np.flatnonzero(ids < 0).tolist():
        if name := names[codes[at]]:
            bad.setdefault(at, BadData(f"{column} is {name!r:.60}, which labels= does not list", "Add it to labels="))
        else:
            bad.setdefault(at, BadData(f"{column} is empty", "Fill it in or leave the column out with columns="))
    return ids


def first_of_each(spelt: pa.Array, kinds: pa.Array) -> dict[str, tuple[int, str]]:
    """For each spelling, its first place and the value there."""
    places = {kind: pc.index(kinds, kind).as_py() for kind in kinds.unique().to_pylist()}
    return {kind: (at, spelt[at].as_py()[:60]) for kind, at in places.items()}


def decide(name: str, examples: Examples) -> str:
    """Whether a column holds a "class", "int64" or "float32"."""
    # Arrow's decimals with no decimal places are floats, unless one is too large for that.
    kinds = {("int" if "int" in examples else "float") if kind == "whole" else kind for kind in examples}
    lists = {kind.split()[0] for kind in kinds if " " in kind}
    if len(lists) == 1 and all(" " in kind for kind in kinds):
        return "float32" if any(kind.endswith("floats") for kind in kinds) else "int64"
    if kinds == {"int"}:
        return "int64"
    if dtype_of(kinds) == "float64":
        return "float32"
    if kinds == {"missing"} or ("word" in kinds and kinds <= {"word", "missing", "int"}):
        return "class"
    comma = kinds <= {"int", "grouped"}
    raise _doubt(name, "a comma that may be a decimal point or a thousands mark" if comma else "mixed values", examples)


def _doubt(name: str, what: str, examples: Examples) -> LoaderError:
    seen = " and ".join(f"{value!r:.40} ({where})" for where, value in list(examples.values())[:4])
    return LoaderError(
        f"The label column {name!r} has {what}: {seen}. Write it one way, leaving missing values empty, or, if "
        f"these are classes, list them with labels={{{name!r}: [...]}}."
    )


def class_table(name: str, values: set[str], examples: Examples) -> list[str]:
    """The sorted classes, unless they are really numbers with a stray word among them."""
    if "int" in examples and 2 * sum(spelling(value) == "int" for value in values) > len(values):
        raise _doubt(name, "mixed values", examples)
    return sorted(values)


def lookalikes(classes: Sequence[str]) -> list[str]:
    """The first classes that differ only in case, spacing, the width of letters or a final full stop, if any do."""
    groups: dict[str, list[str]] = {}
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        groups.setdefault(" ".join(plain.split()), []).append(name)
    return next((names for names in groups.values() if len(names) > 1), [])


def review_classes(where: str, name: str, classes: Sequence[str]) -> Iterator[Notice]:
    if alike := lookalikes(classes):
        problem = f"the label column {name!r} has {' and '.join(map(repr, alike))} as separate classes"
        fix = f"Spell them one way in the data, or list the classes with labels={{{name!r}: [...]}} if they differ"
        yield Notice("lookalike_labels", where, problem, fix)
    is_own_id = list(classes) == list(map(str, range(len(classes))))
    if all(map(is_number, classes)) and not is_own_id:
        problem = f"the label column {name!r} has numbers written as strings, which would become classes sorted as text"
        fix = f"Save them as numbers, or list the classes in the order that you want with labels={{{name!r}: [...]}}"
        yield Notice("numbers_as_classes", where, problem, fix)
    if all(re.search(LIST_AS_TEXT, each) or each == "[]" for each in classes):
        fix = f"{KEEP_LISTS}. If each list is one class, list them with labels={{{name!r}: [...]}}"
        yield Notice("lists_as_labels", where, f"the label column {name!r} holds lists that were typed as text", fix)


def _class_names(name: str, classes: Any) -> list[str]:
    """A class's id is its place. So a dict from names to ids will do only if it has them in that order."""
    if not (isinstance(classes, Mapping) and list(classes.values()) == list(range(len(classes)))):
        in_order(f"labels[{name!r}], whose order gives the ids,", classes)
    return [composed(str(int(label) if isinstance(label, bool) else label)) for label in classes]


def listed(labels: Any, columns: Sequence[str]) -> dict[str, list[str]]:
    """The user's `labels=`, checked."""
    if not isinstance(labels, Mapping | None):
        raise TypeError(f"labels must be a dict from column to a list of names, not {labels!r}")
    tables = {name: _class_names(name, classes) for name, classes in (labels or {}).items()}
    for name, classes in tables.items():
        if (columns and name not in columns) or len(set(classes)) < len(classes):
            raise LoaderError(f"labels[{name!r}] must list distinct names for one of columns={columns}.")
    return tables


def numbers(spelt: pa.Array, dtype: str) -> np.ndarray:
    """`[N]`, or `[N, n]` of lists."""
    if spelt[0].as_py().startswith("["):
        items = pc.split_pattern(pc.ascii_trim(spelt, "[]"), ", ").flatten()
        return numbers(items, dtype).reshape(len(spelt), -1)
    if dtype == "int64":
        return as_numbers(pc.replace_substring(spelt, ".0", ""), dtype).to_numpy()
    return as_numbers(spelt, "float64").to_numpy(zero_copy_only=False).astype(dtype)
