"""`prepare` of a Ray Dataset, against the rows that went into it."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data
import torch

import raydata_loaders as rl
from raydata_loaders.columns import sort as sorting
from tests import inputs
from tests.datasets import test_stored_tables as stored
from tests.streams import assert_same, by_id, ids, real, run_ranks, texts
from tests.test_stored import V2

pytestmark = pytest.mark.usefixtures("ray_cluster")


def load(store, batch_size=8, **options):
    return rl.table_loader(store, batch_size, engine="inline", **options)


def blocks(*tables):
    return ray.data.from_arrow([pa.table(table) for table in tables])


def in_pieces(table, count, seed=0):
    """A Dataset of the table's rows, in a random order."""
    order = np.random.default_rng(seed).permutation(len(table))
    return blocks(*(table.take(part) for part in np.array_split(order, count)))


def left_behind(store):
    return sorted(path.name for path in store.iterdir() if path.name[0] != "." and any(path.rglob("*")) or path.suffix)


def test_a_pipeline_that_runs_again_in_other_blocks_resumes_the_first_runs_state(tmp_path):
    rng = np.random.default_rng(0)
    keys, x = rng.permutation(400), rng.random((400, 4), np.float32)
    pq.write_table(pa.table({"uid": [f"u{key}" for key in keys], "n": keys, "x": list(x)}), tmp_path / "raw.parquet")

    class Model:
        def __call__(self, batch):
            # As with a real model, the last bits depend on the size of the batch.
            return {**batch, "x": np.stack(batch["x"]) * np.float32(2 + 2e-7 * (len(batch["n"]) % 3))}

    def run(out, count, batch_size, **options):
        rows = ray.data.read_parquet(str(tmp_path / "raw.parquet"), override_num_blocks=count)
        pool = {"compute": ray.data.ActorPoolStrategy(size=1), "num_cpus": 0.5, "batch_size": batch_size}
        dataset = rows.filter(lambda row: row["n"] % 4).map_batches(Model, **pool)
        assert rl.prepare(dataset, tmp_path / out, key="uid", **options)["samples"] == 300
        assert all(name in dataset.stats() for name in ("Read", "MapBatches(Model)", "Write"))
        return load(tmp_path / out).split([0.8, 0.2], stable=True)[0]

    first = run("first", 2, 64)
    steps, states = run_ranks(first, 2)
    second = run("second", 7, 25, shard_bytes=2000)
    rest = real(run_ranks(second, 3, states[4])[0])
    assert ids(rest) == ids(real(steps[5:]))
    expected = sorted((f"u{key}", 2 * row) for key, row in zip(keys, x, strict=True) if key % 4)
    assert np.allclose(torch.cat([batch["x"] for batch in rest]), [expected[at][1] for at in ids(rest)])
    assert second.locate(17) == {"file": "dataset", "row": 17, "uid": expected[17][0]}
    assert left_behind(tmp_path / "second") == ["index", "manifest.json", "raydata-store.txt", "shards"]


