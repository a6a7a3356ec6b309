"""Conversion on demand, load, unload, promote, delete and the memory budget."""

import numpy as np
import pytest

from narrowcast_client import DeadlineExceeded, FailedPrecondition, NotFound, ResourceExhausted
from tests.harness import Server
from tests.networks import dense, matrix, normal, relative, scaled
from tests.wire import Wire, request

X, ONES = normal(2, 32), [np.ones((1, 4), np.float32)]


def states(server, name):
    return {
        (version.version, variant.precision): variant.state
        for version in server.client.models(name)[0].versions
        for variant in version.variants
    }


def test_many_callers_share_one_conversion_each_within_its_deadline(server):
    server.upload("lazy", dense(seed=7))
    built = server.metric("conversions_total")
    with Wire(server.grpc) as wire:
        hasty = request("lazy:bf16", {"x": X}, parameters={"timeout": {"int64_param": 1000}})
        code, text = wire.error(hasty)
        assert code == "DEADLINE_EXCEEDED" and "being converted" in text
        calls = [wire.infer.future(request("lazy:bf16", {"x": X})) for _ in range(100)]
        assert {call.result().parameters["precision"].string_param for call in calls} == {"bf16"}
    assert server.metric("conversions_total") == built + 1
    assert server.client.infer("lazy", [X]).precision == "fp32"


def test_a_precision_that_cannot_hold_is_refused_with_the_error(server):
    server.upload("strict", dense(), tolerance=1e-7)
    for _ in range(2):
        with pytest.raises(FailedPrecondition, match=r"int8.*error"):
            server.client.infer("strict:int8", [X])
    assert states(server, "strict") == {(1, "fp32"): "READY", (1, "int8"): "FAILED"}


def test_conversion_on_demand_can_be_switched_off(tmp_path):
    with Server("--no-convert-on-demand", store=tmp_path) as server:
        server.upload("m", dense())
        with pytest.raises(NotFound, match=r"no bf16 variant.*it has fp32"):
            server.client.infer("m:bf16", [X])
        server.client.load("m:bf16")
    with Server(store=tmp_path, env={"NARROWCAST_CONVERT_ON_DEMAND": "false"}) as server:
        assert server.client.infer("m:bf16", [X]).precision == "bf16"
        with pytest.raises(NotFound):
            server.client.infer("m:fp16", [X])


def test_unload_lasts_until_load(server):
    client = server.client
    server.upload("paused", dense(), precision="fp32,bf16")
    client.unload("paused:bf16")
    with pytest.raises(FailedPrecondition, match="unloaded"):
        client.infer("paused:bf16", [X])
    assert client.infer("paused", [X]).precision == "fp32"

    client.unload("paused")
    assert not client.ready("paused") and server.metric("weight_bytes", model="paused") == 0
    with pytest.raises(FailedPrecondition, match="unloaded"):
        client.infer("paused", [X])
    client.load("paused")
    assert states(server, "paused") == {(1, "fp32"): "READY", (1, "bf16"): "READY"}


def test_promote_picks_the_version_and_the_precision(server):
    for seed in (1, 2):
        server.upload("rolled", dense(seed))
    assert states(server, "rolled") == {(1, "fp32"): "UNLOADED", (2, "fp32"): "READY"}
    server.client.promote("rolled", 1, "bf16")
    answer = server.client.infer("rolled", [X])
    assert (answer.model_version, answer.precision) == (1, "bf16")
    assert relative(answer["y"], X @ matrix(32, 32, 1)) < 0.02
    assert states(server, "rolled")[2, "fp32"] == "UNLOADED"

    with pytest.raises(FailedPrecondition):
        server.client.promote("rolled", 2, "tf32")
    assert server.client.infer("rolled", [X]).model_version == 1


def test_delete_frees_only_what_nothing_else_needs_and_numbers_are_not_reused():
    with Server() as server:
        for name, factor in (("a", 2), ("a", 3), ("b", 3)):
            server.upload(name, scaled(factor), samples={"x": normal(8, 4)})
        server.client.delete("a", 2)
        assert server.client.infer("a", ONES)["y"][0, 0] == 2
        server.client.unload("b")
        server.client.load("b")
        assert server.client.infer("b", ONES)["y"][0, 0] == 3

        for name in "ab":
            server.client.delete(name)
        assert not [path for path in server.stored() if path.startswith("blobs")]
        with pytest.raises(NotFound):
            server.client.infer("a", ONES)
        assert server.upload("a", scaled(2)).version == 3


def test_idle_variants_are_evicted_and_reload_from_the_cache_but_defaults_stay():
    x = normal(1, 256)
    # The default takes 256 KiB, and each 16-bit variant 128.
    with Server("--memory-budget", "400KiB", "--replay-share", 0) as server:
        server.upload("m", dense(width=256))
        for precision in ("bf16", "fp16", "bf16"):
            assert server.client.infer("m", [x], precision).precision == precision
            assert states(server, "m") == {(1, "fp32"): "READY", (1, precision): "READY"}
        assert server.metric("conversions_total") == 3

        server.upload("other", dense(1, width=256))
        assert server.client.ready("m") and server.client.ready("other") and not server.client.ready("m:bf16")
        with pytest.raises(ResourceExhausted, match="--memory-budget"):
            server.client.infer("m:fp16", [x])


def test_a_caller_that_gives_up_does_not_stop_the_conversion(server):
    server.upload("patient", dense(seed=8))
    with pytest.raises(DeadlineExceeded):
        server.client.infer("patient:fp16", [X], timeout=0.001)
    assert server.client.infer("patient:fp16", [X]).precision == "fp16"


def test_a_rollout_warms_the_precisions_that_are_in_use(server):
    server.upload("used", dense(11))
    server.client.load("used:bf16")
    server.client.infer("used:fp16", [X])
    server.upload("used", dense(12))
    ready = {variant for variant, state in states(server, "used").items() if state == "READY"}
    assert ready == {(2, "fp32"), (2, "bf16"), (2, "fp16")}


def test_loading_one_precision_leaves_the_others_unloaded(server):
    server.upload("half", dense(), precision="fp32,bf16")
    server.client.unload("half")
    server.client.load("half:bf16")
    assert states(server, "half") == {(1, "fp32"): "UNLOADED", (1, "bf16"): "READY"}


def test_deleting_the_default_passes_over_an_unloaded_version(server):
    for factor in (1, 2, 3):
        server.upload("skipped", scaled(factor))
    server.client.unload("skipped", 2)
    server.client.delete("skipped", 3)
    assert server.client.infer("skipped", ONES).model_version == 1
