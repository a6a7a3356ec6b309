"""The networks that stand in for real exports in the tests and in `make gpu-check`."""

import itertools
import lzma

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks import exported

FORMS = [
    (name, exporter, attention)
    for name, network in exported.NETWORKS.items()
    for exporter, attention in itertools.product(exported.EXPORTERS, network.attentions)
]


def test_there_is_one_skeleton_for_each_form_and_none_holds_a_stack_trace():
    paths = {exported.skeleton_path(*form) for form in FORMS}
    assert set(exported.SKELETONS.iterdir()) == paths
    for path in paths:
        assert b".py" not in lzma.decompress(path.read_bytes())


@pytest.mark.parametrize(("name", "exporter", "attention"), [form for form in FORMS if "tiny" in form[0]])
def test_a_filled_skeleton_runs_at_any_batch_and_length(name, exporter, attention):
    model = exported.model(name, exporter, attention=attention)
    onnx.checker.check_model(model)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for rows, tokens in ((1, 128), (5, 7)):
        (answer,) = session.run(None, exported.inputs(name, rows, tokens))
        assert len(answer) == rows
        assert 0.1 < np.std(answer) < 10


def test_the_seed_decides_the_weights():
    first, again, other = (exported.model("bert_tiny", "dynamo", seed) for seed in (0, 0, 1))
    assert first == again != other
