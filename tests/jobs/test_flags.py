"""A job does as its flags ask, or gives one error that names the flag."""

import sys

import pytest

from jobs import train_bytes, train_bytes_plain, train_sentences
from tests import inputs


@pytest.mark.parametrize(
    "bad",
    "--checkpoint-every=0 --workers=0 --epochs=0 --batch-size=-1 --lr=nan --lr=-1 --cpus=-1 --max-failures=-2 "
    f"--seed={2**64} --name=café --name=a/b --name=.. --name= --set=x --context-size=0".split(),
)
def test_a_bad_value_is_refused_by_its_flag(bad, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["job", "data", bad])
    with pytest.raises(SystemExit):
        train_bytes.main()
    assert f"argument {bad.partition('=')[0]}:" in capsys.readouterr().err


def test_a_job_without_checkpoints_takes_no_flag_of_them(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["job", "data", "--name=run"])
    with pytest.raises(SystemExit):
        train_bytes_plain.main()
    assert "unrecognized arguments: --name" in capsys.readouterr().err


def test_flags_that_cannot_be_met_are_named_before_a_worker_starts(job, tmp_path):
    raw = inputs.write(tmp_path / "a.txt", "abcd" * 8000)
    scratch = tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_0" / "runs"
    for bad in (["--storage", raw], ["--storage", scratch], ["--cpus", 4096], ["--cpus", 1.5], ["--set", "no=1"]):
        assert bad[0] in job(train_bytes, raw, *bad)
    assert "--gpu" in job(train_bytes, raw, "--gpu", "--workers=99")
    assert "pass --route loader" in job(train_bytes, raw, "--set", "prefetch=1")


def test_an_error_names_flags_and_following_it_works(job, unlaunched, tmp_path):
    raw = inputs.write(tmp_path / "a.csv", ("text,label\n" + "café noir,1\nthé vert,0\n" * 40).encode("cp1252"))
    message = job(train_sentences, raw)
    assert "encoding=" in message and "--set NAME=VALUE" in message and "on_error" not in message
    assert job(train_sentences, raw, "--set", "encoding=cp1252") is None
    assert "café" in unlaunched[0][0].vocab.tokens


@pytest.mark.cluster
def test_labels_beyond_the_classes_name_the_flag(job, tmp_path):
    raw = inputs.write(tmp_path / "a.csv", "text,label\n" + "good film,2\nbad film,0\n" * 40)
    assert "Raise --classes" in job(train_sentences, raw)


def test_doubtful_classes_can_be_listed_beside_a_validation_corpus(job, unlaunched, tmp_path):
    path = inputs.write(tmp_path / "a.csv", "text,label\n" + "a b,good\na b,Good\n" * 20)
    assert "labels=" in job(train_sentences, path, "--valid", path)
    assert not job(train_sentences, path, "--valid", path, "--set", "labels={'label': ['good', 'Good']}")
    ((train, valid),) = unlaunched
    assert train.labels == valid.labels == {"label": ["good", "Good"]}
