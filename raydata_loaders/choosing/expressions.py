"""Expressions of Ray Data and of pyarrow, behind one interface."""

from __future__ import annotations

import pickle
import re
import reprlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders import user_code
from raydata_loaders.errors import LoaderError, first_few
from raydata_loaders.runtime.ray import internals

_SHOWN_LETTERS = 120
_MISSING = re.compile(r"No match for FieldRef\.(?:Nested\(FieldRef\.)?Name\((.*?)\)(?: in | FieldRef\.)", re.DOTALL)
_SIGNS = {"gt": ">", "lt": "<", "ge": ">=", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|"}


def _shown(expression: Any, inner: bool = False) -> str:
    """One of Ray's on one line, since its `repr` is a tree."""
    kind = type(expression).__name__
    if kind == "ColumnExpr":
        return f"col({expression.name!r})"
    if kind == "LiteralExpr":
        return reprlib.repr(expression.value)
    if kind == "BinaryExpr":
        sign = _SIGNS.get(expression.op.value, expression.op.value)
        text = f"{_shown(expression.left, True)} {sign} {_shown(expression.right, True)}"
        return f"({text})" if inner else text
    if kind == "UnaryExpr":
        return f"{expression.op.value}({_shown(expression.operand)})"
    name = getattr(getattr(expression, "fn", None), "__name__", kind)
    return f"{name}({', '.join(map(_shown, getattr(expression, 'args', ())))})"


def _key_of_arrow(expression: pc.Expression) -> str | None:
    try:
        pickle.dumps(expression)
    except pa.ArrowException:  # as for `is_in` with a table's column, whose text leaves most values out
        return None
    return user_code.fingerprint_of(expression)


class Predicate:
    """Says of each row of a table whether to keep it. One for which it is null is dropped, as Arrow does.

    Its `key` differs from that of any other expression. It is None if nothing tells this one from others.
    """

    def __init__(self, expression: Any) -> None:
        self._expression = expression
        self._of_arrow = isinstance(expression, pc.Expression)
        if not (self._of_arrow or isinstance(expression, getattr(sys.modules.get("ray.data.expressions"), "Expr", ()))):
            raise TypeError(
                'filter takes an expression, such as pyarrow.compute.field("length") < 100, or the same with '
                f"ray.data.expressions.col, and not {expression!r:.60}. For a function, pass its choice to select."
            )
        text = " ".join((str(expression) if self._of_arrow else _shown(expression)).split())
        self._text = text if len(text) <= _SHOWN_LETTERS else f"{text[:_SHOWN_LETTERS]}..."
        if re.search(r"\brandom\(", text) if self._of_arrow else not internals.is_repeatable(expression):
            raise LoaderError(f"{self} draws or counts rows, so each rank might keep others. For a share, use split.")
        if self._of_arrow and re.search(r"(?<!\.)FieldPath\(", text):
            raise LoaderError(f"{self} names a column by its place, and the columns have no order. Give its name.")
        # The fingerprint covers a function's code. It ends at some depth, which a tree of Ray's may exceed.
        self.key = (
            _key_of_arrow(expression) if self._of_arrow else user_code.fingerprint_of([expression, repr(expression)])
        )

    def __str__(self) -> str:
        return f"filter({self._text})"

    def columns(self, example: Callable[[str], pa.Array]) -> list[str]:
        """The names that it uses. `example` gives one value of a column, or raises."""
        if not self._of_arrow:
            return internals.columns_of(self._expression)
        # pyarrow does not list them, but says which one it misses.
        found = dict[str, pa.Array]()
        while True:
            try:
                self._evaluate(pa.table(found).slice(0, 0))
            except pa.ArrowException as error:
                if (missing := _MISSING.match(str(error))) and missing[1] not in found:
                    found[missing[1]] = example(missing[1])
                    continue
            return list(found)

    def _evaluate(self, table: pa.Table) -> Any:
        if not self._of_arrow:
            return internals.evaluate(self._expression, table)
        from pyarrow import acero

        source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table))
        project = acero.Declaration("project", acero.ProjectNodeOptions([self._expression]), [source])
        return project.to_table(use_threads=False)[0]

    def holds(self, table: pa.Table) -> np.ndarray:
        """`[N]` bool"""
        try:
            found = self._evaluate(table)
        except (pa.ArrowException, TypeError) as error:
            types = first_few([f"{field.name!r} holds {field.type}" for field in table.schema])
            raise LoaderError(
                f"{self} does not fit its columns, of which {types} ({str(error).splitlines()[0]}). Compare them with "
                "values of those types."
            ) from None
        if not isinstance(found, pa.Array | pa.ChunkedArray):
            found = pa.repeat(found, len(table)) if np.ndim(found) == 0 else pa.array(found)
        if found.type != pa.bool_():
            raise LoaderError(f"{self} gives {found.type}, and not true or false. Compare it with something.")
        return found.fill_null(False).to_numpy(zero_copy_only=False)
