"""A call that the server cannot take is told why, and never that it was cancelled."""

import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.harness import Server
from tests.networks import scaled, slow
from tests.programs import wait_until
from tests.wire import Wire, output, request

SMALL = request("m", {"x": np.ones((1, 4), np.float32)})


def test_a_burst_is_answered_or_refused():
    with Server() as server, Wire(server.grpc) as wire:
        server.upload("m", scaled(2))
        wire.infer(SMALL)
        server.process.send_signal(signal.SIGSTOP)  # so that they all arrive at once
        try:
            calls = [wire.infer.future(SMALL) for _ in range(5000)]
        finally:
            server.process.send_signal(signal.SIGCONT)
        codes = Counter(call.code().name for call in calls)
    assert codes["OK"] and codes.keys() <= {"OK", "RESOURCE_EXHAUSTED"}, codes


def test_calls_that_arrive_while_the_server_stops_are_unavailable():
    codes, stopped = Counter(), threading.Event()

    def call_again_and_again(send):
        while not stopped.is_set():
            codes.update([call.code().name for call in [send() for _ in range(20)]])
            if codes["UNAVAILABLE"]:
                stopped.wait(0.05)

    with Server() as server, Wire(server.grpc) as wire, ThreadPoolExecutor() as pool:
        server.upload("m", scaled(2))
        server.upload("slow", slow())
        ready = wire.channel.unary_unary("/inference.GRPCInferenceService/ServerReady")
        sends = [lambda: wire.infer.future(SMALL), lambda: ready.future(b"")] * 2
        try:
            loops = [pool.submit(call_again_and_again, send) for send in sends]
            wait_until(lambda: codes["OK"] > 200)
            long = wire.infer.future(request("slow", {"x": np.zeros(1), "steps": np.int64(1_000_000)}))
            wait_until(lambda: server.metric("queue_duration_seconds_count", model="slow"))
            server.process.terminate()
            assert output(long.result())[0] == 1_000_000
            assert server.process.wait(30) == 0
        finally:
            stopped.set()
        for loop in loops:
            loop.result()
        assert "ERROR" not in server.output()
    assert codes.keys() == {"OK", "UNAVAILABLE"}, codes


def test_a_stopping_server_lets_go_of_idle_callers_and_finishes_a_large_reply():
    x, sent = np.arange(4 << 20, dtype=np.float32).reshape(-1, 4), threading.Event()
    with Server() as server, Wire(server.grpc) as wire:
        server.upload("m", scaled(2))
        host, port = server.grpc.split(":")
        stream = wire.channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")

        def requests():
            yield from [request("m", {"x": x}).SerializeToString()] * 3
            sent.wait()

        try:
            call = stream(requests())
            wait_until(lambda: server.metric("requests_total", model="m", code="OK") == 3)
            with socket.create_connection((host, int(port)), timeout=20) as idle:
                assert idle.recv(1)  # gRPC's settings
                server.process.terminate()
                while idle.recv(1024):
                    pass
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((host, int(port)))
            assert all((2 * x).tobytes() in next(call) for _ in range(3))
            assert call.code().name == "UNAVAILABLE"
        finally:
            sent.set()
        assert server.process.wait(30) == 0
