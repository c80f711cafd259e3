import pytest

from raydata_loaders.files import disk
from tests import s3


@pytest.fixture(scope="module")
def server():
    with s3.serve() as proxy:
        yield proxy


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setattr(disk, "_FREE_SHARE", 0)  # The disk of these tests may be nearly full.
    server.log.clear()
    server.fault = lambda method, path: None
    return server
