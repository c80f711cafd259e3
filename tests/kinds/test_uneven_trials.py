"""Sessions whose trials differ in length."""

from pathlib import Path

import h5py
import numpy as np
import pyarrow.fs as pafs
import pytest
import scipy.io
import torch

import raydata_loaders as rl
from raydata_loaders.kinds.sessions import scan
from tests.kinds.test_sessions import SPIKES, load, save_h5, save_mat73
from tests.streams import assert_same

LENGTHS = (20, 31, 1, 26, 7, 2, 9, 3, 40, 5, 6, 8)
# One trial is no count, so parts differ in how narrow they are.
TRIALS = [np.random.default_rng(n).poisson(2, (n, 5)) + (n == 26) / 4 for n in LENGTHS]


def unpadded(loader, key="data"):
    """Each sample's trial, in the order of the ids."""
    found = {}
    for batch in loader.iter_torch_batches(epoch=0):
        assert batch[key].dtype == torch.float32 and batch[key].shape[1] == batch[f"{key}_lengths"].max()
        for sample, trial, length in zip(batch["id"].tolist(), batch[key], batch[f"{key}_lengths"], strict=True):
            assert not trial[length:].any()
            found[sample] = trial[:length].tolist()
    return [found[sample] for sample in range(loader.num_samples)]


def listed(trials):
    return [trial.tolist() for trial in trials]


def objects(trials):
    array = np.empty(len(trials), object)
    array[:] = trials
    return array


def save_nwb_column(path, trials):
    save_h5(path, {"table/lfp": np.concatenate(trials), "table/lfp_index": np.cumsum(LENGTHS).astype(np.uint8)})
    with h5py.File(path, "a") as file:
        file.attrs["nwb_version"] = "2.7.0"


