"""The columns of every kind, from files, stores and object storage, and what a state knows of a choice."""

import functools
import json
import operator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from ray.data.expressions import col

import raydata_loaders as rl
from raydata_loaders.batches.selection import Selection
from raydata_loaders.files import disk
from tests import inputs, s3
from tests.choosing.rows import as_files, epoch, loader_over, plain_rows
from tests.streams import assert_same, ids, run_ranks

# For each recipe: a column of classes, and what a sample's other columns must be, given its place and its row.
COLUMNS = {
    "bytes": ("file", lambda place, row, loader: {"offset": place["offset"]}),
    "chess": ("file", lambda place, row, loader: {"all_vals": row["all_vals"].item()}),
    "sentences": (
        "label",
        lambda place, row, loader: {"length": row["text_lengths"], "label": loader.labels["label"][row["label"]]},
    ),
    "sessions": (
        "session",
        lambda place, row, loader: {
            "trial": place["trial"],
            "length": len(row["data"]),
            "session": loader.sessions[row["session"]].name,
        },
    ),
    "audio": (
        "speaker",
        lambda place, row, loader: {
            "seconds": pytest.approx(soundfile.info(place["file"]).duration, abs=1e-9),
            "speaker": place["file"].split("/")[-2],
        },
    ),
    "images": ("label", lambda place, row, loader: {"label": place["file"].split("/")[-2]}),
}


def choices(loader, column):
    first = loader.metadata(column)[column][0].as_py()
    return [
        loader.filter(pc.field(column) != first),
        loader.select([1, 2, 5], invert=True),
        loader.resample(column),
        loader.split([1, len(set(loader.metadata(column)[column].to_pylist())) - 1], by=column)[1],
    ]


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_each_kind_has_its_columns_and_its_store_makes_the_same_choices(recipe, tmp_path):
    (make, load), (column, expected) = inputs.RECIPES[recipe], COLUMNS[recipe]
    loader = load(make(tmp_path / "raw"), engine="inline")
    table = loader.metadata().to_pylist()
    assert [row["id"] for row in table] == list(range(loader.num_samples))
    for batch in epoch(loader):
        for at, sample in enumerate(batch["id"].tolist()):
            place, row = loader.locate(sample), {key: values[at] for key, values in batch.items()}
            wanted = {"file": place["file"], **expected(place, row, loader)}
            assert {name: table[sample][name] for name in wanted} == wanted
    chosen = choices(loader, column)
    assert sorted(ids(epoch(chosen[0]))) == [row["id"] for row in table if row[column] != table[0][column]]
    rl.prepare(loader, tmp_path / "store", shuffle=True)
    store = load(tmp_path / "store", engine="inline", shuffle_run=1)
    for one, other in zip(chosen, choices(store, column), strict=True):
        assert ids(epoch(one)) == ids(epoch(other))


@pytest.mark.parametrize("kind", ["buckets", "best fit"])
def test_a_store_that_is_laid_out_gives_just_the_chosen_samples(kind, tmp_path):
    def load(path):
        if kind == "buckets":
            return rl.sentence_loader(path, max_tokens=30, engine="inline")
        return rl.token_loader(path, 16, 4, engine="inline")

    def samples(loader):
        if kind == "buckets":
            return sorted(ids(loader))
        rows = [row for batch in loader for row in loader.locate(batch["id"].tolist())]
        return sorted(each["document"] for row in rows for each in row["documents"])

    rl.prepare(load(as_files(plain_rows(200), tmp_path / "raw")), tmp_path / "store", shuffle=True)
    store = load(tmp_path / "store")
    lengths = store.metadata()["length"].to_pylist()
    assert samples(store.select([7, 90], invert=True)) == [at for at in range(200) if at not in (7, 90)]
    assert samples(store.filter(col("length") > 4)) == [at for at in range(200) if lengths[at] > 4]
    assert len({lengths[at] for at in samples(store.resample("length"))}) == 6


