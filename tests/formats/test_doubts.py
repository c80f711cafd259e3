"""Doubtful text is refused, and the way out that it names gives the right rows in silence."""

import pytest

import raydata_loaders as rl
from tests import inputs
from tests.streams import texts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CONLL_U = (
    "# sent_id = 1\n# text = Du chat\n"
    + "".join(f"{at}\t{word}" + "\t_" * 8 + "\n" for at, word in [("1-2", "Du"), (1, "De"), (2, "le"), (3, "chat")])
    + "\n1\t#\t_\t_\t_\t_\t_\t_\t_\t_\n"
)
PAIR = {"names": ["clip", "text"]}


def load(paths, **options):
    return rl.sentence_loader(paths, engine="inline", **options)


@pytest.mark.parametrize(
    ("name", "contents", "given", "said", "way_out", "rows"),
    [
        ("a.csv", 'a|"Go,\nb|now."\n', PAIR, "quoting=False", {"quoting": False}, ['" Go ,', 'now . "']),
        ("a.csv", 'a|"b\nc|d"\n', PAIR, "quoting=True", {"quoting": True}, ["b c | d"]),
        ("a.csv", 'n,text\n1,"Go" now\n', {}, "quoting=False", {"quoting": False}, ['" Go " now']),
        ("a.tsv", 'n\ttext\n1\t"a"\n', {}, "line 2: .*quoting=True", {"quoting": True}, ["a"]),
        ("a.tsv", 'n\ttext\n1\t"a"\n', {}, "quoting=False", {"quoting": False}, ['" a "']),
        ("a.txt", "a.wav|b c\n", PAIR, "1 fields.*delimiter=", {"delimiter": "|"}, ["b c"]),
        ("a.txt", "a|b\nc|d\n", {}, "delimiter='|' and names=", {"delimiter": "|", **PAIR}, ["b", "d"]),
        ("a.txt", "a\tb\nc\td\n", {}, "2 columns.*names=", {"delimiter": "\t", **PAIR}, ["b", "d"]),
        ("a.txt", "a|b\nc|d\n", {}, 'format="txt"', {"format": "txt"}, ["a | b", "c | d"]),
        ("a.txt", 'n;"Text"\n1;a\n', {}, 'format="csv"', {"format": "csv"}, ["a"]),
        ("a.tsv", "n,text\n1,a\n", {}, "no column.*format=", {"format": "csv"}, ["a"]),
        ("a.csv", "n:text\n1:a\n", {}, "no column.*delimiter=", {"delimiter": ":"}, ["a"]),
        ("a.list", '{"key": 1, "text": "a"}\n', {}, 'format="jsonl"', {"format": "jsonl"}, ["a"]),
        ("a.conllu", CONLL_U, {}, 'format="conll"', {"format": "conll"}, ["De le chat", "#"]),
        ("a.train", "-DOCSTART- O\n\nEU B-ORG\nsays O\n\nNo O\n", {}, "CoNLL", {"format": "conll"}, ["EU says", "No"]),
        ("1-2.trans.txt", "1-2-0000 A B\n", {}, 'delimiter=" "', {"delimiter": " ", **PAIR}, ["A B"]),
        ("text", "BAC009S1 a\nBAC009S2 b c\n", {}, "start with an id", {"delimiter": " ", **PAIR}, ["a", "b c"]),
        ("a.txt", "Title\n\nn,text\n1,a\n", {}, 'format="csv"', {"format": "csv"}, ["a"]),
        ("a.txt", "a\nb\rc\r\n", {}, 'stray_cr="space"', {"stray_cr": "space"}, ["a", "b c"]),
        ("a.txt", "a\nb\rc\r\n", {}, 'stray_cr="newline"', {"stray_cr": "newline"}, ["a", "b", "c"]),
        ("a.tsv", "n\ttext\n1\tb\rc\n", {"on_error": "skip"}, "stray_cr=", {"stray_cr": "space"}, ["b c"]),
        ("a.csv", "text\nb\rc\n", {}, "stray_cr=", {"stray_cr": "space"}, ["b c"]),
        ("a.tsv", "n\ttext\n1\t[1, 2]\n", {}, "line 2: .*lists_as_text=True", {"lists_as_text": True}, ["[ 1 , 2 ]"]),
    ],
)
def test_the_keyword_that_is_named_settles_a_file(name, contents, given, said, way_out, rows, tmp_path):
    path = inputs.write(tmp_path / name, contents)
    with pytest.raises(rl.LoaderError, match=said):
        load(path, **given)
    assert texts(load(path, **{**given, **way_out})) == rows


