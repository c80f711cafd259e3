"""Several nodes on one machine."""

import contextlib
import itertools
import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from ray import cloudpickle
from ray.cluster_utils import Cluster

import raydata_loaders as rl
from raydata_loaders.runtime import pacer
from raydata_loaders.runtime.ray import internals
from raydata_loaders.runtime.ray.workers import RayWorkers
from tests import inputs, processes, s3
from tests.streams import assert_same, ids

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster():
    small = {"num_cpus": 1, "object_store_memory": 200 << 20}
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 6}
    cluster = Cluster(
        initialize_head=True, head_node_args={**small, "include_dashboard": False, "_system_config": checks}
    )
    try:
        ray.init(cluster.address)  # First, as an older Ray attaches the driver to any node on this address.
        cluster.workers = [cluster.add_node(**small, resources={"data": 1}) for _ in range(2)]
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def tagged(loader):
    def tag(batch):
        time.sleep(0.01)
        return {**batch, "node": np.full(len(batch["id"]), int(ray.get_runtime_context().get_node_id()[:8], 16))}

    return loader.map_batches(tag)


def test_tasks_spread_over_the_worker_nodes_spare_the_trainers_and_scan_once(cluster, tmp_path):
    inputs.write(tmp_path / "a.num", "1 2\n" * 600)
    loader = tagged(
        rl.Loader(inputs.Numbers(tmp_path / "log"), tmp_path, 2, ray_remote_args={"resources": {"data": 0.01}})
    )
    rank = ray.remote(num_cpus=0)(lambda loader, rank: list(loader.iter_torch_batches(rank=rank, world_size=2)))
    batches = sum(ray.get([rank.remote(loader, number) for number in range(2)]), [])
    assert {int(batch["node"][0]) for batch in batches} == {int(node.node_id[:8], 16) for node in cluster.workers}
    assert sorted(ids(batches)) == list(range(600)) and (tmp_path / "log").read_text().count("scan") == 1


def test_large_rows_reach_a_trainer_from_its_own_node_and_from_others(cluster, tmp_path):
    np.savez(tmp_path / "rows.npz", x=(rows := np.random.default_rng(0).random((1024, 1024), np.float32)))
    loader = rl.table_loader(tmp_path / "rows.npz", batch_size=64, engine="inline")
    for remote_args in ({"resources": {"data": 0.01}}, {"num_cpus": 0}):
        batches = list(loader.with_options(engine="ray", ray_remote_args=remote_args))
        assert sorted(ids(batches)) == list(range(1024))
        assert all(np.array_equal(batch["x"].add_(1), rows[batch["id"]] + 1) for batch in batches)


def test_tasks_gather_on_one_node_while_the_need_is_small_and_spread_once_it_is_large(cluster):
    """Until a node's next report, Ray counts every task that it sent there. So all of them must fit in half a node."""
    workers = RayWorkers(None, {"num_cpus": 0.01, "resources": {"data": 0.01}}, ranks=1, prefetch=2)

    def nodes_used(at_once):
        workers.room()
        workers.reserve(1, at_once)
        where = (workers.submit(lambda _: ray.get_runtime_context().get_node_id()) for _ in range(12))
        return {workers.result(handle)[0] for handle in where}

    processes.until(lambda: len(nodes_used(1)) == 1, 30)  # Ray's view of the nodes lags behind the test before.
    assert len(nodes_used(300)) == 2


def test_keys_from_the_environment_reach_other_nodes_and_no_pickle_state_checkpoint_or_log(
    cluster, tmp_path, monkeypatch, capfd
):
    local = rl.byte_loader(inputs.byte_files(tmp_path / "raw"), 16, 4, engine="inline")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.KEY)  # The nodes are up already, and have neither.
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.SECRET)
    elsewhere = {"resources": {"data": 0.01}}

    @ray.remote(num_cpus=0, **elsewhere)
    def trainer(loader):
        assert "AWS_SECRET_ACCESS_KEY" not in os.environ
        torch.save(loader, tmp_path / "from_a_worker.pt")
        return list(loader)

    with s3.serve() as bucket:
        bucket.upload(tmp_path / "raw", "raw")
        uri, options = bucket.uri("raw", login=False), {"cache_dir": bucket.uri("cache", login=False)}
        loader = rl.byte_loader(uri, 16, 4, ray_remote_args=elsewhere, **options)
        assert_same(ray.get(trainer.remote(loader)), local.with_options())
        assert_same(loader, local.with_options())
        assert len(rl.read_bytes(uri, 16, ray_remote_args=elsewhere, **options).take_all()) == local.num_samples
    logs = list(Path(os.environ["RAY_TMPDIR"], "ray", "session_latest", "logs").rglob("*.*"))
    found = [path.read_bytes() for path in [*logs, tmp_path / "from_a_worker.pt"] if path.is_file()]
    found += [pickle.dumps(loader), cloudpickle.dumps(loader), json.dumps(loader.state_dict()).encode()]
    found += [text.encode() for text in capfd.readouterr()]
    assert len(logs) > 10 and not [data for data in found if s3.SECRET.encode() in data]


