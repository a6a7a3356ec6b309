"""A device that takes next to no time, and spends on the host what a GPU's predictor must.

It gathers each input into a reused buffer, unless the input already lies in memory that it gave out, from
which a GPU would fetch it unaided. It runs only `model()`.
"""

import mmap
import weakref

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

    def __init__(self):
        self._spare = {}
        self._lent = weakref.WeakValueDictionary()

    def supports(self, op, dtype, opset):
        return True

    def engines(self, precision):
        return ("null",)

    def checks_indices(self, engine):
        return True

    def load(self, graph):
        return NullPredictor(self)

    def input_memory(self, size):
        spare = self._spare.setdefault(size, [])
        try:
            block = spare.pop()
        except IndexError:
            block = np.empty(size + mmap.PAGESIZE, np.uint8)
            block = block[-block.ctypes.data % mmap.PAGESIZE :][:size]
        lent = np.frombuffer(block.data, np.uint8)  # views of it keep this array alive, not the block
        weakref.finalize(lent, spare.append, block)
        self._lent[id(lent)] = lent
        return lent

    def gave_out(self, array):
        while array is not None and id(array) not in self._lent:
            array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
        return array is not None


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
            if not self._device.gave_out(each):
                self._buffer[start : start + len(each)] = each
            start += len(each)
        return {"y": np.concatenate([answer(each) for each in images])}
