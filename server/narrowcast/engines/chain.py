"""Runs the parts of a graph in turn, each on its own engine."""

from collections.abc import Sequence

from narrowcast.engines.base import Execution, Graph, Part, Predictor
from narrowcast.engines.failures import run_failure
from narrowcast.engines.mapped import drop_mapped_pages
from narrowcast.errors import InvalidInput
from narrowcast.tensors import Tensors


def part_of(graph: Graph, part: Part) -> Graph:
    plan = graph.plan.model_copy(update={"engine": part.engine, "guards": part.guards, "parts": ()})
    return Graph(graph.path.with_name(part.file), plan)


class Chain(Predictor):
    def __init__(self, graph: Graph, links: Sequence[Predictor]) -> None:
        self._folder = graph.path.parent
        self._links = list(zip(graph.plan.parts, links, strict=True))

    def run(self, feeds: Tensors) -> Tensors:
        held = feeds
        for part, link in self._links:
            try:
                held = held | link.run({name: held[name] for name in part.inputs})
            except InvalidInput as error:  # it names the part's inputs, which the caller never saw
                raise run_failure(RuntimeError(str(error).split("]: ", 1)[-1]), feeds) from None
            held = {name: held[name] for name in part.kept}
        return held

    def warm_up(self, feeds: Tensors, batch_limit: int) -> None:
        self.run(feeds)
        drop_mapped_pages(self._folder)

    def cancel(self) -> None:
        for _, link in self._links:
            link.cancel()

    def execution(self) -> Execution:
        each = [link.execution() for _, link in self._links]
        precisions = {node: precision for one in each for node, precision in one.precisions.items()}
        return Execution(precisions, widened=all(one.widened for one in each))

    def close(self) -> None:
        for _, link in self._links:
            link.close()