def test_the_cluster_forgets_a_jobs_keys_when_it_ends(cluster):
    code = """
        import sys, ray
        from raydata_loaders.runtime.ray import internals
        ray.init(sys.argv[1])
        internals.put_for_job("made-up-name", b"secret")
        assert internals.get_for_job("made-up-name") == b"secret"
    """
    internals.put_for_job("made-up-name", b"mine")
    processes.run(processes.python(code, cluster.address))

    def entries():
        names = ray.experimental.internal_kv._internal_kv_list("", namespace="fun")
        return [name for name in names if name.endswith(b"made-up-name")]

    processes.until(lambda: len(entries()) == 1, 30)
    assert internals.get_for_job("made-up-name") == b"mine"


def test_the_next_block_is_on_the_trainers_node_before_it_is_needed(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(pacer, "ON_RAY", pacer.Aim(0.5, 600_000))
    loader = rl.byte_loader(
        inputs.byte_files(tmp_path, [4096 * 3000]), 4096, 16, ray_remote_args={"resources": {"data": 0.01}}
    )
    submitted, submit = [], RayWorkers.submit
    monkeypatch.setattr(RayWorkers, "submit", lambda *args: submitted.append(submit(*args)) or submitted[-1])
    taken, result = [], RayWorkers.result
    monkeypatch.setattr(RayWorkers, "result", lambda self, handle: taken.append(handle) or result(self, handle))
    batches = iter(loader)
    list(itertools.islice(batches, 60))
    following, last = submitted[len(taken)].ref, submitted[-1].ref

    def nodes_with(ref):
        return ray.experimental.get_object_locations([ref])[ref]["node_ids"]

    here = ray.get_runtime_context().get_node_id()
    processes.until(lambda: here in nodes_with(following) and nodes_with(last), 30)
    assert here not in nodes_with(last)


def test_tasks_that_no_node_can_run_bring_a_message_and_start_when_one_joins(cluster, tmp_path):
    loader = rl.byte_loader(inputs.byte_files(tmp_path), 16, 4, engine="inline")
    messages, added = [], []

    def on_warning(message, *args, **kwargs):
        messages.append(str(message))
        if "have waited" in messages[-1]:
            added.append(cluster.add_node(num_cpus=1, resources={"rare": 1}, object_store_memory=100 << 20))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.showwarning", on_warning)
        assert_same(loader.with_options(engine="ray", ray_remote_args={"resources": {"rare": 1}}), loader)
    cluster.remove_node(added.pop())
    assert "'rare'" in messages[-1]


def test_a_cache_that_a_node_cannot_see_is_a_clear_error(cluster, tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    blind = ["unshare", "--user", "--map-root-user"] if os.getuid() else ["unshare"]
    blind += ["--mount", "sh", "-c", f'mount -t tmpfs none {hidden} && exec "$@"', "sh"]
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run([*blind, "true"]).returncode == 0:
            before = {node["NodeID"] for node in ray.nodes()}
            join = [
                Path(sys.executable).with_name("ray"),
                "start",
                "--block",
                "--num-cpus=1",
                f"--address={cluster.address}",
            ]
            env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_TMPDIR": os.environ["RAY_TMPDIR"]}
            with processes.started([*blind, *join, "--node-ip-address=127.0.0.2"], env=env, stdout=subprocess.DEVNULL):
                processes.until(lambda: {node["NodeID"] for node in ray.nodes()} - before)
                with pytest.raises(rl.LoaderError, match="cannot see this folder.*cache_dir="):
                    rl.byte_loader(inputs.byte_files(tmp_path / "raw"), 16, 4, cache_dir=hidden)
            processes.until(lambda: not any(node["Alive"] for node in ray.nodes() if node["NodeID"] not in before))
            return
    pytest.skip("mount namespaces are not available")


def test_losing_a_node_with_unread_blocks_leaves_the_stream_unchanged(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(pacer, "ON_RAY", pacer.Aim(0.5, 600_000))
    inline = rl.byte_loader(inputs.byte_files(tmp_path, [4096 * 6000]), 4096, 16, engine="inline")
    batches = iter(tagged(inline.with_options(engine="ray", ray_remote_args={"resources": {"data": 0.01}})))
    seen = list(itertools.islice(batches, 80))
    time.sleep(5)  # The prefetched blocks are made, and stay on their nodes.
    cluster.remove_node(cluster.workers[0], allow_graceful=False)
    seen += batches
    assert int(cluster.workers[0].node_id[:8], 16) in {int(batch.pop("node")[0]) for batch in seen}
    assert_same(seen, inline)


def test_a_stage_waits_for_its_node_with_a_message_and_moves_when_that_is_lost(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(pacer, "ON_RAY", pacer.Aim(0.5, 600_000))
    inline = rl.byte_loader(inputs.byte_files(tmp_path, [4096 * 3000]), 4096, 16, engine="inline")
    node = {"num_cpus": 1, "resources": {"card": 1}, "object_store_memory": 200 << 20}
    messages, added = [], []

    def on_warning(message, *args, **kwargs):
        messages.append(str(message))
        if not added and "which no node has" in messages[-1]:
            added.append(cluster.add_node(**node))

    monkeypatch.setattr("warnings.showwarning", on_warning)
    batches = iter(inline.with_options(engine="ray").map_batches(lambda batch: batch, resources={"card": 1}))
    seen = list(itertools.islice(batches, 40))
    cluster.remove_node(added[0], allow_graceful=False)
    added.append(cluster.add_node(**node))
    seen += batches
    cluster.remove_node(added[1])
    assert_same(seen, inline)
    assert any("needs 1 card, which no node has" in message for message in messages)
