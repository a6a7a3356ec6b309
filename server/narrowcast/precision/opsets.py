"""Picks the opset at which a model is lowered.

bfloat16 entered the schemas late: Conv took it only at opset 22. But a device can lack kernels at a newer
opset, so the model moves only as far as gains something, and never to where it would lose a kernel.
"""

import onnx_ir as ir

from narrowcast.engines.base import Device
from narrowcast.errors import Refused
from narrowcast.precision.edits import is_fp32
from narrowcast.precision.inference import opset_of, raise_opset, schema_of
from narrowcast.precision.op_lists import OpLists
from narrowcast.precision.patterns import Fusing, fusable
from narrowcast.precision.slots import Half, op_takes

_LAST = 22  # the last to bring bfloat16 to ops that older models use, among those that all engines read


def with_best_opset(model: ir.Model, half: Half, lists: OpLists, device: Device, *, fused: bool) -> ir.Model:
    """With `fused`, the parts of norms and attention may be lowered too."""
    gray = lists.gray | {node.op_type for node in fusable(model, Fusing.NORMS if fused else Fusing.NONE)}
    nodes = [node for node in model.graph.all_nodes() if not node.domain]
    ops = {node.op_type for node in nodes if any(map(is_fp32, node.inputs))}
    start = opset_of(model)

    def gain(opset: int) -> tuple[int, int]:
        able = {op for op in ops if op_takes(op, opset, half) and device.supports(op, half.name, opset)}
        return len(able & lists.white), len(able & gray)

    def keeps_kernels(opset: int) -> bool:
        # A deprecated op, such as Upsample, is replaced on the way.
        staying = (op for op in ops if (schema := schema_of(op, opset)) and not schema.deprecated)
        return all(
            device.supports(op, "float", opset) for op in staying if device.supports(op, "float", start)
        )

    better = [opset for opset in range(start + 1, _LAST + 1) if gain(opset) > gain(start)]
    tried = set()
    for opset in sorted(filter(keeps_kernels, better), key=gain, reverse=True):  # stable: lowest first
        if gain(opset) not in tried:
            tried.add(gain(opset))
            try:
                return raise_opset(model, opset)
            except Refused:
                continue  # the report names the nodes that the old opset keeps in fp32
    return model
