"""Runs many requests over one stream, with a bounded number in flight, and answers in their order."""

import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Mapping
from typing import NamedTuple

from narrowcast_client.bundles import FULL_BYTES, MAX_REQUESTS
from narrowcast_client.channels import Stream
from narrowcast_client.errors import (
    ClientError,
    InvalidArgument,
    ResourceExhausted,
    Unavailable,
    stream_error,
)
from narrowcast_client.inference import Inference
from narrowcast_client.messages import Call, Inputs, Signature, inputs_of, pack, unpack
from narrowcast_client.protos.bulk_pb2 import Bundle
from narrowcast_client.protos.inference_pb2 import ModelStreamInferResponse
from narrowcast_client.servers import deadline_in
from narrowcast_client.values import Outputs

Requests = Iterable[Inputs] | AsyncIterable[Inputs]

_WINDOW_BYTES = 64 * 2**20
_LINGER = 0.005  # seconds between bundles, past which a slow source's requests leave one by one
_GRACE = 1.0  # seconds for the server to report a timeout itself, which keeps the stream alive


class _Sent(NamedTuple):
    id: str
    request: bytes  # in a bundle of its own
    signature: Signature


class Pipeline:
    """The stream is the fast path only.

    A request that it cannot settle (the signature changed, its bundle was too large, or the server went away)
    is run again alone, where those cases are already handled. Inference changes nothing, so that is safe.
    """

    def __init__(self, inference: Inference, call: Call, timeout: float | None) -> None:
        self._inference = inference
        self._timeout = None if deadline_in(timeout) is None else timeout
        self._call = call._replace(
            timeout_us=0 if self._timeout is None else max(1, int(self._timeout * 1e6))
        )
        self._stream: Stream | None = None
        self._pending: deque[_Sent] = deque()
        self._pending_bytes = 0
        self._count = 0
        self._unsent: list[bytes] = []  # the newest of those pending
        self._unsent_bytes, self._flushed = 0, 0.0
        self._replies: deque[bytes] = deque()
        self._last_bundled: int | None = None  # set once bundles prove too much for the server's limits

    async def run(self, requests: Requests, window: int) -> AsyncGenerator[Outputs | ClientError, None]:
        """Yields the error of a request that fails alone, and raises one that would fail them all."""
        if isinstance(requests, Mapping):
            raise InvalidArgument("infer_many takes an iterable of requests, such as a list of dicts")
        if window < 1:
            raise InvalidArgument(f"the window must be 1 or more; got {window}")
        source = aiter(requests) if isinstance(requests, AsyncIterable) else _as_async(requests)
        try:
            while True:
                try:
                    inputs = await anext(source)
                except Exception as end:
                    # Even when the source fails, what it gave before gets its answers.
                    while self._pending:
                        yield await self._next()
                    if isinstance(end, StopAsyncIteration):
                        return
                    raise
                if not await self._send(inputs, min(window // 2, MAX_REQUESTS)):
                    while self._pending:
                        yield await self._next()
                    yield await self._alone(inputs)
                while self._pending and (
                    len(self._pending) >= window or self._pending_bytes >= _WINDOW_BYTES or not self._stream
                ):
                    yield await self._next()
        finally:
            self._drop_stream()

    async def _send(self, inputs: Inputs, together: int) -> bool:
        """With half a window in a bundle, the server works on one while the next is made."""
        call = self._call
        signature = await self._inference.signature(call.model, call.version, deadline_in(self._timeout))
        self._count += 1
        request_id = str(self._count)
        try:
            request = pack(call, signature, inputs, request_id, bundled=True)
        except InvalidArgument:
            return False
        if self._stream is None:
            patience = None if self._timeout is None else self._timeout + _GRACE
            self._stream = await self._inference.servers.open("/narrowcast.Bulk/Infer", patience=patience)
        self._unsent.append(request)
        self._unsent_bytes += len(request)
        full = len(self._unsent) >= together or self._unsent_bytes >= FULL_BYTES
        if full or self._last_bundled or time.monotonic() - self._flushed > _LINGER:
            self._flush()
        self._pending.append(_Sent(request_id, request, signature))
        self._pending_bytes += len(request)
        return True

    def _flush(self) -> None:
        if self._stream:
            self._stream.send(b"".join(self._unsent))  # bundles merge, and a lone one is not copied
        self._unsent, self._unsent_bytes, self._flushed = [], 0, time.monotonic()

    async def _next(self) -> Outputs | ClientError:
        if len(self._unsent) == len(self._pending):
            self._flush()
        sent = self._pending.popleft()
        self._pending_bytes -= len(sent.request)
        result = await self._from_stream(sent)
        if result is None:
            return await self._alone(inputs_of(Bundle.FromString(sent.request).messages[0]))
        return result

    async def _from_stream(self, sent: _Sent) -> Outputs | ClientError | None:
        while not self._replies:
            try:
                data = await self._stream.receive() if self._stream else None
            except Unavailable:
                data = None
            except ResourceExhausted:
                data, self._last_bundled = None, self._last_bundled or self._count
            if data is None:
                self._drop_stream()
                return None
            self._replies.extend(Bundle.FromString(data).messages)
        reply = ModelStreamInferResponse.FromString(self._replies.popleft())
        response = reply.infer_response
        if response.id != sent.id:
            raise ClientError(f"the server answered request {response.id!r} where {sent.id!r} was due")
        if reply.error_message:
            error = stream_error(reply.error_message)
            if isinstance(error, Unavailable):
                self._drop_stream()
                return None
            if isinstance(error, ResourceExhausted):
                self._last_bundled = self._last_bundled or self._count
                return error if int(sent.id) > self._last_bundled else None
            if isinstance(error, InvalidArgument):
                call, deadline = self._call, deadline_in(self._timeout)
                current = await self._inference.read_signature(call.model, call.version, deadline)
                return error if current == sent.signature else None
            return error
        return unpack(response, response.raw_output_contents)

    async def _alone(self, inputs: Inputs) -> Outputs | ClientError:
        try:
            return await self._inference.run(self._call, inputs, self._timeout)
        except Unavailable:
            raise
        except ClientError as error:
            return error

    def _drop_stream(self) -> None:
        if self._stream is not None:
            self._stream.cancel()
            self._stream = None
        self._replies.clear()
        self._flush()  # to nobody: those pending are run again alone


async def _as_async(requests: Iterable[Inputs]) -> AsyncIterator[Inputs]:
    for inputs in requests:
        yield inputs
