"""Ray aborts a process that cancels a task as its reply comes in, so such tasks are left to end."""

import contextlib
import time

import pytest
import ray

from raydata_loaders.runtime.pool import StandBy
from raydata_loaders.runtime.ray import cancellation
from raydata_loaders.runtime.ray.handover import LendingWorkers
from raydata_loaders.runtime.ray.workers import RayWorkers


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("kind", [RayWorkers, LendingWorkers])
def test_a_task_whose_result_shows_is_not_cancelled(kind, force, ray_cluster, monkeypatch):
    cancelled = []
    monkeypatch.setattr(ray, "cancel", lambda ref, **_: cancelled.append(ref))
    with contextlib.closing(kind(None, {}, 1, 2)) as workers:
        handle = workers.submit(StandBy(0))
        assert workers.finished([handle], 60) is handle
        workers.cancel(handle, force)
    assert handle.ref not in cancelled


def test_a_task_that_ends_within_the_grace_keeps_its_result(ray_cluster, monkeypatch):
    monkeypatch.setattr(cancellation, "_GRACE_SECONDS", 60)
    with contextlib.closing(RayWorkers(None, {}, 1, 2)) as workers:
        handle = workers.submit(lambda shared: time.sleep(0.2) or 7)
        workers.cancel(handle)
        assert workers.result(handle)[0] == 7
