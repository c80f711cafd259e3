"""Any map-style dataset, as it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from typing_extensions import Unpack

from raydata_loaders.batches.items import ItemBatches, Items
from raydata_loaders.errors import LoaderError
from raydata_loaders.loader import Loader
from raydata_loaders.options import LoaderKeywords, check_int, shared
from raydata_loaders.runtime.engines import on_ray
from raydata_loaders.runtime.ray.pickles import why_unsendable


def _count(dataset: Any) -> int:
    iterable = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    by_name = isinstance(dataset, Mapping) and dataset and 0 not in dataset
    if (
        iterable
        or by_name
        or isinstance(dataset, str)
        or not all(hasattr(dataset, name) for name in ("__len__", "__getitem__"))
    ):
        raise TypeError(
            f"dataset must have len() and take the indexes from 0 on, which {type(dataset).__name__} does not. "
            "Pick one split of a DatasetDict, and give files or a dict of columns to table_loader."
        )
    if not (count := len(dataset)):
        raise LoaderError("The dataset has no items. Check its paths and filters.")
    return count


def _lengths(lengths: Any, count: int) -> np.ndarray:
    found = np.asarray(lengths)
    if found.shape != (count,) or found.dtype.kind not in "iu" or found.min() < 0:
        raise LoaderError(f"lengths must have a whole number, 0 or more, for each of the dataset's {count:,} items.")
    return found.astype(np.int64)


def _members(dataset: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(dataset, list | tuple):
        return ((f"dataset[{index}]", item) for index, item in enumerate(dataset))
    return ((f"The dataset's attribute {name!r}", value) for name, value in getattr(dataset, "__dict__", {}).items())


def _refuse_unsendable(dataset: Any, collate_fn: Any) -> None:
    for what, value in (("The dataset", dataset), ("collate_fn", collate_fn)):
        if (why := why_unsendable(value)) is not None:
            culprits = (name for name, member in _members(value) if value is dataset and why_unsendable(member))
            raise LoaderError(
                f"{next(culprits, what)} cannot be pickled, and so not sent to Ray tasks ({why}). Open files and "
                'connections at their first use, or pass engine="inline".'
            )


def _of_ray_dataset(dataset: Any, batch_size: int, collate_fn: Any, budget: bool, options: LoaderKeywords) -> Loader:
    from raydata_loaders.datasets.chain import maker_of_dataset
    from raydata_loaders.datasets.collate import collate

    if budget or collate_fn not in (None, collate):
        raise LoaderError(
            "collate_fn=, lengths= and max_tokens= are for datasets with indexes. On a Ray Dataset, use map_batches "
            "and Bucket."
        )
    return Loader(maker_of_dataset(dataset)).with_options(batch_size=batch_size, **options)


def dataset_loader(
    dataset: Any,
    batch_size: int,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    lengths: Sequence[int] | np.ndarray | None = None,
    max_tokens: int | None = None,
    **options: Unpack[LoaderKeywords],
) -> Loader:
    """The items of anything with `len()` and indexes, such as a torch or Hugging Face dataset. An id is an index.

        loader = dataset_loader(ImageFolder("images/", augmentation), batch_size=64)

    `dataset[i]` runs in tasks, with the generators of Python, NumPy and torch seeded from (seed, epoch, i). Dicts keep
    their keys, a tuple's parts are "0", "1" and so on, and any other item is "item". Strings stay out of a batch, and
    `locate` gives them. Rows that differ in length are padded, unless `collate_fn` makes the batch. With each item's
    length in `lengths`, `max_tokens` buckets them and bounds B x T in place of B. See `Loader` for the shared keywords.

    It also takes a Ray Dataset that begins with a `read_*` function and goes on with steps that keep the rows. The
    reader's keywords are then the defaults, so it is shuffled only if the Dataset is.
    """
    if hasattr(dataset, "streaming_split"):
        return _of_ray_dataset(dataset, batch_size, collate_fn, lengths is not None or max_tokens is not None, options)
    max_tokens = None if max_tokens is None else check_int("max_tokens", max_tokens)
    chosen = shared(options, batch_size=batch_size if max_tokens else check_int("batch_size", batch_size))
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be a function from a list of items to a batch, not {collate_fn!r}")
    if max_tokens is not None and lengths is None:
        raise LoaderError("max_tokens needs the length of each item. Pass them as lengths=.")
    count = _count(dataset)
    items = Items(dataset, count, collate_fn, None if lengths is None else _lengths(lengths, count), max_tokens)
    if on_ray(chosen):
        _refuse_unsendable(dataset, collate_fn)
    return Loader(ItemBatches(items, chosen))
