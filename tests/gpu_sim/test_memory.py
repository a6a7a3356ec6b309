"""The stand-in's memory, copies and streams."""

import signal
import subprocess
import sys

import cupy
import numpy as np
import pytest
from cuda.bindings import driver
from cuda.bindings import runtime as cudart
from cupy.cuda import Memory, runtime

from tests.gpu_sim.ledger import Ledger
from tests.gpu_sim.support import address, checked, copy, launch, new_stream, pinned


def test_a_copy_happens_only_when_the_host_waits_for_it(gpu):
    stream, device, source, target = new_stream(), Memory(64), pinned(64, 7), pinned(64)
    with gpu.counting() as counts:
        copy(device, source, 64, stream)
        copy(target, device, 16, stream)
        event = stream.record(cupy.cuda.Event(block=True))
        copy(target, device, 64, stream)
        assert not target.any()
        event.synchronize()
        assert target.tolist() == [7] * 16 + [0] * 48
        stream.synchronize()
    assert (target == 7).all()
    assert counts.copies == {"pinned to device": 1, "device to pinned": 2}
    assert counts.copied_bytes == {"pinned to device": 64, "device to pinned": 80}
    assert counts.waits == {"cudaEventSynchronize": 1, "cudaStreamSynchronize": 1}


def test_pageable_memory_is_read_and_written_before_the_call_returns():
    stream, device, host = new_stream(), Memory(8), np.full(8, 3, np.uint8)
    copy(device, host, 8, stream)
    host[:] = 0
    copy(host, device, 8, stream)
    assert (host == 3).all()


@pytest.mark.parametrize("waits", [True, False])
def test_only_an_event_orders_two_streams(waits):
    first, second, device, host = new_stream(), new_stream(), Memory(8), pinned(8)
    runtime.memsetAsync(device.ptr, 5, 8, first.ptr)
    if waits:
        second.wait_event(first.record())
    copy(host, device, 8, second)
    second.synchronize()
    assert host[0] == (5 if waits else 0)


@pytest.mark.parametrize("blocking", [True, False])
def test_the_default_stream_waits_only_for_blocking_streams(blocking):
    stream, device, host = cupy.cuda.Stream(non_blocking=not blocking), Memory(8), pinned(8)
    runtime.memsetAsync(device.ptr, 5, 8, stream.ptr)
    runtime.memcpy(address(host), device.ptr, 8, runtime.memcpyDeviceToHost)
    assert host[0] == (5 if blocking else 0)


def test_a_two_dimensional_copy_keeps_to_its_rows():
    stream, device, source, target = new_stream(), Memory(8), pinned(4, [1, 2, 3, 4]), pinned(8)
    runtime.memsetAsync(device.ptr, 9, 8, stream.ptr)
    runtime.memcpy2DAsync(device.ptr, 4, address(source), 2, 2, 2, runtime.memcpyDefault, stream.ptr)
    copy(target, device, 8, stream)
    stream.synchronize()
    assert target.tolist() == [1, 2, 9, 9, 3, 4, 9, 9]


def test_an_address_tells_its_kind_gpu_and_allocation():
    with cupy.cuda.Device(1):
        device = Memory(100)
    places = (device, pinned(8), np.zeros(8))
    found = [checked(cudart.cudaPointerGetAttributes(address(place))) for place in places]
    kinds = [one.type.name.removeprefix("cudaMemoryType") for one in found]
    assert (kinds, found[0].device) == (["Device", "Host", "Unregistered"], 1)
    start, size = checked(driver.cuMemGetAddressRange(device.ptr + 50))
    assert (int(start), size) == (device.ptr, 100)


def test_memory_is_counted_and_limited(gpu):
    gpu.limit_memory(gpu.counts().memory[0] + 1000)
    pool = cupy.cuda.PinnedMemoryPool()
    with gpu.counting() as counts:
        held = Memory(600)
        assert runtime.memGetInfo()[0] == 400
        with pytest.raises(runtime.CUDARuntimeError, match="out of memory"):
            Memory(600)
        for _ in range(3):
            pool.malloc(4096)
    assert counts.memory == {0: 600, "pinned": 4096}
    assert counts.allocations == {"device": 1, "pinned": 1}
    del held
    assert runtime.memGetInfo()[0] == 1000


