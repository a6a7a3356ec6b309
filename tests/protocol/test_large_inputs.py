"""A large input is copied once, into memory that the device can pin, whichever way it comes."""

import os
import re
import uuid
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest

from narrowcast.memory import HUGE_PAGE
from tests.engines.helpers import install
from tests.harness import Server
from tests.networks import network, normal
from tests.protocol.support import Triton
from tests.wire import INFER, Wire, output, request

FLAG = np.array([7], np.uint8)


@pytest.fixture(scope="module")
def lending(tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("plugin"), Path(__file__).parent
    install(folder, "pinning", {"pinning": "tests.protocol.pinning_device:Pinning"})
    folders = [os.environ.get("PYTHONPATH"), folder, here / "counting", here.parents[1]]
    path = os.pathsep.join(map(str, filter(None, folders)))
    with Server("--device", "pinning", "--shared-memory", env={"PYTHONPATH": path}) as server:
        text = "(uint8[m] flag, float[n] x) => (float[n] y, uint8[m] z) { y = Neg(x) z = Identity(flag) }"
        server.upload("m", network(text))
        yield server


def last_run(server):
    """How many blocks were filled for it, and which inputs the device found in one."""
    *_, before, pinned, _ = re.split(r"pinned: (.*)", server.output())
    return f"lent {before.count('filled a block')} for {pinned}"


@pytest.mark.parametrize("count", [20_001, 1_500_003])
def test_over_grpc(lending, count):
    x = normal(count)
    with Wire(lending.grpc) as wire:
        for send in (
            lambda: lending.client.infer("m", [FLAG, x])["y"],
            lambda: next(lending.client.infer_many("m", [[FLAG, x]]))["y"],
            lambda: output(wire.infer(request("m", {"flag": FLAG, "x": x}))),
            lambda: output(
                wire.infer(request("m", {"flag": FLAG, "x": x}), compression=grpc.Compression.Gzip)
            ),
        ):
            np.testing.assert_array_equal(send(), -x)
            assert last_run(lending) == "lent 1 for ['x']"


def test_an_input_that_lies_unaligned_in_its_message_is_moved(lending):
    x = normal(50_000)
    np.testing.assert_array_equal(lending.client.infer("m", {"x": x, "flag": FLAG})["y"], -x)
    assert last_run(lending) == "lent 2 for ['x']"


def test_an_input_does_not_keep_a_much_larger_message_alive(lending):
    x, unknown_field = normal(20_000), b"\x7a\x80\x80\x40" + bytes(1 << 20)
    data = unknown_field + request("m", {"flag": FLAG, "x": x}).SerializeToString()
    with Wire(lending.grpc) as wire:
        assert (-x).tobytes() in wire.channel.unary_unary(INFER)(data)
    assert last_run(lending) == "lent 2 for ['x']"


def test_messages_of_any_size_arrive_whole(lending):
    """A frame's last bytes may come in a slice of their own, and small slices are laid out differently."""
    x = normal(70_000)
    for size in [*range(1, 40), *range(16_000, 16_500, 7)]:
        flag = np.random.default_rng(size).integers(0, 256, size, np.uint8)
        outputs = lending.client.infer("m", [flag, x[: 16_384 * (1 + size % 4)]])
        assert outputs["z"].tobytes() == flag.tobytes()
        assert outputs["y"].tobytes() == (-x[: 16_384 * (1 + size % 4)]).tobytes()


def test_over_http(lending):
    x = normal(300_001)
    with closing(Triton(lending, "http")) as triton:
        result = triton.infer("m", [triton.input("flag", FLAG), triton.input("x", x)])
    np.testing.assert_array_equal(result.as_numpy("y"), -x)
    assert last_run(lending) == "lent 1 for ['x']"


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_in_shared_memory(lending, transport):
    path, size = Path("/dev/shm", f"narrowcast-test-{uuid.uuid4().hex}"), 2 * HUGE_PAGE + 4000
    with closing(Triton(lending, transport)) as triton, path.open("w+b", buffering=0) as file:
        try:
            file.truncate(size)
            triton.register_system_shared_memory(transport, path.name, size)
        finally:
            path.unlink()
        inputs = [triton.input("flag", FLAG), triton.module.InferInput("x", [size // 4], "FP32")]
        inputs[1].set_shared_memory(transport, size)
        os.pwrite(file.fileno(), b"\0", 0)
        assert not triton.infer("m", inputs).as_numpy("y").any()
        assert os.fstat(file.fileno()).st_blocks * 512 <= HUGE_PAGE, "reading filled the holes"
        for seed in range(3):  # its pages are replaced by huge ones meanwhile
            os.pwrite(file.fileno(), x := normal(size // 4, seed=seed), 0)
            np.testing.assert_array_equal(triton.infer("m", inputs).as_numpy("y"), -x)
            assert last_run(lending) == "lent 1 for ['x']"
        file.truncate(HUGE_PAGE // 2)
        with triton.fails("INVALID_ARGUMENT", "has shrunk"):
            triton.infer("m", inputs)
