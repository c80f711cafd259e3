"""The Ray engine on the embedded cluster."""

import contextlib
import ctypes
import functools
import importlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import ray

import raydata_loaders as rl
from raydata_loaders.batches.maker import BlockMaker
from raydata_loaders.index.scanner import PartWriter
from raydata_loaders.kinds.images.scan import FolderScanner
from raydata_loaders.runtime import pacer, pool
from raydata_loaders.runtime.need import Need
from raydata_loaders.runtime.ray import capacity, internals
from tests import inputs, processes
from tests.streams import assert_same, assert_stream, run_ranks

pytestmark = pytest.mark.usefixtures("ray_cluster")


def take(batches, count):
    return list(itertools.islice(batches, count))


@pytest.fixture
def loader(tmp_path):
    return rl.byte_loader(inputs.byte_files(tmp_path / "data", [16 * 3000]), 16, 8, engine="inline").with_options(
        engine="ray"
    )


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr(pacer, "ON_RAY", pacer.Aim(0.5, 2000))


@pytest.fixture
def greedy(monkeypatch):
    """As for a trainer that needs all of the cluster."""
    monkeypatch.setattr(Need, "tasks", lambda self: 1e6)


def slowed(loader):
    return loader.map_batches(lambda batch: time.sleep(0.01) or batch)


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_scan_stream_and_store_are_made_elsewhere_and_equal_the_inline_ones(recipe, tmp_path, monkeypatch):
    make, load = inputs.RECIPES[recipe]
    inline = load(make(tmp_path / "raw"), engine="inline", cache_dir=tmp_path / "other")
    expected = [list(inline) for _ in range(3)]
    rl.prepare(inline, tmp_path / "b", shard_bytes=600)
    # From here on, this process can neither scan, nor make a batch, nor encode a shard.
    if recipe == "images":  # Their classes follow from the listing, so this process does write those.
        monkeypatch.setattr(FolderScanner, "scan", None)
    else:
        monkeypatch.delattr(PartWriter, "flush")
    monkeypatch.delattr(BlockMaker, "make")
    monkeypatch.delattr("raydata_loaders.index.store.checked_shards.encode")
    on_ray = load(tmp_path / "raw")
    for epoch in expected:
        assert_same(on_ray, epoch)
    assert on_ray.state_dict() == inline.state_dict() and on_ray.stats()["recoveries"] == 0
    rl.prepare(on_ray, tmp_path / "a", shard_bytes=600)
    assert (tmp_path / "a" / "manifest.json").read_text() == (tmp_path / "b" / "manifest.json").read_text()


def test_ranks_resume_on_another_world_size(loader, small_tasks):
    mapped = loader.map_batches(lambda batch, rng: {**batch, "noise": rng.random(len(batch["id"]))}, random=True)
    expected = list(mapped.with_options(engine="inline"))
    state = {**mapped.state_dict(), "batches": 100}
    assert_stream(run_ranks(mapped, 2, state)[0], expected[100:])


def test_more_ranks_than_cpus_get_the_same_stream(loader, small_tasks):
    world_size = int(ray.cluster_resources()["CPU"]) + 1
    assert_stream(run_ranks(loader, world_size)[0], loader.with_options(engine="inline"))


def logged(loader, log):
    def note(batch):
        with open(log, "a") as file:
            print(*batch["id"], file=file)
        return batch

    return loader.map_batches(note)


def test_what_was_prefetched_serves_the_next_epoch(loader, small_tasks, tmp_path):
    noted = logged(loader, tmp_path / "log")
    assert_same([*noted, *noted], [*(inline := loader.with_options(engine="inline")), *inline])
    made = (tmp_path / "log").read_text().splitlines()
    assert len(made) == len(set(made)) > 2 * len(loader)


