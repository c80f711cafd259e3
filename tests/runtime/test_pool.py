"""The task pool and the pacer, against fake workers on a fake clock."""

import math
import random
from dataclasses import dataclass

import numpy as np
import pytest

from raydata_loaders import LoaderError
from raydata_loaders.arrays import Column
from raydata_loaders.batches.blocks import Block, Stack
from raydata_loaders.errors import Outage
from raydata_loaders.files.outages import Wait
from raydata_loaders.files.requests import Traffic
from raydata_loaders.plan.ranks import Position, Schedule
from raydata_loaders.runtime.pacer import Aim, Pacer
from raydata_loaders.runtime.pool import Crash, Pool, Room, Stall

pytestmark = pytest.mark.filterwarnings("error")


@dataclass(eq=False)
class Try:
    units: range | None  # None for the idle witness
    ends: float
    crash: Crash | None
    urgent: bool
    open: bool = True


class Fake:
    """Both the work and the workers. `fate(units)` gives a try's seconds and its crash, if any."""

    def __init__(self, count=40, size=4, fate=lambda units: (1, None), stall=lambda waited: Stall.RUNNING):
        self.count, self.size, self.fate, self.stalled = count, size, fate, stall
        self.now, self.tries, self.pulled, self.costs = 0.0, [], [], {}
        self.pool = Pool(self, self, lambda: self.now)

    def units(self):
        return [unit for units in self.pool for unit in units]

    def stop(self, start, done, room):
        return min(self.count, start + self.size)

    def task(self, start, stop):
        return range(start, stop)

    def files(self, start, stop):
        return [f"file{unit}" for unit in range(start, stop)]

    def cost(self, start):
        return self.costs.get(start, 1)

    def room(self):
        return Room(2, 3, 1000)

    def submit(self, task, urgent=False):
        units = task if isinstance(task, range) else None
        seconds, crash = self.fate(units)
        self.tries.append(Try(units, self.now + seconds, crash, urgent))
        return self.tries[-1]

    def finished(self, handles, timeout):
        first = min(handles, key=lambda handle: handle.ends)
        self.now = max(self.now, min(first.ends, self.now + timeout))
        return first if first.ends <= self.now else None

    def count_finished(self, handles):
        return sum(handle.ends <= self.now for handle in handles)

    def result(self, handle):
        handle.open = False
        if handle.crash:
            raise handle.crash
        return handle.units, 1.0

    def pull(self, handle):
        self.pulled.append(handle)

    def cancel(self, handle, force=False):
        handle.open = False

    def close(self):
        pass