def test_the_host_crashes_on_a_device_address_and_its_counts_remain():
    program = """if True:
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        address = ctypes.c_void_p()
        ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(address), ctypes.c_size_t(8))
        ctypes.string_at(address, 8)
    """
    child = subprocess.Popen([sys.executable, "-c", program])
    assert child.wait() == -signal.SIGSEGV
    assert Ledger(child.pid).counts().memory == {0: 8}


def test_the_use_of_freed_memory_is_a_fault(expect_fault):
    stream, freed = new_stream(), cupy.cuda.UnownedMemory(runtime.malloc(8), 8, None)
    runtime.free(freed.ptr)
    with expect_fault("freed memory is used by a copy"), pytest.raises(runtime.CUDARuntimeError):
        copy(pinned(8), freed, 8, stream)
    with expect_fault("freed memory is used by touch"):
        launch(stream, freed)
        stream.synchronize()
    with expect_fault("not allocated"), pytest.raises(runtime.CUDARuntimeError):
        runtime.free(freed.ptr)


def test_a_copy_that_does_not_fit_its_memory_is_a_fault(expect_fault):
    device, host = Memory(8), np.zeros(16, np.uint8)
    with expect_fault("passes the end"), pytest.raises(runtime.CUDARuntimeError):
        copy(device, host, 9, new_stream())
    with expect_fault("pageable memory for device memory"), pytest.raises(runtime.CUDARuntimeError):
        runtime.memcpy(address(host), device.ptr, 8, runtime.memcpyHostToDevice)


def test_mixing_two_gpus_is_a_fault(expect_fault):
    with cupy.cuda.Device(1):
        their_stream, their_memory = new_stream(), Memory(8)
    with expect_fault("another GPU's stream is used"):
        assert launch(their_stream, their_memory)
    with expect_fault("another GPU's memory"):
        launch(new_stream(), their_memory)
    with expect_fault("an event is recorded on another"), pytest.raises(runtime.CUDARuntimeError):
        their_stream.record(cupy.cuda.Event())


def test_the_use_of_a_destroyed_stream_is_a_fault(expect_fault):
    runtime.streamDestroy(handle := runtime.streamCreate())
    with expect_fault("destroyed stream"), pytest.raises(runtime.CUDARuntimeError):
        runtime.streamSynchronize(handle)


def test_an_unimplemented_entry_point_fails_and_is_named(gpu, expect_fault):
    with gpu.counting() as counts, expect_fault("not implemented"):
        assert cudart.cudaMallocManaged(8, 1)[0] == cudart.cudaError_t.cudaErrorNotSupported
    assert counts.unimplemented == {"cudaMallocManaged": 1}


def test_a_sticky_error_fails_every_later_call(gpu):
    stream = new_stream()
    gpu.break_gpus()
    for call in (stream.synchronize, stream.synchronize, lambda: Memory(8)):
        with pytest.raises(runtime.CUDARuntimeError, match="cudaErrorIllegalAddress"):
            call()
    gpu.mend_gpus()


def test_a_fault_in_a_child_process_fails_the_test_that_started_it(tmp_path):
    (tmp_path / "test_it.py").write_text("""if True:
        import subprocess, sys

        def test_it():
            program = "import ctypes; ctypes.CDLL('libcudart.so.13').cudaFree(ctypes.c_void_p(8))"
            subprocess.run([sys.executable, "-c", program], check=True)
    """)
    inner = ["pytest", "-p", "tests.gpu_sim.conftest", "-o", "pythonpath=.", "-c", "pyproject.toml", tmp_path]
    result = subprocess.run(
        [sys.executable, "-m", "tests.gpu_sim.run", *inner], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "faults on the GPU: {'cudaFree of an address that is not allocated': 1}" in result.stdout
