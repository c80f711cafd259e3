"""Refusals for the methods of a Ray Dataset that read it twice and count on the same rows in the same order.

Ray's other splits run the Dataset once and keep its blocks, so their parts are disjoint.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ray.data

from raydata_loaders.datasets.executions import DatasetOrigin, Varies
from raydata_loaders.errors import LoaderError
from raydata_loaders.runtime.ray import internals

_USE_SUBSET = "Split a loader of the same files, and pass each part to the reader as subset="


class GuardedSource(ray.data.Datasource):
    """A reader's source. Datasets that have none in their plan are left as Ray has them."""

    def __init__(self, origin: DatasetOrigin | None) -> None:
        super().__init__()
        self.origin = origin


def varies_in(*datasets: ray.data.Dataset) -> Varies | None:
    """The most that does among their readers, or None if they have none."""
    sources = (source for dataset in datasets for source in internals.datasources(dataset))
    origins = (source.origin for source in sources if isinstance(source, GuardedSource))
    return max((origin.varies for origin in origins if origin), default=None)


def _check_split(dataset: ray.data.Dataset, *args: Any, split_type: str = "random", **kwargs: Any) -> None:
    varies = varies_in(dataset)
    if varies is Varies.ROWS:
        raise LoaderError(
            "streaming_train_test_split reads the data once for each part, and each read packs other documents into "
            f"its rows, so the parts would share documents. {_USE_SUBSET}."
        )
    if varies is None or split_type != "random":
        return
    if varies is Varies.ORDER or not dataset.context.execution_options.preserve_order:
        raise LoaderError(
            "streaming_train_test_split goes by position, and each part reads the rows in an order of its own, so "
            f'the parts would share rows. {_USE_SUBSET}, or pass split_type="hash", hash_column="id".'
        )


def _check_zip(*datasets: ray.data.Dataset) -> None:
    if varies_in(*datasets):
        raise LoaderError(
            "zip pairs rows by position, and with shuffle=True each side has an order of its own. Compute both sides "
            "in one map_batches, or pass shuffle=False, or pin the order with seed= and epoch=."
        )


def _checked(check: Callable[..., None], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return method(*args, **kwargs)

    return checked


# At import, so that a process that only unpickles a reader's Dataset has them too.
internals.wrap_dataset_method("streaming_train_test_split", functools.partial(_checked, _check_split))
internals.wrap_dataset_method("zip", functools.partial(_checked, _check_zip))