def test_prefetch_bounds_the_work_ahead_of_a_paused_trainer(loader, small_tasks, greedy, tmp_path):
    steps_in_a_task, cpus = 2, ray.cluster_resources()["CPU"]
    for prefetch in (0, 3):
        log, tasks = tmp_path / str(prefetch), cpus * (1 + prefetch)
        batches = iter(logged(loader.with_options(prefetch=prefetch), log))
        take(batches, 200)

        def ahead(log=log):
            return (len(log.read_text().splitlines()) - 200) / steps_in_a_task

        processes.until(lambda tasks=tasks: ahead() >= tasks - 1, 20)
        time.sleep(0.5)
        assert ahead() <= tasks + 1


def test_the_trainers_process_runs_no_transform_and_no_thread_of_ours(loader, small_tasks):
    before = set(threading.enumerate())
    for batch in loader.map_batches(lambda batch: {"pid": np.full(len(batch["id"]), os.getpid())}):
        assert batch["pid"][0] != os.getpid() and set(threading.enumerate()) <= before


def test_a_large_loader_is_put_once_and_unpickled_once_in_each_worker_whatever_the_ranks(loader, tmp_path):
    class Heavy:
        def __init__(self):
            self.table, self.log = np.arange(500_000), str(tmp_path / "log")

        def __setstate__(self, state):
            vars(self).update(state)
            with open(self.log, "a") as log:
                print(os.getpid(), file=log)

        def __call__(self, batch):
            return {"worker": np.full(len(batch["id"]), os.getpid())}

    class Rank:
        def __init__(self, loader, rank):
            self.batches, self.puts, put = loader.iter_torch_batches(rank=rank, world_size=3), [], ray.put
            ray.put = lambda value: self.puts.append(1) or put(value)

        def workers(self, steps):
            return {int(batch["worker"][0]) for batch in itertools.islice(self.batches, steps)}, len(self.puts)

    heavy = loader.map_batches(Heavy())
    ranks = [ray.remote(num_cpus=0)(Rank).remote(heavy, rank) for rank in range(3)]
    workers, puts = zip(*ray.get([rank.workers.remote(40) for rank in ranks]), strict=True)
    unpickled = list(map(int, (tmp_path / "log").read_text().split()))
    assert sum(puts) == 1 and all(unpickled.count(pid) == 1 for pid in set().union(*workers))
    ray.kill(ranks.pop(puts.index(1)))  # The others go on without the rank that put it.
    assert all(found for found, _ in ray.get([rank.workers.remote(None) for rank in ranks]))


def test_a_function_that_was_changed_between_iterations_is_sent_again(loader):
    class Scale:
        factor = 1

        def __call__(self, batch):
            return {"x": batch["id"] * self.factor}

    scaled = loader.map_batches(scale := Scale())
    for scale.factor in (2, 3):
        batch = next(iter(scaled))
        assert (batch["x"] == batch["id"] * scale.factor).all()


@pytest.mark.parametrize("name", ["my_own_source", "chess"])
def test_tasks_import_from_the_folders_that_the_program_put_on_its_path(name, tmp_path, monkeypatch):
    code = """class Lines:
    def scan(self, file):
        return len(file.readlines())

    def read(self, file, rows, draws):
        return {"square": rows**2}
"""
    monkeypatch.syspath_prepend(inputs.write(tmp_path / "lib" / f"{name}.py", code).parent)
    monkeypatch.delitem(sys.modules, name, raising=False)
    source = importlib.import_module(name).Lines()
    loader = rl.Loader(source, inputs.write(tmp_path / "a.txt", "a\nb\nc\n"), 3, shuffle=False)
    assert next(iter(loader))["square"].tolist() == [0, 1, 4]
    del sys.modules[name]


def test_an_error_in_a_task_arrives_with_its_own_type_after_the_good_batches(loader, tmp_path):
    class Awkward(KeyError):
        def __init__(self, one, two):
            super().__init__(one + two)
            self.two = two

    fatal = int(loader.batch(30)["id"][0])

    def fail(batch):
        if fatal in batch["id"]:
            raise Awkward("no ", "way")
        return batch

    seen = []
    with pytest.raises(Awkward, match="no way") as caught:
        seen.extend(loader.map_batches(fail))
    assert len(seen) == 30 and caught.value.two == "way" and "in fail" in str(caught.value.__cause__)
    inputs.write(tmp_path / "bad" / "data_1.pt", "junk")
    with pytest.raises(rl.LoaderError, match="data_1.pt"):
        rl.chess_loader(tmp_path / "bad", 4)
    inputs.write(tmp_path / "data" / "part0" / "f0.txt", "changed")
    with pytest.raises(rl.LoaderError, match="f0.txt: the file changed"):
        list(loader)


