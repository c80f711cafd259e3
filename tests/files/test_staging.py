"""The copies on a node's disk, and mixtures of remote data."""

import gc
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import raydata_loaders as rl
from raydata_loaders.files import disk, stage
from raydata_loaders.runtime import stream
from tests import processes
from tests.files.test_changes import flip
from tests.files.test_object_storage import UNSTAGED, takes_no_request
from tests.streams import assert_same


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr(stage, "_RETRY_SECONDS", 0)
    return Path(os.environ["RAYDATA_LOADERS_STAGING"])


def small_disk(monkeypatch, folder, total, others):
    """Gives what is free of a disk that has the copies, and `others` bytes besides."""

    def usage(path=None):
        used = sum(512 * path.stat().st_blocks for path in folder.glob("*.staged"))
        return SimpleNamespace(total=total, free=total - others - used)

    monkeypatch.setattr(disk, "_FREE_SHARE", 0.2)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    return lambda: usage().free


def tokens(bucket, tmp_path, name, count=1, size=50_000):
    """Files of tokens, which have no checksums. Gives loaders of the remote ones and of the local ones."""
    for number in range(count):
        np.random.default_rng(number).integers(1, 60_000, size, dtype=np.uint16).tofile(tmp_path / f"{number}.bin")
    bucket.upload(tmp_path, name)

    def loaders(place):
        return lambda number=0, **options: rl.token_loader(
            place(f"{number}.bin"), 2048, 16, dtype="uint16", engine="inline", **options
        )

    return loaders(lambda file: bucket.uri(f"{name}/{file}")), loaders(tmp_path.joinpath)


def test_staging_leaves_a_fifth_of_the_disk_free(bucket, tmp_path, folder, monkeypatch):
    remote, local = tokens(bucket, tmp_path, "fifth", 3)
    free = small_disk(monkeypatch, folder, 1_000_000, 550_000)
    loaders = [remote(number) for number in range(3)]
    for loader in loaders[:2]:
        processes.until(lambda: takes_no_request(loader))  # noqa: B023
    assert_same(loaders[2], local(2))
    assert not takes_no_request(loaders[2]) and 200_000 <= free() < 300_000


def test_on_a_full_disk_nothing_is_copied_and_an_index_is_held_in_memory(bucket, tmp_path, folder, monkeypatch):
    remote, local = tokens(bucket, tmp_path, "no-room")
    small_disk(monkeypatch, folder, 1_000_000, 1_000_000)
    loader = remote(cache_dir=bucket.uri("no-room-cache"))
    assert_same(loader, local())
    assert loader.stats()["access"] == "ranged" and not list(folder.glob("*.staged"))


def test_staging_goes_on_after_an_outage(bucket, tmp_path, folder):
    remote, _ = tokens(bucket, tmp_path, "resumed")
    loader, refused = remote(), []
    bucket.fault = lambda *_: refused.append(1) or 500 if bucket.headers["Range"] == "bytes=0-99999" else None
    loader.batch(0)
    processes.until(lambda: refused)
    time.sleep(2.5)  # The copy gives up after a second.
    bucket.fault = lambda method, path: None
    processes.until(lambda: takes_no_request(loader))


@pytest.mark.parametrize("damage", [lambda path: flip(path, 5000), lambda path: os.truncate(path, 0)])
def test_a_damaged_copy_of_a_file_without_checksums_is_made_again(damage, bucket, tmp_path, folder):
    remote, local = tokens(bucket, tmp_path, "rotten")
    loader = remote()
    processes.until(lambda: takes_no_request(loader))
    damage(*folder.glob("*.staged"))
    again = remote()
    assert_same(again, local())
    processes.until(lambda: takes_no_request(again))
    assert_same(loader.iter_torch_batches(epoch=0), local())


def test_an_index_in_use_stays_and_a_damaged_one_is_fetched_again(bucket, tmp_path, folder):
    remote, local = tokens(bucket, tmp_path, "indexed")
    options = {"cache_dir": bucket.uri("indexed-cache"), "limits": UNSTAGED}
    first = remote(**options)
    bucket.log.clear()
    assert_same(remote(**options), first)
    assert not [path for method, path, _ in bucket.log if method == "GET" and ".arrays" in path]
    del first
    for path in folder.glob("*.staged"):
        flip(path, 0)
    assert_same(remote(**options), local())


def test_what_another_process_uses_stays_and_what_a_killed_one_left_goes(folder):
    code = """
        import os, sys
        from raydata_loaders.files import disk
        copy, download = disk.staging_folder() / "a.staged", disk.staging_folder() / "b.download"
        with disk.claimed(copy), disk.claimed(download):
            copy.write_bytes(b"12")
            (download / "copy").write_bytes(b"12")
            sys.stdin.read()
    """
    with subprocess.Popen(processes.python(code), stdin=subprocess.PIPE) as other:
        processes.until((folder / "b.download/copy").exists)
        assert not disk.make_room(disk.staging_folder(), 0, 1) and len(list(folder.glob("[ab].*"))) == 2
        other.kill()
    disk.make_room(disk.staging_folder(), 0, 1)
    assert not list(folder.glob("[ab].*"))


def mixed(load, count, change=lambda loader: loader, **options):
    loaders = {str(number): change(load(number, **options)) for number in range(count)}
    return rl.mix(loaders, dict.fromkeys(loaders, 1))


@pytest.mark.parametrize("change", [lambda loader: loader, lambda loader: loader.map_batches(lambda batch: batch)])
def test_the_requests_of_all_datasets_of_a_mixture_are_in_flight_at_once(change, bucket, tmp_path):
    remote, local = tokens(bucket, tmp_path, "together", 8, 8000)
    mixture, waiting, everyone = mixed(remote, 8, change, limits=UNSTAGED), set(), threading.Event()

    def hold(method, path):
        waiting.add(path)
        if len(waiting) == 8:
            everyone.set()
        return None if everyone.wait(20) else 403

    bucket.fault = hold
    assert_same([mixture.batch(0)], [mixed(local, 8, change).batch(0)])
    bucket.log.clear()
    list(mixture)
    assert mixture.stats()["requests"] == sum(method == "GET" for method, _, _ in bucket.log)


def test_staged_datasets_share_one_descriptor(bucket, tmp_path, folder):
    remote, _ = tokens(bucket, tmp_path, "descriptors", 12, 2000)
    mixture = mixed(remote, 12)
    processes.until(lambda: takes_no_request(mixture))
    processes.until(lambda: sum(file.path.startswith(str(folder)) for file in psutil.Process().open_files()) == 1)


def test_a_mixture_that_outgrows_the_room_says_so_and_which_run_would_help(bucket, tmp_path, folder, monkeypatch):
    remote, _ = tokens(bucket, tmp_path, "outgrown", 3)
    room = {"limits": {"staged_bytes": 250_000}, "packing": "concat"}
    assert mixed(remote, 2, **room).stats()["access"] == "staged"
    gc.collect()
    monkeypatch.setattr(stream, "_ADVICE_REQUESTS", 0)
    mixture = mixed(remote, 3, **room)
    with pytest.warns(UserWarning, match="shuffle_run=16"):
        list(mixture)
    assert mixture.stats()["access"] == "ranged"
    assert sum(path.stat().st_size for path in folder.glob("*.staged")) <= 250_000
