"""Reads and writes model files."""

import math
import os
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from narrowcast.errors import InvalidInput
from narrowcast.graph.facts import optional_inputs
from narrowcast.graph.validate import MAX_NESTING, check_structure, check_text, densify, drop_map_types
from narrowcast.graph.walk import all_tensors, map_tensors, reference_to
from narrowcast_client.framing import field_start

MAX_PROTO_BYTES = (1 << 31) - 1  # protobuf's own limit
SINGLE_FILE_BYTES = 1 << 30  # heavier models are saved with external data
_COPIED_BYTES = 64 << 20  # as are models with more than this in tensors that cannot be streamed inline
_SMALL_BYTES = 1024  # shape inference reads small tensors, and only from the model's own file
_ALIGNMENT = 4096  # lets engines map external tensors


def load_model(path: Path | str) -> ir.Model:
    """Raises InvalidInput with the cause. External data stays on disk, so its files must outlive the model.

    Nodes come sorted, and an input that still has an initializer is one that a request may override.
    """
    path = Path(path)
    proto = _parse(path)
    try:
        check_text(proto)
        drop_map_types(proto)
        densify(proto)
        model = ir.serde.deserialize_model(proto)
        map_tensors(model, lambda tensor: _checked(tensor, path))
    except InvalidInput:
        raise
    except (ir.serde.SerdeError, ValueError, TypeError, IndexError, KeyError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InvalidInput(f"the ONNX model is corrupt: {str(cause)[:300]}") from None
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    check_structure(model)
    optional = optional_inputs(model)
    inputs = [value for value in model.graph.inputs if not value.is_initializer() or value in optional]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # the first in which a weight need not be an input
    return model


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > MAX_PROTO_BYTES:
            raise InvalidInput("an ONNX file cannot exceed 2 GiB; save the weights as external data")
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read the model file: {error.strerror}") from None
    if not data:
        raise InvalidInput("the model file is empty")
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise InvalidInput(f"the model nests too deeply; the limit is {MAX_NESTING} levels") from None
        raise InvalidInput(f"the file is not an ONNX model: {_likely_format(data)}") from None
    if not proto.HasField("graph"):
        raise InvalidInput("the file is not an ONNX model, or is truncated: it holds no graph")
    if not proto.opset_import:
        raise InvalidInput("the ONNX model is truncated or corrupt: it names no opset")
    return proto


def _likely_format(data: bytes) -> str:
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
    if data.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04")):
        return "it is a zip archive or a pickle, such as a PyTorch checkpoint; export it to ONNX first"
    return "it is truncated, corrupt or in another format"


def _checked(tensor: ir.TensorProtocol, model_path: Path) -> ir.TensorProtocol:
    if min(tensor.shape.numpy(), default=0) < 0:
        raise ValueError(f"tensor {tensor.name!r} has a negative dimension")
    if isinstance(tensor, ir.ExternalTensor):
        return _located(tensor, model_path)
    if tensor.dtype == ir.DataType.STRING:
        tensor.numpy()
    elif (held := len(tensor.tobytes())) != tensor.nbytes:
        raise ValueError(f"tensor {tensor.name!r} holds {held} bytes, and its shape needs {tensor.nbytes}")
    return tensor


def _located(tensor: ir.ExternalTensor, model_path: Path) -> ir.ExternalTensor:
    """The tensor, by its resolved path. onnx_ir's own check would refuse the links that caches make."""
    location = PurePosixPath(tensor.location)
    what = f"external data {str(location)!r} of tensor {tensor.name!r}"
    file = Path(os.path.realpath(model_path.parent / location))
    # In a hub's cache the model and its data are both links into one folder of blobs.
    homes = (model_path.parent.resolve(), model_path.resolve().parent)
    escapes = location.is_absolute() or Path(os.path.normpath(location)).parts[:1] == ("..",)
    if escapes or not any(file.is_relative_to(home) for home in homes):
        raise InvalidInput(f"{what} points outside the model's folder")
    if not os.path.isfile(file):
        raise InvalidInput(f"{what} is missing")
    if tensor.length and tensor.length != tensor.nbytes:
        raise InvalidInput(f"{what} is {tensor.length} bytes long, and its shape needs {tensor.nbytes}")
    offset, size = tensor.offset or 0, file.stat().st_size
    if offset < 0 or offset + tensor.nbytes > size:
        raise InvalidInput(f"{what} is truncated: {size} bytes, where {offset + tensor.nbytes} are needed")
    return reference_to(tensor, str(file), offset)


def weight_bytes(model: ir.Model) -> int:
    return sum(map(_size, all_tensors(model)))


def _size(tensor: ir.TensorProtocol) -> int:
    return sum(map(len, tensor.string_data())) if isinstance(tensor, ir.StringTensor) else tensor.nbytes


def save_model(model: ir.Model, path: Path | str, *, single_file_bytes: int = SINGLE_FILE_BYTES) -> None:
    """Writes one file, or for a heavy model also `NAME.data` beside it. Copies one weight at a time."""
    path = Path(path)
    model = model.clone()
    streamed = [value for value in model.graph.initializers.values() if _is_bulk(value.const_value)]
    total = weight_bytes(model)
    copied = total - sum(value.const_value.nbytes for value in streamed if value.const_value is not None)
    # Written aside and then moved, since the model may still be reading the files that it replaces.
    with TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        draft = Path(folder, path.name)
        if total <= single_file_bytes and copied <= _COPIED_BYTES:
            with draft.open("wb") as file:
                _write_inline(model, streamed, file)
        else:
            data = _unused_data_path(model, path)
            with Path(folder, data.name).open("wb") as file:
                map_tensors(model, lambda tensor: _moved_out(tensor, file, data.name))
            draft.write_bytes(ir.serde.serialize_model(model).SerializeToString())
            Path(folder, data.name).replace(data)
        draft.replace(path)


def _is_bulk(tensor: ir.TensorProtocol | None) -> bool:
    return tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes > _SMALL_BYTES


def _unused_data_path(model: ir.Model, path: Path) -> Path:
    files = {tensor.path for tensor in all_tensors(model) if isinstance(tensor, ir.ExternalTensor)}
    taken = {Path(file).resolve() for file in files}
    data = path.with_name(f"{path.name}.data")
    while data.resolve() in taken:
        data = data.with_name(f"{data.name}_")
    return data


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if isinstance(tensor, ir.ExternalTensor):
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
    return tensor


def _write_tensor(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    if isinstance(tensor, ir.ExternalTensor):
        tensor.tofile(file)  # from file to file, without mapping it
    else:
        file.write(tensor.tobytes())


def _moved_out(tensor: ir.TensorProtocol, file: BinaryIO, location: str) -> ir.TensorProtocol:
    if not _is_bulk(tensor):
        return _in_memory(tensor)
    offset = file.seek(math.ceil(file.tell() / _ALIGNMENT) * _ALIGNMENT)
    _write_tensor(tensor, file)
    return reference_to(tensor, location, offset)


def _write_inline(model: ir.Model, streamed: list[ir.Value], file: BinaryIO) -> None:
    """Frames the large initializers by hand: serializing a whole ModelProto would copy them twice."""
    frames: list[tuple[bytes, ir.TensorProtocol]] = []
    for value in streamed:
        tensor = value.const_value
        assert tensor is not None
        head = onnx.TensorProto(name=value.name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())
        start = head.SerializeToString() + field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
        start = field_start(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(start) + tensor.nbytes) + start
        frames.append((start, tensor))
        del model.graph.initializers[head.name]
    map_tensors(model, _in_memory)
    proto = ir.serde.serialize_model(model)
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    length = len(graph) + sum(len(start) + tensor.nbytes for start, tensor in frames)
    # The opsets go last, as usual, so that a file cut short anywhere fails to load.
    tail = onnx.ModelProto(opset_import=proto.opset_import).SerializeToString()
    proto.ClearField("opset_import")
    file.write(proto.SerializeToString() + field_start(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
    for start, tensor in frames:
        file.write(start)
        _write_tensor(tensor, file)
    file.write(tail)
