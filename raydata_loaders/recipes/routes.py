"""The two ways to train on a reader: through a loader, or through a Ray Dataset."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.selection import Selection
from raydata_loaders.errors import LoaderError
from raydata_loaders.index.reader import Reader
from raydata_loaders.loader import Loader, maker_of
from raydata_loaders.options import DatasetOptions, Options

if TYPE_CHECKING:
    from ray.data import Dataset


def as_loader(reader: Reader, options: Options) -> Loader:
    return Loader(Indexed(Selection(reader), options))


def _selection(reader: Reader, subset: Any) -> Selection:
    if subset is None:
        return Selection(reader)
    if not isinstance(subset, Loader):
        raise TypeError(f"subset must be a Loader, such as one part of a split, not {type(subset).__name__}")
    batches = maker_of(subset).batches
    if not isinstance(batches, Indexed) or batches.catalog.about.data != reader.catalog.about.data:
        raise LoaderError("subset= is a loader over other samples. Make it from the same files, with the same options.")
    return replace(batches.selection, reader=reader)


def as_dataset(reader: Reader, options: Options) -> Dataset:
    """`options` come from `shared_by_datasets`."""
    from raydata_loaders.datasets.reading import dataset_of  # Ray Data takes a second to import.

    assert isinstance(options, DatasetOptions)
    return dataset_of(_selection(reader, options.subset), replace(options, subset=None))
