"""Text and tables as people save them."""

import gzip
import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_loaders as rl
from tests import inputs
from tests.streams import assert_same, texts

ROWS = [("café au lait", "oui"), ("NA", "non"), ("null", "oui"), ("007", "été"), ("1e5", "non"), ("text", "oui")]
RECORDS = [{"text": text, "my label": label} for text, label in ROWS]
CSV = "text,my label\n" + "".join(f"{text},{label}\n" for text, label in ROWS)
FORMATS = {
    "a.csv": CSV,
    "a.tsv": CSV.replace(",", "\t"),
    "a.txt": CSV.replace(",", "\t"),
    "a.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "a.json": json.dumps(RECORDS, ensure_ascii=False, indent=1) + "\n",
}
SAVED = {
    "plain": str.encode,
    "utf-8 bom": lambda text: text.encode("utf-8-sig"),
    "utf-16 le": lambda text: ("\ufeff" + text).encode("utf-16-le"),
    "utf-16 be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "empty lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "header case": lambda text: text.replace("my label", " My_Label ").replace("text", "TEXT", 1).encode(),
    "gzip": lambda text: gzip.compress(text[:20].encode("utf-8-sig")) + gzip.compress(text[20:].encode()),
}
TABLES = {
    "semicolons": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "title": "Reviews, 2024\n\n" + CSV,
    "title that names a column": "Text\n" + CSV,
    "padded title": "Reviews,\n,\n" + CSV + ",\n,\n",
    "excel hint": "sep=;\n" + CSV.replace(",", ";"),
    "trailing delimiters": CSV.replace("\n", ",\n"),
    "all quoted": '"' + CSV.replace(",", '","').replace("\n", '"\n"')[:-1],
    "space after comma": CSV.replace(",", ", "),
}


def load(paths, **options):
    return rl.sentence_loader(paths, engine="inline", **options)


def assert_clean(path, **options):
    loader = load(path, columns="my label", **options)
    clean = load({"text": [row[0] for row in ROWS], "my label": [row[1] for row in ROWS]}, columns="my label")
    assert texts(loader) == [row[0] for row in ROWS] and loader.labels == {"my label": ["non", "oui", "été"]}
    assert_same(loader.iter_torch_batches(epoch=0), clean)


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", FORMATS)
def test_every_way_of_saving_gives_the_clean_batches(name, how, tmp_path):
    inputs.write(tmp_path / (name + ".gz" * (how == "gzip")).upper(), SAVED[how](FORMATS[name]))
    assert_clean(tmp_path)


@pytest.mark.parametrize("how", TABLES)
def test_every_layout_of_a_csv_gives_the_clean_batches(how, tmp_path):
    assert_clean(inputs.write(tmp_path / "a.csv", TABLES[how]))


