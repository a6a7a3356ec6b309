"""Routes each gRPC call but inference: admission and auth before its message is read, then its status."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from narrowcast.api.access import Access, Right
from narrowcast.api.calls import Policy, explained
from narrowcast.errors import Cancelled, InvalidInput, NarrowcastError, Unavailable, Unsupported
from narrowcast.lanes import Lane
from narrowcast.metrics import UNROUTED

# Clients drop a status that overflows their metadata limit, and a byte may take three there.
_DETAIL_BYTES = 2400
STOPPING = "the server is stopping"
_Message = TypeVar("_Message", bound=Message)


class Dispatcher(grpc.GenericRpcHandler):
    """A service is an object with a method for each call."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._stopping = False
        self._under_way: dict[object, str] = {}  # with the peer of each
        self._routes: dict[str, tuple[grpc.RpcMethodHandler[Any, Any], Lane, Right | None]] = {}

    def mount(
        self, descriptor: ServiceDescriptor, service: object, policy: Callable[[str], Policy], name: str = ""
    ) -> None:
        for method in descriptor.methods:
            rule = policy(method.name)
            behaviour = getattr(service, method.name, None)
            handler = (
                _handler(method, self._tracked(behaviour), rule.lane)
                if behaviour
                else _refusal(Unsupported(f"narrowcast does not support {method.name}"))
            )
            guarded = None if self._access.is_open(rule.right) else rule.right
            self._routes[f"/{name or descriptor.full_name}/{method.name}"] = handler, rule.lane, guarded

    def service(self, call: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        """Runs on grpcio's polling thread, so it must be quick."""
        try:
            if call.method not in self._routes:
                raise Unsupported(f"narrowcast does not support {call.method[:200]}")
            handler, lane, right = self._routes[call.method]
            if right:
                self._access.check(right, str(dict(call.invocation_metadata).get("authorization", "")))
            lane.admit()
        except NarrowcastError as error:
            UNROUTED.labels(error.code).inc()
            return _refusal(error.with_traceback(None))
        return handler

    def stop(self) -> None:
        self._stopping = True

    def busy_peers(self) -> list[str]:
        return list(self._under_way.values())

    def _tracked(self, behaviour: Callable[..., Any]) -> Callable[..., Any]:
        def tracked(request: Any, context: grpc.ServicerContext) -> Any:
            key = object()
            self._under_way[key] = context.peer()  # before the check, so that no call runs unseen by a drain
            if self._stopping or not context.add_callback(
                functools.partial(self._under_way.__delitem__, key)
            ):
                del self._under_way[key]
                raise Unavailable(STOPPING) if self._stopping else Cancelled("the caller went away")
            return behaviour(request, context)

        return tracked


def parse(kind: type[_Message], data: bytes) -> _Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise malformed(kind) from None


def malformed(kind: type[Message]) -> InvalidInput:
    return InvalidInput(f"the message is not a valid {kind.DESCRIPTOR.name}")


def details_of(error: NarrowcastError) -> str:
    return str(error).encode(errors="replace")[:_DETAIL_BYTES].decode(errors="ignore")


def _handler(
    method: MethodDescriptor, behaviour: Callable[..., Any], lane: Lane
) -> "grpc.RpcMethodHandler[Any, Any]":
    read = functools.partial(parse, GetMessageClass(method.input_type))

    def unary(data: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            return bytes(behaviour(read(data), context).SerializeToString())
        except Exception as error:
            _abort(context, error)

    def streaming(data: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            for reply in behaviour(map(read, data) if method.client_streaming else read(data), context):
                yield reply.SerializeToString()
        except Exception as error:
            _abort(context, error)

    for function in (unary, streaming):
        function.experimental_thread_pool = lane  # type: ignore[union-attr]
    if not method.server_streaming:
        return grpc.unary_unary_rpc_method_handler(unary)
    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(streaming)
    return grpc.unary_stream_rpc_method_handler(streaming)


def _refusal(error: NarrowcastError) -> "grpc.RpcMethodHandler[Any, Any]":
    """A streaming handler starts before any message arrives, so this neither waits for one nor holds it."""
    return grpc.stream_unary_rpc_method_handler(lambda _, context: _abort(context, error))


def _abort(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    if isinstance(error, grpc.RpcError):  # reading from a caller that has gone
        error = Cancelled("the caller went away")
    error = explained(error)
    context.abort(grpc.StatusCode[error.code], details_of(error))
