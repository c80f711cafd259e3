"""The column that names each row of a store. Stable splits and shuffled stores depend on these exact hashes."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.arrays import bounds
from raydata_loaders.columns.cells import Chunk, bytes_of, one_array
from raydata_loaders.columns.schema import BYTES, KEY, NUMBER, TEXT, Field
from raydata_loaders.errors import BadData, LoaderError, first_few
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.transforms.draws import hashes, key

UNORDERED = "unordered"  # Among the tables of a store that was made from a Dataset with no key.

_SEED = key("row key")


def key_field(chunk: Chunk, name: str) -> Field:
    field = next((field for field in chunk.schema.fields if field.name == name), None)
    if field is None:
        raise BadData(
            f"there is no column {name!r}, only {first_few(chunk.table.column_names, 30)}", "Pass another key="
        )
    if field.nulls:
        raise BadData(f"the key column {name!r} has nulls", "Give every row a key")
    if field.kind not in (TEXT, BYTES) and not (field.kind == NUMBER and "int" in field.dtype):
        raise BadData(f"the key column {name!r} holds {field}", "Use integers, strings or bytes")
    return field


def key_hashes(keys: pa.ChunkedArray) -> np.ndarray:
    """`[N]` uint64. A string is hashed eight bytes at a time."""
    if pa.types.is_integer(keys.type):
        return hashes(_SEED, keys.to_numpy())
    data, lengths = bytes_of(keys)
    words = np.ndarray(len(data) + 1, "<u8", np.concatenate([data, np.zeros(8, np.uint8)]), strides=(1,))
    found, starts, rows, done = hashes(_SEED, lengths), bounds(lengths), np.flatnonzero(lengths), 0
    while len(rows):
        left = lengths[rows] - done
        spare_bits = (8 * np.maximum(0, 8 - left)).astype(np.uint64)
        found[rows] = hashes(found[rows], words[starts[rows] + done] << spare_bits >> spare_bits)
        rows, done = rows[left > 8], done + 8
    return found


def refuse_repeats(chunk: Chunk, name: str) -> None:
    """Equal keys are neighbours in `chunk`."""
    keys = one_array(chunk.table[name])
    if (at := pc.index(pc.equal(keys[1:], keys[:-1]), True).as_py()) >= 0:
        raise BadData(
            f"the key column {name!r} has {keys[at].as_py()!r:.80} more than once", "Give each row its own key"
        )


def keys_of(catalog: Catalog, ids: np.ndarray) -> np.ndarray | None:
    """For a stable split of samples that came from a Dataset: the hashes of their keys. None for any others."""
    if catalog.index.tables.get(UNORDERED):
        raise LoaderError(
            "A stable split goes by names, and this store's rows have none: they may come in another order when it is "
            "prepared again. Pass key= to prepare, or stable=False to split."
        )
    return catalog.index_column(KEY, ids) if KEY in catalog.about.index_columns else None
