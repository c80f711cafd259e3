"""One value has one limit in every format, and memory follows the decoded bytes."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

import raydata_loaders as rl
from raydata_loaders.files import compression
from raydata_loaders.files.listing import list_files
from raydata_loaders.files.location import resolve
from raydata_loaders.formats import arrow_files
from raydata_loaders.formats.dialect import Dialect
from raydata_loaders.formats.records import Records
from raydata_loaders.options import Limits
from tests import inputs


def batches(path):
    """Each batch of a file, and how much Arrow has allocated by then."""
    before = pa.total_allocated_bytes()
    for batch in Records(list_files([resolve(path)], None).file(0), Dialect(), Limits()).batches(None, print):
        yield batch.columns, pa.total_allocated_bytes() - before


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.parquet", "a.arrow", "dict"])
def test_a_text_has_the_same_limit_in_every_format(name, tmp_path):
    text, path = "é" * 1000, tmp_path / name
    table = pa.table({"text": [text]})
    written = {"a.txt": text, "a.csv": f"text\n{text}", "a.jsonl": json.dumps({"text": text}, ensure_ascii=False)}
    if name in written:
        inputs.write(path, written[name])
    elif name == "dict":
        path = table.to_pydict()
    else:
        (pq.write_table if name == "a.parquet" else feather.write_feather)(table, path)
    assert rl.sentence_loader(path, limits={"line_length": 1020}, engine="inline").num_samples == 1
    with pytest.raises(rl.LoaderError, match="line_length"):
        rl.sentence_loader(path, limits={"line_length": 999}, engine="inline")


@pytest.mark.parametrize("form", ["parquet", "nested", "parquet of codes", "arrow"])
def test_a_text_that_many_rows_repeat_is_decoded_a_few_rows_at_a_time(form, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_files, "_WORST_BYTES", 1 << 20)
    texts = pa.DictionaryArray.from_arrays(np.repeat([0, 1], 500), ["short", "w" * 20_000])
    table = pa.table({"text": pa.ListArray.from_arrays(np.arange(1001), texts) if form == "nested" else texts})
    if form == "arrow":
        feather.write_feather(table, path := tmp_path / "a.arrow")
    else:
        pq.write_table(table, path := tmp_path / "a.parquet", store_schema=form == "parquet of codes")
    found = [columns["text"].to_pylist() for columns, _ in batches(path)]
    assert sum(found, []) == table["text"].to_pylist() and max(map(len, found)) * 20_000 <= 1 << 20


def test_the_columns_of_a_wide_parquet_file_share_their_buffers(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_files, "_BUFFER_BYTES", 1 << 20)
    monkeypatch.setattr(arrow_files, "_BATCH_BYTES", 1 << 20)
    table = pa.table(dict.fromkeys(map(str, range(50)), np.random.default_rng(0).random(50_000)))
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, data_page_size=1 << 15)
    assert max(held for _, held in batches(tmp_path / "a.parquet")) < table.nbytes / 2


def test_a_file_that_unpacks_to_far_more_than_text_does_is_refused_early(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "_ANY_RATIO_BYTES", 1 << 20)
    path = inputs.write(tmp_path / "a.txt.gz", gzip.compress(b"a" * (6 << 20)))
    with pytest.raises(rl.LoaderError, match="a.txt.gz: .*compression_ratio"):
        rl.token_loader(path, 1 << 20, 1, engine="inline")
    assert rl.token_loader(path, 1 << 20, 1, limits={"compression_ratio": 2000}, engine="inline").num_samples >= 6


def test_lists_with_more_axes_than_numpy_allows_leave_the_other_columns_readable(tmp_path):
    path = inputs.write(tmp_path / "a.jsonl", '{"x": 1, "y": ' + "[" * 70 + "1" + "]" * 70 + "}\n")
    assert rl.table_loader(path, 1, engine="inline").batch(0)["x"].tolist() == [1]
