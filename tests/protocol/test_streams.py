"""Streams whose answers come faster than they are read, or sooner than they can be sent."""

import threading

import numpy as np
import pytest

from narrowcast_client.bundles import bundle
from narrowcast_client.protos.bulk_pb2 import Bundle
from narrowcast_client.protos.inference_pb2 import ModelStreamInferResponse
from tests.harness import Server
from tests.networks import network, slow
from tests.programs import wait_until
from tests.wire import Wire, output, request

STREAM, BULK = "/inference.GRPCInferenceService/ModelStreamInfer", "/narrowcast.Bulk/Infer"


@pytest.fixture(scope="module")
def filling():
    """`fill` gives as many floats as it is asked for."""
    with Server() as server:
        server.upload("fill", network("(int64[1] x) => (float[n] y) { y = ConstantOfShape(x) }"))
        server.upload("slow", slow())
        yield server


def test_two_first_answers_that_are_ready_together_are_sent(filling):
    answered = threading.Event()

    def requests():
        yield request("slow", {"x": np.zeros(1), "steps": np.int64(200_000)}).SerializeToString()
        yield request("nothing", {}).SerializeToString()
        answered.wait()

    with Wire(filling.grpc) as wire:
        try:
            call = wire.channel.stream_stream(STREAM)(requests(), timeout=30)
            first, second = (ModelStreamInferResponse.FromString(next(call)) for _ in range(2))
        finally:
            answered.set()
    assert output(first.infer_response)[0] == 200_000 and "NOT_FOUND" in second.error_message


@pytest.mark.parametrize("method", [STREAM, BULK])
@pytest.mark.parametrize("small_first", [0, 20])
def test_requests_wait_for_a_reader_that_is_behind(filling, method, small_first):
    """Each large reply is an eighth of the window."""
    counts = [1] * small_first + [(2 << 20) + number for number in range(50)] + [3]
    messages = [request("fill", {"x": [count]}, id=str(count)).SerializeToString() for count in counts]

    def ran(code="OK"):
        return filling.metric("requests_total", model="fill", code=code)

    before, cancelled = ran(), ran("CANCELLED")
    with Wire(filling.grpc) as wire:
        call = wire.channel.stream_stream(method)(iter([bundle(messages)] if method == BULK else messages))
        replies = (
            each for data in call for each in (Bundle.FromString(data).messages if method == BULK else [data])
        )
        for position, count in enumerate(counts):
            if position in (small_first, small_first + 20):
                wait_until(lambda: ran() - before >= position + 4)  # noqa: B023
                wait_until(lambda: not filling.metric("queue_depth", model="fill"))
                # The window's eight, those that gRPC has taken, and one for each predictor.
                assert ran() - before - position <= 20
            response = ModelStreamInferResponse.FromString(next(replies)).infer_response
            assert response.id == str(count) and output(response).shape == (count,)
        assert next(replies, None) is None
    assert (ran() - before, ran("CANCELLED")) == (len(counts), cancelled)
