"""The onnx package's own node tests, through the converter, with each op white-listed.

A seeded share runs by default; NODE_TESTS=all runs every one.
"""

import os
import random
import warnings
from contextlib import closing

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases

from narrowcast.engines.ort import reference
from narrowcast.errors import InvalidInput, Refused
from tests.precision.converting import convert, save


def float_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(), key=lambda case: case.name)
    for case in cases:
        inputs, outputs = case.data_sets[0]
        plain = all(
            isinstance(one, np.ndarray | np.generic) and one.dtype.kind in "biuf"
            for one in (*inputs, *outputs)
        )
        if plain and any(one.dtype == np.float32 for one in inputs):
            yield case


def check(case, precision, folder):
    """What became of it. Raises unless the converter gave a right file or a reason."""
    model, (inputs, _) = case.model, case.data_sets[0]
    feeds = {value.name: np.asarray(array) for value, array in zip(model.graph.input, inputs, strict=True)}
    try:
        with closing(reference(save(folder, model)[0])) as predictor:
            expected = list(predictor.run(feeds).values())
    except (Refused, InvalidInput):
        return "not run by onnxruntime"
    ops = {node.op_type for node in model.graph.node if not node.domain}
    try:
        result = convert(folder, model, feeds, precision=precision, white_list=ops)
    except Refused as refusal:
        assert "has an error of" in str(refusal) or "nothing in this model" in str(refusal)
        return "refused"
    except InvalidInput as error:
        assert "samples in" in str(error)  # such as NaN, which no sample may hold
        return "not a sample"
    if precision == "fp16" and any(node.op_type == "Cast" for node in result.model.graph.node):
        with closing(reference(folder / "out.onnx")) as predictor:
            for want, got in zip(expected, predictor.run(feeds).values(), strict=True):
                assert (want.dtype, want.shape) == (got.dtype, got.shape)
                finite = np.isfinite(want)
                want, got = want[finite].astype(float), got[finite].astype(float)
                assert (
                    want.size == 0
                    or np.mean(want != got) <= 0.01
                    or np.linalg.norm(got - want) <= 0.01 * (np.linalg.norm(want) or 1)
                )
    return "converted"


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_each_is_converted_rightly_or_refused_with_a_cause(precision, tmp_path):
    cases = list(float_cases())
    if os.environ.get("NODE_TESTS") != "all":
        cases = random.Random(precision).sample(cases, 30)
    outcomes, failures = [], {}
    for case in cases:
        try:
            outcomes.append(check(case, precision, tmp_path))
        except Exception as error:
            failures[case.name] = repr(error)[:300]
    print({outcome: outcomes.count(outcome) for outcome in set(outcomes)})
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())
    assert outcomes.count("converted") > outcomes.count("refused")
