"""What a loader has handed out in this process, and what that cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raydata_loaders.batches.blocks import Block
from raydata_loaders.errors import Skipped, enforce_budget
from raydata_loaders.files.requests import Traffic
from raydata_loaders.options import Options
from raydata_loaders.runtime.need import Need


@dataclass
class Steady:
    """Without start-up: the waits for a stream's first blocks, and for the first block of each worker."""

    waited: float = 0.0
    trained: float = 0.0  # the rest of the time between two batches
    steps: int = 0
    cpu_seconds: float = 0.0
    batches: int = 0


@dataclass
class Tally:
    steps: int = 0
    samples: int = 0
    bytes: int = 0
    real: int = 0
    padded: int = 0
    waited: float = 0.0
    recoveries: int = 0
    step_seconds: list[float] = field(default_factory=list)  # the trainer's latest, without its waits
    steady: Steady = field(default_factory=Steady)
    need: Need = field(default_factory=Need)
    traffic: Traffic = field(default_factory=Traffic)
    sent: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # to each of Ray's counters
    advised: bool = False
    bad: dict[Any, Skipped] = field(default_factory=dict)
    first_epoch: int | None = None
    _bad_epoch: int | None = None
    _bad_in_epoch: dict[Any, Skipped] = field(default_factory=dict)

    def add_steps(self) -> None:
        """Take in `step_seconds`. A call for each step would cost small batches a tenth of their rate."""
        seconds = self.step_seconds
        self.step_seconds = []
        self.steady.trained += sum(seconds)
        self.steady.steps += len(seconds)
        self.need.add_steps(seconds)

    def add_block(self, block: Block, waited: float, starting: bool) -> None:
        self.waited += waited
        self.bytes += block.nbytes
        self.traffic.add(block.traffic)
        if not (starting or block.first):
            self.steady.waited += waited
            self.steady.cpu_seconds += block.cpu_seconds
            self.steady.batches += len(block)

    def add_bad(
        self, bad: Mapping[Any, Skipped], epoch: int, world_size: int, scanned: Sequence[Skipped], options: Options
    ) -> None:
        """Each rank may meet `max_errors` in the first epoch, which has all the data and so gives the verdict.

        Later epochs deal the same bad rows out anew. There a rank stops only for more than all could have met.
        """
        if epoch != self._bad_epoch:
            self._bad_epoch, self._bad_in_epoch = epoch, {}
        self._bad_in_epoch.update(bad)
        self.bad.update(bad)
        ranks = 1 if epoch == self.first_epoch else world_size
        if options.max_errors is not None and len(scanned) + len(self._bad_in_epoch) > options.max_errors * ranks:
            enforce_budget([*scanned, *self._bad_in_epoch.values()], options.on_error, options.max_errors)

    def stats(self, world_size: int) -> dict[str, Any]:
        self.add_steps()
        steady = self.steady
        cpu_seconds = steady.cpu_seconds / steady.batches if steady.batches else None
        waited, trained = steady.waited / max(1, steady.batches), steady.trained / max(1, steady.steps)  # in a step
        fed = cpu_seconds is not None and steady.trained > 0
        return {
            "steps_delivered": self.steps,
            "samples_delivered": self.samples,
            "padding_share": 1 - self.real / self.padded if self.padded else 0.0,
            "wait_seconds": self.waited,
            "wait_share": waited / (waited + trained) if fed else None,
            "cpu_seconds_per_batch": cpu_seconds,
            "cpus_needed": (self.need.cpus() or 0) * world_size if fed else None,
            "requests": self.traffic.requests,
            "fetched_bytes": self.traffic.bytes,
            "recoveries": self.recoveries,
        }