def test_results_come_in_order_with_a_bounded_number_in_flight_and_the_next_one_pulled():
    rng = random.Random(0)
    fake, seen = Fake(fate=lambda units: (rng.uniform(0, 5), None)), []
    for units in fake.pool:
        seen += units
        flying = [each for each in fake.tries if each.open]
        assert len(flying) == min(2, (40 - len(seen)) // 4) and all(each in fake.pulled for each in flying[:1])
    assert seen == list(range(40)) and len(fake.tries) == 10 and fake.pool.recoveries == 0


def test_closing_cancels_what_is_in_flight():
    fake = Fake()
    next(fake.pool)
    fake.pool.close()
    assert len(fake.tries) == 3 and not any(each.open for each in fake.tries)


@pytest.mark.parametrize("seed", range(20))
def test_random_kills_lose_nothing_repeat_nothing_and_blame_no_file(seed):
    rng = random.Random(seed)
    fake = Fake(200, fate=lambda units: (1, Crash("killed", True) if rng.random() < 0.2 else None))
    assert fake.units() == list(range(200)) and fake.pool.recoveries > 2


def test_a_unit_that_always_crashes_is_found_and_named_after_those_before_it():
    fake, seen = Fake(400, 100, lambda units: (1, Crash("segfault", True) if 137 in (units or ()) else None)), []
    with pytest.raises(LoaderError, match="keeps failing on file137. Look.*segfault"):
        for units in fake.pool:
            seen += units
    assert seen == list(range(137))


@pytest.mark.parametrize("suspect", [True, False])
def test_when_idle_tasks_die_too_or_nodes_are_lost_no_file_is_blamed(suspect):
    with pytest.raises(LoaderError, match="whatever they read") as caught:
        Fake(fate=lambda units: (1, Crash("gone", suspect))).units()
    assert "file" not in str(caught.value)


@pytest.mark.parametrize("hung", [0, 12, 36])
def test_a_hung_task_is_named_and_tried_again_ahead_of_the_queue(hung):
    fake = Fake()
    fake.fate = lambda units: (math.inf if units[0] == hung and fake.now < 15 else 1, None)
    with pytest.warns(UserWarning, match=f"late, reading file{hung}, .*tried again"):
        assert fake.units() == list(range(40))
    assert [each.units[0] for each in fake.tries if each.urgent] == [hung] and fake.now < 60
    assert not any(each.open for each in fake.tries)


def test_tasks_that_are_all_slow_or_known_to_be_large_are_not_late():
    slow = Fake(fate=lambda units: (100 - units[0] % 8, None))
    large = Fake(fate=lambda units: (500 if units[0] == 12 else 1, None))
    large.costs[12] = 50
    assert slow.units() == large.units() == list(range(40)) and len(slow.tries) == len(large.tries) == 10


def test_tasks_that_wait_for_a_node_are_not_late():
    fake = Fake(4, fate=lambda units: (5000, None), stall=lambda waited: Stall.BLOCKED)
    assert fake.units() == [0, 1, 2, 3] and len(fake.tries) == 1


def test_starved_tasks_are_submitted_again_and_finished_ones_are_not():
    fake = Fake(12, stall=lambda waited: Stall.RESUBMIT if waited == 3 else Stall.RUNNING)
    fake.fate = lambda units: (1 if fake.now or units[0] == 4 else math.inf, None)
    assert fake.units() == list(range(12)) and [each.units[0] for each in fake.tries] == [0, 4, 8, 0, 8]


def paced(step_seconds, step_bytes, room, steps=100_000, taken=60, least_seconds=0):
    """The sizes of the tasks that were taken, and the most steps that were in flight."""
    pacer = Pacer(None, Schedule(steps, 0, 1, False, False, Position(0, 0), steps), Aim(0.5, 1000, least_seconds))
    flights, sizes, done, most = [], [], 0, 0
    while len(sizes) < taken and done < steps:
        start = flights[-1] if flights else done
        while len(flights) < room.tasks and (stop := pacer.stop(start, done, room)) > start:
            flights.append(start := stop)
        most = max(most, start - done)
        sizes.append(count := flights.pop(0) - done)
        done += count
        stack = Stack({"x": Column.of(np.empty(count * step_bytes, np.uint8))}, np.ones(count))
        pacer.measure(Block([stack], np.zeros(count), np.zeros((count, 2)), seconds=count * step_seconds))
    return sizes, most, start


def test_tasks_start_at_one_step_and_grow_to_the_aim_in_seconds_or_bytes():
    for seconds, size, aim in ((0.01, 1, 50), (0.0001, 99, 10), (3, 1, 1)):
        sizes = paced(seconds, size, Room(2, 6, 10**9))[0]
        assert sizes[0] == 1 and max(sizes) <= aim and min(sizes[20:]) >= aim - 1


def test_on_several_nodes_tasks_take_a_second_but_make_no_more_bytes():
    for seconds, size, steps in ((0.3, 1, 3), (0.0001, 99, 10)):
        assert set(paced(seconds, size, Room(2, 6, 10**9, nodes=4))[0][20:]) == {steps}


def test_a_task_that_would_be_too_short_makes_up_to_twice_the_bytes():
    for seconds, aim in ((0.01, 10), (0.0025, 16), (0.0001, 20)):
        sizes = paced(seconds, 99, Room(2, 6, 10**9), least_seconds=0.04)[0]
        assert max(sizes) <= aim and min(sizes[20:]) >= aim - 1
    assert paced(0.0001, 99, Room(8, 24, 3000), least_seconds=0.04)[1] <= 30


def test_what_is_in_flight_fits_the_room_but_a_huge_step_still_moves():
    assert paced(0.0001, 99, Room(8, 24, 3000))[1] <= 30
    assert paced(0.0001, 9999, Room(8, 24, 3000))[0] == [1] * 60


def test_a_single_epoch_reaches_at_most_a_tenth_into_the_next():
    assert 200 < paced(0.001, 1, Room(8, 24, 10**9), steps=200, taken=1000)[2] <= 220


def test_tasks_that_wait_for_the_network_ask_for_a_share_of_a_cpu():
    pacer, shares = Pacer(None, Schedule(100, 0, 1, False, False, Position(0, 0), 100), Aim(0.5, 1000)), []
    for idle in (0, 0.5, 0.9, 0.6, 0.1):
        for _ in range(40):
            pacer.measure(Block([], np.zeros(1), np.zeros((1, 2)), seconds=1, traffic=Traffic(1, 1, idle)))
        shares.append(pacer.cpu_share)
    assert shares == [1, 0.5, 0.25, 0.25, 1]


@pytest.mark.parametrize("seconds", [180, 1000])
def test_an_outage_is_told_each_minute_and_waited_for_as_long_as_the_patience_lasts(seconds, monkeypatch):
    monkeypatch.setattr(Wait, "_told_at", -math.inf)
    fake = Fake(fate=lambda units: (6, Outage("No answer.", 900)) if 1 < fake.now < seconds else (1, None))
    with pytest.warns(UserWarning, match="Waiting for storage") as caught:
        if seconds < 900:
            assert fake.units() == list(range(40))
        else:
            with pytest.raises(LoaderError, match="No answer. The server has been away for 90. s"):
                fake.units()
    assert len(caught) == min(seconds, 900) // 60
