"""System shared memory, over both transports."""

import os
import uuid
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import shared_memory

from narrowcast_client import codec
from tests.protocol.support import Triton, X, extremes


@pytest.fixture
def memory(triton):
    """256 bytes, of which the last 192 are registered as "r" and start with X."""
    path = Path("/dev/shm", f"narrowcast-test-{uuid.uuid4().hex}")
    path.write_bytes((bytes(64) + X.tobytes()).ljust(256, b"\xff"))
    try:
        triton.register_system_shared_memory("r", f"/{path.name}", 192, 64)
        yield path
    finally:
        path.unlink(missing_ok=True)
        triton.unregister_system_shared_memory()


def call(triton, source=(32, 0), target=(32, 32), region="r"):
    """Each place is a size and an offset."""
    x, y = triton.module.InferInput("x", [2, 4], "FP32"), triton.output("y")
    x.set_shared_memory(region, *source)
    y.set_shared_memory(region, *target)
    return triton.infer("double", [x], outputs=[y])


def test_with_the_stock_helpers(triton):
    key = f"/narrowcast-test-{uuid.uuid4().hex}"
    handle = shared_memory.create_shared_memory_region("stock", key, 64)
    try:
        shared_memory.set_shared_memory_region(handle, [X])
        triton.register_system_shared_memory("stock", key, 64)
        assert key in str(triton.get_system_shared_memory_status("stock"))
        call(triton, region="stock")
        assert (
            shared_memory.get_contents_as_numpy(handle, np.float32, [2, 4], 32).tolist() == (2 * X).tolist()
        )
        triton.unregister_system_shared_memory("stock")
        assert key not in str(triton.get_system_shared_memory_status())
        with triton.fails("NOT_FOUND", "'stock'"):
            call(triton, region="stock")
    finally:
        shared_memory.destroy_shared_memory_region(handle)
    assert "system_shared_memory" in triton.ask("get_server_metadata")["extensions"]


def test_only_the_outputs_own_bytes_are_written(triton, memory):
    call(triton, target=(100, 33))
    assert memory.read_bytes() == (bytes(64) + X.tobytes() + b"\xff" + (2 * X).tobytes()).ljust(256, b"\xff")


def test_shared_and_carried_tensors_mix(triton, memory):
    sent = extremes()
    inputs = {name: triton.input(name, array) for name, array in sent.items()}
    inputs["FP32"].set_shared_memory("r", 28)
    outputs = [triton.output(name) for name in ("BYTES_out", "FP32_out")]
    outputs[0].set_shared_memory("r", 64, 64)
    result = triton.infer("echo", list(inputs.values()), outputs=outputs)
    np.testing.assert_array_equal(result.as_numpy("FP32_out"), X.ravel()[:7])
    assert memory.read_bytes()[128:].startswith(codec.encode(sent["BYTES"]))


def test_offsets_and_sizes_are_checked(triton, memory):
    before = memory.read_bytes()
    for places, words in [
        ({"source": (32, 161)}, "'x' would end at byte 193"),
        ({"source": (32, 2**63 - 1)}, "'x' would end"),
        ({"source": (32, -32)}, "shared_memory_offset"),
        ({"source": (31, 0)}, "'x' has 31 bytes"),
        ({"target": (32, 161)}, "'y' would end at byte 193"),
        ({"target": (31, 32)}, "'y' has 32 bytes"),
    ]:
        with triton.fails("INVALID_ARGUMENT", words):
            call(triton, **places)
    assert memory.read_bytes() == before
    for name, size, offset, words in [
        ("r", 1, 0, "already"),
        ("s", 257, 0, "has 256"),
        ("s", 2, 2**64 - 1, "has 256"),
    ]:
        with triton.fails("INVALID_ARGUMENT", words):
            triton.register_system_shared_memory(name, memory.name, size, offset)


def test_a_key_names_shared_memory_and_no_other_file(triton, memory, tmp_path):
    (other := tmp_path / "other").write_bytes(bytes(64))
    memory.unlink()
    memory.symlink_to(other)
    for key in (f"../..{other}", str(other), memory.name, "..", "missing-" + memory.name):
        with triton.fails("INVALID_ARGUMENT", "shared memory"):
            triton.register_system_shared_memory("s", key, 8)


def test_a_region_that_shrinks_or_vanishes_does_no_harm(triton, memory):
    for size, tensor in [(100, "y"), (70, "x"), (0, "x")]:
        os.truncate(memory, size)
        with triton.fails("INVALID_ARGUMENT", f"has shrunk, and no longer holds '{tensor}'"):
            call(triton)
        assert memory.stat().st_size == size
    memory.write_bytes(bytes(64) + X.tobytes() + bytes(160))
    with memory.open("rb") as still_open:
        memory.unlink()
        call(triton)
        assert still_open.read()[96:128] == (2 * X).tobytes()


def test_a_huge_region_is_not_copied(triton, memory):
    os.truncate(memory, 1 << 40)  # sparse
    triton.register_system_shared_memory("huge", memory.name, 1 << 40)
    with pytest.raises(Exception, match="--max-queue-size"):
        call(triton, source=(1 << 40, 0), region="huge")


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_it_is_off_by_default_even_for_a_local_caller(server, transport):
    with closing(Triton(server, transport)) as triton:
        assert "system_shared_memory" not in triton.ask("get_server_metadata")["extensions"]
        for attempt in (lambda: triton.register_system_shared_memory("r", "/any", 8), lambda: call(triton)):
            with triton.fails("UNIMPLEMENTED", "--shared-memory"):
                attempt()
