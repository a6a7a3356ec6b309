"""Reads a Triton model configuration into our own settings.

A setting is honoured, ignored because it only tunes speed, or refused because the answers depend on it.
"""

import codecs
import math
import re
from collections.abc import Callable, Iterable, Iterator

from google.protobuf import json_format, text_format

from narrowcast.errors import InvalidInput, Unsupported
from narrowcast.precision.recipe import Recipe
from narrowcast.serving.options import Reshape, ServingOptions
from narrowcast_client.files import MODEL_FILE, is_inner_path
from narrowcast_client.protos.model_config_pb2 import ModelConfig, ModelInput, ModelOutput

_PLATFORMS = ("", "onnxruntime_onnx")
_BACKENDS = ("", "onnxruntime", "narrowcast")
_LACKED_TENSOR_FLAGS = ("is_shape_tensor", "allow_ragged_batch", "is_non_linear_format_io")


def parse_pbtxt(data: bytes) -> ModelConfig:
    """Raises InvalidInput if it is malformed, and Unsupported with the settings that we lack."""
    text = re.sub(r"\r\n?", "\n", _text(data))  # only a newline would end a comment
    return _parsed("config.pbtxt", lambda config: text_format.Parse(text, config))


def parse_json(text: str) -> ModelConfig:
    """The same for the `config` parameter of a load request."""
    return _parsed("the config", lambda config: json_format.Parse(text, config))


def recipe_options(config: ModelConfig) -> dict[str, object]:
    """What the configuration says of a recipe, for Recipe.parse. `parameters` outranks TensorRT's mode."""
    options: dict[str, object] = {}
    for accelerator in config.optimization.execution_accelerators.gpu_execution_accelerator:
        if accelerator.name == "tensorrt":
            given = {key: value.lower() for key, value in accelerator.parameters.items()}
            for precision in ("fp16", "bf16", "int8"):
                if given.get(f"trt_{precision}_enable") in ("1", "true", "on"):
                    options["precision"] = precision
            if "precision_mode" in given:
                options["precision"] = given["precision_mode"]
    for key in Recipe.model_fields:
        if key in config.parameters:
            options[key] = config.parameters[key].string_value
    Recipe.parse(**options)
    return options


def serving_options(config: ModelConfig, read: Callable[[str], bytes | None]) -> ServingOptions:
    """`read` gives a file by its path in the model's folder, or None if there is none."""
    tensors: list[ModelInput | ModelOutput] = [*config.input, *config.output]
    counts = [group.count for group in config.instance_group if not group.passive]
    if min([config.max_batch_size, *counts]) < 0:
        raise InvalidInput("max_batch_size and an instance_group's count cannot be negative")
    return ServingOptions(
        # Where no tensor is described, 0 is only the field's default, and Triton too asks the model.
        max_batch_size=config.max_batch_size or (0 if tensors else None),
        predictors=sum(count or 1 for count in counts) if any(counts) else None,
        reshapes={t.name: _reshape(t, config.max_batch_size > 0) for t in tensors if t.HasField("reshape")},
        labels={t.name: _labels(t.label_filename, read) for t in config.output if t.label_filename},
    )


def model_filename(config: ModelConfig) -> str:
    """The model's file in a version's folder. It may be a folder itself, which then holds model.onnx."""
    return _inner("default_model_filename", config.default_model_filename or MODEL_FILE)


def version_number(folder: str) -> int | None:
    """None for the folders that Triton passes over, which include those that start with 0."""
    is_number = folder.isascii() and folder.isdecimal() and not folder.startswith("0") and len(folder) < 19
    return int(folder) if is_number else None


def served_versions(config: ModelConfig, present: Iterable[int]) -> list[int]:
    """Those that version_policy selects, in rising order. Without a policy, only the latest."""
    versions, policy = sorted(set(present)), config.version_policy
    if not versions:
        raise InvalidInput("it has no version: its files belong in a folder named 1, 2, 3...")
    if policy.HasField("all"):
        return versions
    if policy.HasField("specific"):
        chosen = [version for version in versions if version in policy.specific.versions]
    else:
        count = policy.latest.num_versions if policy.HasField("latest") else 1
        chosen = versions[max(0, len(versions) - count) :]
    if not chosen:
        raise InvalidInput(f"version_policy selects none of the versions {versions}")
    return chosen


def _parsed(source: str, parse: Callable[[ModelConfig], object]) -> ModelConfig:
    config = ModelConfig()
    problem = None
    try:
        parse(config)
    except (text_format.Error, json_format.Error, ValueError, TypeError, RecursionError) as error:
        problem = str(error)
    # Checked first: the schema has no fields inside a feature that we lack, so parsing stops there.
    if lacked := list(_lacked(config)):
        raise Unsupported(f"{source} needs {' and '.join(lacked)}, which narrowcast does not support")
    if problem is not None:
        raise InvalidInput(f"{source} is not a valid model configuration: {problem.splitlines()[0][:300]}")
    return config


def _lacked(config: ModelConfig) -> Iterator[str]:
    if config.platform not in _PLATFORMS:
        yield f"the platform {config.platform!r}"
    if config.backend not in _BACKENDS:
        yield f"the backend {config.backend!r}"
    used = {
        "ensemble_scheduling": config.HasField("ensemble_scheduling"),
        "sequence_batching": config.HasField("sequence_batching"),
        "batch_input": config.batch_input,
        "batch_output": config.batch_output,
        "cc_model_filenames": config.cc_model_filenames,
        "model_operations": config.model_operations.op_library_filename,
        "model_repository_agents": config.model_repository_agents.agents,
        "a decoupled model_transaction_policy": config.model_transaction_policy.decoupled,
        "a runtime of its own": config.runtime,
    }
    yield from (setting for setting, value in used.items() if value)
    for tensors in (config.input, config.output):
        for tensor in tensors:
            yield from (
                f"{flag} on {tensor.name!r}" for flag in _LACKED_TENSOR_FLAGS if getattr(tensor, flag, 0)
            )


def _reshape(tensor: ModelInput | ModelOutput, batched: bool) -> Reshape:
    outer, inner = tuple(tensor.dims), tuple(tensor.reshape.shape)
    # Each free size counts as -1, so the products also compare the fixed sizes.
    if min(outer + inner, default=0) < -1 or (outer.count(-1), math.prod(outer)) != (
        inner.count(-1),
        math.prod(inner),
    ):
        raise InvalidInput(
            f"{tensor.name!r} has dims {list(outer)}, which cannot be reshaped to {list(inner)}"
        )
    batch = (-1,) if batched else ()
    return Reshape(outer=batch + outer, inner=batch + inner)


def _labels(filename: str, read: Callable[[str], bytes | None]) -> tuple[str, ...]:
    data = read(_inner("label_filename", filename))
    if data is None:
        raise InvalidInput(f"the label file {filename!r} is missing")
    # A label's line number is its class, so blank lines count, and only a newline ends one.
    return tuple(line.removesuffix("\r") for line in _text(data).removesuffix("\n").split("\n"))


def _inner(setting: str, path: str) -> str:
    if not is_inner_path(path):
        raise InvalidInput(f"{setting} is {path!r}, which is outside the model's folder")
    return path


def _text(data: bytes) -> str:
    """Editors on Windows add a byte-order mark, and PowerShell writes UTF-16."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
