"""The jobs, on a head that the tests start with `ray start` and submit to with `ray job submit`."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch

import raydata_loaders as rl
from tests import inputs, processes
from tests.jobs import killing, test_pgn
from tests.streams import assert_same

pytestmark = pytest.mark.cluster

RAY = Path(sys.executable).with_name("ray")


class Head:
    def __init__(self, folder):
        self.port, self.dashboard = processes.free_port(), f"http://127.0.0.1:{processes.free_port()}"
        self.env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": folder}

    def status(self):
        try:
            return urllib.request.urlopen(f"{self.dashboard}/api/jobs/", timeout=5).status
        except OSError as error:
            return getattr(error, "code", None)

    def submit(self, working_dir, *command, **options):
        submit = [RAY, "job", "submit", "--address", self.dashboard, "--working-dir", working_dir, "--"]
        submit += ["env", f"RAY_ADDRESS=127.0.0.1:{self.port}"]  # Ray would take any cluster on this machine.
        return processes.run([*submit, sys.executable, *command], env=self.env, **options)

    def run(self, *command):
        """A driver on this machine, which finds the head by itself."""
        return processes.run([sys.executable, *command], env=self.env)[1]


@pytest.fixture(scope="module")
def head():
    with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp", ignore_cleanup_errors=True) as folder:
        head = Head(folder)
        command = [
            RAY,
            "start",
            "--head",
            "--block",
            "--num-cpus=2",
            f"--port={head.port}",
            "--dashboard-port",
            head.dashboard.rpartition(":")[2],
        ]
        command += [
            f"--dashboard-agent-listen-port={processes.free_port()}",
            f"--ray-client-server-port={processes.free_port()}",
        ]
        with processes.started(command, env={**head.env, "PYTHONPATH": None}, cwd=folder, stdout=subprocess.DEVNULL):
            processes.until(lambda: head.status() == 401 and Path(folder, "ray", "ray_current_cluster").exists())
            yield head


def epochs(output):
    lines = re.findall(r"epoch \d+  .*", output)
    return [{name: float(value) for name, value in re.findall(r"([\w/]+) (-?[\d.e-]+)", line)} for line in lines]


def checkpoint(output):
    return torch.load(Path(re.search(r"checkpoint: (\S+)", output)[1], "state.pt"))


def flags(tmp_path):
    return ["--storage", tmp_path / "runs", "--cache-dir", tmp_path / "cache"]


def test_submitted_jobs_get_the_package_from_the_working_directory(head, tmp_path):
    work = killing.copy_of_the_code(tmp_path / "work")
    with open(work / "raydata_loaders" / "runtime" / "pool.py", "a") as source:  # Only this copy leaves a mark.
        source.write(f"\nimport os\nopen({str(tmp_path / 'marks')!r}, 'a').write(f'{{os.getpid()}} ')\n")
    raw = inputs.write(tmp_path / "raw" / "a.py", Path(os.__file__).read_bytes()).parent
    arguments = [raw, tmp_path / "store", "--set", "context_size=16", "--cache-dir", tmp_path / "cache"]
    head.submit(work, "-m", "jobs.prepare", *arguments)
    assert len(set((tmp_path / "marks").read_text().split())) > 1
    assert_same(*(rl.byte_loader(path, 16, 64, engine="inline") for path in (raw, tmp_path / "store")))
    output = head.submit(
        work, "-m", "jobs.train_bytes", tmp_path / "store", "--context-size=16", "--batch-size=32", *flags(tmp_path)
    )[1]
    first, second = epochs(output)
    assert second["valid_loss"] < first["valid_loss"] < 5.5 and checkpoint(output)["loader"]["epoch"] == 2
    assert "CPUs keep all workers fed" in output
    code, output = head.submit(work, "-m", "jobs.train_chess", raw, *flags(tmp_path), check=False)
    assert code and f"error: {raw}: no file ends in .pt" in output


def test_the_plain_job_trains(head, tmp_path):
    first, second = epochs(
        head.run("-m", "jobs.train_bytes_plain", os.__file__, "--context-size=16", "--batch-size=32", *flags(tmp_path))
    )
    assert second["loss"] < first["loss"]


def test_a_submitted_job_that_is_killed_and_submitted_again_on_three_workers_trains_every_row_once(head, tmp_path):
    job = ["train_sentences", inputs.corpus(tmp_path / "raw", 200), "--batch-size=4", *flags(tmp_path)]
    trained, validated = killing.kill_and_resume(head, job, tmp_path, workers=(2, 3))
    assert 0 < len(validated) < 50
    assert [sorted(epoch + validated) for epoch in trained] == [list(range(200))] * 2


def test_chess_trains_on_converted_games(head, tmp_path):
    path = inputs.write(tmp_path / "a.pgn", "\n\n".join(test_pgn.games(60)))
    head.run("-m", "jobs.pgn_to_shards", path, tmp_path / "shards", "--piece-bytes=3000")
    first, second = epochs(head.run("-m", "jobs.train_chess", tmp_path / "shards", "--batch-size=16", *flags(tmp_path)))
    assert second["loss"] < first["loss"]


def test_the_autoencoder_validates_on_held_out_speakers(head, tmp_path):
    first, second = epochs(
        head.run(
            "-m",
            "jobs.train_audio",
            inputs.clips(tmp_path / "raw", 18),
            "--batch-size=2",
            "--len-crop=16",
            *flags(tmp_path),
        )
    )
    assert second["loss"] < first["loss"] and sorted([first["rows"], first["valid_rows"]]) == [6, 12]


def test_sessions_train_under_ddp_with_a_layer_each(head, tmp_path):
    raw = inputs.recordings(tmp_path / "raw", [(40, 5, 3), (23, 6, 2), (9, 2, 4)])
    first, second = epochs(head.run("-m", "jobs.train_sessions", raw, "--batch-size=4", *flags(tmp_path)))
    assert second["loss"] < first["loss"] and first["rows"] + first["valid_rows"] == 72


def test_sessions_train_with_all_of_them_in_each_step(head, tmp_path):
    raw = inputs.recordings(tmp_path / "raw", [(40, 5, 3), (23, 6, 2), (9, 2, 4)])
    arguments = ["--batch-size=2", "--all-sessions", *flags(tmp_path)]
    first, second = epochs(head.run("-m", "jobs.train_sessions", raw, *arguments))
    assert second["loss"] < first["loss"] and first["rows"] == -(-(72 - first["valid_rows"]) // 6) * 6


VALIDATE = """
    import sys, torch, raydata_loaders as rl
    from jobs import flags, training
    from jobs.train_sentences import Classifier

    state = torch.load(sys.argv[1])["model"]
    vocab = rl.build_vocab(sys.argv[2], tokenizer={"lowercase": True, "min_count": 2}, engine="inline")
    loader = rl.sentence_loader(sys.argv[3], 8, columns="label", vocab=vocab, max_tokens=64, engine="inline")
    model = Classifier(len(vocab), 2, "text", "label")
    model.load_state_dict(state)
    torch.distributed.init_process_group("gloo")
    found = training.evaluate(model, loader)
    if torch.distributed.get_rank() == 0:
        print("epoch 0 ", *(f" valid_{name} {value:.6f}" for name, value in found.items()))
