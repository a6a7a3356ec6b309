"""KServe on loopback: `kserve_server.py --grpc_port N --http_port N`, with MODELS={name: path} as JSON."""

import json
import logging
import os

import grpc
import kserve
import uvicorn
from kserve.utils.numpy_codec import from_np_dtype
from session import Session


class Model(kserve.Model):
    def __init__(self, name, path):
        super().__init__(name)
        self.session = Session(path)
        self.ready = True

    async def predict(self, payload, headers=None):
        results = self.session({tensor.name: tensor.as_numpy() for tensor in payload.inputs})
        outputs = []
        for name, array in results.items():
            outputs.append(kserve.InferOutput(name, list(array.shape), from_np_dtype(array.dtype)))
            outputs[-1].set_data_from_numpy(array, binary_data=payload.from_grpc)
        return kserve.InferResponse(
            payload.id or "", self.name, outputs, use_binary_outputs=payload.from_grpc
        )


def listen_on_loopback():
    """KServe binds every interface, and has no setting for it."""
    add_port, configure = grpc.aio._server.Server.add_insecure_port, uvicorn.Config.__init__
    grpc.aio._server.Server.add_insecure_port = lambda self, to: add_port(
        self, f"127.0.0.1:{to.split(':')[-1]}"
    )
    uvicorn.Config.__init__ = lambda *given, **options: configure(*given, **options | {"host": "127.0.0.1"})


if __name__ == "__main__":
    listen_on_loopback()
    logging.disable(logging.INFO)  # or each call is logged
    models = [Model(*model) for model in json.loads(os.environ["MODELS"]).items()]
    kserve.ModelServer(enable_latency_logging=False).start(models)
