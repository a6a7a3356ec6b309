"""The service inference.GRPCInferenceService."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue

import grpc

from narrowcast.api import describe
from narrowcast.api.rpc.messages import read_request, write_response
from narrowcast.errors import Cancelled, NarrowcastError
from narrowcast.metrics import UNROUTED
from narrowcast.registry.registry import Registry
from narrowcast.serving.request import Response
from narrowcast_client.protos import inference_pb2 as pb
from narrowcast_client.protos.inference_pb2 import ModelInferRequest

_NO_DEADLINE = 1e8  # grpcio reports none as centuries
# A stream stops reading while this much of it is unanswered.
_WINDOW_REQUESTS, _WINDOW_BYTES = 128, 64 << 20

Context = grpc.ServicerContext


class InferenceService:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def ServerLive(self, request: pb.ServerLiveRequest, context: Context) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=self._registry.live)

    def ServerReady(self, request: pb.ServerReadyRequest, context: Context) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._registry.ready)

    def ModelReady(self, request: pb.ModelReadyRequest, context: Context) -> pb.ModelReadyResponse:
        return pb.ModelReadyResponse(ready=self._registry.views.is_ready(request.name, request.version))

    def ServerMetadata(
        self, request: pb.ServerMetadataRequest, context: Context
    ) -> pb.ServerMetadataResponse:
        return describe.server_metadata()

    def ModelMetadata(self, request: pb.ModelMetadataRequest, context: Context) -> pb.ModelMetadataResponse:
        return describe.model_metadata(self._registry.views.describe(request.name, request.version))

    def ModelConfig(self, request: pb.ModelConfigRequest, context: Context) -> pb.ModelConfigResponse:
        model = self._registry.views.describe(request.name, request.version)
        return pb.ModelConfigResponse(config=describe.model_config(model))

    def ModelInfer(self, message: ModelInferRequest, context: Context) -> bytes:
        answer = self._submit(message, _deadline(context), inline=True)
        if not answer.done() and not context.add_callback(answer.cancel):  # type: ignore[arg-type]
            answer.cancel()
        return write_response(_result(answer), message.id)

    def ModelStreamInfer(
        self, messages: Iterator[ModelInferRequest], context: Context
    ) -> Iterator[bytes | pb.ModelStreamInferResponse]:
        """A second thread reads ahead, so that the stream's requests can share batches."""
        window = _Window()
        pending: SimpleQueue[tuple[str, int, Future[Response]] | Exception | None] = SimpleQueue()
        deadline = _deadline(context)

        def read() -> None:
            try:
                for message in messages:
                    size = message.ByteSize()
                    answer = self._submit(message, deadline, inline=False)
                    pending.put((message.id, size, answer))
                    window.enter(answer, size)
                pending.put(None)
            except Exception as error:
                pending.put(error)

        context.add_callback(window.close)
        threading.Thread(target=read, name="stream", daemon=True).start()
        try:
            while item := pending.get():
                if isinstance(item, Exception):
                    raise item
                request_id, size, answer = item
                try:
                    yield write_response(_result(answer), request_id, in_stream=True)
                except NarrowcastError as error:
                    yield pb.ModelStreamInferResponse(
                        error_message=f"{error.code}: {error}", infer_response={"id": request_id}
                    )
                window.leave(answer, size)
        finally:
            window.close()

    def _submit(self, message: ModelInferRequest, deadline: float | None, inline: bool) -> Future[Response]:
        try:
            return self._registry.submit(read_request(message, deadline), inline)
        except NarrowcastError as error:
            UNROUTED.labels(error.code).inc()
            failed: Future[Response] = Future()
            failed.set_exception(error)
            return failed


class _Window:
    """The requests of one stream that are not yet answered."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: set[Future[Response]] = set()
        self._size = 0
        self._closed = False

    def enter(self, answer: Future[Response], size: int) -> None:
        """Returns once there is room for another."""
        with self._changed:
            self._open ^= {answer}  # a quick answer may leave before it enters
            self._size += size
            while not self._closed and (len(self._open) >= _WINDOW_REQUESTS or self._size >= _WINDOW_BYTES):
                self._changed.wait()
        if self._closed:
            answer.cancel()
            raise Cancelled("the caller went away")

    def leave(self, answer: Future[Response], size: int) -> None:
        with self._changed:
            self._open ^= {answer}
            self._size -= size
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            unanswered = list(self._open)
            self._changed.notify()
        for answer in unanswered:
            answer.cancel()


def _deadline(context: Context) -> float | None:
    remaining = context.time_remaining()
    return time.monotonic() + remaining if remaining < _NO_DEADLINE else None


def _result(answer: Future[Response]) -> Response:
    try:
        return answer.result()
    except CancelledError:
        raise Cancelled("the caller went away") from None