WRITERS = {
    "list.pt": (lambda path, trials: torch.save(list(map(torch.from_numpy, trials)), path), None),
    "dict.pt": (lambda path, trials: torch.save({"spikes": trials, "dt": 0.02}, path), "spikes"),
    "a.npz": (lambda path, trials: np.savez_compressed(path, *trials), "arr_*"),
    "a.h5": (lambda path, trials: save_h5(path, {f"t{at}/x": each for at, each in enumerate(trials)}), "t*/x"),
    "cells.mat": (lambda path, trials: scipy.io.savemat(path, {"cells": objects(trials)}), None),
    "struct.mat": (lambda path, ts: scipy.io.savemat(path, {"D": np.array([(t,) for t in ts], [("x", "O")])}), "D.x"),
    "v73.mat": (lambda path, trials: save_mat73(path, {"D/x": trials}), "D.x"),
    "a.nwb": (save_nwb_column, "table/lfp"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_trials_padded_to_the_longest_of_their_batch(name, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "PART_BYTES", 700)
    write, key = WRITERS[name]
    write(tmp_path / name, TRIALS)
    loader = load(tmp_path, key=key, batch_size=5)
    assert unpadded(loader) == listed(TRIALS) and loader.sessions[0].shape == (12, 40, 5)
    assert 0 < loader.stats()["padding_share"] < 1


@pytest.mark.parametrize("form", [list, objects, listed, lambda trials: tuple(map(torch.from_numpy, trials))])
def test_so_does_a_session_in_memory(form):
    assert unpadded(load({"day": form(TRIALS)}, batch_size=5)) == listed(TRIALS)


def test_axes_say_which_one_is_time():
    assert unpadded(load([[trial.T for trial in TRIALS]], axes=("trial", "neuron", "time"))) == listed(TRIALS)


def test_aligned_keys_each_have_their_own_lengths_and_a_trial_may_be_empty():
    spikes, speeds = [TRIALS[0], np.zeros((0, 5)), TRIALS[2]], [np.arange(n) / 2 for n in (3, 1, 2)]
    session = {"spikes": spikes, "speed": speeds, "cue": [7, 8, 9]}
    for batch_size in (1, 3):
        loader = load([session], key=["spikes", "speed", "cue"], batch_size=batch_size, shuffle=False)
        assert unpadded(loader, "spikes") == listed(spikes) and unpadded(loader, "speed") == listed(speeds)
    assert loader.batch(0)["cue"].tolist() == [7, 8, 9] and "cue_lengths" not in loader.batch(0)
    with pytest.raises(rl.LoaderError, match="speed_lengths is taken"):
        load([session | {"speed_lengths": [1, 1, 1]}], key=["spikes", "speed", "speed_lengths"])


@pytest.mark.parametrize("remote", [False, True])
def test_one_uneven_session_gives_all_their_lengths_also_in_a_store_that_had_none(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "PART_BYTES", 700)
    options = {"batch_size": 4, "on_error": "skip"}
    options |= {"filesystem": pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem())} if remote else {}
    monkeypatch.chdir(tmp_path)
    raw, store, wide = Path("raw"), Path("store"), np.random.default_rng(0).random((5, 9, 11), np.float32)
    raw.mkdir()
    np.save(raw / "a.npy", SPIKES)
    np.save(raw / "d.npy", wide)
    rl.prepare(load(raw, **options), store)
    assert "data_lengths" not in load(store, **options).batch(0)
    torch.save([TRIALS[0], TRIALS[1][:, :2]], raw / "b.pt")
    torch.save(TRIALS, raw / "c.pt")
    loader = load(raw, **options)
    assert unpadded(loader) == listed([*SPIKES, *TRIALS, *wide]) and len(loader.stats()["skipped"]) == 1
    for shuffle in (False, True):
        rl.prepare(loader, store, shard_bytes=900, shuffle=shuffle)
        assert_same(load(store, shuffle_run=1, **options), loader.with_options())


def test_a_long_trial_costs_no_other_trial_anything(tmp_path):
    trials = [np.ones((50_000, 4))] + [np.ones((3, 4))] * 200
    loader = load([trials], batch_size=2, shuffle=False)
    assert loader.batch(1)["data"].shape == (2, 3, 4) and rl.prepare(loader, tmp_path / "store")["bytes"] < 250_000


def test_the_same_values_cut_into_other_trials_are_other_data(tmp_path):
    ones = torch.ones(20, 3)
    torch.save([ones[:5], ones[5:]], tmp_path / "a.pt")
    state = load(tmp_path).state_dict()
    torch.save([ones[:6], ones[6:]], tmp_path / "a.pt")
    with pytest.raises(rl.LoaderError, match="contents differ"):
        load(tmp_path).load_state_dict(state)


def test_what_is_no_list_of_trials_is_refused_with_the_way_out(tmp_path):
    np.save(tmp_path / "a.npy", objects(TRIALS))
    np.savez(tmp_path / "b.npz", spikes=objects(TRIALS))
    for name in ("a.npy", "b.npz"):
        with pytest.raises(rl.LoaderError, match=f"{name}: .*pickled.*np.savez"):
            load(tmp_path / name)
    with pytest.raises(rl.LoaderError, match=r"trial 2 has shape \[5, 31\].*in time only"):
        load([[trial.T for trial in TRIALS]])
    with pytest.raises(rl.LoaderError, match="element 2 has shape"):
        load([TRIALS], axes=("neuron", "time", "trial"))
    with pytest.raises(rl.LoaderError, match="'day' is neither"):
        load({"day": [TRIALS[0], "text"]})


def test_a_dataset_has_each_trial_at_its_own_length(ray_cluster):
    rows = sorted(rl.read_sessions([TRIALS, SPIKES]).take_all(), key=lambda row: row["id"])
    assert listed(row["data"] for row in rows) == listed([*TRIALS, *SPIKES])
    assert [row["data_lengths"] for row in rows] == [*LENGTHS, *[4] * 6]


@pytest.mark.parametrize("name", ["cells.mat", "struct.mat", "v73.mat"])
def test_matlabs_empty_array_is_a_trial_of_no_steps(name, tmp_path):
    write, key = WRITERS[name]
    write(tmp_path / name, trials := [np.zeros((0, 0)), TRIALS[0], np.zeros((0, 0)), TRIALS[1]])
    assert unpadded(load(tmp_path, key=key)) == listed(trials)


def test_a_cell_that_holds_no_numbers_does_not_hide_the_other_trials(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"trials": objects([TRIALS[0], "lost", TRIALS[1]]), "hand": SPIKES})
    with pytest.raises(rl.LoaderError, match="Pick an array with key="):
        load(tmp_path)
    with pytest.raises(rl.LoaderError, match="element 2 lacks the numbers"):
        load(tmp_path, key="trials")


@pytest.mark.parametrize("version", [5, 7.3])
def test_a_matlab_session_of_one_trial_gets_back_its_axis(version, tmp_path):
    trial = TRIALS[0]
    if version == 5:
        scipy.io.savemat(tmp_path / "a.mat", {"spikes": trial.T, "D": {"x": trial, "cue": 7}})
    else:
        save_mat73(tmp_path / "a.mat", {"spikes": trial.T, "D/x": trial, "D/cue": 7})
    assert load(tmp_path, key="spikes", axes=("neuron", "time", "trial")).batch(0)["data"].tolist() == [trial.tolist()]
    batch = load(tmp_path, key=["D.x", "D.cue"]).batch(0)
    assert batch["D.x"].tolist() == [trial.tolist()] and batch["D.cue"].tolist() == [[[7]]]
    with pytest.raises(rl.LoaderError, match="does not fit axes"):
        load(tmp_path, key="spikes")


def test_labels_of_time_steps_are_padded_as_in_every_loader():
    sessions = [{"x": [np.ones((2, 1)), np.ones((1, 1))], "labels": [[1, 2], [3]]}]
    loader = load(sessions, key=["x", "labels"], shuffle=False)
    for each in (loader, loader.batch_by("session", 1, 2)):
        assert each.batch(0)["labels"].tolist() == [[1, 2], [3, -100]]
    earlier = loader.with_options(pad_values={"labels": 0, "label_ids": 0}).state_dict()
    with pytest.raises(rl.LoaderError, match="earlier releases padded labels as with pad_values="):
        loader.load_state_dict(earlier)
