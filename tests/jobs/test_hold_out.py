"""What a job holds out is never trained on."""

import argparse

import pytest

import raydata_loaders as rl
from jobs import checkpoints, train_chess, training
from tests import inputs
from tests.jobs.conftest import resuming
from tests.streams import ids


@pytest.mark.parametrize("mixed", [False, True])
def test_held_out_files_stay_held_out_when_the_data_grows(mixed, tmp_path):
    def split(files, saved):
        loader = rl.chess_loader(files, 4, engine="inline")
        train, valid = training.HoldOut(0.05, "file").split(loader, argparse.Namespace(split_seed=None), saved, "main")
        return train, {valid.locate(sample)["file"] for sample in ids(valid)}

    raw = inputs.chess_shards(tmp_path / "raw", [2] * 60)
    _, of_a_new_run = split(raw, checkpoints.Saved())
    first_files = sorted(set(map(str, raw.iterdir())) - of_a_new_run)[:2]  # These need another seed.
    train, held_out = split(first_files, checkpoints.Saved())
    assert held_out < set(first_files)
    saved = checkpoints.Saved({"loader": (rl.mix({"main": train}, {"main": 1}) if mixed else train).state_dict()})
    assert split(raw, saved)[1] & set(first_files) == held_out


def test_a_run_whose_split_is_not_stable_keeps_it(tmp_path):
    loader = rl.chess_loader(inputs.chess_shards(tmp_path / "raw", [40]), 4, seed=5, engine="inline")
    train, valid = loader.split([0.95, 0.05], stable=False)
    saved = checkpoints.Saved({"loader": train.state_dict()})
    again = training.HoldOut(0.05, "file").split(loader, argparse.Namespace(split_seed=None), saved)
    assert [ids(part) for part in again] == [ids(train), ids(valid)]


@pytest.mark.parametrize("files", [2, 3, 9])
def test_chess_never_divides_a_shard(files, job, unlaunched, tmp_path):
    assert job(train_chess, inputs.chess_shards(tmp_path / "raw", [7] * files)) is None
    train, valid = ({sample // 7 for sample in ids(part.with_options(engine="inline"))} for part in unlaunched[0])
    assert train and valid and not train & valid and len(train | valid) == files


def test_one_chess_shard_is_validated_only_on_other_shards(job, unlaunched, tmp_path):
    raw = inputs.chess_shards(tmp_path / "raw", [40])
    job(train_chess, raw)
    job(train_chess, raw, "--valid", inputs.chess_shards(tmp_path / "other", [9]))
    assert [(train.num_samples, valid and valid.num_samples) for train, valid in unlaunched] == [(40, None), (40, 9)]


def test_a_run_that_held_out_rows_of_its_one_shard_goes_on_with_them(job, unlaunched, tmp_path, monkeypatch):
    raw = inputs.chess_shards(tmp_path / "raw", [60])
    train, valid = rl.chess_loader(raw, 256, engine="inline").split([0.95, 0.05], stable=False)
    example = train.batch(0)
    model = train_chess.ChessModel(example["all_inps"][0].numel(), example["all_outs"][0].numel())
    resuming(monkeypatch, train, model=model.state_dict())
    assert job(train_chess, raw) is None
    assert sorted(ids(unlaunched[0][1])) == sorted(ids(valid))
