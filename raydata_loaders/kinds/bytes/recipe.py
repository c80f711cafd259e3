"""Next-byte prediction on any files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from raydata_loaders.files.listing import Paths
from raydata_loaders.kinds.bytes.reader import ByteReader, ByteRows, ByteScanner
from raydata_loaders.loader import Loader
from raydata_loaders.options import (
    LoaderKeywords,
    Options,
    ReaderKeywords,
    check_int,
    shared,
    shared_by_datasets,
    strings,
)
from raydata_loaders.recipes.routes import as_dataset, as_loader
from raydata_loaders.runtime.catalogs import scan

if TYPE_CHECKING:
    from ray.data import Dataset

_EXTENSIONS = (".py", ".txt")


def _reader(paths: Paths, context_size: int, extensions: Any, normalize: bool, options: Options) -> ByteReader:
    context_size = check_int("context_size", context_size, 2)
    options.limits.check_batch(4 * context_size)
    if extensions is not None:
        extensions = [ending if "." in ending else f".{ending}" for ending in strings("extensions", extensions)]
    return ByteReader(scan(ByteScanner(context_size, extensions), paths, options), bool(normalize))


def byte_loader(
    paths: Paths,
    context_size: int,
    batch_size: int,
    *,
    extensions: Sequence[str] | None = _EXTENSIONS,
    normalize: bool = True,
    **options: Unpack[LoaderKeywords],
) -> Loader:
    """Windows of raw files, each cut at random. The byte before the cut is the target.

    A batch has `source` `[B, context_size]`, with 0xFF from the target on, `target` `[B, 1]`, and the
    target's `position` `[B]` int64. Bytes are float32 byte / 2048 + 0.5, or int64 with `normalize=False`.
    `extensions=None` takes every file. See `Loader` for the shared keywords.
    """
    chosen = shared(options, batch_size=check_int("batch_size", batch_size))
    return as_loader(_reader(paths, context_size, extensions, normalize, chosen), chosen)


def read_bytes(
    paths: Paths,
    context_size: int,
    *,
    extensions: Sequence[str] | None = _EXTENSIONS,
    **options: Unpack[ReaderKeywords],
) -> Dataset:
    """A plain Dataset of `id`, `window` `[context_size]` uint8 and `length`, for `transforms.CutAndMask`."""
    chosen = shared_by_datasets(options)
    return as_dataset(ByteRows(_reader(paths, context_size, extensions, True, chosen).catalog), chosen)
