import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from narrowcast_client import (
    AsyncClient,
    ClientError,
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    TensorInfo,
)
from narrowcast_client.bundles import bundle
from narrowcast_client.protos.bulk_pb2 import Bundle
from narrowcast_client.protos.inference_pb2 import ModelStreamInferResponse
from tests.harness import Server
from tests.networks import network, normal
from tests.wire import Wire, output, request

DIFFERENCE = "client-difference"


@pytest.fixture(scope="module", autouse=True)
def models(server):
    text = "(float[n, m] b, float[n, m] a) => (float[n, m] y, float[n, m] z) { y = Sub(b, a) z = Neg(a) }"
    server.upload(DIFFERENCE, network(text))


def rows(count):
    return [{"a": [[1.0]], "b": np.full((1, 1), i, np.float32)} for i in range(count)]


def values(results):
    return [result.code if isinstance(result, ClientError) else result["y"].item() for result in results]


def test_inputs_by_name_or_position(client):
    a, b = normal(3, 2, seed=1), normal(3, 2, seed=2)
    for inputs in ({"a": a, "b": b}, {"b": b, "a": a}, [b, a], (b.tolist(), np.asfortranarray(a))):
        outputs = client.infer(DIFFERENCE, inputs)
        assert list(outputs) == ["y", "z"]
        np.testing.assert_array_equal(outputs["y"], b - a)
    assert (outputs.precision, outputs.model_version) == ("fp32", 1)
    outputs["y"] += 1  # writable
    assert list(client.infer(DIFFERENCE, [b, a], "fp32", version=1, outputs=["z"], priority=1)) == ["z"]


def test_metadata_and_readiness(client):
    metadata = client.metadata(DIFFERENCE)
    assert metadata.versions == (1,)
    assert metadata.inputs == (TensorInfo("b", "FP32", (-1, -1)), TensorInfo("a", "FP32", (-1, -1)))
    assert client.ready() and client.ready(DIFFERENCE)
    assert not client.ready("client-absent")


def test_text_scalars_and_empty_tensors(server, client):
    text = """(string[n] s, int64 k, bool[m] e) => (string[n] s2, int64 k2, bool[m] e2) {
        s2 = Identity(s) k2 = Neg(k) e2 = Not(e) }"""
    server.upload("client-kinds", network(text))
    outputs = client.infer("client-kinds", {"s": ["né", b""], "k": 2**62 + 1, "e": []})
    assert [array.tolist() for array in outputs.values()] == [["né".encode(), b""], -(2**62) - 1, []]


def test_messages_beyond_grpcs_default_size(client):
    a = normal(2, 2**20)
    np.testing.assert_array_equal(client.infer(DIFFERENCE, [a, a], outputs=["z"])["z"], -a)
    results = client.infer_many(DIFFERENCE, itertools.repeat([a, a], 6), outputs=["z"])
    assert [np.array_equal(result["z"], -a) for result in results] == [True] * 6


@pytest.mark.parametrize(
    "name, inputs, options, error, cause",
    [
        ("client-absent", [], {}, NotFound, "client-absent"),
        (DIFFERENCE, [[[1]], [[1]]], {"version": 9}, NotFound, "9"),
        (DIFFERENCE, [[[1]], [[1]]], {"version": 0}, InvalidArgument, "numbered from 1"),
        (DIFFERENCE, [[[1]], [[1]]], {"timeout": 0}, DeadlineExceeded, None),
        (DIFFERENCE, [[[1]], np.array([[0.1]])], {}, InvalidArgument, "'a' is FP32.*float64"),
        (DIFFERENCE, [1, 2, 3], {}, InvalidArgument, "3 inputs.*b, a"),
        (DIFFERENCE, {"c": 1}, {}, InvalidArgument, "no input 'c'.*b, a"),
        (DIFFERENCE, {"b": [[1]]}, {}, InvalidArgument, "'a' is missing"),
    ],
)
def test_errors_are_typed(client, name, inputs, options, error, cause):
    with pytest.raises(error, match=cause) as caught:
        client.infer(name, inputs, **options)
    assert caught.value.code == error.code


def test_a_rollout_may_reorder_and_retype_the_inputs(server, client):
    def roll_out(inputs, kind):
        server.upload("client-rollout", network(f"({inputs}) => ({kind}[n] y) {{ y = Sub(a, b) }}"))

    roll_out("float[n] a, float[n] b", "float")
    assert client.infer("client-rollout", [[5], [2]])["y"].tolist() == [3]
    roll_out("float[n] b, float[n] a", "float")
    assert client.infer("client-rollout", [[5], [2]])["y"].tolist() == [-3]
    roll_out("int32[n] a, int32[n] b", "int32")
    assert client.infer("client-rollout", [[5], [2]])["y"].dtype == np.int32
    roll_out("float[n] a, float[n] b", "float")
    assert values(client.infer_many("client-rollout", [[[5], [2]]] * 3 + [[[0.5], [2]]])) == [3, 3, 3, -1.5]


