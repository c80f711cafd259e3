"""Running `prepare` with steps again: after a kill, new data or an edit."""

import functools
import json
import math
import os
import random
import signal
import subprocess
import time

import pyarrow
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest
import ray.data

import raydata_loaders as rl
from raydata_loaders import user_code
from tests import inputs, processes, s3, speech
from tests.results import folders
from tests.results.folders import Total, expected, logged, read

KEEP = ["id", "year"]


@pytest.mark.parametrize("form", ["parquet", "store"])
def test_a_rerun_computes_only_the_rows_whose_input_or_steps_changed(form, tmp_path):
    raw, out, log = folders.corpus(tmp_path / "raw", b=30, d=100, f=9), tmp_path / "out", tmp_path / "log"

    def computed(factor=1, batch_size=4, **keywords):
        loader = folders.loader(raw, batch_size).map_batches(Total, fn_constructor_args=[log, factor])
        done = rl.prepare(loader, out, format=form, keep=KEEP, **keywords)
        if form == "store":
            stored = rl.table_loader(out, 64, columns="total", engine="inline")
            rl.prepare(stored, tmp_path / "plain", format="parquet", keep=["file", "row", *KEEP])
            rows = [row | {"file": row.pop("file_"), "row": row.pop("row_")} for row in read(tmp_path / "plain")]
            rows = [{name: row[name] for name in ("file", "row", "total", *KEEP)} for row in rows]
        assert (rows if form == "store" else read(out)) == expected(raw, factor)
        assert done["computed"] == sum(map(len, logged(log))) and done["reused"] + done["written"] == done["shards"]
        assert len(list(out.rglob("*.parquet" if form == "parquet" else "*.arrow"))) == done["shards"]
        return done["computed"], done["reused"]

    assert computed() == (139, 0)
    assert computed(batch_size=7) == (0, 4)
    for name, count in (("g", 5), ("a", 11), ("c", 70)):
        folders.add(raw, name, count)
        assert computed()[0] == count
    folders.add(raw, "d", 40)
    assert computed()[0] == 40
    (raw / "b.jsonl").unlink()
    assert computed()[0] == 0
    damaged = max(out.rglob("*.parquet" if form == "parquet" else "*.arrow"))
    damaged.write_bytes(damaged.read_bytes()[:-3])
    assert 0 < computed()[0] <= 64
    assert computed(factor=2) == (135, 0)
    assert computed(factor=2, overwrite=True) == (135, 0)

    with pytest.raises(ZeroDivisionError):
        rl.prepare(folders.loader(raw).map_batches(lambda batch: 1 / 0), out, format=form)
    assert rl.table_loader(out, 4, columns="total", engine="inline").num_samples == 135
    assert computed(factor=2)[0] == 0


def test_a_new_clip_costs_only_itself_and_a_changed_clip_or_transcript_is_noticed(tmp_path):
    raw = inputs.clips(tmp_path / "raw")
    for path in raw.rglob("*.flac"):
        path.with_suffix(".txt").write_text("a cab")

    def computed(paths, **keywords):
        clips = rl.audio_loader(paths, None, 2, engine="inline", **keywords)
        done = rl.prepare(clips, tmp_path / "out", format="parquet")
        rl.prepare(clips, tmp_path / "fresh", format="parquet", overwrite=True)
        for name in ("file", "speaker", "text", "length"):
            assert pq.read_table(tmp_path / "out")[name].equals(pq.read_table(tmp_path / "fresh")[name])
        return done["computed"]

    assert computed(raw, text=True) == 9
    inputs.clip(raw / "speaker1" / "2.flac", 0.2).with_suffix(".txt").write_text("a cab")
    assert computed(raw, text=True) == 1
    (raw / "speaker2" / "5.txt").write_text("a bac")
    assert computed(raw, text=True) == 1
    manifest = speech.corpus(tmp_path / "speech", 3)
    assert [computed(manifest), computed(manifest)] == [3, 0]
    inputs.clip(tmp_path / "speech" / "clips" / "0.flac", 0.3, seed=5)
    assert computed(manifest) > 0


def test_the_fingerprint_follows_the_code_and_objects_that_a_step_reaches_and_nothing_else():
    import torch

    def of(code, **values):
        exec(code, values := {"__name__": "script", **values})
        return user_code.fingerprint_of(values["step"])

    code = "def helper(x): return x + 1\ndef step(batch): return model(helper(batch))\n"
    model = torch.nn.Linear(2, 2)
    before = of(code, model=model)
    assert of(f"\n# a comment\nother = 5\n{code}", model=model) == before
    assert of(code.replace("+ 1", "+ 2"), model=model) != before
    assert of(code, model=math.log2) != of(code, model=math.log10)
    assert of(code, model=functools.cache(lambda x: x + 1)) != of(code, model=functools.cache(lambda x: x + 2))
    model.weight.data[0, 0] += 1
    assert of(code, model=model) != before
    assert of(code, model=json.JSONEncoder(indent=1)) != of(code, model=json.JSONEncoder(indent=2))


