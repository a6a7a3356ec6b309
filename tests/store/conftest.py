import tempfile
import uuid

import pytest

from narrowcast.registry.store import Store
from tests.store.s3_server import BUCKET, S3Server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_location(s3_server, monkeypatch, tmp_path):
    for name, value in {**s3_server.env, "TMPDIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    return request.getfixturevalue("s3_location") if request.param == "s3" else str(tmp_path / "store")


@pytest.fixture
def connect():
    """Opens stores that share nothing but their location, as replicas do."""
    stores = []

    def open_store(location):
        stores.append(Store(location))
        return stores[-1]

    yield open_store
    for store in stores:
        store.close()


@pytest.fixture
def store(connect, location):
    return connect(location)


@pytest.fixture
def other(connect, location):
    return connect(location)
