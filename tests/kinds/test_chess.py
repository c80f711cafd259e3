import os

import numpy as np
import pytest
import torch

import raydata_loaders as rl
from tests import inputs
from tests.streams import by_id, same


def load(folder, **options):
    return rl.chess_loader(folder, 7, engine="inline", **options)


def assert_rows(loader, shards):
    expected = [
        {key: values[at] for key, values in shard.items()} for shard in shards for at in range(len(shard["all_vals"]))
    ]
    for row, wanted in zip(by_id(loader), expected, strict=True):
        assert same({key: row[key] for key in wanted}, wanted)


def test_rows_equal_their_shards_bit_for_bit_in_natural_order(tmp_path):
    shards = [inputs.shard(70 + number, number) for number in range(11)]
    shards[1]["all_outs"] /= shards[1]["all_outs"].sum(1, keepdim=True)
    shards[2]["all_outs"][69, 4095] = 0.5
    shards[3]["all_inps"][0, 0] = -0.0
    shards[4]["all_inps"][1, :2] = torch.tensor([float("nan"), float("inf")])
    shards[5]["all_outs"] = torch.randn(4096, 75).T
    shards[6]["all_outs"] = torch.randn(80, 4096)[2:78]
    shards[7]["all_outs"][3] = 0
    for number, shard in enumerate(shards, 1):
        torch.save(shard, tmp_path / f"data_{number}.pt")
    inputs.write(tmp_path / "data_stats.pkl", b"unrelated")
    assert_rows(load(tmp_path), shards)


def test_masks_are_cached_as_bits_and_dense_keys_are_not_copied(tmp_path, cache):
    shard = {**inputs.shard(200), "dense": torch.randn(200, 4096)}
    shard["all_outs"] /= 7
    torch.save(shard, tmp_path / "data_1.pt")
    assert_rows(load(tmp_path), [shard])
    assert sum(path.stat().st_size for path in cache.rglob("*.*")) < 200 * 700


@pytest.mark.parametrize("zipped", [True, False])
def test_arrays_lists_and_other_dtypes_keep_their_form(zipped, tmp_path):
    shard = {
        "all_vals": torch.arange(5),
        "planes": torch.rand(5, 3, 8, 8) < 0.5,
        "legal": torch.rand(5, 1858) < 0.1,
        "half": torch.rand(5, 40).bfloat16(),
        "half_mask": (torch.rand(5, 41) < 0.5).bfloat16(),
        "array": torch.rand(5, 2).double(),
        "complex": torch.rand(5, dtype=torch.complex64),
        "list": torch.rand(5, 3).half(),
    }
    saved = {**shard, "array": shard["array"].numpy().astype(">f8"), "list": list(shard["list"])}
    torch.save(saved, tmp_path / "data_1.pt", _use_new_zipfile_serialization=zipped)
    assert_rows(load(tmp_path), [shard])


class Runs:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: np.array([x], object)])
def test_objects_are_refused_and_never_run(zipped, wrap, tmp_path):
    torch.save({"x": wrap(Runs(tmp_path / "ran"))}, tmp_path / "data_1.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(rl.LoaderError, match="data_1.pt"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


BAD = {
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
    "foreign": (lambda path: path.write_text("hello"), "not a file from torch.save"),
    "empty": (lambda path: path.write_text(""), "damaged"),
    "tensor": (lambda path: torch.save(torch.ones(3), path), "not a dict"),
    "unequal": (
        lambda path: torch.save({**inputs.shard(5), "all_outs": torch.ones(4, 4096)}, path),
        "all_outs has 4 rows but all_inps has 5",
    ),
    "shape": (
        lambda path: torch.save({**inputs.shard(5), "all_inps": torch.ones(5, 447)}, path),
        r"\[447\].*data_2.pt.*\[448\]",
    ),
    "dtype": (lambda path: torch.save({**inputs.shard(5), "all_vals": torch.arange(5)}, path), "int64"),
    "reserved": (lambda path: torch.save({"id": torch.arange(5)}, path), "Rename"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_shard_is_named_or_skipped(fault, tmp_path):
    spoil, message = BAD[fault]
    spoil(inputs.chess_shards(tmp_path) / "data_1.pt")
    with pytest.raises(rl.LoaderError, match=f'data_1.pt: .*{message}.*on_error="skip"'):
        load(tmp_path)
    loader = load(tmp_path, on_error="skip")
    assert_rows(loader, [inputs.shard(14, 2), inputs.shard(6, 3)])
    assert [item["file"] for item in loader.stats()["skipped"]] == [str(tmp_path / "data_1.pt")]
