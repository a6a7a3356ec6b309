"""Runs a real server in a child process, on free loopback ports."""

import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from narrowcast.errors import Unavailable


class LocalServer:
    """`log` receives the server's output. Later `arguments` override the free ports."""

    def __init__(
        self,
        arguments: Sequence[str],
        log: Path,
        environment: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        self._log = log
        ports = ("--grpc-port", "0", "--http-port", "0", "--metrics-port", "0")
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-P", "-m", "narrowcast", "serve", *ports, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
            )
        try:
            line = self.wait_for(r"listening: ([^\"\n]+)[\"\n]")[1]
        except BaseException:
            self.stop()
            raise
        self.addresses: dict[str, str] = dict(pair.split("=") for pair in line.split())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_for(self, pattern: str, timeout: float = 120) -> re.Match[str]:
        """Until the output holds the pattern."""
        deadline = time.monotonic() + timeout
        while True:
            ended = self.process.poll() is not None or time.monotonic() > deadline
            if match := re.search(pattern, self.output()):
                return match
            if ended:
                raise Unavailable(f"the server never printed {pattern!r}; its output was:\n{self.output()}")
            time.sleep(0.01)

    def wait_until_ready(self, timeout: float = 120) -> None:
        self.wait_for(r'(INFO |"message": ")ready["\n]', timeout)

    def stop(self) -> int:
        self.process.terminate()
        try:
            return self.process.wait(40)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()
