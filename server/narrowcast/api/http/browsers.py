"""Keeps web pages away from a loopback port, which a browser on the same machine lets any of them reach."""

import functools
import ipaddress
from collections.abc import Mapping

from narrowcast.errors import Forbidden


def refuse_pages(headers: Mapping[bytes, bytes], own_name: str) -> None:
    """For a request that has no token. A page can neither forge nor drop these headers."""
    if b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
        raise Forbidden("a request from a web page needs a token")
    # A page whose own name has been pointed at this machine still sends that name.
    if not _is_local(host := headers.get(b"host", b"localhost")[:300], own_name):
        raise Forbidden(
            f"the server listens on loopback, so a request for the host {host.decode('latin-1')!r} needs a "
            "token; a proxy can instead send `Host: localhost`"
        )


@functools.lru_cache(16)
def _is_local(host: bytes, own_name: str) -> bool:
    text = host.decode("latin-1").lower()
    name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.removesuffix(".") in ("localhost", own_name.lower())
    return True
