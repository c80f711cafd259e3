"""Cold disks, and more shards than a process may map."""

import mmap
import os
import resource

import numpy as np
import psutil
import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.files import maps
from tests import inputs
from tests.streams import assert_same


def test_a_cold_disk_is_read_little_more_than_is_delivered(tmp_path):
    torch.save({"x": (rows := torch.randn(8192, 1024))}, tmp_path / "a.pt")
    rl.prepare(rl.chess_loader(tmp_path / "a.pt", 64, engine="inline"), tmp_path / "store")
    for path in (tmp_path / "a.pt", tmp_path / "store"):
        loader = rl.chess_loader(path, 64, engine="inline")
        for file in [path] if path.is_file() else path.rglob("*.arrow"):
            with open(file, "rb") as cached:
                os.fsync(cached.fileno())
                os.posix_fadvise(cached.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = resource.getrusage(resource.RUSAGE_SELF)
        batches = [loader.batch(k) for k in range(8)]
        after = resource.getrusage(resource.RUSAGE_SELF)
        if after.ru_inblock == before.ru_inblock or mmap.PAGESIZE > 4096:
            pytest.skip("this folder is not on a disk with pages of 4 KB")
        assert all(torch.equal(batch["x"], rows[batch["id"]]) for batch in batches)
        assert 512 * (after.ru_inblock - before.ru_inblock) < 3 * 8 * 64 * 4096


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_shards_beyond_the_limit_on_maps_are_read_and_none_stays_open(recipe, tmp_path, monkeypatch):
    make, load = inputs.RECIPES[recipe]
    rl.prepare(load(make(tmp_path / "raw"), engine="inline"), tmp_path / "store", shard_bytes=1)
    expected = list(load(tmp_path / "store", engine="inline"))
    monkeypatch.setattr(maps, "_maps", type(maps._maps)())
    monkeypatch.setattr(maps, "MOST_MAPS", 3)
    loader = load(tmp_path / "store", engine="inline")
    assert_same(loader, expected)
    assert len(maps._maps) == 3
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path / "store"))]


def test_a_file_replaced_by_one_of_the_same_size_and_mtime_is_scanned_and_prepared_anew(tmp_path):
    for letter in b"ab":
        os.utime(path := inputs.write(tmp_path / "raw" / "a.txt", bytes([letter]) * 64), (1, 1))
        loader = rl.byte_loader(path, 16, 4, normalize=False, engine="inline")
        rl.prepare(loader, tmp_path / "store")
        for each in (loader, rl.byte_loader(tmp_path / "store", 16, 4, normalize=False, engine="inline")):
            assert np.unique(each.batch(0)["target"]).tolist() == [letter]
