"""Runs single requests, binding their inputs by each model's cached signature."""

from narrowcast_client.errors import InvalidArgument
from narrowcast_client.framing import parse_apart
from narrowcast_client.messages import Call, Inputs, Signature, pack, unpack
from narrowcast_client.protos.inference_pb2 import (
    ModelInferResponse,
    ModelMetadataRequest,
    ModelMetadataResponse,
)
from narrowcast_client.servers import INFERENCE, Servers, deadline_in, time_left
from narrowcast_client.values import Outputs

_MODEL_INFER = INFERENCE + "ModelInfer"
_CACHED_SIGNATURES = 4096


class Inference:
    """A rollout can change a model's inputs at any moment, so a refused request reads its signature again."""

    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        self._signatures: dict[tuple[str, str], Signature] = {}

    async def run(self, call: Call, inputs: Inputs, timeout: float | None) -> Outputs:
        deadline = deadline_in(timeout)
        signature = await self.signature(call.model, call.version, deadline)
        tried = set()
        while True:
            try:
                request = pack(call, signature, inputs)
                reply = await self.servers.ask(_MODEL_INFER, request, time_left(deadline))
                return unpack(*parse_apart(ModelInferResponse, reply, "raw_output_contents"))
            except InvalidArgument:
                tried.add(signature)
                signature = await self.read_signature(call.model, call.version, deadline)
                if signature in tried:
                    raise

    async def signature(self, model: str, version: str, deadline: float | None) -> Signature:
        cached = self._signatures.get((model, version))
        return await self.read_signature(model, version, deadline) if cached is None else cached

    async def metadata(self, model: str, version: str, timeout: float | None) -> ModelMetadataResponse:
        request = ModelMetadataRequest(name=model, version=version).SerializeToString()
        reply = await self.servers.ask(INFERENCE + "ModelMetadata", request, timeout)
        return ModelMetadataResponse.FromString(reply)

    async def read_signature(self, model: str, version: str, deadline: float | None) -> Signature:
        metadata = await self.metadata(model, version, time_left(deadline))
        signature = tuple((tensor.name, tensor.datatype) for tensor in metadata.inputs)
        if len(self._signatures) >= _CACHED_SIGNATURES:
            self._signatures.clear()
        self._signatures[model, version] = signature
        return signature
