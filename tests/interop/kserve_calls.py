"""Calls a server with KServe's clients and prints what they return. Runs in KServe's own environment."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput


def request(model, binary):
    array = np.array([b"a", "é".encode()], object) if model == "text" else np.ones((2, 4), np.float32)
    tensor = InferInput("x", list(array.shape), "BYTES" if model == "text" else "FP32")
    tensor.set_data_from_numpy(array, binary_data=binary)
    outputs = [RequestedOutput("y", {"binary_data": binary})]
    return InferRequest(model, [tensor], request_id="k1", request_outputs=outputs)


async def probe(client, infer, *address):
    found = {
        "health": [await client.is_server_live(*address), await client.is_server_ready(*address)],
        "ready": [await client.is_model_ready(*address, model) for model in ("double", "nothing")],
    }
    for model in ("double", "text"):
        for binary in (False, True):
            response = await infer(request(model, binary))
            found.setdefault(model, []).append([response.id, response.outputs[0].as_numpy().tolist()])
    return found


async def main(grpc_address, url):
    async with (
        InferenceGRPCClient(grpc_address) as grpc,
        InferenceRESTClient(RESTConfig(protocol="v2")) as rest,
    ):
        found = {
            "grpc": await probe(grpc, grpc.infer),
            "rest": await probe(rest, lambda message: rest.infer(url, message, message.model_name), url),
        }
    print(json.dumps(found, default=bytes.decode))


asyncio.run(main(*sys.argv[1:]))
