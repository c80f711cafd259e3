"""Running work as tasks: a bounded number ahead, with results in order, through crashes, hangs and outages.

The pool has no thread. It submits when its caller asks for a result, and is idle otherwise.
"""

from __future__ import annotations

import enum
import functools
import itertools
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from raydata_loaders.errors import LoaderError, Outage, first_few
from raydata_loaders.files.outages import Wait

_PIECES = 8  # A task that crashes twice is cut into this many, to find the unit that crashes.
_CRASHES_TO_BLAME = 4
_CRASHES_TO_GIVE_UP = 200
_LATE_SECONDS = 20
_LATE_FACTOR = 10
_LATE_SECONDS_WITH_NO_PEER = 120
_MOST_TRIES = 3

# It gets the work's `shared` value.
Task = Callable[[Any], Any]


class Plain(functools.partial[Any]):
    """A task with none of the user's objects in it, which the standard pickle carries, at less cost."""


class Room(NamedTuple):
    """How many tasks should run at once, how many may be in flight, the bytes of their results, and the nodes."""

    parallel: int
    tasks: int
    size: int
    nodes: int = 1


class Work(Protocol):
    """Numbered units, such as a rank's steps or the calls of a scan."""

    def stop(self, start: int, done: int, room: Room) -> int:
        """Where the task that begins at unit `start` ends, now that `done` units are consumed. `start` for none."""

    def task(self, start: int, stop: int) -> Task: ...

    def files(self, start: int, stop: int) -> Sequence[str]:
        """What those units read."""

    def cost(self, start: int) -> float:
        """How many times longer than an ordinary one the task at `start` may well take."""


class Crash(Exception):
    """A task gave no result. `suspect` says that its process died, which the task itself may have caused."""

    def __init__(self, reason: str, suspect: bool) -> None:
        super().__init__(reason)
        self.suspect = suspect


class Stall(enum.Enum):
    RUNNING = "tasks get to run"
    BLOCKED = "no task can start"
    RESUBMIT = "tasks can start if they are submitted again"


class Workers(Protocol):
    """Where tasks run. A handle stands for one try at a task."""

    def room(self) -> Room: ...

    def outdated(self) -> bool:
        """Whether the shared value has changed since the tasks got their copy."""

    def reserve(self, share: float, at_once: float) -> None:
        """From now on so many tasks run `at_once`. Each needs a `share` of a CPU, and else waits for the network."""

    def submit(self, task: Task, urgent: bool = False) -> Any:
        """An `urgent` task does not queue behind others."""

    def finished(self, handles: Sequence[Any], timeout: float) -> Any | None:
        """One of `handles` that has a result or has crashed."""

    def count_finished(self, handles: Sequence[Any]) -> int: ...

    def result(self, handle: Any) -> tuple[Any, float]:
        """What the task returned and the seconds that it took. Raises what it raised, or `Crash`."""

    def pull(self, handle: Any) -> None:
        """Bring the result to this node as soon as there is one."""

    def cancel(self, handle: Any, force: bool = False) -> None: ...

    def stalled(self, waited: float) -> Stall:
        """Called each second while no result arrives."""

    def close(self) -> None: ...


@dataclass
class _Flight:
    start: int
    stop: int
    tries: list[Any]
    crashes: int = 0
    lone_crashes: int = 0  # in a row, with its `witness` unharmed
    witness: Any = None
    outage: Wait | None = None


@dataclass(frozen=True)
class StandBy:
    """The idle task of a witness."""

    seconds: float

    def __call__(self, shared: Any) -> None:
        time.sleep(self.seconds)


@dataclass(frozen=True)
class Followed:
    """A task whose blocks go to `then`, with the shared value, after any stages. So they need not reach the driver."""

    first: Task
    then: Callable[[Any, Any], Any]

    def __call__(self, shared: Any) -> Any:
        return self.then(self.first(shared), shared)


