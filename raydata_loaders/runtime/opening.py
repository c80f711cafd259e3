"""From a user's paths to a catalog, scanning on the loader's engine if need be."""

from __future__ import annotations

from collections.abc import Collection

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


def scan(scanner: Scanner, paths: Paths | Listing, options: Options, exclude: Collection[str] = ()) -> Catalog:
    """The catalog of raw files, or of a prepared store. `exclude` has paths that are not data."""
    if isinstance(paths, Listing):
        listing = paths
    else:
        roots = resolve_all(paths, options.filesystem)
        # A long list is of files, and asking each whether it is a store would be slow on object storage.
        stores = [
            root for root in roots if not root.name.lower().endswith(tuple(scanner.extensions or ())) and is_store(root)
        ]
        if stores and len(roots) > 1:
            raise LoaderError(f"{stores[0]}: a store cannot be mixed with other paths. Prepare them together.")
        if stores:
            scanner, listing = _open_store(stores[0], scanner)
        else:
            if scanner.reads_tables:
                listing = only_data(roots, list_tables(roots, scanner.extensions, exclude))
            else:
                listing = list_files(roots, scanner.extensions, exclude)
            if scanner.has_parts:
                refuse_held_out(roots, listing.base, listing.names)
    if options.natural_order and scanner.reads_in_natural_order(listing):
        listing = listing.in_natural_order()
    cache = open_cache(scanner, listing, options)
    if on_ray(options):
        cluster.check_shared(cache.folder / "about.json", options.ray_remote_args or {})
    with runner(options) as run:
        return open_catalog(scanner, listing, cache, options, run)
