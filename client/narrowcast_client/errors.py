"""What the client raises: one class for each gRPC status that the server answers with."""


class ClientError(Exception):
    """The base of them all, and itself the error for a status that has no class."""

    code = "INTERNAL"  # the name of the gRPC status code


class InvalidArgument(ClientError, ValueError):
    code = "INVALID_ARGUMENT"


class NotFound(ClientError):
    code = "NOT_FOUND"


class FailedPrecondition(ClientError):
    """Refused, such as a precision that misses its tolerance. Trying again changes nothing."""

    code = "FAILED_PRECONDITION"


class ResourceExhausted(ClientError):
    """A queue is full, or a size limit is passed."""

    code = "RESOURCE_EXHAUSTED"


class DeadlineExceeded(ClientError, TimeoutError):
    code = "DEADLINE_EXCEEDED"


class Cancelled(ClientError):
    code = "CANCELLED"


class Unavailable(ClientError, ConnectionError):
    """No server answered, or the model does not serve now."""

    code = "UNAVAILABLE"


class DataLoss(ClientError):
    code = "DATA_LOSS"


class Unauthenticated(ClientError):
    code = "UNAUTHENTICATED"


class PermissionDenied(ClientError):
    code = "PERMISSION_DENIED"


class Unimplemented(ClientError):
    code = "UNIMPLEMENTED"


_BY_CODE = {kind.code: kind for kind in ClientError.__subclasses__()}


def error_for(code: str, message: str) -> ClientError:
    error = _BY_CODE.get(code, ClientError)(message)
    error.code = code
    return error


def stream_error(text: str) -> ClientError:
    """The error of one request on a stream, which the server writes as "CODE: cause"."""
    code, _, message = text.partition(": ")
    return (
        error_for(code, message) if message and code.isidentifier() and code.isupper() else ClientError(text)
    )
