"""Chess shards, or any other dicts of equally long tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from typing_extensions import Unpack

from raydata_loaders.files.listing import Paths
from raydata_loaders.kinds.tables.chess import ChessReader, ChessScanner
from raydata_loaders.loader import Loader
from raydata_loaders.options import LoaderKeywords, ReaderKeywords, check_int, shared, shared_by_datasets
from raydata_loaders.recipes.routes import as_dataset, as_loader
from raydata_loaders.runtime.catalogs import scan

if TYPE_CHECKING:
    from ray.data import Dataset


def chess_loader(paths: Paths, batch_size: int, **options: Unpack[LoaderKeywords]) -> Loader:
    """Rows of `torch.save` dicts, in the files' natural order: data_2.pt comes before data_10.pt.

    A batch has the shards' own keys, shapes and dtypes. See `Loader` for the shared keywords.
    """
    chosen = shared(options, batch_size=check_int("batch_size", batch_size))
    return as_loader(ChessReader(scan(ChessScanner(), paths, chosen)), chosen)


def read_chess(paths: Paths, **options: Unpack[ReaderKeywords]) -> Dataset:
    """A plain Dataset of `id` and the shards' own keys."""
    chosen = shared_by_datasets(options)
    return as_dataset(ChessReader(scan(ChessScanner(), paths, chosen)), chosen)
