"""Linked files: local ones that are no inputs, but hold some of an input's values, as behind an HDF5 link."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from raydata_loaders.files.location import local_stat

LINKED = "linked files"  # their key in a task's result and in an index's tables

Stats = dict[str, list[int] | None]


def stats_now(paths: Iterable[str]) -> Stats:
    """JSON-able, with None for a file that is not there."""
    stats: Stats = dict.fromkeys(paths)
    for path in stats:
        with contextlib.suppress(OSError):
            stat = local_stat(path)
            stats[path] = list(stat) if stat else None
    return stats


def are_unchanged(linked: Stats) -> bool:
    return stats_now(linked) == linked
