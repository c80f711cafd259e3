"""`table_loader`, against the arrays that the files were written from."""

import datetime
import decimal
import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.kinds.tables import scan
from tests import inputs
from tests.streams import assert_same, by_id, ids


def load(paths, batch_size=4, columns=None, **options):
    return rl.table_loader(paths, batch_size, columns=columns, engine="inline", **options)


def whole(paths, **options):
    return load(paths, 10_000, shuffle=False, **options).batch(0)


def arrays(rows=10, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "image": rng.integers(0, 255, (rows, 2, 3), np.uint8),
        "mask": rng.random((rows, 40)) < 0.2,
        "x": rng.normal(size=(rows, 5)).astype(np.float16),
        "y": rng.integers(-9, 9, rows, np.int16),
        "weight": rng.random(rows, np.float32),
        "flag": rng.random(rows) < 0.5,
    }


def as_table(columns):
    def column(values):
        if values.ndim == 3:
            return pa.FixedShapeTensorArray.from_numpy_ndarray(values)
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if values.ndim == 2 else values

    return pa.table({name: column(values) for name, values in columns.items()})


def save_stream(columns, path):
    with pa.ipc.new_stream(path, as_table(columns).schema) as writer:
        writer.write_table(as_table(columns), 3)


def save_safetensors(columns, path):
    import safetensors.numpy

    safetensors.numpy.save_file(columns, path, {"made by": "a test"})


SAVERS = {
    ".parquet": lambda columns, path: pq.write_table(as_table(columns), path, row_group_size=3),
    ".feather": lambda columns, path: pyarrow.feather.write_feather(as_table(columns), path),
    ".arrow": save_stream,
    ".npz": lambda columns, path: np.savez(path, **columns),
    "-packed.npz": lambda columns, path: np.savez_compressed(
        path, **{k: np.asfortranarray(v) for k, v in columns.items()}
    ),
    ".safetensors": save_safetensors,
    ".pt": lambda columns, path: torch.save({k: torch.from_numpy(v) for k, v in columns.items()}, path),
}


def assert_holds(batch, expected):
    assert set(batch) == {*expected, "id", "valid"}
    for name, values in expected.items():
        assert batch[name].numpy().dtype == values.dtype and np.array_equal(batch[name], values), name


@pytest.mark.parametrize("ending", SAVERS)
def test_columns_keep_their_names_shapes_and_dtypes(ending, tmp_path):
    first, second = arrays(7), arrays(5, 1)
    SAVERS[ending](first, tmp_path / f"part2{ending}")
    SAVERS[ending](dict(reversed(second.items())), tmp_path / f"part10{ending}")
    assert_holds(whole(tmp_path), {name: np.concatenate([first[name], second[name]]) for name in first})
    assert_holds(whole(tmp_path / f"part2{ending}", columns=["y", "x"]), {"y": first["y"], "x": first["x"]})
    assert load(tmp_path).locate(8) == {"file": str(tmp_path / f"part10{ending}"), "row": 1}


@pytest.mark.parametrize("ending", [".npz", ".safetensors", ".pt"])
def test_large_arrays_are_read_where_they_lie(ending, tmp_path, cache, monkeypatch):
    monkeypatch.setattr("raydata_loaders.kinds.tables.shards.PART_BYTES", 1 << 20)
    columns = {"y": np.arange(900), "x": np.random.default_rng(0).random((900, 1000), np.float32)}
    SAVERS[ending](columns, tmp_path / f"a{ending}")
    assert_holds(whole(tmp_path), columns)
    assert sum(path.stat().st_size for path in cache.rglob("*.*")) < 100_000


def test_a_dict_may_hold_tensors_ragged_rows_and_strings():
    half, rows = torch.randn(3, 2).bfloat16(), [np.ones((length, 2), np.float32) for length in (1, 3, 0)]
    loader = load({**arrays(3), "half": half, "frames": rows, "name": np.array(["a", "b", "c"])}, shuffle=False)
    batch = loader.batch(0)
    assert torch.equal(batch.pop("half"), half) and loader.locate(1)["name"] == "b"
    padded = np.array([[1, 0, 0], [1, 1, 1], [0, 0, 0]], np.float32)[:, :, None].repeat(2, 2)
    assert_holds(batch, {**arrays(3), "frames": padded, "frames_lengths": np.array([1, 3, 0])})
    with pytest.raises(rl.LoaderError, match="x has 2, y has 1"):
        load({"x": [1, 2], "y": [1]})


