"""Small models from ONNX's text syntax, and the real engines to run them on."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from narrowcast.graph.files import load_model


def proto(text, opset=18, **weights):
    """`text` starts at the graph's inputs, and may end with local functions."""
    imports = f'["": {opset}, "local": 1, "com.microsoft": 1, "ai.onnx.ml": 3]'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: {imports}> g {text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def model(text, opset=18, **weights):
    return ir.from_proto(proto(text, opset, **weights))


def saved(folder, source):
    path = folder / "model.onnx"
    path.write_bytes(source.SerializeToString())
    return path


def loaded(folder, source):
    return load_model(saved(folder, source))


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def on_onnxruntime(source):
    """A function from feeds to outputs by name, or to None where the engine raises."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    # Its rewriting turns a Gather by a Range into a Slice, which forgives indices past the end.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    data = ir.to_proto(source).SerializeToString() if isinstance(source, ir.Model) else source
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = 4

    def run(feeds):
        try:
            results = session.run(None, feeds, quiet)
        except Exception:
            return None
        return {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}

    return run


def on_openvino(source):
    import openvino

    core = openvino.Core()
    read = core.read_model(ir.to_proto(source).SerializeToString())
    compiled = core.compile_model(
        read, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    )
    names = [value.name for value in source.graph.outputs]
    return lambda feeds: dict(zip(names, compiled(feeds).to_tuple(), strict=True))
