import datetime
import errno
import functools
import gc
import io
import itertools
import json
import multiprocessing
import os
import random
import threading
import time
import traceback
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.fs
import pytest
import torch

import raydata_loaders as rl
from raydata_loaders.cli.main import main
from raydata_loaders.files import requests
from raydata_loaders.files import stage as staging
from raydata_loaders.files.location import resolve
from raydata_loaders.runtime import stream
from tests import inputs, processes, s3, speech
from tests.streams import assert_same, real, run_ranks

UNSTAGED = {"staged_bytes": 1}


@pytest.mark.parametrize("recipe", inputs.RECIPES)
def test_data_cache_and_store_on_s3_give_the_local_stream_through_faults(recipe, bucket, tmp_path):
    make, load = inputs.RECIPES[recipe]
    local = load(make(tmp_path / "raw"), engine="inline")
    rl.prepare(local, tmp_path / "store")
    bucket.upload(tmp_path / "raw", f"{recipe}/raw é")
    faults = random.Random(recipe)
    bucket.fault = lambda method, path: faults.choice([503, "cut" if method == "GET" else None, *[None] * 14])
    options = {"engine": "inline", "cache_dir": bucket.uri(f"{recipe}/cache")}
    remote = load(bucket.uri(f"{recipe}/raw é"), **options)
    assert remote.state_dict() == local.state_dict() and remote.locate(0)["file"].startswith(
        f"s3://bucket/{recipe}/raw é/"
    )
    assert_same(load(bucket.uri(f"{recipe}/raw é"), **options, limits=UNSTAGED), local.with_options())
    assert_same(remote, local)
    assert_same(remote.with_options(shuffle_run=2), local.with_options(shuffle_run=2))
    rl.prepare(remote, bucket.uri(f"{recipe}/store"))
    assert_same(load(bucket.uri(f"{recipe}/store"), **options), load(tmp_path / "store", engine="inline"))


def test_a_listing_of_over_a_thousand_keys_is_whole_and_repeats_only_a_page_that_fails(bucket, tmp_path):
    bucket.upload(inputs.byte_files(tmp_path, [2] * 1010), "many")
    assert rl.byte_loader(bucket.uri("many/part1/f100?.txt"), 4, 8, engine="inline").num_samples == 5
    assert rl.byte_loader(bucket.uri("many/*/f99?.txt"), 4, 8, engine="inline").num_samples == 10
    failures = itertools.count()
    bucket.fault = lambda method, path: 500 if "continuation-token" in path and next(failures) < 2 else None
    bucket.log.clear()
    assert len(resolve(bucket.uri("many")).files()) == 1010 and len(bucket.log) == 2


@pytest.mark.parametrize("world_size", [1, 8])
@pytest.mark.parametrize("prepared", [False, True])
def test_with_runs_bytes_fetched_stay_near_bytes_stored(prepared, world_size, bucket, tmp_path):
    for number in (1, 2):
        torch.save({"x": torch.randn(1300, 256)}, tmp_path / f"data_{number}.pt")
    name = f"runs-{prepared}-{world_size}"
    if prepared:
        rl.prepare(rl.chess_loader(tmp_path, 32, engine="inline"), bucket.uri(name), shuffle=True, shard_bytes=1 << 20)
    else:
        bucket.upload(tmp_path, name)
    loader = rl.chess_loader(bucket.uri(name), 32, shuffle_run=32, engine="inline", limits=UNSTAGED)
    bucket.log.clear()
    rows = torch.cat([torch.load(tmp_path / f"data_{number}.pt")["x"] for number in (1, 2)])
    assert all(torch.equal(batch["x"], rows[batch["id"]]) for batch in real(run_ranks(loader, world_size)[0]))
    assert bucket.requests(name) <= 1.2 * len(rows) / 32 + world_size
    assert rows.nbytes <= bucket.fetched(name) <= 1.2 * sum(bucket.keys(name).values())


def staged_bytes():
    return sum(path.stat().st_size for path in Path(os.environ["RAYDATA_LOADERS_STAGING"]).iterdir())