def test_a_saved_hugging_face_dataset(tmp_path):
    import datasets

    features = {"grid": datasets.Array2D((2, 2), "int32"), "label": datasets.ClassLabel(names=["no", "yes"])}
    grids = np.arange(20, dtype=np.int32).reshape(5, 2, 2)
    saved = datasets.Dataset.from_dict({"grid": grids, "label": [0, 1, 1, 0, 1]}, datasets.Features(features))
    saved.save_to_disk(tmp_path / "saved", num_shards=2)
    assert_holds(whole(tmp_path / "saved"), {"grid": grids, "label": np.array([0, 1, 1, 0, 1])})


def test_times_decimals_structs_and_reserved_names(tmp_path):
    table = {
        "id": ["u1", "u2"],
        "valid": [True, False],
        "day": [datetime.date(1970, 1, 3), datetime.date(1970, 1, 1)],
        "price": [decimal.Decimal("1.25"), decimal.Decimal("2.50")],
        "box": [{"w": 1, "tag": "a"}, {"w": 2, "tag": "b"}],
        "words": [["x", "y"], []],
        "file": ["p.png", None],
    }
    pq.write_table(pa.table(table), path := tmp_path / "a.parquet")
    expected = {"valid_": [True, False], "day": np.int32([2, 0]), "price": [1.25, 2.5], "box.w": [1, 2]}
    assert_holds(whole(path), {name: np.asarray(values) for name, values in expected.items()})
    assert set(whole(path, columns="box")) == {"box.w", "id", "valid"}
    found = {"id_": "u1", "box.tag": "a", "words": ["x", "y"], "file_": "p.png"}
    assert load(path).locate(0) == {"file": str(path), "row": 0, **found}


def token_files(folder):
    """The rows of the first file happen to be equally long."""
    lists = [[1, 2, 3]] * 4 + [list(range(length)) for length in (0, 9, 2, 5, 1, 7, 2, 4)]
    folder.mkdir(exist_ok=True)
    pq.write_table(pa.table({"tokens": lists[:4], "kind": ["cat"] * 4, "note": list("abcd")}), folder / "a.parquet")
    table = pa.table({"tokens": lists[4:], "kind": ["dog", "ant"] * 4, "note": list("efghijkl")})
    pq.write_table(table, folder / "b.parquet", row_group_size=3)
    return lists


def test_lists_of_differing_length_are_padded_and_bucketed(tmp_path):
    lists = token_files(tmp_path)
    for loader in (load(tmp_path), load(tmp_path, max_tokens=10)):
        assert [row["tokens"][: row["tokens_lengths"]].tolist() for row in by_id(loader)] == lists
        for batch in loader:
            assert batch["tokens"].shape[1] == batch["tokens_lengths"].max()
            assert batch["tokens"].sum() == sum(sum(lists[at]) for at in batch["id"])
    assert all(batch["tokens"].numel() <= 10 for batch in loader)
    assert set(whole(tmp_path / "a.parquet")) == {"tokens", "id", "valid"}
    with pytest.raises(rl.LoaderError, match=r"b.parquet, row 1.*is over max_tokens=8"):
        load(tmp_path, max_tokens=8)


def test_named_strings_are_classes_and_locate_gives_the_others(tmp_path):
    token_files(tmp_path)
    loader = load(tmp_path, columns=["tokens", "kind"])
    assert loader.labels == {"kind": ["ant", "cat", "dog"]}
    assert [int(row["kind"]) for row in by_id(loader)] == [1] * 4 + [2, 0] * 4
    assert loader.locate(9) == {"file": str(tmp_path / "b.parquet"), "row": 5, "note": "j"}
    assert whole(tmp_path / "a.parquet", columns="kind", labels=loader.labels)["kind"].tolist() == [1] * 4
    with pytest.raises(rl.LoaderError, match="b.parquet, row 1: kind is 'ant', which labels= does not list"):
        whole(tmp_path, columns="kind", labels={"kind": ["dog", "cat"]})


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_store_has_the_stream_the_classes_and_the_strings_of_its_files(shuffle, tmp_path):
    token_files(tmp_path / "raw")
    named, everything = load(tmp_path / "raw", columns=["kind", "tokens"]), load(tmp_path / "raw")
    expected = list(named)
    rl.prepare(named, tmp_path / "named", shuffle=shuffle, shard_bytes=100)
    rl.prepare(everything, tmp_path / "all", shuffle=shuffle)
    shutil.rmtree(tmp_path / "raw")
    assert_same(store := load(tmp_path / "named", shuffle_run=1), expected)
    assert store.state_dict() == named.state_dict() and store.labels == named.labels
    assert_same(load(tmp_path / "all", columns=["kind", "tokens"], shuffle_run=1), expected)
    assert load(tmp_path / "all").locate(9) == {"file": "b.parquet", "row": 5, "kind": "ant", "note": "j"}


