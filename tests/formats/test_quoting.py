"""A table with tabs or bars is quoted or not as its rows show, and is refused where they do not."""

import csv

import pytest

import raydata_loaders as rl
from tests import inputs
from tests.streams import texts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FORMS = [("a.tsv", "\t"), ("a.csv", "\t"), ("a.csv", "|")]


def load(path, **options):
    return rl.sentence_loader(path, engine="inline", **options)


def expected(cells):
    return texts(load({"text": cells}))


@pytest.fixture(params=["whole", "in pieces"])
def _pieces(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr("raydata_loaders.kinds.sentences.scan.PIECE_BYTES", 16)


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize(("name", "mark"), FORMS)
@pytest.mark.parametrize(
    ("cells", "quoting"),
    [
        (['say "hi" now', "bye"], csv.QUOTE_MINIMAL),
        (["two\nlines", "bye"] * 5, csv.QUOTE_MINIMAL),
        (["a\tb|c", "bye"], csv.QUOTE_MINIMAL),
        (["hi", "bye"], csv.QUOTE_ALL),
        (["hi", "bye"], csv.QUOTE_NONNUMERIC),
    ],
)
def test_the_marks_of_a_csv_writer_are_taken_off(cells, quoting, name, mark, tmp_path):
    with open(tmp_path / name, "w", newline="") as file:
        csv.writer(file, delimiter=mark, quoting=quoting).writerows([("n", "text"), *enumerate(cells)])
    assert texts(load(tmp_path / name)) == expected(cells)


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize(("name", "mark"), FORMS)
@pytest.mark.parametrize("cells", [['"Go"', '"Go," he said'], ['"We left', "early", 'and so"', 'a 5" nail']])
def test_marks_that_no_writer_would_put_there_are_text(cells, name, mark, tmp_path):
    path = inputs.write(tmp_path / name, f"A title\n\nn{mark}text\n" + "".join(f"1{mark}{cell}\n" for cell in cells))
    assert texts(load(path)) == expected(cells)


@pytest.mark.parametrize(("name", "mark"), FORMS)
@pytest.mark.parametrize("cells", [['"We left', "early", 'and so"'], ['"Go"', "bye"], ['"a ""b"""', 'a 5" nail']])
def test_rows_that_show_neither_or_both_are_refused(cells, name, mark, tmp_path):
    path = inputs.write(tmp_path / name, f"n{mark}text\n" + "".join(f"1{mark}{cell}\n" for cell in cells))
    with pytest.raises(rl.LoaderError, match=f"{name}.*quoting=True.*quoting=False"):
        load(path, on_error="skip")
    assert texts(load(path, quoting=False)) == expected(cells)


def test_common_voice_and_ljspeech_keep_a_sentence_in_quotation_marks(tmp_path):
    voice = inputs.write(tmp_path / "a.tsv", 'client_id\tsentence\n1\t"Go home."\n')
    speech = inputs.write(tmp_path / "a.csv", 'LJ001-0001|"Go home."\n')
    assert texts(load(voice, text="sentence"), "sentence") == ['" Go home . "']
    assert texts(load(speech, names=["clip", "text"])) == ['" Go home . "']


def test_a_mark_below_the_top_of_a_large_file_is_not_kept_on_trust(tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_loaders.formats.delimited._JUDGED_BYTES", 20)
    monkeypatch.setattr("raydata_loaders.formats.delimited.JUDGED_TOP", 20)
    top = "n\ttext\n" + "1\ta\n" * 20
    with pytest.raises(rl.LoaderError, match="line 22: .*quoting=True"):
        load(inputs.write(tmp_path / "a.tsv", top + '1\t"a ""b"""\n'))
    assert texts(load(inputs.write(tmp_path / "b.tsv", top + '1\t"Go" now\n')))[-1] == '" Go " now'
