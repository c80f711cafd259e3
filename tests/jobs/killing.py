"""Killing a submitted job in its first epoch, and telling which rows its final model was trained on."""

import json
import re
import shutil

from tests import inputs, processes
from tests.conftest import ROOT

# Runs a job as it is, but for a hook on its model that logs each batch's ids, and may kill the driver.
WATCHED = """
    import importlib, json, os, pathlib, signal, sys, time, torch
    from jobs import flags, training

    log, last_step, name = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    del sys.argv[1:4]
    fit, driver = training.fit, os.getpid()

    def watched_fit(args, make_model, *rest, **more):
        def hook(model, given):
            rank, batch = torch.distributed.get_rank(), given[0]
            with open(f"{log}.{rank}", "a") as file:
                print(json.dumps([model.training, batch["id"][batch["valid"]].tolist()]), file=file)
            model.calls += 1
            if model.calls == last_step and rank == 0:
                record = pathlib.Path(args.storage, args.name, "checkpoint_manager_snapshot.json")
                while not (record.exists() and "checkpoint_20" in record.read_text()):
                    time.sleep(0.1)  # Ray Train has yet to take note of the checkpoint.
                os.kill(driver, signal.SIGKILL)
                time.sleep(600)

        def watched_model():
            model = make_model()
            model.calls = 0
            model.register_forward_pre_hook(hook)
            return model

        return fit(args, watched_model, *rest, **more)

    training.fit = watched_fit
    flags.run(importlib.import_module(f"jobs.{name}").main)
"""


def copy_of_the_code(work):
    for package in ("raydata_loaders", "jobs"):
        shutil.copytree(ROOT / package, work / package, ignore=shutil.ignore_patterns("__pycache__"))
    return work


def _logs(folder, name):
    return [list(map(json.loads, path.read_text().splitlines())) for path in folder.glob(f"{name}.*")]


def kill_and_resume(head, job, folder, workers, saved=3):
    """The ids trained on in each of two epochs, and those of the last validation.

    The job checkpoints after `saved` steps and dies in the second step after, so the one between is lost with it.
    """
    work = copy_of_the_code(folder / "work")
    inputs.write(work / "watched.py", processes.python(WATCHED)[2])
    job = [*job, "--name=killed", "--epochs=2"]
    first = [folder / "before", saved + 2, *job, f"--workers={workers[0]}", f"--checkpoint-every={saved}"]
    code, output = head.submit(work, "watched.py", *first, check=False)
    before = _logs(folder, "before")
    assert code and max(map(len, before), default=0) == saved + 2, output[-6000:]
    output = head.submit(work, "watched.py", folder / "after", 0, *job, f"--workers={workers[1]}")[1]
    after = _logs(folder, "after")
    assert (len(before), len(after)) == workers and f"epoch 0, batch {saved * workers[0]}," in output, output[-6000:]

    rest, whole = map(int, re.findall(r"epoch \d  steps (\d+)", output))
    trained, validated = [[sample for log in before for _, ids in log[:saved] for sample in ids], []], []
    for log in after:
        steps, others = ([ids for training, ids in log if training == wanted] for wanted in (True, False))
        assert len(steps) == rest + whole
        trained[0] += [sample for ids in steps[:rest] for sample in ids]
        trained[1] += [sample for ids in steps[rest:] for sample in ids]
        validated += [sample for ids in others[len(others) // 2 :] for sample in ids]
    return trained, validated
