import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from narrowcast.errors import Unavailable
from narrowcast.registry.store import source_id
from tests.store.contents import digests, keys, manifest_of, model_bytes, put, read, upload


def derive(store, source, data):
    with store.workspace() as workspace:
        bundle = put(workspace, data)
        store.put_derived(source, "bf16", data, [bundle])
    return bundle


def test_delete_frees_what_only_that_version_needed(store):
    upload(store, "a", b"shared", b"samples")
    upload(store, "b", b"shared")
    with_samples, without = store.manifest("a", 1), store.manifest("b", 1)
    sources = [source_id(m.model, m.samples) for m in (with_samples, without)]
    derive(store, sources[0], b"first\n")
    kept = derive(store, sources[1], b"second\n")
    store.delete("a")
    assert digests(store) == {without.model.digest, kept.digest}
    assert [store.derived(source, "bf16") for source in sources] == [None, b"second\n"]
    store.delete("b")
    assert keys(store, "blobs") == keys(store, "derived") == set()


def test_a_replaced_or_dropped_record_frees_its_bundle(store):
    upload(store, "a", b"model")
    model = store.manifest("a", 1).model
    derive(store, source_id(model, None), b"old")
    new = derive(store, source_id(model, None), b"new")
    assert digests(store) == {model.digest, new.digest}
    store.drop_derived(source_id(model, None), "bf16")
    store.collect()
    assert digests(store) == {model.digest}


def test_a_failed_upload_leaves_nothing(store, other):
    before = keys(store)
    with pytest.raises(RuntimeError), store.workspace() as workspace:
        model = put(workspace, b"model")
        source = source_id(model, put(workspace, b"samples"))
        variant = derive(store, source, b"variant")
        (workspace.path / "partial").write_bytes(b"x")
        other.collect()
        assert other.derived(source, "bf16") == b"variant"
        assert read(other, variant) == {"model.onnx": b"variant"}
        assert (workspace.path / "partial").exists()
        raise RuntimeError
    assert keys(store) == before
    assert not workspace.path.exists()


def test_a_hold_outlasts_a_delete_elsewhere(store, other):
    upload(store, "a", b"model")
    model = store.manifest("a", 1).model
    with store.workspace() as workspace:
        workspace.hold(model)
        other.delete("a")
        assert read(other, model) == {"model.onnx": b"model"}
    assert digests(store) == set()


def test_a_version_whose_files_are_gone_is_not_committed(store):
    with store.workspace() as workspace:
        model = put(workspace, b"model")
    with pytest.raises(Unavailable, match="left the store"):
        store.add_version("a", manifest_of(model))
    assert store.changes() == {}


def test_replicas_that_upload_and_delete_the_same_bytes_lose_nothing(connect, location):
    def churn(name):
        store, choices = connect(location), random.Random(name)
        for _ in range(5):
            data = choices.choice([b"x", b"y"])
            version = upload(store, name, data)
            assert model_bytes(connect(location), name, version) == data
            store.delete(name)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, "abc"))
    assert digests(connect(location)) == set()


def test_collection_reads_only_the_records_that_changed(connect, tmp_path, monkeypatch):
    store = connect(str(tmp_path))
    for name in "abcdef":
        upload(store, name, name.encode())
    reads, get = [], store._backend.get
    monkeypatch.setattr(store._backend, "get", lambda key: reads.append(key) or get(key))
    upload(store, "new", b"new")
    store.changes()
    assert set(reads) == {"routing/new", "versions/new/1"}
