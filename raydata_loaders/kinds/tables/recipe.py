"""Any table of numbers, arrays and classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from raydata_loaders.batches.rows import RowBatches
from raydata_loaders.batches.selection import Selection
from raydata_loaders.columns.in_memory import is_in_memory, spill_table
from raydata_loaders.columns.labels import listed
from raydata_loaders.errors import LoaderError, enforce_budget
from raydata_loaders.files.listing import Paths
from raydata_loaders.formats.dialect import Dialect, DialectKeywords
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.kinds.tables.choice import Choice, choose, review
from raydata_loaders.kinds.tables.reader import TableReader, TableRows
from raydata_loaders.kinds.tables.scan import TableScanner
from raydata_loaders.loader import Loader
from raydata_loaders.options import (
    DatasetOptions,
    LoaderKeywords,
    Options,
    ReaderKeywords,
    check_choice,
    check_int,
    shared,
    shared_by_datasets,
    strings,
)
from raydata_loaders.recipes.routes import as_dataset, as_loader
from raydata_loaders.runtime.calls import runner
from raydata_loaders.runtime.catalogs import scan

if TYPE_CHECKING:
    from ray.data import Dataset

Table = Paths | Mapping[str, Any]


class TableKeywords(DialectKeywords, total=False):
    columns: str | Sequence[str] | None
    labels: Mapping[str, Sequence[str]] | None


class TableLoaderKeywords(TableKeywords, LoaderKeywords):
    pass


class TableReaderKeywords(TableKeywords, ReaderKeywords):
    pass


def _open(paths: Any, keywords: TableKeywords, options: Options, with_strings: bool = False) -> tuple[Catalog, Choice]:
    dialect = Dialect.among(keywords)
    columns = keywords.get("columns")
    named = None if columns is None else strings("columns", columns)
    if named is not None and (not named or len(set(named)) < len(named)):
        raise LoaderError(f"columns={columns!r} must name at least one column, and each once.")
    frozen = listed(keywords.get("labels"), named or ())
    catalog = scan(
        TableScanner(named, dialect), spill_table(paths, named, options) if is_in_memory(paths) else paths, options
    )
    return with_choice(catalog, named, frozen, options, with_strings)


def with_choice(
    catalog: Catalog, named: Sequence[str] | None, frozen: Mapping[str, list[str]], options: Options, with_strings: bool
) -> tuple[Catalog, Choice]:
    """The columns of a batch, and the catalog with what is to be said about them."""
    with runner(options) as run:
        choice = choose(catalog, named, frozen, run, with_strings)
    catalog = Catalog(catalog.arrays, catalog.places, catalog.limits, list(review(catalog, choice, list(frozen))))
    enforce_budget(TableReader(catalog, choice).first_null(), options.on_error, None)
    return catalog, choice


def loader_of(reader: TableReader, choice: Choice, options: Options) -> Loader:
    """No tensor holds bytes. So with those, the rows stay unpadded until `map_batches` has had them."""
    if not choice.has_bytes:
        return as_loader(reader, options)
    return Loader(RowBatches(Selection(reader), DatasetOptions(**vars(options), seeded=True)))


def table_loader(
    paths: Table, batch_size: int, *, max_tokens: int | None = None, **keywords: Unpack[TableLoaderKeywords]
) -> Loader:
    """Rows of Parquet, Arrow, CSV, JSON Lines, `.npz`, `.safetensors` or `.pt` files, a dict of arrays, or a store.

    A batch has the `columns`, or else all that hold numbers, with their own names, shapes and dtypes. Lists of
    differing length are padded with zeros and get `<name>_lengths`; `max_tokens` then buckets the rows and bounds
    B x T in place of B. Strings named in `columns` become ids into `loader.labels`, which `labels=` freezes, and
    `locate` gives the others. Bytes named there reach `map_batches` as a list of `bytes`. `names`, `encoding`,
    `delimiter`, `quoting`, `format` and `stray_cr` say how text files are written. See `Loader` for the shared
    keywords.
    """
    chosen = shared(keywords, TableLoaderKeywords, batch_size=check_int("batch_size", batch_size))
    max_tokens = None if max_tokens is None else check_int("max_tokens", max_tokens)
    catalog, choice = _open(paths, keywords, chosen)
    return loader_of(TableReader(catalog, choice, max_tokens), choice, chosen)


def read_table(paths: Table, *, strings: bool = False, **keywords: Unpack[TableReaderKeywords]) -> Dataset:
    """A Dataset of `id` and the columns of `table_loader`'s batches. `strings=True` adds those that it leaves out."""
    chosen = shared_by_datasets(keywords, TableReaderKeywords)
    check_choice("strings", strings, (True, False))
    catalog, choice = _open(paths, keywords, chosen, strings)
    return as_dataset(TableRows(catalog, choice, strings, chosen.on_error == "skip"), chosen)
