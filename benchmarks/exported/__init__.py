"""Networks exactly as PyTorch's two exporters write them, with seeded random weights, for use offline.

The graphs are kept without their weights, so PyTorch is needed only to make them again (see export.py).
They cost what the real ones cost to run, and say nothing about accuracy on real data.
"""

import lzma
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

SKELETONS = Path(__file__).parent / "skeletons"
EXPORTERS = ("torchscript", "dynamo")
MASKED_TEXT = ("input_ids", "attention_mask")
TYPED_TEXT = (*MASKED_TEXT, "token_type_ids")
IMAGE = ("pixel_values",)


@dataclass(frozen=True)
class Network:
    inputs: tuple[str, ...]
    output: str
    layers: int = 0  # of a transformer
    vocabulary: int = 0
    positions: int = 0  # the longest text
    side: int = 0  # of an image
    attentions: tuple[str, ...] = ("sdpa",)  # as transformers names them; the first is its default


_BOTH = ("sdpa", "eager")
_TINY_TEXT = {"layers": 2, "vocabulary": 100, "positions": 128}
NETWORKS = {
    "bert_base": Network(TYPED_TEXT, "pooler_output", layers=12, vocabulary=30522, positions=512),
    "vit_base": Network(IMAGE, "logits", layers=12, side=224),
    "resnet50": Network(IMAGE, "logits", side=224, attentions=("eager",)),
    "bert_tiny": Network(TYPED_TEXT, "last_hidden_state", **_TINY_TEXT, attentions=_BOTH),
    "vit_tiny": Network(IMAGE, "logits", layers=2, side=48, attentions=_BOTH),
    "distilbert_tiny": Network(MASKED_TEXT, "logits", **_TINY_TEXT),
    "roberta_tiny": Network(MASKED_TEXT, "last_hidden_state", **_TINY_TEXT),
    "dinov2_tiny": Network(IMAGE, "last_hidden_state", layers=2, side=48),
}


def skeleton_path(name: str, exporter: str, attention: str | None = None) -> Path:
    return SKELETONS / f"{name}.{exporter}.{attention or NETWORKS[name].attentions[0]}.xz"


def model(name: str, exporter: str, seed: int = 0, *, attention: str | None = None) -> onnx.ModelProto:
    """The batch is free, and so is a text's length."""
    proto = onnx.load_from_string(lzma.decompress(skeleton_path(name, exporter, attention).read_bytes()))
    random = np.random.default_rng(seed)
    for weight in proto.graph.initializer:
        if weight.doc_string:
            mean, deviation = np.float32(weight.doc_string.split())
            values = random.standard_normal(tuple(weight.dims), np.float32) * deviation + mean
            weight.raw_data = values.tobytes()
            weight.ClearField("doc_string")
    return proto


def inputs(name: str, rows: int, tokens: int = 128, seed: int = 0) -> dict[str, np.ndarray]:
    """Each text fills at least half of `tokens`, and is padded on the right. Images ignore `tokens`."""
    network, random = NETWORKS[name], np.random.default_rng(seed)
    if network.inputs == IMAGE:
        return {"pixel_values": random.standard_normal((rows, 3, network.side, network.side), np.float32)}
    lengths = random.integers((tokens + 1) // 2, tokens + 1, (rows, 1))
    mask = (np.arange(tokens) < lengths).astype(np.int64)
    feeds = {
        "input_ids": random.integers(2, network.vocabulary, (rows, tokens)) * mask,
        "attention_mask": mask,
        "token_type_ids": (np.arange(tokens) >= lengths // 2) * mask,
    }
    return {key: feeds[key] for key in network.inputs}
