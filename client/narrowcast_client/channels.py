"""A gRPC channel to one server, carrying bytes, in a blocking and an asyncio form.

This is the only part of the client that is written twice. Both forms have the same `async` methods, but the
blocking one never suspends, so `Client` can run the code above it to the end without an event loop.
"""

import asyncio
import ipaddress
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import cache
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

import grpc

from narrowcast_client.bundles import FULL_BYTES
from narrowcast_client.errors import ClientError, DeadlineExceeded, error_for

T = TypeVar("T")
Headers = tuple[tuple[str, str], ...] | None

MAX_MESSAGE_BYTES = 256 * 2**20
_MADE_UP_STATUS = "Internal error from Core"
_OPTIONS = {
    "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES + 2 * FULL_BYTES,  # one that ends a bundle
    # By default gRPC waits up to two minutes before it notices that a server is back.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 5000,  # despite its name, the time allowed for one attempt
    "grpc.use_local_subchannel_pool": 1,  # or a new client inherits the back-off of an older one
}


class Stream(Protocol):
    def send(self, message: bytes | None) -> None:
        """Queues a message without waiting. None is the last."""

    async def drain(self) -> bool:
        """Waits until gRPC has taken what is queued. False if the call has ended."""

    async def receive(self) -> bytes | None:
        """The next reply, or None after the last."""

    def cancel(self) -> None:
        """Ends the call if it still runs. Every stream needs this in the end."""


class Channel(Protocol):
    def __init__(
        self, address: str, credentials: grpc.ChannelCredentials | None, headers: Headers
    ) -> None: ...

    async def call(self, method: str, request: bytes, timeout: float | None) -> bytes: ...

    def open(self, method: str, *, timeout: float | None = None, patience: float | None = None) -> Stream:
        """`timeout` bounds the whole call, and `patience` each wait for a reply."""

    async def close(self) -> None: ...

    @staticmethod
    async def sleep(seconds: float) -> None: ...

    @staticmethod
    async def offload(work: Callable[[], T]) -> T:
        """Runs slow work where it does not hold up an event loop."""


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends, as none does on a blocking channel."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    coroutine.close()
    raise TypeError("Client cannot wait for an async iterable; use AsyncClient")


class BlockingChannel:
    def __init__(self, address: str, credentials: grpc.ChannelCredentials | None, headers: Headers) -> None:
        self._address, self._headers = address, headers
        self._channel = _connect(grpc, address, credentials)
        self._unary = cache(self._channel.unary_unary)

    async def call(self, method: str, request: bytes, timeout: float | None) -> bytes:
        try:
            reply: bytes = self._unary(method)(request, timeout=timeout, metadata=self._headers)
        except grpc.RpcError as error:
            raise _translated(error, self._address) from None
        return reply

    def open(self, method: str, *, timeout: float | None = None, patience: float | None = None) -> Stream:
        start = self._channel.stream_stream(method)
        return _BlockingStream(lambda source: start(source, timeout, self._headers), self._address, patience)

    async def close(self) -> None:
        self._channel.close()

    @staticmethod
    async def sleep(seconds: float) -> None:
        time.sleep(seconds)

    @staticmethod
    async def offload(work: Callable[[], T]) -> T:
        return work()


class _BlockingStream:
    def __init__(self, start: Callable[[Iterator[bytes]], Any], address: str, patience: float | None) -> None:
        self._address, self._patience = address, patience
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._taken, self._ended = threading.Event(), threading.Event()
        self._waiting_since: float | None = None
        self._stalled = False
        self.send: Callable[[bytes | None], None] = self._outbox.put
        self._call = start(self._messages())
        self._call.add_done_callback(self._on_end)
        if patience is not None:
            threading.Thread(target=self._watch, args=(patience,), daemon=True).start()

    def _messages(self) -> Iterator[bytes]:
        for message in iter(self._outbox.get, None):
            if not self._taken.is_set():
                self._taken.set()
            yield message

    def _on_end(self, _call: object) -> None:
        self._ended.set()
        self._taken.set()

    def _watch(self, patience: float) -> None:
        # A blocking read takes no timeout of its own.
        while not self._ended.wait(patience / 8):
            if (since := self._waiting_since) is not None and time.monotonic() - since > patience:
                self._stalled = True
                self._call.cancel()

    async def drain(self) -> bool:
        self._taken.clear()
        if not (self._outbox.empty() or self._ended.is_set()):
            self._taken.wait()
        return not self._ended.is_set()

    async def receive(self) -> bytes | None:
        self._waiting_since = time.monotonic()
        try:
            return next(self._call, None)
        except grpc.RpcError as error:
            raise (_silent(self._address) if self._stalled else _translated(error, self._address)) from None
        finally:
            self._waiting_since = None

    def cancel(self) -> None:
        self._call.cancel()
        self.send(None)  # frees gRPC's sending thread


