"""A release's state in text that is now read otherwise, or refused, resumes as the refusal says."""

import json
import re

import pytest

import raydata_loaders as rl
from tests.conftest import ROOT

FOLDER = ROOT / "tests/stored/v2/text_defaults"
CASES = json.loads((FOLDER / "cases.json").read_text())


def resumed(case, **keywords):
    loader = getattr(rl, case["recipe"])(**{**case["options"], **keywords}, engine="inline")
    loader.load_state_dict(case["state"])
    return loader


@pytest.mark.parametrize("case", CASES, ids=lambda case: "{release}-{recipe}-{options[paths]}".format(**case))
def test_a_state_resumes_with_the_keyword_or_the_paths_that_are_named(case, monkeypatch):
    monkeypatch.chdir(FOLDER)
    with pytest.raises(rl.LoaderError, match=re.escape(case["refusal"])):
        resumed(case)
    batch = next(iter(resumed(case, **case["way_out"])))
    assert {key: values.tolist() for key, values in batch.items()} == case["batch"]