def test_ray_gives_the_inline_stream_of_each_choice(ray_cluster, tmp_path):
    rows = plain_rows()
    parts = {kind: loader_over(kind, rows, tmp_path / kind) for kind in ("dict", "items")}
    parts = {
        "filter": parts["dict"].filter(col("score") > 1),
        "resample": parts["dict"].resample("label"),
        "items": parts["items"].batch_by("label", 2, 2),
    }
    parts["tokens"] = rl.token_loader(as_files(rows, tmp_path / "tokens"), 16, 2, engine="inline").resample("label")
    for loader in parts.values():
        assert_same(loader.with_options(engine="ray"), loader)
    fetched = rl.sentence_loader(tmp_path / "tokens").metadata("author")  # Tasks copy the column.
    assert fetched["author"].to_pylist() == [row["author"] for row in rows]


def test_a_manifest_has_its_spans_seconds_its_texts_and_its_other_keys(tmp_path):
    inputs.clip(tmp_path / "a.wav", 2.0)
    spans = [(0.0, 0.7, "one two", 0.9), (0.5, 1.25, "three", 0.2)]
    lines = [
        {"audio_filepath": "a.wav", "offset": a, "duration": b, "text": text, "snr": snr} for a, b, text, snr in spans
    ]
    loader = rl.audio_loader(inputs.write(tmp_path / "m.jsonl", "\n".join(map(json.dumps, lines))), engine="inline")
    assert loader.metadata(["seconds", "text", "snr"]).to_pylist() == [
        {"id": at, "seconds": seconds, "text": text, "snr": snr} for at, (_, seconds, text, snr) in enumerate(spans)
    ]
    assert ids(loader.filter((col("seconds") <= 0.7) & col("text").str.contains("two"))) == [0]


def test_a_source_and_the_datasets_of_other_libraries_have_what_they_know_without_an_item(tmp_path):
    inputs.write(tmp_path / "a.num", "1 2\n3\n4 5 6\n")
    own = rl.Loader(inputs.Numbers(), tmp_path / "a.num", 2, engine="inline")
    assert sorted(ids(own.filter(col("length") > 1))) == [0, 2]

    class Folder:
        classes, targets = ["cat", "dog"], [1, 0, 1]

        def __len__(self):
            return 3

    Folder.__getitem__ = None
    assert rl.dataset_loader(Folder(), 2, engine="inline").metadata()["label"].to_pylist() == ["dog", "cat", "dog"]
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"id": [7, 8, 9], "label": ["x", "y", "x"], "v": [[1]] * 3})
    rows = rows.class_encode_column("label").select([2, 1]).with_transform(lambda batch: 1 / 0)
    assert rl.dataset_loader(rows, 2, engine="inline").metadata().to_pydict() == {
        "id": [0, 1],
        "id_": [9, 8],
        "label": ["x", "y"],
    }


def test_a_name_means_what_it_does_in_a_batch_and_a_decimal_what_the_file_says(tmp_path):
    path = inputs.write(tmp_path / "a.tsv", "id\tfile\tlength\ttext\tscore\nk1\tf\t70\ta b\t0.7\nk2\tg\t80\tc\tNaN\n")
    with pytest.warns(UserWarning, match="missing"):
        loader = rl.sentence_loader(path, columns=["length", "score"], engine="inline")
    assert loader.metadata(["id_", "file_", "length", "length_", "score"]).to_pylist() == [
        {"id": 0, "id_": "k1", "file_": "f", "length": 70, "length_": 2, "score": 0.7},
        {"id": 1, "id_": "k2", "file_": "g", "length": 80, "length_": 1, "score": None},
    ]
    kept = loader.filter(col("score") >= 0.7)
    assert ids(kept) == [0] and kept.stats()["counts"]["nulls_in_filters"] == 1
    assert kept.stats()["choices"] == [{"how": "filter(col('score') >= 0.7)", "kept": 1, "of": 2}]


