"""Which pass a sample of a batch was drawn in, for `locate`. A best-fit row has other documents in each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from raydata_loaders.batches.base import Batches
from raydata_loaders.errors import LoaderError
from raydata_loaders.plan.bookmark import Bookmark
from raydata_loaders.plan.ranks import Position


def last_rows(batches: Batches, bookmark: Bookmark, epoch: int | None = None) -> np.ndarray:
    """`[B, 3]`: the dataset, id and pass of each row that was last handed out, unless that was in another `epoch`."""
    steps = bookmark.last_handed(batches.count_rows)
    if steps is None or epoch not in (None, steps.epochs[0]):
        return np.zeros((0, 3), np.int64)
    return np.column_stack(batches.rows_of(steps))


def locate(
    batches: Batches, bookmark: Bookmark, ids: Sequence[int], datasets: Sequence[Any], epoch: int | None
) -> list[dict[str, Any]]:
    """With no `epoch`, an id stands for its row in the last batch that was handed out, or else in any of them."""
    numbers = [batches.dataset_number(name) for name in datasets]
    parts = [batches.part(number) for number in numbers]
    if not any(part.varies for part in parts):
        return [part.locate(sample, epoch or 0) for part, sample in zip(parts, ids, strict=True)]
    rows = last_rows(batches, bookmark, epoch)
    if rows[:, :2].tolist() == list(map(list, zip(numbers, ids, strict=True))):
        return [batches.part(number).locate(sample, drawn) for number, sample, drawn in rows.tolist()]
    span = bookmark.span() if epoch is None else (Position(epoch, 0), Position(epoch, batches.num_batches - 1))

    def pass_of(number: int, sample: int) -> int:
        passes = rows[(rows[:, :2] == (number, sample)).all(axis=1), 2]
        found = int(passes[0]) if len(passes) == 1 else batches.pass_between(*span, number)
        if found is None:
            raise _doubt(sample, batches.pass_between(span[0], span[0], number) is not None and batches.datasets == 1)
        return found

    return [
        part.locate(sample, pass_of(number, sample) if part.varies else epoch or 0)
        for part, number, sample in zip(parts, numbers, ids, strict=True)
    ]


def _doubt(sample: int, epoch_settles_it: bool) -> LoaderError:
    way_out = "Pass its epoch=" if epoch_settles_it else "Call batch(k, epoch), and then locate that batch's ids"
    return LoaderError(
        f"Row {sample:,} holds other documents in each pass, and the last batch that was handed out does not show "
        f"which is meant. {way_out}."
    )
