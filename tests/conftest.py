"""Every test gets a cache of its own, and Ray stays on loopback with a scratch home."""

import atexit
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Before Ray is imported. A head node asks for cloud metadata unless the home has this file.
_scratch = tempfile.mkdtemp(prefix="rl", dir="/tmp")  # Short, as Ray puts sockets in it.
atexit.register(shutil.rmtree, _scratch, ignore_errors=True)
Path(_scratch, "ray_bootstrap_config.yaml").write_text("{}")
for _name in ("RAY_ADDRESS", "RANK", "WORLD_SIZE", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
    os.environ.pop(_name, None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of hundreds of workers compiles the package again.
os.environ.update(
    HOME=_scratch,
    RAY_TMPDIR=_scratch,
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="0",
    RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",  # One process fewer for each job.
    RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.2",  # Each report waits for the next check.
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    AWS_EC2_METADATA_DISABLED="true",
    PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests/startup"), os.environ.get("PYTHONPATH")])),
)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RAYDATA_LOADERS_CACHE", str(folder))
    monkeypatch.setenv("RAYDATA_LOADERS_STAGING", str(tmp_path_factory.mktemp("staging")))
    return folder


@pytest.fixture(autouse=True)
def only_marked_tests_start_ray(request):
    from raydata_loaders.runtime.ray.cluster import session

    before = session()
    yield
    assert request.node.get_closest_marker("cluster") or session() == before, "Use ray_cluster, or engine='inline'."


@pytest.fixture(scope="module")
def ray_cluster():
    """The embedded Ray, for the tests of one module."""
    import ray
    import ray.train.torch

    from raydata_loaders.runtime.ray.cluster import connect

    connect()
    yield
    ray.shutdown()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests on the embedded Ray start a cluster too. They run after the others, and before those with their own.

    One process runs all that have a cluster, as a Ray program may join any that it finds on the machine.
    """
    for item in items:
        if "ray_cluster" in item.fixturenames:
            item.add_marker("cluster")
            item.add_marker("embedded")
        item.add_marker(pytest.mark.xdist_group("cluster" if item.get_closest_marker("cluster") else item.path.stem))
    items.sort(key=lambda item: (bool(item.get_closest_marker("cluster")), "ray_cluster" not in item.fixturenames))


def pytest_collection_finish():
    gc.freeze()  # All is imported by now, so no collection needs to look through it again.


def pytest_make_parametrize_id(val, argname):
    """A compressed file holds the time, and the processes of a run must give each test the same name."""
    return argname if isinstance(val, bytes) else None
