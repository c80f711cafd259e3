"""The plans that follow from a store's own order, which can be built only once it is written."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import replace

from raydata_loaders.batches.indexed import Indexed
from raydata_loaders.batches.packed import Packed
from raydata_loaders.errors import LoaderError
from raydata_loaders.files.location import Location
from raydata_loaders.index.build import open_catalog
from raydata_loaders.index.scanner import Runner
from raydata_loaders.index.store.manifest import Shard, read_manifest
from raydata_loaders.index.store.plans import add_plans
from raydata_loaders.index.store.scan import store_scanner


def carry_plans_in_stored_order(
    batches: Indexed | Packed, folder: Location, shards: Sequence[Shard], run: Runner
) -> None:
    """Make `batches`, and each split that was taken from them, of the store in `folder`. It gets the plans they use."""
    source, manifest = batches.catalog, read_manifest(folder)
    if [shard.file for shard in manifest.shards] != [shard.file for shard in shards]:
        return  # Another run has replaced the store meanwhile.
    reader = copy.copy(batches.reader)
    reader.catalog = open_catalog(*store_scanner(folder, manifest), source.places.cache, batches.options, run)
    parts = [plan for key, plan in source.plans.items() if key.startswith("split-")]
    for subset in [batches.selection.subset, *parts]:
        with contextlib.suppress(LoaderError):  # Whoever makes that loader of the store gets the error.
            batches.with_selection(replace(batches.selection, reader=reader, subset=subset))
    add_plans(folder, manifest, reader.catalog.plans)
