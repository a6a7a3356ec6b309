import errno
import resource
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from narrowcast.errors import Damaged, Exhausted, InvalidInput, Unavailable
from narrowcast.registry.store import Store, layout, source_id
from tests.store.contents import digests, flip_a_bit, keys, model_bytes, upload


@pytest.mark.parametrize("fault", ["checksum", "missing"])
def test_a_damaged_file_is_named_and_uploading_it_again_mends_it(store, other, fault):
    upload(store, "a", b"model")
    (key,) = keys(store, "blobs")
    flip_a_bit(store, key) if fault == "checksum" else store._backend.delete(key)
    with pytest.raises(Damaged, match=rf"model\.onnx .*{fault}"):
        model_bytes(other, "a", 1)
    upload(store, "b", b"model")
    assert model_bytes(other, "a", 1) == b"model"


def test_a_file_that_changes_after_its_check_is_checked_again(connect, tmp_path):
    store = connect(str(tmp_path))
    upload(store, "a", b"model")
    (store.fetch(store.manifest("a", 1).model) / "model.onnx").write_bytes(b"mode")
    with pytest.raises(Damaged):
        model_bytes(store, "a", 1)


@pytest.mark.parametrize("fault", ["flipped", "emptied", "missing"])
def test_a_damaged_manifest_keeps_every_file_until_it_is_deleted(store, fault):
    for name in "ab":
        upload(store, name, name.encode())
    before = digests(store)
    key, backend = "versions/a/1", store._backend
    {
        "flipped": lambda: flip_a_bit(store, key),
        "emptied": lambda: backend.put(key, b""),
        "missing": lambda: backend.delete(key),
    }[fault]()
    store.collect()
    assert digests(store) == before
    with pytest.raises(Damaged, match=key):
        store.manifest("a", 1)
    assert model_bytes(store, "b", 1) == b"b"
    store.delete("a", 1)
    assert digests(store) == {store.manifest("b", 1).model.digest}
    assert upload(store, "a", b"a") == 2


@pytest.mark.parametrize("fault", ["flipped", "missing"])
def test_a_lost_routing_costs_no_version(store, fault):
    for data in (b"1", b"2", b"3"):
        upload(store, "a", data)
    before = store.delete("a", 2)
    if fault == "flipped":
        flip_a_bit(store, "routing/a")
        assert list(store.changes()) == ["a"]
        with pytest.raises(Damaged, match="routing/a"):
            store.routing("a")
    else:
        store._backend.delete("routing/a")
    store.collect()
    assert upload(store, "a", b"4") == 4
    assert [model_bytes(store, "a", v) for v in store.routing("a").versions] == [b"1", b"3", b"4"]
    assert store.routing("a").revision > before.revision


def test_a_damaged_derived_record_reads_as_absent(store):
    upload(store, "a", b"model")
    source = source_id(store.manifest("a", 1).model, None)
    store.put_derived(source, "bf16", b"result", [])
    flip_a_bit(store, *keys(store, "derived"))
    assert store.derived(source, "bf16") is None


def test_a_newer_format_is_refused(store, location):
    store._backend.put(layout.MARKER, b'{"format": 2}')
    with pytest.raises(InvalidInput, match="has format 2, and this release reads format 1"):
        Store(location)


def test_a_place_that_holds_other_things_is_refused_and_untouched(store, location):
    store._backend.put("notes/todo.txt", b"mine")
    store._backend.delete(layout.MARKER)
    with pytest.raises(InvalidInput, match="not empty, and is not a store"):
        Store(location)
    assert keys(store) == {"notes/todo.txt"}


def test_a_fresh_volume_is_accepted(connect, tmp_path):
    (tmp_path / "lost+found").mkdir()
    assert upload(connect(str(tmp_path)), "a", b"model") == 1


@pytest.mark.parametrize("location", ["", "gs://bucket", __file__])
def test_other_locations_are_refused(location):
    with pytest.raises(InvalidInput, match="folder"):
        Store(location)


def test_a_folder_that_vanishes_does_not_pass_for_an_empty_store(connect, tmp_path):
    store = connect(str(tmp_path / "store"))
    upload(store, "a", b"model")
    (tmp_path / "store").rename(tmp_path / "elsewhere")
    for call in (store.changes, lambda: store.routing("a"), lambda: upload(store, "a", b"new")):
        with pytest.raises(Unavailable):
            call()


@contextmanager
def room_for(size):
    """The kernel refuses to write a file past this size, as it would on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [10, 300], ids=["for no file", "for no manifest"])
def test_a_full_disk_fails_the_upload_alone(connect, tmp_path, room):
    store = connect(str(tmp_path))
    upload(store, "a", b"old")
    before = keys(store)
    with pytest.raises(Exhausted, match="is full"), room_for(room):
        upload(store, "a", b"new" * 10)
    assert keys(store) == before
    assert model_bytes(store, "a", 1) == b"old"
    assert upload(store, "a", b"new" * 10) == 2


@pytest.mark.parametrize("changes", [0, 1, 20])
def test_a_model_can_be_deleted_from_a_disk_with_no_room_at_all(connect, tmp_path, monkeypatch, changes):
    """Whatever room an earlier change freed, another program has taken."""

    def used():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    def write_if_it_fits(path, data):
        if used() + len(data) > capacity:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    store = connect(str(tmp_path))
    upload(store, "a", b"model")
    upload(store, "b", b"another")
    capacity, write = used(), Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", write_if_it_fits)
    for change in range(changes):
        with suppress(*[Exhausted] * (change > 0)), room_for(1000):
            store.update_routing("a", lambda routing: routing.model_copy(update={"unloaded": ("1:*",)}))
        capacity = used()
    store.delete("a")
    capacity = used()
    store.delete("b")
    assert digests(store) == set()
