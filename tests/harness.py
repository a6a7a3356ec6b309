"""A real server process for tests."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from narrowcast.cli.launch import LocalServer
from narrowcast_client import Client
from tests.programs import wait_until


class Server(LocalServer):
    """`with Server("--max-queue", 4, store=path) as server:`; without `store`, it gets an empty one."""

    def __init__(self, *arguments, store=None, env=None, ready=True, prefix=(), **client_options):
        self._scratch = tempfile.TemporaryDirectory(prefix="narrowcast-test-")
        self.folder = Path(self._scratch.name)
        self.store = store or self.folder / "store"
        super().__init__(
            ["--store", str(self.store), "--device", "cpu", *map(str, arguments)],
            self.folder / "log",
            os.environ | (env or {}),
            prefix,
        )
        self.grpc, self.http = self.addresses["grpc"], self.addresses.get("http")
        self.metrics = self.addresses["metrics"].replace("0.0.0.0", "127.0.0.1")
        self.client = Client(self.grpc.replace("0.0.0.0", "127.0.0.1"), **client_options)
        if ready:
            try:
                self.wait_until_ready()
            except BaseException:
                self.stop()
                raise

    def __exit__(self, *_):
        self.client.close()
        self.stop()
        self._scratch.cleanup()

    def upload(self, name, model, **options):
        """Uploads an onnx.ModelProto."""
        with tempfile.NamedTemporaryFile(suffix=".onnx", dir=self.folder) as file:
            file.write(model.SerializeToString())
            file.flush()
            return self.client.upload(name, file.name, **options)

    def scrape(self):
        with urllib.request.urlopen(f"http://{self.metrics}/metrics", timeout=30) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the series narrowcast_NAME that have these labels."""
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return sum(
            sample.value
            for sample in self.scrape()
            if sample.name == f"narrowcast_{name}" and wanted <= sample.labels.items()
        )

    def stored(self):
        """The store's files, by relative path. Unlike rglob, os.walk forgives a folder that vanishes."""
        return {
            str(Path(folder, name).relative_to(self.store))
            for folder, _, names in os.walk(self.store)
            for name in names
        }

    def children(self, word):
        """The ids of the server's child processes with that in their command line."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                ours = int(stat.read_text().rpartition(")")[2].split()[1]) == self.process.pid
                if ours and word.encode() in stat.with_name("cmdline").read_bytes():
                    found.append(int(stat.parent.name))
        return found

    def jobs(self):
        return self.children("narrowcast.registry.job")

    def workers(self):
        return self.children("narrowcast.workers.host")

    def signal_job(self, number):
        """Waits for a conversion process, signals it and returns its id."""
        os.kill(job := wait_until(self.jobs)[0], number)
        return job

    def resident_bytes(self, field="VmRSS"):
        """Of the server and its workers."""
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in (self.process.pid, *self.workers()))
        return sum(int(re.search(rf"{field}:\s+(\d+)", status)[1]) << 10 for status in statuses)

    def thread_seconds(self):
        """The CPU time of each living thread of the server and its workers, by its id."""
        found = {}
        for pid in (self.process.pid, *self.workers()):
            for task in Path(f"/proc/{pid}/task").iterdir():
                with contextlib.suppress(OSError):
                    found[task.name] = int((task / "schedstat").read_text().split()[0]) / 1e9
        return found

    def run(self, *arguments, **options):
        """Runs a command against this server."""
        return narrowcast(*arguments, "--server", self.grpc, **options)


def narrowcast(*arguments, env=None, cwd=None):
    command = [sys.executable, "-m", "narrowcast", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=240, env=os.environ | (env or {}), cwd=cwd
    )
