"""Running a job in the test's own process."""

import argparse
import sys

import pytest

import raydata_loaders as rl
from jobs import checkpoints, flags, training


@pytest.fixture
def job(ray_cluster, tmp_path, monkeypatch):
    """Runs a job in this process. Returns its error message, or None."""

    def run(module, *arguments):
        shared = ["--workers=1", "--max-failures=0", "--storage", tmp_path / "runs", "--cache-dir", tmp_path / "cache"]
        monkeypatch.setattr(sys, "argv", list(map(str, ["job", *shared, *arguments])))
        try:
            flags.run(module.main)
        except SystemExit as end:
            return str(end)
        return None

    return run


class Launches(list):
    route = None  # of the last one


@pytest.fixture
def unlaunched(monkeypatch):
    """The loaders that each job would train and validate on."""
    found = Launches()

    def launch(args, loop, datasets):
        train = datasets["train"]
        found.route = "loader" if isinstance(train, rl.Loader) else "dataset"
        train = train if found.route == "loader" else rl.dataset_loader(train, args.batch_size)
        found.append((train, datasets.get("valid")))
        return argparse.Namespace(checkpoint=None)

    monkeypatch.setattr(training, "launch", launch)
    return found


def resuming(monkeypatch, train, **parts):
    """With no `route` among the parts, it is a checkpoint as the releases wrote it."""
    saved = checkpoints.Saved({"loader": train.state_dict(), **parts}, "earlier")
    monkeypatch.setattr(checkpoints, "latest", lambda args: saved)
    return saved
