"""A device that takes next to no time, and spends on the host what a GPU's predictor must.

It gathers each input into a reused buffer, unless the input already lies in memory that it has pinned, from
which a GPU would fetch it unaided. It runs only `model()`.
"""

import numpy as np

from narrowcast.engines.base import Device, Predictor

IMAGE = (3, 224, 224)
WEIGHTS = np.random.default_rng(0).standard_normal((4, 1000), np.float32)


def model():
    """ResNet-50's input and output, with `answer` between them."""
    import onnx

    made = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 18]> net (float[n, 3, 224, 224] x) => (float[n, 1000] y)
        <int64[3] starts = {0, 223, 220}, int64[3] ends = {1, 224, 224}, int64[3] axes = {1, 2, 3}> {
            corner = Slice(x, starts, ends, axes)
            flat = Flatten(corner)
            y = MatMul(flat, w)
        }"""
    )
    made.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    return made


def answer(images):
    return images[:, 0, -1, -4:] @ WEIGHTS


class NullDevice(Device):
    slots, batch_bytes = 3, 64 << 20
    pins_inputs = True

    def __init__(self):
        self._pinned = {}

    def supports(self, op, dtype, opset):
        return True

    def engines(self, precision):
        return ("null",)

    def checks_indices(self, engine):
        return True

    def load(self, graph):
        return NullPredictor(self)

    def pin(self, memory):
        start = memory.ctypes.data
        self._pinned[start] = start + memory.nbytes
        return lambda: self._pinned.pop(start)

    def reaches(self, array):
        address = array.ctypes.data
        return any(start <= address < end for start, end in list(self._pinned.items()))


class NullPredictor(Predictor):
    def __init__(self, device):
        self._device, self._buffer = device, np.empty((0, *IMAGE), np.float32)

    def run(self, feeds):
        return self.run_batch([feeds])

    def run_batch(self, parts):
        images = [part["x"] for part in parts]
        if (rows := sum(map(len, images))) > len(self._buffer):
            self._buffer = np.empty((rows, *IMAGE), np.float32)
        start = 0
        for each in images:
            if not self._device.reaches(each):
                self._buffer[start : start + len(each)] = each
            start += len(each)
        return {"y": np.concatenate([answer(each) for each in images])}