def test_ordinary_files_get_no_notice_and_keep_their_recorded_options(tmp_path):
    loader = load(inputs.write(tmp_path / "a.txt", 'COVID-19 is "here"\n\n{so} | they\tsay\n\n[1] A note\n'))
    assert loader.stats()["counts"]["blank_lines"] == 2
    assert texts(load(inputs.write(tmp_path / "train.de", "a\n\nb\n"))) == ["a", "b"]
    assert len(texts(load(inputs.write(tmp_path / "a.tsv", 'n\ttext\n1\t"Go," he said, "now"\n')))) == 1
    assert len(texts(load(inputs.write(tmp_path / "a.csv", 'n;text\n1;"a\n2;b"\n')))) == 1
    rl.prepare(loader, tmp_path / "store")
    assert "delimiter" not in (tmp_path / "store/manifest.json").read_text()
    with pytest.raises(rl.LoaderError, match="delimiter"):
        load(tmp_path / "store", delimiter="|")


def test_conll_columns_are_lists_and_a_short_line_is_bad_data(tmp_path):
    path = inputs.write(tmp_path / "a.txt", "EU NNP ORG\nsays VBZ O\n\n\nNo O\n")
    loader = load(path, format="conll", names=["text", "pos", "tag"], text=["text", "tag"], on_error="skip")
    assert texts(loader, "tag") == ["ORG O"] and [item["place"] for item in loader.stats()["skipped"]] == ["line 5"]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.txt", "a\rb\r"),
        ("a.txt", "a\r\r\nb\r\r\n"),
        ("a.txt", "a\n\rb\n"),
        ("a.tsv", "n\ttext\n1\ta\r2\tb\n"),
        ("a.csv", 'n,text\n1,"a\r"\n2,b\n'),
    ],
)
def test_a_cr_that_can_mean_only_one_thing_needs_no_keyword(name, contents, tmp_path):
    assert texts(load(inputs.write(tmp_path / name, contents))) == ["a", "b"]


def test_a_stray_cr_is_seen_in_a_last_piece_with_no_lf(tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_loaders.kinds.sentences.scan.PIECE_BYTES", 2)
    assert texts(load(inputs.write(tmp_path / "a.txt", "a\nb\rc"), stray_cr="space")) == ["a", "b c"]


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["good", "Good"], "'Good' and 'good' as separate classes"),
        (["good", "good."], "'good' and 'good.'"),
        (["good", "ｇｏｏｄ"], "ｇｏｏｄ"),
        (["2", "10"], "numbers written as strings"),
        (["['x']", "[]"], "lists that were typed as text"),
    ],
)
@pytest.mark.parametrize("recipe", [rl.sentence_loader, rl.table_loader])
def test_doubtful_classes_are_refused_until_they_are_listed(recipe, cells, said):
    data = {"text": ["a", "b"], "y": cells}
    with pytest.raises(rl.LoaderError, match=f"{said}.*labels="):
        recipe(data, 2, columns="y", engine="inline")
    loader = recipe(data, 2, columns="y", labels={"y": cells}, shuffle=False, engine="inline")
    assert loader.batch(0)["y"].tolist() == [0, 1]


def test_classes_that_spell_their_own_ids_need_no_list():
    assert load({"text": ["a", "b"], "y": ["1", "0"]}, columns="y", shuffle=False).batch(0)["y"].tolist() == [1, 0]


@pytest.mark.parametrize(
    "keywords", [{"delimiter": "||"}, {"delimiter": '"'}, {"quoting": "all"}, {"format": "xlsx"}, {"stray_cr": "x"}]
)
def test_a_wrong_keyword_is_refused_before_any_file_is_read(keywords):
    with pytest.raises(rl.LoaderError, match=f"{next(iter(keywords))}=.*Pass"):
        load("nowhere", **keywords)
