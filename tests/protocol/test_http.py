"""The REST form as hand-written callers use it."""

import base64
import gzip
import json
import subprocess

import numpy as np
import pytest

from narrowcast_client import codec
from tests.networks import normal, scaled
from tests.programs import program
from tests.protocol.support import X, extremes, fetch, json_request

INFER = "/v2/models/double/infer"


@pytest.mark.parametrize(
    "options", [[], ["--http2"], ["--http1.0"], ["--compressed"], ["-H", "Transfer-Encoding: chunked"]]
)
def test_curl(served, options):
    command = [
        program("curl"),
        "-sS",
        "--noproxy",
        "*",
        *options,
        served.http + INFER,
        "-d",
        json.dumps(json_request(id="7")),
    ]
    assert json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout) == {
        "model_name": "double",
        "model_version": "1",
        "id": "7",
        "parameters": {"precision": "fp32"},
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [2, 4], "data": (2 * X).ravel().tolist()}],
    }


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_json_keeps_every_value_of_every_datatype(served, repeats):
    sent = {name: np.tile(array, repeats) for name, array in extremes().items()}
    inputs = [
        {"name": name, "datatype": name, "shape": array.shape, "data": array.tolist()}
        for name, array in sent.items()
    ]
    inputs[-1]["data"] = [item.decode() for item in inputs[-1]["data"]]
    answer = fetch(served, "/v2/models/echo/infer", {"inputs": inputs})
    assert answer.status == 200, answer.body
    for output, (name, array) in zip(answer.json["outputs"], sent.items(), strict=True):
        assert codec.encode(np.array(output["data"], array.dtype)) == codec.encode(array), name


@pytest.mark.parametrize("rows", [0, 2, 30_000])
@pytest.mark.parametrize("form", ["flat", "nested", "indented"])
def test_data_may_be_flat_or_nested(served, rows, form):
    x = normal(rows, 4)
    message = json_request(x)
    if form == "flat":
        message["inputs"][0]["data"] = x.ravel().tolist()
    body = json.dumps(message, indent=1 if form == "indented" else None, sort_keys=form == "indented")
    (y,) = fetch(served, INFER, body.encode()).json["outputs"]
    np.testing.assert_array_equal(np.array(y["data"], np.float32).reshape(y["shape"]), 2 * x)


def test_each_output_is_json_or_binary_as_asked(served):
    inputs = [
        {"name": name, "datatype": name, "shape": [1], "data": ["a" if name == "BYTES" else 1]}
        for name in codec.DTYPES
    ]
    outputs = [{"name": "INT16_out"}, {"name": "BF16_out", "parameters": {"binary_data": False}}]
    message = {"inputs": inputs, "outputs": outputs, "parameters": {"binary_data_output": True}}
    answer = fetch(served, "/v2/models/echo/versions/1/infer", message)
    length = int(answer.headers["Inference-Header-Content-Length"])
    binary, text = json.loads(answer.body[:length])["outputs"]
    assert (binary["parameters"], answer.body[length:], text["data"]) == (
        {"binary_data_size": 2},
        b"\1\0",
        [1.0],
    )


def test_a_body_may_be_just_the_only_input(served):
    answer = fetch(served, INFER, X.tobytes(), Inference_Header_Content_Length=0)
    assert answer.body[int(answer.headers["Inference-Header-Content-Length"]) :] == (2 * X).tobytes()
    answer = fetch(served, "/v2/models/slow/infer", bytes(8), Inference_Header_Content_Length=0)
    assert answer.status == 400 and "one input" in answer.json["error"]


def test_a_reply_is_compressed_only_if_that_is_accepted(served):
    for accepted, coding in [
        ("br, gzip;q=0.5", "gzip"),
        ("gzip;q=0, deflate", "deflate"),
        ("gzip;q=0", None),
        ("br", None),
    ]:
        assert (
            fetch(served, INFER, json_request(), Accept_Encoding=accepted).headers["Content-Encoding"]
            == coding
        )
    text = json.dumps(json_request()).encode()
    joined = gzip.compress(text[:9]) + gzip.compress(text[9:])
    assert fetch(served, INFER, joined, Content_Encoding="gzip").status == 200


def altered(**fields):
    return {"inputs": [json_request()["inputs"][0] | fields]}


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (b"{", {}, 400, "not valid JSON"),
        (b"[]", {}, 400, "JSON object"),
        (b"[" * 100_000 + b"NaN", {}, 400, "not valid JSON"),
        (b"", {}, 400, "'x' is missing"),
        ({"inputs": {}}, {}, 400, "'inputs' must be an array"),
        (altered(data=[1, 2, 3]), {}, 400, "'x' has 3 values, but the shape [2, 4] takes 8"),
        (altered(data=[0.5] * 100_000), {}, 400, "'x' has more values"),
        (altered(data=[1] * 7 + [None]), {}, 400, "'x' is FP32, but holds None"),
        (altered(data=[1] * 7 + ["1"]), {}, 400, "'x' is FP32, but holds text"),
        (altered(data=[1e300] * 8), {}, 400, "too large for FP32"),
        (altered(data=[[1, 2], [3]]), {}, 400, "'x' cannot be read"),
        (altered(data=None), {}, 400, "'x' needs exactly one of"),
        (altered(shape=[2, -4]), {}, 400, "sizes must be integers"),
        (altered(shape=[2**40, 2**40]), {}, 400, "overflows"),
        (altered(datatype="FP33"), {}, 400, "unknown type"),
        (altered(data=None, parameters={"binary_data_size": 32}), {}, 400, "only 0 bytes"),
        (json_request(parameters={"priority": -1}), {}, 400, "'priority'"),
        (json_request(outputs=[{"name": "z"}]), {}, 400, "unknown output 'z'"),
        (b"{}more", {"Inference_Header_Content_Length": 2}, 400, "4 bytes after the JSON"),
        (b"{}", {"Inference_Header_Content_Length": 3}, 400, "Inference-Header-Content-Length"),
        (bytes(20), {"Inference_Header_Content_Length": 0}, 400, "'x' has 20 bytes"),
        (b"{}", {"Content_Encoding": "br"}, 415, "'br'"),
        (b"{}", {"Content_Encoding": "gzip"}, 400, "not valid gzip"),
        (gzip.compress(b"{}")[:-4], {"Content_Encoding": "gzip"}, 400, "ends early"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_its_fault(served, body, headers, status, words):
    answer = fetch(served, INFER, body, **headers)
    assert answer.status == status and words in answer.json["error"]


def test_unknown_routes_answer_in_json_too(served):
    for path, status in [
        ("/v1/models/double", 404),
        (INFER, 405),
        ("/v2/models/none/ready", 404),
        ("/v2/models/double/generate", 501),
    ]:
        answer = fetch(served, path)
        assert answer.status == status and answer.json["error"]


def test_a_load_may_give_its_config_as_an_object(served):
    file = base64.b64encode(scaled(2).SerializeToString()).decode()
    parameters = {"config": {"max_batch_size": 5}, "file:1/model.onnx": file}
    assert fetch(served, "/v2/repository/models/by-hand/load", {"parameters": parameters}).status == 200
    assert fetch(served, "/v2/models/by-hand/config").json["max_batch_size"] == 5
    ready = fetch(served, "/v2/repository/index", {"ready": True}).json
    assert {"name": "by-hand", "version": "1", "state": "READY"} in ready
