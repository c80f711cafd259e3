import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.io
import torch

import raydata_loaders as rl
from raydata_loaders.kinds.sessions import scan as sessions
from tests import inputs
from tests.streams import by_id

SPIKES = np.random.default_rng(0).poisson(2, (6, 4, 3))


def load(paths, **options):
    return rl.session_loader(paths, engine="inline", **options)


def stacked(loader, key="data"):
    return np.stack([row[key].numpy() for row in by_id(loader)])


def save_h5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) else {}))


def save_mat73(path, arrays):
    """As MATLAB does: a header before the HDF5 data, reversed axes, and a struct array as references."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            if isinstance(values, list):
                cells = [
                    file.create_dataset(f"#refs#/{at}", data=trial.T if trial.size else trial.shape)
                    for at, trial in enumerate(values)
                ]
                for cell, trial in zip(cells, values, strict=True):
                    cell.attrs.update({} if trial.size else {"MATLAB_empty": 1})
                file[name] = np.array([cell.ref for cell in cells], h5py.ref_dtype)[:, None]
            else:
                file[name] = np.atleast_2d(values).T
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


WRITERS = {
    "a.npy": lambda path, arrays: np.save(path, arrays["train_data"]),
    "fortran.npy": lambda path, arrays: np.save(path, np.asfortranarray(arrays["train_data"])),
    "a.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "plain.npz": lambda path, arrays: np.savez(path, **arrays),
    "a.pt": lambda path, arrays: torch.save({k: torch.as_tensor(v) for k, v in arrays.items()}, path),
    "a.h5": save_h5,
    "chunked.hdf5": lambda path, arrays: save_h5(path, arrays, compression="gzip"),
    "v5.mat": scipy.io.savemat,
    "v73.mat": save_mat73,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "values", [SPIKES.astype(np.uint8), SPIKES * 100, (SPIKES / 7).astype(np.float32), SPIKES / -3]
)
def test_every_format_gives_the_same_values_in_the_same_axis_order(name, values, tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "PART_BYTES", 200)
    WRITERS[name](tmp_path / name, {"valid_data": values[:2], "train_data": values, "dt": 0.02})
    found = stacked(load(tmp_path, batch_size=4))
    assert found.dtype == np.float32 and np.array_equal(found, values.astype(np.float32))


def test_a_batch_is_one_whole_session_in_natural_order_with_its_size_one_axes(tmp_path):
    shapes = {"day10": (1, 4, 3), "day2": (3, 1, 2), "day1": (2, 5, 1)}
    for name, shape in shapes.items():
        np.save(tmp_path / f"{name}.npy", np.ones(shape))
    loader = load(tmp_path, shuffle=False)
    assert loader.sessions == list(reversed(shapes.items()))
    for number, batch in enumerate(loader):
        trials = loader.sessions[number].shape[0]
        assert batch["data"].shape == loader.sessions[number].shape
        assert batch["session"].tolist() == [number] * trials and batch["trial"].tolist() == list(range(trials))
    assert all(len(batch["session"].unique()) == 1 for batch in loader.with_options(batch_size=2, shuffle=True))


def test_arrays_in_memory_keep_their_own_order():
    loader = load({"z": SPIKES, "a": torch.ones(2, 3, 5)}, shuffle=False)
    assert loader.sessions == [("z", (6, 4, 3)), ("a", (2, 3, 5))]
    assert np.array_equal(loader.batch(0)["data"], SPIKES)
    assert [int(batch["data"].max()) for batch in load([SPIKES * 0 + n for n in range(12)], shuffle=False)] == list(
        range(12)
    )


def test_struct_arrays_give_a_trial_for_each_element(tmp_path):
    struct = np.array([[(trial.T, "left") for trial in SPIKES]], [("data", object), ("condition", object)])
    scipy.io.savemat(tmp_path / "v5.mat", {"D": struct})
    save_mat73(tmp_path / "v73.mat", {"D/data": [trial.T for trial in SPIKES]})
    for name in ("v5.mat", "v73.mat"):
        assert np.array_equal(stacked(load(tmp_path / name, key="D.data", axes=("trial", "neuron", "time"))), SPIKES)
    struct[0, 2]["data"] = np.ones((3, 9))
    scipy.io.savemat(tmp_path / "v5.mat", {"D": struct})
    with pytest.raises(rl.LoaderError, match=r"v5.mat: its trial 3 has shape \[3, 9\].*axes="):
        load(tmp_path / "v5.mat", key="D.data")


def test_axes_name_the_stored_order_and_a_2d_file_needs_them(tmp_path):
    assert np.array_equal(stacked(load([SPIKES.transpose(2, 0, 1)], axes=("neuron", "trial", "time"))), SPIKES)
    assert np.array_equal(stacked(load([SPIKES[:, None]], axes=("trial", None, "time", "neuron"))), SPIKES)
    np.save(tmp_path / "a.npy", SPIKES[0].T)
    assert np.array_equal(stacked(load(tmp_path, axes=("neuron", "time"))), SPIKES[:1])
    with pytest.raises(rl.LoaderError, match=r"a.npy: .*\[3, 4\].*axes="):
        load(tmp_path)


def test_several_keys_are_aligned_and_an_ambiguous_file_lists_them(tmp_path):
    save_h5(
        tmp_path / "a.h5", {"encod": SPIKES, "g/recon": SPIKES[..., :2] + 0.5, "cue": np.arange(6), "few": SPIKES[:2]}
    )
    with pytest.raises(rl.LoaderError, match=r"encod \[6, 4, 3\].*g/recon \[6, 4, 2\].*key="):
        load(tmp_path)
    loader = load(tmp_path, key=["encod", "g/recon", "cue"], batch_size=4)
    assert np.array_equal(stacked(loader, "g/recon"), SPIKES[..., :2] + 0.5) and stacked(
        loader, "cue"
    ).tolist() == list(range(6))
    with pytest.raises(rl.LoaderError, match="number of trials"):
        load(tmp_path, key=["encod", "few"])


def test_nan_is_kept_counted_and_warned_of():
    values = np.where(SPIKES == 0, np.nan, SPIKES)
    with pytest.warns(UserWarning, match="NaN"):
        loader = load([values])
    assert np.array_equal(stacked(loader), values, equal_nan=True)
    assert loader.stats()["counts"] == {"nan_values": (SPIKES == 0).sum()}


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "chunked.hdf5", "v73.mat"])
def test_a_large_session_is_read_by_trials(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "PART_BYTES", 1 << 20)
    WRITERS[name](tmp_path / name, {"train_data": np.full((400, 100, 100), 0.5)})
    load(inputs.recordings(tmp_path / "warm")).batch(0)
    tracemalloc.start()
    assert load(tmp_path / name, batch_size=4).batch(50)["data"].eq(0.5).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6  # of 32 MB


def test_masked_values_do_not_pass_for_recorded_ones():
    masked = np.ma.masked_equal(SPIKES, 0)
    for session in (masked, list(masked), [masked[0], masked[1, :2]], {"train_data": masked}):
        with pytest.raises(rl.LoaderError, match=r"'day'.*filled\(np.nan\)"):
            load({"day": session})
    np.testing.assert_equal(stacked(load([np.ma.array(SPIKES)])), SPIKES)


def test_a_matlab_string_or_categorical_is_not_taken_for_the_numbers_that_point_at_it(tmp_path):
    save_mat73(tmp_path / "a.mat", {"x": SPIKES[:1], "cue": np.array([0xDD000000, 2, 1, 1, 1, 1], np.uint32)})
    with h5py.File(tmp_path / "a.mat", "a") as file:
        file["cue"].attrs.update(MATLAB_class=np.bytes_("categorical"), MATLAB_object_decode=3)
    with pytest.raises(rl.LoaderError, match="no numeric array 'cue'"):
        load(tmp_path, key=["x", "cue"])


def test_keys_with_a_star_do_not_pair_the_arrays_of_different_trials(tmp_path):
    arrays = {f"t{at}/{key}": [[at]] for key in ("x1", "y2") for at in range(4)}
    save_h5(tmp_path / "a.h5", arrays)
    assert stacked(load(tmp_path, key=["t*/x1", "t*/y2"]), "t*/y2").ravel().tolist() == [0, 1, 2, 3]
    del arrays["t1/x1"], arrays["t2/y2"]
    save_h5(tmp_path / "b.h5", arrays)
    with pytest.raises(rl.LoaderError, match=r"b.h5: only one of t\*/x1 and t\*/y2 has the trials 1.* 2"):
        load(tmp_path, key=["t*/x1", "t*/y2"])
