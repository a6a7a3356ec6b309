"""Finds a device by name, and decides whether a model can run on it."""

import re
from functools import cache
from typing import TYPE_CHECKING

from narrowcast.engines import plugins
from narrowcast.engines.base import Device
from narrowcast.engines.cpu import CpuDevice
from narrowcast.engines.cuda.driver import Gpu, find_gpus
from narrowcast.engines.failures import load_failure
from narrowcast.errors import InvalidInput, NarrowcastError, Refused

if TYPE_CHECKING:
    import onnx_ir as ir


def open_device(
    name: str, *, offline: bool = False, threads: int | None = None, gpu_memory: int | None = None
) -> Device:
    """Raises with the cause rather than take another device. `gpu_memory` is in bytes, for each GPU.

    When `offline`, a CUDA device that cannot be used comes back with `present` false.
    """
    if name == "cpu":
        return CpuDevice(threads)
    if name == "auto":
        return _best_device(threads, gpu_memory)
    if re.fullmatch(r"cuda(:\d+)?", name):
        try:
            return _open_cuda(name, gpu_memory)
        except NarrowcastError as error:
            if not offline:
                raise Refused(f"the device {name} cannot be used: {error}") from None
            return _cuda_device(name, [], None)
    if name.startswith("ort:"):
        from narrowcast.engines.provider_device import ProviderDevice

        return plugins.open_plugin(name, lambda: ProviderDevice(name, threads))
    known = plugins.installed()
    if name not in known:
        names = ", ".join(["auto", "cpu", "cuda", "cuda:N", "ort:LIBRARY", *sorted(known)])
        raise InvalidInput(f"unknown device {name!r}; the devices are {names}")
    return plugins.open_plugin(name, lambda: known[name].load()())


def place(model: "ir.Model", device: Device) -> tuple[Device, str]:
    """The device itself, or the CPU and the reason if the device lacks one of the model's ops."""
    if device.partitions:
        return device, ""
    from narrowcast.graph.facts import Facts
    from narrowcast.graph.walk import inlined, op_name

    facts = Facts(inlined(model))
    lacking = set()
    for node in facts.model.graph.all_nodes():
        # The first operand types a kernel, except where it is a condition.
        operands = node.inputs[1:] if node.op_type == "Where" else node.inputs
        dtype = facts.dtype(next(value for value in (*operands, *node.outputs) if value is not None))
        kind = (dtype.name if dtype else "float").lower()
        opset = facts.model.opset_imports.get(node.domain, 1)
        if node.op_type != "Constant" and not device.supports(op_name(node), kind, opset):
            lacking.add(f"{op_name(node)} on {kind}")
    if not lacking:
        return device, ""
    return (
        CpuDevice(),
        f"runs on the CPU, because {device.name} has no kernel for {', '.join(sorted(lacking))}",
    )


def _best_device(threads: int | None, gpu_memory: int | None) -> Device:
    try:
        return _open_cuda("cuda", gpu_memory)
    except NarrowcastError as error:
        device = CpuDevice(threads)
        device.reason = str(error)
        return device


@cache  # a cap can be registered only once in a process
def _open_cuda(name: str, memory: int | None) -> Device:
    gpus = find_gpus()
    if number := name.partition(":")[2]:
        if int(number) >= len(gpus):
            raise Refused(f"the visible GPUs are numbered 0 to {len(gpus) - 1}")
        gpus = [gpus[int(number)]]
    try:
        return _cuda_device(name, gpus, memory)
    except Exception as error:
        raise load_failure(error, "CUDA") from None


def _cuda_device(name: str, gpus: list[Gpu], memory: int | None) -> Device:
    from narrowcast.engines.cuda.device import CudaDevice  # it loads onnxruntime

    device = CudaDevice(name, gpus, memory)
    if gpus:
        device.prove()
        device.reason = "found " + ", ".join(gpu.name for gpu in gpus)
    return device