"""


def torchrun(ranks, code, folder, *arguments, **options):
    script = inputs.write(folder / "script.py", processes.python(code)[2])
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    return processes.run([*launch, f"--master-port={processes.free_port()}", script, *arguments], **options)[1]


def test_validation_is_the_same_on_one_two_and_three_ranks(head, tmp_path):
    train = inputs.corpus(tmp_path / "train", 300)
    valid = inputs.write(
        tmp_path / "valid.tsv", "text\tlabel\n" + "".join(f"{t}\t{y}\n" for t, y in inputs.sentences(101, 9))
    )
    output = head.run(
        "-m", "jobs.train_sentences", train, "--valid", valid, "--batch-size=8", "--epochs=1", *flags(tmp_path)
    )
    (on_two,) = epochs(output)
    assert on_two["valid_rows"] == 101 and 0.5 < on_two["valid_accuracy"] < 1
    state = Path(re.search(r"checkpoint: (\S+)", output)[1], "state.pt")
    for ranks in (1, 3):
        (found,) = epochs(torchrun(ranks, VALIDATE, tmp_path, state, train, valid))
        assert (found["valid_rows"], found["valid_accuracy"]) == (101, on_two["valid_accuracy"])


DISTURBED = """
    import os, pathlib, signal, time, torch, raydata_loaders as rl
    from jobs import flags, training
    from jobs.train_bytes import ByteModel

    parser = flags.parser("", 16)
    parser.add_argument("--die-once")
    parser.add_argument("--log")
    args = parser.parse_args()

    class Model(ByteModel):
        steps = 0

        def forward(self, batch):
            self.steps += 1
            rank = torch.distributed.get_rank()
            if args.die_once and self.steps == 14 and rank == 1 and not os.path.exists(args.die_once):
                open(args.die_once, "w").close()
                record = pathlib.Path(args.storage, args.name, "checkpoint_manager_snapshot.json")
                while not (record.exists() and "checkpoint_20" in record.read_text()):
                    time.sleep(0.1)  # Ray Train has yet to take note of the checkpoint.
                os.kill(os.getpid(), signal.SIGKILL)
            if args.log:
                with open(f"{args.log}.{rank}", "a") as log:
                    print(*batch["id"][batch["valid"]].tolist(), file=log)
            return super().forward(batch)

    loader = rl.byte_loader(args.data, 16, normalize=False, **flags.loader_options(args))
    training.fit(args, Model, loader)
