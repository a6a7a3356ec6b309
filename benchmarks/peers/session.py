"""fp32 on onnxruntime with one thread: what every peer runs, and what every answer is checked against."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

_decode = np.frompyfunc(bytes.decode, 1, 1)


class Session:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.inputs = [tensor.name for tensor in self._session.get_inputs()]
        self.outputs = [tensor.name for tensor in self._session.get_outputs()]
        self._texts = [tensor.name for tensor in self._session.get_inputs() if "string" in tensor.type]

    def __call__(self, feeds):
        if self._texts:  # onnxruntime would take the repr of bytes
            feeds = feeds | {name: _decode(feeds[name]) for name in self._texts}
        return dict(zip(self.outputs, self._session.run(self.outputs, feeds), strict=True))
