"""The same records mean the same in every format and in every loader."""

import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import raydata_loaders as rl
from tests import inputs, speech
from tests.streams import by_id, texts

PLAIN = {"engine": "inline", "shuffle": False}
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "arrow": lambda frame, path: frame.reset_index(drop=True).to_feather(path),
}


def column(loader, key):
    return [row[key].tolist() for row in by_id(loader.iter_torch_batches(epoch=0))]


def table(path, **options):
    return rl.table_loader(path, 64, **PLAIN, **options)


def audio(path, **options):
    return rl.audio_loader(path, outputs="audio", **PLAIN, **options)


@pytest.fixture
def talk(tmp_path):
    return inputs.clip(tmp_path / "talk.wav", 8, channels=2)


def numbered(folder, form, frame):
    if form == "DataFrame":
        return frame
    folder.mkdir()
    for number in range(12):
        WRITERS[form](frame.iloc[2 * number : 2 * number + 2], folder / f"part{number}.{form}")
    return folder


@pytest.mark.parametrize("form", [*WRITERS, "DataFrame"])
def test_twelve_numbered_files_give_the_same_ids_and_columns_in_four_loaders(form, talk, tmp_path):
    said = [f"row {n} café" for n in range(24)]
    shared = {"n": [1_700_000_000_123_456_789 + n for n in range(24)], "x": [n / 4 for n in range(24)]}
    kinds = ["dog", "cat", "emu"] * 8
    times = {"start": shared["x"], "end": [x + 0.125 for x in shared["x"]]}
    frame = pd.DataFrame({"audio": str(talk), **times, "text": said, **shared, "kind": kinds})
    data, names = numbered(tmp_path / "rows", form, frame), [*shared, "kind"]

    rows, sentences = table(data, columns=names), rl.sentence_loader(data, columns=names, **PLAIN)
    utterances = audio(data, columns=names, channel=0)
    for loader in rows, sentences, utterances:
        assert {name: column(loader, name) for name in shared} == shared
        assert loader.labels == {"kind": ["cat", "dog", "emu"]} and column(loader, "kind") == [1, 0, 2] * 8
    assert [rows.locate(n)["text"] for n in range(24)] == texts(sentences) == said
    sounds = [speech.sound(talk, *span) for span in zip(*times.values(), strict=True)]
    speech.assert_reads(utterances, list(zip(sounds, [tmp_path.name] * 24, said, strict=True)))
    packed = rl.token_loader(data, 512, 1, packing="concat", **PLAIN)
    ids = packed.batch(0)["input_ids"][0].tolist()
    documents = {
        each["document"]: bytes(ids[each["start"] : each["stop"] - 1]) for each in packed.locate(0)["documents"]
    }
    assert documents == {n: text.encode() for n, text in enumerate(said)}


@pytest.mark.parametrize("make", [lambda path, **more: rl.token_loader(path, 8, 2, **more), rl.sentence_loader])
def test_a_state_from_files_in_text_order_names_the_keyword_that_resumes_it(make, tmp_path):
    folder = numbered(tmp_path / "rows", "csv", pd.DataFrame({"text": list(map(str, range(24)))}))
    state = make(folder, natural_order=False, **PLAIN).state_dict()
    with pytest.raises(rl.LoaderError, match="natural_order=False"):
        make(folder, **PLAIN).load_state_dict(state)
    assert texts(rl.sentence_loader(folder, natural_order=False, **PLAIN))[3:6] == ["3", "20", "21"]


def test_marks_for_missing_floats_and_listed_classes_mean_the_same_in_each_loader(talk, tmp_path):
    path = inputs.write(tmp_path / "a.csv", "audio,text,x,ok,n\ntalk.wav,a,1.5,True,7\ntalk.wav,b,NA,False,9\n")
    for make in table, audio, lambda path, **more: rl.sentence_loader(path, **PLAIN, **more):
        with pytest.warns(UserWarning, match="NaN"):
            np.testing.assert_array_equal(column(make(path, columns="x"), "x"), [1.5, np.nan])
        for classes in [True, False], ["True", "False"]:
            loader = make(path, columns=["ok", "n"], labels={"ok": classes, "n": [9, 3, 7]})
            assert column(loader, "ok") == [0, 1] and column(loader, "n") == [2, 0]
        with pytest.raises(rl.LoaderError, match="line 3: n is '9', which labels= does not list"):
            make(path, columns="n", labels={"n": [7]}).batch(0)


