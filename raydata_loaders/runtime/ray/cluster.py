"""Joining a Ray cluster, or starting an embedded one."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import random
import secrets
import signal
import socket
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from raydata_loaders.errors import LoaderError
from raydata_loaders.files.location import Location
from raydata_loaders.files.private_folders import own_temporary_folder
from raydata_loaders.runtime import launch
from raydata_loaders.runtime.ray import internals

_EMBEDDED = {
    "RAY_task_events_max_num_task_in_gcs": "1000",  # The default keeps some 400 MB for a dashboard.
    "RAY_enable_timeline": "0",  # It notes each submission of a task.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's name for "listen on loopback only"
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # It shows each line that a training worker prints twice.
    "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",  # It needs the dashboard.
}
_PROBE_SECONDS = 60
_connecting = threading.Lock()
_probed: set[tuple[str, str]] = set()
_LONGEST_TMPDIR = 36  # A socket's path has 107 bytes at most, and Ray's own part takes the rest.
_embedded_session: str | None = None
_ranks_at_start = 1
forks = 0  # that led to this process
_forked = False
_holders: weakref.WeakSet[Any] = weakref.WeakSet()
_kept: list[Any] = []


def _after_fork() -> None:
    global _forked, forks
    forks += 1
    if _forked or session() is not None:
        _forked = True
        _kept.extend(_holders)


os.register_at_fork(after_in_child=_after_fork)


def forked() -> bool:
    """Whether this process was forked from one that had Ray. It has the parent's sockets, and not its threads."""
    return _forked


def keep_for_good(stale: Any) -> None:
    """Never free references from a Ray that has ended. The next one gives its objects the same ids."""
    _kept.append(stale)


def keep_if_forked(holder: Any) -> None:
    """Never free `holder` in a forked child. Releasing Ray's objects there would release them for the parent."""
    _holders.add(holder)


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@contextlib.contextmanager
def _process_left_alone() -> Iterator[None]:
    """Undo what `ray.init` does to the random state, logging and the SIGTERM handler, and keep it quiet."""
    state, handler, logger = random.getstate(), signal.getsignal(signal.SIGTERM), logging.getLogger("ray")
    level, handlers = logger.level, logger.handlers[:]
    logger.setLevel(logging.ERROR)
    random.seed()  # Ray picks ports with it, and ranks often share a seed.
    try:
        yield
    finally:
        random.setstate(state)
        logger.setLevel(level)
        logger.handlers[:] = handlers
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except (OSError, ValueError):
        return False
    return True


def connect() -> None:
    """Use the Ray that this process has, or RAY_ADDRESS, or the one from `ray start`, or else start one."""
    import ray
    import ray.util.client

    with _connecting:
        address = os.environ.get("RAY_ADDRESS")
        if ray.util.client.ray.is_connected() or (not ray.is_initialized() and (address or "").startswith("ray://")):
            raise LoaderError(
                "Ray Client (a ray:// address) would carry every batch through one proxy, and is not supported. "
                'Run the program on the cluster with `ray job submit`, or pass engine="inline".'
            )
        if ray.is_initialized():
            return
        if address and address.rpartition(":")[2].isdigit() and "://" not in address and not _answers(address):
            raise LoaderError(f"Nothing answers at RAY_ADDRESS={address}. Start that cluster, or unset the variable.")
        if not address and (started := internals.started_cluster()) and _answers(started):
            address = started
        with _process_left_alone():
            if address and address != "local":
                _join(address)
            else:
                _in_lasting_thread(_start_embedded)


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, configure_logging=False)
    except ray.exceptions.RuntimeEnvSetupError as error:
        raise LoaderError(
            f"Ray could not set up this program's environment on the cluster at {address}. Under `uv run` it uploads "
            f"the working directory: keep data out of that, or set RAY_ENABLE_UV_RUN_RUNTIME_ENV=0. Ray says: {error}"
        ) from error


def _in_lasting_thread(start: Callable[[], None]) -> None:
    """Linux ends Ray's processes when the thread that started them ends."""
    if threading.current_thread() is threading.main_thread():
        return start()
    started: Future[None] = Future()

    def stay() -> None:
        try:
            start()
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            threading.Event().wait()

    threading.Thread(target=stay, name="embedded Ray", daemon=True).start()
    started.result()


