"""After each fault, every acknowledged version serves, or is named as damaged while the rest serve."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton

from narrowcast_client import DataLoss, DeadlineExceeded, ResourceExhausted
from tests.harness import Server
from tests.networks import dense, normal, scaled, slow
from tests.programs import wait_until
from tests.wire import Wire, output, request, upload_parts

ONES = [np.ones((1, 4), np.float32)]


def steps(count):
    return {"x": np.zeros(1), "steps": np.array(count)}


def factor(server, name, version=None):
    return server.client.infer(name, ONES, version=version)["y"][0, 0]


def upload_and_signal(server, number):
    """Signals the conversion process as soon as there is one."""
    wait_until(lambda: not server.jobs())
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(server.upload, "m", dense(), precision="bf16")
        server.signal_job(number)
        assert factor(server, "m") == 2
        return upload.exception()


def upload_in_time(server, model):
    """Conversions run at low priority, so on a busy machine a sound one may miss a short timeout too."""

    def attempt():
        with suppress(DeadlineExceeded):
            return server.upload("m", model)

    return wait_until(attempt, 120)


def test_a_conversion_that_crashes_is_killed_or_hangs_costs_one_upload():
    with Server("--conversion-timeout", 8) as server:
        upload_in_time(server, scaled(2))
        before = server.stored()
        for number, code, cause in (
            (signal.SIGSEGV, "INTERNAL", "crashed"),
            (signal.SIGKILL, "RESOURCE_EXHAUSTED", "memory"),
            (signal.SIGSTOP, "DEADLINE_EXCEEDED", "--conversion-timeout"),
        ):
            error = upload_and_signal(server, number)
            assert error.code == code and cause in str(error)
            assert server.stored() == before and not server.jobs()
        assert upload_in_time(server, scaled(3)).version == 2


def test_a_conversion_past_its_memory_limit_is_ended():
    with Server("--conversion-memory", "20MB") as server:
        with pytest.raises(ResourceExhausted, match="--conversion-memory"):
            server.upload("m", dense())
        assert server.client.ready() and not server.jobs()


def test_a_client_that_vanishes_mid_upload_leaves_nothing():
    with Server() as server, Wire(server.grpc) as wire:
        before, hold = server.stored(), threading.Event()

        def parts():
            yield from list(upload_parts("m", {"model.onnx": dense().SerializeToString()}))[:-1]
            hold.wait()

        call = wire.upload(parts())
        wait_until(lambda: any(path.endswith("model.onnx") for path in server.stored()))
        call.cancel()
        hold.set()
        wait_until(lambda: server.stored() == before)


def test_uploads_of_one_name_at_once_each_get_a_version(server):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda k: server.upload("race", scaled(k)), (12, 13, 14)))
    assert sorted(result.version for result in results) == [1, 2, 3]
    assert [factor(server, "race", result.version) for result in results] == [12, 13, 14]
    assert server.client.infer("race", ONES).model_version == 3


def test_one_upload_made_three_times_at_once_gets_one_version(server):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda k: server.upload("repeat", scaled(k)), (15, 15, 15)))
    assert [result.version for result in results] == [1, 1, 1]
    assert factor(server, "repeat", 1) == 15
    assert server.upload("repeat", scaled(16)).version == 2


def test_a_full_disk_fails_the_upload_and_nothing_else(tmp_path):
    mount = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1500k none "$0" && exec "$@"',
    ]
    if subprocess.run([*mount, tmp_path, "true"], capture_output=True).returncode:
        pytest.skip("this system lets no process mount a small disk of its own")
    with Server(store=tmp_path / "store", prefix=[*mount, str(tmp_path)]) as server:
        server.upload("m", scaled(2))
        for width, precision in (
            (1024, "fp32"),
            (512, "bf16"),
        ):  # the upload does not fit; its variant does not
            with pytest.raises(ResourceExhausted, match=r"(?i)space|full"):
                server.upload("m", dense(width=width), precision=precision)
        assert factor(server, "m") == 2
        assert server.upload("m", dense(width=512)).version == 2  # so the failures freed their space


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.chmod(0o600)
    path.write_bytes(data)


def test_damage_is_named_or_mended_and_the_rest_serve(tmp_path):
    with Server(store=tmp_path) as server:
        for name, k in (("broken", 2), ("sound", 3), ("unlisted", 4)):
            server.upload(name, scaled(k))
        spared = {model.SerializeToString() for model in (scaled(3), scaled(4), dense())}
        server.upload("lowered", dense(), precision="bf16")
        expected = server.client.infer("lowered", [normal(1, 32)])["y"]
        for path in map(tmp_path.joinpath, server.stored()):
            # What is left is the upload of "broken" and the variant of "lowered".
            if path.name == "model.onnx" and path.read_bytes() not in spared:
                flip_a_byte(path)
    (record,) = (
        path
        for path in tmp_path.rglob("*")
        if "unlisted" in str(path) and "routing" in str(path) and path.is_file()
    )
    record.write_text("{")

    with Server(store=tmp_path) as server:
        assert factor(server, "sound") == 3
        np.testing.assert_array_equal(server.client.infer("lowered", [normal(1, 32)])["y"], expected)
        assert server.metric("conversions_total") == 1
        for name in ("broken", "unlisted"):
            with pytest.raises(DataLoss, match=name):
                factor(server, name)
            assert server.client.models(name)[0].versions[0].variants[0].state == "FAILED"

        assert not server.upload("broken", scaled(2)).created
        assert factor(server, "broken") == 2
        server.upload("unlisted", scaled(5))
        assert (factor(server, "unlisted"), factor(server, "unlisted", 1)) == (5, 4)


def test_sigterm_finishes_the_calls_under_way_and_exits_zero():
    with Server() as server, Wire(server.grpc) as wire:
        server.upload("slow", slow(), samples=[steps(1)])
        calls = [wire.infer.future(request("slow", steps(count))) for count in (1_000_000, 1_000_001)]
        wait_until(lambda: server.metric("queue_depth") + server.metric("queue_duration_seconds_count") == 2)
        server.process.terminate()
        wait_until(lambda: not server.client.ready())
        assert [output(call.result())[0] for call in calls] == [1_000_000, 1_000_001]
        assert server.process.wait(30) == 0


def test_readiness_waits_for_the_stored_defaults(tmp_path):
    with Server(store=tmp_path) as server:
        server.upload("m", dense(), precision="bf16")
    for record in (tmp_path / "derived").rglob("*"):
        if record.is_file():
            record.unlink()  # so that the next start has to convert, in a process that can be held still

    with Server(store=tmp_path, ready=False) as server, triton.InferenceServerClient(server.grpc) as stock:
        job = server.signal_job(signal.SIGSTOP)
        assert stock.is_server_live() and not stock.is_server_ready()
        os.kill(job, signal.SIGCONT)
        wait_until(stock.is_server_ready)
        assert stock.is_model_ready("m")


def test_health_and_other_models_answer_while_streams_uploads_and_waiters_are_saturated():
    hold = threading.Event()

    def stalled():
        hold.wait()
        yield from ()

    with Server() as server, Wire(server.grpc) as wire:
        server.upload("m", scaled(2))
        server.upload("lazy", dense())
        wait_until(lambda: not server.jobs())
        waiters = [wire.infer.future(request("lazy:bf16", {"x": normal(1, 32)}))]
        job = server.signal_job(signal.SIGSTOP)
        waiters += [wire.infer.future(request("lazy:bf16", {"x": normal(1, 32)})) for _ in range(299)]
        stream = wire.channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        streams, uploads = (
            [stream(stalled()) for _ in range(270)],
            [wire.upload(stalled()) for _ in range(40)],
        )
        try:
            for calls, over in ((waiters, 300 - 256), (streams, 270 - 256), (uploads, 40 - 32)):
                wait_until(lambda calls=calls, over=over: sum(call.done() for call in calls) == over)
                assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
            assert server.client.ready() and factor(server, "m") == 2
        finally:
            hold.set()
            os.kill(job, signal.SIGCONT)
        assert sum(call.exception() is None for call in waiters) == 256
