"""Ray's real autoscaler on this machine, with nodes that are only processes."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

_STORE_BYTES = 100 << 20


def _config(address: str, cpus: int, most_nodes: int, idle_seconds: float) -> dict[str, Any]:
    worker = {"CPU": cpus, "object_store_memory": _STORE_BYTES}
    return {
        "cluster_name": "fake",
        "max_workers": most_nodes,
        "idle_timeout_minutes": idle_seconds / 60,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": address,
            "head_node_id": FAKE_HEAD_NODE_ID,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "loading": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": most_nodes},
        },
        "upscaling_speed": 1.0,
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
        **{f"{name}_commands": [] for name in ("initialization", "setup", "head_setup", "worker_setup")},
        **{f"{name}_start_ray_commands": [] for name in ("head", "worker")},
    }


@contextlib.contextmanager
def autoscaling(cpus: int, most_nodes: int, idle_seconds: float) -> Iterator[str]:
    """The address of a head with no CPUs. Ray's own `AutoscalingCluster` would stop every Ray on the machine."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"127.0.0.1:{port}"
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    environment = os.environ | {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",  # as under `ray up` and KubeRay
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
    }
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        Path(folder, "config.json").write_text(json.dumps(_config(address, cpus, most_nodes, idle_seconds)))
        command = [str(Path(sys.executable).with_name("ray")), "start", "--head", "--block", f"--port={port}"]
        command += ["--num-cpus=0", f"--object-store-memory={_STORE_BYTES}", "--include-dashboard=false"]
        command += ["--disable-usage-stats", f"--autoscaling-config={folder}/config.json"]
        head = psutil.Popen(command, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=log, stderr=subprocess.STDOUT)
        try:
            while "Ray runtime started" not in (said := Path(folder, "log").read_text()):
                if head.poll() is not None:
                    raise RuntimeError(f"The head did not start:\n{said}")
                time.sleep(0.2)
            yield address
        finally:
            for process in [head, *head.children(recursive=True)] if head.poll() is None else ():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            head.wait()