def _make_token() -> None:
    """Write the authentication token that Ray would, which it announces on stderr. Ranks may race here."""
    path = os.path.expanduser("~/.ray/auth_token")
    if os.path.exists(path) or os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return
    token = secrets.token_hex(32)
    try:
        Path(path).parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=Path(path).parent) as file:
            file.write(token)
            file.flush()
            os.link(file.name, path)
    except OSError:
        if not os.path.exists(path):  # The home is read-only. Ray's processes inherit the variable.
            os.environ["RAY_AUTH_TOKEN"] = token


def _private_tmpdir() -> str:
    """Ray opens its own folders to everyone, and they hold what tasks print and the blocks that it spills."""
    name = f"ray-{os.getuid()}"
    path = os.path.abspath(os.path.join(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", name))
    if len(os.fsencode(path)) > _LONGEST_TMPDIR:
        path = f"/tmp/{name}"
    return own_temporary_folder(path, "RAY_TMPDIR").path


def _share_of_cores() -> int:
    """The ranks on a machine each start their own Ray. A launcher may have bound each to cores of its own."""
    cores = own = internals.machine_cpus()
    with contextlib.suppress(AttributeError, OSError):
        own = len(os.sched_getaffinity(0))
        cores = min(cores, len(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid())))
    return max(1, min(own, cores // launch.count_local_ranks()))


def most_cpus() -> float:
    """How many this process should keep busy. Lightning's first rank starts its Ray before there are other ranks."""
    return _share_of_cores() if embedded() and launch.count_local_ranks() > _ranks_at_start else math.inf


def _start_embedded() -> None:
    global _embedded_session, _ranks_at_start
    import ray

    _make_token()
    internals.require_tokens()
    with (
        _environment(_EMBEDDED | {"RAY_TMPDIR": _private_tmpdir()}),
        internals.on_loopback(),
        internals.without_uv_upload(),
        internals.without_dashboard() as left_out,
    ):
        if not left_out:
            warnings.warn("This Ray version's dashboard process may ask for cloud metadata.", stacklevel=1)
        ray.init("local", num_cpus=_share_of_cores(), include_dashboard=False, configure_logging=False)
    _embedded_session = session()
    _ranks_at_start = launch.count_local_ranks()
    internals.without_train_cleaner(embedded)


def embedded() -> bool:
    """Whether this very process started the Ray that it has, so that no other rank shares it."""
    return _embedded_session is not None and session() == _embedded_session


def session() -> str | None:
    """A name for this process's connection to Ray, which changes if Ray is shut down and started again."""
    ray = sys.modules.get("ray")
    connected = ray and not _forked and hasattr(ray, "is_initialized") and ray.is_initialized()
    context = ray.get_runtime_context() if ray and connected else None
    # The first driver of every cluster has the same id.
    return context and context.get_node_id() + context.get_worker_id()


def check_shared(probe: Location, remote_args: Mapping[str, Any], keyword: str = "cache_dir") -> None:
    """Check that the local file `probe`, in the folder that `keyword` names, is visible wherever tasks may run."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    connect()
    if probe.remote is not None:
        return
    here = ray.get_runtime_context().get_node_id()
    wanted = [name for name, amount in (remote_args.get("resources") or {}).items() if amount]
    nodes = [
        node
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != here and (node["NodeID"], probe.path) not in _probed
        if all(node["Resources"].get(name) for name in ("CPU", *wanted))
    ]
    if not nodes:
        return
    visible: Any = ray.remote(num_cpus=0)(lambda path: os.path.exists(path))
    answers = {
        visible.options(scheduling_strategy=OnNode(node["NodeID"], False)).remote(probe.path): node for node in nodes
    }
    for answer in ray.wait(list(answers), num_returns=len(answers), timeout=_PROBE_SECONDS)[0]:
        node = answers[answer]
        with contextlib.suppress(ray.exceptions.RayError):  # A node that has just died is no concern of ours.
            if not ray.get(answer):
                raise LoaderError(
                    f"{probe.parent}: the node {node['NodeManagerAddress']} ({node['NodeID'][:8]}) cannot see this "
                    f"folder. Give {keyword}= a place that all nodes share: a network folder or an s3:// URI."
                )
            _probed.add((node["NodeID"], probe.path))
