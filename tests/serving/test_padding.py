"""Padding is left out only where it changes no answer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from narrowcast.engines.base import Graph, RunPlan
from narrowcast.engines.cpu import CpuDevice
from narrowcast.graph.files import load_model
from narrowcast.graph.signature import read_signature
from narrowcast.precision.samples import load_samples
from narrowcast.serving.padding import find_padding
from tests.networks import matrix, network, normal, relative
from tests.precision.converting import evaluate, save

ENDINGS = {
    "first token": "y = Gather<axis = 1>(h, zero)",
    "last token": "y = Gather<axis = 1>(h, minus)",
    "masked sum": "u = Unsqueeze(seen, last)  w = Mul(h, u)  y = ReduceSum<keepdims = 0>(w, tokens)",
    "plain mean": "y = ReduceMean<keepdims = 0>(h, tokens)",
    "masked maximum": "u = Unsqueeze(seen, last)  w = Mul(h, u)  y = ReduceMax<keepdims = 0>(w, tokens)",
    "a mean beside a huge channel": "r = ReduceMean<keepdims = 0>(h, tokens)  y = Add(r, huge)",
    "third token": "y = Gather<axis = 1>(h, two)",
    "every token": "y = Identity(h)",
    "largest id": """i = ArgMax<axis = 1>(ids)  y = GatherND<batch_dims = 1>(h, i)""",
    "first token, scaled when long": """f = Gather<axis = 1>(h, zero)  n = Shape<start = 1>(ids)
        long = Greater(n, limit)  y = Where(long, floor, f)""",
}


def attention(ending):
    body = """e = Gather(table, ids)  q = MatMul(e, a)  k = Transpose<perm = [0, 2, 1]>(e)  s = MatMul(q, k)
        seen = Cast<to = 1>(mask)  off = Sub(one, seen)  far = Mul(off, floor)  b = Unsqueeze(far, tokens)
        m = Add(s, b)  p = Softmax(m)  v = MatMul(p, e)  h = MatMul(v, a)"""
    numbers = {"zero": 0, "minus": -1, "two": 2, "limit": 200, "tokens": [1], "last": [-1]}
    output = "n,t,16" if ending == "every token" else "n,16"
    return network(
        f"(int64[n,t] ids, int64[n,t] mask) => (float[{output}] y) {{ {body} {ENDINGS[ending]} }}",
        table=normal(50, 16) / 2,
        a=matrix(16, 16),
        one=np.float32(1),
        huge=np.float32([2e6] + [0] * 15),
        floor=np.float32(-1e4),
        **numbers,
    )


def sentences(lengths, width=24, seed=0, left=False):
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    mask = mask[:, ::-1].copy() if left else mask
    return {"ids": np.random.default_rng(seed).integers(1, 50, mask.shape) * mask, "mask": mask}


def found(folder, ending, feeds):
    path, samples = save(folder, attention(ending), feeds)
    signature = read_signature(load_model(path))
    return find_padding(path, signature, load_samples(samples, signature, {}))


@pytest.mark.parametrize("lengths", [range(3, 19), [24] * 16], ids=["padded samples", "full samples"])
@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("first token", (False, True, 512)),
        ("last token", (True, False, 512)),
        ("masked sum", (True, True, 512)),
        ("first token, scaled when long", (False, True, 128)),
        ("plain mean", None),
        ("masked maximum", None),
        ("a mean beside a huge channel", None),
        ("third token", None),
        ("every token", None),
        ("largest id", None),
    ],
)
def test_an_experiment_tells_which_ends_are_idle(tmp_path, ending, expected, lengths):
    padding = found(tmp_path, ending, sentences(lengths, left=ending == "last token"))
    assert (padding and (padding.leading, padding.trailing, padding.longest)) == expected


@pytest.mark.parametrize(
    "ending", ["first token", "last token", "masked sum", "first token, scaled when long"]
)
def test_any_mask_gives_the_uploads_answer(tmp_path, ending):
    plan = RunPlan(engine="onnxruntime", padding=found(tmp_path, ending, sentences([24] * 8)))
    predictor = CpuDevice(1).load(Graph(tmp_path / "in.onnx", plan))
    rng = np.random.default_rng(0)
    for width in (1, 2, 9, 24, 300):
        for high in (2, 2, 3):  # holes, rows that are all padding, and masks that are not masks
            mask = rng.integers(0, high, (12, width)) * (rng.random((12, 1)) < 0.8)
            feeds = {"ids": rng.integers(0, 50, mask.shape), "mask": mask}
            (expected,) = evaluate(attention(ending), feeds)
            np.testing.assert_allclose(predictor.run(feeds)["y"], expected, rtol=0.01, atol=0.01)


def test_only_real_tokens_reach_the_engine(tmp_path):
    plan = RunPlan(engine="onnxruntime", padding=found(tmp_path, "first token", sentences(range(3, 19))))
    predictor, shapes = CpuDevice(1).load(Graph(tmp_path / "in.onnx", plan)), []
    run = predictor.inner.run
    predictor.inner.run = lambda feeds: shapes.append(feeds["ids"].shape) or run(feeds)
    predictor.run(sentences([4, 20, 3, 24]))
    assert shapes == [(2, 4), (1, 20), (1, 24)]


def test_a_server_skips_padding_in_all_but_fp32(server):
    model = attention("first token")
    report = server.upload("text", model, precision=["bf16", "fp32"], samples=sentences(range(3, 19))).report
    assert [any("padding" in note for note in one["notes"]) for one in report["variants"]] == [True, False]
    requests = [sentences([length], seed=length) for length in range(1, 25)]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda feeds: server.client.infer("text", feeds), requests))
    for feeds, answer in zip(requests, answers, strict=True):
        assert answer.precision == "bf16" and relative(answer["y"], evaluate(model, feeds)[0]) < 0.06
