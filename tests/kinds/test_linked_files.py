"""HDF5 files whose values lie in other files."""

import h5py
import numpy as np
import pytest

import raydata_loaders as rl
from tests.kinds.test_sessions import load
from tests.nwb_files import table, write_nwb

SHAPE = (4, 5, 3)


def write_values(folder, value):
    values = np.full(SHAPE, value, np.float32)
    values.tofile(folder / "raw.bin")
    with h5py.File(folder / "raw.data", "w") as file:
        file["x"] = values


def write_session(path, how):
    with h5py.File(path.parent / "middle.data", "w") as file:
        file["x"] = h5py.ExternalLink("raw.data", "x")
        file["back"] = h5py.ExternalLink(f"../{path.parent.name}/{path.name}", "/")
    with h5py.File(path, "w") as file:
        if how == "virtual":
            layout = h5py.VirtualLayout(SHAPE, np.float32)
            layout[:] = h5py.VirtualSource("raw.data", "x", SHAPE)
            file.create_virtual_dataset("train_data", layout)
        elif how == "external":
            file.create_dataset("train_data", SHAPE, np.float32, external=str(path.parent / "raw.bin"))
        else:
            file["train_data"] = h5py.ExternalLink("raw.data" if how == "link" else "middle.data", "x")


def levels(path, **options):
    return [batch["data"].mean().item() for batch in load(path, shuffle=False, **options)]


@pytest.mark.parametrize("how", ["link", "two links", "virtual", "external"])
def test_a_new_loader_and_a_store_have_the_values_of_today(how, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    write_session(raw / "a.h5", how)
    np.save(raw / "b.npy", np.zeros(SHAPE))
    for value in (1, 2, 3):
        write_values(raw, value)
        assert levels(raw) == [value, 0]
        rl.prepare(load(raw), tmp_path / "store")
        assert levels(tmp_path / "store") == [value, 0]


def test_a_state_from_before_the_change_is_refused(tmp_path):
    write_session(tmp_path / "a.h5", "link")
    write_values(tmp_path, 1)
    state = load(tmp_path).state_dict()
    write_values(tmp_path, 2)
    with pytest.raises(rl.LoaderError, match="contents differ"):
        load(tmp_path).load_state_dict(state)


def test_a_session_is_skipped_only_until_its_linked_file_is_there(tmp_path):
    write_session(tmp_path / "a.h5", "link")
    np.save(tmp_path / "b.npy", np.zeros(SHAPE))
    assert levels(tmp_path, on_error="skip") == [0]
    write_values(tmp_path, 1)
    assert levels(tmp_path, on_error="skip") == [1, 0]


def test_spikes_behind_a_link_are_counted_anew(tmp_path):
    write_nwb(tmp_path / "a.nwb", trials=table((0, 1)), arrays={"units": h5py.ExternalLink("sorted.h5", "units")})
    for count in (1, 2):
        write_nwb(tmp_path / "sorted.h5", [[0.5] * count])
        assert levels(tmp_path, bin_seconds=1) == [count]


@pytest.mark.parametrize(("key", "inner"), [("trial_*", "g/x"), ("trial_*/x", "g")])
def test_a_star_finds_the_trials_behind_links(key, inner, tmp_path):
    with h5py.File(tmp_path / "other.data", "w") as file:
        file["g/x"] = [[1]]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file[key.replace("*", "0")] = [[0]]
        file["trial_1"] = h5py.ExternalLink("other.data", inner)
        file["g/x"] = [[2]]
        file["trial_2"] = h5py.SoftLink(f"/{inner}")
        file["trial_10"] = file[inner]
    assert levels(tmp_path, key=key, batch_size=1) == [0, 1, 2, 2]
    (tmp_path / "other.data").unlink()
    with pytest.raises(rl.LoaderError, match="trial_1 is a link to something that is not there"):
        load(tmp_path, key=key)
