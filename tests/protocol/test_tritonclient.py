"""Triton's own Python clients, unchanged."""

import asyncio
import time
from contextlib import closing
from queue import SimpleQueue

import numpy as np
import pytest
import tritonclient.grpc.aio
import tritonclient.http.aio

from narrowcast_client import codec
from tests.networks import heavy, network, normal, scaled
from tests.programs import wait_until
from tests.protocol.support import Triton, X, answered_by, as_dict, extremes
from tests.wire import Wire, request


def test_health_metadata_and_config(triton):
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.is_model_ready("double") and triton.is_model_ready("double", "1")
    assert not triton.is_model_ready("double", "2") and not triton.is_model_ready("nothing")
    metadata = triton.ask("get_model_metadata", "double", "1")
    assert metadata["versions"] == ["1"]
    assert [(t["name"], t["datatype"], list(map(int, t["shape"]))) for t in metadata["inputs"]] == [
        ("x", "FP32", [-1, 4])
    ]
    config = triton.ask("get_model_config", "double")
    config = config.get("config", config)
    assert config["max_batch_size"] > 1
    assert (config["input"][0]["data_type"], list(map(int, config["input"][0]["dims"]))) == ("TYPE_FP32", [4])
    with triton.fails("NOT_FOUND", "unknown model 'nothing'"):
        triton.get_model_metadata("nothing")


def test_every_datatype_comes_back_bit_for_bit(triton):
    sent = extremes()
    result = triton.infer(
        "echo", [triton.input(name, array) for name, array in sent.items()], request_id="é1"
    )
    assert as_dict(result.get_response())["id"] == "é1"
    for name, array in sent.items():
        assert codec.encode(result.as_numpy(f"{name}_out")) == codec.encode(array), name


def test_precision_by_name_or_parameter(triton):
    assert answered_by(triton.run("double")) == ("1", "fp32")
    assert answered_by(triton.run("double:auto", model_version="1"))[0] == "1"
    assert triton.ask("get_model_metadata", "double:auto")["name"] == "double:auto"
    with triton.fails("INVALID_ARGUMENT", "unknown precision 'fp7'"):
        triton.run("double", parameters={"precision": "fp7"})


def test_priority_and_timeout(triton, served):
    np.testing.assert_array_equal(triton.run("double", priority=1, timeout=60_000_000).as_numpy("y"), 2 * X)
    with triton.fails("DEADLINE_EXCEEDED", "deadline"):
        triton.run("double", timeout=1)


def test_classification(triton):
    x = np.array([[1, 3, 2, 3], [np.nan, -1, -2, 0.25]], np.float32)
    classes = triton.run("double", x, outputs=[triton.output("y", class_count=3)]).as_numpy("y")
    assert classes.tolist() == [
        [b"6.000000:1", b"6.000000:3", b"4.000000:2"],
        [b"0.500000:3", b"-2.000000:1", b"-4.000000:2"],
    ]
    inputs = [triton.input(name, array) for name, array in extremes().items()]
    result = triton.infer("echo", inputs, outputs=[triton.output("INT64_out", class_count=9)])
    assert result.as_numpy("INT64_out").tolist() == [
        b"%d:2" % (2**63 - 1),
        b"%d:1" % (2**63 - 3),
        b"%d:0" % -(2**63),
    ]
    with triton.fails("INVALID_ARGUMENT", "'BYTES_out' does not hold numbers"):
        triton.infer("echo", inputs, outputs=[triton.output("BYTES_out", class_count=1)])


def test_statistics(triton, served):
    name = f"counted-{triton.transport}"
    served.upload(name, scaled(2))
    for _ in range(3):
        triton.run(name)
    with triton.fails("INVALID_ARGUMENT", "'x' has shape"):
        triton.run(name, X.T.copy())
    (entry,) = triton.ask("get_inference_statistics", name, "1")["model_stats"]
    stages = entry["inference_stats"]
    counts = [int(stages[stage]["count"]) for stage in ("success", "fail", "queue", "compute_infer")]
    assert (int(entry["inference_count"]), int(entry["execution_count"]), counts) == (6, 3, [3, 1, 3, 3])
    assert 0 < int(stages["compute_infer"]["ns"]) < int(stages["success"]["ns"])
    assert abs(int(entry["last_inference"]) / 1000 - time.time()) < 300
    assert {name, "echo"} <= {each["name"] for each in triton.ask("get_inference_statistics")["model_stats"]}


