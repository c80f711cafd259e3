"""Compressed files, Arrow data, nested fields, partitions and aligned files."""

import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest

import raydata_loaders as rl
from tests import inputs
from tests.streams import assert_same, by_id, texts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zstd": lambda data: b"\x50\x2a\x4d\x18\x04\0\0\0size" + pa.compress(data, "zstd", asbytes=True),  # as pzstd does
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


def load(paths, **options):
    return rl.sentence_loader(paths, engine="inline", **options)


def write_stream(path, rows):
    path.parent.mkdir(exist_ok=True, parents=True)
    with pa.ipc.new_stream(path, pa.schema({"text": pa.string()})) as writer:
        writer.write_table(pa.table({"text": rows}))


def save_to_disk(folder, *shards):
    names = [f"data-{at:05}-of-{len(shards):05}.arrow" for at in range(len(shards))]
    for name, rows in zip(names, shards, strict=True):
        write_stream(folder / name, rows)
    inputs.write(folder / "state.json", json.dumps({"_data_files": [{"filename": name} for name in names]}))
    inputs.write(folder / "dataset_info.json", json.dumps({"features": {"text": {"dtype": "string"}}}))


@pytest.mark.parametrize("ending", PACKERS)
def test_a_packed_file_of_several_members_is_read_and_a_cut_one_is_refused(ending, tmp_path):
    packed = PACKERS[ending]('{"text": "un café"}\n{"te'.encode("utf-8-sig")) + PACKERS[ending](b'xt": "b"}\n')
    path = inputs.write(tmp_path / "data" / f"a.jsonl.{ending}", packed)
    assert texts(load(path.parent)) == ["un café", "b"]
    assert texts(load("data", filesystem=pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem()))) == texts(
        load(path)
    )
    with pytest.raises(rl.LoaderError, match="decompressed_bytes"):
        load(path, limits={"decompressed_bytes": 20})
    with pytest.raises(rl.LoaderError, match=f"a.jsonl.{ending}: it is damaged"):
        load(inputs.write(path, packed[:-3]))


def test_a_save_to_disk_folder_gives_the_shards_that_its_state_lists(tmp_path):
    save_to_disk(tmp_path / "train", ["an earlier save"])
    save_to_disk(tmp_path / "train", ["a", "b"], ["c"])
    write_stream(tmp_path / "train/cache-0123456789abcdef.arrow", ["mapped"])
    save_to_disk(tmp_path / "valid", ["d"])
    inputs.write(tmp_path / "dataset_dict.json", '{"splits": ["train", "valid"]}')
    assert texts(load(tmp_path / "train")) == ["a", "b", "c"] and texts(load(tmp_path / "*")) == ["a", "b", "c", "d"]
    assert texts(load(tmp_path / "train/cache-0123456789abcdef.arrow")) == ["mapped"]
    inputs.write(tmp_path / "valid/README.txt", "note")
    assert texts(load(tmp_path / "valid")) == ["d"]
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(rl.LoaderError, match="state.json: it lists data-00001-of-00002.arrow"):
        load(tmp_path)


def test_an_arrow_stream_that_stops_between_batches_is_bad_data(tmp_path):
    write_stream(path := tmp_path / "a.arrow", ["a"])
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(rl.LoaderError, match='a.arrow, record 2: .*no end mark.*on_error="skip"'):
        load(path)
    loader = load(path, on_error="skip")
    assert texts(loader) == ["a"] and len(loader.stats()["skipped"]) == 1


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_nested_fields_are_columns(name, tmp_path):
    rows = [
        {"translation": {"en": "a cat", "de": "eine Katze"}, "a.b": 3},
        {"translation": {"en": "x", "de": None}, "a.b": 4},
    ]
    inputs.write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    loader = load(tmp_path / name, text=["translation.en", "translation.de"], columns="a.b")
    assert texts(loader, "translation.en") == ["a cat", "x"] and texts(loader, "translation.de") == ["eine Katze", ""]
    assert [int(row["a.b"]) for row in by_id(loader)] == [3, 4]


def test_hive_partitions_are_columns_and_a_files_own_column_wins(tmp_path):
    table = pa.table({"text": ["a", "b", "c"], "lang": ["de", "en/US", "en/US"], "year": [2023, 2023, 2024]})
    pq.write_to_dataset(table, tmp_path / "hive", partition_cols=["lang", "year"])
    assert_same(load(tmp_path / "hive", columns=["year", "lang"]), load(table.to_pydict(), columns=["year", "lang"]))
    assert load(tmp_path / "hive", columns="lang").labels == {"lang": ["de", "en/US"]}
    inputs.write(tmp_path / "text/lang=en/a.csv", "text,lang\na,fr\n")
    inputs.write(tmp_path / "text/lang=de/b.csv", "text\nb\n")
    assert load(tmp_path / "text", columns="lang").labels == {"lang": ["de", "fr"]}


def test_aligned_files_stay_aligned_through_blank_lines_and_stray_returns(tmp_path):
    files = {
        "en": inputs.write(tmp_path / "train.en", "one cat\ntwo\rdogs\n\nbirds\n\n"),
        "de": inputs.write(tmp_path / "train.de.gz", gzip.compress("eine Katze\r\n\r\n\r\nVögel".encode())),
        "domain": str(inputs.write(tmp_path / "other/domain.txt", "pets\rpets\r\rwild\r")),
    }
    loader = load(files, columns="domain")
    assert texts(loader, "en") == ["one cat", "two dogs", "birds"] and texts(loader, "de") == [
        "eine Katze",
        "",
        "Vögel",
    ]
    assert [int(row["domain"]) for row in by_id(loader)] == [0, 0, 1]
    assert loader.locate(2) == {"file": str(files["en"]), "line": 4}
    inputs.write(files["de"], "a\nb\nc\nd\n")
    assert texts(load(files, text=["en", "de"]), "de") == ["a", "b", "c", "d"]
    inputs.write(files["de"], "a\nb\n")
    with pytest.raises(rl.LoaderError, match="train.en has a line 4, and train.de.gz ends before that"):
        load(files)
    inputs.write(files["de"], b"caf\xe9\n")
    with pytest.raises(rl.LoaderError, match="in train.de.gz, the byte at offset 3"):
        load(files)
