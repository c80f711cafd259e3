"""Binning the units of NWB files. Times are whole ticks of a clock, so that the reference needs no floats."""

import datetime
import json
import tracemalloc

import h5py
import numpy as np
import pyarrow.fs as pafs
import pytest

import raydata_loaders as rl
from raydata_loaders.files.location import Location
from raydata_loaders.kinds.sessions import scan, spikes
from tests.kinds.test_sessions import load
from tests.nwb_files import table, write_nwb
from tests.streams import assert_same, by_id
from tests.test_stored import V2

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RATE = 3000
# Out of order, touching, overlapping, of whole bins and not.
SPANS = np.array([(900, 1500), (300, 900), (1400, 2011), (2700, 2701), (2100, 2700)])
TICKS = [np.arange(0, 3000, 30), np.random.default_rng(0).integers(0, 3000, 900), np.zeros(0, int), np.full(300, 960)]


def counted(spans, width, units=TICKS):
    return [
        [
            [int(((at <= unit) & (unit < min(at + width, stop))).sum()) for unit in units]
            for at in range(start, stop, width)
        ]
        for start, stop in spans
    ]


def trials(loader):
    return [row["data"][: row.get("data_lengths")].tolist() for row in by_id(loader.with_options())]


def recording(path, origin=0, dtype=np.float64, **options):
    def seconds(ticks):
        return ((np.asarray(ticks) + origin * RATE) / RATE).astype(dtype)

    columns = table(*seconds(SPANS), go=seconds([1000, np.nan, 1500, np.nan, 2400]))
    return write_nwb(path, list(map(seconds, TICKS)), trials=columns, **options)


@pytest.mark.parametrize("origin, dtype", [(0, "f8"), (-1, "f8"), (86_400, "f8"), (1_700_000_000, ">f8"), (50, "f4")])
@pytest.mark.parametrize("width", [30, 100, 7])
def test_a_spike_on_an_edge_is_in_the_bin_that_begins_there(width, origin, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "PART_BYTES", 700)
    monkeypatch.setattr(spikes, "_SPIKES_AT_ONCE", 128)
    path = recording(tmp_path / "a.nwb", origin, dtype, storage={"chunks": (50,), "compression": "gzip"})
    assert trials(load(path, bin_seconds=width / RATE, batch_size=2)) == counted(SPANS, width)
    around = load(path, bin_seconds=width / RATE, align="go", window=(0.1, 0.2))
    assert trials(around) == counted([(go - 300, go + 600) for go in (1000, 1500, 2400)], width)


def test_a_spike_just_before_an_edge_stays_before_it(tmp_path):
    path = write_nwb(tmp_path / "a.nwb", [[0.1 - 1e-12, 0.3 - 1e-12, 0.4 - 1e-12]], trials=table((0.1, 0.4)))
    assert trials(load(path, bin_seconds=0.1)) == [[[0], [1], [1]]]


def test_a_trial_with_no_event_is_left_out_and_the_others_keep_their_rows(tmp_path):
    path = recording(tmp_path / "a.nwb")
    loader = load(path, bin_seconds=0.02, align="go", window=(0.1, 0.2), shuffle=False)
    assert loader.batch(0)["trial"].tolist() == [0, 2, 4] and loader.locate(2)["trial"] == 4
    assert loader.stats()["counts"] == {"trials_without_event": 2} and "data_lengths" not in loader.batch(0)
    assert_same(load(path, bin_seconds=0.02, align="go", window=(-0.1, 0.2), shuffle=False), loader)
    assert trials(load(path, bin_seconds=0.02, align="go")) == counted([(1000, 1500), (1500, 2011), (2400, 2700)], 60)


def test_a_stable_split_holds_out_the_same_trials_under_any_alignment(tmp_path):
    go = np.where(np.arange(60) % 3, np.arange(60), np.nan)
    path = write_nwb(tmp_path / "a.nwb", [[1.5]], trials=table(*[(at, at + 1) for at in range(60)], go=go))
    parts = [
        load(path, bin_seconds=1, **options).split([0.5, 0.5], stable=True)[1] for options in ({}, {"align": "go"})
    ]
    whole, aligned = (set(part.batch(0)["trial"].tolist()) for part in parts)
    assert aligned == {trial for trial in whole if trial % 3}


