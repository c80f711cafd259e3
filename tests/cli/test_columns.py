import json
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import raydata_loaders as rl
from tests import documents as docs
from tests.inputs import Numbers, write


def test_a_second_text_column_is_named_with_the_flags_that_take_it(cli, tmp_path):
    path = write(tmp_path / "a.csv", "Q,A,stars\nhow are you,very well thank you,5\nwho is it,it is only me,3\n")
    (note,) = json.loads(cli("inspect", path, "--json"))["notes"]
    assert "also in 'Q'" in note and "'stars'" in note and note in cli("inspect", path)
    flags = shlex.split(note.partition("For pairs, pass ")[2].partition(". For")[0])
    assert {"Q", "A"} <= set(json.loads(cli("inspect", path, *flags, "--json"))["keys"])


def test_unlike_corpora_are_told_apart_and_not_skipped(cli, tmp_path):
    write(tmp_path / "a.csv", "text,label\ngood film,1\n")
    write(tmp_path / "b.tsv", "bad film\t0\nfine film\t1\n")
    docs.jsonl(tmp_path / "c.jsonl", [{"review": "a long and tedious film, all in all"}])
    with pytest.raises(SystemExit, match="not one corpus") as error:
        cli("inspect", tmp_path)
    parts = ["a.csv: 'text', 'label'", "b.tsv: 2 columns and no header", "c.jsonl: 'review'", "**/*.jsonl"]
    assert all(part in str(error.value) for part in parts) and "skip" not in str(error.value).replace(str(tmp_path), "")
    assert "text='review'" in cli("inspect", f"{tmp_path}/**/*.jsonl")
    assert len(json.loads(cli("inspect", tmp_path, "--set", "on_error=skip", "--json"))["bad"]) == 2


def test_one_unlike_file_among_many_is_found_and_a_damaged_one_is_skipped(cli, tmp_path):
    for number in range(40):
        docs.jsonl(tmp_path / f"{number:02}.jsonl", ["some words"])
    write(tmp_path / "02b.parquet", b"junk")
    assert "on_error='skip'" in cli("inspect", tmp_path)
    docs.jsonl(tmp_path / "01.jsonl", [{"body": "other words"}])
    with pytest.raises(SystemExit, match="01.jsonl: 'body'"):
        cli("inspect", tmp_path)


def test_shards_with_one_header_are_one_corpus_whichever_column_is_longer(cli, tmp_path):
    write(tmp_path / "a.csv", "Q,A\none two,one two three\n")
    write(tmp_path / "b.csv", "Q,A\none two three,one two\n")
    assert cli("inspect", tmp_path).endswith("text='A')\n")


@pytest.mark.parametrize("name", ["a.csv", "headless.csv", "a.parquet", "a.npz", "a.safetensors"])
def test_numbers_are_a_table_and_so_is_their_store(name, cli, tmp_path):
    table, path = {"x": np.arange(6) / 4, "y": np.arange(6) + 10}, tmp_path / name
    lines = [f"{x},{y}\n" for x, y in zip(*table.values(), strict=True)]
    {
        "a.csv": lambda: write(path, "x,y\n" + "".join(lines)),
        "headless.csv": lambda: write(path, "".join(lines)),
        "a.parquet": lambda: pq.write_table(pa.table(table), path),
        "a.npz": lambda: np.savez(path, **table),
        "a.safetensors": lambda: safetensors.numpy.save_file(table, path),
    }[name]()
    assert "rl.table_loader" in cli("prepare", path, tmp_path / "store", "--engine", "inline")
    for each in (path, tmp_path / "store"):
        found = json.loads(
            cli("inspect", each, "--batch", 0, "--json", *["--plot", tmp_path / "a.png"] * (each == path))
        )
        batch = eval(found["python"][:-1] + ", engine='inline', shuffle=False)", {"rl": rl}).batch(0)
        assert sorted(batch[key].tolist() for key in batch if key not in ("id", "valid")) == [
            it.tolist() for it in table.values()
        ]
        assert found["recipe"] == "table" and len(found["batch"]) == 6 and "lengths" not in found


def test_a_table_shows_its_classes_and_the_lengths_of_its_lists(cli, tmp_path):
    rows = [{"name": f"n{at}", "x": [0.5] * (at + 1), "y": at, "z": 1, "kind": "ab"[at % 2]} for at in range(6)]
    found = json.loads(cli("inspect", docs.jsonl(tmp_path / "a.jsonl", rows), "--json", "--plot", tmp_path / "a.png"))
    assert found["python"].endswith("columns=['x', 'y', 'z', 'kind'])")
    assert found["tables"] == {"kind": {"a": 3, "b": 3}} and found["lengths"]["max"] == 6


def test_the_store_of_a_users_source_is_a_table(cli, tmp_path):
    path = write(tmp_path / "a.num", "1 2\n3\n")
    rl.prepare(rl.Loader(Numbers(), path, batch_size=2, engine="inline"), tmp_path / "store", freeze_draws=True)
    assert "values" in json.loads(cli("inspect", tmp_path / "store", "--json"))["keys"]


def test_texts_that_may_be_pairs_or_conll_say_how_to_read_them_so(cli, tmp_path):
    write(tmp_path / "pair" / "de.txt", "eins\nzwei\n"), write(tmp_path / "pair" / "en.txt", "one\ntwo\n")
    assert "If those are pairs, pass {'source': " in cli("inspect", tmp_path / "pair")
    path = write(tmp_path / "eng.train", "From O\nParis B-LOC\n\n" * 30)
    assert "format=txt, csv, tsv, jsonl or conll" in cli("inspect", path)
    assert json.loads(cli("inspect", path, "--set", "format=conll", "--json"))["samples"] == 30


def test_times_that_python_cannot_hold_are_shown(cli, tmp_path):
    far = pa.array([2**60, 1], pa.timestamp("ms"))
    columns = {
        "far": far,
        "pair": pa.FixedSizeListArray.from_arrays(far, 1),
        "box": pa.StructArray.from_arrays([far], "t"),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert {"far", "pair", "box.t"} <= set(json.loads(cli("inspect", tmp_path / "a.parquet", "--json"))["keys"])
