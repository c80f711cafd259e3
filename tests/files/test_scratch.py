"""Ray deletes its copy of a job's working directory, so no result may be written there."""

import os

import pytest
import torch

import raydata_loaders as rl
from tests import inputs


def test_nothing_lasting_is_written_to_rays_copy_of_a_working_directory(tmp_path, monkeypatch):
    scratch = tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_0"
    monkeypatch.chdir(inputs.write(scratch / "a.txt", "abcd" * 80).parent)
    loader = rl.byte_loader("a.txt", 16, 4, engine="inline")
    for write in (lambda out: rl.prepare(loader, out), rl.Vocab(["<pad>", "<unk>"]).save):
        with pytest.raises(rl.LoaderError, match="Pass an absolute path"):
            write("out")
    assert os.listdir() == ["a.txt"]
    rl.prepare(loader, tmp_path / "store")
    assert torch.equal(rl.byte_loader(tmp_path / "store", 16, 4, engine="inline").batch(0)["id"], loader.batch(0)["id"])
