"""From a user's paths to a catalog, scanning on the loader's engine if need be."""

from __future__ import annotations

from collections.abc import Sequence

from raydata_loaders.columns.store_as_file import TABLE_STORE, AsFile
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.listing import Listing, Paths, list_files, resolve_all
from raydata_loaders.files.location import Location
from raydata_loaders.formats.folders import list_tables, only_data
from raydata_loaders.formats.held_out import refuse_held_out
from raydata_loaders.index.build import open_cache, open_catalog
from raydata_loaders.index.catalog import Catalog
from raydata_loaders.index.scanner import Scanner
from raydata_loaders.index.store.manifest import is_store, read_manifest
from raydata_loaders.index.store.scan import list_shards, open_store
from raydata_loaders.options import Options
from raydata_loaders.runtime.calls import runner
from raydata_loaders.runtime.engines import on_ray
from raydata_loaders.runtime.ray import cluster


def _open_store(folder: Location, scanner: Scanner) -> tuple[Scanner, Listing]:
    manifest = read_manifest(folder)
    if manifest.recipe == TABLE_STORE != scanner.recipe and (inner := scanner.for_stored_table()):
        return AsFile(inner, manifest), list_shards(folder, manifest)
    return open_store(folder, manifest, scanner)


def store_among(roots: Sequence[Location], endings: Sequence[str] | None) -> Location | None:
    """A path with one of `endings` is a file. Asking each of a long list would be slow on object storage."""
    store = next(
        (root for root in roots if not root.name.lower().endswith(tuple(endings or ())) and is_store(root)), None
    )
    if store and len(roots) > 1:
        raise LoaderError(f"{store}: a store cannot be mixed with other paths. Prepare them together.")
    return store


def scan(scanner: Scanner, paths: Paths | Listing | Location, options: Options) -> Catalog:
    """The catalog of raw files, or of a prepared store. A `Location` is that of a store."""
    if isinstance(paths, Listing):
        listing = paths
    elif isinstance(paths, Location):
        scanner, listing = _open_store(paths, scanner)
    elif store := store_among(roots := resolve_all(paths, options.filesystem), scanner.extensions):
        scanner, listing = _open_store(store, scanner)
    else:
        if scanner.reads_tables:
            listing = only_data(roots, list_tables(roots, scanner.extensions))
        else:
            listing = list_files(roots, scanner.extensions)
        if scanner.has_parts:
            refuse_held_out(roots, listing.base, listing.names)
    if options.natural_order and scanner.reads_in_natural_order(listing):
        listing = listing.in_natural_order()
    cache = open_cache(scanner, listing, options)
    if on_ray(options):
        cluster.check_shared(cache.folder / "about.json", options.ray_remote_args or {})
    with runner(options) as run:
        return open_catalog(scanner, listing, cache, options, run)
