"""The base of predictors that change only how another one runs."""

from narrowcast.engines.base import Execution, Predictor
from narrowcast.tensors import Tensors


class Wrapper(Predictor):
    def __init__(self, inner: Predictor) -> None:
        self.inner, self.place = inner, inner.place

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        self.inner.warm_up(feeds, batch_limit)

    def cancel(self) -> None:
        self.inner.cancel()

    def execution(self) -> Execution:
        return self.inner.execution()

    def close(self) -> None:
        self.inner.close()


def innermost(predictor: Predictor) -> Predictor:
    return innermost(predictor.inner) if isinstance(predictor, Wrapper) else predictor
