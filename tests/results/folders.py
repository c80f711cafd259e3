"""Small corpora with keys, steps that log their work, and a folder of results as pyarrow alone reads it."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raydata_loaders as rl
from tests import inputs


def records(name, count):
    rng = np.random.default_rng(list(name.encode()))
    return [
        {
            "id": f"{name}-{at}",
            "x": rng.integers(1, 99, rng.integers(1, 12)).tolist(),
            "year": None if at % 3 else (1 << 60) + at,
        }
        for at in range(count)
    ]


def add(folder, name, count):
    inputs.write(folder / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in records(name, count)))


def corpus(folder, **counts):
    for name, count in counts.items():
        add(folder, name, count)
    return folder


def loader(folder, batch_size=4, **options):
    return rl.table_loader(folder, batch_size, **{"columns": "x", "engine": "inline", **options})


class Total:
    """It notes each batch's lengths in the file `log`."""

    def __init__(self, log, factor=1):
        self._log, self._factor = log, factor

    def __call__(self, batch):
        with open(self._log, "a") as log:
            log.write(json.dumps(batch["x_lengths"].tolist()) + "\n")
        return {"total": batch["x"].sum(axis=1) * self._factor}


class Fragile:
    """Its actor dies once. It raises while there is a file `broken` in the folder."""

    def __init__(self, folder):
        self._folder = folder

    def __call__(self, batch):
        if "a-30" in batch["id_"] and not (self._folder / "died").exists():
            (self._folder / "died").touch()
            os._exit(1)
        if "b-2" in batch["id_"] and (self._folder / "broken").exists():
            raise ValueError("no good")
        return {"total": [row.sum() for row in batch["x"]]}


def logged(log):
    """The batches since the last call."""
    batches = list(map(json.loads, log.read_text().splitlines())) if log.exists() else []
    log.unlink(missing_ok=True)
    return batches


def expected(folder, factor=1):
    return [
        {"file": str(path), "row": at, "total": factor * sum(row["x"]), "id": row["id"], "year": row["year"]}
        for path in sorted(folder.glob("*.jsonl"))
        for at, row in enumerate(map(json.loads, path.read_text().splitlines()))
    ]


def read(out):
    rows = pa.concat_tables(pq.read_table(path) for path in sorted(out.glob("*.parquet"))).to_pylist()
    assert pq.read_table(out).to_pylist() == rows
    return rows
