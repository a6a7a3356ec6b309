"""Uploads: what is stored, what is refused, and what a restart finds."""

import grpc
import numpy as np
import onnx
import pytest

from narrowcast_client import FailedPrecondition, ResourceExhausted
from tests.harness import Server
from tests.networks import dense, matrix, network, normal, relative, scaled
from tests.wire import Wire, upload_parts

ONES = [np.ones((1, 4), np.float32)]
GOOD = dense().SerializeToString()


def external(location):
    model = dense()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


def with_wrong_checksum():
    *parts, last = upload_parts("m", {"model.onnx": GOOD})
    last.sha256 = "0" * 64
    return [*parts, last]


UNKNOWN_OP = network("(float[n] x) => (float[n] y) { y = Frobnicate(x) }").SerializeToString()
BAD_UPLOADS = {
    "not onnx": (upload_parts("m", {"model.onnx": b"<html>sign in</html>"}), "ONNX"),
    "truncated": (upload_parts("m", {"model.onnx": GOOD[:2000]}), "truncated"),
    "empty": (upload_parts("m", {"model.onnx": b""}), "empty"),
    "unknown op": (upload_parts("m", {"model.onnx": UNKNOWN_OP}), "Frobnicate"),
    "no model": (upload_parts("m", {}), "model.onnx"),
    "model name": (upload_parts("../x", {"model.onnx": GOOD}), "'../x'"),
    "file name": (upload_parts("m", {"model.onnx": GOOD, "../../x": b"1"}), "'../../x'"),
    "data outside": (upload_parts("m", {"model.onnx": external("../weights")}), "../weights"),
    "data missing": (upload_parts("m", {"model.onnx": external("weights")}), "'weights'"),
    "checksum": (with_wrong_checksum(), "checksum"),
    "cut short": (list(upload_parts("m", {"model.onnx": GOOD}))[:-1], "truncated"),
    "recipe": (upload_parts("m", {"model.onnx": GOOD}, '{"precision": "fp8"}'), "'fp8'"),
    "recipe syntax": (upload_parts("m", {"model.onnx": GOOD}, "{"), "JSON"),
    "tolerance": (
        upload_parts("m", {"model.onnx": GOOD}, '{"precision": "int8", "tolerance": 1e-7}'),
        "1e-07",
    ),
}


@pytest.fixture(scope="module")
def empty():
    with Server("--max-upload-size", "1MB") as server:
        yield server


@pytest.mark.parametrize("case", BAD_UPLOADS)
def test_a_bad_upload_is_told_the_cause_and_leaves_nothing(empty, case):
    parts, cause = BAD_UPLOADS[case]
    before = empty.stored()
    with Wire(empty.grpc) as wire, pytest.raises(grpc.RpcError) as failure:
        list(wire.upload(iter(parts)))
    assert cause in failure.value.details() and str(empty.store) not in failure.value.details()
    assert failure.value.code().name in ("INVALID_ARGUMENT", "DATA_LOSS", "FAILED_PRECONDITION")
    assert empty.stored() == before and empty.client.models() == []


def test_an_upload_past_the_limit_is_refused(empty):
    with pytest.raises(ResourceExhausted, match="--max-upload-size"):
        empty.upload("m", dense(width=1024))


def test_a_refused_upload_leaves_the_old_version_serving_and_is_not_converted_twice(server):
    server.upload("kept", scaled(2))
    refused = server.metric("conversions_total", outcome="refused")
    for _ in range(2):
        with pytest.raises(FailedPrecondition, match="int8"):
            server.upload("kept", dense(seed=9), precision="fp32,int8", tolerance=1e-7)
    assert server.metric("conversions_total", outcome="refused") == refused + 1
    assert server.client.infer("kept", ONES).model_version == 1


def test_the_same_bytes_and_recipe_make_no_new_version(server):
    results = [server.upload("again", scaled(factor)) for factor in (2, 3, 2)]
    assert [(each.version, each.created) for each in results] == [(1, True), (2, True), (1, False)]
    assert server.client.infer("again", ONES)["y"][0, 0] == 2
    assert server.client.infer("again", ONES, version=2)["y"][0, 0] == 3
    assert server.upload("again", scaled(2), tolerance=0.5).version == 3


def test_external_data_travels_with_the_model(server, tmp_path):
    (tmp_path / "data").mkdir()
    onnx.save(
        dense(), tmp_path / "net.onnx", save_as_external_data=True, location="data/w.bin", size_threshold=0
    )
    steps = []
    server.client.upload("external", tmp_path / "net.onnx", precision="bf16,fp32", progress=steps.append)
    assert any(step.sent == step.total > 4096 for step in steps) and any(step.message for step in steps)
    for precision in ("bf16", "fp32"):
        answer = server.client.infer("external", [normal(2, 32)], precision)["y"]
        assert relative(answer, normal(2, 32) @ matrix(32, 32)) < 0.02


def test_a_restart_serves_without_converting(tmp_path):
    with Server(store=tmp_path) as server:
        report = server.upload("m", dense(), precision="bf16,int8").report
        assert "generated" in report["variants"][0]["samples"]
        before = [server.client.infer("m", [normal(2, 32)], precision)["y"] for precision in (None, "fp16")]
    with Server(store=tmp_path) as server:
        assert server.client.ready("m") and server.client.ready("m:int8")
        after = [server.client.infer("m", [normal(2, 32)], precision)["y"] for precision in (None, "fp16")]
        assert server.metric("conversions_total") == 0
    np.testing.assert_array_equal(before, after)


def test_restarting_serve_undoes_no_promote_and_no_later_upload(tmp_path):
    for factor in (2, 5):
        (tmp_path / f"by{factor}").mkdir()
        onnx.save(scaled(factor), tmp_path / f"by{factor}" / "model.onnx")

    def serve(folder):
        return Server(f"m={tmp_path / folder / 'model.onnx'}", store=tmp_path / "store")

    with serve("by2") as server:
        server.upload("m", scaled(3))
        server.upload("m", scaled(4))
        server.client.promote("m", 2)
    with serve("by2") as server:
        assert server.client.infer("m", ONES)["y"][0, 0] == 3
        assert len(server.client.models()[0].versions) == 3
    for folder, factor in (("by5", 5), ("by2", 2)):  # a changed command is no restart
        with serve(folder) as server:
            assert server.client.infer("m", ONES)["y"][0, 0] == factor
            if folder == "by2":
                server.client.promote("m", 2)
                server.client.delete("m", 1)
    with serve("by2") as server:  # nor does it bring back what was deleted
        assert server.client.infer("m", ONES).model_version == 2
