"""Model stages in pools of actors, on a cluster of one node."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import time
import warnings

import numpy as np
import psutil
import pytest
import ray
import torch
from ray import cloudpickle
from ray.data import ActorPoolStrategy

import raydata_loaders as rl
from raydata_loaders.runtime import pool
from raydata_loaders.runtime.ray import lease
from tests import inputs, processes
from tests.streams import assert_same, assert_stream, run_ranks

pytestmark = pytest.mark.cluster
CPUS = 4
ONE = ActorPoolStrategy(size=1)


@pytest.fixture(scope="module", autouse=True)
def address():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": CPUS, "resources": {"card": 1}, "object_store_memory": 200 << 20, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=node)
    try:
        ray.init(cluster.address)
        yield cluster.address
    finally:
        ray.shutdown()
        cluster.shutdown()


def actors():
    return processes.alive(processes.titled("ray::ModelStage"))


def until_no_pool():
    gc.collect()
    processes.until(lambda: not actors() and not processes.titled("ray::PoolKeeper"), 60)


@pytest.fixture(autouse=True)
def no_pool_is_left_over():
    until_no_pool()


@pytest.fixture
def base(tmp_path):
    return rl.byte_loader(inputs.byte_files(tmp_path / "data", [16 * 803]), 16, 8, engine="inline").with_options(
        engine="ray"
    )


@pytest.fixture
def log(tmp_path):
    return tmp_path / "constructed"


@pytest.fixture
def model(log):
    """A class that goes by value, as one in a user's script does. Each instance notes its process."""

    class Model:
        def __init__(self, factor=2, seconds=0):
            self.factor, self.seconds, self.weight = factor, seconds, np.random.random()
            with open(log, "a") as file:
                print(os.getpid(), file=file)

        def __call__(self, batch):
            time.sleep(self.seconds)
            return {"scaled": batch["id"] * self.factor, "noise": np.random.random(len(batch["id"])) * self.weight}

    return Model


def pids(log):
    """Of the instances outside this process."""
    return [pid for pid in map(int, log.read_text().split()) if pid != os.getpid()] if log.exists() else []


def take(batches, count):
    return list(itertools.islice(batches, count))


def inline(loader):
    return loader.with_options(engine="inline")


def mark(name):
    return lambda batch: {**batch, name: np.full(len(batch["id"]), os.getpid())}


def test_tasks_read_and_each_stage_runs_in_its_own_actors_with_their_resources(base, model, log):
    def held(batch):
        resources = ray.get_runtime_context().get_assigned_resources()
        return {**batch, "card": np.full(len(batch["id"]), resources["card"])}

    class Second:
        def __call__(self, batch):
            return mark("second")(batch)

    staged = base.map_batches(mark("task")).map_batches(held, resources={"card": 0.5}, compute=ONE)
    staged = staged.map_batches(mark("first")).map_batches(Second, compute=ONE)
    batches = list(staged)
    task, first, second = ({int(batch[name][0]) for batch in batches} for name in ("task", "first", "second"))
    assert len(first) == len(second) == 1 and first | second == {each.pid for each in actors()}
    assert len(task | first | second | {os.getpid()}) == len(task) + 3
    assert {float(batch["card"][0]) for batch in batches} == {0.5}
    assert [batch["id"].tolist() for batch in batches] == [batch["id"].tolist() for batch in inline(base)]


def test_one_pool_serves_all_epochs_ranks_and_derived_loaders_and_ends_with_the_last(base, model, log):
    staged = base.map_batches(model, fn_constructor_args=(3,), resources={"card": 1}, batch_size=3)
    reference = inline(staged)
    assert_same([*staged, *staged], [*reference, *reference])
    assert all((batch["scaled"] == 3 * batch["id"]).all() for batch in take(staged, 5))  # It ends in a `break`.
    assert_stream(run_ranks(staged, 3, epoch=0)[0], reference.iter_torch_batches(epoch=0))
    again = base.map_batches(model, fn_constructor_args=(3,), resources={"card": 1})
    others = [
        staged.split([0.5, 0.5])[1],
        staged.with_options(batch_size=5, seed=4),
        again.map_batches(lambda batch: batch),
    ]
    for other in [*others, pickle.loads(cloudpickle.dumps(staged.with_options()))]:
        assert_same(other, inline(other))
    stats = staged.stats()
    assert len(pids(log)) == 1 and stats["recoveries"] == 0 and stats["samples_delivered"] == 2 * base.num_samples + 40
    del staged, reference, other, again
    assert_same(take(others[0], 3), take(inline(others[0]).iter_torch_batches(epoch=1), 3))
    assert len(pids(log)) == 1
    del others
    until_no_pool()


