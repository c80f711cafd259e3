"""Stored states of each choice, and of the orders that were corrected, go on at the same batches."""

import itertools
import json

import pytest
from pyarrow.compute import field

import raydata_loaders as rl
from tests.test_stored import V2

FOLDER = V2 / "choices"


def rows(**options):
    return rl.sentence_loader(FOLDER / "rows.jsonl", 4, columns="label", seed=5, engine="inline", **options)


def tokens(**options):
    return rl.token_loader(FOLDER / "rows.jsonl", 24, 2, engine="inline", **options)


def mixture():
    mixed = rl.mix({"a": tokens(), "b": tokens()}, {"a": 1, "b": 2}, epoch_samples=60)
    return mixed.map_batches(rl.transforms.MaskTokens(mask_id=1, vocab_size=257))


LOADERS = {
    "filter": lambda: rows().filter((field("score") > 2) & (field("label") != "b")),
    "select": lambda: rows().select([1, 5, 8], invert=True),
    "stable split": lambda: rows().split([0.6, 0.4], by="author")[0],
    "split by counts": lambda: rows().split([8, 4], by="author", seed=2)[0],
    "resample": lambda: rows().resample("label", 0.5, epoch_samples=30),
    "resample by weights": lambda: rows().resample("label", weights={"a": 1, "b": 1, "c": 0.3, "d": 0}),
    "resample in buckets": lambda: rows(max_tokens=20).resample("label"),
    "resample documents": lambda: tokens().resample("label"),
    "batch_by": lambda: rows().batch_by("label", 2, 2),
    "resample and batch_by": lambda: rows().resample("author").batch_by("author", 5, 1),
    "best fit": tokens,
    "mixture": mixture,
}


def next_batches(loader):
    """Into the next epoch."""
    batches = itertools.islice(loader.iter_torch_batches(repeat=True), 8)
    return [{key: batch[key].tolist() for key in ("id", "input_ids") if key in batch} for batch in batches]


def cases():
    stored = json.loads((FOLDER / "cases.json").read_text())
    return [pytest.param(name, case, id=f"{by}: {name}") for by in stored for name, case in stored[by].items()]


@pytest.mark.parametrize(("name", "case"), cases())
def test_a_stored_state_goes_on_at_the_same_batches_and_so_does_the_next(name, case):
    loader, again = LOADERS[name](), LOADERS[name]()
    loader.load_state_dict(case["state"])
    again.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert next_batches(loader) == next_batches(again) == case["next"]
