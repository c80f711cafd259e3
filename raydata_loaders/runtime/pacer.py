"""How many steps a task makes, and how far ahead tasks run. None of this changes the stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from raydata_loaders.batches.blocks import Block
from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.errors import Outage, StorageError
from raydata_loaders.plan.ranks import Schedule
from raydata_loaders.runtime.failure import Failure
from raydata_loaders.runtime.pool import Plain, Room, Task


class Aim(NamedTuple):
    """A task takes about `seconds`, or makes about `size` bytes, whichever comes first.

    One that would then end within `least_seconds` goes on until then, for up to twice the bytes.
    """

    seconds: float
    size: int
    least_seconds: float = 0

    def for_datasets(self, count: int) -> Aim:
        """Each costs a task up to a millisecond, however few rows it has there, so many call for larger tasks."""
        size = int(self.size * min(max(1, count / 32), 4))
        return self._replace(seconds=max(self.seconds, 0.005 * count), size=size)

    def for_nodes(self, count: int) -> Aim:
        """Across nodes Ray spends twice as much on a task, and one rank may have to feed very many CPUs."""
        return self if count == 1 else self._replace(seconds=max(self.seconds, 1))

    def steps(self, step_seconds: float, step_bytes: float) -> float:
        usual = min(self.seconds / step_seconds, self.size / step_bytes)
        return max(usual, min(self.least_seconds / step_seconds, 2 * self.size / step_bytes))


# Ray spends some milliseconds on a task, however small. Larger blocks fall out of the CPU's cache.
ON_RAY = Aim(0.25, 24 << 20, least_seconds=0.04)
# An actor, and so its GPU, is idle for some milliseconds between two tasks.
WITH_STAGES = Aim(0.5, 24 << 20, least_seconds=0.04)
INLINE = Aim(0.05, 32 << 20, least_seconds=0.02)
# A task waits at least one round trip, and then for its slowest request.
OVER_THE_NETWORK = Aim(0.5, 28 << 20)
_MOST_STEPS = 8192
_JUDGED_BLOCKS = 4


def make_until_error(make: Callable[[slice], Block], start: int, stop: int) -> list[Block | Failure]:
    """Blocks for those steps of a task. If a batch fails, those before it come first, whatever the task's size."""
    try:
        return [make(slice(start, stop))]
    except Outage:
        raise
    except Exception as error:
        failure = Failure(error)
        if stop - start == 1 or isinstance(error, StorageError):
            return [failure]
        smaller_is_enough = isinstance(error, MemoryError)
    half = (start + stop) // 2
    blocks = make_until_error(make, start, half)
    if not isinstance(blocks[-1], Failure):
        blocks += make_until_error(make, half, stop)
    # An error that does not come again is still an error.
    return blocks if smaller_is_enough or isinstance(blocks[-1], Failure) else [failure]


def _run_steps(schedule: Schedule, start: int, stop: int, maker: BlockMaker) -> list[Block | Failure]:
    steps = schedule.steps(start, stop, maker.batches.count_rows)
    return make_until_error(lambda span: maker.make(steps.at(span)), 0, stop - start)


class Pacer:
    """A schedule's steps as `Work`, sized from the measured cost of those before."""

    def __init__(self, maker: BlockMaker, schedule: Schedule, aim: Aim, datasets: int = 1) -> None:
        self._maker, self._schedule, self._aim, self._datasets = maker, schedule, aim, datasets
        self._steps = self._seconds = self._bytes = 0.0  # sums that fade
        self._blocks, self._remote = 0, False
        self._recent: list[tuple[float, float]] = []
        self.cpu_share = 1.0  # what a task needs of a CPU

    def measure(self, block: Block) -> None:
        # A worker's first block includes its imports, so a much cheaper one overrules the past.
        steps = len(block)
        seconds = block.seconds + block.stage_seconds
        if 2 * seconds * self._steps < self._seconds * steps:
            self._seconds = self._steps * seconds / steps
        self._steps = self._steps / 2 + steps
        self._seconds = self._seconds / 2 + seconds
        self._bytes = self._bytes / 2 + block.nbytes + block.earlier_bytes
        self._blocks += 1
        self._remote = block.traffic.requests > 0
        if not block.first:
            self._recent.append((block.traffic.idle, block.seconds))
        if len(self._recent) * self.cpu_share >= _JUDGED_BLOCKS:
            self._judge_waiting()

    def _judge_waiting(self) -> None:
        """Each task that runs at once costs a process, and each change starts new ones, so the share seldom moves."""
        (idle, seconds), self._recent = map(sum, zip(*self._recent, strict=True)), []
        busy = 1 - idle / (seconds + 1e-9)
        if busy > 0.85:
            self.cpu_share = 1.0
        elif busy < 0.25:
            self.cpu_share = 0.25
        elif busy < 0.7:
            self.cpu_share = min(self.cpu_share, 0.5)

    def _horizon(self, done: int) -> int:
        """How far to work ahead. A run of one epoch wastes a tenth at most, and a run of many looks further."""
        schedule = self._schedule
        if self._aim is INLINE and not schedule.repeat:  # The user may change their objects before the next epoch.
            return done + ((schedule.first_steps - done) % schedule.epoch_steps or schedule.epoch_steps)
        if done < schedule.first_steps:
            return schedule.first_steps + schedule.epoch_steps // 10
        finished = 1 + (done - schedule.first_steps) // schedule.epoch_steps
        return schedule.first_steps + schedule.epoch_steps * 3 * finished

    def stop(self, start: int, done: int, room: Room) -> int:
        if not self._blocks:
            return min(start + (start < min(room.parallel, 2)), self._horizon(done))
        step_bytes, step_seconds = self._bytes / self._steps + 1, self._seconds / self._steps + 1e-9
        fitting = room.size / step_bytes
        # Growing with what has been consumed keeps the first batches close together, and a peek cheap.
        ahead = min(fitting, 16 * done + 16)
        aim = (OVER_THE_NETWORK if self._remote else self._aim).for_datasets(self._datasets).for_nodes(room.nodes)
        steps = min(aim.steps(step_seconds, step_bytes), _MOST_STEPS)
        steps = max(1, int(min(steps, fitting / 2, max(ahead / room.tasks, done))))
        if start > done and start - done + steps > max(ahead, 2):
            return start
        return min(start + steps, self._horizon(done))

    def task(self, start: int, stop: int) -> Task:
        return Plain(_run_steps, self._schedule, start, stop)

    def files(self, start: int, stop: int) -> Sequence[str]:
        batches = self._maker.batches
        return batches.files(self._schedule.steps(start, stop, batches.count_rows))

    def cost(self, start: int) -> float:
        return 1.0