def test_other_arguments_get_another_pool_and_a_changed_object_is_sent_again(base, model):
    loaders = {factor: base.map_batches(model, fn_constructor_args=(factor,), compute=ONE) for factor in (2, 3)}
    for factor, loader in loaders.items():
        batch = next(iter(loader))
        assert (batch["scaled"] == factor * batch["id"]).all()
    assert len(actors()) == 2
    del loaders, loader
    instance = model()
    staged = base.map_batches(instance, resources={"card": 1})
    for instance.factor in (5, 7):
        assert all((batch["scaled"] == instance.factor * batch["id"]).all() for batch in staged)


def test_the_model_goes_once_to_each_actor_and_the_reader_never(tmp_path, log):
    class Noted:
        def __init__(self, name):
            self.name = name

        def __setstate__(self, state):
            vars(self).update(state)
            with open(log, "a") as file:
                print(self.name, os.getpid(), file=file)

        def __call__(self, batch):
            return batch

    loader = rl.byte_loader(inputs.byte_files(tmp_path / "data"), 16, 2).map_batches(Noted("reader"))
    staged = loader.map_batches(Noted("model"), compute=ONE)
    assert_same([*staged, *staged.with_options(seed=0)], 2 * list(inline(loader)))
    (actor,) = actors()
    lines = log.read_text().splitlines()
    assert [line for line in lines if "model" in line or line.endswith(f" {actor.pid}")] == [f"model {actor.pid}"]


@pytest.mark.parametrize("victim", ["ray::ModelStage", "ray::PoolKeeper", "ray::load_data"])
def test_a_kill_changes_no_batch(victim, base, model):
    staged = base.map_batches(lambda batch: time.sleep(0.01) or batch).map_batches(
        model, fn_constructor_args=(2, 0.01), compute=ONE
    )
    expected = inline(base.map_batches(lambda batch: batch).map_batches(model)).iter_torch_batches(repeat=True)
    steps_left = 150
    for step, batch in enumerate(staged.iter_torch_batches(repeat=True)):
        assert_same([batch], [next(expected)])
        if staged.stats()["recoveries"] >= 2:
            steps_left -= 1
        elif step % 40 == 5:
            for process in processes.titled(victim):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        if not steps_left:
            break
    assert len(actors()) == 1


def test_a_stopped_actor_is_replaced(base, model, log, monkeypatch):
    staged = base.map_batches(model, compute=ONE)
    batches = iter(staged)
    first = take(batches, 1)
    monkeypatch.setattr(pool.Pool, "_patience", lambda *_: 3)
    os.kill(pids(log)[0], signal.SIGSTOP)
    with pytest.warns(UserWarning, match="late"):
        assert_same([*first, *batches], inline(staged))
    assert len(pids(log)) == 2
    processes.until(lambda: len(actors()) == 1)


@pytest.mark.parametrize("where", ["task", "stage", "after"])
def test_the_batches_before_a_failing_one_come_first_even_if_the_stage_writes_to_them(where, base):
    fatal = int(base.batch(70)["id"][0])

    def fail(place, batch):
        if place == where and fatal in batch["id"]:
            raise KeyError("no way")
        return batch

    class Double:
        def __call__(self, batch):
            batch["twice"] *= 2
            return fail("stage", batch)

    staged = base.map_batches(lambda batch: fail("task", {**batch, "twice": batch["id"] + 0.0}))
    staged = staged.map_batches(Double).map_batches(lambda batch: fail("after", batch))
    for loader in (staged, inline(staged)):
        seen = []
        with pytest.raises(KeyError, match=f"raised KeyError for the ids {fatal}, "):
            seen.extend(loader)
        assert len(seen) == 70 and all((batch["twice"] == 2 * batch["id"]).all() for batch in seen)


def test_a_batch_that_kills_every_actor_ends_in_an_error(tmp_path):
    loader = rl.byte_loader(inputs.byte_files(tmp_path, [32] * 2), 16, 2, shuffle=False)
    crashing = loader.map_batches(lambda batch: os._exit(1) if 2 in batch["id"] else batch, compute=ONE)
    seen = []
    with pytest.raises(rl.LoaderError, match=f"keeps failing on {loader.locate(2)['file']}.*actor of <lambda> died"):
        seen.extend(crashing)
    assert len(seen) == 1


