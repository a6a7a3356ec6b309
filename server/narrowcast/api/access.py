"""Who may call what, on every transport, and the record of who changed the registry."""

import contextlib
import hmac
import ipaddress
import logging
from collections.abc import Iterator
from enum import Enum

from narrowcast.api.ports import resolve
from narrowcast.errors import Forbidden, NarrowcastError, Unauthenticated
from narrowcast.settings import Settings

_audit = logging.getLogger("narrowcast.audit")


class Right(Enum):
    NONE = "health"
    INFER = "inference, and reading the registry"
    ADMIN = "changing the registry"


class Access:
    """Rights come from tokens and from where the server listens, never from a caller's address."""

    def __init__(self, settings: Settings) -> None:
        self.loopback = ipaddress.ip_address(resolve(settings.host)[1]).is_loopback
        self.host = settings.host
        self._admin = settings.admin_token
        self._infer = settings.infer_token

    def is_open(self, right: Right) -> bool:
        """Whether anyone has the right, with no token."""
        if right is Right.ADMIN:
            return self.loopback and not self._admin and not self._infer
        return right is Right.NONE or not self._infer

    def check(self, right: Right, authorization: str) -> None:
        """`authorization` is the header's value. The admin token opens everything."""
        if self.is_open(right):
            return
        token = _token(authorization)
        is_admin, may_infer = _matches(token, self._admin), _matches(token, self._infer)
        if is_admin or (may_infer and right is Right.INFER):
            return
        if right is Right.ADMIN and not self._admin:
            cause = "has an inference token" if self.loopback else "listens beyond loopback"
            raise Forbidden(f"the registry is read-only: the server {cause}, and has no --admin-token")
        if may_infer:
            raise Forbidden("changing the registry needs the admin token, not the inference token")
        needed = "the admin token" if right is Right.ADMIN else "a token"
        problem = "the token is wrong" if token else f"this call needs {needed}"
        raise Unauthenticated(f"{problem}; send it as `authorization: Bearer TOKEN` (--token)")

    def knows(self, authorization: str) -> bool:
        """Whether the header carries one of the tokens."""
        token = _token(authorization)
        return _matches(token, self._admin) or _matches(token, self._infer)


def _token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _matches(given: str, secret: str | None) -> bool:
    return bool(secret) and hmac.compare_digest(given.encode(errors="replace"), str(secret).encode())


@contextlib.contextmanager
def audited(action: str, peer: str, model: str, **details: object) -> Iterator[dict[str, object]]:
    """Writes one line for an attempted change. The body may add to the details."""
    result = "INTERNAL"
    try:
        yield details
        result = "OK"
    except NarrowcastError as error:
        result = error.code
        raise
    finally:
        extra = "".join(f" {key}={value!r:.200}" for key, value in details.items() if value)
        _audit.info("audit: %s model=%r%s peer=%s result=%s", action, model[:200], extra, peer, result)