def takes_no_request(loader):
    before = loader.stats()["requests"]
    list(loader.iter_torch_batches(epoch=0))
    return loader.stats()["requests"] == before


@pytest.mark.parametrize("recipe", ["bytes", "audio"])
def test_data_that_fits_is_staged_once_and_larger_data_never(recipe, bucket, tmp_path):
    make, load = inputs.RECIPES[recipe]
    local, name = load(make(tmp_path), engine="inline"), f"staged-{recipe}"
    rl.prepare(local, bucket.uri(name), shard_bytes=100) if recipe == "bytes" else bucket.upload(tmp_path, name)
    larger = load(bucket.uri(name), engine="inline", limits={"staged_bytes": 400})
    index_bytes = staged_bytes()
    assert_same(larger, local.with_options())
    assert larger.stats()["access"] == "ranged" and larger.stats()["requests"] and staged_bytes() == index_bytes
    fitting = load(bucket.uri(name), engine="inline")
    processes.until(lambda: takes_no_request(fitting))
    another = load(bucket.uri(name), engine="inline")
    bucket.log.clear()
    assert_same(another, local)
    assert another.stats()["access"] == "staged" and not bucket.log


def test_staged_data_in_use_is_kept_and_unused_data_makes_room(bucket, tmp_path):
    local = rl.byte_loader(inputs.byte_files(tmp_path, [64_000]), 64, 100, engine="inline")
    for name in "ab":
        rl.prepare(local, bucket.uri(f"room-{name}"))
    one, other = (
        rl.byte_loader(bucket.uri(f"room-{name}"), 64, 100, engine="inline", limits={"staged_bytes": 100_000})
        for name in "ab"
    )
    processes.until(functools.partial(takes_no_request, one))
    assert_same(other, local)
    assert takes_no_request(one) and not takes_no_request(other)
    del one
    gc.collect()
    processes.until(lambda: takes_no_request(other))
    assert 64_000 < staged_bytes() < 100_000


def test_a_full_or_damaged_staging_disk_still_gives_the_stream(bucket, tmp_path, monkeypatch):
    def full(*args):
        failures.append(args)
        raise OSError(errno.ENOSPC, "No space left on device")

    local, failures = rl.byte_loader(inputs.byte_files(tmp_path, [64_000]), 64, 100, engine="inline"), []
    rl.prepare(local, bucket.uri("full"))
    with monkeypatch.context() as patch:
        patch.setattr(staging, "_write", full)
        loader = rl.byte_loader(bucket.uri("full"), 64, 100, engine="inline")
        loader.batch(0)
        processes.until(lambda: failures)
        assert_same(loader, local.with_options())
    loader = rl.byte_loader(bucket.uri("full"), 64, 100, engine="inline")
    processes.until(lambda: takes_no_request(loader))
    (copy,) = Path(os.environ["RAYDATA_LOADERS_STAGING"]).glob("*.staged")
    with open(copy, "r+b") as file:
        file.write(bytes(30_000))
    assert_same(rl.byte_loader(bucket.uri("full"), 64, 100, engine="inline"), local)


@pytest.fixture
def dense(bucket, tmp_path, request):
    """A loader over 600 rows of three columns, as a store or a raw file; its rows; and its folder's name."""
    rows = {"x": torch.randn(600, 1024), "y": torch.arange(600), "z": torch.randn(600, 3)}
    torch.save(rows, tmp_path / "a.pt")
    name = f"dense-{uuid.uuid4().hex}"
    if getattr(request, "param", "store") == "store":
        rl.prepare(rl.chess_loader(tmp_path, 20, engine="inline"), bucket.uri(name), shard_bytes=300_000)
    else:
        bucket.upload(tmp_path, name)
    bucket.log.clear()
    return rl.chess_loader(bucket.uri(name), 20, engine="inline", limits=UNSTAGED), rows, name


def is_right(batch, rows):
    return all(np.array_equal(batch[key], rows[key].numpy()[batch["id"].numpy()]) for key in rows)


