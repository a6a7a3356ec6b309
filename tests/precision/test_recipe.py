import subprocess
import sys

import pytest

from narrowcast.errors import InvalidInput
from narrowcast.precision.op_names import _PADDLE, onnx_ops
from narrowcast.precision.recipe import Recipe


def test_equal_requests_dump_equal_json():
    typed = Recipe.parse(
        precision="BF16, int8,bf16", black_list="EXP,conv2d", tolerance="0.03", shapes="y=1:1:1,x=1x3:2x3:4x3"
    )
    coded = Recipe.parse(
        precision=["bfloat16", "int8"],
        black_list={"Conv", "exp"},
        white_list=None,
        tolerance=0.03,
        shapes={"x": ([1, 3], [2, 3], [4, 3]), "y": {"min": [1], "opt": [1], "max": [1]}},
    )
    assert typed.model_dump_json() == coded.model_dump_json()
    assert (typed.precision, typed.black_list) == (("bf16", "int8"), ("Conv", "Exp"))
    assert Recipe.parse(**typed.model_dump(mode="json")) == typed
    assert Recipe.parse(precision=[], keep_fp32="") == Recipe()


def test_every_paddle_name_stands_for_real_ops():
    assert all(onnx_ops(op) == [op] for name in _PADDLE for op in onnx_ops(name))
    assert onnx_ops("matmul_v2") == ["Gemm", "MatMul"]
    assert onnx_ops("lstm") == ["LSTM"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "fp8"}, "unknown precision 'fp8'"),
        ({"precision": 16}, "precision takes names"),
        ({"black_list": "Sofmax"}, "unknown op 'Sofmax'; the nearest is 'Softmax'"),
        ({"black_list": "conv2d", "white_list": "CONV"}, "Conv cannot be in both"),
        ({"tolerance": 0}, "above 0"),
        ({"tolerance": float("nan")}, "above 0"),
        ({"tolerance": "much"}, "tolerance is 'much'"),
        ({"blacklist": "Exp"}, "unknown option 'blacklist'"),
        ({"shapes": "1x3:2x3:4x3"}, "NAME=MIN:OPT:MAX"),
        ({"shapes": "x=1x3:2x3"}, "three shapes"),
        ({"shapes": "x=1x3:2:4x3"}, "same number of axes"),
        ({"shapes": "x=4x3:2x3:8x3"}, "axis 0 of 'x'"),
        ({"shapes": ["x=1:1:1", "x=1:2:3"]}, "two shape ranges"),
    ],
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises(InvalidInput, match=cause):
        Recipe.parse(**options)


def test_what_the_serving_process_imports_is_light():
    code = """
import sys
from narrowcast.precision import compare, recipe, report, version
recipe.Recipe.parse(precision="bf16")
sys.exit(any(name in sys.modules for name in ("onnx", "onnx_ir", "onnxruntime", "openvino")))
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