def test_random_kills_of_data_workers_leave_the_stream_unchanged(loader, small_tasks):
    rng, kills, enough = random.Random(0), [], 8

    def kill():
        while len(kills) < enough:
            time.sleep(rng.uniform(0, 0.3))
            with contextlib.suppress(psutil.Error, IndexError):
                kills.append(rng.choice(processes.titled("ray::load_data")).kill())

    (killer := threading.Thread(target=kill, daemon=True)).start()
    slow = slowed(loader)
    expected = loader.with_options(engine="inline").iter_torch_batches(repeat=True)
    for batch in slow.iter_torch_batches(repeat=True):
        assert_same([batch], [next(expected)])
        if not killer.is_alive() and slow.stats()["recoveries"] >= enough // 2:
            break


def test_a_stopped_worker_is_named_and_its_task_is_tried_again(loader, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_LATE_SECONDS", 2)
    monkeypatch.setattr(pool, "_LATE_FACTOR", 1)
    fatal, flag = int(loader.batch(60)["id"][0]), tmp_path / "stopped"

    def stop_once(batch):
        if fatal in batch["id"] and not flag.exists():
            flag.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        return batch

    try:
        with pytest.warns(UserWarning, match="late, reading .*f0.txt. It is tried again"):
            assert_same(loader.map_batches(stop_once), loader.with_options(engine="inline"))
    finally:
        os.kill(int(flag.read_text()), signal.SIGKILL)


@pytest.mark.filterwarnings("error::UserWarning")
def test_slow_tasks_are_not_taken_for_a_lack_of_cpus_even_if_they_hold_the_gil(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "_STARVED_SECONDS", 0)
    loader = rl.byte_loader(inputs.byte_files(tmp_path / "raw", [32]), 16, 1, shuffle=False)
    cpus = ray.cluster_resources()["CPU"]
    slow = loader.with_options(ray_remote_args={"num_cpus": cpus}).map_batches(
        lambda b: ctypes.PyDLL(None).sleep(3) or b
    )
    assert_same([next(iter(logged(slow, tmp_path / "log")))], [loader.batch(0)])
    assert (tmp_path / "log").read_text() == "0\n"


def test_a_forked_child_gets_the_same_stream_and_leaves_the_parent_its_own(loader):
    expected = list(loader.with_options(engine="inline").iter_torch_batches(epoch=1))
    list(loader)  # Blocks of the next epoch are now in flight.
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_same(loader, expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert_same(loader, expected)


def test_a_forked_child_and_its_parent_both_finish_an_open_iteration(loader):
    expected, batches = list(loader.with_options(engine="inline")), iter(loader)
    take(batches, 50)
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_same(batches, expected[50:]))
    child.start()
    assert_same(batches, expected[50:])
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_loader_works_in_a_tune_trial(loader, tmp_path):
    from ray import tune

    tuner = tune.Tuner(
        lambda _: tune.report({"steps": sum(1 for _ in loader)}), run_config=tune.RunConfig(storage_path=str(tmp_path))
    )
    assert tuner.fit()[0].metrics["steps"] == 375


def test_a_task_that_always_crashes_ends_in_an_error_that_names_its_files(tmp_path):
    loader = rl.byte_loader(inputs.byte_files(tmp_path, [32] * 12), 16, 2, shuffle=False)
    crashing = loader.map_batches(lambda batch: os._exit(1) if 10 in batch["id"] else batch)
    seen = []
    with pytest.raises(rl.LoaderError, match=f"keeps failing on {loader.locate(10)['file']}. Look"):
        seen.extend(crashing)
    assert len(seen) == 5


@pytest.mark.parametrize("holder", ["placement group", "actor", "task"])
def test_with_every_cpu_held_tasks_fall_back_and_say_so(holder, loader, tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "_STARVED_SECONDS", 1)
    cpus = ray.cluster_resources()["CPU"]
    if holder == "actor":
        held = ray.remote(num_cpus=cpus)(type("Holder", (), {"ready": lambda self: None})).remote()
        ray.get(held.ready.remote())
        end = functools.partial(ray.kill, held)
    elif holder == "task":
        monkeypatch.setattr(pool.Pool, "_patience", lambda *_: 2)
        began = tmp_path / "began"
        held = ray.remote(num_cpus=cpus)(lambda: began.touch() or time.sleep(1000)).remote()
        processes.until(began.exists)
        end = functools.partial(ray.cancel, held, force=True)
    else:
        held = ray.util.placement_group([{"CPU": cpus}])
        ray.get(held.ready())
        end = functools.partial(ray.util.remove_placement_group, held)
    try:
        with pytest.warns(
            UserWarning, match=f"No CPU is free.* as {'other tasks' if holder == 'task' else 'trainers'}"
        ):
            assert_same(loader, loader.with_options(engine="inline"))
    finally:
        end()


def test_a_stage_whose_resources_the_embedded_ray_lacks_is_an_error(loader):
    with pytest.raises(rl.LoaderError, match="Each actor of <lambda> needs 2 card, which no node has"):
        list(loader.map_batches(lambda batch: batch, resources={"card": 2}))


def until_each_cpu_has_left(marks):
    """Ray can miss the cancellation of a task that is just starting, so let none be."""
    processes.until(lambda: len(list(marks.parent.glob(f"{marks.name}*"))) >= ray.cluster_resources()["CPU"])


@pytest.mark.parametrize("ending", ["break", "exception"])
def test_an_iteration_that_ends_stops_its_running_tasks(ending, loader, small_tasks, greedy, tmp_path):
    first, began = int(loader.batch(0)["id"][0]), tmp_path / "began"

    def endless_after_the_first(batch):
        while first not in batch["id"]:
            open(f"{began}{os.getpid()}", "w").close()
            time.sleep(0.01)
        return batch

    with contextlib.suppress(ZeroDivisionError):
        for _ in loader.map_batches(endless_after_the_first):
            until_each_cpu_has_left(began)
            assert processes.titled("ray::load_data")
            if ending == "break":
                break
            raise ZeroDivisionError
    processes.until(lambda: not processes.titled("ray::load_data"), 20)
    processes.until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 20)


