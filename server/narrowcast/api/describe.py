"""The protocol's descriptions of the server and its models, for every transport."""

from narrowcast import __version__
from narrowcast.registry.views import Description
from narrowcast.serving.binding import wire_shape
from narrowcast_client.protos.inference_pb2 import ModelMetadataResponse, ServerMetadataResponse
from narrowcast_client.protos.model_config_pb2 import ModelConfig, ModelTensorReshape

_PLATFORM = "onnxruntime_onnx"  # what Triton's clients know an ONNX model as
_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "statistics",
)


def server_metadata(shared_memory: bool) -> ServerMetadataResponse:
    extensions = [*_EXTENSIONS, *["system_shared_memory"] * shared_memory]
    return ServerMetadataResponse(name="narrowcast", version=__version__, extensions=extensions)


def model_metadata(name: str, model: Description) -> ModelMetadataResponse:
    """`name` keeps any precision that it was asked with: perf_analyzer sends its requests to this one."""
    reply = ModelMetadataResponse(name=name, versions=map(str, model.versions), platform=_PLATFORM)
    for tensors, specs in ((reply.inputs, model.signature.inputs), (reply.outputs, model.signature.outputs)):
        for spec in specs:
            tensors.add(name=spec.name, datatype=spec.datatype, shape=wire_shape(spec))
    return reply


def model_config(name: str, model: Description) -> ModelConfig:
    """A model that is batched has a max_batch_size, and then its dims leave out the batch axis."""
    rows = model.options.max_batch_size
    if rows is None:
        # Triton's clients add the batch axis to every input, and cannot work with one that has no other.
        plain = all(len(wire_shape(spec)) > 1 and not spec.optional for spec in model.signature.inputs)
        rows = model.batch_limit if model.batch_limit > 1 and plain else 0
    config = ModelConfig(name=name, platform=_PLATFORM, backend="narrowcast", max_batch_size=rows)
    config.parameters["precision"].string_value = model.precision
    if rows and model.batch_limit > 1:
        config.dynamic_batching.SetInParent()
    for tensors, specs in ((config.input, model.signature.inputs), (config.output, model.signature.outputs)):
        for spec in specs:
            data_type = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
            tensors.add(name=spec.name, data_type=data_type, dims=wire_shape(spec)[bool(rows) :])
            if reshape := model.options.reshapes.get(spec.name):
                tensors[-1].reshape.MergeFrom(ModelTensorReshape(shape=reshape.inner[bool(rows) :]))
    if model.options.predictors:
        config.instance_group.add(count=model.options.predictors)
    for tensor, spec in zip(config.input, model.signature.inputs, strict=True):
        tensor.optional = spec.optional
    return config
