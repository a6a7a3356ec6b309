"""Quantizes a model with onnxruntime or NNCF, as each one's documentation advises.

    python benchmarks/stock_int8.py onnxruntime|nncf FOLDER OUTPUT [--no-vnni]

Runs in the environment that `make accuracy` makes, and imports nothing of narrowcast.
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["NNCF_CI"] = "1"

import numpy as np
import onnx
import onnx.version_converter

OPSET = 13  # both need it for a scale on each channel


def with_onnxruntime(model, feeds, output, *, transformer, vnni):
    from onnxruntime import quantization

    options = {"per_channel": True, "reduce_range": not vnni}
    if transformer:
        quantization.quantize_dynamic(model, output, op_types_to_quantize=["MatMul"], **options)
        return

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self):
            return next(self.remaining, None)

    quantization.quantize_static(
        model, output, Reader(), activation_type=quantization.QuantType.QUInt8, **options
    )


def with_nncf(model, feeds, output, *, transformer, vnni):
    import nncf

    # By default only the first layer gets 7-bit weights.
    fix = nncf.OverflowFix.DISABLE if vnni else nncf.OverflowFix.ENABLE
    quantized = nncf.quantize(
        model,
        nncf.Dataset(feeds),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
    )
    onnx.save(quantized, output)


def main(tool, folder, output, *flags):
    model = onnx.load(Path(folder, "model.onnx"))
    if model.opset_import[0].version < OPSET:
        model = onnx.version_converter.convert_version(model, OPSET)
        model.ir_version = max(model.ir_version, 7)
    arrays = dict(np.load(Path(folder, "samples.npz")))
    feeds = [
        dict(zip(arrays, rows, strict=True))
        for rows in zip(*(a[:, None] for a in arrays.values()), strict=True)
    ]
    transformer = any(node.op_type == "Softmax" for node in model.graph.node)
    quantize = {"onnxruntime": with_onnxruntime, "nncf": with_nncf}[tool]
    quantize(model, feeds, output, transformer=transformer, vnni="--no-vnni" not in flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
