"""Bare CUDA calls and sessions, for tests that go below narrowcast's device."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import onnxruntime
from cuda.bindings import runtime as cudart
from cupy.cuda import runtime

GLOBAL = runtime.streamCaptureModeGlobal
THREAD_LOCAL = runtime.streamCaptureModeThreadLocal
RELAXED = runtime.streamCaptureModeRelaxed


def new_stream():
    return cupy.cuda.Stream(non_blocking=True)


def pinned(size, value=0):
    array = np.frombuffer(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0), np.uint8, size)
    array[:] = value
    return array


def address(memory):
    return memory.ctypes.data if isinstance(memory, np.ndarray) else memory.ptr


def copy(target, source, size, stream):
    runtime.memcpyAsync(address(target), address(source), size, runtime.memcpyDefault, stream.ptr)


def launch(stream, memory):
    """Launches `touch(float*)` through the driver, and returns its status."""
    driver, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuModuleGetFunction(ctypes.byref(kernel), None, b"_Z5touchPf")
    operand = ctypes.c_void_p(address(memory))
    arguments = ctypes.byref(ctypes.pointer(operand))
    return driver.cuLaunchKernel(kernel, *[1] * 6, 0, ctypes.c_void_p(stream.ptr), arguments, None)


def checked(result):
    """Unpacks what a function of cuda.bindings returns."""
    error, *values = result
    assert not error, error
    return values[0] if len(values) == 1 else values


def nodes_of(graph):
    _, length = checked(cudart.cudaGraphGetNodes(graph.graph))
    return checked(cudart.cudaGraphGetNodes(graph.graph, length))[0]


def on_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def session_of(model, **cuda):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    providers = [("CUDAExecutionProvider", {name: str(value) for name, value in cuda.items()})]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)
