"""Brings a model to the one form that the converter and the quantizers work on."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common as passes

from narrowcast.precision.drop_no_ops import drop_no_ops
from narrowcast.precision.edits import make_names_unique
from narrowcast.precision.fold_batch_norm import fold_batch_norm
from narrowcast.precision.fold_constants import fold_constants
from narrowcast.precision.inference import infer_types

# Some exporters list every weight as an input with a default. Past this size that is what they are.
_DEFAULTS_BYTES = 1 << 20


def prepare(model: ir.Model, *, optimize: bool = True, fed: Collection[str] = ()) -> ir.Model:
    """A copy that computes the same and shares `model`'s weights.

    It has no local functions, its constants are initializers, its node and value names are unique over
    all scopes, and its values have the types and shapes that can be inferred. With `optimize`, constants,
    BatchNormalization and inference-time Dropout are folded away. Inputs in `fed` always stay inputs.
    """
    model = model.clone()
    _freeze_weights(model, fed)
    if model.functions:
        _inline(model)
    make_names_unique(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    if optimize:
        drop_no_ops(model)  # first, because exporters hide shared weights behind Identity
        fold_constants(model)
    infer_types(model)
    if optimize:
        drop_no_ops(model)
        fold_batch_norm(model)
    passes.RemoveUnusedNodesPass()(model)
    return model


def _freeze_weights(model: ir.Model, fed: Collection[str]) -> None:
    defaults = {
        value: value.const_value.nbytes
        for value in model.graph.inputs
        if value.const_value is not None and value.name not in fed
    }
    # Before IR version 4 every initializer had to be listed as an input, and none could be replaced.
    if model.ir_version < 4 or sum(defaults.values()) > _DEFAULTS_BYTES:
        inputs = [value for value in model.graph.inputs if value not in defaults]
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)
    model.ir_version = max(model.ir_version, 4)


def _inline(model: ir.Model) -> None:
    # A valid function means the same at the model's opset, but the inliner wants the numbers to match.
    for function in model.functions.values():
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    passes.InlinePass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
