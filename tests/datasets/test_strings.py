"""A table with no column of numbers."""

import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import ray.data

import raydata_loaders as rl

pytestmark = pytest.mark.usefixtures("ray_cluster")

ROWS = [{"key": f"u{at:02}", "text": "héllo, " + "there " * at + "now"} for at in range(12)]


def written(form, folder):
    table, path = pa.Table.from_pylist(ROWS), folder / f"rows.{form}"
    if form == "dict":
        return table.to_pydict()
    if form == "csv":
        pyarrow.csv.write_csv(table, path)
    elif form == "parquet":
        pq.write_table(table, path)
    elif form == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    else:
        rl.prepare(ray.data.from_arrow(table), path, key="key")
    return path


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl", "dict", "store"])
def test_read_table_gives_the_strings_and_the_loader_says_so(form, tmp_path):
    table = written(form, tmp_path)
    rows = rl.read_table(table, strings=True, shuffle=True).take_all()
    assert sorted(rows, key=lambda row: row["id"]) == [{"id": at, **row} for at, row in enumerate(ROWS)]
    for refused in (lambda: rl.table_loader(table, 4), lambda: rl.read_table(table)):
        with pytest.raises(rl.LoaderError, match=r"columns=.*read_table\(strings=True\).*'key', 'text'"):
            refused()


def test_bytes_and_lists_of_strings_need_no_numbers_beside_them(tmp_path):
    rows = [{"blob": bytes([at]) * at, "tags": ["a"] * (at + 1)} for at in range(3)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    found = rl.read_table(tmp_path / "rows.parquet", strings=True, on_error="skip").sort("id").take_all()
    assert [{"blob": row["blob"], "tags": row["tags"]} for row in found] == rows
    assert all(row["valid"] for row in found)
