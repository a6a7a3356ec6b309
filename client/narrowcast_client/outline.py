"""Finds the external data that an ONNX file names, by walking its protobuf framing.

Parsing the file would need the onnx package, and would copy up to 2 GB of inline weights. The walk steps
over them.
"""

from mmap import mmap

from narrowcast_client.framing import fields

# For each ONNX message, the numbers of the fields that can lead to a tensor, and what they hold.
_CHILDREN = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_MODEL_IR_VERSION, _MODEL_GRAPH = 1, 7
_TENSOR_EXTERNAL_DATA, _TENSOR_DATA_LOCATION, _EXTERNAL = 13, 14, 1
_ENTRY_KEY, _ENTRY_VALUE = 1, 2


def external_data(data: mmap) -> dict[str, int]:
    """Each location that a tensor names, with the size that the file there must at least have.

    Raises ValueError with a cause that reads on from the file's name.
    """
    whole = slice(0, len(data))
    _check_is_model(data, whole)
    sizes: dict[str, int] = {}
    pending = [("model", whole)]
    try:
        while pending:
            kind, span = pending.pop()
            if kind != "tensor":
                children = _CHILDREN[kind]
                for number, value, _ in fields(data, span):
                    if number in children and isinstance(value, slice):
                        pending.append((children[number], value))
            elif (entries := _external_entries(data, span)) is not None:
                location = entries.get("location", "")
                end = int(entries.get("offset") or 0) + int(entries.get("length") or 0)
                sizes[location] = max(end, sizes.get(location, 0))
    except ValueError as error:
        raise ValueError(f"is corrupt: {error}") from None
    return sizes


def _check_is_model(data: mmap, whole: slice) -> None:
    kinds: dict[int, type] = {}
    problem = "it holds no graph"
    try:
        for number, value, _ in fields(data, whole):
            kinds[number] = type(value)
    except ValueError as error:
        if kinds.get(_MODEL_IR_VERSION) is int:
            raise ValueError(f"is truncated or corrupt: {error}") from None
        problem = "it is not in ONNX's protobuf format"
    if kinds.get(_MODEL_GRAPH) is not slice or kinds.get(_MODEL_IR_VERSION) is not int:
        raise ValueError(f"is not an ONNX model: {problem}")


def _external_entries(data: mmap, tensor: slice) -> dict[str, str] | None:
    entries = {}
    external = False
    for number, value, _ in fields(data, tensor):
        if number == _TENSOR_DATA_LOCATION:
            external = value == _EXTERNAL
        elif number == _TENSOR_EXTERNAL_DATA and isinstance(value, slice):
            entry = {
                key: data[text].decode() for key, text, _ in fields(data, value) if isinstance(text, slice)
            }
            entries[entry.get(_ENTRY_KEY, "")] = entry.get(_ENTRY_VALUE, "")
    return entries if external else None