"""


def test_a_killed_trainer_and_two_workers_that_resume_on_three_end_at_the_weights_of_a_calm_run(head, tmp_path):
    raw = inputs.byte_files(tmp_path / "raw", [16 * 260])
    job = [*processes.python(DISTURBED)[1:], raw, "--epochs=2", "--checkpoint-every=10", *flags(tmp_path)]
    on_two = [*job, "--batch-size=6"]
    calm = checkpoint(head.run(*on_two, "--cpus=1"))["model"]  # These trainers hold every CPU.

    killed = head.run(*on_two, "--name=killed", "--die-once", tmp_path / "died", "--log", tmp_path / "killed")
    assert len((tmp_path / "killed.1").read_text().splitlines()) == 13 + 12 + 22  # It went on from step 10 of 22.
    torch.testing.assert_close(checkpoint(killed)["model"], calm, atol=0, rtol=0)

    with pytest.raises(AssertionError, match="WorkerGroupError"):
        head.run(*on_two, "--name=grow", "--max-failures=0", "--die-once", tmp_path / "again", "--log", tmp_path / "2")
    grown = head.run(*job, "--batch-size=4", "--name=grow", "--workers=3", "--log", tmp_path / "3")
    torch.testing.assert_close(checkpoint(grown)["model"], calm, atol=1e-4, rtol=0)
    before = [line for path in tmp_path.glob("2.*") for line in path.read_text().splitlines()[:10]]
    after = [path.read_text().splitlines() for path in tmp_path.glob("3.*")]
    assert [len(lines) for lines in after] == [12 + 22] * 3
    first_epoch = before + [line for lines in after for line in lines[:12]]
    assert sorted(map(int, " ".join(first_epoch).split())) == list(range(260))


MODEL_PARALLEL = """
    import sys, torch.distributed as dist, raydata_loaders as rl
    from torch.distributed.device_mesh import init_device_mesh
    from tests import streams

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    loader = rl.byte_loader(sys.argv[1], 16, 4, engine="inline")
    replica = dist.get_rank() // 2
    expected = streams.ids(loader.batch(k) for k in range(replica, 6, 2))
    expected += loader.batch(6)["id"].view(2, 2)[replica].tolist()  # The replicas share the last batch.
    for group in (mesh, mesh["dp"], mesh["dp"].get_group()):
        grouped = loader.with_options(group=group)
        assert len(grouped) == 4 and streams.ids(grouped) == expected
        assert streams.ids(loader.iter_torch_batches(epoch=0, group=group)) == expected
    dist.barrier()
    print("same batches")
"""


def test_ranks_that_share_a_replica_get_the_same_batches(tmp_path):
    assert torchrun(4, MODEL_PARALLEL, tmp_path, inputs.byte_files(tmp_path / "raw")).count("same batches") == 4


TORCHRUN = """
    import sys, ray, torch.distributed as dist, raydata_loaders as rl
    from tests import inputs, streams

    dist.init_process_group("gloo")
    loader = rl.Loader(inputs.Numbers(sys.argv[1] + "/log"), sys.argv[1], 4)
    found = [None, None]
    dist.all_gather_object(found, (streams.ids(loader), len(loader), ray.get_runtime_context().gcs_address))
    assert sorted(found[0][0] + found[1][0]) == list(range(33)) and found[0][1] == found[1][1] == 5
    if dist.get_rank() == 0:  # Lines of several ranks can run into each other.
        print(f"clusters: {len({address for _, _, address in found})}")
"""


@pytest.mark.parametrize("running", [True, False])
def test_torchrun_works_with_and_without_a_running_cluster_and_scans_once(running, head, tmp_path):
    inputs.write(tmp_path / "a.num", "1\n" * 33)
    output = torchrun(2, TORCHRUN, tmp_path, tmp_path, env=head.env if running else {})
    assert f"clusters: {1 if running else 2}" in output and (tmp_path / "log").read_text().count("scan") == 1
