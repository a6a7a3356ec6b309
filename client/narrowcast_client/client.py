"""The two clients: the same operations, run by an event loop or straight through."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from functools import wraps
from typing import Any, ParamSpec, Self, TypeVar

from narrowcast_client import operations
from narrowcast_client.channels import AsyncioChannel, BlockingChannel, finish

P = ParamSpec("P")
T = TypeVar("T")


class AsyncClient(operations.Connection):
    """A client for asyncio. It belongs to the event loop that first uses it."""

    _channel_kind = AsyncioChannel

    infer = operations.infer
    infer_many = operations.infer_many
    metadata = operations.metadata
    ready = operations.ready
    upload = operations.upload
    models = operations.models
    report = operations.report
    load = operations.load
    unload = operations.unload
    promote = operations.promote
    delete = operations.delete
    close = operations.close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _blocking(operation: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @wraps(operation)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return finish(operation(*args, **kwargs))

    return run


def _iterating(operation: Callable[P, AsyncGenerator[T, None]]) -> Callable[P, Generator[T, None, None]]:
    @wraps(operation)
    def run(*args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        results = operation(*args, **kwargs)
        try:
            while True:
                yield finish(results.__anext__())
        except StopAsyncIteration:
            return
        finally:
            finish(results.aclose())

    return run


class Client(operations.Connection):
    """A blocking client. Threads may share one."""

    _channel_kind = BlockingChannel

    infer = _blocking(operations.infer)
    infer_many = _iterating(operations.infer_many)
    metadata = _blocking(operations.metadata)
    ready = _blocking(operations.ready)
    upload = _blocking(operations.upload)
    models = _blocking(operations.models)
    report = _blocking(operations.report)
    load = _blocking(operations.load)
    unload = _blocking(operations.unload)
    promote = _blocking(operations.promote)
    delete = _blocking(operations.delete)
    close = _blocking(operations.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
