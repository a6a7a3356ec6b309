"""The stand-in's rules for captures, and its graphs."""

from contextlib import contextmanager

import cupy
import numpy as np
import pytest
from cuda.bindings import runtime as cudart
from cupy.cuda import Memory, runtime

from tests.gpu_sim.support import (
    GLOBAL,
    RELAXED,
    THREAD_LOCAL,
    address,
    checked,
    copy,
    launch,
    new_stream,
    nodes_of,
    on_another_thread,
    pinned,
)


def on_this_thread(function):
    return function()


def captured(stream, work, mode=THREAD_LOCAL):
    stream.begin_capture(mode)
    work()
    return stream.end_capture()


@pytest.fixture
def spoiled(expect_fault):
    """Expects the block to fail, and the capture around it too."""

    @contextmanager
    def expect(stream, mode, error="StreamCaptureUnsupported"):
        stream.begin_capture(mode)
        with expect_fault("during a capture"), pytest.raises(runtime.CUDARuntimeError, match=error):
            yield
        with pytest.raises(runtime.CUDARuntimeError, match="StreamCaptureInvalidated"):
            stream.end_capture()
        stream.synchronize()  # it is usable again

    return expect


@pytest.mark.parametrize("call", ["malloc", "free", "pin", "wait"])
@pytest.mark.parametrize(
    ("mode", "where", "allowed"),
    [
        (GLOBAL, on_this_thread, False),
        (GLOBAL, on_another_thread, False),
        (THREAD_LOCAL, on_this_thread, False),
        (THREAD_LOCAL, on_another_thread, True),
        (RELAXED, on_this_thread, True),
        (RELAXED, on_another_thread, True),
    ],
)
def test_the_mode_decides_who_may_make_unsafe_calls(spoiled, mode, where, allowed, call):
    stream, memory = new_stream(), [runtime.malloc(8)]
    unsafe = {
        "malloc": lambda: memory.append(runtime.malloc(8)),
        "free": lambda: (runtime.free(memory[0]), memory.clear()),
        "pin": lambda: pinned(8).size,
        "wait": new_stream().synchronize,
    }[call]
    if allowed:
        assert nodes_of(captured(stream, lambda: where(unsafe), mode)) == []
    else:
        with spoiled(stream, mode):
            where(unsafe)
    for left in memory:
        runtime.free(left)


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
@pytest.mark.parametrize("where", [on_this_thread, on_another_thread])
def test_no_mode_allows_a_wait_for_the_captured_stream(spoiled, mode, where):
    stream = new_stream()

    def poll():  # CuPy returns this status, where it raises the others
        raise runtime.CUDARuntimeError(runtime.streamQuery(stream.ptr))

    for wait in (stream.synchronize, poll, runtime.deviceSynchronize):
        with spoiled(stream, mode):
            where(wait)
    with spoiled(stream, mode, "CapturedEvent"):
        where(stream.record().synchronize)


def test_a_capture_cannot_depend_on_work_outside_it(spoiled):
    stream, blocking, memory = new_stream(), cupy.cuda.Stream(), Memory(8)
    with spoiled(stream, RELAXED, "StreamCaptureIsolation"):
        stream.wait_event(blocking.record())
    with spoiled(blocking, RELAXED, "StreamCaptureImplicit"):
        runtime.memsetAsync(memory.ptr, 0, 8, 0)


def test_only_its_own_thread_ends_a_strict_capture(spoiled):
    stream = new_stream()
    with spoiled(stream, THREAD_LOCAL, "StreamCaptureWrongThread"):
        on_another_thread(stream.end_capture)


def test_an_event_draws_a_stream_in_and_it_must_be_joined(expect_fault):
    stream, side, memory = new_stream(), new_stream(), Memory(8)

    def fork():
        side.wait_event(stream.record())
        launch(side, memory)

    assert len(nodes_of(captured(stream, lambda: (fork(), stream.wait_event(side.record()))))) == 1
    with expect_fault("without waiting"), pytest.raises(runtime.CUDARuntimeError, match="Unjoined"):
        captured(stream, fork)


def test_a_graph_shows_its_nodes():
    stream, device, host = new_stream(), Memory(64), pinned(64)

    def work():
        launch(stream, device)
        runtime.memsetAsync(device.ptr, 1, 64, stream.ptr)
        runtime.memcpyAsync(address(host), device.ptr + 8, 40, runtime.memcpyDeviceToHost, stream.ptr)
        checked(cudart.cudaLaunchHostFunc(stream.ptr, 0, 0))

    graph = captured(stream, work)
    nodes = nodes_of(graph)
    types = [checked(cudart.cudaGraphNodeGetType(node)).name for node in nodes]
    assert types == [f"cudaGraphNodeType{name}" for name in ("Kernel", "Memset", "Memcpy", "Host")]
    made = checked(cudart.cudaGraphMemcpyNodeGetParams(nodes[2]))
    assert (made.dstPtr.ptr, made.srcPtr.ptr, made.extent.width) == (address(host), device.ptr + 8, 40)
    assert made.kind == cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost


def test_a_replay_is_one_launch_and_repeats_the_copies(gpu):
    stream, device, host = new_stream(), Memory(8), pinned(8)
    with gpu.counting() as counts:
        graph = captured(
            stream, lambda: [launch(stream, device), launch(stream, device), copy(host, device, 8, stream)]
        )
        graph.upload(stream)
        for value in (1, 2, 3):
            runtime.memsetAsync(device.ptr, value, 8, stream.ptr)
            graph.launch(stream)
            assert host[0] == value - 1
            stream.synchronize()
            assert host[0] == value
        del graph
    assert (counts.captures, counts.captured) == ({"thread-local": 1}, {"touch": 2})
    assert (counts.launches, counts.replays, counts.replayed) == (3, {2: 3}, {"touch": 6})
    assert (counts.created["executable graph"], counts.alive) == (1, {})


def test_a_replay_is_a_fault_once_its_memory_is_gone_or_changed(expect_fault):
    stream, device, host = new_stream(), Memory(8), pinned(8, 1)

    def replay(graph):
        graph.launch(stream)
        stream.synchronize()

    upload = captured(stream, lambda: copy(device, host, 8, stream))
    replay(upload)
    host[0] = 2
    with expect_fault("host bytes that changed"):
        replay(upload)
    with expect_fault("writes to pageable memory"):
        replay(captured(stream, lambda: copy(np.zeros(8), device, 8, stream)))
    kernel = captured(stream, lambda: launch(stream, device))
    device = None
    with expect_fault("freed memory is used by touch"):
        replay(kernel)


def test_a_graph_belongs_to_its_gpu(expect_fault):
    graph = captured(new_stream(), lambda: None)
    with cupy.cuda.Device(1), expect_fault("another GPU's stream"), pytest.raises(runtime.CUDARuntimeError):
        graph.launch(new_stream())
