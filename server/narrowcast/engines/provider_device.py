"""An onnxruntime plug-in provider library as a device: `ort:LIBRARY[?OPTION=VALUE&...]`."""

import importlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import onnxruntime

from narrowcast.engines.base import Device, Execution, Graph, Predictor
from narrowcast.engines.cores import cpu_name, usable_cores
from narrowcast.engines.cpu import CpuDevice
from narrowcast.engines.ort import SessionPredictor, cpu_nodes, open_session, runtime_version, session_options
from narrowcast.errors import Refused


class ProviderDevice(Device):
    """LIBRARY is a file, or a Python module with `get_library_path()`. The option `device` picks among the
    provider's devices by number, and the others are the provider's own.
    """

    partitions = True

    def __init__(self, name: str, threads: int | None = None) -> None:
        self.name = name
        self._threads = threads or usable_cores()
        library, _, query = name.partition(":")[2].partition("?")
        self._options = dict(parse_qsl(query))
        self._path = Path(
            library if "/" in library or library.endswith(".so") else _path_in(library)
        ).resolve()
        devices = _register(self._path)
        number = self._options.pop("device", "0")
        if not devices:
            raise Refused(f"{self._path.name} loads, but finds no hardware of its own on this machine")
        if not number.isdecimal() or int(number) >= len(devices):
            raise Refused(f"{self._path.name} offers {len(devices)} devices here, so not device {number}")
        self._device = devices[int(number)]

    def supports(self, op: str, dtype: str, opset: int) -> bool:
        return True  # a provider does not list its kernels: it takes what it can of each graph

    def engines(self, precision: str) -> Sequence[str]:
        if precision == "tf32":
            raise Refused(f"tf32 needs the device cuda, and the device is {self.name}")
        return (self._device.ep_name,)

    def load(self, graph: Graph) -> Predictor:
        options = session_options(graph.plan, self._threads)
        options.add_provider_for_devices([self._device], self._options)
        session = open_session(graph, options, providers=None)
        # What the provider compiles is opaque, but on a CPU it has only the instructions of that CPU.
        on_cpu = self._device.device.type == onnxruntime.OrtHardwareDeviceType.CPU
        widened = graph.plan.precision == "fp32" or (on_cpu and not CpuDevice().native(graph.plan.precision))
        execution = Execution(widened=widened, cpu_nodes=cpu_nodes(session))
        return SessionPredictor(session, lambda: execution)

    def fingerprint(self) -> str:
        hardware = self._device.device
        provider = f"{self._device.ep_name} {sorted(self._device.ep_metadata.items())} {self._options}"
        where = f"{hardware.vendor} {hardware.device_id} with {cpu_name()}"
        return f"{provider} ({self._path.stat().st_size} bytes) on {where}; {runtime_version()}"


def _path_in(module: str) -> str:
    return str(importlib.import_module(module).get_library_path())


@cache
def _register(path: Path) -> list[Any]:
    known = {device.ep_name for device in onnxruntime.get_ep_devices()}
    onnxruntime.register_execution_provider_library(path.stem, str(path))
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name not in known]