def test_chess_shards_and_their_store_are_tables(tmp_path):
    chess = rl.chess_loader(inputs.chess_shards(tmp_path / "raw"), 4, engine="inline")
    rl.prepare(chess, tmp_path / "store")
    for path in ("raw", "store"):
        assert_same(load(tmp_path / path), chess.iter_torch_batches(epoch=0))


CSV = "n,x,ok,code,name\n1,2,true,7,a\n\n-2,2.5e0,FALSE,A/5, b\n+3,,True,8,c\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace(",", ";").replace("2.5e0", "2,5").replace("\n", "\r\n")),
        ("a.tsv.gz", gzip.compress(CSV.replace(",,", ",NA,").replace(",", "\t").encode())),
    ],
)
def test_cells_of_text_become_the_numbers_that_they_spell(name, data, tmp_path):
    with pytest.raises(rl.LoaderError, match=f"{name}: the column 'code' has numbers, and cells.*columns="):
        load(path := inputs.write(tmp_path / name, data), on_error="skip")
    with pytest.warns(UserWarning, match="'x' has nulls"):
        loader = load(path, columns=["n", "x", "ok"], shuffle=False)
    batch = loader.batch(0)
    np.testing.assert_array_equal(batch.pop("x"), [2, 2.5, np.nan])
    assert_holds(batch, {"n": np.array([1, -2, 3]), "ok": np.array([True, False, True])})
    assert loader.locate(1) == {"file": str(path), "row": 1, "line": 4, "code": "A/5", "name": " b"}
    assert load(path, columns="n").locate(1)["name"] == " b"
    with pytest.raises(rl.LoaderError, match="'code' has numbers, and among them 'A/5'"):
        load(path, columns="code")


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize("piece_bytes", [60, 1 << 20])
def test_the_types_of_json_are_those_of_all_records_wherever_pieces_end(piece_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_TEXT_PIECE_BYTES", piece_bytes)
    records = [{"x": 1, "v": [], "late": None, "tags": [], "meta": None}] * 4
    records += [{"x": 2, "v": [1, 2], "late": 3.5, "tags": ["a"], "meta": {"s": "t"}}] * 4
    records += [{"x": 0.5, "v": [0.25], "tags": [], "meta": {"s": "u"}}] * 4
    path = inputs.write(tmp_path / "a.jsonl", "".join(json.dumps(record) + "\n\n" for record in records))
    batch = whole(path)
    np.testing.assert_array_equal(batch.pop("late"), np.repeat([np.nan, 3.5, np.nan], 4))
    expected = {"x": [1, 2, 0.5], "v": [[0, 0], [1, 2], [0.25, 0]], "v_lengths": [0, 2, 1]}
    assert_holds(batch, {name: np.repeat(values, 4, axis=0) for name, values in expected.items()})
    assert load(path).locate(5) == {"file": str(path), "row": 5, "line": 11, "tags": ["a"], "meta.s": "t"}


@pytest.mark.parametrize(
    "column", [[1, None, 3], [[1, 2], None, [3, 4]], [[1], [2, None], []], ["a", None, "b"]], ids=str
)
def test_a_null_that_a_batch_cannot_hold_is_bad_data(column, tmp_path):
    pq.write_table(pa.table({"n": [5, 6, 7], "x": column}), path := tmp_path / "a.parquet")
    with pytest.raises(rl.LoaderError, match=r"a.parquet, row 1: x is null \(1 in all\).*on_error"):
        load(path, columns=["n", "x"])
    assert whole(path, columns="n")["valid"].all()
    skipping = load(path, columns=["n", "x"], on_error="skip", shuffle=False)
    (batch,) = skipping
    assert batch["n"].tolist() == [5, 0, 7] and ids([batch]) == [0, 2] and not batch["x"][1].any()
    assert batch["x"][0].flatten().tolist() == ([0] if column[0] == "a" else np.ravel(column[0]).tolist())
    assert skipping.stats()["skipped"] == [{"id": 1, "file": str(path), "place": "row 1", "reason": "x is null"}]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"x": np.zeros((2, 3), np.float32), "y": np.zeros(2)}, "'y' has float64 in some rows and int64 in others"),
        (
            {"x": np.zeros((2, 4), np.float32), "y": np.arange(2)},
            r"'x' has float32 \[4\] in some rows and float32 \[3\]",
        ),
        ({"x": np.zeros((2, 3), np.float32)}, "'y' is in some rows and not in others"),
    ],
)
def test_a_file_that_differs_from_most_is_named_with_its_column(odd, message, tmp_path):
    for name, columns in zip("abc", [odd, *[{"x": np.ones((2, 3), np.float32), "y": np.arange(2)}] * 2], strict=True):
        pq.write_table(as_table(columns), tmp_path / f"{name}.parquet")
    with pytest.raises(rl.LoaderError, match=f"a.parquet: it does not fit b.parquet: the column {message}"):
        load(tmp_path)
    assert whole(tmp_path, on_error="skip")["y"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("ending", SAVERS)
def test_a_cut_file_is_bad_data(ending, tmp_path):
    SAVERS[ending](arrays(), path := tmp_path / f"a{ending}")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(rl.LoaderError, match=f"a{ending}: it is damaged"):
        load(path)


def test_what_cannot_be_a_batch_is_refused_by_name(tmp_path):
    np.savez(tmp_path / "o.npz", x=np.arange(2), things=np.array([{}, None]))
    refusals = {
        "things holds object": lambda: load(tmp_path / "o.npz"),
        "no column 'z', only 'x', 'things'. Name the columns with columns=": lambda: load(tmp_path / "o.npz", 4, "z"),
        "'grid' differ in more than their first axis": lambda: load({"grid": [[[1], [2, 3]]]}),
        "no column holds numbers": lambda: load({"text": ["a"]}),
        "'raw' holds bytes, which no tensor can": lambda: load({"raw": [b"a"]}, 4, "raw").batch(0),
        "no column of the batch has any": lambda: load({"x": [1]}, max_tokens=4),
    }
    for message, call in refusals.items():
        with pytest.raises(rl.LoaderError, match=message):
            call()
    assert whole(tmp_path / "o.npz", columns="x")["x"].tolist() == [0, 1]


WRITERS = {
    **SAVERS,
    ".parquet": lambda columns, path: pq.write_table(
        as_table(columns), path, compression="none", use_dictionary=False, write_statistics=False
    ),
    ".csv": lambda columns, path: inputs.write(path, "".join(f"{x},y\n" for x in ["x", *columns["x"].ravel()])),
    ".jsonl": lambda columns, path: inputs.write(path, "".join(f'{{"x": {x}}}\n' for x in columns["x"].tolist())),
}


@pytest.mark.parametrize("ending", [".parquet", ".arrow", ".npz", ".safetensors", ".pt", ".csv", ".jsonl"])
def test_other_values_in_a_file_of_the_same_size_refuse_the_state(ending, tmp_path):
    loaders, path, sizes = [], tmp_path / f"a{ending}", set()
    for value in (2, 3):  # As masks, the two have the same bits.
        WRITERS[ending]({"x": np.float32(value) * arrays()["mask"]}, path)
        loaders.append(load(path))
        sizes.add(path.stat().st_size)
    assert len(sizes) == 1
    with pytest.raises(rl.LoaderError, match="contents differ"):
        loaders[1].load_state_dict(loaders[0].state_dict())


def test_a_state_does_not_depend_on_where_the_scan_ends_its_parts(tmp_path, monkeypatch):
    lists = [[1, 2]] * 9000 + [[3], [4, 5, 6]] * 4500
    pq.write_table(pa.table({"x": lists, "y": range(18_000)}), tmp_path / "a.parquet", row_group_size=3000)
    state = load(tmp_path).state_dict()
    monkeypatch.setattr(scan, "CHUNK_BYTES", 1)
    assert load(tmp_path).state_dict() == state


def test_a_column_of_words_with_a_few_numbers_stays_out_in_silence(tmp_path):
    loader = load(inputs.write(tmp_path / "a.csv", "title,x\n1984,1\nEmma,2\nDune,3\n"), shuffle=False)
    assert_holds(loader.batch(0), {"x": np.array([1, 2, 3])})
    assert not loader.stats()["counts"]


def test_numbers_in_quotes_are_asked_about_unless_they_are_ids(tmp_path):
    path = inputs.write(tmp_path / "a.jsonl", '{"x": 1, "y": "2.5", "name": "7"}\n{"x": 2, "y": "3", "name": "b"}\n')
    with pytest.raises(rl.LoaderError, match="a.jsonl, line 1: the column 'y' has numbers in quotes.*columns="):
        load(path)
    assert_holds(load(path, columns="x", shuffle=False).batch(0), {"x": np.array([1, 2])})
    assert_holds(load(inputs.write(path, '{"x": 1, "user_id": "25"}\n')).batch(0), {"x": np.array([1])})


@pytest.mark.parametrize("text", ["n,2019,2020\n1,5,6\n", "0,1,2\n0.5,1.5,2.5\n", ",0,1,2\n0,0.5,1.5,2.5\n"])
def test_a_header_with_numbers_opens_if_the_rows_show_that_it_is_one(text, tmp_path):
    header, row = (line.split(",")[-3:] for line in text.splitlines())
    batch = load(inputs.write(tmp_path / "a.csv", text)).batch(0)
    assert [batch[name].tolist() for name in header] == [[float(cell)] for cell in row]


def test_a_file_with_no_header_loses_no_row(tmp_path):
    years = inputs.write(tmp_path / "years.csv", "land,2020\nPeru,1.5\n")
    with pytest.raises(rl.LoaderError, match="years.csv: .*'2020'.*columns="):
        load(years)
    assert load(years, columns="2020").batch(0)["2020"].tolist() == [1.5]
    path = inputs.write(tmp_path / "a.csv", "5.1,cat\n4.9,dog\n")
    with pytest.raises(rl.LoaderError, match="a.csv: its first row has the number '5.1'.*names="):
        load(path, on_error="skip")
    named = load(path, names=["x", "kind"], shuffle=False)
    assert named.batch(0)["x"].tolist() == [5.1, 4.9] and not named.stats()["counts"]
    with pytest.raises(rl.LoaderError, match="b.csv: .*'0'.*names="):
        load(inputs.write(tmp_path / "b.csv", "0,0\n1,2\n"))


@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [("a", 1, pa.int64()), (7, "b", pa.string()), ("a", [1.5], pa.list_(pa.float64()))],
)
def test_a_map_whose_keys_and_values_differ_in_type_is_located_and_stored(key, value, kind, tmp_path):
    maps = pa.array([[(key, value)], [], None], pa.map_(pa.scalar(key).type, kind))
    pq.write_table(pa.table({"x": [1, 2, 3], "text": ["a b", "c", "d"], "m": maps}), tmp_path / "a.parquet")
    loader = load(tmp_path / "a.parquet")
    expected = [[{"key": key, "value": value}], [], None]
    assert [place["m"] for place in loader.locate([0, 1, 2])] == expected
    assert loader.metadata("m")["m"].to_pylist() == expected
    rl.prepare(loader, tmp_path / "store")
    assert rl.sentence_loader(tmp_path / "store", 2, engine="inline").num_samples == 3