@pytest.mark.parametrize("crashes", [False, True])
def test_a_constructor_that_fails_is_an_error_and_no_loop(crashes, base, model, log, tmp_path):
    class Broken(model):
        def __init__(self):
            super().__init__()
            if not (tmp_path / "weights").exists():
                os._exit(1) if crashes else open(tmp_path / "weights").close()

    staged = base.map_batches(Broken, compute=ONE)
    kind, message = (rl.LoaderError, "Broken cannot start") if crashes else (FileNotFoundError, r"Broken\(\) raised")
    with pytest.raises(kind, match=message):
        list(staged)
    processes.until(lambda: not actors())
    assert len(pids(log)) == (3 if crashes else 1)
    (tmp_path / "weights").touch()
    assert_same(staged, inline(staged))


RANK = """
    import os, sys, time, numpy as np, torch, raydata_loaders as rl
    from ray.data import ActorPoolStrategy

    class Model:
        def __init__(self, layer, names):
            self.layer = layer

        def __call__(self, batch):
            return {"pid": np.full(len(batch["id"]), os.getpid())}

    torch.manual_seed(0)
    arguments = torch.nn.Linear(2, 2), {"a", "set", "of", "strings"}
    loader = rl.byte_loader(sys.argv[1], 16, 8, engine="inline").with_options(engine="ray")
    loader = loader.map_batches(Model, fn_constructor_args=arguments, compute=ActorPoolStrategy(size=1))
    for _ in sys.stdin:
        print("actor", *{int(batch["pid"][0]) for batch in loader}, flush=True)
"""


