"""Chooses among a client's addresses, and retries the calls that are safe to repeat."""

import itertools
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import grpc

from narrowcast_client.channels import Channel, Stream
from narrowcast_client.errors import DeadlineExceeded, InvalidArgument, Unavailable
from narrowcast_client.values import Tls

INFERENCE = "/inference.GRPCInferenceService/"
REGISTRY = "/narrowcast.Registry/"

_PAUSES = (0.0, 0.15, 0.35)  # before each pass over the addresses, in seconds
_REST = 2.0  # how long an address that failed is tried last


class Servers:
    """Replicas of one server, taken in turn. Safe to share between threads."""

    def __init__(self, kind: type[Channel], address: str | Sequence[str], token: str | None, tls: bool | Tls):
        self.offload = kind.offload
        self._kind = kind
        self._addresses = _addresses(address)
        self._credentials = _credentials(Tls() if tls is True else tls) if tls else None
        token = (token or "").strip()  # one read from a file ends in a newline
        if not (token.isascii() and token.isprintable()):
            raise InvalidArgument("a token must be printable ASCII")
        self._headers = (("authorization", f"Bearer {token}"),) if token else None
        self._channels: dict[str, Channel] = {}
        self._failed_at: dict[str, float] = {}
        self._turns = itertools.count()
        self._lock = threading.Lock()
        self._closed = False

    async def ask(self, method: str, request: bytes, timeout: float | None) -> bytes:
        """Makes a call that changes nothing, on whichever server answers."""
        return (await self._first_answer(method, request, timeout))[1]

    async def tell(self, method: str, request: bytes, timeout: float | None) -> bytes:
        """Makes a call that changes something. It is sent once: a lost reply does not say what happened."""
        deadline = deadline_in(timeout)
        channel = await self._live_channel(timeout)
        return await channel.call(method, request, time_left(deadline))

    async def open(
        self, method: str, *, timeout: float | None = None, patience: float | None = None
    ) -> Stream:
        deadline = deadline_in(timeout)
        channel = await self._live_channel(patience if timeout is None else timeout)
        return channel.open(method, timeout=time_left(deadline), patience=patience)

    async def close(self) -> None:
        with self._lock:
            self._closed = True
            channels, self._channels = self._channels, {}
        for channel in channels.values():
            await channel.close()

    async def _live_channel(self, timeout: float | None) -> Channel:
        return (await self._first_answer(INFERENCE + "ServerLive", b"", timeout))[0]

    async def _first_answer(
        self, method: str, request: bytes, timeout: float | None
    ) -> tuple[Channel, bytes]:
        deadline = deadline_in(timeout)
        failures: dict[str, Unavailable] = {}
        for pause in _PAUSES:
            if pause:
                if deadline is not None and time.monotonic() + pause >= deadline:
                    break
                await self._kind.sleep(pause)
            for address in self._in_turn():
                channel = self._channels.get(address) or self._connect(address)
                try:
                    return channel, await channel.call(method, request, time_left(deadline))
                except Unavailable as error:
                    self._failed_at[address] = time.monotonic()
                    failures[address] = error
                except DeadlineExceeded:
                    self._failed_at[address] = time.monotonic()  # a host that is gone refuses nothing
                    raise
        raise Unavailable("; ".join(map(str, failures.values())))

    def _in_turn(self) -> list[str]:
        addresses = self._addresses
        if len(addresses) == 1:
            return addresses
        since = time.monotonic() - _REST
        resting = [address for address in addresses if self._failed_at.get(address, since) > since]
        fresh = [address for address in addresses if address not in resting]
        first = next(self._turns) % (len(fresh) or 1)
        return fresh[first:] + fresh[:first] + resting

    def _connect(self, address: str) -> Channel:
        # On first use, so that an AsyncClient can be made before its event loop.
        with self._lock:
            if self._closed:
                raise InvalidArgument("the client is closed")
            if address not in self._channels:
                self._channels[address] = self._kind(address, self._credentials, self._headers)
            return self._channels[address]


def deadline_in(timeout: float | None) -> float | None:
    # gRPC turns a very long or infinite timeout into one that has passed.
    return None if timeout is None or timeout > 1e9 else time.monotonic() + timeout


def time_left(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - time.monotonic()


def _addresses(given: str | Sequence[str]) -> list[str]:
    parts = (given if isinstance(given, str) else ",".join(given)).split(",")
    addresses = list(dict.fromkeys(part.strip() for part in parts if part.strip()))
    if not addresses or any(part.startswith(("http://", "https://", "grpc://")) for part in addresses):
        raise InvalidArgument(f"an address is HOST:PORT, such as localhost:8001; got {given!r}")
    return addresses


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.cert is None) != (tls.key is None):
        raise InvalidArgument("a client certificate and its key must be given together")
    try:
        ca, key, cert = (
            None if path is None else Path(path).read_bytes() for path in (tls.ca, tls.key, tls.cert)
        )
    except OSError as error:
        raise InvalidArgument(f"cannot read the TLS file {error.filename}: {error.strerror}") from None
    return grpc.ssl_channel_credentials(ca, key, cert)
