"""Ends gRPC's connections from beneath it, each as soon as it has nothing under way.

gRPC's own shutdown answers CANCELLED, which no client retries, to every call that is sent before the client
has heard of it. A connection that ends gives UNAVAILABLE, and the client turns to another replica.
"""

import contextlib
import fcntl
import os
import socket
import stat
from collections.abc import Iterable, Iterator

_SIOCOUTQNSD = 0x894B  # asks for the bytes that a socket has yet to send


def stop_listening(port: int) -> None:
    for descriptor, found in _sockets(port):
        if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            with socket.socket() as unused:  # gRPC still owns the number, and will close it
                os.dup2(unused.fileno(), descriptor, inheritable=False)


def hang_up(port: int, busy_peers: Iterable[str], patient: bool = True) -> bool:
    """Spares the peers that gRPC names so, and if patient those with bytes yet to be sent. Says if it did."""
    busy = {peer.rpartition(":")[2] for peer in busy_peers}
    spared = False
    for _, connection in _sockets(port):
        with contextlib.suppress(OSError):  # the peer has gone
            peer = str(connection.getpeername()[1])
            if peer in busy or (patient and any(fcntl.ioctl(connection, _SIOCOUTQNSD, bytes(4)))):
                spared = True
            else:
                connection.shutdown(socket.SHUT_WR)
    return spared


def _sockets(port: int) -> Iterator[tuple[int, socket.socket]]:
    """This process's TCP sockets on a port. Each is a duplicate, as a number may be reused at any moment."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):  # closing a file's duplicate may drop a lock
                continue
            duplicate = os.dup(descriptor)
        except OSError:
            continue
        try:
            found = socket.socket(fileno=duplicate)
        except OSError:
            os.close(duplicate)
            continue
        with found:
            tcp = found.family in (socket.AF_INET, socket.AF_INET6) and found.type == socket.SOCK_STREAM
            if tcp and found.getsockname()[1] == port:
                yield descriptor, found