def test_a_literal_unk_is_the_unknown_token_unless_it_is_to_be_split():
    data = {"text": ["a <unk> b<unk>"]}
    assert column(rl.sentence_loader(data, **PLAIN), "text") == [[2, 1, 3, 1]]
    assert texts(rl.sentence_loader(data, tokenizer={"split_unk": True}, **PLAIN)) == ["a < unk > b < unk >"]


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("x,y\n1.5,2.5\n,\n\n3.5,4\n,\n", {"x": [1.5, np.nan, 3.5], "y": [2.5, np.nan, 4]}),
        ('x\n1.5\n""\n\n2.5\n', {"x": [1.5, np.nan, 2.5]}),
        ("n,x\n1,2.5\n,\n2,4.5\n", {"n": [1, 2], "x": [2.5, 4.5]}),
        (",x\n0,1.5\n1,2.5\n", {"x": [1.5, 2.5]}),
        (",Title\nn,x\n0,1.5\n", {"n": [0], "x": [1.5]}),
        (f"n\n{2**63 - 1}\n-{2**63 - 9}\n{10**18}\n", {"n": [2**63 - 1, 9 - 2**63, 10**18]}),
        (f"name,n\n{2**63},1\n", {"n": [1]}),
    ],
)
def test_a_csv_loses_no_row_and_no_column(text, wanted, tmp_path):
    batch = table(inputs.write(tmp_path / "a.csv", text)).batch(0)
    np.testing.assert_equal({key: batch[key].tolist() for key in batch.keys() - {"id", "valid"}}, wanted)


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_key_that_appears_late_is_a_column(name, tmp_path):
    records = [{"x": n, "meta": {"price": 1}, **({"price": 2.5} if n == 77 else {})} for n in range(99)]
    text = json.dumps(records) if name == "a.json" else "\n".join(map(json.dumps, records))
    prices = column(table(inputs.write(tmp_path / name, text)), "price")
    np.testing.assert_array_equal(prices, [record.get("price", np.nan) for record in records])


def test_the_index_of_a_filtered_frame_is_no_column(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0]})
    frame.iloc[[0, 1, 3]].to_parquet(tmp_path / "0.parquet")
    frame.to_parquet(tmp_path / "1.parquet")
    for data in tmp_path, frame.iloc[[0, 1, 3]]:
        assert list(table(data).batch(0)) == ["x", "id", "valid"]


MAY, NO_END = datetime.datetime(2024, 5, 1), datetime.datetime(9999, 12, 31)
INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}
IDS = pa.decimal128(20, 0)


@pytest.mark.parametrize(
    ("columns", "how", "wanted"),
    [
        ([pa.array([1], pa.timestamp(unit)) for unit in ("ms", "ns")], {}, [10**6, 1]),
        ([pa.array([[1]], pa.list_(pa.duration(unit))) for unit in ("us", "s")], {}, [[1], [10**6]]),
        ([pa.array([MAY])], INT96, [1714521600 * 10**9]),
        ([pa.array([MAY]), pa.array([NO_END])], INT96, [1714521600 * 10**6, 253402214400 * 10**6]),
        ([pa.array([decimal.Decimal(n)], IDS) for n in (7, 2**60 + 1)], {}, [7, 2**60 + 1]),
        ([pa.array([decimal.Decimal(7)], IDS)], {}, [7.0]),
    ],
)
def test_times_and_large_decimals_are_exact_in_all_files(columns, how, wanted, tmp_path):
    for number, values in enumerate(columns):
        pq.write_table(pa.table({"x": values, "text": ["a"]}), tmp_path / f"{number}.parquet", **how)
    values = table(tmp_path).batch(0)["x"]
    assert values.tolist() == wanted and (values.dtype == torch.float64) == (wanted == [7.0])
    if columns[0].type == IDS:
        assert column(rl.sentence_loader(tmp_path, columns="x", **PLAIN), "x") == wanted


@pytest.mark.parametrize(
    ("header", "cells", "spans"),
    [
        ("start;stop", ["1.25;2.5", "2.5;4.0"], [(1.25, 2.5), (2.5, 4)]),
        ("start;stop", ["1;2", "3;7"], [(1, 2), (3, 7)]),
        ("start;stop", ["0;800", "16000;32000"], [(0, 0.05), (1, 2)]),
        ("start;end", ["0,5;1,75", "2,250;3,500"], [(0.5, 1.75), (2.25, 3.5)]),
        ("begin;end", ["1.5;2.5"], [(1.5, 2.5)]),
        ("Onset;Offset", ["1.5;2.5"], [(1.5, 2.5)]),
        ("onset;offset;duration", ["0.1;2.5;1"], [(2.5, 3.5)]),
        ("offset;duration;channel", ["1;1;1", "1;1;0"], [(1, 2, 1), (1, 2, 0)]),
        ("channel", ["B", "A"], [(0, 8, 1), (0, 8, 0)]),
        ("channel", ["news", "1"], [(0, 8), (0, 8)]),
    ],
)
def test_a_manifests_columns_give_the_whole_span_of_each_row(header, cells, spans, talk, tmp_path):
    path = inputs.write(tmp_path / "a.csv", f"wav;{header};text\n" + "".join(f"talk.wav;{row};a\n" for row in cells))
    speech.assert_reads(audio(path, channel=0), [(speech.sound(talk, *span), "unknown", "a") for span in spans])


