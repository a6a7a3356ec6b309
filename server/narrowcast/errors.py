"""Errors that reach users. Each class carries its status, and each message names the cause."""


class NarrowcastError(Exception):
    """Takes the message as its only argument, so that it crosses process boundaries unchanged."""

    code = "INTERNAL"  # the name of a gRPC status code
    http_status = 500


class InvalidInput(NarrowcastError, ValueError):
    """A request, model, recipe or sample file is wrong."""

    code = "INVALID_ARGUMENT"
    http_status = 400


class NotFound(NarrowcastError):
    code = "NOT_FOUND"
    http_status = 404


class Refused(NarrowcastError):
    """The input is valid, but this precision or device cannot serve it. Trying again changes nothing."""

    code = "FAILED_PRECONDITION"
    http_status = 400


class Exhausted(NarrowcastError):
    """A stated limit is reached: a queue, a size, memory or disk."""

    code = "RESOURCE_EXHAUSTED"
    http_status = 429


class TooLarge(Exhausted):
    """Unlike a full queue, this does not pass: the same message fails again."""

    http_status = 413


class Expired(NarrowcastError):
    code = "DEADLINE_EXCEEDED"
    http_status = 504


class Cancelled(NarrowcastError):
    code = "CANCELLED"
    http_status = 499


class Unavailable(NarrowcastError):
    """Not now: starting, stopping, unloaded, or the store cannot be reached."""

    code = "UNAVAILABLE"
    http_status = 503


class Damaged(NarrowcastError):
    """Bytes do not match their checksum, or a stored record cannot be read."""

    code = "DATA_LOSS"


class Unauthenticated(NarrowcastError):
    code = "UNAUTHENTICATED"
    http_status = 401


class Forbidden(NarrowcastError):
    code = "PERMISSION_DENIED"
    http_status = 403


class Unsupported(NarrowcastError):
    code = "UNIMPLEMENTED"
    http_status = 501


class DeviceLost(NarrowcastError):
    """The device cannot run anything again in this process, so its worker is replaced."""

    code = "UNAVAILABLE"
    http_status = 503
