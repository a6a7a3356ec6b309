"""The files of a variant on OpenVINO: the graph itself, or its parts if onnxruntime must run some of it."""

import onnx_ir as ir

from narrowcast.engines.adapters import for_onnxruntime, skip_norm_casts, widen_bf16
from narrowcast.engines.base import Part, RunPlan
from narrowcast.engines.cpu import ONNXRUNTIME, OPENVINO
from narrowcast.engines.nearest import round_before_casts
from narrowcast.engines.ov_staging.split import Turns, outline
from narrowcast.engines.ov_staging.watch import add_watches, masks_with_infinity
from narrowcast.graph.facts import Facts
from narrowcast.graph.integers import exact_limits


def openvino_files(
    model: ir.Model, plan: RunPlan, name: str, *, native_bf16: bool
) -> tuple[RunPlan, dict[str, ir.Model]]:
    """May change `model`, which has no local functions. Refused if OpenVINO could run nothing of worth."""

    def for_openvino(facts: Facts) -> dict[str, str]:
        if not native_bf16 and masks_with_infinity(facts):
            widen_bf16(facts.model)  # it would do so too, but make the infinities finite
            facts = Facts(facts.model)
        guards = add_watches(facts)
        skip_norm_casts(facts.model)
        if native_bf16:  # elsewhere it drops the casts
            round_before_casts(facts.model)
        return guards

    if model.opset_imports.get("") == 13:
        model.opset_imports[""] = 14  # it means the same, and tells the rank after a computed Reshape
    facts = Facts(model)
    turns = Turns(facts)
    plan = plan.model_copy(update={"exact_up_to": exact_limits(model, turns.elsewhere)})
    if turns.whole:
        return plan.model_copy(update={"guards": for_openvino(facts) | plan.guards}), {name: model}

    files, parts, needed = {name: outline(model)}, [], [str(value.name) for value in model.graph.outputs]
    for number, piece in reversed(list(enumerate(turns.pieces()))):
        graph, file, guards = piece.model.graph, f"part-{number}.onnx", {}
        inputs, made = (tuple(str(value.name) for value in side) for side in (graph.inputs, graph.outputs))
        if piece.on_openvino:
            guards = for_openvino(Facts(piece.model))
        else:
            for_onnxruntime(piece.model)
        engine = OPENVINO if piece.on_openvino else ONNXRUNTIME
        parts.append(Part(file=file, engine=engine, inputs=inputs, guards=guards, kept=tuple(needed)))
        files[file] = piece.model
        needed = list(dict.fromkeys((*(one for one in needed if one not in made), *inputs)))
    return plan.model_copy(update={"parts": tuple(reversed(parts))}), files
