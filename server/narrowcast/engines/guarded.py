"""Reads the outputs that staging added to tell whether each index and size was in range."""

from collections.abc import Sequence

from narrowcast.engines.base import Predictor, RunPlan
from narrowcast.engines.wrapper import Wrapper
from narrowcast.errors import InvalidInput, TooLarge
from narrowcast.tensors import Tensors

TOO_LARGE = "narrowcast.size"  # starts the names of the guards on sizes


def guarded(predictor: Predictor, plan: RunPlan) -> Predictor:
    return _Guarded(predictor, plan.guards) if plan.guards else predictor


class _Guarded(Wrapper):
    def __init__(self, inner: Predictor, guards: dict[str, str]) -> None:
        super().__init__(inner)
        self._guards = guards

    def run(self, feeds: Tensors) -> Tensors:
        return self._checked(self.inner.run(feeds))

    def run_batch(self, parts: Sequence[Tensors]) -> Tensors:
        return self._checked(self.inner.run_batch(parts))

    def _checked(self, outputs: Tensors) -> Tensors:
        for name, message in self._guards.items():
            if not outputs.pop(name).all():
                raise (TooLarge if name.startswith(TOO_LARGE) else InvalidInput)(message)
        return outputs
