"""Servers with habits of their own, narrow policies, and settings in the environment."""

import datetime
import json
import pickle
import re

import fsspec
import pyarrow.fs
import pytest

import raydata_loaders as rl
from raydata_loaders.files import buckets
from raydata_loaders.files.location import resolve
from tests import inputs, s3
from tests.streams import assert_same


def load(path, **options):
    return rl.byte_loader(path, 16, 4, engine="inline", limits={"staged_bytes": 1}, **options)


@pytest.fixture
def local(bucket, tmp_path):
    bucket.upload(inputs.write(tmp_path / "raw/a.txt", bytes(range(200))).parent, "habits")
    return load(tmp_path / "raw")


def test_a_listing_may_differ_from_the_headers_in_its_quotes_and_times(local, bucket):
    def reworded(body):
        body = re.sub(rb"<ETag>[^<]*?([0-9a-f]{32})[^<]*", rb"<ETag>\1", body)
        return re.sub(rb"<LastModified>\d{4}", b"<LastModified>2001", body)

    bucket.fault = lambda method, path: reworded if "list-type" in path else None
    assert_same(load(bucket.uri("habits")), local)


def test_a_stray_key_with_two_slashes_spoils_no_listing(local, bucket):
    stray = b"<Contents><Key>habits/0//a.log</Key><LastModified>2001-01-01T00:00:00.000Z</LastModified><Size>1</Size>"
    bucket.fault = lambda method, path: (
        (lambda body: body.replace(b"<Contents>", stray + b"</Contents><Contents>", 1)) if "list-type" in path else None
    )
    assert_same(load(bucket.uri("habits"), extensions=".txt"), local)


def test_a_file_or_a_store_is_read_without_the_right_to_list(local, bucket):
    rl.prepare(local, bucket.uri("unlisted"))
    keys = {f"/bucket/{key}" for key in bucket.keys("habits") | bucket.keys("unlisted")}
    bucket.fault = lambda method, path: None if path in keys else 403
    assert_same(load(bucket.uri("habits/a.txt"), extensions=None), local.with_options())
    assert_same(load(bucket.uri("unlisted")), local)


def test_a_uri_s_settings_beat_the_environment(local, bucket, monkeypatch):
    buckets._client.cache_clear()
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{bucket.server_port}/elsewhere")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of other keys")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert_same(load(bucket.uri("habits")), local)
    assert "x-amz-security-token" not in bucket.headers


def test_google_credentials_that_obstore_cannot_read_do_not_stop_a_loader(local, bucket, tmp_path, monkeypatch):
    credentials = inputs.write(tmp_path / "default.json", json.dumps({"type": "external_account"}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(credentials))
    place = {"scheme": "http", "endpoint_override": f"127.0.0.1:{bucket.server_port}"}
    expiry = datetime.datetime(2100, 1, 1)
    google = pyarrow.fs.GcsFileSystem(access_token=s3.KEY, credential_token_expiration=expiry, **place)
    assert_same(load("bucket/habits", filesystem=google), local)
    # With no token, they are pyarrow's to read. This server does not speak its protocol.
    objects = buckets.objects_of(pyarrow.fs.GcsFileSystem(**place))
    assert objects._either("bucket/a", lambda client, key: "obstore", lambda: "pyarrow") == "pyarrow"
    assert type(pickle.loads(pickle.dumps(objects))) is buckets.Objects


def test_china_and_s3_express_are_left_to_pyarrow():
    def library(bucket, region):
        objects = buckets.objects_of(pyarrow.fs.S3FileSystem(access_key="a", secret_key="b", region=region))
        either = getattr(objects, "_either", lambda *_: "pyarrow")
        return either(f"{bucket}/a", lambda client, key: "obstore", lambda: "pyarrow")

    assert library("data", "us-east-1") == "obstore"
    assert library("data", "cn-north-1") == library("data--use1-az4--x-s3", "us-east-1") == "pyarrow"


def test_an_fsspec_file_system_reads_little_ahead():
    fetched = []

    class Zeros(fsspec.AbstractFileSystem):
        def info(self, path):
            return {"name": path, "size": 1 << 30, "type": "file"}

        def _open(self, path, mode, block_size, **options):
            file = fsspec.spec.AbstractBufferedFile(self, path, mode, block_size or "default")
            file.cache.fetcher = lambda start, stop: fetched.append(stop - start) or bytes(stop - start)
            return file

    assert resolve("a", Zeros()).read(1000, 100) == bytes(100) and sum(fetched) < 10_000
