"""A folder of tables gives all of its data and none of its notes, or says which glob would."""

import ast
import re

import pyarrow as pa
import pytest
from pyarrow import feather

import raydata_loaders as rl
from tests import inputs
from tests.streams import texts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def sentences(paths, **options):
    return texts(rl.sentence_loader(paths, engine="inline", **options))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".feather":
        feather.write_feather(pa.table({"text": [text]}), path)
    elif path.suffix == ".zstd":
        with pa.CompressedOutputStream(str(path), "zstd") as out:
            out.write(f"text\n{text}\n".encode())
    else:
        inputs.write(path, f"{text}\n" if path.suffix == ".txt" else f"text\n{text}\n")


@pytest.mark.parametrize("data", ["a.csv", "a.txt", "a.feather"])
def test_a_readme_or_a_licence_is_data_only_if_it_is_named(data, tmp_path):
    write(tmp_path / data, "row")
    write(tmp_path / "README.txt", "note")
    write(tmp_path / "more/License.txt", "terms")
    assert sentences(tmp_path) == sentences(tmp_path / "*") == ["row"]
    assert sentences([tmp_path / "README.txt", tmp_path / data]) == ["note", "row"]
    assert sentences(tmp_path / "more") == ["terms"]


def test_a_zstd_file_is_data_like_any_other(tmp_path):
    write(tmp_path / "a.csv", "a")
    write(tmp_path / "b.csv.zstd", "b")
    assert sentences(tmp_path) == ["a", "b"]


@pytest.mark.parametrize("other", ["sources.txt", "b.feather", "a.csv.zstd", "_temporary/0/a.csv"])
def test_a_file_that_may_be_a_note_or_a_copy_is_asked_about(other, tmp_path):
    folder = tmp_path / "set [1]"
    write(folder / "a.csv", "row")
    write(folder / other, "other")
    with pytest.raises(rl.LoaderError, match=re.escape(f"{other}: it may")) as refusal:
        sentences(folder, on_error="skip")
    assert sentences(re.search("such as '(.*?)'", str(refusal.value))[1]) == ["row"]
    both = re.search(r"pass (\[.*\])", str(refusal.value))
    paths = ast.literal_eval(both[1]) if both else [folder, folder / "_temporary"]
    assert sorted(sentences(paths)) == ["other", "row"]
