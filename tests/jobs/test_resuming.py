"""A resumed job goes on as its flags ask, or says which of them is not that of the run."""

import argparse
import json
import os
import shutil

import pytest
import torch

from jobs import checkpoints, train_audio, train_bytes, train_chess, train_sentences, train_sessions, training
from tests import inputs
from tests.jobs.conftest import resuming
from tests.streams import by_id


def latest(tmp_path):
    return checkpoints.latest(argparse.Namespace(storage=str(tmp_path / "runs"), name="run"))


@pytest.mark.cluster
@pytest.mark.filterwarnings("ignore:The stream has changed")
def test_a_resume_takes_new_words_a_new_rate_and_the_checkpoint_before_a_cut_one(job, tmp_path, capfd):
    raw = inputs.write(tmp_path / "raw" / "a.csv", "text,label\n" + "good film,yes\nbad film,no\n" * 40).parent
    run = [train_sentences, raw, "--name=run"]
    assert job(*run, "--lr=0.01") is None
    first = latest(tmp_path)
    assert "The run began with --seed 0." in job(*run, "--seed=1")
    assert "--split-seed 0" in job(*run, "--split-seed=1")

    os.truncate(f"{first.path}/state.pt", 1000)
    inputs.write(raw / "b.csv", "text,label\n" + "a play,yes\ndull play,no\n" * 90)
    assert "pass --new-data" in job(*run)
    assert job(*run, "--new-data") is None
    second = latest(tmp_path).parts
    assert second["tables"] == first.tables and second["loader"]["epoch"] == 2
    assert second["optimizer"]["param_groups"][0]["lr"] == 0.01

    assert job(*run, "--epochs=3", "--lr=0.0001") is None
    assert latest(tmp_path).parts["optimizer"]["param_groups"][0]["lr"] == 0.0001
    said = capfd.readouterr().out
    assert f"{first.path}/state.pt is damaged" in said and "epoch 1, batch 0, --lr 0.01" in said

    for path in (tmp_path / "runs").glob("run/checkpoint_*/state.pt"):
        data = bytearray(path.read_bytes())
        data[data.index(b"tables")] ^= 1
        path.write_bytes(data)
    assert "no checkpoint that is whole" in job(*run)
    shutil.rmtree(path.parent)
    assert "another --name" in job(*run)


def test_a_model_of_another_shape_is_refused(job, unlaunched, tmp_path, monkeypatch):
    raw = inputs.write(tmp_path / "a.csv", "text,label\n" + "good film,1\nbad film,0\n" * 40)
    job(train_sentences, raw)
    train = unlaunched[0][0]
    model = train_sentences.Classifier(len(train.vocab), 2, "text", "label")
    resuming(monkeypatch, train, route="dataset", model=model.state_dict(), flags={"classes": 2})
    assert "The run began with --classes 2." in job(train_sentences, raw, "--classes=3")


@pytest.mark.filterwarnings("ignore:The stream has changed")
@pytest.mark.parametrize("route", ["loader", "dataset"])
def test_a_new_speaker_who_sorts_first_leaves_the_others_their_ids(route, job, unlaunched, tmp_path, monkeypatch):
    raw = inputs.clips(tmp_path / "raw", 6)
    job(train_audio, raw, "--len-crop=16", "--route", route)
    train = unlaunched[0][0]
    model = train_audio.Autoencoder(80, 80).state_dict()
    resuming(monkeypatch, train, route=route, model=model, tables={"speakers": train.speakers})
    inputs.clips(tmp_path / "more", 1)
    shutil.move(next((tmp_path / "more").iterdir()), raw / "0")
    assert job(train_audio, raw, "--len-crop=16", "--new-data") is None
    assert unlaunched[1][0].speakers == [*train.speakers, "0"]


@pytest.mark.parametrize(
    ("command", "make"),
    [
        ([train_bytes, "--context-size=16"], lambda folder: inputs.write(folder / "a.txt", "abcde" * 641)),
        ([train_chess], lambda folder: inputs.chess_shards(folder, [20, 20, 20])),
        ([train_sentences], lambda folder: inputs.corpus(folder, 200)),
        ([train_sessions], lambda folder: inputs.recordings(folder, [(40, 5, 3), (23, 6, 2), (9, 2, 4)])),
        ([train_audio, "--len-crop=64"], lambda folder: inputs.clips(folder, 18)),
    ],
    ids=["bytes", "chess", "sentences", "sessions", "audio"],
)
def test_a_new_run_has_a_dataset_of_the_loaders_rows_and_an_older_one_keeps_the_loader(
    command, make, job, unlaunched, tmp_path, monkeypatch
):
    models, fit = [], training.fit
    monkeypatch.setattr(training, "fit", lambda *given, **more: (models.append(given[1]()), fit(*given, **more)))
    command = [*command, make(tmp_path / "raw"), "--batch-size=4"]
    assert job(*command) is None and unlaunched.route == "dataset"
    assert job(*command, "--route=loader") is None and unlaunched.route == "loader"
    dataset, loader = (train.with_options(engine="inline") for train, _ in unlaunched)
    for ours, theirs in zip(by_id(dataset), by_id(loader), strict=True):
        for row in (ours, theirs) if "text" in ours else ():  # Their buckets differ, and so does the padding.
            row["text"] = row["text"][: row["text_lengths"]]
        torch.testing.assert_close(ours, theirs)

    next(iter(loader))
    resuming(monkeypatch, loader, model=models[0].state_dict())
    for more in ([], ["--route=dataset"]):
        assert job(*command, *more) is None and unlaunched.route == "loader"


def test_other_bands_are_refused_although_a_datasets_state_does_not_know_them(job, unlaunched, tmp_path, monkeypatch):
    raw = inputs.clips(tmp_path / "raw", 6)
    job(train_audio, raw)
    parts = {"route": "dataset", "model": train_audio.Autoencoder(80, 80).state_dict()}
    resuming(monkeypatch, unlaunched[0][0], steps={"--bands": {"scale": 3, "shift": 6}}, **parts)
    assert job(train_audio, raw) is None
    bands = inputs.write(tmp_path / "bands.json", json.dumps({"scale": [2] * 80, "shift": [1] * 80}))
    assert "another --bands" in job(train_audio, raw, "--bands", bands)