def test_what_is_not_supported_is_named(triton):
    with triton.fails("UNIMPLEMENTED", "sequence_id"):
        triton.run("double", sequence_id=7, sequence_start=True)
    for call, words in {
        triton.get_cuda_shared_memory_status: "(?i)cuda ?shared ?memory",
        triton.get_trace_settings: "(?i)trace ?setting",
        triton.get_log_settings: "(?i)log ?settings",
    }.items():
        with triton.fails("UNIMPLEMENTED", words):
            call()


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_asyncio_clients(served, transport):
    async def call():
        async with getattr(tritonclient, transport).aio.InferenceServerClient(
            served.addresses[transport]
        ) as client:
            return await asyncio.gather(
                *(client.infer("double", [maker.input("x", X + n)]) for n in range(20))
            )

    with closing(Triton(served, transport)) as maker:
        for n, result in enumerate(asyncio.run(call())):
            np.testing.assert_array_equal(result.as_numpy("y"), 2 * (X + n))


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression(triton, coding):
    x = np.random.default_rng(0).standard_normal((20_000, 4), np.float32)
    keys = ["compression_algorithm"]
    if triton.transport == "http":
        keys = ["request_compression_algorithm", "response_compression_algorithm"]
    np.testing.assert_array_equal(triton.run("double", x, **dict.fromkeys(keys, coding)).as_numpy("y"), 2 * x)


def test_a_stream_answers_in_order_and_outlives_bad_requests(served):
    served.upload("grow", network("(int64[1] x) => (float[n] y) { y = ConstantOfShape(x) }"))
    replies = SimpleQueue()
    with closing(Triton(served, "grpc")) as triton:
        triton.start_stream(lambda result, error: replies.put(error or result))
        good = [triton.input("x", X)]
        for model, inputs, options, words in [
            ("nothing", good, {}, "NOT_FOUND: unknown model"),
            ("double", [triton.input("z", X)], {}, "INVALID_ARGUMENT: unknown input 'z'"),
            ("double", good, {"sequence_id": 1}, "UNIMPLEMENTED"),
            ("grow", [triton.input("x", np.array([3 << 20]))], {}, "RESOURCE_EXHAUSTED"),
        ]:
            triton.async_stream_infer(model, inputs, **options)
            assert words in str(replies.get(timeout=60))
        for n in range(300):
            triton.async_stream_infer("double", [triton.input("x", X + n)], request_id=str(n))
        for n in range(300):
            result = replies.get(timeout=60)
            assert result.get_response().id == str(n)
            assert result.get_response().parameters["triton_final_response"].bool_param
            np.testing.assert_array_equal(result.as_numpy("y"), 2 * (X + n))


def test_requests_on_one_stream_share_batches(served):
    served.upload("streamed", heavy())
    with closing(Triton(served, "grpc")) as triton:
        triton.start_stream(lambda result, error: None)
        inputs = [triton.input("h0", normal(1, 24, 512))]  # far slower to run than to send
        for _ in range(100):
            triton.async_stream_infer("streamed", inputs)
        triton.stop_stream()
    assert served.metric("requests_total", model="streamed", code="OK") == 100
    assert served.metric("batch_size_count", model="streamed") < 100


def test_cancelling_a_stream_drops_what_it_queued(served):
    before = served.metric("requests_total", model="slow", code="CANCELLED")
    message = request("slow", {"x": np.zeros(1), "steps": np.int64(300_000)})
    with Wire(served.grpc) as wire:
        method = "/inference.GRPCInferenceService/ModelStreamInfer"
        call = wire.channel.stream_stream(method)(iter([message.SerializeToString()] * 120))
        wait_until(lambda: served.metric("queue_depth", model="slow"))
        call.cancel()
    wait_until(lambda: served.metric("requests_total", model="slow", code="CANCELLED") > before)
