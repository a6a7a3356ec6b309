"""Named tensors of every type, in any order, through stock clients and ours."""

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from narrowcast.engines.cpu import CpuDevice
from narrowcast_client import ClientError
from narrowcast_client.codec import DTYPES
from tests.networks import matrix, network, normal, relative
from tests.wire import Wire, output, request

ONNX_TYPES = {
    **{name: name.lower() for name in DTYPES if "INT" in name or name == "BOOL"},
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP32": "float",
    "FP64": "double",
    "BYTES": "string",
}


@pytest.fixture(scope="module")
def stock(server):
    with triton.InferenceServerClient(server.grpc) as client:
        yield client


@pytest.fixture(scope="module")
def two_inputs(server):
    weights = {"w0": matrix(64, 48, 0), "w1": matrix(64, 48, 1), "b0": normal(48), "b1": normal(48, seed=1)}
    model = network(
        """(float[n, 64] input0, float[n, 64] input1) => (float[n, 48] y) {
            fc1 = Gemm(input0, w0, b0)
            fc2 = Gemm(input1, w1, b1)
            y = Add(fc1, fc2)
        }""",
        **weights,
    )
    report = server.upload("two", model, precision=["fp32", "fp16", "bf16", "int8"]).report
    engines = {variant["precision"]: variant["engine"] for variant in report["variants"]}
    assert (engines["fp32"], engines["bf16"]) == ("onnxruntime", CpuDevice().engines("bf16")[0])
    return lambda a, b: a @ weights["w0"] + weights["b0"] + b @ weights["w1"] + weights["b1"]


def stock_input(name, array):
    tensor = triton.InferInput(name, list(array.shape), triton.np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array)


@pytest.mark.parametrize(
    ("precision", "bound"), [("fp32", 1e-6), ("fp16", 0.01), ("bf16", 0.02), ("int8", 0.05)]
)
def test_inputs_bind_by_name_in_either_order_or_by_position(server, stock, two_inputs, precision, bound):
    a, b = normal(3, 64, seed=5), normal(3, 64, seed=6)
    named = [stock_input("input0", a), stock_input("input1", b)]
    forward = stock.infer(f"two:{precision}", named, request_id="first")
    backward = stock.infer("two", named[::-1], parameters={"precision": precision})

    answer = forward.as_numpy("y")
    assert relative(answer, two_inputs(a, b)) <= bound
    np.testing.assert_array_equal(backward.as_numpy("y"), answer)
    np.testing.assert_array_equal(server.client.infer("two", [a, b], precision)["y"], answer)
    assert relative(server.client.infer("two", [b, a], precision)["y"], answer) > 0.5
    for response in (forward.get_response(), backward.get_response()):
        assert (response.model_version, response.parameters["precision"].string_param) == ("1", precision)
    assert forward.get_response().id == "first"


def test_stock_client_reads_health_and_metadata(stock, two_inputs):
    assert stock.is_server_live() and stock.is_server_ready()
    assert stock.is_model_ready("two") and stock.is_model_ready("two:bf16", "1")
    assert not stock.is_model_ready("two", "2") and not stock.is_model_ready("absent")
    assert stock.get_server_metadata().name == "narrowcast"
    metadata = stock.get_model_metadata("two")
    assert [(each.name, each.datatype, each.shape) for each in metadata.inputs] == [
        ("input0", "FP32", [-1, 64]),
        ("input1", "FP32", [-1, 64]),
    ]
    config = stock.get_model_config("two").config
    assert config.max_batch_size > 1 and config.output[0].dims == [48]


def test_standard_health_and_reflection(server):
    with grpc.insecure_channel(server.grpc) as channel:
        for service in ("", "live"):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == reply.SERVING
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert {"inference.GRPCInferenceService", "narrowcast.Registry"} <= set(reflected.get_services())
        assert reflected.FindFileContainingSymbol("narrowcast.Registry").service[0].method[0].name == "Upload"


@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)], ids=str)
def test_every_type_comes_back_unchanged(server, stock, shape):
    name, dims = f"echo{len(shape)}", "[a, b]" if shape else ""
    inputs, outputs = (
        ", ".join(f"{kind}{dims} {side}_{key}" for key, kind in ONNX_TYPES.items()) for side in "xy"
    )
    body = " ".join(f"y_{key} = Identity(x_{key})" for key in ONNX_TYPES)
    server.upload(name, network(f"({inputs}) => ({outputs}) {{ {body} }}"))

    count = int(np.prod(shape))
    arrays = {key: (np.arange(count) + 1.5).astype(dtype).reshape(shape) for key, dtype in DTYPES.items()}
    arrays["BYTES"] = np.array(["naïve\0 ☃".encode()] * count, object).reshape(shape)
    arrays["INT64"] = np.full(shape, 2**62 + 1)
    with Wire(server.grpc) as wire:
        response = wire.infer(request(name, {f"x_{key}": array for key, array in arrays.items()}))
    for position, key in enumerate(ONNX_TYPES):
        assert (response.outputs[position].name, response.outputs[position].datatype) == (f"y_{key}", key)
        np.testing.assert_array_equal(output(response, position), arrays[key], strict=True)


