"""The small columns by which samples are chosen, as a reader declares them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_loaders.errors import LoaderError
from raydata_loaders.formats.names import find_columns, in_order

# From ids `[N]` to a value for each.
Lookup = Callable[[np.ndarray], Any]


class SampleColumn(NamedTuple):
    """`values` gives an Arrow array, in which classes have their names, or NumPy's, in which NaN is a missing value.

    `in_dataset` gives what a Dataset's rows have under the same name, if they have it.
    """

    values: Lookup
    in_dataset: Lookup | None = None
    stored: bool = False  # Whether it lies among the stored samples, and not in the index.
    listed: bool = True  # Whether it is small, so that `metadata()` has it without being asked.
    key: Any = None  # What the values depend on, besides the index and the reader's options. JSON-able.

    @classmethod
    def of_rows(cls, values: Lookup) -> SampleColumn:
        """One that a Dataset has too."""
        return cls(values, values)

    @classmethod
    def of_classes(cls, numbers: Lookup, names: Sequence[str]) -> SampleColumn:
        """A Dataset has the `numbers`."""
        known = texts(names)
        return cls(lambda ids: pa.DictionaryArray.from_arrays(numbers(ids), known), numbers, key=list(names))

    @classmethod
    def of_label(cls, values: Lookup, classes: Sequence[str] | None) -> SampleColumn:
        return cls.of_rows(values) if classes is None else cls.of_classes(values, classes)


def texts(names: Sequence[str]) -> pa.Array:
    """The name of a file need not be UTF-8."""
    return pa.array([name.encode(errors="backslashreplace") for name in names], pa.string())


class Beside:
    """The dict in memory whose column `text` became the samples. The cache has only the columns that the loader reads.

    The others stay in this process, so that they cost nothing until a choice names one.
    """

    def __init__(self, data: Mapping[str, Any], text: str) -> None:
        self._data = data
        self._text = text

    def __reduce__(self) -> tuple[Any, ...]:
        return Beside, ({}, "")

    def names(self) -> list[str]:
        return list(map(str, self._data))

    def column(self, name: str, records: Lookup) -> SampleColumn | None:
        """`records` gives the samples' rows, counted from 1."""
        if name not in self._data:
            return None
        try:
            given = in_order("a column", self._data[name])
            values = pa.table({name: given.tolist() if hasattr(given, "detach") else given}).combine_chunks()
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise LoaderError(f"In the dict, {name!r} cannot be read ({error}). Give all its rows one type.") from None
        rows = len(list(self._data.values())[find_columns([self._text], self.names())[0]])
        if len(values) != rows:
            raise LoaderError(f"In the dict, {name!r} has {len(values):,} rows of {rows:,}. Give each row one.")
        (batch,) = values.to_batches()
        key = [str(batch.schema), hashlib.sha256(batch.serialize()).hexdigest()]
        return SampleColumn(lambda ids: batch[0].take(records(ids) - 1), key=key)
