"""What holds for a call on every transport: the right that it needs, its lane, and how it fails."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from narrowcast.api.access import Right
from narrowcast.errors import NarrowcastError
from narrowcast.lanes import Lane
from narrowcast.registry.router import MAX_WAITING
from narrowcast.settings import Settings

_log = logging.getLogger(__name__)


class Caller(Protocol):
    """The part of a gRPC call's context that an HTTP connection has too."""

    def peer(self) -> str: ...

    def is_active(self) -> bool: ...

    def add_callback(self, callback: Callable[[], None]) -> bool:
        """Calls back when the caller goes away. False, with no call, if it has already."""


@dataclass(frozen=True)
class Policy:
    right: Right
    lane: Lane


def policies(settings: Settings) -> Callable[[str], Policy]:
    """One transport's policies, by the call's gRPC name."""
    read = Policy(Right.INFER, Lane("metadata", 256))
    change = Policy(Right.ADMIN, Lane("registry", 32))
    named = {
        # There is room for a full queue and all waiters, and still for callers of other models.
        "ModelInfer": Policy(Right.INFER, Lane("inference", settings.max_queue + MAX_WAITING + 256)),
        "ModelStreamInfer": Policy(Right.INFER, Lane("streaming", 256)),
        "Watch": Policy(Right.NONE, Lane("health watch", 256)),
        **dict.fromkeys(("Check", "ServerLive", "ServerReady"), Policy(Right.NONE, Lane("health", 256))),
        **dict.fromkeys(("Upload", "Load", "Unload", "Promote", "Delete"), change),
        **dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload"), change),
    }
    return lambda method: named.get(method, read)


def explained(error: Exception) -> NarrowcastError:
    """What to tell the caller. An error that we did not foresee goes to the log instead."""
    if isinstance(error, NarrowcastError):
        return error
    _log.error("a call failed", exc_info=error)
    return NarrowcastError("internal error; see the server's log")
