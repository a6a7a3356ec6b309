"""Writes the skeletons again: exported graphs in which each weight is only a shape, a mean and a deviation.

    .cache/export-venv/bin/python -m benchmarks.exported.export [NAME ...]

Needs benchmarks/requirements-models.txt, and no network.
"""

import argparse
import itertools
import lzma
import tempfile
from pathlib import Path

import onnx
import torch
import transformers
from onnx import numpy_helper

from benchmarks.exported import EXPORTERS, IMAGE, NETWORKS, Network, inputs, skeleton_path

_TINY = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
_TINY_TEXT = {**_TINY, "intermediate_size": 256, "vocab_size": 100}
_TINY_IMAGE = {**_TINY, "image_size": 48, "patch_size": 8}
# The transformers class, and how its configuration differs from the default.
ARCHITECTURES = {
    "bert_base": ("BertModel", {}),
    "vit_base": ("ViTForImageClassification", {"num_labels": 1000}),
    "resnet50": ("ResNetForImageClassification", {"num_labels": 1000}),
    "bert_tiny": ("BertModel", {**_TINY_TEXT, "max_position_embeddings": 128}),
    "vit_tiny": ("ViTForImageClassification", {**_TINY_IMAGE, "intermediate_size": 256, "num_labels": 16}),
    "distilbert_tiny": (
        "DistilBertForSequenceClassification",
        {**_TINY, "hidden_dim": 256, "vocab_size": 100, "max_position_embeddings": 128, "num_labels": 16},
    ),
    "roberta_tiny": ("RobertaModel", {**_TINY_TEXT, "max_position_embeddings": 130}),
    "dinov2_tiny": ("Dinov2Model", _TINY_IMAGE),
}
_SMALLEST_WEIGHT = 16  # values; a smaller tensor is a constant of the graph


class Positional(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, network: Network) -> None:
        super().__init__()
        self.model, self.network = model, network

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.network.inputs, tensors, strict=True)))[self.network.output]


def build(name: str, attention: str) -> torch.nn.Module:
    """No two weights are equal, or an exporter would merge them, and activations stay near 1 in size."""
    class_name, options = ARCHITECTURES[name]
    architecture = getattr(transformers, class_name)
    model = architecture(architecture.config_class(**options, attn_implementation=attention))
    torch.manual_seed(0)
    for module in model.modules():
        for role, weight in module.named_parameters(recurse=False):
            if role == "bias":
                torch.nn.init.normal_(weight, std=0.05)
            elif isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
                torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
            elif weight.ndim == 1:  # a norm's scale, or a layer's
                torch.nn.init.normal_(weight, mean=1, std=0.05)
            else:
                torch.nn.init.normal_(weight, std=0.5)
    return Positional(model, NETWORKS[name]).eval()


def export(name: str, exporter: str, attention: str, path: Path) -> None:
    network = NETWORKS[name]
    free = {0: "batch"} if network.inputs == IMAGE else {0: "batch", 1: "tokens"}
    example = tuple(map(torch.from_numpy, inputs(name, 3, tokens=11).values()))
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (tuple(free for _ in example),), "verbose": False}
    else:
        output_axes = free if network.output == "last_hidden_state" else {0: "batch"}
        axes = {**dict.fromkeys(network.inputs, free), network.output: output_axes}
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    names = {"input_names": list(network.inputs), "output_names": [network.output]}
    torch.onnx.export(build(name, attention), example, path, **names, **options)


def skeleton(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    described = (
        model,
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    )
    for part in described:  # these hold stack traces, with the paths of the machine that exported
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    for weight in graph.initializer:
        values = numpy_helper.to_array(weight)
        weight.ClearField("data_location")
        if weight.data_type == onnx.TensorProto.FLOAT and values.size >= _SMALLEST_WEIGHT and values.std():
            weight.ClearField("raw_data")
            weight.doc_string = f"{values.mean():.2f} {values.std():.2g}"
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(NETWORKS)}")
    names = parser.parse_args().names or list(NETWORKS)
    if unknown := set(names) - set(NETWORKS):
        parser.error(f"unknown network {', '.join(sorted(unknown))}; the networks are {', '.join(NETWORKS)}")
    for name in names:
        for exporter, attention in itertools.product(EXPORTERS, NETWORKS[name].attentions):
            with tempfile.TemporaryDirectory() as folder:
                export(name, exporter, attention, Path(folder, "model.onnx"))
                bare = skeleton(onnx.load(Path(folder, "model.onnx")))
            path = skeleton_path(name, exporter, attention)
            path.write_bytes(lzma.compress(bare.SerializeToString()))
            print(path)


if __name__ == "__main__":
    main()
