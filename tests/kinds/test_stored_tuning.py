"""Stored states and stores of chats, masks and pairs go on with the same batch, or name the keyword for that."""

import json
import re

import pyarrow as pa
import pytest

import raydata_loaders as rl
from tests import documents as docs
from tests.conftest import ROOT

FOLDER = ROOT / "tests/stored/v2/tuning"
CASES = json.loads((FOLDER / "cases.json").read_text())
TOKENIZERS = {None: lambda: None, "chat": docs.chat_tokenizer, "closing": lambda: docs.raw_tokenizer("<s> $A </s>")}


@pytest.mark.parametrize("case", CASES)
def test_a_stored_state_gives_its_next_batch(case, monkeypatch):
    def resumed(**more):
        tokenizer = TOKENIZERS[case["tokenizer"]]()
        loader = getattr(rl, case["recipe"])(**case["options"], **more, tokenizer=tokenizer, engine="inline")
        loader.load_state_dict(case["state"])
        return loader

    if isinstance(case["options"]["paths"], dict) and pa.array([{"b": 1, "a": 1}]).type[0].name == "a":
        pytest.skip("This pyarrow sorts the keys of structs, so it stores the dict in other bytes.")
    monkeypatch.chdir(FOLDER)
    if "refusal" in case:
        with pytest.raises(rl.LoaderError, match=re.escape(case["refusal"])):
            resumed()
    batch = next(iter(resumed(**case.get("way_out", {}))))
    assert {key: values.tolist() for key, values in batch.items()} == case["batch"]
