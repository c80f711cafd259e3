"""The way out that an error names must work."""

import pytest

import raydata_loaders as rl
from tests import inputs

GOOD, BAD = '{"text": "a"}\n', "not json\n"


@pytest.mark.parametrize(
    ("files", "advised"),
    [
        ([BAD * 3], False),
        ([BAD * 500], False),
        ([BAD, BAD], False),
        ([BAD, GOOD], True),
        ([BAD + GOOD], True),
        ([(BAD + GOOD * 9) * 200], True),
    ],
)
def test_skipping_is_advised_only_where_it_leaves_something(files, advised, tmp_path):
    for number, text in enumerate(files):
        inputs.write(tmp_path / f"{number}.jsonl", text)
    with pytest.raises(rl.LoaderError, match="0.jsonl, line 1: it is not valid JSON") as error:
        rl.sentence_loader(tmp_path, engine="inline")
    assert ('on_error="skip"' in str(error.value)) == advised


def test_an_error_in_a_dict_names_no_file_of_the_cache():
    with pytest.raises(rl.LoaderError, match="^the data in memory, row 1: x is null"):
        rl.table_loader({"x": [1, None]}, 1, engine="inline")
    with pytest.raises(rl.LoaderError, match="^item 1 of the data in memory: .*does not fit axes"):
        rl.session_loader({"a": [[[1]]], "b": [[1]]}, engine="inline")
