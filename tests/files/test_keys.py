"""Keys are in no pickle, and yet reach whatever has to read the bucket."""

import copy
import datetime
import multiprocessing
import pickle
import sys

import fsspec
import lightning
import pyarrow.fs
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from ray import cloudpickle

import raydata_loaders as rl
from tests import inputs, processes, s3
from tests.streams import assert_same

IN_ENVIRONMENT = {"AWS_ACCESS_KEY_ID": s3.KEY, "AWS_SECRET_ACCESS_KEY": s3.SECRET, "AWS_SESSION_TOKEN": "testtoken42"}


@pytest.fixture(scope="module")
def bucket():
    with s3.serve() as proxy:
        yield proxy


@pytest.fixture
def local(bucket, tmp_path):
    bucket.upload(inputs.byte_files(tmp_path / "raw"), "raw")
    return rl.byte_loader(tmp_path / "raw", 16, 4, engine="inline")


def assert_keyless(data):
    assert not [key for key in IN_ENVIRONMENT.values() if key.encode() in data]


def assert_copies_read_without_holding_keys(loader, local):
    for pickled in (pickle.dumps(loader), cloudpickle.dumps(loader)):
        assert_keyless(pickled)
        assert_same([pickle.loads(pickled).batch(1)], [local.batch(1)])
    assert_same([copy.deepcopy(loader).batch(1)], [local.batch(1)])


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_keys_in_uris_are_in_no_pickle(recipe, bucket, tmp_path):
    make, load = inputs.RECIPES[recipe]
    make(tmp_path / "raw")
    bucket.upload(tmp_path / "raw", recipe)
    loader = load(bucket.uri(recipe), cache_dir=bucket.uri("cache"), engine="inline")
    assert_copies_read_without_holding_keys(loader, load(tmp_path / "raw", engine="inline"))


class Guarded(MemoryFileSystem):
    def __init__(self, account):
        super().__init__()
        assert account["password"] == s3.SECRET


@pytest.mark.parametrize("way", ["s3", "subtree", "google", "fsspec", "runtime_env"])
def test_keys_in_a_file_system_or_a_runtime_env_are_in_no_pickle(way, bucket, local, tmp_path):
    amazon = pyarrow.fs.FileSystem.from_uri(bucket.uri(""))[0]
    path, options = "bucket/raw", {"filesystem": amazon}
    if way == "subtree":
        path, options = "raw", {"filesystem": pyarrow.fs.SubTreeFileSystem("bucket", amazon)}
    elif way == "google":
        rl.prepare(local, bucket.uri("store"))
        google = pyarrow.fs.GcsFileSystem(
            access_token=s3.KEY,
            credential_token_expiration=datetime.datetime(2100, 1, 1),
            scheme="http",
            endpoint_override=f"127.0.0.1:{bucket.server_port}",
        )
        path, options = "bucket/store", {"filesystem": google}
    elif way == "fsspec":
        fsspec.filesystem("memory").put(str(tmp_path / "raw"), "/guarded", recursive=True)
        path, options = "/guarded", {"filesystem": Guarded(account={"password": s3.SECRET})}
    elif way == "runtime_env":
        path, options = tmp_path / "raw", {"ray_remote_args": {"runtime_env": {"env_vars": IN_ENVIRONMENT}}}
    assert_copies_read_without_holding_keys(rl.byte_loader(path, 16, 4, engine="inline", **options), local)


class Data(lightning.LightningDataModule):
    def __init__(self, loader):
        super().__init__()
        self.save_hyperparameters()


def test_a_lightning_checkpoint_has_no_keys_and_its_loader_takes_those_of_a_later_run(
    bucket, local, tmp_path, monkeypatch
):
    for name, value in IN_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    trainer = lightning.Trainer(logger=False)
    trainer.strategy.connect(lightning.LightningModule())
    trainer.datamodule = Data(rl.byte_loader(bucket.uri("raw", login=False), 16, 4, engine="inline"))
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    assert_keyless((tmp_path / "model.ckpt").read_bytes())
    code = """
        import sys, torch
        loader = torch.load(sys.argv[1], weights_only=False)["datamodule_hyper_parameters"]["loader"]
        print(len(list(loader)), loader.batch(1)["target"].tolist())
    """
    printed = processes.run(processes.python(code, tmp_path / "model.ckpt"))[1]
    assert printed == f"{len(local)} {local.batch(1)['target'].tolist()}\n"


def exit_with_the_number_of_batches(loader):
    sys.exit(len(list(loader)))


def test_a_spawned_trainer_gets_the_keys_of_a_uri(bucket, local):
    loader = rl.byte_loader(bucket.uri("raw"), 16, 4, cache_dir=bucket.uri("spawned"), engine="inline")
    child = multiprocessing.get_context("spawn").Process(target=exit_with_the_number_of_batches, args=(loader,))
    child.start()
    child.join()
    assert child.exitcode == len(local) == 7
