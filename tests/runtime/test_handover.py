"""Blocks that reach the trainer with no copy are still the user's own, and leave nothing behind."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import signal
import time
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

import raydata_loaders as rl
from raydata_loaders import buffers
from raydata_loaders.files import segments
from raydata_loaders.runtime import pacer, tensors
from raydata_loaders.runtime.ray import cancellation, handover
from raydata_loaders.runtime.ray.handover import LendingWorkers
from tests import processes

ROWS = np.random.default_rng(0).random((4096, 1024), np.float32)
BATCH_BYTES = 64 * ROWS[0].nbytes

on_linux = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux has segments")


@pytest.fixture
def loader(tmp_path, monkeypatch):
    """Its blocks have three batches."""
    for aim in ("ON_RAY", "INLINE"):
        monkeypatch.setattr(pacer, aim, pacer.Aim(60, 4 * BATCH_BYTES))
    monkeypatch.setattr(tensors._Loan, "_open", weakref.WeakSet())  # Other tests may still hold batches.
    np.savez(tmp_path / "rows.npz", x=ROWS)
    return rl.table_loader(tmp_path / "rows.npz", batch_size=64, engine="inline")


@pytest.fixture
def on_ray(loader, ray_cluster):
    return loader.with_options(engine="ray")


@pytest.fixture(params=["loader", pytest.param("on_ray", marks=[pytest.mark.cluster, pytest.mark.embedded])])
def on_each_engine(request):
    return request.getfixturevalue(request.param)


def mapped_segments(pid="self"):
    """The addresses of each, by its name."""
    with contextlib.suppress(OSError):
        lines = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "memfd:raydata" in line]
        return {line[5]: range(*(int(end, 16) for end in line[0].split("-"))) for line in lines}
    return {}


def in_a_segment(batch):
    return any(batch["x"].data_ptr() in addresses for addresses in mapped_segments().values())


def is_right(batch):
    return np.array_equal(batch["x"].numpy(), ROWS[batch["id"].numpy()])


@on_linux
def test_rows_arrive_in_a_few_segments_that_serve_again_and_end_with_the_iteration(on_ray):
    before, seen = mapped_segments().keys(), set()
    batches = on_ray.iter_torch_batches(repeat=True)
    for batch in itertools.islice(batches, 0, 200, 4):
        assert is_right(batch) and in_a_segment(batch)
        seen |= mapped_segments().keys() - before
    assert len(seen) <= 8 + 3 * ray.cluster_resources()["CPU"]
    batches.close()
    del batch, batches
    assert not seen & mapped_segments().keys()


def test_a_batch_that_is_kept_or_written_to_never_changes_and_changes_no_other(on_each_engine):
    kept, written = [], []
    for step, batch in enumerate(itertools.islice(on_each_engine.iter_torch_batches(repeat=True), 170)):
        assert is_right(batch)
        if step % 37 == 0:
            kept.append({"x": batch["x"][5:7], "id": batch["id"][5:7]})
        elif step % 41 == 0:
            written.append((step, batch["x"].fill_(step).numpy()))
        else:
            batch["x"].fill_(-1)
    assert all(map(is_right, kept)) and all((values == step).all() for step, values in written)


@on_linux
def test_keeping_a_batch_of_every_block_holds_only_a_few_blocks(on_ray):
    kept = list(itertools.islice(on_ray.iter_torch_batches(repeat=True), 0, 100, 5))
    assert all(map(is_right, kept)) and 0 < sum(map(in_a_segment, kept)) <= 8


def test_keeping_a_batch_of_every_inline_block_holds_only_a_few_blocks(loader, monkeypatch):
    monkeypatch.setattr(pacer, "INLINE", pacer.Aim(60, 17 * BATCH_BYTES))
    tracemalloc.start()
    try:
        kept = list(itertools.islice(loader.iter_torch_batches(repeat=True), 0, 1024, 16))
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert all(map(is_right, kept)) and held < 8 * len(kept) * BATCH_BYTES


def test_a_function_that_keeps_its_arrays_and_writes_to_them_later_spoils_nothing(on_ray):
    earlier = []

    def keep(batch):
        for values, first in earlier:
            assert values[0, 0] == first
            values[1:] = -1
        earlier.append((batch["x"], batch["x"][0, 0]))
        return batch

    assert all(map(is_right, list(on_ray.map_batches(keep))))


@on_linux
def test_after_a_fork_parent_and_child_each_have_their_own_copy_of_a_batch(on_ray):
    batches, context = on_ray.iter_torch_batches(repeat=True), multiprocessing.get_context("fork")
    childs, parents = next(batches), next(batches)
    assert in_a_segment(childs) and in_a_segment(parents)
    moved_on = context.Event()

    def in_child():
        parents["x"].numpy()[:] = -1
        assert moved_on.wait(60) and is_right(childs)

    child = context.Process(target=in_child)
    child.start()
    childs["x"].numpy()[:] = -2
    childs = None
    assert all(map(is_right, itertools.islice(batches, 50)))
    moved_on.set()
    child.join(60)
    child.kill()
    assert child.exitcode == 0 and is_right(parents)


def filling(value, size=1 << 20):
    def task(shared):
        out = buffers.empty([size], np.uint8)
        out[:] = value
        return out

    return task


def result_of(workers, task):
    return workers.result(workers.submit(task))[0]


def test_a_cancelled_task_that_goes_on_writing_spoils_no_later_block(ray_cluster, tmp_path):
    def stubborn(shared):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        out = buffers.empty([1 << 20], np.uint8)
        (tmp_path / "began").touch()
        while not (tmp_path / "go").exists():
            with contextlib.suppress(KeyboardInterrupt):
                time.sleep(0.01)
        out[:] = 9
        (tmp_path / "wrote").touch()

    with contextlib.closing(LendingWorkers(None, {}, 1, 2)) as workers:
        handle = workers.submit(stubborn, urgent=True)
        processes.until((tmp_path / "began").exists)
        workers.cancel(handle)
        later = result_of(workers, filling(1))
        (tmp_path / "go").touch()
        processes.until((tmp_path / "wrote").exists)
    assert (later == 1).all()


def test_after_short_tasks_those_in_flight_end_by_themselves(ray_cluster, monkeypatch):
    monkeypatch.setattr(handover, "_SHORT_SECONDS", 60)
    monkeypatch.setattr(cancellation, "_GRACE_SECONDS", 60)
    with contextlib.closing(LendingWorkers(None, {}, 1, 2)) as workers:
        result_of(workers, filling(1))
        handle = workers.submit(lambda shared: time.sleep(0.2))
        workers.cancel(handle)
        assert ray.get(handle.ref, timeout=0)


def test_after_longer_tasks_the_queued_ones_are_cancelled_and_the_running_ones_end(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(handover, "_SHORT_SECONDS", 0)
    monkeypatch.setattr(handover, "_LONG_SECONDS", 60)
    monkeypatch.setattr(cancellation, "_GRACE_SECONDS", 60)
    go = tmp_path / "go"

    def until_told(shared):
        while not go.exists():
            time.sleep(0.01)

    with contextlib.closing(LendingWorkers(None, {}, 1, 2)) as workers:
        result_of(workers, filling(1))
        *running, queued = [workers.submit(until_told) for _ in range(workers.room().parallel + 1)]
        workers.cancel(queued)
        with pytest.raises(ray.exceptions.TaskCancelledError):
            ray.get(queued.ref, timeout=60)
        go.touch()
        for handle in reversed(running):
            workers.cancel(handle)
            assert ray.get(handle.ref, timeout=0)


def test_what_does_not_fit_in_a_segment_goes_through_the_object_store(ray_cluster):
    def task(shared):
        return filling(1)(shared), np.full(segments.SEGMENT_BYTES, 2, np.uint8), np.full(1 << 20, 3, np.uint8)

    with contextlib.closing(LendingWorkers(None, {}, 1, 2)) as workers:
        arrays = result_of(workers, task)
    assert [(values.min(), values.max()) for values in arrays] == [(1, 1), (2, 2), (3, 3)]
    assert not arrays[1].flags.writeable


@on_linux
@pytest.mark.parametrize("lacking", ["the system call", "a file descriptor", "access to the trainer"])
def test_rows_go_through_the_object_store_where_segments_do_not_work(lacking, on_ray, monkeypatch, tmp_path):
    def refuse(name):
        raise OSError(errno.EMFILE, "Too many open files")

    (other := tmp_path / "other").write_bytes(b"mine")
    (tmp_path / "link").symlink_to(other)
    if lacking == "the system call":
        monkeypatch.delattr(os, "memfd_create")
    elif lacking == "a file descriptor":
        monkeypatch.setattr(os, "memfd_create", refuse)
    else:  # as in another container, where that process and descriptor are others
        made = segments.Segment.__init__

        def elsewhere(segment):
            made(segment)
            segment.ticket = segment.ticket._replace(link=str(tmp_path / "link"))

        monkeypatch.setattr(segments.Segment, "__init__", elsewhere)
    assert all(is_right(batch) and not in_a_segment(batch) for batch in on_ray)
    assert other.read_bytes() == b"mine"


@on_linux
def test_a_trainer_that_is_killed_leaves_no_segment_in_any_process(on_ray):
    @ray.remote(num_cpus=0)
    class Trainer:
        def start(self, loader):
            self.batches = iter(loader)
            self.kept = list(itertools.islice(self.batches, 20))
            return os.getpid()

    def holders():
        return [each for each in psutil.Process().children(recursive=True) if names & mapped_segments(each.pid).keys()]

    trainer = Trainer.remote()
    pid = ray.get(trainer.start.remote(on_ray))
    names = mapped_segments(pid).keys()
    assert len(holders()) > 1
    os.kill(pid, signal.SIGKILL)
    processes.until(lambda: not holders())
