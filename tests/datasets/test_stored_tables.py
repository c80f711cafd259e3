"""A keyed Dataset's store, a table's state and a dataset's draws stay as they were. The files never change."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import raydata_loaders as rl

STORED = Path(__file__).parent.parent / "stored" / "v2" / "tables"

ROWS = {
    "uid": [f"row {number * 7 % 20}" for number in range(20)],
    "x": [[number / 4, -1.5] for number in range(20)],
    "tokens": [list(range(number % 4)) for number in range(20)],
    "kind": ["cat", "dog", "ant", "dog"] * 5,
    "n": list(range(20)),
}


class Draws:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"python": random.random(), "numpy": np.random.random(), "torch": torch.rand((), dtype=torch.float64)}


def with_a_draw(items):
    return {**torch.utils.data.default_collate(items), "collate": np.random.random(len(items))}


def table(paths):
    return rl.table_loader(paths, 3, columns=["x", "tokens", "kind", "n"], seed=1, engine="inline")


def loader_of(name, store=STORED / "store"):
    if name == "dataset":
        loader = rl.dataset_loader(Draws(), 3, collate_fn=with_a_draw, seed=1, engine="inline")
    else:
        loader = table(store if name == "store" else STORED / "rows.parquet")
    return loader.split([0.7, 0.3], stable=True)[0]


def assert_resumes(loader, name):
    case = json.loads((STORED / "cases.json").read_text())[name]
    loader.load_state_dict(case["state"])
    assert {key: values.tolist() for key, values in next(iter(loader)).items()} == case["batch"]


@pytest.mark.parametrize("name", ["store", "file", "dataset"])
def test_a_stored_state_resumes_at_the_same_batch(name):
    assert_resumes(loader_of(name), name)
