"""Runs an onnxruntime session on tensors that are already in a device's memory."""

from typing import Any

import numpy as np
from onnx import helper

from narrowcast.engines.ort import run_options
from narrowcast.engines.streams import Buffer, DeviceTensor, DeviceTensors


def bind(session: Any, place: tuple[str, int], inputs: DeviceTensors, outputs: DeviceTensors) -> Any:
    """An IOBinding. `place` is as in ("cuda", 0), where the session allocates any output not given.

    An input that the session reads on the host is copied there now, so it must be complete.
    """
    binding = session.io_binding()
    for name, tensor in inputs.items():
        binding.bind_input(name, *place, *_described(tensor))
    for name in (output.name for output in session.get_outputs()):
        binding.bind_output(name, *place, *(_described(outputs[name]) if name in outputs else ()))
    return binding


def run_bound(
    session: Any, place: tuple[str, int], inputs: DeviceTensors, options: Any = None
) -> DeviceTensors:
    """Returns once the outputs are complete."""
    binding = bind(session, place, inputs, {})
    session.run_with_iobinding(binding, options or run_options())
    return {
        output.name: DeviceTensor(
            Buffer(value.data_ptr(), (value, binding)),
            np.dtype(helper.tensor_dtype_to_np_dtype(value.element_type())),
            tuple(value.shape()),
        )
        for output, value in zip(session.get_outputs(), binding.get_outputs(), strict=True)
    }


def can_bind(session: Any) -> bool:
    """Strings have no form in device memory."""
    ports = (*session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs())
    return all(port.type != "tensor(string)" for port in ports)


def _described(tensor: DeviceTensor) -> tuple[int, list[int], int]:
    # By ONNX's number for the type, since onnxruntime does not know numpy's bfloat16.
    return helper.np_dtype_to_tensor_dtype(tensor.dtype), list(tensor.shape), tensor.buffer.address
