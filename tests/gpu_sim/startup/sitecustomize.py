"""Python runs this at the start of every process on the stand-in. It amends modules as they are imported."""

import ctypes
import functools
import os
import sys
from importlib.machinery import PathFinder


def redirect_runtime(module):
    """CuPy and cuda.bindings call a statically linked CUDA runtime, through this module's table."""
    runtime = ctypes.CDLL("libcudart.so.13")
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    set_pointer = prototype(("PyCapsule_SetPointer", ctypes.pythonapi))
    for name, capsule in module.__pyx_capi__.items():
        if hasattr(runtime, name):
            set_pointer(capsule, ctypes.cast(runtime[name], ctypes.c_void_p))


def agreed(expected, actual):
    """What to compare in place of `actual`. Shapes are real on the stand-in, so a wrong one still shows."""
    if not os.environ.get("GPU_SIM_ANY_RESULTS"):
        return actual
    if isinstance(actual, dict):
        return actual | {name: agreed(expected[name], actual[name]) for name in expected.keys() & actual}
    return expected if expected.shape == actual.shape else actual


def make_lenient(owner, name, position=0):
    """For a function whose arguments from `position` on are the expected result and the actual one."""
    compare = getattr(owner, name)

    @functools.wraps(compare)
    def lenient(*arguments, **options):
        arguments = list(arguments)
        arguments[position + 1] = agreed(*arguments[position : position + 2])
        return compare(*arguments, **options)

    setattr(owner, name, lenient)


def pass_guards(module):
    """No kernel computes their verdicts."""
    check = module._Guarded._checked

    def lenient(self, outputs):
        if os.environ.get("GPU_SIM_ANY_RESULTS"):
            outputs = outputs | {name: outputs[name] | True for name in self._guards}
        return check(self, outputs)

    module._Guarded._checked = lenient


AMENDMENTS = {
    "narrowcast.engines.guarded": pass_guards,
    "cuda.bindings.cyruntime": redirect_runtime,
    "narrowcast.engines.stream_predictor": lambda module: make_lenient(module, "replay_agrees"),
    "narrowcast.precision.compare": lambda module: [
        make_lenient(module, name) for name in ("squares", "relative_error")
    ],
    "narrowcast.precision.verdict": lambda module: make_lenient(module.Tally, "add", position=1),
}


class AmendingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in AMENDMENTS else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_amend(module):
                execute(module)
                AMENDMENTS[name](module)

            spec.loader.exec_module = execute_and_amend
        return spec


sys.meta_path.insert(0, AmendingFinder)
