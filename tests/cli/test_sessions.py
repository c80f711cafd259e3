import json

import h5py
import numpy as np
import pytest

import raydata_loaders as rl
from raydata_loaders.files.listing import list_files
from raydata_loaders.files.location import resolve
from raydata_loaders.kinds.sessions.kind import nwb_advice
from tests.nwb_files import table, write_nwb

ONE, TWO = table((0, 1)), table((0, 1), (1, 2))
SERIES = {"a/small/data": np.ones((4, 2)), "a/large/data": np.ones((9, 3)), "a/large/timestamps": np.ones(90)}


def advice(path, **given):
    return nwb_advice(list_files([resolve(path)], None).file(0), given)


@pytest.mark.parametrize(
    "contents, keywords, named",
    [
        ({"units": [[0.5]], "trials": ONE, "stimuli": TWO}, {"bin_seconds": 0.02}, "stimuli (2 rows), trials (1 rows)"),
        ({"units": [[0.5]], "a": ONE, "b": TWO}, {"bin_seconds": 0.02, "trials": "b"}, "a (1 rows)"),
        ({"units": [[0.5]] * 300, "epochs": table((0, 5000))}, {"bin_seconds": 0.1, "trials": "epochs"}, "epochs"),
        ({"arrays": SERIES}, {"key": "a/large/data", "axes": ("time", "neuron")}, "a/small/data [4, 2]"),
    ],
)
def test_the_keywords_that_an_nwb_file_needs_open_it(contents, keywords, named, tmp_path):
    found = advice(path := write_nwb(tmp_path / "a.nwb", **contents))
    assert found.keywords == keywords and named in found.note
    assert rl.session_loader(path, engine="inline", **keywords).num_samples


def test_what_was_given_stands(tmp_path):
    path = write_nwb(tmp_path / "a.nwb", [[0.5]], arrays=SERIES, a=ONE, b=TWO)
    assert advice(path, trials="a").keywords == {"bin_seconds": 0.02}
    assert advice(path, bin_seconds=1).keywords == {"trials": "b"} and not advice(path, key="a/small/data").keywords


def test_a_file_with_nothing_to_train_on_says_what_it_lacks(tmp_path):
    with pytest.raises(rl.LoaderError, match="no table of intervals"):
        advice(write_nwb(tmp_path / "a.nwb", [[0.5]], invalid_times=ONE))


def test_inspect_bins_spike_times_and_names_a_file_that_has_none(cli, tmp_path):
    printed = cli("inspect", write_nwb(tmp_path / "a.nwb", [[0.5]], trials=TWO).parent)
    assert "bin_seconds=0.02)" in printed and "trials (2 rows)" in printed
    with pytest.raises(SystemExit, match=r"b\.nwb: it has no table of intervals"):
        cli("inspect", write_nwb(tmp_path / "b.nwb", [[0.5]], invalid_times=ONE))


def test_lfads_files_get_their_key_and_unlike_recordings_are_not_skipped(cli, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train_encod_data"] = file["train_recon_data"] = np.ones((4, 3, 2))
    assert "key='train_encod_data'" in cli("inspect", tmp_path)
    np.save(tmp_path / "b.npy", np.ones((4, 3, 2)))
    with pytest.raises(SystemExit, match=r"other keywords than the rest:\n.*a\.h5: it has train_encod_data"):
        cli("inspect", tmp_path)


def test_inspect_takes_from_a_state_that_a_batch_is_a_whole_session(cli, tmp_path):
    np.save(tmp_path / "a.npy", np.ones((70, 2, 3)))
    (tmp_path / "state").write_text(json.dumps(rl.session_loader(tmp_path / "a.npy", engine="inline").state_dict()))
    found = json.loads(cli("inspect", tmp_path / "a.npy", "--state", tmp_path / "state", "--json"))
    assert sorted(sample["trial"] for sample in found["batch"]) == list(range(70))
