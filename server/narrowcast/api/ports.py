"""Listening sockets."""

import resource
import socket

from narrowcast.errors import InvalidInput, Unavailable


def resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """The one address that every port listens on. IPv4 wins, as more clients reach `localhost` by it."""
    try:
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot listen on {host!r}: {error}") from None
    return family, str(address[0])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(purpose: str, host: str, port: int) -> socket.socket:
    family, address = resolve(host)
    try:
        return socket.create_server(
            (address, port), family=family, backlog=1024, dualstack_ipv6=address == "::"
        )
    except OSError as error:
        raise Unavailable(
            f"cannot listen for {purpose} on {join_address(address, port)}: {error.strerror}"
        ) from None


def allow_open_files(count: int) -> None:
    """The usual soft limit of 1024 would be reached long before the limit on connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
