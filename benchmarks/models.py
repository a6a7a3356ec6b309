"""Fetches real models from the Hugging Face hub and writes each as fp32 ONNX, with real inputs.

    python -m benchmarks.models [NAME ...]

Needs benchmarks/requirements-models.txt; `make models` installs it in an environment of its own.
.cache/models/NAME/ gets model.onnx, samples.npz (for the converter) and unseen.npz (for judging it).
A text model also gets mixed/: the unseen sentences, one a file, unpadded.
"""

import argparse
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks import inputs

FOLDER = Path(__file__).parent.parent / ".cache" / "models"
TEXT_ROWS, TOKENS = 128, 64
IMAGE_ROWS, PIXELS = 64, 224
IMAGENET_MEAN, IMAGENET_STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
TEXT, IMAGE = ("input_ids", "attention_mask"), ("pixel_values",)


@dataclass(frozen=True)
class Source:
    repository: str
    inputs: tuple[str, ...]
    loader: str = ""  # the transformers class to export from; none where the repository has ONNX
    output: str = "logits"

    @property
    def causal(self) -> bool:
        """It is exported to score the next token only, so its text is padded on the left."""
        return self.loader == "AutoModelForCausalLM"


MODELS = {
    "minilm": Source("Xenova/all-MiniLM-L6-v2", (*TEXT, "token_type_ids")),
    "resnet50": Source("microsoft/resnet-50", IMAGE, "AutoModelForImageClassification"),
    "distilbert": Source(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        TEXT,
        "AutoModelForSequenceClassification",
    ),
    "dinov2": Source("facebook/dinov2-small", IMAGE, "AutoModel", "pooler_output"),
    # Of other families, and first tried after the quantizer was written.
    "t5": Source("google-t5/t5-small", TEXT, "T5EncoderModel", "last_hidden_state"),
    "distilgpt2": Source("distilbert/distilgpt2", (*TEXT, "position_ids"), "AutoModelForCausalLM"),
}


class OneOutput(torch.nn.Module):
    """Gives a transformers model the positional inputs and the plain output that the exporter needs."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self.model = getattr(transformers, source.loader).from_pretrained(
            source.repository, attn_implementation="eager"
        )

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        named = dict(zip(self.source.inputs, tensors, strict=True))
        if self.source.causal:
            return self.model(**named, use_cache=False, logits_to_keep=1).logits[:, 0]
        return self.model(**named)[self.source.output]


def write_text(source: Source, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.repository)
    if source.causal:
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"

    def save(path: Path, text: list[str], padding: str) -> None:
        encoded = tokenizer(
            text, padding=padding, truncation=True, max_length=TOKENS, return_token_type_ids=True
        )
        encoded["position_ids"] = np.maximum(np.cumsum(encoded["attention_mask"], axis=1) - 1, 0)
        np.savez(path, **{name: np.array(encoded[name], np.int64) for name in source.inputs})

    for split in inputs.SPLITS:
        save(folder / f"{split}.npz", inputs.sentences(split, TEXT_ROWS), "max_length")
    (folder / "mixed").mkdir(exist_ok=True)
    for index, sentence in enumerate(inputs.sentences("unseen", TEXT_ROWS)):
        save(folder / "mixed" / f"{index:03}.npz", [sentence], "do_not_pad")


def write_images(folder: Path) -> None:
    for split in inputs.SPLITS:
        pixels = np.stack(inputs.photographs(split, IMAGE_ROWS, PIXELS)).astype(np.float32) / 255
        normalised = (pixels - IMAGENET_MEAN) / IMAGENET_STD
        np.savez(folder / f"{split}.npz", pixel_values=np.ascontiguousarray(normalised.transpose(0, 3, 1, 2)))


def export(source: Source, samples: Path, path: Path) -> None:
    free = {0: "batch"} if source.inputs == IMAGE else {0: "batch", 1: "tokens"}
    with np.load(samples) as arrays:
        example = tuple(torch.from_numpy(arrays[name][:2]) for name in source.inputs)
    torch.onnx.export(
        OneOutput(source).eval(),
        example,
        path,
        input_names=list(source.inputs),
        output_names=[source.output],
        dynamic_axes={**dict.fromkeys(source.inputs, free), source.output: {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def write(name: str) -> None:
    source, folder = MODELS[name], FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    if source.inputs == IMAGE:
        write_images(folder)
    else:
        write_text(source, folder)
    # model.onnx appears last and whole, so a folder that has it is complete.
    partial = folder / "partial.onnx"
    if source.loader:
        export(source, folder / "samples.npz", partial)
    else:
        shutil.copyfile(hf_hub_download(source.repository, "onnx/model.onnx"), partial)
    partial.replace(folder / "model.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(MODELS)}")
    names = parser.parse_args().names or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"unknown model {', '.join(sorted(unknown))}; the models are {', '.join(MODELS)}")
    for name in names:
        if not (FOLDER / name / "model.onnx").exists():
            write(name)
        print(FOLDER / name)


if __name__ == "__main__":
    main()
