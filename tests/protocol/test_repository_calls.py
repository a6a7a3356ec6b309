"""Triton's index, load and unload calls."""

import json

import numpy as np
import onnx

from tests.networks import dense, matrix, normal, relative, scaled
from tests.protocol.support import X, answered_by, fetch


def load(triton, name, files=None, /, **config):
    triton.load_model(name, config=json.dumps(config), files=files)


def states(triton, name):
    return {entry["version"]: entry["state"] for entry in triton.index() if entry["name"] == name}


def test_load_with_files_then_unload_and_load(triton, served):
    name = f"loaded-{triton.transport}"
    load(triton, name, {"file:3/model.onnx": scaled(2).SerializeToString()}, backend="onnxruntime")
    assert states(triton, name) == {"3": "READY"}
    triton.unload_model(name)
    assert states(triton, name) == {"3": "UNAVAILABLE"} and not triton.is_model_ready(name)
    with triton.fails("FAILED_PRECONDITION", "is unloaded"):
        triton.run(name)
    triton.load_model(name)
    np.testing.assert_array_equal(triton.run(name, model_version="3").as_numpy("y"), 2 * X)
    for line in (f"load model='{name}' version=3", f"unload model='{name}'"):
        assert (
            f"audit: {line} peer={'http' if triton.transport == 'http' else 'ipv4'}:127.0.0.1:"
            in served.output()
        )


def test_every_version_that_the_policy_selects_is_ready(triton):
    name = f"several-{triton.transport}"
    files = {f"file:{n}/model.onnx": scaled(n).SerializeToString() for n in (1, 2, 3)}
    load(triton, name, files, version_policy={"latest": {"num_versions": 2}})
    assert states(triton, name) == {"2": "READY", "3": "READY"}
    assert answered_by(triton.run(name))[0] == "3"


def test_new_bytes_under_a_used_number_get_the_next_one(triton):
    name = f"again-{triton.transport}"
    for factor, version in [(2, "1"), (2, "1"), (3, "2"), (3, "2"), (2, "1")]:
        load(triton, name, {"file:1/model.onnx": scaled(factor).SerializeToString()})
        result = triton.run(name)
        assert answered_by(result)[0] == version
        np.testing.assert_array_equal(result.as_numpy("y"), factor * X)


def test_a_config_chooses_the_precision_and_alone_serves_the_stored_files(triton, tmp_path):
    name, x = f"configured-{triton.transport}", normal(3, 32)
    onnx.save(dense(), tmp_path / "net.onnx", save_as_external_data=True, location="weights.bin")
    files = {f"file:1/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    files["file:names.txt"] = "".join(f"class {n}\n" for n in range(32)).encode()
    outputs = [{"name": "y", "data_type": "TYPE_FP32", "dims": [32], "label_filename": "names.txt"}]
    config = {"default_model_filename": "net.onnx", "max_batch_size": 8, "output": outputs}
    load(triton, name, files, **config, parameters={"precision": {"string_value": "fp16"}})
    result = triton.run(name, x)
    assert answered_by(result) == ("1", "fp16")
    assert 0 < relative(result.as_numpy("y"), x @ matrix(32, 32)) < 0.01

    load(triton, name, parameters={"precision": {"string_value": "fp32"}})
    assert answered_by(triton.run(name, x)) == ("1", "fp32")

    edited = triton.ask("get_model_config", name)
    load(triton, name, **edited.get("config", edited) | {"max_batch_size": 2})
    with triton.fails("INVALID_ARGUMENT", "max_batch_size is 2"):
        triton.run(name, x)
    result = triton.run(name, x[:1], outputs=[triton.output("y", class_count=1)])
    best = (x @ matrix(32, 32))[0].argmax()
    assert answered_by(result) == ("2", "fp32")
    assert result.as_numpy("y")[0, 0].endswith(b":%d:class %d" % (best, best))


def test_a_new_config_keeps_the_samples(served, tmp_path):
    np.savez(tmp_path / "rows.npz", x=normal(40, 32))
    served.upload("sampled", dense(), precision="fp16", samples=tmp_path / "rows.npz")
    config = {"parameters": {"tolerance": {"string_value": "0.005"}}}
    assert (
        fetch(served, "/v2/repository/models/sampled/load", {"parameters": {"config": config}}).status == 200
    )
    before, after = (served.client.report("sampled", version=n)["variants"][0] for n in (1, 2))
    assert (after["precision"], after["tolerance"], after["samples"]) == ("fp16", 0.005, before["samples"])
    assert "generated" not in after["samples"]


def test_a_bad_load_names_its_cause_and_changes_nothing(triton):
    good = scaled(5).SerializeToString()
    for files, config, code, words in [
        ({"file:2/model.onnx": good}, {"backend": "python"}, "UNIMPLEMENTED", "backend 'python'"),
        (None, {"sequence_batching": {}}, "UNIMPLEMENTED", "sequence_batching"),
        (None, {"max_batch": 4}, "INVALID_ARGUMENT", "max_batch"),
        ({"file:model.onnx": good}, {}, "INVALID_ARGUMENT", "no version"),
        ({"file:2/model.plan": good}, {}, "INVALID_ARGUMENT", "file:2/model.onnx"),
        ({"file:2/model.onnx": good, "file:2/../../out": b""}, {}, "INVALID_ARGUMENT", "plain relative path"),
        ({"file:2/model.onnx": good[:-9]}, {}, "INVALID_ARGUMENT", "ONNX"),
    ]:
        with triton.fails(code, words):
            load(triton, "double", files, **config)
    for call in (triton.load_model, triton.unload_model):
        with triton.fails("NOT_FOUND", "unknown model"):
            call("nothing")
    assert states(triton, "double") == {"1": "READY"}
