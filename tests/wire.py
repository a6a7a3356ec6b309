"""Calls made message by message, for requests that no client would build."""

import hashlib

import grpc
import numpy as np

from narrowcast_client import codec
from narrowcast_client.protos.inference_pb2 import ModelInferRequest, ModelInferResponse
from narrowcast_client.protos.registry_pb2 import UploadReply, UploadRequest

INFER = "/inference.GRPCInferenceService/ModelInfer"


def request(model, inputs, **fields):
    """`inputs` maps names to arrays, or lists (name, array) pairs."""
    message = ModelInferRequest(model_name=model, **fields)
    for name, array in inputs.items() if isinstance(inputs, dict) else inputs:
        array = np.asarray(array)
        message.inputs.add(name=name, datatype=codec.datatype_of(array.dtype), shape=array.shape)
        message.raw_input_contents.append(codec.encode(array))
    return message


class Wire:
    def __init__(self, address):
        self.channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        self.infer = self.channel.unary_unary(
            INFER, ModelInferRequest.SerializeToString, ModelInferResponse.FromString
        )
        self.upload = self.channel.stream_stream(
            "/narrowcast.Registry/Upload", UploadRequest.SerializeToString, UploadReply.FromString
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def error(self, message, **options):
        """The status name and the text with which a request fails."""
        failure = self.infer.future(message, **options).exception()
        assert failure is not None, "the request succeeded"
        return failure.code().name, failure.details()


def output(response, position=0):
    tensor = response.outputs[position]
    return codec.decode(tensor.name, tensor.datatype, tensor.shape, response.raw_output_contents[position])


def upload_parts(name, files, recipe="{}"):
    """The messages of an upload, from contents by file name."""
    yield UploadRequest(header={"name": name, "recipe_json": recipe})
    for path, data in files.items():
        yield UploadRequest(file={"path": path, "size": len(data)})
        yield UploadRequest(chunk=data)
        yield UploadRequest(sha256=hashlib.sha256(data).hexdigest())