def test_ranks_that_each_made_the_loader_share_a_pool_which_outlives_all_but_the_last(base, address, tmp_path):
    def epoch(rank):
        print(file=rank.stdin, flush=True)
        return next(line for line in rank.stdout if line.startswith("actor"))

    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            env = {"RAY_ADDRESS": address, "RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}
            env |= {"MASTER_PORT": "29500", "RAY_TMPDIR": os.environ["RAY_TMPDIR"]}
            command = processes.python(RANK, tmp_path / "data")
            ranks.append(
                stack.enter_context(processes.started(command, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            )
        seen = [epoch(rank) for rank in ranks]
        (actor,) = actors()
        ranks[0].kill()
        time.sleep(3)
        assert {*seen, *(epoch(ranks[1]) for _ in range(6))} == {f"actor {actor.pid}\n"}
        ranks[1].kill()
        until_no_pool()


def test_ray_train_workers_get_the_cpus_of_an_idle_pool_and_share_one_that_ends_with_them(base, model, log, tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    peeked = base.map_batches(model, fn_constructor_args=(9,), num_cpus=2)
    next(iter(peeked))

    def loop():
        batches = list(base.map_batches(model, compute=ONE))
        assert len(batches) == 51 and all((batch["scaled"] == 2 * batch["id"]).all() for batch in batches)

    scaling = ScalingConfig(num_workers=2, resources_per_worker={"CPU": CPUS / 2})
    TorchTrainer(loop, scaling_config=scaling, run_config=RunConfig(storage_path=str(tmp_path))).fit()
    assert len(pids(log)) == 2
    assert_same(take(peeked, 3), take(inline(peeked), 3))
    del peeked
    until_no_pool()


@pytest.mark.parametrize("most, grown", [(2, 2), (None, CPUS - 1)])
def test_the_pool_grows_while_the_trainer_waits_for_it_but_leaves_the_tasks_a_cpu(most, grown, base, model, log):
    compute = ActorPoolStrategy(min_size=1, max_size=most)
    batches = base.map_batches(model, fn_constructor_args=(2, 0.1), compute=compute).iter_torch_batches(repeat=True)
    next(batches)
    assert len(pids(log)) == 1
    processes.until(lambda: take(batches, 20) and len(pids(log)) == grown)
    take(batches, 60 * grown)
    assert len(pids(log)) == len(actors()) == grown


@pytest.mark.parametrize("slow", ["reads", "trainer"])
def test_the_pool_stays_small_if_it_is_not_what_takes_the_time(slow, base, model, log):
    loader = base.map_batches(lambda batch: time.sleep(0.3) or batch) if slow == "reads" else base
    for _ in itertools.islice(loader.map_batches(model, fn_constructor_args=(2, 0.01)), 70):
        time.sleep(0.1 * (slow == "trainer"))
    assert len(pids(log)) == 1


@pytest.mark.parametrize("asked, message", [({"num_gpus": 1}, "needs 1 GPU, which no"), ({"num_cpus": 9}, "9 CPU")])
def test_resources_that_no_node_has_are_named(asked, message, base, model):
    with warnings.catch_warnings(), pytest.raises(UserWarning, match=message):
        warnings.simplefilter("error", UserWarning)
        list(base.map_batches(model, **asked))


def test_resources_that_are_held_are_named_and_used_once_free(base, model, monkeypatch):
    holder = ray.remote(num_cpus=0, resources={"card": 1})(type("Holder", (), {"ready": lambda self: None})).remote()
    ray.get(holder.ready.remote())
    said = []
    monkeypatch.setattr(lease, "warn", lambda message: said.append(message) or ray.kill(holder))
    staged = base.map_batches(model, resources={"card": 1})
    assert_same(staged, inline(staged))
    assert "Model has waited" in said[0] and "for 1 card, of which trainers or other actors hold" in said[0]


@pytest.mark.parametrize("holder", ["placement group", "actor"])
def test_with_the_cpus_held_actors_do_without_and_say_so(holder, base, model):
    if holder == "actor":
        held = ray.remote(num_cpus=CPUS - 1)(type("Holder", (), {"ready": lambda self: None})).remote()
        ray.get(held.ready.remote())
    else:
        held = ray.util.placement_group([{"CPU": CPUS - 2}])
        ray.get(held.ready())
    staged = base.map_batches(model, num_cpus=2)
    try:
        with pytest.warns(UserWarning, match="Too few CPUs are free for the actors of Model"):
            assert_same(staged, inline(staged))
    finally:
        ray.kill(held) if holder == "actor" else ray.util.remove_placement_group(held)


def test_a_mixture_takes_a_stage_and_refuses_one_in_a_member(base, model, log):
    with pytest.raises(rl.LoaderError, match=r"'b' runs Model in actors.*mix\(...\).map_batches"):
        rl.mix({"a": base, "b": base.map_batches(model)}, {"a": 1, "b": 1})
    staged = rl.mix({"a": base, "b": base.with_options(seed=1)}, {"a": 1, "b": 1}).map_batches(model, compute=ONE)
    assert_same(staged, inline(staged))
    assert len(pids(log)) == 1


def test_a_forked_child_makes_the_class_itself_and_leaves_the_parent_its_pool(base, model, log):
    staged = base.map_batches(model, compute=ONE)
    expected, batches = list(base.map_batches(model).with_options(engine="inline")), iter(staged)
    take(batches, 20)
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_same(batches, expected[20:]))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert_same(batches, expected[20:])
    assert pids(log) == [actors()[0].pid, child.pid]


def test_the_name_of_a_pool_follows_code_and_data(model):
    from raydata_loaders.runtime.ray.pool_name import content_hash

    def variants():
        def made(factor):
            return type("Model", (), {"__call__": lambda self, batch: factor})

        torch.manual_seed(0)
        layers = [torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.zeros(4), torch.zeros(2, 2), torch.zeros(4).int()]
        return [made(1), made(2), *layers, np.zeros(9**6), np.ones(9**6), "a", b"a", {"a"}, {"b"}, ["a"], 1, 1.0]

    hashes = list(map(content_hash, variants()))
    assert len(set(hashes)) == len(hashes) and hashes == list(map(content_hash, variants()))


def test_datasets_with_the_same_class_share_a_pool_that_has_their_actor_options(model, log):
    class Told(model):
        def __call__(self, batch):
            return {"y": batch["x"] * int(os.environ["FACTOR"])}

    options = {"runtime_env": {"env_vars": {"FACTOR": "3"}}, "max_restarts": 2, "max_concurrency": 2, "memory": 1 << 20}
    loaders = []
    for count in (40, 9):
        rows = rl.read_table({"x": np.arange(count)}).map_batches(Told, compute=ONE, **options)
        loaders.append(rl.dataset_loader(rows, 4))
        assert torch.cat([batch["y"] for batch in loaders[-1]]).tolist() == list(range(0, 3 * count, 3))
    assert len(pids(log)) == 1
