"""Inference calls, unary and streaming, driven by events: a call that waits holds no thread."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from narrowcast.api.access import Access, Right
from narrowcast.api.budget import check_size
from narrowcast.api.calls import Policy, explained
from narrowcast.api.inference import Inference, Wishes
from narrowcast.api.rpc.dispatch import STOPPING, details_of
from narrowcast.api.rpc.events import Call
from narrowcast.api.rpc.messages import (
    SHARED_MARK,
    effort,
    parse_bundle,
    parse_request,
    read_request,
    write_response,
)
from narrowcast.errors import InvalidInput, NarrowcastError, Unavailable
from narrowcast.lanes import Lane
from narrowcast.metrics import UNROUTED
from narrowcast.serving.answer import Answer, Outcome, response_of
from narrowcast.serving.request import Request, Start
from narrowcast.serving.window import WINDOW_BYTES, Postponed, Window
from narrowcast.settings import Settings
from narrowcast_client.bundles import FULL_BYTES, bundle
from narrowcast_client.framing import LARGE, Data
from narrowcast_client.protos.inference_pb2 import ModelStreamInferResponse

# Copying this much takes as long as a handover. More is read on another thread, and holds up no other call.
_BRIEF = 1 << 20
_WINDOW_REQUESTS = 128  # a stream stops reading while this many are unanswered


class _Asked(NamedTuple):
    id: str
    answer: Answer
    wishes: Wishes | None


class InferenceCalls:
    def __init__(
        self, inference: Inference, access: Access, policy: Callable[[str], Policy], settings: Settings
    ) -> None:
        self._inference, self._limit = inference, settings.max_message_size
        self.start_queued = inference.start_queued
        self._sharing = settings.shared_memory
        self._access = None if access.is_open(Right.INFER) else access
        self._unary_lane, self._stream_lane = policy("ModelInfer").lane, policy("ModelStreamInfer").lane
        self._unary: set[_Unary] = set()
        self._streams: set[_Stream] = set()
        self._stopping = False
        self._latecomers: deque[Call] = deque()

    def unary(self, call: Call) -> None:
        if self._admit(call, self._unary_lane, len(self._unary)):
            _Unary(self, call, self._unary_lane, self._unary)

    def stream(self, call: Call, bundled: bool = False) -> None:
        if self._admit(call, self._stream_lane, len(self._streams)):
            stream = _Stream(self, call, self._stream_lane, self._streams, bundled)
            if self._stopping:
                stream.stop()

    def stop(self) -> None:
        """Takes no new calls. Streams answer what they have read and end, or they would hold up the drain."""
        self._stopping = True
        for stream in list(self._streams):
            stream.stop()

    def take_latecomers(self) -> list[Call]:
        """The calls that have come since `stop`, which are neither read nor answered."""
        return [self._latecomers.popleft() for _ in range(len(self._latecomers))]

    def under_way(self) -> list[Call]:
        return [each.call for each in self._unary.copy()] + [each.call for each in self._streams.copy()]

    def is_brief(self, data: Data, bundled: bool = False) -> bool:
        """Whether the loop's own thread should read this message."""
        if len(data) <= LARGE and not (self._sharing and SHARED_MARK in data):
            return True
        try:
            return (
                len(data) <= _BRIEF and sum(map(effort, parse_bundle(data) if bundled else (data,))) <= _BRIEF
            )
        except InvalidInput:
            return False

    def ask(
        self, call: Call, data: Data, start: Start, window: Window | None = None, place: int = 0
    ) -> _Asked:
        """Any error is the answer's."""
        inference, request_id = self._inference, ""
        try:
            message, blobs = parse_request(data)
            request_id = message.id
            request, wishes = read_request(message, blobs, call.deadline, inference)
            if inference.traced:
                request.traceparent = call.header("traceparent")
            if window:
                request.window, request.place = window, place
                if not window.admits(place):
                    return _Asked(request_id, Answer(window.postpone(request)), wishes)
            return _Asked(request_id, inference.submit(request, start), wishes)
        except Exception as cause:
            return _Asked(request_id, _unrouted(cause), None)

    def ask_again(self, postponed: list[tuple[Request, Answer]]) -> None:
        for request, answer in postponed:
            try:
                running = self._inference.submit(request, Start.LATER)
            except Exception as cause:
                running = _unrouted(cause)
            answer.follow(running)
        self.start_queued()

    def reply(self, request_id: str, outcome: Outcome, wishes: Wishes | None, in_stream: bool) -> bytes:
        response = response_of(outcome)
        shared = self._inference.grant(wishes, response) if wishes else ()
        data = write_response(response, request_id, shared, in_stream)
        check_size("the response", len(data), self._limit)
        return data

    def _admit(self, call: Call, lane: Lane, under_way: int) -> bool:
        """Before the message is read."""
        if self._stopping:
            self._latecomers.append(call)
            return False
        try:
            if self._access:
                self._access.check(Right.INFER, call.header("authorization"))
            lane.check(under_way)
        except NarrowcastError as error:
            UNROUTED.labels(error.code).inc()
            _fail(call, error)
            return False
        return True


