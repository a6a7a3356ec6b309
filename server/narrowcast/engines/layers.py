"""Sums up the layers that a runtime really executes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from narrowcast.engines.base import Execution

# Parts of layer types, by onnxruntime's and OpenVINO's names.
_HEAVY = ("Conv", "Deconv", "MatMul", "Gemm", "FullyConnected", "Attention", "RNN", "LSTM", "GRU", "Einsum")
_FUSED = ("Attention", "LayerNormalization", "MVN", "Gelu")
_NO_ARITHMETIC = (
    *("Input", "Output", "Const", "Reorder", "Convert", "Cast", "Memcpy", "Identity", "Shape", "Size"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Split", "Slice", "Gather"),
    *("Expand", "Broadcast", "Tile", "Pad", "QuantizeLinear", "DequantizeLinear"),
)


class Layer(NamedTuple):
    nodes: Sequence[str]  # the graph's nodes that were fused into it
    kind: str
    precision: str

    @property
    def heavy(self) -> bool:
        return is_heavy(self.kind)


def summarize(layers: Iterable[Layer], cpu_nodes: Iterable[str] = ()) -> Execution:
    """A graph counts as widened by its matrix products and convolutions, or by any layer if it has none."""
    working = [layer for layer in layers if not any(part in layer.kind for part in _NO_ARITHMETIC)]
    heavy = [layer for layer in working if layer.heavy]
    # A node can be spread over several layers: the heavy one speaks for it.
    precisions = {node: layer.precision for layer in working + heavy for node in layer.nodes if node}
    widened = all(layer.precision == "fp32" for layer in heavy or working)
    fused = Counter(layer.kind for layer in working if any(part in layer.kind for part in _FUSED))
    return Execution(precisions, widened, tuple(cpu_nodes), dict(sorted(fused.items())))


def is_heavy(kind: str) -> bool:
    return any(part in kind for part in _HEAVY)
