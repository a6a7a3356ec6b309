import pytest

import narrowcast  # noqa: F401 (turns the runtimes' telemetry off before any test imports them)
from tests.harness import Server


@pytest.fixture(scope="session")
def server():
    """One server with default settings. Tests that share it give their models names of their own."""
    with Server() as running:
        yield running
