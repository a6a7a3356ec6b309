"""Networks with the shapes of ResNet-50 and BERT-base and seeded random weights, for use offline.

They cost what the real ones cost to run, and say nothing about accuracy on real data.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class _Builder:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes = []
        self.weights = []

    def op(self, kind, *inputs, output=None, **attributes):
        name = f"{kind}_{len(self.nodes)}"
        inputs = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, inputs, [output or f"{name}_out"], name, **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape, scale=1.0, mean=0.0):
        return self.random.standard_normal(shape, np.float32) * np.float32(scale) + np.float32(mean)

    def linear(self, x, width, out):
        product = self.op("MatMul", x, self.normal(width, out, scale=width**-0.5))
        return self.op("Add", product, self.normal(out, scale=0.02))

    def conv_norm(self, x, width, out, kernel, stride=1, gain=1.0):
        weight = self.normal(out, width, kernel, kernel, scale=(2 / (width * kernel**2)) ** 0.5)
        x = self.op(
            "Conv", x, weight, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[kernel // 2] * 4
        )
        scale, variance = self.normal(out, scale=0.1 * gain, mean=gain), self.normal(out, scale=0.1, mean=1)
        bias, mean = self.normal(2, out, scale=0.05)
        return self.op("BatchNormalization", x, scale, bias, mean, variance)

    def layer_norm(self, x, width):
        scale, bias = self.normal(width, scale=0.05, mean=1), self.normal(width, scale=0.02)
        return self.op("LayerNormalization", x, scale, bias, epsilon=1e-5)

    def model(self, name, inputs, outputs):
        inputs, outputs = (
            [helper.make_tensor_value_info(*spec) for spec in side] for side in (inputs, outputs)
        )
        graph = helper.make_graph(self.nodes, name, inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet50(*, width=64, side=224, classes=1000, seed=0) -> onnx.ModelProto:
    """pixels [batch, 3, side, side] to logits, through 53 convolutions. A smaller `width` thins them all."""
    net = _Builder(seed)
    x = net.op("Relu", net.conv_norm("pixels", 3, width, 7, stride=2))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        inner = width << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            y = net.op("Relu", net.conv_norm(x, channels, inner, 1))
            y = net.op("Relu", net.conv_norm(y, inner, inner, 3, stride))
            y = net.conv_norm(y, inner, 4 * inner, 1, gain=0.2)  # or the residual sums would grow and grow
            if not block:
                x = net.conv_norm(x, channels, 4 * inner, 1, stride, gain=0.7)
            x, channels = net.op("Relu", net.op("Add", x, y)), 4 * inner
    x = net.op("Flatten", net.op("GlobalAveragePool", x))
    weight = net.normal(classes, channels, scale=channels**-0.5)
    net.op("Gemm", x, weight, net.normal(classes, scale=0.02), transB=1, output="logits")
    return net.model(
        "generated-resnet50",
        [("pixels", TensorProto.FLOAT, ["batch", 3, side, side])],
        [("logits", TensorProto.FLOAT, ["batch", classes])],
    )


def resnet50_inputs(rows, *, side=224, seed=0):
    return {"pixels": np.random.default_rng(seed).standard_normal((rows, 3, side, side), np.float32)}


def bert_base(*, layers=12, width=768, heads=12, vocabulary=30522, tokens=128, seed=0) -> onnx.ModelProto:
    """input_ids and attention_mask [batch, tokens] to the pooled first token [batch, width]."""
    net = _Builder(seed)
    x = net.op("Gather", net.normal(vocabulary, width), "input_ids")
    x = net.layer_norm(net.op("Add", x, net.normal(tokens, width)), width)
    hidden = net.op("Sub", np.float32(1), net.op("Cast", "attention_mask", to=TensorProto.FLOAT))
    mask = net.op("Unsqueeze", net.op("Mul", hidden, np.float32(-10000)), [1, 2])
    size = width // heads
    for _ in range(layers):
        query, key, value = (
            net.op(
                "Transpose", net.op("Reshape", net.linear(x, width, width), [0, 0, heads, size]), perm=perm
            )
            for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = net.op("Add", net.op("Div", net.op("MatMul", query, key), np.float32(size**0.5)), mask)
        y = net.op("Transpose", net.op("MatMul", net.op("Softmax", scores), value), perm=[0, 2, 1, 3])
        y = net.linear(net.op("Reshape", y, [0, 0, width]), width, width)
        x = net.layer_norm(net.op("Add", x, y), width)
        y = net.linear(x, width, 4 * width)
        gate = net.op("Add", net.op("Erf", net.op("Div", y, np.float32(2**0.5))), np.float32(1))
        y = net.linear(net.op("Mul", net.op("Mul", y, gate), np.float32(0.5)), 4 * width, width)
        x = net.layer_norm(net.op("Add", x, y), width)
    net.op("Tanh", net.linear(net.op("Gather", x, np.int64(0), axis=1), width, width), output="pooled")
    return net.model(
        "generated-bert-base",
        [(name, TensorProto.INT64, ["batch", tokens]) for name in ("input_ids", "attention_mask")],
        [("pooled", TensorProto.FLOAT, ["batch", width])],
    )


def bert_base_inputs(rows, *, vocabulary=30522, tokens=128, seed=0):
    random = np.random.default_rng(seed)
    lengths = random.integers(tokens // 2, tokens + 1, (rows, 1))
    return {
        "input_ids": random.integers(0, vocabulary, (rows, tokens)),
        "attention_mask": (np.arange(tokens) < lengths).astype(np.int64),
    }
