"""Where a loader stands, while one or more iterations come and go."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from raydata_loaders.errors import LoaderError
from raydata_loaders.plan.ranks import Position, Schedule, Steps


@dataclass(eq=False)
class Progress:
    """One iteration. `base` is the loader's start position when it began, and `number` counts iterations."""

    schedule: Schedule
    base: Position
    number: int
    step: int = 0

    @property
    def position(self) -> Position:
        return self.schedule.position(self.step)

    @property
    def running(self) -> bool:
        """One batch may be only a peek, whose iterator someone still holds."""
        return self.step > 1

    @property
    def ran_out(self) -> bool:
        return not self.schedule.repeat and self.step == self.schedule.first_steps


class Bookmark:
    """`start` is where every iteration begins. The state is the position of the iteration that owns it.

    That is the one which last handed out a batch. But a peek does not take it from a running iteration, and a pass
    that is made inside a running iteration gives it back. A pass over an earlier epoch leaves `start` alone.
    """

    def __init__(self) -> None:
        self.start = Position(0, 0)
        self.seeks = self._begun = 0
        self._owner: Progress | None = None
        self._open: list[Progress] = []
        self._overtaken = False  # Another pass has finished the owner's epoch, so the owner may be abandoned.
        self.goes_on: Progress | None = None  # the iteration that is to follow the last seek, which was a skip
        self._latest: Progress | None = None  # the one that last handed out a batch, whoever owns the state
        self._span: list[Position] = []  # the first and the last batch that were handed out before it did

    def seek(self, position: Position) -> None:
        self.start = position
        self._owner = None
        self._open = []
        self._overtaken = False
        self.goes_on = None
        self.seeks += 1

    def skip_to(self, position: Position) -> None:
        """As `seek`, but the iteration that has the state goes on from there."""
        running = self._owner if self._owner in self._open else self.goes_on
        self.seek(position)
        self.goes_on = running

    def _ends(self) -> list[Position]:
        latest = self._latest
        return [*self._span, latest.schedule.start, latest.schedule.last_batch(latest.step - 1)] if latest else []

    def span(self) -> tuple[Position, Position]:
        """The first and the last of all batches that were handed out. With none, the next one."""
        ends = self._ends() or [self.start]
        return min(ends), max(ends)

    def last_handed(self, count_rows: Callable[[Steps], np.ndarray]) -> Steps | None:
        latest = self._latest
        return None if latest is None else latest.schedule.steps(latest.step - 1, latest.step, count_rows)

    def looked_at(self, schedule: Schedule) -> None:
        """Its first batch was handed out, which moves nothing."""
        self._follow(Progress(schedule, self.start, 0, 1))

    def _follow(self, progress: Progress) -> None:
        self._span = list(self.span()) if self._latest else []
        self._latest = progress

    def frozen(self) -> Bookmark:
        """A copy that no iteration moves."""
        copy = Bookmark()
        copy.start, copy._owner = self.start, self._owner and Progress(**vars(self._owner))
        return copy

    def position(self) -> Position:
        return self.start if self._owner is None else self._owner.position

    def position_to_save(self, steps_back: int = 0) -> Position:
        """The position as it was `steps_back` steps ago, unless either of two passes may be the training loop."""
        position = self.position()
        way_out = "For a pass that is not training, iterate over loader.with_options(), which has its own position."
        if self._overtaken:
            raise LoaderError(
                f"One iteration is open at batch {position.batches:,}, and another has run through the same epoch, "
                f"so the state could be that of either. Close the open one if it is abandoned. {way_out}"
            )
        if position < self.start and self._owner and self._owner in self._open:
            self.start = self._owner.schedule.start  # A pass that is saved while it runs is the training loop.
        if position < self.start:
            raise LoaderError(
                f"The loader has reached epoch {self.start.epoch}, but its last pass was over an earlier one, so the "
                f"state could be that of either. To train on an earlier epoch again, call set_epoch first. {way_out}"
            )
        if steps_back and self._owner:
            return self._owner.schedule.position(max(self._owner.step - steps_back, 0))
        return position

    def begin(self, schedule: Schedule) -> Progress:
        self._begun += 1
        return Progress(schedule, self.start, self._begun)

    def handed(self, progress: Progress) -> None:
        """It has handed out one more batch."""
        progress.step += 1
        if progress is not self._latest:
            self._follow(progress)
        owner = self._owner
        if progress is owner:
            if self._overtaken:  # It was running after all.
                self.start = progress.base
                self._overtaken = False
            return
        if progress not in self._open:
            self._open.append(progress)
        if owner not in self._open or not (owner and owner.running) or progress.running:
            self._owner = progress
            self._overtaken = False

    def end(self, progress: Progress, shuffled: bool) -> None:
        """It has handed out its last batch, or was dropped, as by a `break`."""
        self._open = [other for other in self._open if other is not progress]
        earlier = [other for other in self._open if other.number < progress.number]
        outer = max(earlier, key=lambda other: (other.running, other.number), default=None)
        if outer is not None and self._was_inside(progress, outer):
            self._owner = outer
            if progress.ran_out and outer.position.epoch == progress.schedule.start.epoch:
                self.start = max(self.start, progress.position)
                self._overtaken = True
        elif progress.ran_out or self._owner is progress:
            self._leave(progress, shuffled)

    def _leave(self, progress: Progress, shuffled: bool) -> None:
        """The next iteration follows on this one, and all that began before it are abandoned."""
        reached = progress.position
        peek = not (progress.running or progress.ran_out)
        self._open = [other for other in self._open if other.number > progress.number]
        self._owner = None if self._overtaken or (peek and reached < self.start) else progress
        self._overtaken = False
        if not peek and reached >= self.start:
            self.start = reached if shuffled else Position(reached.epoch, 0)

    @staticmethod
    def _was_inside(progress: Progress, outer: Progress) -> bool:
        """Or else `outer` was abandoned, and `progress` is the training loop."""
        if not (progress.running or progress.ran_out):
            return True
        if progress.schedule.start == outer.schedule.start:
            return outer.running and (progress.ran_out or progress.step <= outer.step)
        return outer.running and progress.schedule.start != progress.base
