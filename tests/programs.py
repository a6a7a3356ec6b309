"""Outside programs that some tests run. `make programs` installs them."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

INSTALLED = Path(__file__).parent.parent / ".cache" / "programs" / "bin"


def program(name):
    """The program's path. Without it the test is skipped, or fails where CI is set."""
    path = shutil.which(name, path=INSTALLED) or shutil.which(name)
    if path is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{name} is not installed: run `make programs`")
    return path


def free_port():
    """For programs that cannot pick a port and report it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


@contextmanager
def running(command, port, log, env=None):
    """Runs a server until the block ends, which starts once its loopback port accepts connections."""

    def listening():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with log.open("a") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env={**os.environ, **(env or {})}
        )
    try:
        wait_until(listening)
        yield process
    finally:
        process.kill()
        process.wait()