def test_a_file_from_pynwb_gives_what_pynwb_reads(tmp_path):
    import pynwb

    made = pynwb.NWBFile("a", "b", datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc))
    rng, rates = np.random.default_rng(1), np.arange(12.0).reshape(4, 3)
    for count in (300, 0, 40):
        made.add_unit(spike_times=np.sort(rng.random(count) * 10), obs_intervals=[[0.0, 4.0], [4.0, 10.0]])
    for start in (0.5, 3.0, 7.25):
        made.add_epoch(start, start * 1.3, tags=["a", "b"])
    made.add_acquisition(pynwb.TimeSeries(name="rates", data=rates, unit="Hz", rate=1.0))
    made.add_acquisition(pynwb.TimeSeries(name="raw", data=rates, unit="V", rate=1.0, conversion=0.5, offset=-2.0))
    with pynwb.NWBHDF5IO(tmp_path / "a.nwb", "w") as io:
        io.write(made)
    with pynwb.NWBHDF5IO(tmp_path / "a.nwb") as io:
        read = io.read()
        volts = read.acquisition["raw"].get_data_in_units()
        units, spans = (
            read.units["spike_times"][:],
            zip(read.epochs.start_time[:], read.epochs.stop_time[:], strict=True),
        )
        edges = [[*np.arange(start, stop, 0.07), stop] for start, stop in spans]
    expected = [np.stack([np.histogram(unit, each)[0] for unit in units], 1).tolist() for each in edges]
    assert trials(load(tmp_path, bin_seconds=0.07, trials="epochs")) == expected
    assert trials(load(tmp_path, key="acquisition/rates/data", axes=("time", "neuron"))) == [rates.tolist()]
    assert trials(load(tmp_path, key="/acquisition/raw/data", axes=("time", "neuron"))) == [volts.tolist()]


