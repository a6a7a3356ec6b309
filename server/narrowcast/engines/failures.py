"""Turns what a runtime raises into an error that a user can act on."""

import re

from narrowcast.errors import DeviceLost, Exhausted, InvalidInput, NarrowcastError, Refused
from narrowcast.tensors import Tensors

_OUT_OF_MEMORY = re.compile(
    r"bad_alloc|bad allocation|failed to allocate|out of memory|ALLOC(ATION)?_FAILED"
    r"|Available memory of \d+ is smaller|cudaErrorMemoryAllocation",
    re.IGNORECASE,
)
# CUDA errors that poison the context: uncorrectable ECC, illegal address, launch timeout, device-side
# assert, stack error, illegal instruction, misaligned address, address space, program counter, launch
# failure. onnxruntime prints their numbers, and CuPy their names.
_STICKY = re.compile(
    r"CUDA failure (214|700|702|710|71[4-9])\b"
    r"|cudaError(ECCUncorrectable|IllegalAddress|LaunchTimeout|Assert|HardwareStackError|IllegalInstruction"
    r"|MisalignedAddress|InvalidAddressSpace|InvalidPc|LaunchFailure)"
)
_SOURCE_FILE = r"[\w./\\+-]+\.(?:cc|cpp|cu|h|hpp)"
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Load model from \S+ failed:"
    r"|Non-zero status code returned "
    r"|Status Message: "
    r"|While validating node '.*?' with friendly_name"
    rf"|Exception from {_SOURCE_FILE}:\d+:"
    rf"|Check '.*?' failed at {_SOURCE_FILE}:\d+:"
    rf"|file={_SOURCE_FILE} ; line=\d+ ;"
    # A place in the runtime's source, and the C++ signature that may follow it.
    rf"|{_SOURCE_FILE}:\d+:?(?: (?:[\w:<>,*& ]*?::[\w:<>,~ ]+\((?:[^()]|\([^()]*\))*\))(?: const)?"
    r"(?: \[with .*?\])?)?"
)
_LONGEST_CAUSE = 600


def cause_of(error: BaseException) -> str:
    """The runtime's message on one line, without its source paths."""
    text = " ".join(_NOISE.sub(" ", str(error)[: 8 * _LONGEST_CAUSE]).split())
    return text[:_LONGEST_CAUSE] or type(error).__name__


def run_failure(error: Exception, feeds: Tensors) -> NarrowcastError:
    """A graph has run before it serves, so unless the device failed, the feeds are at fault."""
    shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in feeds.items())
    return device_failure(error) or InvalidInput(f"the model cannot run on {shapes}: {cause_of(error)}")


def load_failure(error: Exception, engine: str) -> NarrowcastError:
    return device_failure(error) or Refused(f"{engine} cannot load the model: {cause_of(error)}")


def device_failure(error: Exception) -> NarrowcastError | None:
    if isinstance(error, NarrowcastError):
        return error
    if _STICKY.search(str(error)):
        return DeviceLost(f"the GPU has failed: {cause_of(error)}")
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return Exhausted(f"out of memory: {cause_of(error)}")
    return None
