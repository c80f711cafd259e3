"""A folder with a training part and a held-out part is refused by every kind of loader, and its parts open."""

import re

import numpy as np
import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.cli.main import main
from tests import inputs
from tests.streams import texts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def corpus(folder, names):
    for number, name in enumerate(names):
        inputs.write(folder / name, f"text,x\nw{number},{number}\n")
    return folder


def sentences(paths):
    return texts(rl.sentence_loader(paths, engine="inline"))


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("train.csv", "test.csv"),
        ("Train/a.csv", "Validation/b.csv"),
        ("data/train-00000-of-00002.csv", "data/val-00000-of-00001.csv"),
        ("train-clean-100/19/a.csv", "dev-other/84/b.csv"),
        ("sst2_train.csv", "sst2_dev.csv"),
        ("split=train/a.csv", "split=test/a.csv"),
        ("en/train.csv", "eval/a.csv"),
    ],
)
def test_both_parts_are_named_and_a_list_or_the_glob_takes_them(train, held_out, tmp_path):
    folder = corpus(tmp_path / "set [1]", [train, held_out])
    for paths in folder, [folder], f"{folder}/":
        with pytest.raises(rl.LoaderError, match=r"training \((.*)\) and a held-out part \((.*)\)\. Name") as refusal:
            rl.sentence_loader(paths, engine="inline", on_error="skip")
    named = re.findall(r"\((.*?)\)", str(refusal.value))
    assert train.startswith(named[0]) and held_out.startswith(named[1])
    assert sentences(folder / train) == ["w0"]
    assert sorted(sentences([folder / each for each in named])) == ["w0", "w1"]
    assert sorted(sentences(re.search("pass '(.*)'", str(refusal.value))[1])) == ["w0", "w1"]


@pytest.mark.parametrize(
    "names",
    [
        ("train_stations.csv", "test_tubes.csv"),
        ("train.csv", "latest.csv", "values.csv", "devices/a.csv"),
        ("restraint.csv", "test.csv"),
        ("dev.csv", "test.csv"),
        ("train/a.csv", "train/b.csv"),
    ],
)
def test_names_that_are_no_pair_of_parts_open(names, tmp_path):
    assert len(sentences(corpus(tmp_path / "test", names))) == len(names)


def test_source_code_and_bytes_have_no_parts(tmp_path):
    corpus(tmp_path, ["train.py", "eval.py", "test/a.py"])
    assert rl.token_loader(tmp_path, 64, 1, engine="inline").stats()["documents"] == 3
    corpus(tmp_path, ["train.txt", "test.txt"])
    assert rl.byte_loader(tmp_path, 64, 1, engine="inline").num_samples == 5


def _table(path):
    inputs.write(path, "text,x\na b c,1\n")


KINDS = {
    "table": (".csv", _table, lambda paths: rl.table_loader(paths, 1, engine="inline")),
    "read_table": (".csv", _table, lambda paths: rl.read_table(paths)),
    "texts": (".txt", _table, lambda paths: rl.token_loader(paths, 8, 1, engine="inline")),
    "tokens": (".bin", np.arange(9, dtype="u2").tofile, lambda paths: rl.token_loader(paths, 8, 1, dtype="uint16")),
    "chess": (".pt", lambda path: torch.save(inputs.shard(2), path), lambda paths: rl.chess_loader(paths, 1)),
    "sessions": (".npy", lambda path: np.save(path, np.ones((2, 3, 4))), lambda paths: rl.session_loader(paths)),
    "clips": (".wav", inputs.clip, lambda paths: rl.audio_loader(paths, len_crop=8, batch_size=1)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_is_refused(kind, tmp_path):
    ending, write, load = KINDS[kind]
    for part in "train", "test":
        (tmp_path / part).mkdir()
        write(tmp_path / part / f"a{ending}")
    with pytest.raises(rl.LoaderError, match=r"training \(train/\) and a held-out part \(test/\)"):
        load(tmp_path)


def test_inspect_names_the_parts(tmp_path):
    with pytest.raises(SystemExit, match=r"held-out part \(test.csv\)"):
        main(["inspect", str(corpus(tmp_path, ["train.csv", "test.csv"]))])