def test_opening_a_store_reads_no_shard(dense, bucket):
    assert not bucket.requests(f"{dense[2]}/shards/") and len(bucket.log) < 6


@pytest.mark.parametrize("dense", ["store", "raw"], indirect=True)
def test_a_row_of_several_columns_costs_one_request_and_all_are_in_flight_at_once(dense, bucket):
    loader, rows, name = dense
    bucket.log.clear()
    together = threading.Barrier(12, timeout=20)
    turns = itertools.count()
    bucket.fault = lambda method, path: method == "GET" and next(turns) < 12 and together.wait() and None
    assert is_right(loader.batch(0), rows) and not together.broken
    assert bucket.requests(name) <= 21 and bucket.fetched(name) < 1.3 * 20 * 4096


def test_both_texts_of_a_pair_cost_one_request(bucket):
    pairs = {name: [[at] * (200 + at % 7) for at in range(400)] for name in "ab"}
    local = rl.sentence_loader(pairs, 8, text=["a", "b"], engine="inline")
    rl.prepare(local, bucket.uri("pairs"))
    loader = rl.sentence_loader(bucket.uri("pairs"), 8, text=["a", "b"], engine="inline", limits=UNSTAGED)
    bucket.log.clear()
    assert_same([loader.batch(3)], [local.batch(3)])
    assert bucket.requests("pairs") <= 8


@pytest.mark.parametrize("dense", ["store", "raw"], indirect=True)
def test_a_bit_flipped_on_the_way_is_fetched_again_and_a_lasting_one_names_the_object(dense, bucket):
    loader, rows, name = dense
    turns = itertools.count()
    bucket.fault = lambda method, path: "flip" if method == "GET" and next(turns) in (2, 5, 11) else None
    assert is_right(loader.batch(0), rows)
    bucket.fault = lambda method, path: method == "GET" and "flip"
    with pytest.raises(rl.LoaderError, match=f"s3://bucket/{name}/.*fail their checksum"):
        loader.batch(1)


@pytest.mark.parametrize("dense", ["store", "raw"], indirect=True)
def test_an_object_that_is_replaced_or_deleted_in_mid_run_is_named(dense, bucket):
    loader, rows, name = dense
    assert is_right(loader.batch(0), rows)
    key, size = max(bucket.keys(name).items(), key=lambda item: item[1])
    for body in (bytes(size), b"short", None):
        place = {"Bucket": "bucket", "Key": key}
        bucket.client.put_object(**place, Body=body) if body else bucket.client.delete_object(**place)
        with pytest.raises(rl.LoaderError, match=key):
            assert all(is_right(batch, rows) for batch in loader)


@pytest.mark.parametrize("name", ["train.json", "spans.json", "a.tar"])
def test_manifests_and_tars_give_the_local_stream_and_a_span_fetches_little(name, bucket, tmp_path):
    speech.corpus(tmp_path, 4)
    speech.tar(tmp_path / "a.tar", {path.name: path.read_bytes() for path in sorted(tmp_path.glob("clips/*"))})
    long = inputs.clip(tmp_path / "long.flac", 200 if name == "spans.json" else 1)
    speech.manifest(tmp_path / "spans.json", [{"path": "long.flac", "offset": at, "duration": 1} for at in (70, 150)])
    bucket.upload(tmp_path, folder := f"speech-{name}-folder")
    local, remote = (
        rl.audio_loader(path, outputs="audio", engine="inline", limits=UNSTAGED)
        for path in (tmp_path / name, bucket.uri(f"{folder}/{name}"))
    )
    bucket.log.clear()
    assert remote.state_dict() == local.state_dict()
    assert_same(remote, local)
    assert name != "spans.json" or 0 < bucket.fetched(folder) < long.stat().st_size / 5


def test_the_scan_of_a_tar_of_images_makes_no_request_for_each_member(bucket, tmp_path):
    speech.tar(tmp_path / "a.tar", {f"{number}.jpg": bytes(40_000) for number in range(50)})
    bucket.upload(tmp_path, "image-tar")
    assert rl.image_loader(bucket.uri("image-tar/a.tar"), 8, 2, engine="inline").num_samples == 50
    assert bucket.requests("image-tar") < 10


