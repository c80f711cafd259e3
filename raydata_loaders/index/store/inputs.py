"""The files that a store was made from, as columns of an index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from raydata_loaders.index.index import NO_CHECKSUM, by_file, text_column
from raydata_loaders.index.store.manifest import Input


def stats_of(inputs: Sequence[Input]) -> np.ndarray:
    return np.array([(item.size, item.mtime, 0) for item in inputs], np.int64)


def speakers_of(inputs: Sequence[Input]) -> dict[str, np.ndarray]:
    return {} if inputs[0].speaker is None else text_column("speaker", [item.speaker or "" for item in inputs])


def input_columns(inputs: Sequence[Input]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """For a store's own index, and what its manifest then says in place of the list."""
    samples = np.array([item.samples for item in inputs], np.int64)
    checksums = np.full(len(inputs), NO_CHECKSUM, np.int64)
    columns, summary = by_file([item.name for item in inputs], stats_of(inputs), samples, checksums)
    return speakers_of(inputs) | columns, summary
