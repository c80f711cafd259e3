"""Columns that pass through a Dataset in their narrow form, until `collate` widens them.

Such a column's name says how, as in "source|float32|bytes" or "legal|float32|bits|64|64". Nothing else about a column
outlives `map_batches`, and a function that expects final values then fails instead of computing with packed ones.
"""

from __future__ import annotations

import functools
import re

import numpy as np

from raydata_loaders.arrays import Coding, Column, computable

_NAME = re.compile(r"(.+)\|(bool|(?:u?int|b?float|complex)\d+)\|(plain|bytes|bits|mask)((?:\|\d+)*)", re.DOTALL)


def travelling(name: str, column: Column, narrow: bool) -> tuple[str, np.ndarray]:
    """The column's name and values in a Dataset."""
    dtype, codec, shape = column.coding
    if column.coding == Coding(column.values.dtype.name):
        return name, column.values
    if narrow:
        return "|".join([name, dtype, codec, *map(str, shape)]), column.values
    return name, computable(column.wide(), dtype)


@functools.lru_cache(maxsize=1024)
def arriving(name: str) -> tuple[str, Coding | None]:
    """A Dataset column's final name, and its coding if it is narrow."""
    found = _NAME.fullmatch(name)
    return (found[1], Coding(found[2], found[3], tuple(map(int, found[4].split("|")[1:])))) if found else (name, None)
