"""One rank's batches from a position on, through all later epochs."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from raydata_loaders.batches.blocks import Block
from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.notices import warn
from raydata_loaders.plan.ranks import Schedule
from raydata_loaders.runtime import launch, pacer
from raydata_loaders.runtime.engines import Inline, on_ray, workers_of
from raydata_loaders.runtime.failure import Failure
from raydata_loaders.runtime.pool import Pool
from raydata_loaders.runtime.ray import cluster
from raydata_loaders.runtime.ray.metrics import Metrics
from raydata_loaders.runtime.tally import Tally

if TYPE_CHECKING:
    from raydata_loaders.runtime.tensors import Delivery


_ADVICE_REQUESTS = 5000
_STARTING_BLOCKS = 3


def _close(pool: Pool, metrics: Metrics) -> None:
    if not cluster.forked():
        pool.close()
        metrics.send()


class Stream:
    """It outlives an iteration that runs out, so that what was prefetched serves the next epoch."""

    def __init__(self, maker: BlockMaker, schedule: Schedule, delivery: Delivery, tally: Tally) -> None:
        self._batches, self._schedule, self._delivery = maker.batches, schedule, delivery
        self._maker = maker
        self._tally = tally
        self._step = self._blocks_taken = 0
        self._asked_at: float | None = None
        self._forks: int | None = None
        options = maker.batches.options
        self._on_ray = on_ray(options)
        aim = pacer.WITH_STAGES if maker.stages else pacer.ON_RAY
        self._pacer = pacer.Pacer(maker, schedule, aim if self._on_ray else pacer.INLINE, maker.batches.datasets)
        self._workers = workers_of(maker, schedule.world_size)
        self._task_cpus = (options.ray_remote_args or {}).get("num_cpus")
        self._stage_cpus = max((each.actors.cpus for each in maker.maps if each.actors), default=0)
        self._metrics = Metrics(maker.batches, tally, schedule.rank, schedule.world_size)
        narrow = functools.partial(tally.need.narrow, prefetch=options.prefetch) if self._on_ray else None
        self._pool = Pool(self._workers, self._pacer, narrow=narrow, waiting=self._metrics.send_if_due)
        self._began, self._waited = time.perf_counter(), 0.0
        self._session = cluster.session()
        self._blocks: list[Block | Failure] = []
        self._tensors: Iterator[Any] = iter(())
        self._close_pool = weakref.finalize(self, _close, self._pool, self._metrics)
        self._close_pool.atexit = False  # Ray ends its tasks by itself then.
        if self._on_ray:
            cluster.keep_if_forked(self)

    def continues(self, schedule: Schedule, delivery: Delivery) -> bool:
        """Whether its next batches are those of `schedule`."""
        return (
            (not self._on_ray or self._session == cluster.session())
            and delivery == self._delivery
            and schedule.start == self._schedule.position(self._step)
            and all(
                getattr(schedule, name) == getattr(self._schedule, name) for name in ("rank", "world_size", "repeat")
            )
            and not self._workers.outdated()
        )

    def pause(self) -> None:
        """The time until the next batch, between two iterations, is no part of a training step."""
        self._asked_at = None
        self._forks = None
        self._metrics.send()

    def _enter_process(self) -> None:
        """Before the first batch of an iteration, and the first after a fork."""
        launch.refuse_dataloader_worker()
        if self._on_ray and cluster.forked():
            self._go_on_inline()
        self._forks = cluster.forks

    def _go_on_inline(self) -> None:
        """In a forked child, whose tasks and blocks are still the parent's."""
        cluster.keep_for_good(vars(self).copy())
        self._on_ray = False
        self._workers = Inline(self._maker)
        self._pool = Pool(self._workers, self._pacer, start=self._step)
        self._blocks = []
        self._tensors = iter(())

    def next(self) -> dict[str, Any]:
        tally = self._tally
        if self._forks != cluster.forks:
            self._enter_process()
        now = time.perf_counter()
        if self._asked_at is not None:
            tally.step_seconds.append(now - self._asked_at)
        while (batch := next(self._tensors, None)) is None:
            now += self._next_block(tally)
        self._asked_at = now
        at, (samples, real, padded) = next(self._tallies)
        if at in self._bad:
            epoch, batches = self._schedule.position(self._step).epoch, self._batches
            tally.add_bad(self._bad[at], epoch, self._schedule.world_size, batches.skipped(), batches.options)
        self._step += 1
        tally.steps += 1
        tally.samples += samples
        tally.real += real
        tally.padded += padded
        if now >= self._metrics.due:
            self._metrics.send_if_due()
        return batch

    def _next_block(self, tally: Tally) -> float:
        """Returns the seconds that it waited."""
        began = time.perf_counter()
        tally.add_steps()
        self._tensors = iter(())
        self._blocks = self._blocks or next(self._pool)
        block = self._blocks.pop(0)
        tally.recoveries += self._pool.recoveries
        self._pool.recoveries = 0
        if isinstance(block, Failure):
            raise block.exception()
        self._pacer.measure(block)
        task_cpus = self._pacer.cpu_share if self._task_cpus is None else self._task_cpus
        tally.need.add_block(block, time.perf_counter() - began, task_cpus, self._stage_cpus)
        self._workers.reserve(self._pacer.cpu_share, tally.need.tasks())
        self._pool.top_up()
        self._blocks_taken += 1
        waited = time.perf_counter() - began
        tally.add_block(block, waited, self._blocks_taken <= _STARTING_BLOCKS)
        self._advise(tally, waited)
        self._bad = block.bad
        self._tensors = self._delivery.batches(block)
        self._tallies = enumerate(zip(block.count_valid().tolist(), *block.padding.T.tolist(), strict=True))
        return waited

    def _advise(self, tally: Tally, waited: float) -> None:
        """Once, if the trainer waits for a good part of its time, and longer runs would take fewer requests."""
        self._waited += waited
        elapsed = time.perf_counter() - self._began
        if not tally.advised and tally.traffic.requests > _ADVICE_REQUESTS and self._waited > elapsed / 4:
            tally.advised = True
            batches, traffic = self._batches, tally.traffic
            if batches.gains_by_layout() and batches.summary(0, 1)["access"] == "ranged":
                run = batches.helpful_run()
                other = f" If neighbouring rows are not alike, shuffle_run={run} does as well." if run else ""
                warn(
                    f"Training waits for requests: {traffic.requests:,} so far, of "
                    f"{traffic.bytes // traffic.requests:,} bytes each. prepare(loader, out, shuffle=True) writes a "
                    f"store in which this loader's batches are adjacent.{other}"
                )

    def close(self) -> None:
        self._close_pool()
