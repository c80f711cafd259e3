"""Running a list of calls, as the scan does, with a progress bar."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raydata_loaders.index.scanner import Call, Runner
from raydata_loaders.options import Options
from raydata_loaders.runtime.engines import workers_for
from raydata_loaders.runtime.pool import Pool, Room, Task

_QUIET_SECONDS = 2  # Starting Ray's workers takes about this long, so a small scan shows no bar.


def _invoke(run: Callable[..., Any], shared: Any) -> Any:
    return run() if shared is None else run(shared)


class _Calls:
    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls

    def stop(self, start: int, done: int, room: Room) -> int:
        return min(start + 1, len(self._calls))

    def task(self, start: int, stop: int) -> Task:
        return functools.partial(_invoke, self._calls[start].run)

    def files(self, start: int, stop: int) -> Sequence[str]:
        return self._calls[start].files

    def cost(self, start: int) -> float:
        return max(1.0, self._calls[start].cost)


def progress(label: str, total: int, unit: str, **more: Any) -> Any:
    """A bar with the time left."""
    from tqdm import tqdm

    seconds = 0.1 if sys.stderr.isatty() else 10  # A log gets a line for each update.
    return tqdm(desc=label, total=total, unit=unit, delay=_QUIET_SECONDS, mininterval=seconds, miniters=1, **more)


@contextlib.contextmanager
def runner(options: Options) -> Iterator[Runner]:
    """A `Runner` on the options' engine. On exit it cancels the calls whose results were not taken."""
    with contextlib.ExitStack() as pools:

        def run(label: str, calls: Sequence[Call], shared: Any = None) -> Iterator[Any]:
            if not calls:  # Workers would start Ray.
                return
            pool = pools.enter_context(contextlib.closing(Pool(workers_for(options, shared), _Calls(calls))))
            yield from progress(label, len(calls), "task", iterable=pool)

        yield run
