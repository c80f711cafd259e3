"""A server that is away is waited for. One that refuses is not."""

import contextlib
import itertools
import socket
import threading
import time

import pytest

import raydata_loaders as rl
from raydata_loaders.files import location, outages, requests
from tests import inputs, s3
from tests.streams import assert_same

UNSTAGED = {"staged_bytes": 1}


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(location, "RETRY_SECONDS", (0,))
    monkeypatch.setattr(outages, "_LONGEST_PAUSE", 0.05)
    monkeypatch.setattr(outages, "_QUIET_SECONDS", 0.2)
    monkeypatch.setattr(outages.Wait, "_told_at", -float("inf"))


@pytest.fixture
def local(bucket, tmp_path):
    loader = rl.byte_loader(inputs.byte_files(tmp_path, [300]), 16, 4, engine="inline")
    rl.prepare(loader, bucket.uri("away"))
    return loader


@contextlib.contextmanager
def away_until_told(bucket, fault, times=1):
    """The server comes back once the user has been warned so many times. Gives those warnings."""

    def told():
        return [str(each.message) for each in caught if "Waiting for storage" in str(each.message)]

    with pytest.warns(UserWarning, match="Waiting for storage") as caught:
        bucket.fault = lambda method, path: fault if len(told()) < times else None
        yield told


@pytest.mark.parametrize("fault", ["drop", "cut", 500, 503])
def test_a_run_waits_through_an_outage_and_says_so(fault, local, bucket, monkeypatch):
    monkeypatch.setattr(outages, "_REMIND_SECONDS", 0.3)
    remote = rl.byte_loader(bucket.uri("away"), 16, 4, engine="inline", limits=UNSTAGED)
    began = time.monotonic()
    with away_until_told(bucket, fault, times=2) as told:
        assert_same(remote, local)
    assert 2 <= len(told()) <= 1 + (time.monotonic() - began) / 0.3
    assert "900 s at most. s3://bucket/away/" in told()[0]


def test_opening_listing_and_writing_wait_too(local, bucket):
    with away_until_told(bucket, "drop"):
        remote = rl.byte_loader(bucket.uri("away"), 16, 4, engine="inline", cache_dir=bucket.uri("away-cache"))
    assert_same(remote, local)
    refusals = itertools.count()  # more than pyarrow's own tries
    bucket.fault = lambda method, path: 500 if method == "PUT" and next(refusals) < 12 else None
    location.resolve(bucket.uri("written")).write_bytes(b"12")
    assert bucket.keys("written") == {"written": 2}


def test_the_wait_ends_with_the_patience(local, bucket, monkeypatch):
    monkeypatch.setenv("RAYDATA_LOADERS_OUTAGE_SECONDS", "0.1")
    remote = rl.byte_loader(bucket.uri("away"), 16, 4, engine="inline", limits=UNSTAGED)
    bucket.fault = lambda method, path: 500
    with pytest.raises(rl.LoaderError, match="s3://bucket/away/.*500.*set RAYDATA_LOADERS_OUTAGE_SECONDS"):
        remote.batch(0)
    monkeypatch.setenv("RAYDATA_LOADERS_OUTAGE_SECONDS", "15m")
    with pytest.raises(rl.LoaderError, match="'15m' is not a number of seconds"):
        rl.byte_loader(bucket.uri("away"), 16, 4, engine="inline")


@pytest.mark.parametrize("mistake", ["bucket", "path", "credential", "token", "region"])
def test_a_wrong_bucket_key_or_credential_is_not_waited_for(mistake, local, bucket, monkeypatch):
    changes = {"bucket": ("@bucket", "@other"), "path": ("away", "nowhere"), "credential": (s3.KEY, "wrong")}
    bucket.fault = lambda method, path: {"token": 400, "region": 301}.get(mistake)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waits"))
    with pytest.raises(rl.LoaderError, match="s3://(bucket|other)/"):
        rl.byte_loader(bucket.uri("away").replace(*changes.get(mistake, ("", ""))), 16, 4, engine="inline")


def test_an_address_that_never_answered_is_not_waited_for():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"s3://a:b@bucket/x?endpoint_override=127.0.0.1:{closed.getsockname()[1]}&scheme=http&region=us-east-1"
        with pytest.raises(rl.LoaderError, match="s3://bucket/x/.*Check that it can be read"):
            rl.byte_loader(uri, 16, 4, engine="inline")


def test_a_request_that_nobody_wants_any_more_stops_waiting(local, bucket):
    asked = threading.Event()
    bucket.fault = lambda method, path: asked.set() or 500
    with requests.Requests(4) as sent:
        answer = sent.send(location.resolve(bucket.uri("away/manifest.json")).get)
        assert asked.wait(20)
    assert isinstance(answer.exception(20), rl.LoaderError)


def test_on_ray_the_trainer_waits_and_is_told_even_behind_a_model_stage(ray_cluster, local, bucket):
    class Model:
        def __call__(self, batch):
            return batch

    remote = rl.byte_loader(bucket.uri("away"), 16, 4, limits=UNSTAGED).map_batches(Model)
    with away_until_told(bucket, "drop"):
        assert_same(remote, local)