def test_a_keyed_stores_state_survives_half_precision_but_no_change_of_signs_rows_or_labels(tmp_path):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(300, 3)), np.arange(300) % 2.0
    ragged = [rng.normal(size=row % 4) for row in range(300)]

    def stored_loaders(pieces=1, **changed):
        columns = {"uid": range(300), "text": ["a b"] * 300, "x": list(x), "label": labels, "ragged": ragged}
        rl.prepare(in_pieces(pa.table(columns | changed), pieces), tmp_path, key="uid", shard_bytes=30_000 // pieces)
        return load(tmp_path), rl.sentence_loader(tmp_path, columns="label", batch_size=8, engine="inline")

    states = [loader.state_dict() for loader in stored_loaders()]
    for loader, state in zip(stored_loaders(3, x=list(x.astype(np.float16).astype(float))), states, strict=True):
        loader.load_state_dict(state)
    swapped = labels[[1, 0, *range(2, 300)]]
    for changed in ({"x": list(-x)}, {"x": list(x[:, ::-1])}, {"x": list(x[::-1])}, {"label": swapped}):
        for loader, state in zip(stored_loaders(**changed), states, strict=True):
            with pytest.raises(rl.LoaderError, match="floats differ.*strict=False"):
                loader.load_state_dict(state)
            with pytest.warns(UserWarning, match="top of epoch 0"):
                loader.load_state_dict(state, strict=False)


def test_an_older_state_with_no_sketch_of_floats_resumes_a_keyed_store_that_is_prepared_again(tmp_path):
    case = json.loads((V2 / "proc_defaults" / "keyed.json").read_text())
    rl.prepare(ray.data.from_items([{"uid": n, "x": n / 3} for n in range(8)]), tmp_path, key="uid")
    loader = rl.table_loader(tmp_path, 2, engine="inline")
    loader.load_state_dict(case["state"])
    assert next(iter(loader))["uid"].tolist() == case["uids"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_key_gives_the_same_shards_from_any_blocks_and_a_split_that_survives_growth(shuffle, tmp_path, monkeypatch):
    def table(keys):
        return pa.table({"k": keys, "tokens": [list(range(key % 5)) for key in keys], "y": np.array(keys) / 2})

    def held_out():
        return {int(row["k"]) for row in by_id(load(tmp_path).split([0.5, 0.5], stable=True)[1])}

    options = {"key": "k", "shuffle": shuffle, "shard_bytes": 3000}
    keys = list(range(-300, 300, 2))
    assert rl.prepare(in_pieces(table(keys), 1), tmp_path, **options)["shards"] > 2
    before, state, found = held_out(), load(tmp_path).state_dict(), by_id(load(tmp_path))
    order = [int(row["k"]) for row in found]
    assert sorted(order) == keys and (order != keys) == shuffle
    assert all(row["y"] == row["k"] / 2 and row["tokens_lengths"] == row["k"] % 5 for row in found)
    monkeypatch.setattr(sorting, "MOST_FILES", 3)  # Eleven blocks then take three rounds of merging.
    assert rl.prepare(in_pieces(table(keys), 11, 1), tmp_path, **options)["written"] == 0
    assert load(tmp_path).state_dict() == state
    rl.prepare(in_pieces(table(list(range(-300, 300))), 2), tmp_path, **options)
    assert {key for key in held_out() if key % 2 == 0} == before


def test_other_values_under_the_same_keys_refuse_the_state(tmp_path):
    states = []
    for y, label in [([1.0, 2.0], [0, 1]), ([1.0, 2.5], [0, 1]), ([1.0, 2.0], [1, 0])]:
        rl.prepare(blocks({"k": ["a", "b"], "y": y, "label": label}), tmp_path / "store", key="k")
        states.append(load(tmp_path / "store").state_dict())
        rl.prepare(load(tmp_path / "store"), tmp_path / "copy")
        assert_same(load(tmp_path / "copy"), load(tmp_path / "store"))
    assert len({state["fingerprint"] for state in states}) == 3


def test_with_no_key_rows_keep_their_order_and_blocks_agree_on_what_is_ragged(tmp_path):
    def shapes(batch):
        lengths = np.where(batch["id"] < 4, 2, batch["id"] % 3)  # Ray gives the first block a fixed shape.
        frames = [np.full((length, 2), at, np.int16) for length, at in zip(lengths, batch["id"], strict=True)]
        return {**batch, "frames": frames, "image": np.ones((4, 2, 3), np.uint8), "kind": ["b", "a", "b", "c"]}

    dataset = ray.data.range(12, override_num_blocks=3).map_batches(shapes, batch_size=None)
    done = rl.prepare(dataset, tmp_path)
    assert done["shards"] == 3 and "MapBatches(EncodeShards)->Write" in done.stats()
    (batch,) = load(tmp_path, 12, shuffle=False)
    assert batch["id_"].tolist() == list(range(12)) and batch["image"].shape == (12, 2, 3) and "kind" not in batch
    assert batch["frames_lengths"].tolist() == [2, 2, 2, 2, 1, 2, 0, 1, 2, 0, 1, 2]
    assert torch.equal(batch["frames"].sum((1, 2)), 2 * batch["id"] * batch["frames_lengths"])
    assert load(tmp_path, columns="kind").labels == {"kind": ["a", "b", "c"]}
    with pytest.raises(rl.LoaderError, match="Pass key= to prepare"):
        load(tmp_path).split([0.5, 0.5], stable=True)
    rows = rl.read_table(tmp_path, strings=True).take_all()
    assert [(row["kind"], len(row["frames"])) for row in rows if row["id"] == 7] == [("c", 1)]


def test_nulls_are_kept_and_judged_when_the_store_is_opened(tmp_path):
    dataset = blocks({"k": [3, 1], "n": [None, None], "x": [0.5, None]}, {"k": [2, 0], "n": [7, 8], "x": [1.0, 2.0]})
    rl.prepare(dataset, tmp_path, key="k")
    with pytest.raises(rl.LoaderError, match=r"dataset, row 1: n is null \(2 in all\)"):
        load(tmp_path)
    with pytest.warns(UserWarning, match="'x' has nulls, which arrive as NaN"):
        np.testing.assert_array_equal(load(tmp_path, columns="x", shuffle=False).batch(0)["x"], [2, np.nan, 1, 0.5])
    found = rl.read_table(tmp_path, columns="n", on_error="skip").take_all()
    assert sorted((row["id"], row["n"]) for row in found if row["valid"]) == [(0, 8), (2, 7)]


def test_a_store_of_text_rows_opens_in_the_loaders_for_text(tmp_path):
    rows = inputs.sentences(60)
    table = pa.table({"k": range(60), "pair": [{"en": text} for text, _ in rows], "label": [y for _, y in rows]})

    def sentences(store):
        return rl.sentence_loader(tmp_path / store, 4, text="pair.en", columns="label", engine="inline")

    rl.prepare(in_pieces(table, 2), tmp_path / "one", key="k")
    rl.prepare(in_pieces(table, 3), tmp_path / "other", key="k", shard_bytes=500)
    rl.prepare(sentences("one"), tmp_path / "tokens")
    held_out = sorted(ids(load(tmp_path / "one").split([0.5, 0.5], stable=True)[1]))
    for store in ("other", "tokens"):
        loader = sentences(store)
        assert loader.state_dict() == sentences("one").state_dict() and loader.locate(41)["record"] == 42
        assert texts(loader, "pair.en") == [text for text, _ in rows]
        assert sorted(ids(loader.split([0.5, 0.5], stable=True)[1])) == held_out
    packed = [
        rl.token_loader(paths, 128, 4, text="pair.en", engine="inline")
        for paths in (tmp_path / "other", {"pair.en": [text for text, _ in rows]})
    ]
    assert_same(*packed)
    with pytest.raises(rl.LoaderError, match="own input"):
        rl.prepare(sentences("one"), tmp_path / "one")


def failing():
    def fail(batch):
        if 5 in batch["id"]:
            raise ValueError("the model broke")
        return batch

    dataset = ray.data.range(8, override_num_blocks=4).map_batches(fail, batch_size=None)
    dataset.context.max_errored_blocks = -1
    return dataset


BAD = {
    "has no rows": (lambda: ray.data.range(4).filter(lambda row: False), None),
    "failed.*the model broke": (failing, None),
    "'x' has float64 in some rows and int64 in others": (lambda: blocks({"x": [1]}, {"x": [0.5]}), None),
    "'y' is in some rows and not in others": (lambda: blocks({"k": [1]}, {"k": [2], "y": [1]}), "k"),
    "'thing' holds Python objects": (lambda: ray.data.range(2).map(lambda row: {"thing": object()}), None),
    "'k' has 'b' more than once": (lambda: blocks({"k": ["a", "b"]}, {"k": ["c", "b"]}), "k"),
    "key column 'k' has nulls": (lambda: blocks({"k": [1, None]}), "k"),
    "no column 'uid', only k": (lambda: blocks({"k": [1]}), "uid"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_dataset_is_named_and_leaves_no_new_store(message, tmp_path):
    make, key = BAD[message]
    dataset = make()
    allowed = dataset.context.max_errored_blocks
    with pytest.raises(rl.LoaderError, match=message):
        rl.prepare(dataset, tmp_path, key=key)
    assert dataset.context.max_errored_blocks == allowed and not dataset.context.execution_options.preserve_order
    with pytest.raises(rl.LoaderError, match="not complete"):
        load(tmp_path)
    assert not list(tmp_path.glob("scratch/*"))


def test_a_failed_run_leaves_the_old_store_whole(tmp_path):
    rl.prepare(blocks({"id": [7, 8]}), tmp_path)
    with pytest.raises(rl.LoaderError, match="the model broke"):
        rl.prepare(failing(), tmp_path)
    assert load(tmp_path, shuffle=False).batch(0)["id_"].tolist() == [7, 8]


def test_parquet_that_ray_wrote_keeps_its_tensors(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    ray.data.from_numpy(images).write_parquet(str(tmp_path / "raw"))
    assert np.array_equal(load(tmp_path / "raw", shuffle=False).batch(0)["data"], images)


def test_preparing_the_same_rows_again_accepts_the_stored_state(tmp_path):
    rl.prepare(in_pieces(pa.table(stored.ROWS), 2), tmp_path, key="uid", shuffle=True)
    stored.assert_resumes(stored.loader_of("store", tmp_path), "store")


def test_a_readers_own_ids_nulls_and_speakers_come_out_as_they_went_in(ray_cluster, tmp_path):
    path = inputs.write(tmp_path / "a.csv", "id,x,year\n80,1.5,\n70,2.5,1999\n")
    rl.prepare(rl.read_table(path, strings=True), tmp_path / "table", key="id")
    rows = rl.read_table(tmp_path / "table", strings=True).take_all()
    assert [(row["id_"], row["x"], row["year"]) for row in rows] == [(70, 2.5, 1999), (80, 1.5, None)]

    for number in range(12):
        inputs.clip(tmp_path / "clips" / f"p{225 + number}" / "a.wav", 0.1)
    clips = rl.read_audio(tmp_path / "clips").filter(lambda row: row["speaker"] != 4)
    rl.prepare(clips, tmp_path / "store", key="id")
    stored = rl.audio_loader(tmp_path / "store", shuffle=False, engine="inline")
    assert stored.batch(0)["speaker"].tolist() == [0, 1, 2, 3, *range(5, 12)]


def test_a_readers_rows_that_are_not_valid_stay_out_of_the_store(tmp_path):
    pq.write_table(pa.table({"n": [5, None, 7]}), tmp_path / "a.parquet")
    rl.prepare(rl.read_table(tmp_path / "a.parquet", on_error="skip"), tmp_path / "store")
    assert load(tmp_path / "store", shuffle=False).batch(0)["n"].tolist() == [5, 7]
    rl.prepare(blocks({"valid": [True, False]}), tmp_path / "own")
    assert load(tmp_path / "own", shuffle=False).batch(0)["valid_"].tolist() == [True, False]
