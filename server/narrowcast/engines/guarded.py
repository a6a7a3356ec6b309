"""Reads the outputs that staging added to tell whether each index was in range."""

from collections.abc import Sequence

from narrowcast.engines.base import Execution, Predictor, RunPlan
from narrowcast.errors import InvalidInput
from narrowcast.tensors import Tensors


def guarded(predictor: Predictor, plan: RunPlan) -> Predictor:
    return _Guarded(predictor, plan.guards) if plan.guards else predictor


class _Guarded(Predictor):
    def __init__(self, inner: Predictor, guards: dict[str, str]) -> None:
        self._inner = inner
        self._guards = guards
        self.place = inner.place

    def run(self, feeds: Tensors) -> Tensors:
        return self._checked(self._inner.run(feeds))

    def run_batch(self, parts: Sequence[Tensors]) -> Tensors:
        return self._checked(self._inner.run_batch(parts))

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        self._inner.warm_up(feeds, batch_limit)

    def execution(self) -> Execution:
        return self._inner.execution()

    def close(self) -> None:
        self._inner.close()

    def _checked(self, outputs: Tensors) -> Tensors:
        for name, message in self._guards.items():
            if not outputs.pop(name).all():
                raise InvalidInput(message)
        return outputs
