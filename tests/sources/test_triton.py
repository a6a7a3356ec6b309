import json
import re

import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2 as stock

from narrowcast.cli.triton_repository import is_repository, read_repository
from narrowcast.errors import InvalidInput, Unsupported
from narrowcast.precision.recipe import Recipe
from narrowcast.registry.triton_config import parse_json, parse_pbtxt, recipe_options, serving_options
from narrowcast.serving.options import Reshape, ServingOptions

FULL = """
# Everything that is honoured, and much that is ignored. Größe: ünïcode.
name: "copied-from-elsewhere"
platform: "onnxruntime_onnx"
max_batch_size : 8
default_model_filename: 'net.onnx'
input [
  { name: "image", data_type: TYPE_FP32, format: FORMAT_NCHW, dims: [ 3, -1, 4 ] },
  { name: "k" data_type: TYPE_INT64 dims: 1 reshape: { shape: [ ] } optional: false }
]
output { name: "scores"; data_type: TYPE_FP32; dims: [3];
         reshape { shape: [1, 3, 1] }; label_filename: "labels.txt" }
version_policy: { latest: { num_versions: 2 } }
instance_group [ { count: 2 kind: KIND_GPU gpus: [0] }, { kind: KIND_CPU rate_limiter { priority: 2 } } ]
dynamic_batching {
  preferred_batch_size: [ 4, 8 ]
  max_queue_delay_microseconds: 100
  priority_queue_policy { key: 1 value: { timeout_action: DELAY max_queue_size: 4 } }
}
optimization {
  graph: { level: 1 }
  cuda { graphs: true graph_spec [ { batch_size: 1 input { key: "image" value { dim: [3, 4, 4] } } } ] }
  execution_accelerators {
    gpu_execution_accelerator : [ {
      name : "tensorrt"
      parameters { key: "precision_mode" value: "FP16" }
      parameters { key: "max_workspace_size_bytes" value: "1073741824" }
    } ]
  }
}
parameters [ { key: "intra_op_thread_count" value: { string_value: "1" } } ]
model_warmup [ { name: "w" inputs { key: "k" value: { data_type: TYPE_INT64 zero_data: true } } } ]
response_cache { enable: True }
model_transaction_policy { decoupled: False }
"""
FULL_OPTIONS = ServingOptions(
    max_batch_size=8,
    predictors=3,
    reshapes={
        "k": Reshape(outer=(-1, 1), inner=(-1,)),
        "scores": Reshape(outer=(-1, 3), inner=(-1, 1, 3, 1)),
    },
    labels={"scores": ("tabby cat", "", "café")},
)
LABELS = "tabby cat\r\n\r\ncafé\r\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def as_json(text):
    """Through Triton's own schema, which also shows that the text is a valid configuration."""
    config = text_format.Parse(text, stock.ModelConfig())
    options = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
    return json_format.MessageToJson(config, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_full_configuration(tmp_path, encoding, line_end):
    texts = {"m/config.pbtxt": f"# A comment\n{FULL}".replace("\n", line_end), "m/labels.txt": LABELS}
    write(tmp_path, {name: text.encode(encoding) for name, text in texts.items()})
    write(
        tmp_path, {f"m/{n}/net.onnx": "" for n in ("2", "9", "011", "old")} | {"m/10/net.onnx/model.onnx": ""}
    )
    (model,), refusals = read_repository(tmp_path)
    assert refusals == {}
    assert (model.name, model.recipe, model.options) == ("m", {"precision": "fp16"}, FULL_OPTIONS)
    assert model.versions == {9: tmp_path / "m/9/net.onnx", 10: tmp_path / "m/10/net.onnx/model.onnx"}


def test_json_gives_the_same_settings():
    config = parse_json(as_json(FULL))
    assert recipe_options(config) == {"precision": "fp16"}
    assert serving_options(config, {"labels.txt": LABELS.encode()}.get) == FULL_OPTIONS


def test_parameters_set_the_recipe():
    given = {"precision": "bf16,fp32", "tolerance": "0.03", "keep_io_types": "false", "shapes": "x=1:2:4"}
    config = json.loads(as_json(FULL))
    config["parameters"] = {key: {"string_value": value} for key, value in given.items()}
    recipe = Recipe.parse(**recipe_options(parse_json(json.dumps(config))))
    assert (recipe.precision, recipe.tolerance, recipe.keep_io_types) == (("bf16", "fp32"), 0.03, False)
    assert recipe.shapes["x"].max == (4,)


@pytest.mark.parametrize("text, rows", [("", None), ('max_batch_size: 0 input { name: "x" }', 0)])
def test_batching_is_off_only_where_tensors_are_described(text, rows):
    assert serving_options(parse_pbtxt(text.encode()), {}.get) == ServingOptions(max_batch_size=rows)


@pytest.mark.parametrize(
    "policy, versions",
    [
        (None, [10]),
        ("all {}", [1, 3, 10]),
        ("latest { num_versions: 5 }", [1, 3, 10]),
        ("specific { versions: [1, 3, 4] }", [1, 3]),
    ],
)
def test_version_policy(tmp_path, policy, versions):
    write(tmp_path, {f"m/{n}/model.onnx": "" for n in (0, 1, 3, 10)})
    if policy:
        write(tmp_path, {"m/config.pbtxt": f"version_policy {{ {policy} }}"})
    assert list(read_repository(tmp_path)[0][0].versions) == versions


@pytest.mark.parametrize(
    "text, named",
    [
        ('backend: "python"', "backend 'python'"),
        ('platform: "tensorrt_plan"', "platform 'tensorrt_plan'"),
        ('ensemble_scheduling { step [ { model_name: "a" model_version: -1 } ] }', "ensemble_scheduling"),
        ("sequence_batching { }", "sequence_batching"),
        ("sequence_batching { oldest { max_candidate_sequences: 4 } }", "sequence_batching"),
        ('batch_input [ { kind: BATCH_ITEM_SHAPE target_name: "s" } ]', "batch_input"),
        ('input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch on 'x'"),
        ('output { name: "y" is_shape_tensor: true }', "is_shape_tensor on 'y'"),
        ("model_transaction_policy { decoupled: true }", "decoupled"),
        ('model_operations { op_library_filename: "ops.so" }', "model_operations"),
        ('cc_model_filenames { key: "7.5" value: "t4.onnx" }', "cc_model_filenames"),
        ('model_repository_agents { agents { name: "checksum" parameters { key: "a" } } }', "agents"),
    ],
)
def test_what_we_lack_is_refused_by_name(text, named):
    with pytest.raises(Unsupported, match=named):
        parse_pbtxt(text.encode())
    with pytest.raises(Unsupported, match=named):
        parse_json(as_json(text))


@pytest.mark.parametrize(
    "text", ["", "[1]", "3", "null", '{"max_batch_size": "many"}', '{"input": [3]}', "[" * 10**5]
)
def test_bad_json(text):
    with pytest.raises(InvalidInput, match="not a valid model configuration"):
        parse_json(text)


def test_each_bad_model_is_refused_alone(tmp_path):
    configs = {
        "typo": ("\nmax_batchsize: 8", '2:1 .* no field named "max_batchsize"'),
        "cut": ("input [ { name: ", "not a valid model configuration"),
        "python": ('backend: "python"', "backend 'python'"),
        "negative": ("max_batch_size: -1", "negative"),
        "policy": ("version_policy { specific { versions: 7 } }", r"none of the versions \[1\]"),
        "precision": ('parameters { key: "precision" value { string_value: "fp12" } }', "fp12"),
        "reshape": ('input { name: "x" dims: [4] reshape { shape: [2, 3] } }', "cannot be reshaped"),
        "unlabelled": ('output { name: "y" label_filename: "l.txt" }', "'l.txt' is missing"),
        "labels": ('output { name: "y" label_filename: "../README.md" }', "outside the model's folder"),
        "filename": ('default_model_filename: "../../good/1/model.onnx"', "outside the model's folder"),
    }
    for name, (text, _) in configs.items():
        write(tmp_path, {f"{name}/config.pbtxt": text, f"{name}/1/model.onnx": ""})
    others = [
        "good/1/model.onnx",
        "plan/1/model.plan",
        "flat/model.onnx",
        "README.md",
        ".git/x",
        "__MACOSX/x",
    ]
    models, refusals = read_repository(write(tmp_path, dict.fromkeys(others, "")))
    assert [model.name for model in models] == ["good"]
    causes = {name: cause for name, (_, cause) in configs.items()}
    causes |= {"plan": "no ONNX file model.onnx; it holds model.plan", "flat": "no version"}
    assert refusals.keys() == causes.keys()
    for name, cause in causes.items():
        assert re.search(cause, refusals[name]), refusals[name]


@pytest.mark.parametrize(
    "files, expected",
    [
        (["m/1/model.onnx"], True),
        (["m/config.pbtxt"], True),
        (["1/model.onnx"], True),
        (["config.pbtxt", "1/net.onnx"], True),
        (["model.onnx", "config.pbtxt"], False),
        (["onnx/model.onnx", "logs/1/events"], False),
        ([], False),
    ],
)
def test_is_repository(tmp_path, files, expected):
    assert is_repository(write(tmp_path, dict.fromkeys(files, ""))) is expected
    assert not any(is_repository(tmp_path / name) for name in [*files, "absent", "n" * 300])
