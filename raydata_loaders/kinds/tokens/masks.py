"""The masks that a row of ids may have beside it, as `transformers` and TRL name them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_loaders.arrays import NO_LABEL, Ragged, sum_by_row
from raydata_loaders.columns.in_memory import as_numpy
from raydata_loaders.errors import BadData
from raydata_loaders.formats.rows import Notify
from raydata_loaders.kinds.tokens.ends import item_of_each

ATTENTION = "attention_mask"
_DOUBTFUL = "loss_mask"  # Some tools mark a token, and others the place that predicts it.
_MASKS = ("labels", "label_mask", "assistant_masks", "completion_mask", _DOUBTFUL, ATTENTION)

_IGNORE = 'Mend it. To learn every token, pass train_on="all"'


def mask_names(train_on: str) -> tuple[str, ...]:
    """The masks that apply."""
    return (ATTENTION,) if train_on == "all" else _MASKS


def masks_nothing(masks: Any, ids: Any) -> bool:
    """Of two columns in memory. What cannot be compared is left to the scan, which says what is wrong with it."""

    def is_idle(mask: Any, row: Any) -> bool:
        if isinstance(row, str) or not np.ndim(mask):
            return True
        return np.array_equal(mask, row) or np.array_equal(mask, np.ones_like(row))

    try:
        return all(map(is_idle, map(as_numpy, masks), map(as_numpy, ids)))
    except (TypeError, ValueError):
        return False


def _is_mask(kind: pa.DataType) -> bool:
    """A single number called `labels` is a class, and no mask."""
    checks = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_floating, pa.types.is_null)
    return pa.types.is_large_list(kind) and any(check(kind.value_type) for check in checks)


def _kept(name: str, mask: pa.Array, ids: Ragged, bad: dict[int, BadData]) -> np.ndarray:
    """For each id, whether the mask keeps it. A null keeps its whole row."""
    fix = "Mend it" if name == ATTENTION else _IGNORE
    lengths = pc.list_value_length(mask).fill_null(-1).to_numpy()
    fits = lengths == ids.lengths
    for at in np.flatnonzero(~fits & (lengths >= 0)).tolist():
        bad.setdefault(at, BadData(f"{name} has {lengths[at]:,} entries for {ids.lengths[at]:,} tokens", fix))
    values = mask.filter(fits).flatten().cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    places = fits.repeat(ids.lengths)
    off, on = (NO_LABEL, ids.values[places]) if name == "labels" else (0, 1)
    for at in np.flatnonzero(fits)[sum_by_row((values != off) & (values != on), lengths[fits]) > 0].tolist():
        allowed = "-100 and the token's own id, not shifted" if name == "labels" else "0 and 1"
        bad.setdefault(at, BadData(f"{name} has other values than {allowed}", fix))
    kept = np.ones(len(ids.values), bool)
    kept[places] = values != off
    return kept


def notice_doubtful(masks: Mapping[str, pa.Array], numbers: np.ndarray, notice: Notify) -> None:
    """`numbers` are those of the rows."""
    mask = masks.get(_DOUBTFUL)
    if mask is not None and _is_mask(mask.type) and pc.all(mask.flatten().cast(pa.bool_())).as_py() is False:
        problem = f"{_DOUBTFUL} may mark the tokens to learn, or the places before them"
        fix = 'Rename it to label_mask if it marks the tokens. To learn every token, pass train_on="all"'
        notice(_DOUBTFUL, problem, fix, int(numbers[0]), 1)


def apply_masks(ids: Ragged, masks: Mapping[str, pa.Array], bad: dict[int, BadData]) -> tuple[Ragged, np.ndarray]:
    """The ids without their padding, and whether each has a label. `bad` gets the rows whose masks are wrong."""
    kept = {name: _kept(name, mask, ids, bad) for name, mask in masks.items() if _is_mask(mask.type)}
    real = kept.pop(ATTENTION, None)
    labelled = np.logical_and.reduce([np.ones(len(ids.values), bool), *kept.values()])
    if real is None:
        return ids, labelled
    return Ragged(ids.values[real], sum_by_row(real, ids.lengths)), labelled[real]


def count_hidden(labelled: Ragged, prompted: np.ndarray, bad: dict[int, BadData]) -> int:
    """How many tokens of good rows lose a label. A document's first has none anyway. A row with none left is `bad`."""
    hidden = sum_by_row(~labelled.values, labelled.lengths) - (~prompted & (item_of_each(labelled, 0) == 0))
    for at in np.flatnonzero((hidden > 0) & (hidden + ~prompted == labelled.lengths)).tolist():
        bad.setdefault(at, BadData("its masks leave no token with a label", "Mend them"))
    return int(np.delete(hidden, list(bad)).sum())
