"""Every release must open tests/fixtures/store-v1, which release 0.1.0 wrote. Never write it again.

It holds the generated model `scale`, y = x @ (VERSION * identity), in two versions with samples, each in fp32
and fp16. Version 1 in fp16 was then promoted.
"""

import shutil
from pathlib import Path

import numpy as np

from tests.harness import Server
from tests.store.contents import keys, read

FIXTURE = Path(__file__).parent.parent / "fixtures" / "store-v1"


def test_every_record_and_file_is_whole_and_none_is_taken_for_garbage(connect, tmp_path):
    store = connect(str(shutil.copytree(FIXTURE, tmp_path / "store")))
    before = keys(store)
    store.collect()
    assert keys(store) == before
    assert [name for name in store.changes() if store.routing(name).versions] == ["scale"]
    assert store.routing("scale").versions == (1, 2)
    for version in (1, 2):
        manifest = store.manifest("scale", version)
        assert manifest.recipe.precision == ("fp32", "fp16")
        assert read(store, manifest.model) and read(store, manifest.samples)
    store.delete("scale")
    assert keys(store, "blobs") == keys(store, "derived") == set()


def test_it_serves_with_its_promotion(tmp_path):
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    with Server(store=shutil.copytree(FIXTURE, tmp_path / "store")) as server:
        np.testing.assert_array_equal(server.client.infer("scale", {"x": x})["y"], x)
        assert server.metric("requests_total", version=1, precision="fp16", code="OK") == 1
        np.testing.assert_array_equal(server.client.infer("scale", {"x": x}, version=2)["y"], 2 * x)
        assert server.metric("requests_total", version=2, precision="fp32", code="OK") == 1


def test_a_manifest_is_written_as_it_was_whatever_its_engine(connect, tmp_path):
    store = connect(str(shutil.copytree(FIXTURE, tmp_path / "store")))
    plain = store.manifest("scale", 1)
    pinned = plain.model_copy(update={"recipe": plain.recipe.model_copy(update={"engine": "openvino"})})
    for manifest in (plain, pinned):
        version = store.add_version("scale", manifest)
        assert store.manifest("scale", version) == manifest
        written = tmp_path / "store/versions/scale" / str(version)
        assert written.read_bytes() == (FIXTURE / "versions/scale/1").read_bytes()
    assert keys(store, "recipes") == {"recipes/scale/4"}
