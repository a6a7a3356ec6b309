"""Brings a model to the one form that the converter and the quantizers work on."""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common as passes

from narrowcast.graph.walk import inline_functions
from narrowcast.precision.drop_no_ops import drop_no_ops
from narrowcast.precision.drop_unread_tokens import drop_unread_tokens
from narrowcast.precision.edits import make_names_unique
from narrowcast.precision.fold_batch_norm import fold_batch_norm
from narrowcast.precision.fold_constants import fold_constants
from narrowcast.precision.inference import infer_types


def prepare(
    model: ir.Model, *, optimize: bool = True, keep: Callable[[ir.Node], bool] = lambda _: False
) -> ir.Model:
    """A copy of a model from `load_model` that computes the same and shares its weights.

    It has no local functions, its constants are initializers, its node and value names are unique over
    all scopes, and its values have the types and shapes that can be inferred. With `optimize`, constants,
    BatchNormalization and inference-time Dropout are folded away, but for norms to `keep`, and tokens that
    nothing reads are dropped early.
    """
    model = model.clone()
    inline_functions(model)
    passes.RemoveUnusedOpsetsPass()(model)
    make_names_unique(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    if optimize:
        drop_no_ops(model)  # first, because exporters hide shared weights behind Identity
        fold_constants(model)
    infer_types(model)
    if optimize:
        drop_no_ops(model)
        fold_batch_norm(model, keep)
        drop_unread_tokens(model)
    passes.RemoveUnusedNodesPass()(model)
    return model
