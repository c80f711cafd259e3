"""States of the second release, whose defaults gave other samples of audio and recordings."""

import json

import pytest

import raydata_loaders as rl
from tests.test_stored import V2

FOLDER = V2 / "audio_defaults"
CASES = json.loads((FOLDER / "cases.json").read_text())

# For each case: what its refusal says, and the globs and keywords that follow that advice.
WAYS_BACK = {
    "chapters": (r'speaker=lambda path: path.split\("/"\)\[-2\]', [], {"speaker": lambda path: path.split("/")[-2]}),
    "listed": (r"\*\*/\*.wav", ["listed/**/*.wav"], {}),
    "twins": (r"\*\*/\*.flac', '.*\*\*/\*.wav", ["twins/**/*.flac", "twins/**/*.wav"], {}),
    "moved": ("root=", [], {"root": FOLDER}),
    "durations": ('fields={"duration": None}', [], {"fields": {"duration": None}}),
    "mels": ("bands_first=False", [], {"bands_first": False}),
    "conversion": ("as_stored=True", [], {"as_stored": True}),
    "unobserved": ("as_stored=True", [], {"as_stored": True}),
}


def resumed(case, globs=(), **keywords):
    paths = [FOLDER / path for path in globs or [case["path"]]]
    loader = getattr(rl, case["recipe"])(paths, engine="inline", **case["options"], **keywords)
    loader.load_state_dict(case["state"])
    return loader


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_the_state_is_refused_with_the_way_back_to_its_samples(name):
    advice, globs, keywords = WAYS_BACK[name]
    with pytest.raises(rl.LoaderError, match=advice):
        resumed(CASES[name])
    loader = resumed(CASES[name], globs, **keywords)
    rest = [{key: values.tolist() for key, values in batch.items() if key != "mel"} for batch in loader]
    assert rest == CASES[name]["rest"]
