"""The service inference.GRPCInferenceService."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from narrowcast.api.budget import check_size
from narrowcast.api.calls import explained
from narrowcast.api.inference import Wishes, wait
from narrowcast.api.protocol import Protocol
from narrowcast.api.rpc.messages import read_request, write_response
from narrowcast.api.rpc.window import Window
from narrowcast.errors import NarrowcastError, Unavailable
from narrowcast.metrics import UNROUTED
from narrowcast.serving.request import Response
from narrowcast.settings import Settings
from narrowcast_client.protos.inference_pb2 import ModelInferRequest, ModelStreamInferResponse

_NO_DEADLINE = 1e8  # grpcio reports none as centuries
_IDLE_SECONDS = 1.0

Context = grpc.ServicerContext
_Pending = tuple[str, int, Future[Response], Wishes | None]


class InferenceService:
    def __init__(self, protocol: Protocol, settings: Settings) -> None:
        self._protocol, self._inference = protocol, protocol.inference
        self._limit = settings.max_message_size

    def __getattr__(self, method: str) -> Any:
        """The calls that are the same over HTTP."""
        return getattr(self._protocol, method)

    def ModelInfer(self, message: ModelInferRequest, context: Context) -> bytes:
        answer, wishes = self._submit(message, _deadline(context), context, inline=True)
        return self._reply(wait(answer, context), wishes, message.id, in_stream=False)

    def ModelStreamInfer(
        self, messages: Iterator[ModelInferRequest], context: Context
    ) -> Iterator[bytes | ModelStreamInferResponse]:
        """A second thread reads ahead, so that the stream's requests can share batches."""
        window = Window()
        pending: SimpleQueue[_Pending | Exception | None] = SimpleQueue()
        deadline = _deadline(context)

        def read() -> None:
            try:
                for message in messages:
                    answer, wishes = self._submit(message, deadline, context, inline=False)
                    size = message.ByteSize()
                    pending.put((message.id, size, answer, wishes))
                    window.enter(answer, size)
                pending.put(None)
            except Exception as error:
                pending.put(error)

        context.add_callback(window.close)
        threading.Thread(target=read, name="stream", daemon=True).start()
        try:
            while item := self._next(pending):
                request_id, size, answer, wishes = item
                try:
                    yield self._reply(wait(answer), wishes, request_id, in_stream=True)
                except Exception as cause:
                    error = explained(cause)
                    yield ModelStreamInferResponse(
                        error_message=f"{error.code}: {error}"[:8000], infer_response={"id": request_id}
                    )
                window.leave(answer, size)
        finally:
            window.close()

    def _next(self, pending: SimpleQueue[_Pending | Exception | None]) -> _Pending | None:
        while True:
            try:
                item = pending.get(timeout=_IDLE_SECONDS)
            except Empty:
                if self._protocol.registry.stopping:  # an idle stream would hold up the drain
                    raise Unavailable("the server is stopping") from None
                continue
            if isinstance(item, Exception):
                raise item
            return item

    def _submit(
        self, message: ModelInferRequest, deadline: float | None, context: Context, inline: bool
    ) -> tuple[Future[Response], Wishes | None]:
        inference = self._inference
        try:
            request, wishes = read_request(message, deadline, inference)
        except NarrowcastError as error:
            UNROUTED.labels(error.code).inc()
            failed: Future[Response] = Future()
            failed.set_exception(error)
            return failed, None
        if inference.traced:
            request.traceparent = str(dict(context.invocation_metadata()).get("traceparent", ""))
        return inference.submit(request, inline), wishes

    def _reply(self, response: Response, wishes: Wishes | None, request_id: str, in_stream: bool) -> bytes:
        shared = self._inference.grant(wishes, response) if wishes else ()
        data = write_response(response, request_id, shared, in_stream)
        check_size("the response", len(data), self._limit)  # grpcio's own check would end a stream
        return data


def _deadline(context: Context) -> float | None:
    remaining = context.time_remaining()
    return time.monotonic() + remaining if remaining < _NO_DEADLINE else None