@pytest.mark.parametrize("values", [{0: 7, 1: 9}, {7, 9}, "79", b"79"])
def test_a_column_in_memory_is_not_read_as_its_keys_or_letters(values):
    data = {"text": ["a", "b"], "y": values}
    for call in (
        lambda: load(data),
        lambda: rl.sentence_loader(data, columns="y", engine="inline"),
        lambda: rl.sentence_loader(data, engine="inline").metadata("y"),
    ):
        with pytest.raises(rl.LoaderError, match=f"'y' cannot be read .*list.*, not a {type(values).__name__}"):
            call()


def test_classes_and_names_that_have_no_order_are_refused(tmp_path):
    data = {"kind": ["cat", "dog"]}
    for classes in ({"cat", "dog"}, {"dog": 1, "cat": 0}):
        with pytest.raises(TypeError, match=r"labels\['kind'\], whose order gives the ids, must be a .*list"):
            load(data, columns="kind", labels={"kind": classes})
    assert whole(data, columns="kind", labels={"kind": {"dog": 0, "cat": 1}})["kind"].tolist() == [1, 0]
    with pytest.raises(TypeError, match="names must be a .*list"):
        load(inputs.write(tmp_path / "a.csv", "1,2\n"), names={"x", "y"})


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize("form", [lambda rows: rows, list, lambda rows: rows[:, 1]])
def test_what_a_masked_array_hides_is_null(form):
    values = form(np.ma.masked_equal([[1.5, -999], [2.5, 3.5]], -999))
    np.testing.assert_array_equal(whole({"x": values})["x"], np.ma.array(values).filled(np.nan))