class _Unary:
    __slots__ = ("_answer", "_ended", "_lane", "_open", "_service", "call")

    def __init__(self, service: InferenceCalls, call: Call, lane: Lane, open_calls: set["_Unary"]) -> None:
        self._service, self.call, self._lane, self._open = service, call, lane, open_calls
        self._answer: Answer | None = None
        self._ended = False
        open_calls.add(self)
        call.receive(self._received)
        call.on_end(self._end)

    def _received(self, data: Data | None) -> None:
        if data is None:
            _fail(self.call, InvalidInput("ModelInfer needs a request"))
        elif not self._service.is_brief(data):
            self._lane.submit(self._ask, data)
        else:  # beside other calls, it may as well wait for a batch
            self._ask(data, Start.HERE_IF_INSTANT if len(self._open) == 1 else Start.WORKER)

    def _ask(self, data: Data, start: Start = Start.WORKER) -> None:
        request_id, answer, wishes = self._service.ask(self.call, data, start)
        self._answer = answer
        if self._ended:
            answer.cancel()
        answer.then(functools.partial(self._answered, request_id, wishes))

    def _answered(self, request_id: str, wishes: Wishes | None, outcome: Outcome) -> None:
        self._answer = None  # the two refer to each other, which would leave the tensors to the collector
        try:
            self.call.finish(self._service.reply(request_id, outcome, wishes, in_stream=False))
        except Exception as error:
            _fail(self.call, error)

    def _end(self) -> None:
        self._open.discard(self)
        self._ended = True
        if answer := self._answer:
            answer.cancel()