def test_a_task_that_is_cancelled_during_an_import_finishes_that_and_then_stops(loader, small_tasks, greedy, tmp_path):
    first, began, ended = int(loader.batch(0)["id"][0]), tmp_path / "began", tmp_path / "ended"
    code = f"""import os, time
open({str(began)!r} + str(os.getpid()), "w").close()
time.sleep(3)
open({str(ended)!r} + str(os.getpid()), "w").close()
"""
    inputs.write(tmp_path / "modules" / "slow_to_import.py", code)

    def import_and_go_on(batch):
        while first not in batch["id"]:
            sys.path.append(str(tmp_path / "modules"))
            importlib.import_module("slow_to_import")
            time.sleep(0.1)
        return batch

    for _ in loader.map_batches(import_and_go_on):
        until_each_cpu_has_left(began)
        break
    until_each_cpu_has_left(ended)
    processes.until(lambda: not processes.titled("ray::load_data"), 30)


def test_rays_private_api_is_as_we_use_it():
    with internals.without_dashboard() as dashboard, internals.on_loopback() as loopback:
        assert dashboard and loopback and not ray._private.ray_constants.ENABLE_RAY_CLUSTER
    assert internals.without_train_cleaner(lambda: False) or ray.__version__.startswith("2.52.")  # which has none
    assert callable(ray._private.utils.read_ray_address) and callable(ray._private.utils.get_num_cpus)
    with internals.without_uv_upload() as found:
        assert found


def test_without_that_api_the_fallbacks_work(monkeypatch):
    monkeypatch.delattr(ray._private.node.Node, "start_api_server")
    with internals.without_dashboard() as left_out:
        assert not left_out
