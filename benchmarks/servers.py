"""Starts narrowcast and its peers on loopback, each pinned to the server's core."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rig import CACHE, PINNED, WORK
from narrowcast.cli.launch import LocalServer
from narrowcast_client import Client
from narrowcast_client.codec import datatype_of

US, TRITON, KSERVE, MLSERVER = "narrowcast", "Triton", "KServe", "MLServer"
FP32, BF16, AUTO, LOOSE = (f"{US} {variant}" for variant in ("fp32", "bf16", "auto 0.02", "auto 0.05"))
BATCHING = " batching"  # after a peer's name
STORES = WORK / "stores"
SOURCES = Path(__file__).parent / "peers"
VENVS = CACHE / "peers"
MESSAGE_BYTES = 256 << 20


@dataclass(frozen=True)
class Endpoint:
    grpc: str
    http: str
    model: str


class Narrowcast(LocalServer):
    """With its defaults. A store that is named is kept, and with it the conversions."""

    def __init__(self, store, *arguments):
        super().__init__(
            ["--store", str(STORES / store), "--device", "cpu", *arguments],
            WORK / "narrowcast.log",
            prefix=PINNED,
        )
        self.client = Client(self.addresses["grpc"])

    @classmethod
    def empty(cls):
        shutil.rmtree(STORES / "empty", ignore_errors=True)
        return cls("empty")

    def __enter__(self):
        try:
            self.wait_until_ready(600)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        self.client.close()
        return super().stop()

    def upload(self, work, precision="fp32", name=None, **recipe):
        name = name or work.name
        self.client.upload(name, work.path, precision, work.samples, **recipe)
        return Endpoint(self.addresses["grpc"], self.addresses.get("http"), name)


@contextmanager
def peers(bench, works, batched=(), names=(TRITON, KSERVE, MLSERVER), batching=(TRITON,)):
    """Yields {model: {peer: Endpoint}}. Peers in `batching` also serve the `batched` with batching on."""
    endpoints = {work.name: {} for work in works}
    with ExitStack() as stack:
        started = []
        for peer in () if bench.alone else names:
            models = [(work.name, work, False) for work in works]
            models += [(f"{work.name}-batching", work, True) for work in batched if peer in batching]
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=WORK)))
            grpc, http = _free_ports()
            command, environment = _SETUPS[peer](folder, models, grpc, http)
            process = stack.enter_context(_running(peer, command, environment, folder))
            for name, work, batches in models:
                endpoint = Endpoint(f"127.0.0.1:{grpc}", f"127.0.0.1:{http}", name)
                endpoints[work.name][peer + BATCHING * batches] = endpoint
                started.append((peer, process, endpoint))
        for peer, process, endpoint in started:
            _wait_until_ready(peer, process, endpoint)
        yield endpoints


def suited(endpoints, in_flight):
    """Batching only slows a lone request, so it is not timed there."""
    return {name: at for name, at in endpoints.items() if in_flight > 1 or not name.endswith(BATCHING)}


def _triton(folder, models, grpc, http):
    packages = VENVS / f"triton/lib/python{sysconfig.get_python_version()}/site-packages"
    bundle = packages / "pytriton" / "tritonserver"
    stub = bundle / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    shutil.copy(stub, shutil.copytree(bundle / "backends", folder / "backends") / "python")
    for name, work, batches in models:
        (model := folder / "models" / name / "1").mkdir(parents=True)
        shutil.copy(SOURCES / "triton_model.py", model / "model.py")
        lines = ['backend: "python"', f'parameters {{key: "path" value {{string_value: "{work.path}"}}}}']
        lines += ["instance_group {kind: KIND_CPU}", "max_batch_size: 32 dynamic_batching {}" * batches]
        for side, tensors in (("input", work.feeds[0]), ("output", work.expected[0])):
            for tensor, array in tensors.items():
                kind = datatype_of(array.dtype).replace("BYTES", "STRING")
                dims = [-1] * (array.ndim - batches)
                lines.append(f'{side} {{name: "{tensor}" data_type: TYPE_{kind} dims: {dims}}}')
        (model.parent / "config.pbtxt").write_text("\n".join(lines))
    options = {
        "model-repository": folder / "models",
        "backend-directory": folder / "backends",
        "grpc-address": "127.0.0.1",
        "http-address": "127.0.0.1",
        "grpc-port": grpc,
        "http-port": http,
        "allow-metrics": "false",
        "exit-timeout-secs": 0,
    }
    command = [bundle / "bin" / "tritonserver", *(f"--{key}={value}" for key, value in options.items())]
    return [*command, "--disable-auto-complete-config"], {
        "PYTHONHOME": sys.base_prefix,
        "VENV_PACKAGES": str(packages),
        "PEER_SOURCES": str(SOURCES),
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}",
    }


def _kserve(folder, models, grpc, http):
    command = [
        VENVS / "kserve/bin/python",
        SOURCES / "kserve_server.py",
        "--grpc_port",
        grpc,
        "--http_port",
        http,
    ]
    command += [f"--grpc_max_{way}_message_length={MESSAGE_BYTES}" for way in ("send", "receive")]
    return command, {"MODELS": json.dumps({name: str(work.path) for name, work, _ in models})}


def _mlserver(folder, models, grpc, http):
    settings = {"host": "127.0.0.1", "grpc_port": grpc, "http_port": http, "metrics_endpoint": None}
    settings |= {"parallel_workers": 0, "debug": False, "gzip_enabled": False}
    (folder / "settings.json").write_text(json.dumps(settings | {"grpc_max_message_length": MESSAGE_BYTES}))
    for name, work, batches in models:
        model = {
            "name": name,
            "implementation": "mlserver_model.Model",
            "parameters": {"uri": str(work.path)},
        }
        if batches:
            model |= {"max_batch_size": 32, "max_batch_time": 0.002}
        (folder / name).mkdir()
        (folder / name / "model-settings.json").write_text(json.dumps(model))
    return [VENVS / "mlserver/bin/mlserver", "start", folder], {"PYTHONPATH": str(SOURCES)}


_SETUPS = {TRITON: _triton, KSERVE: _kserve, MLSERVER: _mlserver}


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


@contextmanager
def _running(peer, command, environment, folder):
    with (WORK / f"{peer}.log").open("wb") as log:
        process = subprocess.Popen(
            [*PINNED, *map(str, command)],
            stdout=log,
            stderr=log,
            cwd=folder,
            env=os.environ | environment,
            process_group=0,
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_until_ready(peer, process, endpoint):
    deadline = time.monotonic() + 300
    while process.poll() is None and time.monotonic() < deadline:
        with Client(endpoint.grpc, timeout=5) as client:  # a new one each time, or it backs off
            if client.ready(endpoint.model):
                return
        time.sleep(0.2)
    raise RuntimeError(f"{peer} did not start; see {WORK / peer}.log")
