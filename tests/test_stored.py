"""What users have stored keeps opening, and keeps meaning the same. The files in stored/ never change."""

import json
from pathlib import Path

import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.files import maps
from raydata_loaders.index import array_file
from tests.streams import run_ranks

V1, V2, V3 = (Path(__file__).parent / "stored" / name for name in ("v1", "v2", "v3"))


def cases(folder):
    return json.loads((folder / "cases.json").read_text())


@pytest.mark.parametrize(
    ("folder", "case"),
    [
        pytest.param(folder, case, id=f"{folder.name}-{case['store']}")
        for folder in (V1, V2, V3)
        for case in cases(folder)
    ],
)
def test_a_stored_state_resumes_a_stored_store_at_the_same_batch(folder, case):
    loader = getattr(rl, case["recipe"])(folder / case["store"], engine="inline", **case["options"])
    if case["split"]:
        loader = loader.split(case["split"], **{"stable": False, **case.get("how", {})})[0]
    loader.load_state_dict(case["state"])
    batch = next(iter(loader))
    assert list(batch) == list(case["batch"])
    for key, values in case["batch"].items():
        assert torch.equal(batch[key], torch.tensor(values, dtype=batch[key].dtype)), key


@pytest.mark.parametrize("case", cases(V3), ids=lambda case: case["store"])
def test_a_store_of_version_3_resumes_by_pages_too(case, monkeypatch):
    monkeypatch.setattr(array_file, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(maps, "_is_on_network", lambda folder: True)
    test_a_stored_state_resumes_a_stored_store_at_the_same_batch(V3, case)


def test_a_vocabulary_that_says_it_has_characters_opens():
    assert rl.Vocab.load(V1.parent / "v3" / "characters.json").encode("ba") == [3, 2]


def test_a_version_1_vocabulary_opens():
    vocab = rl.Vocab.load(V1 / "vocab.json")
    assert vocab.tokens == ("<pad>", "<unk>", "<s>", "</s>", "the", "café") and vocab.encode("The café!") == [
        2,
        4,
        5,
        1,
        3,
    ]


PLANS = cases(V2 / "plan_defaults")
RELEASES = ["568d1e4", "3b727c3"]


def rows(**options):
    path = V2 / "plan_defaults" / "rows.tsv"
    return rl.sentence_loader(path, batch_size=4, columns="label", seed=5, engine="inline", **options)


def rest(loader, case):
    loader.load_state_dict(case["state"])
    return [batch["id"].tolist() for batch in loader]


@pytest.mark.parametrize("release", RELEASES)
def test_a_state_of_a_split_that_followed_the_seed_names_the_keyword_that_resumes_it(release):
    case = PLANS[release]["split"]
    with pytest.raises(rl.LoaderError, match="stable=False"):
        rest(rows().split([0.8, 0.2])[0], case)
    assert rest(rows().split([0.8, 0.2], stable=False)[0], case) == case["rest"]


def test_a_state_with_a_record_of_each_file_resumes_a_stable_split():
    assert rest(rows().split([0.8, 0.2])[0], PLANS["stable split"]) == PLANS["stable split"]["rest"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_state_of_buckets_that_were_filled_in_file_order_goes_on_in_them(release):
    loader, case = rows(bucket_order="text", bucket_structure=[4]), PLANS[release]["ties"]
    assert [batch["id"].tolist() for batch in loader][2:] != case["rest"]
    assert rest(loader, case) == case["rest"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_state_from_before_a_last_step_with_fillers_resumes_with_the_same_rows_in_slices(release):
    case = PLANS[release]["last step"]
    (step,) = run_ranks(rows(), 4, case["state"])[0]
    assert [batch["id"].tolist() for batch in step] == [half for ids in case["rest"] for half in (ids[:2], ids[2:])]
    assert all(batch["valid"].all() for batch in step)


@pytest.mark.parametrize("case", cases(V3 / "laid_out"), ids=lambda case: case["store"])
def test_a_store_that_is_laid_out_keeps_its_default_run_and_its_order(case):
    loader = getattr(rl, case["recipe"])(V3 / "laid_out" / case["store"], engine="inline", **case["options"])
    loader = loader.split(case["split"], stable=False)[0] if case["split"] else loader
    from_the_top = [batch["id"].tolist() for batch in loader.with_options().iter_torch_batches(epoch=2)]
    assert from_the_top[2:] == rest(loader, case) == case["rest"]
    loader.load_state_dict(case["state"])
    assert {key: values.tolist() for key, values in next(iter(loader)).items()} == case["batch"]
