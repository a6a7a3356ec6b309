"""Models and clients that the protocol's tests share."""

import http.client
import json
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from google.protobuf.json_format import MessageToDict
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from narrowcast_client.codec import DTYPES
from tests.networks import network

X = np.arange(8, dtype=np.float32).reshape(2, 4)
HTTP_STATUS = {
    "INVALID_ARGUMENT": "400",
    "FAILED_PRECONDITION": "400",
    "NOT_FOUND": "404",
    "UNIMPLEMENTED": "501",
    "DEADLINE_EXCEEDED": "504",
}
_ONNX_TYPES = {"FP16": "float16", "BF16": "bfloat16", "FP32": "float", "FP64": "double", "BYTES": "string"}


def echo():
    """Has an input named after each datatype, and gives it back as NAME_out."""
    types = {name: _ONNX_TYPES.get(name, name.lower()) for name in DTYPES}
    inputs = ", ".join(f"{kind}[{name}_n] {name}" for name, kind in types.items())
    outputs = ", ".join(f"{kind}[{name}_n] {name}_out" for name, kind in types.items())
    return network(f"({inputs}) => ({outputs}) {{ {' '.join(f'{n}_out = Identity({n})' for n in types)} }}")


def extremes():
    """Values for `echo` that a careless encoding would change."""
    values = {"BOOL": [True, False], "BYTES": ["naïve \0 text".encode(), b""]}
    for name, dtype in DTYPES.items():
        if dtype.kind in "iu":
            values[name] = [np.iinfo(dtype).min, np.iinfo(dtype).max - 2, np.iinfo(dtype).max]
    floats = [0.1, -0.0, 6e-8, 60000.0, np.nan, np.inf, -np.inf]
    return {name: np.array(values.get(name, floats), dtype) for name, dtype in DTYPES.items()}


class Triton:
    """tritonclient over one transport. Calls that it does not define go to the stock client."""

    def __init__(self, server, transport):
        self.transport = transport
        self.module = getattr(tritonclient, transport)
        self.client = self.module.InferenceServerClient(server.addresses[transport])

    def __getattr__(self, name):
        return getattr(self.client, name)

    def input(self, name, array, **options):
        tensor = self.module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        return tensor.set_data_from_numpy(array, **options)

    def output(self, name, **options):
        return self.module.InferRequestedOutput(name, **options)

    def run(self, model, x=X, **options):
        return self.client.infer(model, [self.input("x", x)], **options)

    def ask(self, call, *arguments):
        """The reply as a dictionary or a list. Over gRPC, 64-bit numbers are strings in it."""
        return as_dict(getattr(self.client, call)(*arguments))

    def index(self):
        reply = self.ask("get_model_repository_index")
        return reply["models"] if isinstance(reply, dict) else reply

    @contextmanager
    def fails(self, code, words):
        with pytest.raises(InferenceServerException, match=words) as caught:
            yield
        assert caught.value.status() == (
            HTTP_STATUS[code] if self.transport == "http" else f"StatusCode.{code}"
        )


def as_dict(reply):
    return reply if isinstance(reply, dict | list) else MessageToDict(reply, preserving_proto_field_name=True)


def answered_by(result):
    """The version and the precision."""
    response = as_dict(result.get_response())
    precision = response["parameters"]["precision"]
    return response["model_version"], precision if isinstance(precision, str) else precision["string_param"]


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: http.client.HTTPMessage

    @property
    def json(self):
        return json.loads(self.body)


def fetch(server, path, body=None, **headers):
    """A GET, or with a body a POST. Header names have underscores for hyphens."""
    with closing(http.client.HTTPConnection(server.http, timeout=120)) as connection:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, named)
        reply = connection.getresponse()
        return Answer(reply.status, reply.read(), reply.headers)


def json_request(x=X, **fields):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}], **fields}