def test_the_index_of_an_early_file_is_made_of_region_references(tmp_path):
    with h5py.File(path := recording(tmp_path / "a.nwb"), "a") as file:
        ends, times = file["units"].pop("spike_times_index")[:].tolist(), file["units/spike_times"]
        regions = [times.regionref[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]
        file["units/spike_times_index"] = np.array(regions, h5py.regionref_dtype)
    assert trials(load(path, bin_seconds=0.02)) == counted(SPANS, 60)


DOUBTS = {
    "trials_without_end": (2, {"trials": table((0, 1), (2, np.nan), (3, 3))}),
    "nan_spikes": (2, {"units": [[np.nan, 0.5], [np.nan]]}),
}


@pytest.mark.parametrize("kind", DOUBTS)
def test_what_is_doubtful_is_said(kind, tmp_path):
    cases, changes = DOUBTS[kind]
    write_nwb(tmp_path / "a.nwb", **{"units": [[0.5]], "trials": table((0, 1), (2, 3))} | changes)
    with pytest.warns(UserWarning, match="a.nwb"):
        assert load(tmp_path, bin_seconds=0.1).stats()["counts"] == {kind: cases}


@pytest.mark.parametrize(
    ("spikes", "problem", "total"),
    [([500.0], "none of its spikes lies in a trial", 0), (np.array([0.5, 1e6], np.float32), "too coarse", 1)],
)
def test_odd_spike_times_are_refused_until_they_are_asked_for(spikes, problem, total, tmp_path):
    write_nwb(tmp_path / "a.nwb", [spikes], trials=table((0, 1)))
    with pytest.raises(rl.LoaderError, match=f"a.nwb: .*{problem}.*as_stored=True"):
        load(tmp_path, bin_seconds=0.1, on_error="skip")
    assert load(tmp_path, bin_seconds=0.1, as_stored=True).batch(0)["data"].sum() == total


def test_bins_that_were_not_recorded_or_are_invalid_are_nan(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "PART_BYTES", 700)
    observed = [[(1500, 3000), (0, 1600)], [(0, 960), (1001, 2400)], [], []]
    invalid = (2220, 2281)
    seconds = [np.divide(each, RATE) for each in observed]
    path = recording(tmp_path / "a.nwb", observed=seconds, invalid_times=table(np.divide(invalid, RATE)))
    known = np.zeros((3000, 4), bool)
    for unit, intervals in enumerate(observed):
        for start, stop in intervals:
            known[start:stop, unit] = True
    known[:, 3] = True  # It fires, so its empty list says nothing.
    known[slice(*invalid)] = False
    with pytest.warns(UserWarning, match="a.nwb: by its obs_intervals or invalid_times.*NaN"):
        loader = load(path, bin_seconds=0.02)
    for found, counts, (start, stop) in zip(trials(loader), counted(SPANS, 60), SPANS, strict=True):
        whole = [known[at : min(at + 60, stop)].all(axis=0) for at in range(start, stop, 60)]
        np.testing.assert_array_equal(found, np.where(whole, counts, np.nan))
    assert trials(load(path, bin_seconds=0.02, as_stored=True)) == counted(SPANS, 60)


def series(path, **factors):
    stored = np.arange(-12, 12, dtype=np.int16).reshape(8, 3) * 2000
    write_nwb(path, arrays={"acquisition/lfp/data": stored, "acquisition/lfp/channel_conversion": [1.0, 2.0, 4.0]})
    with h5py.File(path, "a") as file:
        file["acquisition/lfp/data"].attrs.update(factors)
    return stored


@pytest.mark.parametrize("key", ["acquisition/lfp/data", "acquisition/*/data"])
def test_an_array_comes_in_its_unit(key, tmp_path):
    stored = series(tmp_path / "a.nwb", conversion=0.25, offset=3.0)
    axes = ("trial", "time", "neuron") if "*" in key else ("time", "neuron")
    assert trials(load(tmp_path, key=key, axes=axes)) == [(stored * 0.25 * [1, 2, 4] + 3).tolist()]
    assert trials(load(tmp_path, key=key, axes=axes, as_stored=True)) == [stored.tolist()]


def test_a_store_that_is_prepared_again_keeps_no_values_of_the_other_kind(tmp_path):
    stored = series(tmp_path / "raw" / "a.nwb")
    series(tmp_path / "raw" / "b.nwb")
    options = {"key": "acquisition/lfp/data", "axes": ("time", "neuron")}
    rl.prepare(load(tmp_path / "raw", as_stored=True, **options), tmp_path / "store")
    assert trials(load(tmp_path / "store", as_stored=True)) == [stored.tolist()] * 2
    rl.prepare(load(tmp_path / "raw", **options), tmp_path / "store")
    assert trials(load(tmp_path / "store")) == [(stored * [1, 2, 4]).tolist()] * 2
    with pytest.raises(rl.LoaderError, match="prepared with as_stored=False"):
        load(tmp_path / "store", as_stored=True)


@pytest.mark.parametrize(
    "changes, options, message",
    [
        ({}, {"bin_seconds": None}, "spike times.*bin_seconds=.*key="),
        ({}, {"trials": "epochs"}, "no table 'epochs', only trials.*trials="),
        ({}, {"align": "cue"}, "no column 'cue'.*only go, start_time, stop_time.*align="),
        ({}, {"align": "go"}, "none of the 1 rows"),
        ({}, {"bin_seconds": 1e-12}, "one trial is over the limit"),
        ({"units": None}, {}, "no units.*key="),
        ({"trials": {}}, {}, "no table of trials"),
        (
            {"units": None, "arrays": {"units/spike_times": [1.0, 2.0], "units/spike_times_index": [1]}},
            {},
            "not divide",
        ),
    ],
)
def test_a_file_that_does_not_fit_is_named_with_the_way_out(changes, options, message, tmp_path):
    write_nwb(tmp_path / "a.nwb", **{"units": [[0.5]], "trials": table((0, 1), go=[np.nan], cue=["left"])} | changes)
    with pytest.raises(rl.LoaderError, match=f"a.nwb: .*{message}"):
        load(tmp_path, **{"bin_seconds": 0.1} | options)


@pytest.mark.parametrize(
    "options",
    [{"bin_seconds": 0}, {"bin_seconds": "1"}, {"bin_seconds": np.inf}, {"window": (1, 1)}, {"trials": "epochs"}]
    + [{"bin_seconds": 1} | more for more in ({"window": 1}, {"window": (1, -1)}, {"key": "x"}, {"align": None})],
)
def test_wrong_keywords_are_named_before_any_file_is_read(options):
    with pytest.raises((rl.LoaderError, TypeError), match=list(options)[-1]):
        load("nowhere", **options)


def test_a_cut_file_is_skipped_and_other_arrays_beside_the_files_are_passed_over(tmp_path):
    (tmp_path / "b.nwb").write_bytes(recording(tmp_path / "a.nwb").read_bytes()[:5000])
    np.save(tmp_path / "waveforms.npy", np.ones((2, 2, 2)))
    loader = load(tmp_path, bin_seconds=0.02, on_error="skip")
    assert [session.name for session in loader.sessions] == ["a"] and len(loader.stats()["skipped"]) == 1


def test_a_store_keeps_the_bins_and_refuses_others(tmp_path):
    options = {"bin_seconds": 0.02, "align": "go", "window": (0.1, 0.2)}
    loader = load(recording(tmp_path / "raw" / "a.nwb"), batch_size=2, **options)
    rl.prepare(loader, tmp_path / "store")
    for given in ({}, options):
        (stored := load(tmp_path / "store", batch_size=2, **given)).load_state_dict(loader.state_dict())
        assert_same(stored, loader.with_options())
    for name, value in {"bin_seconds": 0.01, "window": None, "align": "start_time"}.items():
        with pytest.raises(rl.LoaderError, match=f"prepared with {name}="):
            load(tmp_path / "store", **options | {name: value})
    with pytest.raises(rl.LoaderError, match="bin_seconds was 0.02"):
        load(tmp_path / "raw", batch_size=2, **options | {"bin_seconds": 0.01}).load_state_dict(loader.state_dict())


def test_a_saved_position_in_binned_trials_holds_in_the_file_and_in_its_store():
    case = json.loads((V2 / "spikes" / "case.json").read_text())
    for name in ("day.nwb", "store"):
        (loader := load(V2 / "spikes" / name, **case["options"])).load_state_dict(case["state"])
        assert {key: values.tolist() for key, values in next(iter(loader)).items()} == case["batch"]


def test_only_the_spikes_of_a_large_remote_file_are_fetched(tmp_path, monkeypatch):
    recording(tmp_path / "a.nwb", arrays={"acquisition/raw/data": np.zeros(40 << 20, np.uint8)})
    fetched, get = [], Location.get
    monkeypatch.setattr(Location, "get", lambda *args: fetched.append(len(data := get(*args))) or data)
    loader = load("a.nwb", bin_seconds=0.02, filesystem=pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem()))
    assert trials(loader) == counted(SPANS, 60) and 0 < sum(fetched) < 4 << 20


