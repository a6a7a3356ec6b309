from concurrent.futures import ThreadPoolExecutor

import pytest

from narrowcast.errors import Cancelled, InvalidInput, NotFound
from narrowcast.registry.records import FileEntry, Routing
from narrowcast.registry.store import bundle_of, check_name
from tests.store.contents import keys, model_bytes, put, read, upload


def test_files_come_back_whole_in_another_replica(store, other):
    files = {
        "model.onnx": b"graph",
        "weights/big.bin": bytes(range(256)) * 40_000,  # more than one part of a multipart upload
        "empty": b"",
        "onnx::MatMul 12%2F#é+[0]?*": b"odd name",
    }
    assert upload(store, "a", files) == 1
    bundle = other.manifest("a", 1).model
    assert read(other, bundle) == files
    for path in other.fetch(bundle).rglob("*"):
        assert path.is_dir() or (not path.is_symlink() and path.stat().st_nlink == 1)
    other.delete("a")
    assert keys(store, "blobs") == set()


def test_numbers_are_never_reused(store):
    assert [upload(store, "a", b"1"), upload(store, "a", b"2")] == [1, 2]
    store.delete("a", 2)
    assert upload(store, "a", b"3") == 3
    store.delete("a")
    assert [name for name in store.changes() if store.routing(name).versions] == []
    with pytest.raises(InvalidInput, match="never reused"):
        upload(store, "a", b"4", number=3)
    assert upload(store, "a", b"4") == 4
    assert upload(store, "a", b"9", number=9, make_default=False) == 9
    assert upload(store, "a", b"10", make_default=False) == 10
    assert store.routing("a").versions == (4, 9, 10)
    assert store.routing("a").default_version == 4


def test_deleting_a_version_clears_its_routing_alone(store):
    for number in (1, 2, 11):
        upload(store, "a", b"same", number=number)
    choices = {
        "default_version": 1,
        "default_precisions": {1: "bf16", 11: "int8"},
        "loaded": ("1:bf16",),
        "unloaded": ("1:*", "11:fp16"),
        "demoted": ("1:int8",),
    }
    before = store.update_routing("a", lambda routing: routing.model_copy(update=choices))
    assert store.delete("a", 1) == Routing(
        versions=(2, 11),
        default_version=11,
        default_precisions={11: "int8"},
        unloaded=("11:fp16",),
        revision=before.revision + 1,
    )
    assert model_bytes(store, "a", 2) == b"same"


def test_unknown_things_are_named_and_leave_no_trace(store):
    upload(store, "a", b"1")
    before = keys(store)
    with pytest.raises(NotFound, match="no model 'b'"):
        store.delete("b")
    with pytest.raises(NotFound, match="no version 2; its versions are 1"):
        store.delete("a", 2)
    with pytest.raises(NotFound, match="no version 2"):
        store.manifest("a", 2)
    assert store.routing("b") == Routing()
    assert keys(store) == before


def test_a_tag_changes_with_its_own_routing_only(store, other):
    upload(store, "a", b"1")
    upload(store, "ab", b"1")
    seen = [other.changes()]
    for _ in range(10):
        store.update_routing("a", lambda routing: routing)
        seen.append(other.changes())
    store.delete("a")
    seen.append(other.changes())
    assert len({tags["a"] for tags in seen}) == len(seen)
    assert len({tags["ab"] for tags in seen}) == 1
    assert [name for name in other.changes() if other.routing(name).versions] == ["ab"]


def test_uploads_at_once_get_a_number_each(connect, location):
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(connect, [location] * 4))
        numbers = list(pool.map(lambda i: upload(stores[i % 4], "a", b"%d" % i), range(8)))
    assert sorted(numbers) == list(stores[0].routing("a").versions) == list(range(1, 9))
    assert [model_bytes(stores[0], "a", number) for number in numbers] == [b"%d" % i for i in range(8)]


def test_no_routing_change_is_lost(store, other):
    def append(i):
        return (store, other)[i % 2].update_routing(
            "a", lambda routing: routing.model_copy(update={"unloaded": (*routing.unloaded, str(i))})
        )

    with ThreadPoolExecutor(6) as pool:
        revisions = [routing.revision for routing in pool.map(append, range(30))]
    assert sorted(map(int, store.routing("a").unloaded)) == list(range(30))
    assert sorted(revisions) == list(range(1, 31))


def test_a_claim_admits_one_at_a_time(store, other):
    converted = []

    def convert_once(i):
        replica = (store, other)[i % 2]
        with replica.claim("variant"):
            if replica.derived("source", "variant") is None:
                replica.put_derived("source", "variant", b"result", [])
                converted.append(i)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(convert_once, range(6)))
    assert len(converted) == 1


def test_a_waiter_can_give_up(store, other):
    def give_up():
        raise Cancelled("gone")

    with store.claim("variant", give_up), pytest.raises(Cancelled), other.claim("variant", give_up):
        pass


@pytest.mark.parametrize("name", ["", "../x", "a/b", ".a", "a:b", "a\n", "é", "a" * 129])
def test_bad_names_are_refused(name):
    with pytest.raises(InvalidInput, match="bad model name"):
        check_name(name)


@pytest.mark.parametrize("path", ["../x", "/x", "a//b", "a/./b", "a\0", ""])
def test_a_bundle_stays_inside_its_folder(path):
    with pytest.raises(InvalidInput, match="bad file name"):
        bundle_of({path: FileEntry(sha256="0" * 64, size=1)})


def test_links_and_unannounced_files_are_refused(connect, tmp_path):
    with connect(str(tmp_path)).workspace() as workspace:
        bundle = put(workspace, b"abc")
        folder = workspace.path / "upload"
        folder.mkdir()
        (folder / "model.onnx").write_bytes(b"ab")
        with pytest.raises(InvalidInput, match="announced"):
            workspace.put(folder, bundle.files)
        (folder / "link").symlink_to(folder / "model.onnx")
        with pytest.raises(InvalidInput, match="no links"):
            workspace.put(folder)