class Pool:
    """`narrow` takes a trainer's part of the room. `waiting` is told each second for how long a result has not come."""

    def __init__(
        self,
        workers: Workers,
        work: Work,
        clock: Callable[[], float] = time.monotonic,
        start: int = 0,
        narrow: Callable[[Room], Room] | None = None,
        waiting: Callable[[float], None] | None = None,
    ) -> None:
        self._workers, self._work, self._clock = workers, work, clock
        self._narrow = narrow
        self._waiting = waiting
        self._depth = 0  # the flights after the last top-up
        self._flights: deque[_Flight] = deque()
        self._done = start
        self._slowest: float | None = None
        self.recoveries = 0

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not (self._narrow and self._flights):  # A stream tops up after each result.
            self.top_up()
        while self._flights:
            flight, began = self._flights[0], self._clock()
            handle = self._wait(flight, began)
            try:
                result, seconds = self._workers.result(handle)
            except Crash as crash:
                self._recover(flight, handle, crash, self._clock() - began)
                continue
            except Outage as outage:
                self._wait_out(flight, outage, began)
                continue
            flight.tries.remove(handle)
            if not flight.tries:
                self._note_peer(max(seconds, self._clock() - began) / self._work.cost(flight.start))
            self._cancel(flight, force=True)
            self._done = self._flights.popleft().stop
            if flight.outage:  # The others ran into it too, and would else be tried again one at a time.
                self._resubmit(finished_too=True)
            return result
        raise StopIteration

    def close(self) -> None:
        while self._flights:
            self._cancel(self._flights.pop())  # The last first, or cancelling one would start the next.
        self._workers.close()

    def _submit(self, start: int, stop: int, urgent: bool = False) -> Any:
        return self._workers.submit(self._work.task(start, stop), urgent)

    def _cancel(self, flight: _Flight, force: bool = False) -> None:
        for handle in flight.tries:
            self._workers.cancel(handle, force)
        if flight.witness is not None:
            self._workers.cancel(flight.witness)

    def top_up(self) -> None:
        """Submit what is due. Call it once a result has told the work how large tasks should be.

        For a trainer, the flights grow in number only while few are unfinished. An autoscaler adds a CPU for each task
        that it sees in a queue.
        """
        room = self._workers.room()
        if self._narrow:
            room = self._narrow(room)
        most = max(self._depth, room.parallel) if self._narrow else room.tasks
        while len(self._flights) < room.tasks:
            start = self._flights[-1].stop if self._flights else self._done
            stop = self._work.stop(start, self._done, room)
            if stop == start:
                break
            if len(self._flights) >= most:
                most = room.parallel + self._workers.count_finished([flight.tries[0] for flight in self._flights])
                if len(self._flights) >= most:
                    break
            self._flights.append(_Flight(start, stop, [self._submit(start, stop)]))
        self._depth = len(self._flights)
        for flight in itertools.islice(self._flights, 2):
            self._workers.pull(flight.tries[0])

    # Waiting

    def _note_peer(self, seconds: float) -> None:
        self._slowest = max(seconds, self._slowest or 0)

    def _patience(self, flight: _Flight) -> float:
        slowest = self._slowest
        usual = _LATE_SECONDS_WITH_NO_PEER if slowest is None else max(_LATE_SECONDS, _LATE_FACTOR * slowest)
        return usual * self._work.cost(flight.start)

    def _wait(self, flight: _Flight, began: float) -> Any:
        since, warned = began, 0
        while (handle := self._workers.finished(flight.tries, 1)) is None:
            now = self._clock()
            if self._waiting:
                self._waiting(now - began)
            stall = self._workers.stalled(now - began)
            if stall is Stall.RESUBMIT:
                self._resubmit()
            if stall is not Stall.RUNNING:
                since = now
                continue
            peers = [other.tries[0] for other in self._flights if other is not flight]
            if self._slowest is None and peers and self._workers.finished(peers, 0) is not None:
                self._note_peer(now - began)
            if now - since > self._patience(flight) * 4**warned:
                warned += 1
                self._try_elsewhere(flight, now - since)
        return handle

    def _resubmit(self, finished_too: bool = False) -> None:
        for flight in self._flights:
            if finished_too or self._workers.finished(flight.tries, 0) is None:
                self._cancel(flight)
                flight.tries, flight.witness = [self._submit(flight.start, flight.stop)], None

    def _try_elsewhere(self, flight: _Flight, waited: float) -> None:
        """The first try goes on, since it may only be slow. Whichever ends first wins."""
        again = len(flight.tries) < _MOST_TRIES
        warnings.warn(
            f"A data task is {waited:.0f} s late, reading {first_few(self._work.files(flight.start, flight.stop))}. "
            + ("It is tried again on another worker." if again else "So are its other tries.")
            + " Look for a hung mount, a wait in your own code, or other tasks that hold every CPU.",
            stacklevel=1,
        )
        if again:
            self.recoveries += 1
            flight.tries.append(self._submit(flight.start, flight.stop, urgent=True))

    def _wait_out(self, flight: _Flight, outage: Outage, began: float) -> None:
        """A task that was run ahead may tell of an outage that is over, so the wait counts from when it was needed."""
        flight.outage = flight.outage or Wait(began, self._clock)
        flight.outage.go_on(outage)
        self._cancel(flight)
        flight.tries, flight.witness = [self._submit(flight.start, flight.stop, urgent=True)], None

    # Crashes

    def _recover(self, flight: _Flight, handle: Any, crash: Crash, lived: float) -> None:
        """Try again. A unit is blamed only if it dies again and again while an idle task beside it does not."""
        flight.tries.remove(handle)
        if flight.tries:
            return
        self.recoveries += 1
        flight.crashes += 1
        units = flight.stop - flight.start
        if crash.suspect and flight.crashes > 1 and units > 1:
            edges = sorted({flight.start + units * piece // _PIECES for piece in range(_PIECES + 1)})
            pieces = [_Flight(*span, [self._submit(*span)], crashes=1) for span in itertools.pairwise(edges)]
            self._flights.popleft()
            self._flights.extendleft(reversed(pieces))
            return
        flight.lone_crashes = flight.lone_crashes + 1 if crash.suspect and self._unharmed(flight.witness) else 0
        if flight.lone_crashes >= _CRASHES_TO_BLAME:
            raise LoaderError(
                f"A task keeps failing on {first_few(self._work.files(flight.start, flight.stop))}. Look for a "
                'crash in a decoder or in your own code, or a lack of memory; engine="inline" runs the task in your '
                f"process. Ray says: {crash}"
            ) from crash
        if flight.crashes >= _CRASHES_TO_GIVE_UP:
            raise LoaderError(
                "Data tasks keep being lost, whatever they read. Look for something that kills processes or nodes, "
                f"such as a lack of memory. Ray says: {crash}"
            ) from crash
        flight.tries, flight.witness = [self._submit(flight.start, flight.stop)], None
        if crash.suspect and units == 1:
            flight.witness = self._workers.submit(StandBy(1 + min(lived, 10)), urgent=True)

    def _unharmed(self, witness: Any) -> bool:
        if witness is None or self._workers.finished([witness], _LATE_SECONDS) is None:
            return False
        try:
            self._workers.result(witness)
        except Crash:
            return False
        return True