def test_parquet_other_json_shapes_and_files_with_no_header(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert_clean(tmp_path / "a.parquet")
    assert_clean(inputs.write(tmp_path / "b.json", json.dumps(pa.Table.from_pylist(RECORDS).to_pydict())))
    assert_clean(inputs.write(tmp_path / "c.json", json.dumps({"version": 1, "data": RECORDS})))
    assert_clean(inputs.write(tmp_path / "d.json", FORMATS["a.jsonl"]))
    assert_clean(inputs.write(tmp_path / "e.csv", CSV.partition("\n")[2].replace(",", ";")), names=["text", "my label"])


HEADERLESS = CSV.partition("\n")[2]
NAMES = ["text", "my label"]


@pytest.mark.parametrize("mark", ",|\t")
@pytest.mark.parametrize(
    "title", ["Reviews\n\n", "Reviews,\n,\n", "Reviews\nBy us,,,\n\n", "a,b,c\n\n", "Reviews\ntext,my label\n"]
)
def test_a_title_that_is_set_off_from_rows_with_names_is_no_row(title, mark, tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_loaders.kinds.sentences.scan.PIECE_BYTES", 8)
    path = inputs.write(tmp_path / ("a.tsv" if mark == "\t" else "a.csv"), (title + HEADERLESS).replace(",", mark))
    assert_clean(path, names=NAMES)


@pytest.mark.parametrize("title", ["Reviews", "Reviews,", "Reviews,,,", "Reviews,2024,,", "a,b,c"])
def test_a_first_row_unlike_all_others_is_bad_data(title, tmp_path):
    path = inputs.write(tmp_path / "a.csv", f"{title}\n{HEADERLESS}")
    with pytest.raises(rl.LoaderError, match="line 1: it (may be a title|has . fields)"):
        load(path, names=NAMES)
    assert_clean(path, names=NAMES, on_error="skip")


@pytest.mark.parametrize(
    ("contents", "rows"),
    [
        ("text,my label\na,\nb,1\nc,1\n", ["a", "b", "c"]),
        ("a,\n" + "b,1\n" * 700 + "c,\n", ["a", *"b" * 700, "c"]),
        ("a,\n\nb,1\nc,\n", ["a", "b", "c"]),
        ("a,1\n\nb,1\nc,1\n", ["a", "b", "c"]),
        ("1e5,\n2,1\n3,1\n", ["1e5", "2", "3"]),
    ],
    ids=["header", "like a late row", "like a near row", "full", "number"],
)
def test_a_first_row_that_is_no_title_stays(contents, rows, tmp_path):
    assert texts(load(inputs.write(tmp_path / "a.csv", contents), names=NAMES)) == rows


def test_a_json_list_larger_than_one_read_is_streamed(tmp_path):
    rows = [f"é{number} " * 30 for number in range(12_000)]
    path = inputs.write(tmp_path / "a.json", json.dumps([{"n": -1.5e3, "text": row} for row in rows]))
    assert texts(load(path, batch_size=4096)) == [row.strip() for row in rows]


def test_quotes_are_honoured_in_csv_and_literal_with_quoting_off(tmp_path):
    tsv = inputs.write(tmp_path / "a.tsv", '1\t"open\n2\tnext\n3\tend"\n')
    assert texts(load(tsv, names=["n", "text"], quoting=False)) == ['" open', "next", 'end "']
    loader = load(inputs.write(tmp_path / "a.csv", 'text,n\n"a,\r\n\r\nb ""c""",1\nd,2\n'))
    assert texts(loader) == ['a , b " c "', "d"] and loader.locate(1)["line"] == 5


def test_a_one_column_csv_keeps_a_row_that_equals_its_header(tmp_path):
    assert texts(load(inputs.write(tmp_path / "a.csv", "text\na; b\ntext\nc\n"))) == ["a ; b", "text", "c"]


def test_only_lf_crlf_and_cr_end_a_line(tmp_path):
    path = inputs.write(tmp_path / "a.txt", "a\u2028b\x85c\x0cd\x1ce\nf\rg\r\nh")
    assert texts(load(path, stray_cr="newline")) == ["a b c d e", "f", "g", "h"]


def test_text_that_is_not_utf8_names_the_offset_and_the_way_out(tmp_path):
    path = inputs.write(tmp_path / "a.txt", "one\ncafé\n".encode("cp1252"))
    with pytest.raises(rl.LoaderError, match="a.txt: the byte at offset 7 is not utf-8.*encoding="):
        load(path)
    assert texts(load(path, encoding="cp1252")) == ["one", "café"]
    with pytest.raises(rl.LoaderError, match="utf-16"):
        load(inputs.write(path, "one\n".encode("utf-16-le")))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "Q,A\nx,y\n", "a.csv: there is no column 'text', only 'Q', 'A'"),
        ("a.jsonl", '{"q": 1}\n', "a.jsonl: there is no column 'text', only 'q'"),
        ("a.csv", "text,Text ,TEXT\nx,y,z\n".replace("text,", "n,", 1), "2 columns are called"),
        ("a.csv", "text,n\na,1\nb,c,2\nd,3\n", "a.csv, line 3: it has 3 fields, not 2"),
        ("a.tsv", "text\tn\na\t1\n\nb\n", "a.tsv, line 4: it has 1 fields"),
        ("a.csv", 'text,n\n"a,1\nb,2\nc,3\n', "from line 2 on, the quoting is broken"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3: it is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n', "line 2: text is 5"),
        ("a.jsonl", '{"text": "\\ud800"}\n', "line 1: .*surrogate"),
        ("a.jsonl", '{"text": "a"}\n{"text": [1]}\n', "mixture"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2 is not valid JSON"),
        ("a.csv", "text,n\na,1\ntext,n\nb,2\n", "line 3: it repeats the header"),
        ("a.jsonl", '["a b", "pos"]\n', "line 1: .*names="),
        ("a.csv.zip", "PK", "Unpack it"),
        ("a.txt.gz", gzip.compress(b"one two\n" * 99, mtime=0)[:-9], "damaged, or not whole gzip data"),
    ],
)
def test_malformed_input_gives_its_file_and_line(name, contents, message, tmp_path):
    with pytest.raises(rl.LoaderError, match=message):
        load(inputs.write(tmp_path / name, contents))


def test_bad_lines_count_against_max_errors(tmp_path):
    path = inputs.write(tmp_path / "a.jsonl", '{"text": "a"}\n' + "oops\n" * 5)
    assert [item["place"] for item in load(path, on_error="skip").stats()["skipped"]] == [
        f"line {n}" for n in range(2, 7)
    ]
    for cache_dir in (None, tmp_path / "fresh"):
        with pytest.raises(rl.LoaderError, match="max_errors=4"):
            load(path, on_error="skip", max_errors=4, cache_dir=cache_dir)


def test_a_row_is_not_mistaken_for_the_header_or_a_comma_for_the_delimiter(tmp_path):
    path = inputs.write(tmp_path / "a.csv", "text,type\n" + '"a\nb\nc",mail\n' * 5 + "d,text\ne,text\nf,image\n")
    assert texts(load(path)) == ["a b c"] * 5 + ["d", "e", "f"]
    with pytest.raises(rl.LoaderError, match="no column 'text', only 'message', 'type'"):
        load(inputs.write(tmp_path / "b.csv", "message,type\nd,text\ne,text\nf,image\n"))
    loader = load(
        inputs.write(tmp_path / "c.csv", "good;0,5\nbad;1,25\n"), names=["text", "y"], columns="y", shuffle=False
    )
    assert loader.batch(0)["y"].tolist() == [0.5, 1.25]
    assert texts(load(inputs.write(tmp_path / "d.txt", "Text\tlabel\na b\tpos\n"))) == ["a b"]
