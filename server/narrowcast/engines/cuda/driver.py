"""Finds the GPUs, or says what is missing. Without a driver, that takes one failed dlopen."""

import contextlib
import ctypes
import importlib
import io
from collections.abc import Iterator
from typing import NamedTuple

from narrowcast.engines.failures import device_failure
from narrowcast.errors import DeviceLost, Exhausted, InvalidInput, Refused

PROVIDER = "CUDAExecutionProvider"
_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
_INSTALL = 'install them with: pip install ".[cuda]"'


class Gpu(NamedTuple):
    place: int  # among those that CUDA_VISIBLE_DEVICES leaves
    name: str
    generation: int  # the major compute capability: 8 brought bf16 and TF32
    bus: str  # the PCI address, by which NVML knows it


def find_gpus() -> list[Gpu]:
    """Also loads the libraries that onnxruntime needs. Raises Refused with the cause."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Refused("no NVIDIA driver is installed (libcuda.so.1 cannot be loaded)") from None

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            text = ctypes.c_char_p()
            driver.cuGetErrorString(status, ctypes.byref(text))
            cause = (text.value or b"no description").decode()
            raise Refused(f"the NVIDIA driver failed in {function} with error {status}: {cause}")

    def number(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        call(function, ctypes.byref(result), *arguments)
        return result.value

    def words(function: str, handle: int) -> str:
        result = ctypes.create_string_buffer(256)
        call(function, result, len(result), handle)
        return result.value.decode()

    call("cuInit", 0)
    handles = [number("cuDeviceGet", place) for place in range(number("cuDeviceGetCount"))]
    if not handles:
        raise Refused("the NVIDIA driver sees no GPU")
    _load_libraries(driver_cuda=number("cuDriverGetVersion") // 1000)
    return [
        Gpu(
            place,
            words("cuDeviceGetName", handle),
            number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, handle),
            words("cuDeviceGetPCIBusId", handle),
        )
        for place, handle in enumerate(handles)
    ]


def _load_libraries(driver_cuda: int) -> None:
    import onnxruntime

    from narrowcast.engines.ort import FATAL_ONLY

    if PROVIDER not in onnxruntime.get_available_providers():
        raise Refused("this build of onnxruntime has no CUDA provider; it takes onnxruntime-gpu")
    needed = int(onnxruntime.cuda_version.split(".")[0])
    if driver_cuda < needed:
        raise Refused(f"the NVIDIA driver supports CUDA {driver_cuda}, and onnxruntime needs CUDA {needed}")
    onnxruntime.set_default_logger_severity(FATAL_ONLY)  # the provider logs outside its sessions too
    with contextlib.redirect_stdout(io.StringIO()):  # it prints what it cannot load, and carries on
        onnxruntime.preload_dlls()
    libraries = [f"libcudart.so.{needed}", f"libcublas.so.{needed}", "libcurand.so.10", "libcudnn.so.9"]
    if missing := [name for name in libraries if not _loads(name)]:
        raise Refused(f"CUDA libraries are missing ({', '.join(missing)}); {_INSTALL}")


def trial_model() -> bytes:
    """One kernel, from `x` to `y`."""
    import onnx

    text = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
    return onnx.parser.parse_model(text).SerializeToString()


@contextlib.contextmanager
def blaming_a_dead_gpu(place: int) -> Iterator[None]:
    """cuBLAS and cuDNN report an error that has poisoned the context as a failure of their own."""
    try:
        yield
    except (InvalidInput, Refused, Exhausted):
        import onnxruntime

        cudart = ctypes.CDLL(f"libcudart.so.{onnxruntime.cuda_version.split('.')[0]}")
        cudart.cudaGetErrorName.restype = ctypes.c_char_p
        status = cudart.cudaSetDevice(place) or cudart.cudaStreamSynchronize(None)
        failure = device_failure(RuntimeError(cudart.cudaGetErrorName(status).decode()))
        if isinstance(failure, DeviceLost):
            raise failure from None
        raise


def tensorrt_version() -> int | None:
    """None unless TensorRT 10, the one that onnxruntime is linked with, is installed."""
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorrt_libs")  # the pip package loads its libraries on import
    if not (_loads("libnvinfer.so.10") and _loads("libnvonnxparser.so.10")):
        return None
    return int(ctypes.CDLL("libnvinfer.so.10").getInferLibVersion())


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
