"""Cancelling tasks. Ray aborts the process that cancels one of its tasks while it takes in that task's reply."""

from __future__ import annotations

import time
from typing import Any

import ray

_GRACE_SECONDS = 0.25


def cancel(ref: Any, force: bool = False, recursive: bool = True, wait: float = 0) -> None:
    """Unless the task ends within `wait` seconds. A result shows before Ray is done with the reply."""
    ready, _ = ray.wait([ref], timeout=wait, fetch_local=False)
    if not ready:
        ray.cancel(ref, force=force, recursive=recursive)


class Grace:
    """The time that tasks which are dropped together get, in all, to end by themselves."""

    def __init__(self) -> None:
        self._ends: float | None = None

    def seconds_left(self, task_seconds: float = 0) -> float:
        """It begins with the first call."""
        if self._ends is None:
            self._ends = time.monotonic() + _GRACE_SECONDS + task_seconds
        return max(0, self._ends - time.monotonic())
