"""Recipe options that are kept beside a version's manifest."""

import pytest

from narrowcast.errors import Damaged
from narrowcast.precision.recipe import Recipe
from narrowcast.registry.store import layout
from tests.store.contents import flip_a_bit, keys, manifest_of, put


def upload(store):
    with store.workspace() as workspace:
        manifest = manifest_of(put(workspace, b"weights"))
        store.add_version("m", manifest.model_copy(update={"recipe": Recipe(engine="tensorrt")}))


def test_they_reach_other_replicas_and_go_with_their_version(store, other):
    upload(store)
    upload(store)
    store.delete("m", 1)
    assert keys(store, "recipes") == {"recipes/m/2"}
    assert other.manifest("m", 2).recipe.engine == "tensorrt"


def test_those_that_an_older_release_left_behind_are_freed(store):
    upload(store)
    record = store._backend.get("recipes/m/1").data
    store.delete("m")
    store._backend.put("recipes/m/1", record)
    store.collect()
    assert not keys(store, "recipes")


def test_those_of_a_newer_release_are_passed_over(store):
    upload(store)
    store._backend.put("recipes/m/1", layout.seal(b'{"engine": "openvino", "novelty": 1}'))
    assert store.manifest("m", 1).recipe == Recipe(engine="openvino")


def test_damage_is_not_taken_for_their_absence(store):
    upload(store)
    flip_a_bit(store, "recipes/m/1")
    with pytest.raises(Damaged, match="recipes/m/1"):
        store.manifest("m", 1)
