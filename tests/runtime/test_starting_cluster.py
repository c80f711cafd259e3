"""A cluster whose head has no CPU, and whose nodes come and go: its messages and its metrics."""

import itertools
import os
import time
import urllib.request
import warnings
from pathlib import Path

import numpy as np
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray.cluster_utils import Cluster

import raydata_loaders as rl
from raydata_loaders.runtime import pacer
from raydata_loaders.runtime.ray import capacity, metrics
from tests import inputs, processes
from tests.streams import assert_same

pytestmark = pytest.mark.cluster

SMALL = {"object_store_memory": 100 << 20}


@pytest.fixture(scope="module")
def cluster():
    port = processes.free_port()
    head = {"num_cpus": 0, "include_dashboard": False, "metrics_export_port": port, **SMALL}
    soon = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "metrics_report_interval_ms": 1000}
    cluster = Cluster(initialize_head=True, head_node_args={**head, "_system_config": soon})
    try:
        ray.init(cluster.address)
        cluster.metrics_url = f"http://127.0.0.1:{port}/metrics"
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def scraped(url):
    """Our samples at the endpoint, by their name and rank."""
    token = Path.home() / ".ray" / "auth_token"
    headers = {"Authorization": f"Bearer {token.read_text().strip()}"} if token.exists() else {}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as answer:
            families = text_string_to_metric_families(answer.read().decode())
    except OSError:
        return {}
    prefix = "ray_raydata_loaders_"
    samples = (sample for family in families for sample in family.samples if sample.name.startswith(prefix))
    return {(sample.name.removeprefix(prefix), sample.labels["rank"]): sample for sample in samples}


def tagged(batch):
    return {**batch, "node": np.full(len(batch["id"]), int(ray.get_runtime_context().get_node_id()[:8], 16))}


def test_tasks_run_with_the_true_cause_until_a_node_joins_and_its_removal_changes_no_batch(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(pacer, "ON_RAY", pacer.Aim(0.5, 300_000))
    monkeypatch.setattr(capacity, "_STARVED_SECONDS", 1)
    inline = rl.byte_loader(inputs.byte_files(tmp_path, [4096 * 800]), 4096, 16, engine="inline")
    batches, seen = inline.with_options(engine="ray").map_batches(tagged).iter_torch_batches(repeat=True), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        seen += itertools.islice(batches, 10)
        node = cluster.add_node(num_cpus=1, **SMALL)
        there = int(node.node_id[:8], 16)
        processes.until(
            lambda: seen.extend(itertools.islice(batches, 10)) or all(batch["node"][0] == there for batch in seen[-30:])
        )
        cluster.remove_node(node, allow_graceful=True)
        seen += itertools.islice(batches, 60)
    said = [str(each.message) for each in caught if str(each.message).startswith(("No ", "Data tasks"))]
    assert len(said) == 2 and all("No node of the cluster offers the 1 CPU" in message for message in said), said
    assert [int(batch.pop("node")[0]) for batch in seen][-1] != there
    assert_same(seen, itertools.islice(inline.iter_torch_batches(repeat=True), len(seen)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_ranks_metrics_show_at_rays_prometheus_endpoint(cluster, tmp_path, monkeypatch):
    class Doubled:
        def __len__(self):
            return 400

        def __getitem__(self, number):
            if number == 7:
                raise rl.BadData("a bad item")
            if number == 20 and not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                os._exit(1)
            time.sleep(0.001)
            return {"x": np.float64(2 * number)}

    monkeypatch.setattr(metrics, "_EVERY_SECONDS", 1e-6)
    monkeypatch.setattr(pacer, "ON_RAY", pacer.Aim(0.5, 400))
    loader = rl.dataset_loader(Doubled(), 4, shuffle=False, on_error="skip")
    batches = loader.iter_torch_batches(rank=1, world_size=2, repeat=True)
    list(itertools.islice(batches, 40))
    gauges = {"wait_share", "cpus_needed", "skipped_samples"}
    found = {}

    def all_arrived():
        """Ray shows a gauge only while it keeps being set."""
        next(batches)
        found.update({name: sample for (name, rank), sample in scraped(cluster.metrics_url).items() if rank == "1"})
        return gauges | {"retries_total"} <= found.keys()

    processes.until(all_arrived)
    batches.close()
    stats = loader.stats()
    expected = {"samples_total": stats["samples_delivered"], "wait_seconds_total": stats["wait_seconds"]}

    def totals():
        return {name: sample.value for (name, rank), sample in scraped(cluster.metrics_url).items() if rank == "1"}

    final = processes.until(lambda: (now := totals()).get("samples_total") == expected["samples_total"] and now)
    assert final["wait_seconds_total"] == pytest.approx(stats["wait_seconds"], rel=0.01)
    assert final["retries_total"] == stats["recoveries"] == 1 and final["bytes_total"] >= 8 * final["samples_total"]
    assert found["skipped_samples"].value == len(stats["skipped"]) == 1
    assert 0 <= found["wait_share"].value <= 1 and found["cpus_needed"].value > 0
    assert found["wait_share"].labels["loader"] == "dataset-400"
