"""How many tasks must run at once to keep one trainer fed. It sizes the work in flight, and is `cpus_needed`."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from raydata_loaders.batches.blocks import Block
from raydata_loaders.runtime.pool import Room

_HEADROOM = 1.5  # For Ray's own time in a task, and to catch up.
_FADE = 7 / 8
# The trainer's pace is taken over spans. One ends with a long step, and so holds a whole accumulation of gradients.
_SPAN_SECONDS = 2
_SPAN_BLOCKS = 8
_LONGEST_SPAN_BLOCKS = 1024
_SPANS = 3  # The fastest of these counts, so that a pause for a checkpoint is not taken for a slow trainer.
_WAIT_SHARE = 0.05  # of a task's time. Taking a block that was ready costs less.


@dataclass
class _Span:
    """The trainer's time, without its waits."""

    seconds: float = 0.0
    longest_step: float = 0.0
    steps: int = 0
    blocks: int = 0

    @property
    def pace(self) -> float:
        return self.seconds / max(1, self.steps)

    @property
    def burst(self) -> float:
        """The blocks that it takes for one long step."""
        return self.blocks * self.longest_step / (self.seconds + 1e-9)

    @property
    def complete(self) -> bool:
        return self.blocks >= (_SPAN_BLOCKS if self.seconds >= _SPAN_SECONDS else _LONGEST_SPAN_BLOCKS)


class Need:
    """It is the time for which a batch holds a worker, over the time that the trainer takes for a step."""

    def __init__(self) -> None:
        self._spans: deque[_Span] = deque(maxlen=_SPANS)
        self._span = _Span()
        self._pace = math.inf
        self._burst = 0.0
        # Sums that fade
        self._batches = 0.0
        self._seconds = 0.0
        self._cpu_seconds = 0.0
        self._urged = 1.0
        self._ahead = 0.0

    def add_steps(self, seconds: Sequence[float]) -> None:
        """The trainer came back after each of these times."""
        span = self._span
        span.seconds += sum(seconds)
        span.longest_step = max([span.longest_step, *seconds])
        span.steps += len(seconds)

    def add_block(self, block: Block, waited: float, task_cpus: float, stage_cpus: float) -> None:
        """The CPUs are those that a task, and an actor of a stage, reserve."""
        seconds = block.seconds + block.stage_seconds
        if not block.first:
            reserved = block.seconds * task_cpus + block.stage_seconds * stage_cpus
            self._batches = self._batches * _FADE + len(block)
            self._seconds = self._seconds * _FADE + seconds
            self._cpu_seconds = self._cpu_seconds * _FADE + max(reserved, block.cpu_seconds)
        self._ahead -= 0.5  # Tasks go on at half their rate while too many are ahead, or every node would fall idle.
        self._span.blocks += 1
        if self._span.complete:
            self._end_span()
        elif waited > _WAIT_SHARE * seconds and self._span.steps:
            # Until the span ends, each wait doubles the tasks, as far as the pace so far calls for.
            batch_seconds = self._batch_seconds() or seconds / len(block)
            self._urged = min(max(1, 2 * self.tasks()), batch_seconds / (self._span.pace + 1e-9))

    def _end_span(self) -> None:
        self._spans.append(self._span)
        self._span = _Span()
        self._pace = min(span.pace for span in self._spans)
        self._burst = min(span.burst for span in self._spans)
        self._urged = 0.0

    def _batch_seconds(self) -> float:
        return self._seconds / self._batches if self._batches else 0.0

    def tasks(self) -> float:
        """How many must run at once, on average."""
        return max(self._urged, self._batch_seconds() / (self._pace + 1e-9))

    def cpus(self) -> float | None:
        """What those tasks reserve, or use if that is more. None until there is enough to tell."""
        pace = self._pace if self._spans else self._span.pace
        return self._cpu_seconds / self._batches / pace if self._batches and pace else None

    def narrow(self, room: Room, prefetch: int) -> Room:
        """Of what the cluster has `room` for, what this trainer takes. It may ask for more CPUs than there are."""
        at_once = min(max(1, _HEADROOM * self.tasks()), room.tasks)
        ahead = max(at_once * (1 + prefetch), at_once + self._burst)
        self._ahead = max(min(ahead, room.tasks), self._ahead)
        return Room(max(room.parallel, math.ceil(at_once)), math.ceil(self._ahead), room.size, room.nodes)
