"""Notices: what a scan finds worth saying about its input.

A notice stops the loader, unless its kind is in `HARMLESS`. A harmless one is counted, warned of once, and shown by
`inspect`. `on_error="skip"` has no say here: it passes over data that is bad, not data that may mean two things.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from raydata_loaders.errors import LoaderError, Skipped, first_few

_PACKAGE = os.path.dirname(__file__) + os.sep

# The kinds after which the samples are right all the same. Say why beside each.
HARMLESS = {
    # Batches
    "runs_of_packed_rows",  # Every token still comes once an epoch, in the runs that were asked for.
    "unseen_buckets",  # drop_last=True asks to drop short batches, and `stats()` counts their samples.
    # Tables, text and tokens
    "files_without_end_token",  # Every id comes as it is stored, and a file with no end token is one document.
    "nulls_as_nan",  # NaN is the float for a missing value, and no number is made up.
    # Audio
    "streamed_clips",  # Every sample in the file is read.
    # Recordings
    "nan_spikes",  # A NaN is no time and lies in no bin. Every spike that has a time is counted.
    "nan_values",  # They are the file's own values.
    "trials_without_end",  # Such a row spans no time, so it has no bins. The other trials keep their numbers.
    "unobserved_bins",  # They are NaN, which no loss takes for silence.
}


class Notice(NamedTuple):
    """`kind` is its key in `stats()["counts"]`, `where` its first case, and `fix` names the keyword that settles it."""

    kind: str
    where: str
    problem: str
    fix: str
    cases: int = 1

    def __str__(self) -> str:
        more = f" ({self.cases:,} cases)" if self.cases > 1 else ""
        return f"{self.where}{': ' if self.where else ''}{self.problem}{more}. {self.fix}."


def merged(notices: Iterable[Notice]) -> list[Notice]:
    """One notice for each kind: the first, with the cases of all."""
    by_kind: dict[str, Notice] = {}
    for notice in notices:
        first = by_kind.get(notice.kind)
        by_kind[notice.kind] = notice if first is None else first._replace(cases=first.cases + notice.cases)
    return list(by_kind.values())


def refuse_doubts(notices: Iterable[Notice]) -> None:
    """Raise if any of `notices` leaves it open whether the samples are right."""
    if doubts := [notice for notice in merged(notices) if notice.kind not in HARMLESS]:
        raise LoaderError(*map(str, doubts))


def warn_of(skipped: Sequence[Skipped], notices: Iterable[Notice] = ()) -> None:
    if skipped:
        warn(f"Skipped {len(skipped):,}: {first_few(skipped, 5)}")
    for notice in notices:
        warn(notice)


def warn(message: object) -> None:
    """A warning that points at the user's own line."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(str(message), stacklevel=level)