def test_infer_many_keeps_order_and_reads_only_a_window_ahead(client):
    taken = []
    source = (taken.append(1) or inputs for inputs in rows(200))
    for index, result in enumerate(client.infer_many(DIFFERENCE, source, window=8)):
        assert result["y"].item() == index - 1
        assert len(taken) == min(index + 8, 200)
    assert index == 199
    assert list(client.infer_many(DIFFERENCE, [])) == []


def test_infer_many_lets_the_source_reuse_its_arrays(client):
    b = np.zeros((1, 1), np.float32)
    source = ([np.add(b, 1, out=b), [[0]]] for _ in range(20))
    assert values(client.infer_many(DIFFERENCE, source)) == list(range(1, 21))


def test_infer_many_fails_a_request_in_its_turn(client):
    requests = rows(5)
    requests[1] = {"a": [1.0], "b": [1.0]}  # the server refuses the rank
    requests[3] = {"a": "text"}  # the client refuses the type
    results = client.infer_many(DIFFERENCE, requests, return_exceptions=True)
    assert values(results) == [-1, "INVALID_ARGUMENT", 1, "INVALID_ARGUMENT", 3]
    results = client.infer_many(DIFFERENCE, requests)
    assert next(results)["y"].item() == -1
    with pytest.raises(InvalidArgument, match="has shape"):
        next(results)


def test_infer_many_survives_a_request_that_is_too_large(client):
    huge = [np.zeros((1, 2**26), np.float32), [[0]]]
    first, second, third = client.infer_many(DIFFERENCE, [*rows(1), huge, *rows(1)], return_exceptions=True)
    assert isinstance(second, ResourceExhausted)
    assert values([first, third]) == [-1, -1]


def test_infer_many_answers_what_a_failing_source_gave(client):
    def source():
        yield from rows(3)
        raise KeyError("the source")

    results = client.infer_many(DIFFERENCE, source())
    assert values(itertools.islice(results, 3)) == [-1, 0, 1]
    with pytest.raises(KeyError, match="the source"):
        next(results)


def test_streams_that_are_left_early_are_closed(client):
    for _ in range(300):  # more than the server would hold open
        results = client.infer_many(DIFFERENCE, itertools.cycle(rows(1)), window=2)
        assert next(results)["y"].item() == -1
        results.close()


def test_threads_share_a_client(server):
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda inputs: server.client.infer(DIFFERENCE, inputs), rows(64))
    assert values(results) == list(range(-1, 63))


def test_tasks_share_a_client_and_sources_may_be_async(server):
    async def source():
        for inputs in rows(20):
            await asyncio.sleep(0)
            yield inputs

    async def main():
        async with AsyncClient(server.grpc) as client:
            together = await asyncio.gather(*(client.infer(DIFFERENCE, inputs) for inputs in rows(20)))
            streamed = [result async for result in client.infer_many(DIFFERENCE, source())]
        blocking = list(server.client.infer_many(DIFFERENCE, rows(20)))  # as in a notebook
        return together, streamed, blocking

    assert [values(results) for results in asyncio.run(main())] == [list(range(-1, 19))] * 3


@pytest.mark.parametrize("window", [1, 3, 64, 500])
def test_infer_many_counts_and_answers_each_request_of_a_bundle(server, window):
    before = server.metric("requests_total", model=DIFFERENCE, code="OK")
    widths = [(1, 3000, 20_000)[index % 3] if index % 10 < 3 else 1 for index in range(600)]
    requests = [
        [np.full((1, width), index, np.float32), np.ones((1, width), np.float32)]
        for index, width in enumerate(widths)
    ]
    results = list(server.client.infer_many(DIFFERENCE, requests, window=window))
    assert [(result["y"].shape[1], result["y"][0, -1]) for result in results] == list(
        zip(widths, range(-1, 599), strict=True)
    )
    assert server.metric("requests_total", model=DIFFERENCE, code="OK") == before + 600


@pytest.mark.parametrize(
    ("data", "cause"), [(b"\xff", "not a valid Bundle"), (bundle([b""] * 129), "at most 128 requests")]
)
def test_a_wrong_bundle_ends_the_stream_after_the_answers_before_it(server, data, cause):
    with Wire(server.grpc) as wire:
        good = request(
            DIFFERENCE, {"a": np.ones((1, 1), "f4"), "b": np.ones((1, 1), "f4")}
        ).SerializeToString()
        replies = wire.channel.stream_stream("/narrowcast.Bulk/Infer")(iter([b"", bundle([good]), data]))
        (answer,) = Bundle.FromString(next(replies)).messages
        assert output(ModelStreamInferResponse.FromString(answer).infer_response).item() == 0
        with pytest.raises(grpc.RpcError, match=cause):
            next(replies)


def test_infer_many_answers_all_where_a_bundle_is_over_the_servers_limit():
    with Server("--max-message-size", 5000) as server:
        server.upload("m", network("(float[n,256] x) => (float[n,256] y) { y = Neg(x) }"))
        requests = [[np.full((1, 256), index, np.float32)] for index in range(16)] * 10
        results = list(server.client.infer_many("m", requests, window=16))
        assert [result["y"][0, 0] for result in results] == [-x[0, 0] for (x,) in requests]
