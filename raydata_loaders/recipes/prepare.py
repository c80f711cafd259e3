"""`prepare`: do the expensive work once, and write a store or plain Parquet."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.batches.packed import Packed
from raydata_loaders.datasets.loader_store import Prepared, write_store
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.location import resolve_output
from raydata_loaders.index.protocols import Storing
from raydata_loaders.loader import Loader, maker_of
from raydata_loaders.options import check_choice, check_int, strings
from raydata_loaders.results.encoders import ParquetEncoder, StoreEncoder
from raydata_loaders.results.result_run import write_results
from raydata_loaders.results.samples import samples_of
from raydata_loaders.source import CustomReader

if TYPE_CHECKING:
    from ray.data import Dataset

# Of a Dataset whose steps name no batch size
_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 4096


def _maker_of_dataset(dataset: Dataset) -> BlockMaker:
    from raydata_loaders.datasets.chain import maker_of_dataset

    maker = maker_of_dataset(dataset)
    usual = max(1, min(_BATCH_ROWS, _BATCH_BYTES // samples_of(maker.batches).row_bytes()))
    rows = max((each.batch_size for each in maker.maps if each.batch_size), default=usual)
    return maker_of(Loader(maker).with_options(batch_size=rows))


def _store_of_samples(
    maker: BlockMaker, out: str | os.PathLike[str], shuffle: bool, freeze_draws: bool, overwrite: bool, shard_bytes: int
) -> Prepared:
    batches = maker.batches
    is_whole = isinstance(batches, Indexed | Packed) and not (batches.selection.splits or batches.selection.choices)
    if not (isinstance(batches, Indexed | Packed) and is_whole and isinstance(batches.reader, Storing)):
        raise LoaderError(
            "With no steps, prepare takes a loader straight from a recipe. Split or filter the store's loader instead, "
            'or pass format="parquet".'
        )
    reader = batches.reader.freezing() if freeze_draws and isinstance(batches.reader, CustomReader) else batches.reader
    return write_store(batches, reader, out, shuffle, shard_bytes, overwrite)


def prepare(
    loader: Loader | Dataset,
    out: str | os.PathLike[str],
    *,
    format: str = "store",
    keep: str | Sequence[str] = (),
    overwrite: bool = False,
    key: str | None = None,
    shuffle: bool = False,
    freeze_draws: bool = False,
    shard_bytes: int = 64 << 20,
) -> Prepared:
    """Write the samples of a loader or a Ray Dataset to the folder `out`, once they have been through its steps.

        prepare(audio_loader("vctk/", len_crop=128), "vctk-store/")
        prepare(sentences.map_batches(Embed), "vectors/", format="parquet", keep=["id", "text"])

    The store of a loader with no steps opens in the same recipe, and any other in `table_loader`. `format="parquet"`
    writes plain Parquet, whose parts have the rows in input order. A row of results has its `file` and `row`, the
    steps' columns without padding, and the input's columns that `keep` names, as they were.

    It is safe to kill and to run again: only what is missing or outdated is written. If the steps' code or arguments
    differ, or with `overwrite=True`, that is all. Returns the counts of `samples`, `shards`, `written` and `reused`
    shards, and `bytes`, as a dict. Its `skipped` lists the bad data, and its `stats()` gives Ray Data's account.

    `key` names a column of unique values, by which a stable split of the store goes. A Dataset's store is sorted by it,
    so that another run of the pipeline gives the same ids. `shuffle=True` stores the samples in a random order in which
    the loader's batches are adjacent, so that a batch costs about one request. A `Source` whose samples depend on its
    draws is refused, unless `freeze_draws=True` keeps one draw for all epochs.
    """
    shard_bytes = check_int("shard_bytes", shard_bytes)
    check_choice("format", format, ("store", "parquet"))
    check_choice("overwrite", overwrite, (True, False))
    keep = list(dict.fromkeys(strings("keep", keep)))
    if not isinstance(key, str | None):
        raise TypeError(f"key must be the name of one column, not {key!r}")
    has_results = format == "parquet" or bool(keep)
    if isinstance(loader, Loader):
        maker = maker_of(loader)
    elif not isinstance(loader, getattr(sys.modules.get("ray.data"), "Dataset", ())):
        raise TypeError(f"prepare needs a Loader or a ray.data.Dataset, not {type(loader).__name__}")
    elif has_results:
        maker = _maker_of_dataset(loader)
    else:
        from raydata_loaders.datasets.dataset_store import write_table_store

        return write_table_store(loader, out, key, bool(shuffle), shard_bytes)
    if not (has_results or maker.maps):
        if key is not None:
            raise LoaderError("key= names the rows of a table, and a loader's samples have their ids already. Drop it.")
        return _store_of_samples(maker, out, bool(shuffle), freeze_draws, overwrite, shard_bytes)
    if shuffle:
        raise LoaderError("Results keep the order of the input. Drop shuffle=, and prepare their table_loader with it.")
    if key is not None and format == "parquet":
        raise LoaderError(f"key= is for stores. To have the column in Parquet, pass keep={key!r}.")
    folder = resolve_output(out, maker.batches.options.filesystem)
    encoder = ParquetEncoder(folder) if format == "parquet" else StoreEncoder(folder, key)
    return write_results(maker, encoder, keep, overwrite, shard_bytes)