@pytest.mark.parametrize(
    ("header", "cells", "said", "fields", "span"),
    [
        ("from;to", "1;2", "'from' looks like half of a span", {"start": "from", "end": "to"}, (1, 2)),
        ("start;finish", "1;2", "'finish' looks like half", {"end": "finish"}, (1, 2)),
        ("start;finish", "1;2", '"end": None', {"end": None}, (1, 8)),
        ("t;end", "1;2", '"start": None', {"start": None}, (0, 2)),
        ("start;end", ";2", "line 2: its start is empty", {"start": None}, (0, 2)),
        ("start;end", "1;", "line 2: its end is empty", {"end": None}, (1, 8)),
        ("start;end", "1,250;2,500", "line 2: its start is '1,250'", {"start": None, "end": None}, (0, 8)),
    ],
)
def test_half_of_a_span_is_refused_until_fields_settles_it(header, cells, said, fields, span, talk, tmp_path):
    path = inputs.write(tmp_path / "a.csv", f"wav;{header};text\ntalk.wav;{cells};a\n")
    with pytest.raises(rl.LoaderError, match=said):
        audio(path, channel=0)
    speech.assert_reads(audio(path, channel=0, fields=fields), [(speech.sound(talk, *span), "unknown", "a")])


@pytest.mark.parametrize("make", [table, audio, lambda path: rl.sentence_loader(path, **PLAIN)])
def test_a_json_list_that_is_called_jsonl_is_told_to_change_its_name(make, talk, tmp_path):
    path = inputs.write(tmp_path / "a.jsonl", json.dumps([{"audio": "talk.wav", "text": "a", "x": 1}], indent=2))
    with pytest.raises(rl.LoaderError, match="one JSON list, call it .json"):
        make(path)


@pytest.mark.parametrize(("name", "mark"), [("a.csv", ","), ("a.csv", "|"), ("a.tsv", "\t")])
@pytest.mark.parametrize(
    "title",
    ["Our clips\n", "Clips, 2024\n\n", "Clips#\n#\n", "Details##Values\n", "By#us#\nIn#2024#\n", "Made#in#2024\n\n"],
)
def test_a_title_may_stand_above_the_header_in_each_loader(title, name, mark, talk, tmp_path):
    path = inputs.write(tmp_path / name, f"{title}wav#text#n\ntalk.wav#a#5\ntalk.wav#b#6\n".replace("#", mark))
    for loader in table(path), audio(path, columns="n"), rl.sentence_loader(path, columns="n", **PLAIN):
        assert column(loader, "n") == [5, 6]


def test_a_last_row_of_totals_is_no_sample(tmp_path):
    path = inputs.write(tmp_path / "a.csv", "name,x\na,1\nb,2\nTotal:,3\n,\n")
    with pytest.raises(rl.LoaderError, match="line 4: it looks like a row of totals"):
        table(path)
    assert column(table(path, on_error="skip"), "x") == [1, 2]
    assert column(table(inputs.write(path, "name,x\nTotal,1\nb,2\nTotal,3\n")), "x") == [1, 2, 3]


def test_a_cell_that_keeps_a_column_from_being_numbers_is_named(tmp_path):
    with pytest.raises(rl.LoaderError, match="'x' has numbers.*such as 'kg'"):
        table(inputs.write(tmp_path / "a.csv", "name,x\n,kg\na,1\nb,2\n"))


def test_speakers_that_look_alike_are_refused_until_their_column_is_named(talk, tmp_path):
    path = inputs.write(tmp_path / "a.csv", "wav,speaker\ntalk.wav,anna\ntalk.wav,Anna\n")
    with pytest.raises(rl.LoaderError, match="'Anna' and 'anna' as separate speakers.*speaker="):
        audio(path)
    assert audio(path, speaker="speaker").speakers == ["Anna", "anna"]
