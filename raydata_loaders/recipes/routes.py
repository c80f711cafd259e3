"""The two ways to train on a reader: through a loader, or through a Ray Dataset."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raydata_loaders.batches.by_class import ByClass
from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.packed import Packed
from raydata_loaders.batches.selection import Selection
from raydata_loaders.errors import LoaderError
from raydata_loaders.index.reader import Reader
from raydata_loaders.loader import Loader, maker_of
from raydata_loaders.options import DatasetOptions, Options

if TYPE_CHECKING:
    from ray.data import Dataset


def as_loader(reader: Reader, options: Options) -> Loader:
    return Loader(Indexed(Selection(reader), options))


def subset_of(whole: Selection, subset: Any, batches_of_its_kind: type[Indexed | Packed] = Indexed) -> Selection:
    """Those of a reader's samples that the keyword `subset` names."""
    if subset is None:
        return whole
    if not isinstance(subset, Loader):
        raise TypeError(f"subset must be a Loader, such as one part of a split, not {type(subset).__name__}")
    batches: Any = maker_of(subset).batches
    if isinstance(batches, ByClass):
        raise LoaderError(
            "subset= names samples, and this loader also draws them by class. Call resample or batch_by on the "
            "Dataset's own dataset_loader instead."
        )
    if not isinstance(batches, batches_of_its_kind) or batches.catalog.about.data != whole.reader.catalog.about.data:
        raise LoaderError("subset= is a loader over other samples. Make it from the same files, with the same options.")
    return replace(batches.selection, reader=whole.reader)


def as_dataset(samples: Reader | Selection, options: DatasetOptions) -> Dataset:
    """`subset=` has been applied to a `Selection` already."""
    from raydata_loaders.datasets.sample_dataset import dataset_of  # Ray Data takes a second to import.

    selection = samples if isinstance(samples, Selection) else subset_of(Selection(samples), options.subset)
    return dataset_of(selection, replace(options, subset=None))
