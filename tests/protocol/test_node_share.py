"""A seeded share of the onnx package's node tests. `make interop` runs them all."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

from tests.protocol import node_cases
from tests.wire import Wire


def test_a_share_of_the_node_tests(served):
    rng = random.Random(0)
    # onnx keeps one list of cases for a process, and another test may have filled this one's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        cases = fresh.submit(node_cases.generate, rng.sample(node_cases.OPERATORS, 20)).result()
    cases = [case for case in rng.sample(cases, 60) if not node_cases.obstacle(case)][:25]
    assert len(cases) == 25
    with Wire(served.grpc) as wire:
        for case in cases:
            node_cases.check(case, served, wire)
