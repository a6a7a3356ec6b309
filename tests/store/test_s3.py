"""What only a bucket needs: leases, a cache, and a server that may be away."""

import os
import signal
import time

import pytest

from narrowcast.errors import Unavailable, Unsupported
from narrowcast.registry.store import Store, bucket, leases, s3
from tests.programs import free_port, wait_until
from tests.store.contents import model_bytes, upload


@pytest.fixture
def location(s3_location):
    return s3_location


def test_the_server_honours_conditions(store):
    backend = store._backend
    assert backend.swap("key", b"first", None)
    assert not backend.swap("key", b"second", None)
    token = backend.get("key").token
    assert backend.swap("key", b"second", token)
    assert not backend.swap("key", b"third", token)
    assert backend.get("key").data == b"second"


def test_a_server_that_ignores_conditions_is_refused(store, monkeypatch):
    put = bucket.S3Store.put
    monkeypatch.setattr(bucket.S3Store, "put", lambda self, key, data, **_: put(self, key, data))
    with pytest.raises(Unsupported, match="conditional writes"):
        upload(store, "a", b"model")


def test_a_write_that_is_sent_twice_counts_once(store, monkeypatch):
    put = bucket.S3Store.put

    def twice(*arguments, **options):
        put(*arguments, **options)
        return put(*arguments, **options)

    monkeypatch.setattr(bucket.S3Store, "put", twice)
    assert [upload(store, "a", b"1"), upload(store, "a", b"2")] == [1, 2]
    assert store.delete("a", 1).revision == 3


def test_a_lease_that_is_renewed_outlives_its_term(store, other, monkeypatch):
    monkeypatch.setattr(leases, "TERM", 3.0)
    other._backend.try_lock("locks/probe").release()  # so that it knows the server's time
    with store._backend.lock("locks/test"):
        time.sleep(leases.TERM + 2.1)  # the server's clock counts whole seconds
        assert other._backend.try_lock("locks/test") is None


def test_a_holder_that_was_replaced_stops_and_leaves_the_new_lease_alone(store, monkeypatch):
    monkeypatch.setattr(leases, "TERM", 0.6)
    with pytest.raises(Unavailable, match="lost touch"), store._backend.lock("locks/test") as lock:
        store._backend.put("locks/test", b"a successor")
        wait_until(lock.check)
    assert store._backend.get("locks/test").data == b"a successor"


def test_a_damaged_cached_copy_is_downloaded_again(store):
    upload(store, "a", b"model")
    (store.fetch(store.manifest("a", 1).model) / "model.onnx").write_bytes(b"bad")
    assert model_bytes(store, "a", 1) == b"model"


def test_the_cache_drops_what_another_replica_deleted(connect, location, store, monkeypatch):
    monkeypatch.setattr(s3, "PRUNE_EVERY", 0.05)
    reader = connect(location)
    for name in "ab":
        upload(store, name, name.encode())
    deleted, kept = (reader.fetch(reader.manifest(name, 1).model) for name in "ab")
    store.delete("a")
    wait_until(lambda: not deleted.exists())
    assert kept.exists()
    reader.close()
    assert not kept.exists()


def test_a_hung_server_is_unavailable_while_cached_files_still_load(
    connect, location, s3_server, monkeypatch
):
    upload(connect(location), "a", b"model")
    monkeypatch.setattr(bucket, "RECORD_TIMEOUT", bucket.RECORD_TIMEOUT / 10)
    store = connect(location)
    model = store.manifest("a", 1).model
    store.fetch(model)
    s3_server.process.send_signal(signal.SIGSTOP)
    os.waitpid(s3_server.process.pid, os.WUNTRACED)  # until every thread has stopped
    try:
        with pytest.raises(Unavailable, match="cannot use the store at s3://"):
            store.changes()
        assert (store.fetch(model) / "model.onnx").read_bytes() == b"model"
    finally:
        s3_server.process.send_signal(signal.SIGCONT)
    assert upload(connect(location), "a", b"new") == 2


def test_bad_settings_are_named(location, monkeypatch):
    with pytest.raises(Unavailable, match="NoSuchBucket"):
        Store("s3://absent/models")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-password")
    with pytest.raises(Unavailable, match="SignatureDoesNotMatch"):
        Store(location)
    endpoint = f"http://127.0.0.1:{free_port()}"
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, endpoint)
    with pytest.raises(Unavailable, match=endpoint):
        Store(location)
