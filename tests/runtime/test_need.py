"""The work in flight follows the trainer's need: a pool on simulated CPUs, with a fake clock."""

import functools
import heapq
import os
import random

import numpy as np
import pytest

from raydata_loaders.batches.blocks import Block
from raydata_loaders.runtime.need import Need
from raydata_loaders.runtime.pool import Pool, Room
from raydata_loaders.runtime.ray import cluster, internals, nodes
from tests.runtime.test_pool import Fake, Try


def block_of(seconds, steps=1, **more):
    return Block([], np.zeros(steps), np.zeros((steps, 2)), seconds=seconds, **more)


class Training(Fake):
    """Tasks of one batch queue for `cpus` CPUs. Each holds one for `seconds()`, and a worker's first is slow."""

    def __init__(self, cpus, seconds=lambda: 1.0, prefetch=2):
        super().__init__(10**9, 1)
        self.cpus, self.seconds, self.prefetch = cpus, seconds, prefetch
        self.free_at, self.need = [0.0] * cpus, Need()
        self.pool = Pool(self, self, lambda: self.now, narrow=functools.partial(self.need.narrow, prefetch=prefetch))
        self.most_unfinished = 0

    def room(self):
        return Room(self.cpus, self.cpus * (1 + self.prefetch), 10**9)

    def submit(self, task, urgent=False):
        seconds = self.seconds()
        ends = max(self.now, heapq.heappop(self.free_at)) + seconds
        heapq.heappush(self.free_at, ends)
        self.tries = [each for each in self.tries if each.open]
        self.tries.append(Try(block_of(seconds, first=task[0] < 2), ends, None, urgent))
        self.most_unfinished = max(self.most_unfinished, sum(each.ends > self.now for each in self.tries))
        return self.tries[-1]

    def train(self, step_seconds, steps, accumulation=1):
        """The share of its pace that the trainer kept."""
        began, self.most_unfinished = self.now, 0
        for step in range(1, steps + 1):
            asked = self.now
            self.need.add_block(next(self.pool), self.now - asked, 1, 0)
            self.pool.top_up()
            self.pause(0 if step % accumulation else accumulation * step_seconds)
        return steps * step_seconds / (self.now - began)

    def pause(self, seconds):
        self.now += seconds
        self.need.add_steps([seconds])

    def in_flight(self):
        return sum(each.open for each in self.tries)


@pytest.mark.parametrize("cpus", [16, 1000])
def test_the_work_in_flight_follows_a_need_of_1_then_8_then_1_whatever_the_cluster(cpus):
    run = Training(cpus)
    for need, steps in ((1, 60), (8, 480), (1, 120)):
        assert run.train(1 / need, steps) > 0.9
        assert run.train(1 / need, 40) == pytest.approx(1)
        assert run.need.cpus() == pytest.approx(need)
        assert run.most_unfinished <= need + 1 and 4 * need <= run.in_flight() <= 5 * need


def test_an_autoscaler_sees_no_more_than_the_need_and_its_headroom_and_no_less():
    light, starved = Training(2), Training(4)
    light.train(1, 100)
    assert light.most_unfinished <= 2
    assert starved.train(1 / 7, 400) == pytest.approx(4 / 7, rel=0.05)
    assert 7 < starved.most_unfinished <= 12 and starved.need.cpus() == pytest.approx(7)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_trainer_that_takes_no_time_soon_gets_all_cpus_and_a_bounded_queue(prefetch):
    run = Training(200, prefetch=prefetch)
    run.train(0, 2000)
    assert run.now < 20 and run.most_unfinished == 200 * (1 + prefetch)


def test_a_slow_first_step_and_a_pause_for_a_checkpoint_do_not_starve_the_steps_after_them():
    run = Training(100)
    run.train(60, 1)
    assert run.train(1 / 30, 1800) > 0.9
    run.pause(600)
    assert run.train(1 / 30, 30) == pytest.approx(1) and run.need.cpus() == pytest.approx(30)
    assert run.train(1 / 30, 600) == pytest.approx(1)


@pytest.mark.parametrize("accumulation", [4, 32])
def test_batches_that_are_taken_together_for_one_long_step_are_ready(accumulation):
    run = Training(64)
    run.train(0.5, 20 * accumulation, accumulation)
    assert run.train(0.5, 10 * accumulation, accumulation) == pytest.approx(1)
    assert run.need.cpus() == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_tasks_of_uneven_length_keep_the_trainer_fed(seed):
    rng = random.Random(seed)
    run = Training(64, lambda: rng.lognormvariate(-0.125, 0.5))
    run.train(1 / 8, 200)
    assert run.train(1 / 8, 2000) > 0.98


def test_cpus_are_what_tasks_and_stages_reserve_or_else_what_they_use():
    def cpus(task_cpus, stage_cpus, **block):
        need = Need()
        need.add_steps([0.5])
        need.add_block(block_of(900, first=True), 0, task_cpus, stage_cpus)
        assert need.cpus() is None
        need.add_block(block_of(4, steps=2, **block), 0, task_cpus, stage_cpus)
        return need.cpus()

    assert [cpus(1, 0), cpus(0.25, 0), cpus(1, 2, stage_seconds=3), cpus(0, 0, cpu_seconds=3)] == [4, 1, 10, 3]


def test_labels_select_nodes_as_in_ray():
    terms = {"a": True, "b": False, "!a": False, "!b": True, "in(b, a)": True, "!in(a,b)": False, "!in(b,c)": True}
    assert {term: nodes.is_selected({"zone": "a"}, {"zone": term}) for term in terms} == terms
    assert nodes.is_selected({}, {"zone": "!a"}) and not nodes.is_selected({}, {"zone": "a"})


@pytest.mark.parametrize(
    ("environment", "limit", "own", "parents", "share"),
    [
        ({}, 6, 64, 64, 6),  # a container
        ({}, 64, 8, 64, 8),  # taskset
        ({"LOCAL_WORLD_SIZE": "4"}, 16, 64, 64, 4),
        ({"LOCAL_WORLD_SIZE": "4"}, 64, 16, 64, 16),  # Each rank is bound to its own cores.
        ({"LOCAL_WORLD_SIZE": "4"}, 64, 16, 16, 4),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "8"}, 64, 64, 64, 8),  # Lightning
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 64, 64, 64, 16),
        ({"LOCAL_WORLD_SIZE": "8"}, 2, 2, 2, 1),
    ],
)
def test_an_embedded_ray_takes_its_ranks_share_of_the_cores(environment, limit, own, parents, share, monkeypatch):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(internals, "machine_cpus", lambda: limit)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(parents if pid else own)), raising=False)
    assert cluster._share_of_cores() == share