@pytest.mark.parametrize("form", ["files", "store", "shuffled store"])
def test_a_tables_numbers_are_right_for_any_stretch_of_its_parts(form, tmp_path, monkeypatch):
    monkeypatch.setattr(Selection.chunks, "__defaults__", (700,))
    values = np.random.default_rng(0).permutation(3000)
    for number, part in enumerate(np.split(values, [1, 900, 1400])):
        table = pa.table({"v": part, "wide": [[0.5] * 40] * len(part)})
        pq.write_table(table, inputs.write(tmp_path / "files" / f"{number}.parquet", b""))
    loader = rl.table_loader(tmp_path / "files", 3000, shuffle=False, engine="inline")
    if form != "files":
        rl.prepare(loader, tmp_path / form, shuffle=form != "store", shard_bytes=300_000)
        loader = rl.table_loader(tmp_path / form, 3000, shuffle=False, engine="inline")
    for kept in (np.arange(3000), np.arange(5, 2900, 3), np.arange(0, 3000, 50)):
        assert loader.select(kept).metadata("v")["v"].to_pylist() == values[kept].tolist()
        assert ids(loader.select(kept).filter(col("v") < 999)) == kept[values[kept] < 999].tolist()


def test_a_number_in_the_name_of_a_csv_files_folder_is_a_column(tmp_path):
    for year in (2023, 2024):
        inputs.write(tmp_path / f"data/year={year}/a.csv", "text,n\na b,1\nc,2\n")
    loader = rl.sentence_loader(tmp_path / "data", shuffle=False, engine="inline")
    assert loader.metadata("year")["year"].to_pylist() == [2023, 2023, 2024, 2024]
    assert sorted(ids(loader.filter(col("year") > 2023))) == [2, 3]


def test_rows_keep_their_columns_where_others_were_skipped(tmp_path):
    path = inputs.write(tmp_path / "a.jsonl", '{"text": "a", "k": 1}\nbroken\n{"text": "b", "k": 3}\n')
    for load in (rl.sentence_loader, lambda path, **options: rl.token_loader(path, 8, 2, **options)):
        assert load(path, on_error="skip", engine="inline").metadata("k")["k"].to_pylist() == [1, 3]


@pytest.mark.parametrize("field", [col, pc.field])
def test_expressions_that_differ_anywhere_never_share_a_cached_result(field):
    loader = rl.table_loader({"n": np.arange(300)}, 300, shuffle=False, engine="inline")
    isin = field("n").is_in if field is col else field("n").isin
    for other in (250, 251):
        listed = [*range(50), other, *range(50, 100)]
        assert ids(loader.filter(isin(listed))) == sorted(listed)
    for first in (0, 1):  # A long chain, which differs at its root's far end
        chain = functools.reduce(operator.or_, [field("n") == at for at in (first, *range(100, 250))])
        assert ids(loader.filter(chain))[0] == first
    kept = [field("n") < 7, field("n") > 7, field("n") <= 7, field("n") < 8.5, field("n") * 2 < 7]
    assert [loader.filter(each).num_samples for each in kept] == [7, 292, 8, 9, 4]


@pytest.fixture(scope="module")
def bucket():
    with s3.serve() as server:
        yield server


def every_member(loader, column, value):
    loader.metadata()
    chosen = loader.filter(pc.field(column) != value).select([0], invert=True).split([1, 1], by=column)[0]
    for each in (chosen, loader.resample(column), loader.batch_by(column, 2, 2)):
        assert len(each) and each.skip(1).state_dict() and each.stats()


