"""A rehearsal of a long run on spot nodes: a GPT trains from S3 on several nodes, while things are killed.

One run is left alone. The other loses data workers, a training worker, a node and for a while the S3 server, and is
then resumed on another world size. Both must train on the same samples in the same order, and until the world size
changes they must have the same weights bit for bit.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray.cluster_utils import Cluster

import raydata_loaders as rl
from benchmarks import data, s3_server
from benchmarks.measure import role
from jobs import checkpoints, training
from jobs.train_gpt import Gpt

_SEQ_LEN = 64
_BATCH_SIZE = 4
_BYTES = 257
_FIRST_LEG = 2400  # batches on two workers
_BOTH_LEGS = 2700
_CHECKPOINT_STEPS = 50
_STALLED_SECONDS = 10


def _store(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        sources = Path(scratch, "sources")
        sources.mkdir()
        data.source_files(sources, megabytes=20)
        cache = Path(scratch, "cache")
        loader = rl.token_loader(sources / "*/*.py", _SEQ_LEN, _BATCH_SIZE, cache_dir=cache, engine="inline")
        rl.prepare(loader, folder / "store", shuffle=True, shard_bytes=4 << 20)


def _with_noise(loader: rl.Loader) -> rl.Loader:
    """The step draws, and takes time as real preprocessing does. So tasks are at work whenever something is killed."""

    def add_noise(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:  # Nested, or data workers would import torch.
        time.sleep(0.01)
        tokens = batch["input_ids"]
        return batch | {"input_ids": np.where(np.random.random(tokens.shape) < 0.02, ord("?"), tokens)}

    return loader.map_batches(add_noise)


def _train(config: dict[str, Any]) -> None:
    """A checkpoint has the `trail` of all samples behind its weights, each as its id and a checksum of its tokens."""
    logging.getLogger("ray.train").setLevel(logging.WARNING)  # or three lines for each checkpoint
    torch.set_num_threads(1)
    torch.manual_seed(0)
    module = Gpt(_BYTES, _SEQ_LEN, width=32, layers=2)
    model = ray.train.torch.prepare_model(module)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    shard: Any = ray.train.get_dataset_shard("train")
    parts = {"model": module, "optimizer": optimizer, "loader": shard}
    trail: list[tuple[int, int]] = []
    if checkpoint := ray.train.get_checkpoint():
        saved = checkpoints.read(checkpoint)
        trail = saved["trail"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for step, batch in enumerate(shard.iter_torch_batches(), 1):
        rows, loss = training.step(model, optimizer, batch).tolist()
        samples = zip(batch["id"].tolist(), map(zlib.crc32, batch["input_ids"].numpy()), strict=True)
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, list(samples))
        trail += [sample for samples_of_rank in by_rank for sample in samples_of_rank]
        batches = len(trail) // _BATCH_SIZE
        if dist.get_rank() == 0:
            with open(config["progress"], "a") as file:
                print(batches, os.getpid(), ray.get_runtime_context().get_node_id(), file=file)
        if step % _CHECKPOINT_STEPS == 0 or batches >= config["batches"]:
            checkpoints.report({"loss": loss / rows}, {**parts, "trail": trail})
        if batches >= config["batches"]:
            return


class _Site:
    """The cluster and the S3 server. Each node has a cache of its own, as a machine would."""

    def __init__(self, bucket: Path, folder: Path) -> None:
        self._bucket = bucket
        self._folder = folder
        self._server = contextlib.ExitStack()
        self._port = self._server.enter_context(s3_server.serving(bucket))
        self._own_folders()
        checks = {"health_check_period_ms": 1000, "health_check_failure_threshold": 10}
        head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 200 << 20, "_system_config": checks}
        self._cluster = Cluster(initialize_head=True, head_node_args=head)
        ray.init(self._cluster.address)
        self._add_node()
        self._add_node()

    def _own_folders(self) -> None:
        folder = tempfile.mkdtemp(dir=self._folder)
        os.environ.update(RAYDATA_LOADERS_CACHE=f"{folder}/cache", RAYDATA_LOADERS_STAGING=f"{folder}/staging")

    def _add_node(self) -> None:
        self._own_folders()
        self._cluster.add_node(num_cpus=2, object_store_memory=200 << 20)
        self._own_folders()

    def close(self) -> None:
        ray.shutdown()
        self._cluster.shutdown()
        self._server.close()

    def progress(self, run: str) -> Path:
        """Rank 0 adds a line for each step: the batches so far, its process and its node."""
        return self._folder / f"{run}.progress"

    def train(self, run: str, workers: int, batches: int) -> dict[str, Any]:
        """The last checkpoint of a run that goes on until it has had so many batches."""
        store = s3_server.uri(self._port, "store")
        # No node may copy the store, as if it were larger than their disks.
        loader = rl.token_loader(store, _SEQ_LEN, _BATCH_SIZE, limits={"staged_bytes": 1 << 20})
        datasets: dict[str, Any] = {"train": _with_noise(loader)}
        result = ray.train.torch.TorchTrainer(
            _train,
            train_loop_config={"batches": batches, "progress": self.progress(run)},
            datasets=datasets,
            dataset_config=rl.DataConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, resources_per_worker={"CPU": 0.25}, placement_strategy="SPREAD"
            ),
            run_config=ray.train.RunConfig(
                name=run,
                storage_path=str(self._folder / "runs"),
                failure_config=ray.train.FailureConfig(max_failures=2),  # those that `_disturb` causes, and no other
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            ),
        ).fit()
        assert result.checkpoint and result.metrics
        return checkpoints.read(result.checkpoint) | {"loss": result.metrics["loss"]}

    def replace_node(self, node_id: str) -> None:
        node = next(node for node in self._cluster.worker_nodes if node.node_id == node_id)
        self._cluster.remove_node(node, allow_graceful=False)
        self._add_node()

    @contextlib.contextmanager
    def outage(self) -> Iterator[None]:
        self._server.close()
        try:
            yield
        finally:
            self._server.enter_context(s3_server.serving(self._bucket, self._port))


def _kill_a_data_worker() -> bool:
    for process in psutil.Process().children(recursive=True):
        if role(process) == "worker":
            with contextlib.suppress(psutil.Error):
                process.kill()
                return True
    return False


def _disturb(site: _Site, run: Future[Any], outage_seconds: float) -> None:
    progress = site.progress("disturbed")
    progress.touch()

    def wait_until(happened: Callable[[], bool]) -> None:
        while not happened():
            if run.done():
                raise RuntimeError("The run ended before all had happened to it.") from run.exception()
            time.sleep(0.05)

    def last_step() -> list[str]:
        return ["0", *progress.read_text().split("\n")[:-1]][-1].split()

    def at_batch(number: int, event: str) -> None:
        wait_until(lambda: int(last_step()[0]) >= number)
        print(f"rehearsal: at batch {last_step()[0]}, {event}", flush=True)

    for number in range(100, 600, 100):
        at_batch(number, "a data worker is killed")
        wait_until(_kill_a_data_worker)
    at_batch(650, "a training worker is killed")
    psutil.Process(int(last_step()[1])).kill()
    at_batch(950, "a node is killed, and a new one joins")
    site.replace_node(last_step()[2])
    at_batch(1300, f"S3 goes away for {outage_seconds:g} s")
    with site.outage():
        back_at = time.time() + outage_seconds
        wait_until(lambda: time.time() - progress.stat().st_mtime > _STALLED_SECONDS)
        at_batch(0, "training waits for S3, and a data worker is killed")
        wait_until(_kill_a_data_worker)
        wait_until(lambda: time.time() > back_at)


def _same_weights(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return all(weights.equal(other["model"][name]) for name, weights in one["model"].items())


def run(args: argparse.Namespace) -> dict[str, Any]:
    bucket = data.once(args.scratch / "rehearsal-bucket", _store)
    folder = args.scratch / "rehearsal"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.2"  # Each checkpoint waits for the next check.
    with ThreadPoolExecutor(1) as thread, contextlib.closing(_Site(bucket, folder)) as site:
        undisturbed = site.train("undisturbed", 2, _FIRST_LEG)
        whole_trail = site.train("undisturbed", 2, _BOTH_LEGS)["trail"]
        running = thread.submit(site.train, "disturbed", 2, _FIRST_LEG)
        _disturb(site, running, args.outage)
        disturbed = running.result()
        resumed = site.train("disturbed", 3, _BOTH_LEGS)
    checks = {
        "same samples on two workers": disturbed["trail"] == undisturbed["trail"],
        "same weights on two workers": _same_weights(disturbed, undisturbed),
        "same samples after a resume on three": resumed["trail"] == whole_trail,
        "no sample twice": len({sample for sample, _ in whole_trail}) == _BOTH_LEGS * _BATCH_SIZE,
    }
    results = checks | {"samples": len(whole_trail), "last loss": resumed["loss"]}
    print("rehearsal:", results, flush=True)
    if not all(checks.values()):
        raise SystemExit("The rehearsal failed.")
    return results