def test_neither_the_spikes_nor_their_counts_are_ever_in_memory_whole(tmp_path, monkeypatch):
    for module, name, value in (
        (scan, "PART_BYTES", 1 << 20),
        (spikes, "_SPIKES_AT_ONCE", 1 << 14),
        (spikes, "_SPOOLED_BYTES", 1 << 20),
    ):
        monkeypatch.setattr(module, name, value)
    load(recording(tmp_path / "warm.nwb"), bin_seconds=1).batch(0)
    units = [(np.arange(2_000_000) + 0.5) / 2000] + [[]] * 7
    path = write_nwb(tmp_path / "a.nwb", units, trials=table(*[(at, at + 10) for at in range(0, 1000, 10)]))
    tracemalloc.start()
    data = load(path, bin_seconds=0.001, batch_size=1).batch(50)["data"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data[..., 0].eq(2).all() and data.sum() == 20_000 and peak < 8e6  # of 16 MB of spikes and 32 MB of counts


def test_ray_gives_the_same_bins_to_a_loader_and_to_a_dataset(ray_cluster, tmp_path):
    path = recording(tmp_path / "a.nwb")
    assert trials(rl.session_loader(path, bin_seconds=0.02, batch_size=2)) == counted(SPANS, 60)
    rows = rl.read_sessions(path, bin_seconds=0.02, align="go", window=(0.1, 0.2)).take_all()
    expected = counted([(go - 300, go + 600) for go in (1000, 1500, 2400)], 60)
    assert {row["trial"]: row["data"].tolist() for row in rows} == dict(zip((0, 2, 4), expected, strict=True))


@pytest.mark.parametrize(("of_spikes", "of_trials"), [(1000, 1), (1, 1000)])
def test_spikes_and_trials_in_different_units_are_refused(of_spikes, of_trials, tmp_path):
    spans = np.array([(at, at + 1) for at in range(20)]) * of_trials
    path = write_nwb(tmp_path / "a.nwb", [np.arange(0.005, 20, 0.01) * of_spikes], trials=table(*spans))
    with pytest.raises(rl.LoaderError, match="a.nwb: .*units seem to differ.*as_stored=True"):
        load(path, bin_seconds=0.5)
    assert load(path, bin_seconds=0.5, as_stored=True).batch(0)["data"].sum() == (2 if of_spikes > 1 else 2000)