@pytest.mark.parametrize("recipe", ["audio", "images", "sessions", "sentences"])
def test_no_member_requests_a_payload(recipe, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_FREE_SHARE", 0)
    make, load = inputs.RECIPES[recipe]
    if recipe == "sentences":
        raw, load = (
            as_files([row for row in plain_rows(48) if row["label"] != "d"], tmp_path / "raw"),
            rl.sentence_loader,
        )
        options = {"engine": "inline", "columns": "label"}
    else:
        raw, options = make(tmp_path / "raw"), {"engine": "inline"}
    rl.prepare(load(raw, **options), tmp_path / "store")
    column = COLUMNS[recipe][0]
    for form in ("raw", "store"):
        bucket.upload(tmp_path / form, f"{recipe}/{form}")
        loader = load(bucket.uri(f"{recipe}/{form}"), limits={"staged_bytes": 1}, **options)
        bucket.log.clear()
        value = loader.metadata(column)[column][0].as_py()
        if (recipe, form) == ("images", "store"):  # Its labels lie beside the images, and are fetched once.
            assert bucket.requests(f"{recipe}/") <= 2
            bucket.log.clear()
        every_member(loader, column, value)
        assert not [path for method, path, _ in bucket.log if method != "HEAD"]
        next(iter(loader.resample(column)))
        assert bucket.log or (recipe, form) in [("sentences", "raw"), ("sessions", "raw")]  # The cache has those.


def test_a_column_that_the_index_lacks_is_fetched_once_and_alone(bucket, tmp_path):
    rng = np.random.default_rng(0)
    table = pa.table(
        {"x": np.arange(300), "lang": ["en", "de", "sw"] * 100, "blob": [rng.bytes(20_000) for _ in range(300)]}
    )
    pq.write_table(table, inputs.write(tmp_path / "t" / "a.parquet", b""))
    bucket.upload(tmp_path / "t", "wide")
    options = {"columns": "x", "engine": "inline", "cache_dir": bucket.uri("cache")}
    loader = rl.table_loader(bucket.uri("wide"), 8, **options)
    bucket.log.clear()
    assert loader.metadata("lang")["lang"].to_pylist() == table["lang"].to_pylist()
    assert 0 < bucket.fetched("wide") < table.nbytes / 5
    loader = rl.table_loader(bucket.uri("wide"), 8, **options)
    bucket.log.clear()
    every_member(loader, "lang", "en")
    assert not bucket.fetched("wide")
    assert sorted(ids(loader.filter(col("lang") == "sw"))) == list(range(2, 300, 3))


# States


def test_a_state_knows_its_choice_by_the_samples_and_refuses_another(tmp_path):
    loader = loader_over("sentences", plain_rows(), tmp_path)
    low, high = loader.filter(col("n") < 24), loader.filter(col("n") >= 24)
    shapes = [loader, low, high, low.resample("label"), low.resample("label", 0.5), low.resample("author")]
    shapes += [
        low.resample("label", weights=dict(zip("abcd", each, strict=True))) for each in ([1, 2, 3, 4], [1, 2, 3, 5])
    ]
    shapes += [low.batch_by("label", 2, 2), low.batch_by("label", 1, 4), *loader.split([0.5, 0.5], by="author")]
    for one in shapes:
        for other in shapes:
            for strict in (True, False) if other is not one else ():
                with pytest.raises(rl.LoaderError, match="another (stream|choice)"):
                    other.load_state_dict(one.state_dict(), strict=strict)
    with pytest.raises(rl.LoaderError, match=r"were the 24 of filter\(col\('n'\) < 24\), and are the 24 of filter"):
        high.load_state_dict(low.state_dict())
    same = loader.select(range(24))
    same.load_state_dict(run_ranks(low, 2)[1][0])
    assert_same(same, epoch(low)[2:])


def test_a_choice_by_a_key_outlives_new_files_and_one_by_ids_does_not(tmp_path):
    rows = plain_rows()

    def loaders():
        loader = rl.sentence_loader(tmp_path, 4, columns="label", vocab=vocab, engine="inline")
        kept = loader.filter(pc.field("author").isin(["u1", "u2", "u3"]))
        return loader, kept, kept.resample("label"), loader.split([0.7, 0.3], by="author")[1], loader.select([3, 4])

    vocab = rl.build_vocab(as_files(rows, tmp_path), engine="inline")
    before = loaders()
    held_out = set(before[3].metadata("author")["author"].to_pylist())
    for path in list(tmp_path.iterdir()):
        path.rename(path.with_name(f"moved {path.name}"))
    inputs.write(tmp_path / "first.jsonl", "".join(json.dumps(row) + "\n" for row in rows[::-2]))
    whole, *after, by_ids = loaders()
    for old, new in zip(before[1:], after, strict=False):
        with pytest.raises(rl.LoaderError, match="strict=False"):
            new.load_state_dict(old.state_dict())
        with pytest.warns(UserWarning, match="The stream has changed"):
            new.load_state_dict(old.state_dict(), strict=False)
    assert after[2].num_samples == sum(row["author"] in held_out for row in rows + rows[::-2])
    assert set(after[2].metadata("author")["author"].to_pylist()) == held_out
    with pytest.raises(rl.LoaderError, match="ids that chose its samples may stand for others"):
        by_ids.load_state_dict(before[4].state_dict(), strict=False)
    with pytest.raises(rl.LoaderError, match="another choice"):
        whole.filter(col("author") == "u1").load_state_dict(before[1].state_dict(), strict=False)


def test_a_key_keeps_its_side_of_a_split_whatever_its_type():
    def held_out(keys):
        loader = rl.table_loader({"k": keys, "x": np.arange(40)}, 4, engine="inline")
        return ids(loader.with_options(shuffle=False).split([0.5, 0.5], by="k")[1])

    keys = np.arange(40) // 2
    assert (
        held_out(keys)
        == held_out(keys.astype(float))
        == held_out(keys.astype("uint8"))
        == held_out(list(map(str, keys)))
    )


def test_results_have_the_chosen_rows_and_a_store_of_all_is_not_written_for_some(tmp_path):
    chosen = loader_over("table", plain_rows(), tmp_path / "raw").filter(col("author") == "u1")
    rl.prepare(chosen, tmp_path / "out", format="parquet")
    assert pq.read_table(tmp_path / "out")["n"].to_pylist() == [
        row["n"] for row in plain_rows() if row["author"] == "u1"
    ]
    for loader, options in ((chosen, {}), (chosen.resample("label"), {"format": "parquet"})):
        with pytest.raises(rl.LoaderError, match="Split or filter the store's|repeat some samples"):
            rl.prepare(loader, tmp_path / "other", **options)


# Bad input


@pytest.mark.parametrize("kind", ["sentences", "dict", "table", "items"])
def test_bad_input_is_named_when_the_loader_is_made(kind, tmp_path):
    loader = loader_over(kind, [{**row, "share": row["n"] / 7} for row in plain_rows()], tmp_path / "rows")
    weights, mixed = dict.fromkeys("abcd", 1), rl.mix({"x": loader}, {"x": 1})
    refusals = [
        ("no column 'lable', only .*'id'.*'author'", lambda: loader.filter(col("lable") == "a")),
        ("no column 'lable', only .*'label'", lambda: loader.filter(pc.field("lable") == "a")),
        ("no column 'lable'", lambda: loader.metadata("lable")),
        ("no column 'lable'", lambda: loader.resample("lable")),
        ("no column 'lable'", lambda: loader.batch_by("lable", 2, 2)),
        ("no column 'lable'", lambda: loader.split([0.5, 0.5], by="lable")),
        ("'label'.* keeps none of the 48", lambda: loader.filter(col("label") == "z")),
        ("'label' holds .*string", lambda: loader.filter(col("label") == 1)),
        ("'label' holds .*string", lambda: loader.filter(pc.field("label") == 1)),
        ("not true or false", lambda: loader.filter(pc.field("n") + 1)),
        ("class 'b' of 'label' has the weight -1", lambda: loader.resample("label", weights=weights | {"b": -1})),
        ("class 'b' of 'label' has the weight nan", lambda: loader.resample("label", weights=weights | {"b": np.nan})),
        ("all classes of 'label' are zero", lambda: loader.resample("label", weights=dict.fromkeys("abcd", 0))),
        ("weight for 'e'.* 'label' has only 'a', 'b'", lambda: loader.resample("label", weights=weights | {"e": 1})),
        ("of 'label' have no weight: 'b', 'c', 'd'", lambda: loader.resample("label", weights={"a": 1})),
        ("power= and weights= both", lambda: loader.resample("label", 1, weights)),
        ("'score' is null for the sample", lambda: loader.resample("score")),
        ("'score' is null for the sample", lambda: loader.split([0.5, 0.5], by="score")),
        ("'share' holds decimals", lambda: loader.resample("share")),
        ("got -1, 48, and the column 'id' goes from 0 to 47", lambda: loader.select([3, -1, 48], invert=True)),
        ("keeps none", lambda: loader.select([])),
        (r"'label' have fewer samples than each=5: .*'d' \(4\)", lambda: loader.batch_by("label", 2, 5)),
        ("groups=5 is too many.*'label'", lambda: loader.batch_by("label", 5, 1)),
        (
            "class 'a' of 'label' a share of 0.7",
            lambda: loader.resample("label", 0, weights | {"a": 7}).batch_by("label", 2, 1),
        ),
        ("'label' already", lambda: loader.resample("label").batch_by("author", 2, 1)),
        ("batch_size=3 does not fit", lambda: loader.batch_by("label", 2, 2).with_options(batch_size=3)),
        ('by="id_"', lambda: loader.split([0.5, 0.5], by="id")),
        ("In the dataset 'x': .* keeps none", lambda: mixed.filter(col("n") < 0)),
        ("counts within one dataset", lambda: mixed.select([1])),
        ("Resample each loader", lambda: mixed.resample("label")),
        ("steps=-1 is too small", lambda: loader.skip(-1)),
    ]
    if kind == "sentences":
        bucketed = loader_over(kind, plain_rows(), tmp_path / "other", max_tokens=30)
        refusals.append(("without max_tokens=", lambda: bucketed.batch_by("label", 2, 2)))
    for message, call in refusals:
        with pytest.raises(rl.LoaderError, match=message):
            call()
    for wrong in (lambda: loader.filter(lambda row: True), lambda: loader.select([0.5]), lambda: loader.select([True])):
        with pytest.raises(TypeError):
            wrong()
    for given in (torch.tensor([5, 3, 5]), pa.chunked_array([[3], [5]]), {3, 5}, np.array([3, 5], np.uint8)):
        assert sorted(ids(loader.select(given))) == [3, 5]


@pytest.mark.parametrize("ending", ["jsonl", "json"])
def test_a_nested_field_that_the_first_records_of_a_file_lack_is_found(ending, tmp_path):
    records = [{"text": "a", "meta": {} if 0 < n < 50 else {"lang": "en"}} for n in range(52)]
    for number, part in enumerate([records[:1], records[1:]]):
        text = json.dumps(part) if ending == "json" else "\n".join(map(json.dumps, part))
        inputs.write(tmp_path / f"data/{number}.{ending}", text)
    loader = rl.sentence_loader(tmp_path / "data", engine="inline")
    assert loader.metadata("meta.lang")["meta.lang"].to_pylist() == [each["meta"].get("lang") for each in records]


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize(("ending", "mark"), [("csv", ";"), ("txt", "\t")])
def test_a_cell_means_the_same_whether_or_not_the_loader_reads_its_column(ending, mark, tmp_path):
    cells = {
        "text": {"a": "a", "b": "b", "c": "c"},
        "n": {"1": 1, "2": 2, "3": 3},
        "score": {"0.50": 0.5, "1e-05": 1e-5, "nan": None},
        "comma": {"1": 1.0, "2,5": 2.5, "NA": None},
        "flag": {"True": True, "": None, "False": False},
        "lang": {"en": "en", "": None, "NA": "NA"},
        "zip": {"12": "12", "007": "007", "x": "x"},
    }
    for number, row in enumerate(zip(*cells.values(), strict=True)):
        inputs.write(tmp_path / f"data/{number}.{ending}", f"{mark.join(cells)}\n{mark.join(row)}\n")
    paths = sorted((tmp_path / "data").iterdir())
    loaders = [
        rl.sentence_loader(paths, engine="inline"),
        rl.table_loader(paths, 3, columns=["n", "score"], engine="inline"),
    ]
    for loader in loaders:
        found = loader.metadata(list(cells)).drop_columns("id").to_pydict()
        assert found == {name: list(values.values()) for name, values in cells.items()}
        assert ids(loader.filter(col("score") > 0.1)) == [0] and ids(loader.filter(col("lang") != "en")) == [2]


def test_a_column_of_float16_can_be_filtered():
    loader = rl.table_loader({"x": np.array([0.25, 0.75], np.float16)}, 2, engine="inline")
    assert ids(loader.filter(col("x") > 0.5)) == [1]