def test_inspect_finds_the_manifest_in_a_remote_folder(bucket, tmp_path, capsys):
    bucket.upload(speech.corpus(tmp_path, 3).parent, "inspected")
    main(["inspect", bucket.uri("inspected")])
    assert "s3://bucket/inspected/train.json: audio" in capsys.readouterr().out


def test_a_clip_replaced_by_another_of_its_size_is_named_and_never_skipped(bucket, tmp_path):
    bucket.upload(inputs.clip(tmp_path / "a.wav").parent, "swapped")
    loader = rl.audio_loader(bucket.uri("swapped"), 8, on_error="skip", engine="inline", limits=UNSTAGED)
    loader.batch(0)
    bucket.upload(inputs.clip(tmp_path / "a.wav", seed=1).parent, "swapped")
    with pytest.raises(rl.LoaderError, match="swapped/a.wav: the file changed"):
        loader.batch(0)


def test_a_server_that_throttles_gets_fewer_requests_at_once(dense, bucket, monkeypatch):
    loader, rows, _ = dense
    monkeypatch.setattr(requests, "_gate", functools.cache(requests._gate.__wrapped__))
    places, refused = threading.Semaphore(6), []

    def throttle(method, path):
        if not places.acquire(blocking=False):
            refused.append(path)
            return 503
        time.sleep(0.01)
        places.release()

    bucket.fault = throttle
    assert all(is_right(loader.batch(k), rows) for k in range(12))
    assert refused and requests._gate(os.getpid())._limit < 16


def test_a_trainer_that_waits_for_requests_is_told_once_which_run_would_help(dense, monkeypatch):
    monkeypatch.setattr(stream, "_ADVICE_REQUESTS", 30)
    with pytest.warns(UserWarning, match="shuffle_run=20") as caught:
        list(itertools.islice(dense[0], 8))
    assert len(caught) == 1


def test_other_credentials_or_options_for_the_same_data_need_no_new_scan(bucket, tmp_path, monkeypatch):
    bucket.upload(inputs.byte_files(tmp_path), "once")
    first = rl.byte_loader(bucket.uri("once"), 16, 4, engine="inline")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    bucket.log.clear()
    uri = bucket.uri("once", login=False).replace("=127.0.0.1", "=http://127.0.0.1") + "&allow_bucket_creation=true"
    assert rl.byte_loader(uri, 16, 4, engine="inline").state_dict() == first.state_dict()
    assert not bucket.fetched("once/")


def test_google_storage_and_an_aws_profile_give_the_same_stream(bucket, tmp_path, monkeypatch):
    local = rl.byte_loader(inputs.byte_files(tmp_path / "raw"), 16, 4, engine="inline")
    rl.prepare(local, bucket.uri("others"))
    google = pyarrow.fs.GcsFileSystem(
        access_token=s3.KEY,
        credential_token_expiration=datetime.datetime(2100, 1, 1),
        scheme="http",
        endpoint_override=f"127.0.0.1:{bucket.server_port}",
    )
    assert_same(rl.byte_loader("bucket/others", 16, 4, filesystem=google, engine="inline"), local.with_options())
    profile = f"[default]\naws_access_key_id={s3.KEY}\naws_secret_access_key={s3.SECRET}\n"
    code = """
        import sys, raydata_loaders as rl
        print(rl.byte_loader(sys.argv[1], 16, 4, engine="inline").batch(1)["target"].tolist())
    """
    env = {"AWS_SHARED_CREDENTIALS_FILE": str(inputs.write(tmp_path / "credentials", profile))}
    printed = processes.run(processes.python(code, bucket.uri("others", login=False)), env=env)[1]
    assert json.loads(printed) == local.batch(1)["target"].tolist()


