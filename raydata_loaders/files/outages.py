"""Telling a server that is away from one that refuses, and waiting for it."""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from raydata_loaders.errors import LoaderError, Outage, StorageError
from raydata_loaders.notices import warn

T = TypeVar("T")

_VARIABLE = "RAYDATA_LOADERS_OUTAGE_SECONDS"
_QUIET_SECONDS = 5
_REMIND_SECONDS = 60
_LONGEST_PAUSE = 2.0
_jitter = random.SystemRandom()


class Unavailable(OSError):
    """The server may well answer later."""


class Throttled(Unavailable):
    """It asks for fewer requests."""


class Unreachable(Unavailable):
    """There was no answer, or only a part of one."""


# In the words of obstore, of the AWS and Google libraries in pyarrow, and of those that fsspec uses
_STATUS = r"(?:status(?: code)?:?|Server error|HTTP) '?"
_SIGNS = {
    Throttled: rf"{_STATUS}(429|503)|SLOW_DOWN|SlowDown|THROTTLING|SERVICE_UNAVAILABLE|Service Unavailable|Too Many",
    Unavailable: rf"{_STATUS}(408|50[024]|52\d)|INTERNAL_FAILURE|InternalError|REQUEST_TIMEOUT|RequestTimeout",
    PermissionError: rf"{_STATUS}(3\d\d|40[0-3])|redirect without|ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT"
    r"|NO_SUCH_BUCKET|ExpiredToken|InvalidToken|PERMISSION_DENIED|UNAUTHENTICATED",
    Unreachable: r"HTTP error|error (sending|decoding|reading)|NETWORK_CONNECTION|UNAVAILABLE|DEADLINE_EXCEEDED"
    r"|Connect\w*Error|Timeout\w*:|Disconnected|PayloadError|ProtocolError|ReadError|BrokenPipe|gaierror",
}


@contextlib.contextmanager
def classifying(path: str) -> Iterator[None]:
    """Turn a library's errors into those above, or into a `PermissionError` if the server refuses the request."""
    try:
        yield
    except (LoaderError, Unavailable, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        text = str(error).strip()
        signs = "".join(f"{kind.__name__}: " for kind in type(error).__mro__) + text.replace(path.partition("/")[2], "")
        kind = next((kind for kind, pattern in _SIGNS.items() if re.search(pattern, signs)), None)
        if kind is None:
            raise
        raise kind(text[:400] or type(error).__name__) from None


def patience() -> float:
    """For how many seconds an outage is waited for."""
    given = os.environ.get(_VARIABLE) or "900"
    with contextlib.suppress(ValueError):
        if float(given) >= 0:
            return float(given)
    raise LoaderError(f"{_VARIABLE}={given!r} is not a number of seconds. Set it to 0 or more, or to inf.")


class Wait:
    """One wait for a server, which began at `began` on the `clock`."""

    _told_at = -math.inf  # A process has many requests waiting, and speaks for all.

    def __init__(self, began: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._began = began
        self._clock = clock

    def go_on(self, outage: Outage) -> None:
        """After a failure: say so now and then, and raise once the patience is spent."""
        waited = self._clock() - self._began
        if waited >= outage.patience:
            raise StorageError(
                f"{outage} The server has been away for {waited:.0f} s. To wait longer, set {_VARIABLE}."
            )
        if waited >= _QUIET_SECONDS and not 0 <= self._clock() - Wait._told_at < _REMIND_SECONDS:
            Wait._told_at = self._clock()
            warn(f"Waiting for storage, for {waited:.0f} s so far and {outage.patience:g} s at most. {outage}")


_at_most = contextvars.ContextVar("at_most", default=math.inf)
abandoned = contextvars.ContextVar[Callable[[], bool]]("abandoned", default=lambda: False)
_answered_at: dict[str, float] = {}


@contextlib.contextmanager
def waiting_at_most(seconds: float) -> Iterator[None]:
    """For a caller who comes back later: a request raises `Outage` once its server has answered none for so long."""
    token = _at_most.set(seconds)
    try:
        yield
    finally:
        _at_most.reset(token)


def note_answer(server: str) -> None:
    _answered_at[server] = time.monotonic()


def wait_out(request: Callable[[], T], server: str, seconds: float, failure: Callable[[Exception], str]) -> T:
    """Make `request` again and again for so many `seconds`. `failure` words an error.

    A server that was never reached may be a wrong address, and is not waited for.
    """
    began, pause = time.monotonic(), 0.05
    while True:
        try:
            answer = request()
        except Unavailable as error:
            if isinstance(error, Unreachable) and server not in _answered_at:
                raise
            outage = Outage(failure(error), seconds)
            silent = time.monotonic() - max(began, _answered_at.get(server, began))
            if abandoned.get()() or silent >= _at_most.get():
                raise outage from error
            Wait(began).go_on(outage)
            time.sleep(pause * _jitter.uniform(0.5, 1.5))
            pause = min(2 * pause, _LONGEST_PAUSE)
        else:
            note_answer(server)
            return answer
