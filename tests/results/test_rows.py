"""What `prepare` writes for a loader with steps."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_loaders as rl
from tests import inputs, speech
from tests.results import folders
from tests.results.folders import read
from tests.streams import by_id


def parquet(loader, out, **keywords):
    rl.prepare(loader, out, format="parquet", **keywords)
    return read(out)


def test_rows_are_in_input_order_though_the_steps_get_each_once_in_batches_of_similar_length(tmp_path):
    raw, log = folders.corpus(tmp_path / "raw", a=150, b=3, c=90), tmp_path / "log"
    loader = folders.loader(raw, drop_last=True).map_batches(folders.Total, fn_constructor_args=[log])
    assert parquet(loader, tmp_path / "out", keep=["id", "year"]) == folders.expected(raw)
    batches = folders.logged(log)
    assert sum(map(len, batches)) == 243 and max(map(len, batches)) == 4
    assert sum(len(batch) * max(batch) for batch in batches) < 1.1 * sum(map(sum, batches))
    assert len(list((tmp_path / "out").glob("*.parquet"))) > 3
    assert rl.table_loader(tmp_path / "out", 300, columns="total", engine="inline").num_samples == 243


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_every_kind_gives_the_rows_of_epoch_0_without_padding(recipe, tmp_path):
    make, open_loader = inputs.RECIPES[recipe]
    loader = open_loader(make(tmp_path / "raw"), engine="inline", seed=3)
    wanted = by_id(loader)
    rows = parquet(loader.map_batches(dict.copy), tmp_path / "out", shard_bytes=1 << 20)
    assert len(rows) == len(wanted)
    for row, sample in zip(rows, wanted, strict=True):
        assert row.pop("file") == loader.locate(sample["id"])["file"] and row.pop("row") >= 0
        assert row.keys() == {name for name in sample if not name.endswith("_lengths")} - {"id", "valid"}
        for name, values in row.items():
            length = sample.get("length" if name == "mel" else f"{name}_lengths")
            np.testing.assert_allclose(values, sample[name] if length is None else sample[name][:length], atol=1e-5)


def test_packed_rows_items_sources_and_parts_of_a_split_are_written_too(tmp_path):
    documents = [{"input_ids": list(range(5, 6 + at % 7))} for at in range(30)]
    speech.manifest(tmp_path / "ids.jsonl", documents)
    packed = rl.token_loader(tmp_path / "ids.jsonl", 16, 2, text="input_ids", eos=1, engine="inline")
    rows = parquet(packed, tmp_path / "packed")
    assert [row["input_ids"] for row in rows] == [row["input_ids"].tolist() for row in by_id(packed)]

    items = [{"x": np.arange(1 + at % 4)} for at in range(9)]
    rows = parquet(rl.dataset_loader(items, 2, engine="inline"), tmp_path / "items")
    assert [(row["row"], row["x"]) for row in rows] == [(at, item["x"].tolist()) for at, item in enumerate(items)]

    path = inputs.write(tmp_path / "a.num", "1 2 3\n4\n5 6\n7 8 9\n")
    source = rl.Loader(inputs.Numbers(), path, max_tokens=4, engine="inline")
    assert [row["values"] for row in parquet(source, tmp_path / "source")] == [[1, 2, 3], [4], [5, 6], [7, 8, 9]]

    raw = folders.corpus(tmp_path / "raw", a=40, b=30)
    part = folders.loader(raw).split([0.5, 0.5])[1]
    keys = [row["id"] for row in folders.expected(raw)]
    wanted = [keys[row["id"]] for row in by_id(part)]
    assert [row["id"] for row in parquet(part, tmp_path / "part", keep="id")] == wanted
    with pytest.raises(rl.LoaderError, match="Prepare each"):
        parquet(rl.mix({"a": part, "b": part}, {"a": 1, "b": 1}), tmp_path / "mixed")


def test_steps_may_return_strings_ragged_rows_and_nulls_and_may_leave_rows_out(tmp_path):
    raw = folders.corpus(tmp_path / "raw", a=100)

    def of_row(at, x):
        return {
            "word": f"é{at}\0",
            "words": ["w"] * (at // 60 * len(x)),
            "large": [value for value in x if value > 80 and at > 20],
            "grid": np.outer(x, np.ones(2, np.float32)).astype(np.float32),
            "maybe": None if at < 70 else "late",
            "span": {"start": at, "name": "n"},
        }

    def step(batch):
        cells = zip(batch["id"].tolist(), batch["x"].tolist(), batch["x_lengths"], strict=True)
        rows = [of_row(at, x[:length]) for at, x, length in cells]
        return {name: [row[name] for row in rows] for name in rows[0]} | {"valid": batch["id"] > 3}

    wanted = [
        {"file": str(raw / "a.jsonl"), "row": at, **made, "grid": made["grid"].tolist()}
        for at, row in enumerate(folders.records("a", 100))
        for made in [of_row(at, row["x"])]
    ]
    assert parquet(folders.loader(raw).map_batches(step), tmp_path / "out", shard_bytes=2 << 20) == wanted[4:]
    assert pq.read_table(tmp_path / "out")["grid"].type == pa.list_(pa.list_(pa.float32()))


def test_kept_columns_are_as_they_were(tmp_path):
    table = pa.table(
        {
            "text": ["Good  Day", "b", "c d e"],
            "id": pa.array([7, None, 9], pa.int16()),
            "when": pa.array([1, 2, None], pa.timestamp("ms", "UTC")),
            "meta": [{"tags": ["a"]}, None, {"tags": []}],
            "file": ["x", "y", None],
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    loader = rl.sentence_loader(tmp_path / "a.parquet", engine="inline")
    rl.prepare(loader, tmp_path / "typed", format="parquet", keep=table.column_names)
    found = pq.read_table(tmp_path / "typed").drop_columns(["file", "row"]).rename_columns({"file_": "file"})
    assert found.equals(table)

    inputs.write(tmp_path / "a.csv", 'text,id,zip,version,score,note\n"a\nb",70,007,1.10,1.5,\n\nc,,12,2.5,2.0,NA\n')
    loader = rl.sentence_loader(tmp_path / "a.csv", 1, engine="inline")
    rows = parquet(loader, tmp_path / "spelt", keep=["text", "id", "zip", "version", "score", "note"])
    assert [list(row.values())[1:] for row in rows] == [
        [0, "a\nb", 70, "007", "1.10", 1.5, ""],
        [1, "c", None, "12", "2.5", 2.0, "NA"],
    ]


def test_the_lines_of_plain_text_and_nested_fields_can_be_kept(tmp_path):
    lines = rl.sentence_loader(inputs.write(tmp_path / "a.txt", "One, two.\n\n 3\n"), engine="inline")
    assert [row["text"] for row in parquet(lines, tmp_path / "lines", keep="text")] == ["One, two.", " 3"]
    with pytest.raises(rl.LoaderError, match=r"a\.txt: keep names 'id', and there is no column"):
        parquet(lines, tmp_path / "lines", keep="id")
    pq.write_table(pa.table({"x": [1, 2], "meta": [{"url": "u"}, None]}), tmp_path / "a.parquet")
    rows = parquet(folders.loader(tmp_path / "a.parquet"), tmp_path / "nested", keep="meta.url")
    assert [row["meta.url"] for row in rows] == ["u", None]


def test_audio_and_images_keep_what_their_manifests_and_folders_say(tmp_path):
    listed = [row | {"uid": 50 - at} for at, row in enumerate(speech.rows(tmp_path, 5))]
    options = {"outputs": "audio", "engine": "inline"}
    clips = rl.audio_loader(speech.manifest(tmp_path / "a.json", listed), None, 2, **options)
    rows = parquet(clips, tmp_path / "listed", keep=["uid", "text", "speaker", "clip"])
    for row, given in zip(rows, listed, strict=True):
        assert [row[name] for name in ("uid", "text", "speaker")] == [given["uid"], given["text"], given["speaker"]]
        np.testing.assert_array_equal(row["audio"], speech.sound(tmp_path / row["clip"]))

    photos = rl.image_loader(inputs.photos(tmp_path / "photos"), 4, 4, engine="inline")
    rows = parquet(photos, tmp_path / "classes", keep="label")
    assert [row["label"] for row in rows] == [row["file"].split("/")[-2] for row in rows]


def test_a_store_takes_steps_and_keeps_keys(tmp_path):
    raw, out = folders.corpus(tmp_path / "raw", a=90, b=20), tmp_path / "out"
    loader = folders.loader(raw).map_batches(lambda batch: batch | {"total": batch["x"].sum(axis=1)})
    rl.prepare(loader, out, keep=["id", "year"], key="id", shard_bytes=1 << 20)
    stored = rl.table_loader(out, 8, columns=["total", "x"], engine="inline")
    assert sum(part.num_samples for part in stored.split([0.5, 0.5])) == 110
    rows = parquet(stored, tmp_path / "again", keep=["id", "year"])
    wanted = folders.expected(raw)
    assert [[row[name] for name in ("id", "year", "total")] for row in rows] == [
        [row[name] for name in ("id", "year", "total")] for row in wanted
    ]
    assert [row["x"] for row in rows] == [row["x"] for row in folders.records("a", 90) + folders.records("b", 20)]


def test_a_bad_sample_is_listed_and_the_other_rows_keep_their_numbers(tmp_path):
    lines = [json.dumps({"id": at, "x": None if at == 4 else [at]}) for at in range(9)]
    path = inputs.write(tmp_path / "a.jsonl", "\n".join([*lines[:2], "{broken", *lines[3:]]))
    loader = folders.loader(path, on_error="skip")
    for _ in range(2):
        with pytest.warns(match="Skipped 2"):
            done = rl.prepare(loader, tmp_path / "out", format="parquet", keep="id")
        assert [(item["file"], item["place"]) for item in done.skipped] == [(str(path), f"line {n}") for n in (3, 5)]
        assert "x is null" in done.skipped[1]["reason"]
    assert [(row["row"], row["id"], row["x"]) for row in read(tmp_path / "out")] == [
        (at, at, [at]) for at in (0, 1, 3, 5, 6, 7, 8)
    ]


def raises(batch):
    return {"y": [1 // (at != 70) for at in batch["id"].tolist()]}


def loses_a_row(batch):
    return {"y": batch["id"][batch["id"] != 70]}


def changes_type(batch):
    return {"y": batch["id"] / 1 if 70 in batch["id"] else batch["id"]}


def changes_type_for_good(batch):
    return {"y": batch["id"] / 1 if batch["id"][0] >= 68 else batch["id"]}


@pytest.mark.parametrize("step", [raises, loses_a_row, changes_type, changes_type_for_good])
def test_a_faulty_step_is_named_with_the_rows_places_and_finished_parts_stay(step, tmp_path):
    raw, out = folders.corpus(tmp_path / "raw", a=68, b=30), tmp_path / "out"
    with pytest.raises(rl.LoaderError, match=rf"{step.__name__}.*These are .*b\.jsonl \(rows (\d+, )*2\b"):
        rl.prepare(folders.loader(raw).map_batches(step), out, format="parquet")
    assert [row["y"] for row in read(out)] == ([1] * 68 if step is raises else list(range(68)))
    for paths in (out, out / "*.parquet", tmp_path / "o*"):
        with pytest.raises(rl.LoaderError, match="out: these results are not complete"):
            rl.table_loader(paths, 4, engine="inline")


def test_what_cannot_be_written_is_refused_before_any_part(tmp_path):
    raw, out, log = folders.corpus(tmp_path / "raw", a=90), tmp_path / "out", tmp_path / "log"
    loader = folders.loader(raw).map_batches(folders.Total, fn_constructor_args=[log])
    with pytest.raises(rl.LoaderError, match="keep names 'uid', and there is no such column, only 'id', 'x', 'year'"):
        parquet(loader, out, keep="uid")
    mine = inputs.write(tmp_path / "mine" / "part-0.parquet", "mine")
    rl.prepare(folders.loader(raw), tmp_path / "store")
    for folder in (mine.parent, mine, tmp_path / "store"):
        with pytest.raises(rl.LoaderError, match="holds something other"):
            parquet(loader, folder)
    with pytest.raises(rl.LoaderError, match="the loader reads this folder"):
        parquet(loader, raw)
    assert not out.exists() and not folders.logged(log) and mine.read_text() == "mine"

    with pytest.raises(rl.LoaderError, match="keep names 'year', which Total then <lambda> also returns"):
        parquet(loader.map_batches(lambda batch: {"year": batch["total"]}), out, keep="year")
    assert len(folders.logged(log)) == 1 and not list(out.glob("*.parquet"))
    with pytest.raises(rl.LoaderError, match="not complete"):
        rl.table_loader(out, 4, engine="inline")
    with pytest.raises(rl.LoaderError, match="'y' with a width that depends on the batch.*'y_lengths'"):
        parquet(folders.loader(raw).map_batches(lambda batch: {"y": batch["x"]}), out)


@pytest.mark.parametrize(
    ("shard_bytes", "step"),
    [
        (1, lambda batch: {"y": batch["x"]}),  # Each part is one batch.
        (1 << 26, lambda batch: {"y": np.stack([batch["x"], batch["x"]], axis=1)}),
        (1 << 26, lambda batch: {"y": batch["x"][:, None] * batch["x"][:, :, None], "y_lengths": batch["x_lengths"]}),
    ],
)
def test_padding_is_refused_on_any_axis_and_across_parts(shard_bytes, step, tmp_path):
    loader = folders.loader(folders.corpus(tmp_path / "raw", a=60)).map_batches(step)
    for _ in range(2):
        with pytest.raises(rl.LoaderError, match="'y' with a width that depends on the batch"):
            parquet(loader, tmp_path / "out", shard_bytes=shard_bytes)


def test_the_lengths_that_a_datasets_step_returns_are_written(ray_cluster, tmp_path):
    made = {"ids": [7, 0, 0], "ids_lengths": 1, "word": ["ab", "c"], "word_lengths": [2, 1]}
    rows = rl.read_table(folders.corpus(tmp_path / "raw", a=2), columns="x").map(lambda row: made)
    assert [{name: row[name] for name in made} for row in parquet(rows, tmp_path / "out")] == [made, made]


@pytest.mark.filterwarnings("ignore:.*Skipped")
@pytest.mark.parametrize("load", [folders.loader, rl.sentence_loader])
def test_a_stores_rows_have_the_numbers_that_they_had_in_their_files(load, tmp_path):
    good = json.dumps({"text": "a b", "x": [1]})
    inputs.write(tmp_path / "raw" / "a.jsonl", "\n".join([good, good, "{broken", good]))
    inputs.write(tmp_path / "raw" / "more" / "a.jsonl", "\n".join([good, "{broken", good]))
    rl.prepare(load(tmp_path / "raw", on_error="skip", engine="inline"), tmp_path / "store")
    rows = parquet(load(tmp_path / "store", on_error="skip", engine="inline"), tmp_path / "out")
    wanted = [("a.jsonl", 0), ("a.jsonl", 1), ("a.jsonl", 3), ("more/a.jsonl", 0), ("more/a.jsonl", 2)]
    assert [(row["file"], row["row"]) for row in rows] == wanted


def test_the_nulls_of_a_step_in_pandas_change_no_other_value(ray_cluster, tmp_path):
    made = {"large": [(1 << 60) + 1, None, 3, 4], "word": ["a", None, "c", "d"]}

    def step(frame):
        import pandas as pd

        return pd.DataFrame({name: pd.array(values)[frame["id"].tolist()] for name, values in made.items()})

    rows = rl.read_table(inputs.write(tmp_path / "a.csv", "x\n1\n2\n3\n4\n"))
    rl.prepare(rows.map_batches(step, batch_format="pandas", batch_size=2), tmp_path / "out", format="parquet")
    assert pq.read_table(tmp_path / "out", columns=list(made)).to_pydict() == made


def test_an_array_of_bytes_or_texts_keeps_what_follows_a_nul(tmp_path):
    made = {"digest": b"a\0b", "word": "c\0d"}
    loader = folders.loader(folders.corpus(tmp_path / "raw", a=1))
    loader = loader.map_batches(lambda batch: {name: np.array([value]) for name, value in made.items()})
    assert parquet(loader, tmp_path / "out")[0].items() >= made.items()


def test_the_parts_of_unfinished_results_are_refused_in_a_list_too(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(ZeroDivisionError):
        parquet(folders.loader(folders.corpus(tmp_path / "raw", a=80)).map_batches(raises), out)
    for paths in (out, out / "*.parquet", sorted(out.glob("*.parquet"))):
        with pytest.raises(rl.LoaderError, match="not complete"):
            rl.table_loader(paths, 4, engine="inline")