def test_a_table_in_memory_may_have_other_categories_in_each_chunk():
    table = pa.concat_tables(pa.table({"kind": pa.array([name]).dictionary_encode()}) for name in ("dog", "cat"))
    for data in (table, {"kind": table["kind"]}):
        assert whole(data, columns="kind")["kind"].tolist() == [1, 0]


@pytest.mark.parametrize("odd", [pa.int64(), pa.date64()])
def test_times_are_not_joined_with_numbers_whose_unit_is_unknown(odd, tmp_path):
    for name, kind in zip("abc", [odd, pa.timestamp("ms"), pa.timestamp("ns")], strict=True):
        pyarrow.feather.write_feather(pa.table({"t": pa.array([86_400_000], kind)}), tmp_path / f"{name}.arrow")
    with pytest.raises(rl.LoaderError, match="a.arrow: it does not fit b.arrow: .*'t' has int64 .* times in ns"):
        load(tmp_path)
    assert whole(tmp_path, on_error="skip")["t"].tolist() == [86_400_000 * 10**6, 86_400_000]


@pytest.mark.parametrize(("key", "wrap"), [("x.end", lambda time: {"n": 1, "end": time}), ("x", lambda time: [time])])
def test_a_far_date_of_spark_does_not_wrap_round_in_a_struct_or_a_list(key, wrap, tmp_path):
    far = datetime.datetime(9999, 12, 31)
    table = pa.table({"x": [wrap(far)]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    since = far - datetime.datetime(1970, 1, 1)
    assert whole(tmp_path)[key].item() == since // datetime.timedelta(microseconds=1)


def test_a_second_arrow_stream_in_one_file_is_not_lost_in_silence(tmp_path):
    save_stream({"x": np.arange(4)}, path := tmp_path / "a.arrow")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(rl.LoaderError, match="a.arrow, record 5: another Arrow stream follows"):
        load(path)
    assert whole(path, on_error="skip")["x"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_row_of_totals_is_found_wherever_pieces_end(encoding, tmp_path, monkeypatch):
    path = inputs.write(tmp_path / "a.tsv", "name\tx\na\t1\nb\t2\nTotal\t3\n".encode(encoding))
    monkeypatch.setattr(scan, "_TEXT_PIECE_BYTES", path.stat().st_size - 2)
    with pytest.raises(rl.LoaderError, match="line 4: it looks like a row of totals"):
        load(path)


@pytest.mark.parametrize(
    "files",
    [
        {"1.csv": "Price\n" + "1.5\n" * 40, "2.csv": "price\n2.5\n"},
        {"1.jsonl": '{"Price": 1.5}\n' * 40, "2.jsonl": '{"price": 2.5}\n'},
        {"1.jsonl": '{"Price": 1.5}\n' * 40 + '{"price": 2.5}\n'},
    ],
)
def test_a_column_that_is_spelt_in_two_ways_loses_no_value(files, tmp_path):
    for name, text in files.items():
        inputs.write(tmp_path / name, text)
    with pytest.raises(rl.LoaderError, match="the column 'Price' and others 'price'.* columns="):
        load(tmp_path)
    assert whole(tmp_path, columns="price")["price"].tolist() == [1.5] * 40 + [2.5]


def test_bfloat16_rows_of_unequal_length_keep_their_values():
    rows = [torch.full((length,), 1.5, dtype=torch.bfloat16) for length in (1, 2)]
    found = whole({"x": rows}, pad_values={"x": -1})["x"]
    assert (found.dtype, found.tolist()) == (torch.bfloat16, [[1.5, -1], [1.5, 1.5]])


def test_a_step_keeps_64_bit_hashes_exact_and_loses_no_mask():
    loader = load({"x": [1, 2]}, 2)
    assert loader.map_batches(lambda batch: {"h": [2**63 + 1, 1]}).batch(0)["h"].tolist() == [2**63 + 1, 1]
    with pytest.raises(rl.LoaderError, match="No dtype holds both -1 and"):
        loader.map_batches(lambda batch: {"h": [2**63 + 1, -1]}).batch(0)
    with pytest.raises(rl.LoaderError, match="would lose its mask"):
        loader.map_batches(lambda batch: {"h": np.ma.array([1, 2], mask=[0, 1])}).batch(0)
