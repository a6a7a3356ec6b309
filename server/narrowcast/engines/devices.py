"""Finds a device by name, and decides whether a model can run on it."""

from typing import TYPE_CHECKING

from narrowcast.engines.base import Device
from narrowcast.engines.cpu import CpuDevice
from narrowcast.errors import InvalidInput

if TYPE_CHECKING:
    import onnx_ir as ir


def open_device(
    name: str, *, offline: bool = False, threads: int | None = None, gpu_memory: int | None = None
) -> Device:
    if name in ("cpu", "auto"):
        return CpuDevice(threads)
    raise InvalidInput(f"unknown device {name!r}")


def place(model: "ir.Model", device: Device) -> tuple[Device, str]:
    return device, ""