class _Stream:
    """Reads ahead, so that its requests can share batches, and answers in order."""

    def __init__(
        self, service: InferenceCalls, call: Call, lane: Lane, open_calls: set["_Stream"], bundled: bool
    ) -> None:
        self._service, self.call, self._lane, self._open = service, call, lane, open_calls
        self._bundled = bundled
        self._lock = threading.RLock()
        self._pending: deque[tuple[_Asked, int]] = deque()
        self._size = 0  # of the requests that are pending
        self._window, self._count = Window(), 0
        self._reading = self._sending = self._read_all = self._finished = False
        self._ending: NarrowcastError | None = None  # the status, once what has been read is answered
        open_calls.add(self)
        call.on_end(self._end)
        self._advance()

    def stop(self, cause: NarrowcastError | None = None) -> None:
        self._ending = cause or Unavailable(STOPPING)
        self._advance()

    def _received(self, data: Data | None) -> None:
        if data is None:
            self._read_all = True
            self._advance()
        elif not self._service.is_brief(data, self._bundled):
            self._lane.submit(self._ask, data)
        else:
            self._ask(data, Start.LATER)
            self.call.loop.defer(self._service.start_queued)

    def _ask(self, data: Data, start: Start = Start.WORKER) -> None:
        try:
            messages = parse_bundle(data) if self._bundled else (data,)
        except InvalidInput as error:
            return self.stop(error.with_traceback(None))
        ask, call, window = self._service.ask, self.call, self._window
        new = [
            (ask(call, one, start, window, place), len(one))
            for place, one in enumerate(messages, self._count)
        ]
        with self._lock:
            idle, self._reading = not self._pending, False
            self._count += len(new)
            for asked, size in new:
                self._pending.append((asked, size))
                self._size += size
            if self._finished:
                return self._end()
            if idle and new:
                new[0][0].answer.then(self._advance)
            self._advance()

    def _sent(self) -> None:
        self._sending = False
        self._advance()

    def _advance(self, _: object = None) -> None:
        """Starts whatever can start now. Only the oldest request's answer calls back."""
        with self._lock:
            pending = self._pending
            if self._finished:
                return
            if pending and (
                self._window.has_postponed or isinstance(pending[0][0].answer.outcome, Postponed)
            ):
                self._resume()
            if not self._sending and pending and _is_ready(pending[0][0].answer):
                self._send_ready()
            if self._read_all or self._ending:
                if not (pending or self._sending):
                    self._finished = True
                    if self._ending and not self._read_all:
                        _fail(self.call, self._ending)
                    else:
                        self.call.finish()
            elif not self._reading and self._has_room():
                self._reading = True
                self.call.receive(self._received)

    def _has_room(self) -> bool:
        few = len(self._pending) < _WINDOW_REQUESTS
        return few and self._size < WINDOW_BYTES and self._window.admits(self._count)

    def _resume(self) -> None:
        """Submits those that were postponed and now fit. Not on this thread, which holds the lock."""
        window, due = self._window, []
        window.has_postponed = False
        for position, (asked, size) in enumerate(list(self._pending)):
            if isinstance(outcome := asked.answer.outcome, Postponed):
                if not window.admits(outcome.request.place):
                    window.has_postponed = True
                    break
                due.append((outcome.request, answer := Answer()))
                self._pending[position] = asked._replace(answer=answer), size
                if not position:
                    answer.then(self._advance)
        if due:
            self._lane.submit(self._service.ask_again, due)

    def _send_ready(self) -> None:
        """The oldest reply, and in a bundle those that are ready behind it."""
        replies: list[bytes] = []
        size, more = 0, True
        while more and (not replies or (self._bundled and size < FULL_BYTES)):
            replies.append(self._oldest_reply())
            size += len(replies[-1])
            following = self._pending[0][0].answer if self._pending else None
            more = following is not None and _is_ready(following)
        self._sending = True
        self.call.send(bundle(replies) if self._bundled else replies[0], self._sent, more)
        if following and not more:
            following.then(self._advance)

    def _oldest_reply(self) -> bytes:
        asked, size = self._pending.popleft()
        try:
            data = self._service.reply(asked.id, asked.answer.result(), asked.wishes, in_stream=True)
        except Exception as cause:
            error = explained(cause).with_traceback(None)
            data = ModelStreamInferResponse(
                error_message=f"{error.code}: {error}"[:8000], infer_response={"id": asked.id}
            ).SerializeToString()
        self._size -= size
        self._window.sent_oldest()
        return data

    def _end(self) -> None:
        self._open.discard(self)
        with self._lock:
            self._finished = True
            while self._pending:
                self._pending.pop()[0].answer.cancel()


def _is_ready(answer: Answer) -> bool:
    return (outcome := answer.outcome) is not None and not isinstance(outcome, Postponed)


def _unrouted(cause: Exception) -> Answer:
    error = explained(cause)
    UNROUTED.labels(error.code).inc()
    return Answer(error.with_traceback(None))


def _fail(call: Call, error: Exception) -> None:
    known = explained(error)
    call.finish(None, known.code, details_of(known).encode())