def test_typed_contents_are_answered_raw(server, two_inputs):
    a, b = normal(1, 64), normal(1, 64, seed=1)
    message = request("two", {})
    for name, array in (("input1", b), ("input0", a)):
        message.inputs.add(
            name=name, datatype="FP32", shape=array.shape, contents={"fp32_contents": array.flat}
        )
    with Wire(server.grpc) as wire:
        assert relative(output(wire.infer(message)), two_inputs(a, b)) < 1e-6


def test_only_the_requested_outputs_come_back(server):
    server.upload(
        "pair", network("(float[n] x) => (float[n] up, float[n] down) { up = Abs(x) down = Neg(x) }")
    )
    assert list(server.client.infer("pair", {"x": [1.0]})) == ["up", "down"]
    assert {
        key: value.tolist() for key, value in server.client.infer("pair", [[2.0]], outputs=["down"]).items()
    } == {"down": [-2.0]}


def test_a_message_of_200_mebibytes_passes_by_default(server):
    server.upload("large", network("(uint8[n] x) => (uint8[n] y) { y = Identity(x) }"))
    data = np.resize(np.arange(251, dtype=np.uint8), 200 << 20)
    assert np.array_equal(server.client.infer("large", {"x": data})["y"], data)


def test_types_follow_the_variant_when_they_are_not_kept(server):
    model = network("(float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=matrix(32, 32))
    server.upload("narrow", model, precision=["fp16", "fp32"], keep_io_types=False)
    assert server.client.metadata("narrow").inputs[0].datatype == "FP16"
    assert server.client.metadata("narrow:fp32").inputs[0].datatype == "FP32"
    x = normal(2, 32).astype(np.float16)
    answer = server.client.infer("narrow", [x])["y"]
    assert answer.dtype == np.float16 and relative(answer, x @ matrix(32, 32)) < 0.01
    x[0, 0] = np.nan  # goes to the fp32 twin, whose types differ
    answer = server.client.infer("narrow", [x])
    assert (answer.precision, answer["y"].dtype) == ("fp32", np.float16)


def test_a_stream_carries_small_and_large_messages_in_order(server):
    server.upload("streamed", network("(float[n] x) => (float[n] y) { y = Neg(x) }"))
    sizes = np.random.default_rng(0).choice([1, 3, 10_000, 300_000], 400)
    answers = server.client.infer_many("streamed", ([np.full(n, i, np.float32)] for i, n in enumerate(sizes)))
    assert [(len(each["y"]), each["y"][-1]) for each in answers] == [(n, -i) for i, n in enumerate(sizes)]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_axes_that_only_share_a_name_may_differ(server, precision):
    w = matrix(16, 16, 0)
    body = "{ m = MatMul(x, w) y = Concat<axis=1>(past, m) }"
    model = network(f"(float[n, t, 16] x, float[n, t, 16] past) => (float[n, total, 16] y) {body}", w=w)
    server.upload(name := f"cache-{precision}", model, precision=precision)
    x, past = normal(2, 1, 16), normal(2, 5, 16, seed=1)
    answer = server.client.infer(name, {"x": x, "past": past})
    assert answer.precision == "fp32"
    np.testing.assert_allclose(answer["y"], np.concatenate([past, x @ w], axis=1), atol=1e-5)
    with pytest.raises(ClientError, match="batch size 1; expected 2"):
        server.client.infer(name, {"x": x, "past": past[:1]})


def test_uneven_axes_survive_the_rewrite_of_an_integer_division(server):
    body = "{ q = Div(a, b) y = Neg(q) }"
    server.upload("uneven-division", network(f"(int64[n, t] a, int64[n, t] b) => (int64[n, t] y) {body}"))
    a = np.arange(26).reshape(2, 13)
    np.testing.assert_array_equal(
        server.client.infer("uneven-division", [a, np.full((2, 1), 3)])["y"], -(a // 3)
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_large_default_can_be_overridden(server, precision):
    w, bias, x = matrix(8, 2048), normal(2048), normal(2, 8)
    text = "(float[n, 8] x, float[2048] bias) => (float[n, 2048] y) { m = MatMul(x, w) y = Add(m, bias) }"
    server.upload(name := f"default-{precision}", network(text, w=w, bias=bias), precision=precision)
    assert relative(server.client.infer(name, {"x": x})["y"], x @ w + bias) < 0.02
    assert relative(server.client.infer(name, {"x": x, "bias": -bias})["y"], x @ w - bias) < 0.02
