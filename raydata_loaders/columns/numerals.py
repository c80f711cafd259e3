"""The numbers that cells of text spell. Tables, labels and the times of a manifest all go by these rules."""

from __future__ import annotations

import re
from collections.abc import Set

import pyarrow as pa
import pyarrow.compute as pc

_LARGEST = str((1 << 63) - 1)
# The numbers of 19 digits that fit int64: the first digit in which they differ from the largest is a smaller one.
_LONG = "|".join(
    f"{_LARGEST[:at]}[{int(at == 0)}-{int(digit) - 1}][0-9]{{{18 - at}}}"
    for at, digit in enumerate(_LARGEST)
    if digit != "0"
)
# By a cell's spelling. The first that fits counts, and any other cell is a "word".
PATTERNS = {
    "int": re.compile(rf"[+-]?(0|[1-9][0-9]{{0,17}}|{_LONG}|{_LARGEST})"),
    "float": re.compile(r"[+-]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+)"),
    "grouped": re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}"),  # 1,234 is a decimal or a thousand
    "comma": re.compile(r"[+-]?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?"),
    "missing": re.compile(r"#?n/?a|[+-]?(nan|inf)|null|none|\?", re.IGNORECASE),
}
_FOR_ARROW = {kind: f"(?i)^({form.pattern})$" for kind, form in PATTERNS.items()} | {"bool": "(?i)^(true|false)$"}


def spelling(cell: str) -> str:
    return next((kind for kind, form in PATTERNS.items() if form.fullmatch(cell.strip())), "word")


def is_number(cell: str) -> bool:
    return spelling(cell) not in ("word", "missing")


def without_blanks(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(pc.utf8_trim_whitespace(cells), ""), None, cells)


def spellings(cells: pa.Array) -> tuple[str, ...]:
    """Those that occur in a column, where a truth value is a "bool"."""
    left = pc.utf8_trim_whitespace(cells.drop_null())
    found = []
    for kind, pattern in _FOR_ARROW.items():
        if (fits := pc.match_substring_regex(left, pattern)).true_count:
            found.append(kind)
            left = left.filter(pc.invert(fits))
    return tuple(sorted(found + ["word"] * bool(len(left))))


def dtype_of(seen: Set[str]) -> str | None:
    """Of a column with these spellings, or None if it is text or may be read in two ways."""
    seen = seen - {"missing"}
    if seen in ({"int"}, {"bool"}):
        return "int64" if "int" in seen else "bool"
    has_decimal_commas = "comma" in seen and seen <= {"int", "comma", "grouped"}
    return "float64" if has_decimal_commas or (seen and seen <= {"int", "float"}) else None


def as_numbers(cells: pa.Array, dtype: str) -> pa.Array:
    """A mark such as NA becomes null."""
    cells = pc.ascii_lower(pc.utf8_ltrim(pc.utf8_trim_whitespace(cells), "+"))
    missing = pc.match_substring_regex(cells, _FOR_ARROW["missing"])
    if dtype == "float64":
        cells = pc.replace_substring(cells, ",", ".")
        missing = pc.and_not(missing, pc.ends_with(cells, "inf"))
    return pc.if_else(missing, None, cells).cast(pa.from_numpy_dtype(dtype))
