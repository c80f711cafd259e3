"""A column of bytes reaches `map_batches`, for any codec."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_loaders as rl
from tests.streams import assert_same, assert_stream, by_id, ids, run_ranks

VALUES = [bytes([n] * n + [0]) for n in range(11)]


def unpack(batch):
    packed = batch.pop("packed")
    assert type(packed) is list and {type(cell) for cell in packed} == {bytes}
    assert batch["tags"].shape == (len(packed), batch["tags_lengths"].max())
    return {**batch, "values": [np.frombuffer(zlib.decompress(cell) if cell else b"", np.uint8) for cell in packed]}


def load(path, **options):
    return rl.table_loader(path, 4, columns=["packed", "tags"], engine="inline", **options)


def table(path, cells):
    pq.write_table(pa.table({"packed": cells, "tags": [[n] * (1 + n % 3) for n in range(len(cells))]}), path)
    return path


def test_a_function_decodes_them_from_files_and_from_a_store(tmp_path):
    raw = load(table(tmp_path / "rows.parquet", list(map(zlib.compress, VALUES))))
    stream = list(raw.map_batches(unpack))
    assert [bytes(row["values"][: row["values_lengths"]].tolist()) for row in by_id(stream)] == VALUES
    assert_stream(run_ranks(raw.map_batches(unpack), 2)[0], stream)
    rl.prepare(raw, tmp_path / "store")
    assert_same(load(tmp_path / "store").map_batches(unpack), stream)


def test_a_null_is_bad_data(tmp_path):
    path = table(tmp_path / "rows.parquet", [zlib.compress(b"a"), None])
    with pytest.raises(rl.LoaderError, match="row 1: packed is null"):
        load(path)
    assert ids(load(path, on_error="skip").map_batches(unpack)) == [0]
