"""Starting processes for a test, and ending exactly those."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import time

import psutil

from tests.conftest import ROOT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return found


def titled(prefix, parent=None):
    """Our own descendants whose title starts with `prefix`."""
    found = []
    for process in (parent or psutil.Process()).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if "".join(process.cmdline()[:1]).startswith(prefix) else []
    return found


@contextlib.contextmanager
def started(command, env=None, cwd=ROOT, **options):
    """A process with a Ray folder of its own. Whatever is left of it and its children is killed at the end."""
    with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp", ignore_cleanup_errors=True) as folder:
        merged = {**os.environ, "RAY_TMPDIR": folder, **(env or {})}
        environment = {name: value for name, value in merged.items() if value is not None}
        process = psutil.Popen(list(map(str, command)), env=environment, cwd=cwd, text=True, **options)
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.Error):
                for each in [*process.children(recursive=True), process]:
                    with contextlib.suppress(psutil.Error):
                        each.kill()
            process.wait()


def run(command, check=True, **options):
    """Returns the exit code and all output."""
    with started(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as process:
        output = process.communicate(timeout=300)[0]
    assert not check or process.returncode == 0, output[-6000:]
    return process.returncode, output


def python(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *arguments]
