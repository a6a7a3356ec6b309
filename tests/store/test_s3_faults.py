"""Single requests to a bucket that conflict, or are lost on the way."""

import pytest

from narrowcast.errors import Unavailable
from narrowcast.registry.store import bucket, leases
from tests.programs import wait_until
from tests.store.contents import upload
from tests.store.s3_proxy import S3Proxy


@pytest.fixture
def proxy(s3_server, s3_location, monkeypatch):
    with S3Proxy(s3_server.env["AWS_ENDPOINT_URL"]) as proxy:
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(name, proxy.endpoint)
        yield proxy


@pytest.fixture
def location(s3_location, proxy):
    return s3_location


def test_a_conflict_does_not_mean_that_the_object_exists(store, proxy):
    pending = proxy.spoil("PUT", "versions/a/7", "conflict", "conflict")
    assert upload(store, "a", b"model", number=7) == 7
    assert not pending


def test_endless_conflicts_make_the_store_unavailable(store, proxy):
    proxy.spoil("PUT", "versions/a/1", *["conflict"] * 100)
    with pytest.raises(Unavailable, match="ConditionalRequestConflict"):
        upload(store, "a", b"model")


@pytest.mark.parametrize(
    ("method", "fault"), [("GET", "request lost"), ("PUT", "request lost"), ("PUT", "reply lost")]
)
def test_a_request_that_times_out_is_sent_again(method, fault, store, proxy):
    upload(store, "a", b"model")
    before = store.routing("a").revision
    pending = proxy.spoil(method, "routing/a", fault)
    store.update_routing("a", lambda routing: routing)
    assert not pending and store.routing("a").revision == before + 1


def test_a_lease_outlives_a_renewal_whose_outcome_was_never_learnt(store, monkeypatch):
    swap, calls = bucket.Bucket.swap, []

    def first_reply_lost(*arguments):
        calls.append(swap(*arguments))
        if len(calls) == 1:
            raise Unavailable("timed out")
        return calls[-1]

    monkeypatch.setattr(leases, "TERM", 9.0)
    with store._backend.lock("locks/test") as lock:
        monkeypatch.setattr(bucket.Bucket, "swap", first_reply_lost)
        wait_until(lambda: len(calls) > 2 or None in calls)
        assert None not in calls
        lock.check()


def test_a_lease_outlives_a_renewal_that_times_out(store, proxy):
    with store._backend.lock("locks/test") as lock:
        first = lock._sure_until
        pending = proxy.spoil("PUT", "locks/test", "reply lost")
        wait_until(lambda: lock._sure_until != first or not lock._is_sure())
        lock.check()
    assert not pending
