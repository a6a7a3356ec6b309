from contextlib import closing

import pytest

from tests.harness import Server
from tests.networks import scaled, slow
from tests.protocol.support import Triton, echo


@pytest.fixture(scope="session")
def served():
    """A server with shared memory and small limits. `double` gives y = 2x."""
    with Server("--shared-memory", "--max-message-size", 8 << 20, "--max-queue-size", 24 << 20) as server:
        for name, model in {"double": scaled(2), "echo": echo(), "slow": slow()}.items():
            server.upload(name, model)
        yield server


@pytest.fixture(params=["grpc", "http"])
def triton(request, served):
    with closing(Triton(served, request.param)) as client:
        yield client