def test_a_forked_child_fetches_for_itself(dense):
    loader, rows, _ = dense
    loader.batch(0)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not is_right(loader.batch(1), rows)))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0 and is_right(loader.batch(2), rows)


def test_two_fsspec_file_systems_or_versions_with_the_same_names_and_sizes_give_their_own_data(tmp_path):
    for archive, value in (("a.zip", 1), ("b.zip", 2), ("a.zip", 3)):
        np.save(data := io.BytesIO(), np.full((4, 5, 3), value, np.float32))
        with zipfile.ZipFile(tmp_path / archive, "w") as out:
            out.writestr("data/s.npy", data.getvalue())
        filesystem = fsspec.filesystem("zip", fo=str(tmp_path / archive))
        assert rl.session_loader("data", filesystem=filesystem, engine="inline").batch(0)["data"].mean() == value


def test_an_outage_is_raised_and_never_skipped(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDATA_LOADERS_OUTAGE_SECONDS", "0.3")
    bucket.upload(inputs.clips(tmp_path, 2), "outage")
    loader = rl.audio_loader(bucket.uri("outage"), 8, on_error="skip", engine="inline")
    bucket.fault = lambda method, path: "cut" if method == "GET" and path.endswith("1.flac") else None
    with pytest.raises(rl.LoaderError, match="s3://bucket/outage/speaker1/1.flac: cannot read"):
        list(loader)
    assert not loader.stats()["skipped"]


def test_two_prepares_at_once_leave_a_whole_store_and_a_later_one_sweeps(bucket, tmp_path):
    loaders = [rl.byte_loader(inputs.byte_files(tmp_path / str(n), [900 + n]), 16, 64, engine="inline") for n in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda loader: rl.prepare(loader, bucket.uri("race"), shard_bytes=100), loaders))
    store = rl.byte_loader(bucket.uri("race"), 16, 64, engine="inline")
    assert_same(store, loaders[store.state_dict() == loaders[1].state_dict()])
    assert rl.prepare(loaders[0], bucket.uri("race"), shard_bytes=100)["shards"] == len(bucket.keys("race/shards/"))


def test_on_ray_keys_reach_the_workers_and_appear_nowhere(ray_cluster, bucket, tmp_path, cache, monkeypatch, capfd):
    local = rl.byte_loader(inputs.byte_files(tmp_path), 16, 4, engine="inline")
    bucket.upload(tmp_path, "keys/raw")
    filesystem = pyarrow.fs.FileSystem.from_uri(bucket.uri(""))[0]
    loaders = [
        rl.byte_loader(bucket.uri("keys/raw"), 16, 4, cache_dir=bucket.uri("keys/cache")),
        rl.byte_loader("bucket/keys/raw", 16, 4, filesystem=filesystem),
    ]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.KEY)  # after the cluster has started
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.SECRET)
    loaders.append(rl.byte_loader(bucket.uri("keys/raw", login=False), 16, 4, cache_dir=tmp_path / ".cache"))
    rl.prepare(loaders[0], bucket.uri("keys/store"))
    shown = []
    for loader in loaders:
        assert_same(loader, local.iter_torch_batches(epoch=0))
        shown += [repr(loader), json.dumps([loader.state_dict(), loader.stats(), loader.locate(0)])]
    for uri in (bucket.uri("missing"), bucket.uri("keys/raw") + "&unknown=1", bucket.uri("x").replace("s3:", "s4:")):
        with pytest.raises(rl.LoaderError) as caught:
            rl.byte_loader(uri, 16, 4)
        shown += traceback.format_exception(caught.value)
    shown += [str(bucket.client.get_object(Bucket="bucket", Key=key)["Body"].read()) for key in bucket.keys("keys/")]
    logs = Path(os.environ["RAY_TMPDIR"], f"ray-{os.getuid()}", "ray", "session_latest", "logs")
    assert logs.is_dir()
    shown += [str(path.read_bytes()) for folder in (cache, logs) for path in folder.rglob("*") if path.is_file()]
    assert not [text for text in [*shown, *capfd.readouterr()] if s3.SECRET in text or s3.KEY in text]