class AsyncioChannel:
    """Belongs to the event loop in which it is made."""

    def __init__(self, address: str, credentials: grpc.ChannelCredentials | None, headers: Headers) -> None:
        self._address, self._headers = address, headers
        self._channel = _connect(grpc.aio, address, credentials)
        self._unary = cache(self._channel.unary_unary)

    async def call(self, method: str, request: bytes, timeout: float | None) -> bytes:
        try:
            reply: bytes = await self._unary(method)(request, timeout=timeout, metadata=self._headers)
        except grpc.RpcError as error:
            raise _translated(error, self._address) from None
        return reply

    def open(self, method: str, *, timeout: float | None = None, patience: float | None = None) -> Stream:
        start = self._channel.stream_stream(method)
        return _AsyncioStream(lambda source: start(source, timeout, self._headers), self._address, patience)

    async def close(self) -> None:
        await self._channel.close()

    @staticmethod
    async def sleep(seconds: float) -> None:
        await asyncio.sleep(seconds)

    @staticmethod
    async def offload(work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)


class _AsyncioStream:
    def __init__(
        self, start: Callable[[AsyncIterator[bytes]], Any], address: str, patience: float | None
    ) -> None:
        self._address, self._patience = address, patience
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._taken = asyncio.Event()
        self.send: Callable[[bytes | None], None] = self._outbox.put_nowait
        self._status: tuple[grpc.StatusCode, str] | None = None
        self._call = start(self._messages())
        self._call.add_done_callback(self._on_end)

    def _on_end(self, call: Any) -> None:
        self._status = finish(call.code()), finish(call.details())
        self._taken.set()

    async def _messages(self) -> AsyncIterator[bytes]:
        while (message := await self._outbox.get()) is not None:
            self._taken.set()
            yield message

    async def drain(self) -> bool:
        self._taken.clear()
        if not (self._outbox.empty() or self._call.done()):
            await self._taken.wait()
        return not self._call.done()

    async def receive(self) -> bytes | None:
        try:
            async with asyncio.timeout(self._patience):
                reply = await self._call.read()
        except TimeoutError:
            raise _silent(self._address) from None
        except grpc.RpcError:
            code, details = await self._real_status()
            if code is grpc.StatusCode.OK:
                return None
            raise _error(code, details, self._address) from None
        return reply if isinstance(reply, bytes) else None

    async def _real_status(self) -> tuple[grpc.StatusCode, str]:
        """When a write meets the end of the call, grpc.aio makes up a status of its own.

        The later of the two replaces the earlier, so the server's is either the first or about to come.
        """
        status, deadline = self._status, time.monotonic() + 1
        while status is None or (status[1] == _MADE_UP_STATUS and time.monotonic() < deadline):
            await asyncio.sleep(0.001)
            status = await self._call.code(), await self._call.details()
        return status

    def cancel(self) -> None:
        self._call.cancel()
        self.send(None)  # ends gRPC's sending task


def _connect(api: Any, address: str, credentials: grpc.ChannelCredentials | None) -> Any:
    # gRPC would send even a loopback connection to the environment's `http_proxy`.
    options = [*_OPTIONS.items(), ("grpc.enable_http_proxy", int(not _is_local(address)))]
    if credentials is None:
        return api.insecure_channel(address, options)
    return api.secure_channel(address, credentials, options)


def _is_local(address: str) -> bool:
    try:
        host = urlsplit(f"//{address.rpartition('/')[2]}").hostname or ""
        return host == "localhost" or (ip := ipaddress.ip_address(host)).is_loopback or ip.is_unspecified
    except ValueError:
        return False


def _translated(error: grpc.RpcError, address: str) -> ClientError:
    return _error(error.code(), error.details() or "", address)


def _error(code: grpc.StatusCode, details: str, address: str) -> ClientError:
    unavailable = code is grpc.StatusCode.UNAVAILABLE
    return error_for(code.name, f"{address} is unavailable: {details}" if unavailable else details)


def _silent(address: str) -> ClientError:
    return DeadlineExceeded(f"{address} did not answer within the timeout")