def test_other_padding_is_computed_again_since_a_step_sees_it(tmp_path):
    raw = tmp_path / "raw.parquet"
    pq.write_table(pyarrow.table({"tags": [[1], [2, 3]]}), raw)
    for fill, wanted in [(0, [1, 5]), (10, [11, 5])]:
        loader = rl.table_loader(raw, 2, pad_values={"tags": fill}, engine="inline")
        rl.prepare(loader.map_batches(lambda batch: {"sum": batch["tags"].sum(1)}), tmp_path / "out", format="parquet")
        assert pq.read_table(tmp_path / "out")["sum"].to_pylist() == wanted


KILLED = """
    import os, sys, time, numpy as np, pyarrow.parquet, tqdm, raydata_loaders as rl
    from tests.results import folders

    def step(batch):
        time.sleep(0.01)
        return {"total": batch["x"].sum(axis=1), "draw": np.random.random(len(batch["id"]))}

    for line in sys.stdin:
        if not (child := os.fork()):
            loader = folders.loader(sys.argv[1]).map_batches(step)
            print(os.getpid(), flush=True)
            rl.prepare(loader, line.strip(), format="parquet", keep=["id", "year"], shard_bytes=1 << 20)
            os._exit(0)
        print(os.waitpid(child, 0)[1], flush=True)
"""


def test_killed_ten_times_it_ends_with_the_rows_of_an_undisturbed_run(tmp_path):
    raw, out, rng = folders.corpus(tmp_path / "raw", a=200, b=7, c=150), tmp_path / "out", random.Random(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with processes.started(processes.python(KILLED, raw), **pipes) as parent:

        def start(folder):
            print(folder, file=parent.stdin, flush=True)
            return int(parent.stdout.readline())

        for _ in range(10):
            before, child = len(list(out.glob("*.parquet"))), start(out)
            while len(list(out.glob("*.parquet"))) == before:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.05))
            os.kill(child, signal.SIGKILL)
            assert int(parent.stdout.readline()) == signal.SIGKILL
            keys = [row["id"] for row in read(out)]
            assert len(set(keys)) == len(keys) and (out / "_raydata-incomplete").exists()
        for folder in (out, tmp_path / "undisturbed"):
            start(folder)
            assert int(parent.stdout.readline()) == 0
    assert read(out) == read(tmp_path / "undisturbed")
    assert [row | {"draw": 0} for row in read(out)] == [row | {"draw": 0} for row in expected(raw)]
    assert len({row["draw"] for row in read(out)}) == 357


def test_results_go_to_s3_and_are_brought_up_to_date_there(tmp_path):
    raw, log = folders.corpus(tmp_path / "raw", a=30, c=70), tmp_path / "log"
    with s3.serve() as bucket:
        filesystem, path = pafs.FileSystem.from_uri(out := bucket.uri("out"))
        for count in (100, 6):
            loader = folders.loader(raw).map_batches(Total, fn_constructor_args=[log])
            assert rl.prepare(loader, out, format="parquet", keep=KEEP)["computed"] == count
            assert pq.read_table(path, filesystem=filesystem).to_pylist() == expected(raw)
            folders.add(raw, "b", 6)
        assert rl.table_loader(out, 4, columns="total", engine="inline").num_samples == 106


def test_a_dataset_goes_through_a_pool_whose_actor_dies_and_whose_step_raises(ray_cluster, tmp_path):
    raw, out = folders.corpus(tmp_path / "raw", a=140, b=30), tmp_path / "out"
    pool = {"compute": ray.data.ActorPoolStrategy(size=1), "fn_constructor_args": [tmp_path], "batch_size": 4}
    rows = rl.read_table(raw, strings=True).map_batches(folders.Fragile, **pool)
    (tmp_path / "broken").touch()
    with pytest.raises(ValueError, match=r"Fragile raised ValueError.*no good\. These are .*b\.jsonl"):
        rl.prepare(rows, out, format="parquet", keep=KEEP)
    (tmp_path / "broken").unlink()
    done = rl.prepare(rows, out, format="parquet", keep=KEEP)
    assert (done["reused"], done["computed"]) == (3, 38) and (tmp_path / "died").exists()
    assert read(out) == expected(raw)
    with pytest.raises(rl.LoaderError, match="step limit"):
        rl.prepare(rows.limit(3), out, format="parquet")
