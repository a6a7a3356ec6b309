"""The ASGI application: admission and auth before a body is read, then the work on a lane's thread.

The event loop only moves bytes and answers health probes, so nothing that a call does can hold up another.
"""

import asyncio
from collections.abc import Callable

from starlette import routing
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from narrowcast.api.access import Access, Right
from narrowcast.api.budget import Budget, Hold, check_size
from narrowcast.api.calls import Policy, explained, policies
from narrowcast.api.http.browsers import refuse_pages
from narrowcast.api.http.exchange import JSON, Call, Reply, json_reply
from narrowcast.api.http.routes import routes
from narrowcast.api.protocol import Protocol
from narrowcast.errors import Cancelled, NarrowcastError, Unauthenticated
from narrowcast.metrics import UNROUTED
from narrowcast.settings import Settings

_PIECE = 256 << 10  # of a reply, so that a slow reader does not make the transport copy all of it


def make_app(protocol: Protocol, access: Access, settings: Settings) -> ASGIApp:
    policy, budget = policies(settings), protocol.inference.budget
    router = routing.Router(
        [
            routing.Route(
                route.path,
                _Endpoint(route.handler, policy(route.method), access, budget, settings.max_message_size),
                methods=route.verbs.split(),
            )
            for route in routes(protocol)
        ],
        redirect_slashes=False,
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = app  # with which the router raises, and leaves the reply to us
        try:
            await router(scope, receive, send)
        except HTTPException as miss:
            allowed = [(key.encode(), value.encode()) for key, value in (miss.headers or {}).items()]
            hint = f"use {allowed[0][1].decode()}" if allowed else "routes start with /v2"
            reply = json_reply({"error": f"there is no {scope['method']} {scope['path'][:200]!r}; {hint}"})
            await _send(Reply(reply.parts, miss.status_code, [JSON, *allowed]), send)

    return app


class _Endpoint:
    def __init__(
        self, handler: Callable[[Call], Reply], policy: Policy, access: Access, budget: Budget, limit: int
    ) -> None:
        self._handler, self._right, self._lane = handler, policy.right, policy.lane
        self._access, self._budget, self._limit = access, budget, limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Hold(self._budget) as hold:
            call = Call(
                scope["path_params"], dict(scope["headers"]), scope["state"]["caller"], [], hold, self._limit
            )
            if self._right is Right.NONE:
                call.headers = {}  # a probe's body is never read
                reply = self._handle(call)
            else:
                try:
                    self._admit(call)
                    await self._read(call, receive)
                    self._lane.admit()  # again, as others came while the body did
                except NarrowcastError as error:
                    UNROUTED.labels(error.code).inc()
                    call.chunks.clear()
                    reply = _failure(error)
                else:
                    reply = await self._hand_over(call)
            await _send(reply, send)

    def _admit(self, call: Call) -> None:
        authorization = call.headers.get(b"authorization", b"").decode("latin-1")
        self._access.check(self._right, authorization)
        if self._access.loopback and not (authorization and self._access.knows(authorization)):
            refuse_pages(call.headers, self._access.host)
        self._lane.admit()
        announced = int(call.headers.get(b"content-length", 0))  # the parser has checked its form
        check_size("the request", announced, self._limit)
        call.hold.admit(announced)

    async def _read(self, call: Call, receive: Receive) -> None:
        size, more = 0, True
        while more:
            event = await receive()
            if event["type"] != "http.request":
                raise Cancelled("the caller went away")
            chunk, more = event["body"], event["more_body"]
            check_size("the request", size := size + len(chunk), self._limit)
            if size > call.hold.size:  # its length was not announced
                call.hold.admit(size - call.hold.size)
            call.chunks.append(chunk)

    def _hand_over(self, call: Call) -> asyncio.Future[Reply]:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[Reply] = loop.create_future()
        self._lane.submit(lambda: loop.call_soon_threadsafe(done.set_result, self._handle(call)))
        return done

    def _handle(self, call: Call) -> Reply:
        try:
            return self._handler(call)
        except Exception as error:
            return _failure(explained(error))


def _failure(error: NarrowcastError) -> Reply:
    reply = json_reply(
        {"error": str(error).encode(errors="replace")[:8000].decode(errors="ignore")}, error.http_status
    )
    if isinstance(error, Unauthenticated):
        reply.headers = (JSON, (b"www-authenticate", b"Bearer"))
    return reply


async def _send(reply: Reply, send: Send) -> None:
    size = sum(map(len, reply.parts))
    headers = [*reply.headers, (b"content-length", b"%d" % size)]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    if size <= _PIECE:
        await send({"type": "http.response.body", "body": b"".join(reply.parts)})
        return
    for part in [memoryview(part) for part in reply.parts]:
        for start in range(0, len(part), _PIECE):
            await send(
                {"type": "http.response.body", "body": part[start : start + _PIECE], "more_body": True}
            )
    await send({"type": "http.response.body"})
