"""Saves Paddle inference models, each with inputs and the answers of paddle.inference.

Runs in Paddle's own environment: python paddle_models.py FOLDER NAME...
With FLAGS_enable_pir_api=0 Paddle saves .pdmodel programs, and otherwise .json.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import inference, nn
from paddle.static import InputSpec


class TwoInputs(nn.Layer):
    """Its inputs are declared neither by the alphabet nor in the order of their use, and look alike."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, input1, input0):
        first = self.fc1(input0)
        return first + self.fc2(input1), first


class Dropout(nn.Layer):
    def __init__(self, mode):
        super().__init__()
        self.fc, self.dropout = nn.Linear(8, 4), nn.Dropout(0.3, mode=mode)

    def forward(self, x):
        return self.dropout(self.fc(x))


class Unconvertible(Dropout):
    def forward(self, x):
        return paddle.digamma(self.fc(x))


def resnet50():
    # A pass in training mode gives the batch norms statistics, so that activations keep a sensible size.
    network = paddle.vision.models.resnet50()
    for layer in network.sublayers():
        if isinstance(layer, nn.BatchNorm2D):
            layer._momentum = 0.0
    network(paddle.randn([2, 3, 224, 224]))
    return network


NETWORKS = {
    "resnet50": (resnet50, {"image": [3, 224, 224]}),
    "two_inputs": (TwoInputs, {"input1": [8], "input0": [8]}),
    "upscale_in_train": (lambda: Dropout("upscale_in_train"), {"x": [8]}),
    "downscale_in_infer": (lambda: Dropout("downscale_in_infer"), {"x": [8]}),
    "unconvertible": (lambda: Unconvertible("upscale_in_train"), {"x": [8]}),
}


def save_static(prefix):
    """The same two-input network from the static API, whose feed order is a list of its own."""
    paddle.enable_static()
    main, start = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, start):
        input0, input1 = (paddle.static.data(name, [None, 8]) for name in ("input0", "input1"))
        first = paddle.static.nn.fc(input0, 4)
        total = first + paddle.static.nn.fc(input1, 4)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(start)
        paddle.static.save_inference_model(str(prefix), [input1, input0], [total, first], executor)
    paddle.disable_static()


def save_answers(prefix):
    (program,) = (file for file in prefix.parent.iterdir() if file.suffix in (".json", ".pdmodel"))
    weights = prefix.with_suffix(".pdiparams")
    config = inference.Config(str(program), str(weights))
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)  # it would rename an output whose last op it removes
    predictor = inference.create_predictor(config)
    shapes = NETWORKS[prefix.parent.name.removeprefix("static_")][1]
    random = np.random.default_rng(0)
    inputs = {
        name: random.normal(size=[2, *shapes[name]]).astype("f4") for name in predictor.get_input_names()
    }
    for name, array in inputs.items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    outputs = {name: predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()}
    np.savez(prefix.parent / "inputs.npz", **inputs)
    np.savez(prefix.parent / "outputs.npz", **outputs)


for name in sys.argv[2:]:
    paddle.seed(0)
    prefix = Path(sys.argv[1], name, "inference")
    if name == "static_two_inputs":
        save_static(prefix)
    else:
        build, shapes = NETWORKS[name]
        network = build()
        network.eval()
        paddle.jit.save(
            network, str(prefix), [InputSpec([None, *s], "float32", n) for n, s in shapes.items()]
        )
    save_answers(prefix)
