"""Saved positions in aligned files, CoNLL and transcripts keep their meaning. The files in stored/ never change."""

import json

import pytest

import raydata_loaders as rl
from tests.conftest import ROOT

FOLDER = ROOT / "tests/stored/v2/text"
CASES = json.loads((FOLDER / "cases.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case["paths"]))
def test_a_saved_state_resumes_at_the_same_batch(case, monkeypatch):
    monkeypatch.chdir(FOLDER)
    loader = rl.sentence_loader(case["paths"], engine="inline", **case["options"])
    loader.load_state_dict(case["state"])
    assert {key: values.tolist() for key, values in next(iter(loader)).items()} == case["batch"]


NULL_TEXTS = ROOT / "tests/stored/v2/null_texts"


@pytest.mark.parametrize("case", json.loads((NULL_TEXTS / "cases.json").read_text()), ids=["plain", "buckets"])
def test_a_run_in_which_a_file_of_null_texts_had_no_special_tokens_goes_on_so(case, monkeypatch):
    monkeypatch.chdir(NULL_TEXTS)
    state = case["state"]
    for expected in case["batches"]:
        loader = rl.sentence_loader("*.jsonl", engine="inline", **case["options"])
        loader.load_state_dict(state)
        batch = next(iter(loader))
        assert {key: batch[key].tolist() for key in expected} == expected
        state = loader.state_dict()
