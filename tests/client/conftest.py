import asyncio
import inspect
from contextlib import ExitStack

import pytest

from narrowcast_client import AsyncClient, Client


class Driven:
    """An AsyncClient behind blocking calls, so that each test runs on both clients."""

    def __init__(self, *arguments, **options):
        self._runner = asyncio.Runner()
        self._client = AsyncClient(*arguments, **options)

    def __getattr__(self, name):
        def call(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            return self._iterate(result) if inspect.isasyncgen(result) else self._wait(result)

        return call

    def _wait(self, awaitable):
        return self._runner.get_loop().run_until_complete(awaitable)

    def _iterate(self, results):
        try:
            while (result := self._wait(anext(results, None))) is not None:
                yield result
        finally:
            self._wait(results.aclose())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._runner.close()


@pytest.fixture(params=[Client, Driven], ids=["blocking", "asyncio"])
def connect(request):
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(request.param(*arguments, **options))


@pytest.fixture
def client(connect, server):
    return connect(server.grpc)
