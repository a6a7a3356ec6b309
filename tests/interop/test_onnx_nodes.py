"""Every node test that onnxruntime passes directly. `--stepwise` resumes after a failure or an interrupt."""

import pytest

from tests.protocol import node_cases
from tests.wire import Wire


@pytest.mark.parametrize("case", node_cases.generate(node_cases.OPERATORS), ids=lambda case: case.name)
def test_node(server, case):
    if reason := node_cases.obstacle(case):
        pytest.skip(reason)
    with Wire(server.grpc) as wire:
        node_cases.check(case, server, wire)
