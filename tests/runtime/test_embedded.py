"""The embedded Ray, and the installed command."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig

import psutil
import pytest

from tests import inputs, processes
from tests.conftest import ROOT

pytestmark = pytest.mark.cluster

QUIET = """
    import ipaddress, logging, os, random, signal, sys, psutil, ray, raydata_loaders as rl

    def snapshot():
        loggers = [logging.getLogger(name) for name in ("", "ray")]
        return random.getstate(), signal.getsignal(signal.SIGTERM), [(x.level, x.handlers[:]) for x in loggers]

    os.mkdir(folder := os.environ["RAY_TMPDIR"] + "/ray")
    with open(folder + "/ray_current_cluster", "w") as stale:
        stale.write("127.0.0.1:9")
    before = snapshot()
    loader = rl.byte_loader(sys.argv[1], 16, 4)
    for _ in range(8):
        assert len(list(loader)) == 7
    assert ray._raylet.get_authentication_mode() == ray._raylet.AuthenticationMode.TOKEN
    assert "ray.data" not in sys.modules  # so none of its settings reach the stream, and none is changed
    assert snapshot() == before, [(a == b, str(b)[:200]) for a, b in zip(snapshot(), before)]
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    assert not [p for p in family if "dashboard/dashboard" + ".py" in " ".join(p.cmdline())]
    for process in family:
        for link in process.net_connections():
            for end in filter(None, (link.laddr, link.raddr)):
                address = ipaddress.ip_address(end.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, (process.cmdline(), link)
    print(*(p.pid for p in family))
"""


def test_it_is_quiet_stays_on_loopback_and_is_gone_afterwards(tmp_path):
    raw = inputs.byte_files(tmp_path / "raw")
    processes.run(
        processes.python("import sys, raydata_loaders as rl; rl.byte_loader(sys.argv[1], 16, 4, engine='inline')", raw)
    )
    # None of the settings that keep the other tests on loopback, and the address file of a cluster long gone.
    home = inputs.write(tmp_path / "home" / "ray_bootstrap_config.yaml", "{}").parent
    env = {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": None,
        "RAY_USAGE_STATS_ENABLED": None,
        "RAY_AUTH_MODE": None,
    }
    output = processes.run(processes.python(QUIET, raw), env=env)[1]
    assert re.fullmatch(r"[\d ]+\n", output), output
    processes.until(
        lambda: not processes.alive(psutil.Process(int(pid)) for pid in output.split() if psutil.pid_exists(int(pid))),
        20,
    )


def test_it_starts_in_a_passing_thread_under_a_long_tmpdir_and_exits_quietly_in_mid_epoch(tmp_path):
    code = """
        import concurrent.futures, sys, time, ray, raydata_loaders as rl
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            loader = threads.submit(rl.byte_loader, sys.argv[1], 16, 4).result()
        time.sleep(1)
        steps, unfinished = len(list(loader)), iter(loader)
        next(unfinished)
        print(steps, ray._private.worker._global_node.get_session_dir_path())
    """
    (long := tmp_path / ("x" * 50)).mkdir()
    command = processes.python(code, inputs.byte_files(tmp_path / "raw"))
    steps, session = processes.run(command, env={"TMPDIR": str(long), "RAY_TMPDIR": None})[1].split()
    shutil.rmtree(session)
    assert steps == "7"


def test_it_starts_with_a_token_where_the_home_cannot_hold_one(tmp_path):
    code = """
        import os, sys, raydata_loaders as rl
        print(len(list(rl.byte_loader(sys.argv[1], 16, 4))), len(os.environ["RAY_AUTH_TOKEN"]))
    """
    home = inputs.write(tmp_path / "home" / "ray_bootstrap_config.yaml", "{}").parent
    inputs.write(home / ".ray", "A file is in the way for root too, which permissions are not.")
    command = processes.python(code, inputs.byte_files(tmp_path / "raw"))
    assert processes.run(command, env={"HOME": str(home), "RAY_AUTH_MODE": None})[1] == "7 64\n"


def test_a_loader_goes_on_after_ray_was_shut_down(tmp_path):
    code = """
        import sys, ray, raydata_loaders as rl
        loader = rl.byte_loader(sys.argv[1], 16, 1)
        list(loader)  # Blocks of the next epoch are now in flight.
        ray.shutdown()
        other = iter(rl.byte_loader(sys.argv[1], 16, 1))
        next(other)
        print(len(list(loader)), len(list(other)), loader.stats()["recoveries"])
    """
    assert processes.run(processes.python(code, inputs.byte_files(tmp_path)))[1] == "28 27 0\n"


def test_a_ray_client_address_is_refused_with_the_way_out(tmp_path):
    command = processes.python("import raydata_loaders as rl; rl.byte_loader('.', 16, 4)")
    env = {"RAY_ADDRESS": "ray://127.0.0.1:9"}
    assert "ray job submit" in processes.run(command, cwd=inputs.byte_files(tmp_path), env=env, check=False)[1]


def test_a_rank_uses_all_of_its_own_ray_unless_other_ranks_were_launched_after_that_started():
    code = """
        import os, ray
        from raydata_loaders.runtime.ray import internals
        from raydata_loaders.runtime.ray.workers import RayWorkers
        internals.machine_cpus = lambda: 4
        os.sched_getaffinity = lambda process: set(range(4))
        print(RayWorkers(None, {}, ranks=2, prefetch=2).room()[:2], ray.cluster_resources()["CPU"])
        os.environ["LOCAL_WORLD_SIZE"] = "4"
        print(RayWorkers(None, {}, ranks=4, prefetch=2).room()[:2])
    """
    assert processes.run(processes.python(code), env={"LOCAL_WORLD_SIZE": "2"})[1] == "(2, 6) 2.0\n(1, 2)\n"


def test_ctrl_c_leaves_no_process_and_no_shared_memory(tmp_path):
    code = """
        import sys, raydata_loaders as rl
        for step, _ in enumerate(rl.byte_loader(sys.argv[1], 16, 4).iter_torch_batches(repeat=True)):
            if step == 500:
                print("running", flush=True)
    """
    before = set(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else None
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    reset = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    with processes.started(processes.python(code, inputs.byte_files(tmp_path)), **pipes, **reset) as process:
        assert process.stdout.readline() == "running\n"
        family = process.children(recursive=True)
        process.send_signal(signal.SIGINT)
        process.wait(60)
        processes.until(lambda: not processes.alive(family), 30)
    assert len(family) > 3 and (before is None or set(os.listdir("/dev/shm")) <= before)


def test_the_demo_runs_from_a_built_wheel_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "raydata_loaders", source / "raydata_loaders")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    processes.run([*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", tmp_path, source])
    processes.run([*pip, "install", "--no-deps", "--no-index", "--target", tmp_path / "site", *tmp_path.glob("*.whl")])
    assert (tmp_path / "site" / "raydata_loaders" / "py.typed").exists()
    command = [
        tmp_path / "site" / "bin" / "raydata-loaders",
        "demo",
        f"{sysconfig.get_path('stdlib')}/json",
        "--steps=100",
    ]
    output = processes.run(command, cwd=tmp_path / "site", env={"PYTHONPATH": str(tmp_path / "site")})[1]
    losses = list(map(float, re.findall(r"loss ([\d.]+) .* samples/s", output)))
    assert len(losses) == 10 and losses[-1] < 0.7 * losses[0]
    assert re.findall(r"rank (\d): 100 steps", output) == ["0", "1"] and "Traceback" not in output
