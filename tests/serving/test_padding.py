"""Padding is left out only where it changes no answer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from narrowcast.engines.base import Graph, RunPlan
from narrowcast.engines.cpu import CpuDevice
from narrowcast.graph.tokens.places import Reached
from tests.networks import relative
from tests.precision.converting import evaluate
from tests.texts import (
    CAUSAL,
    EVERY,
    FIRST,
    LAST,
    MASKED_MEAN,
    MASKED_SUM,
    RARE,
    attention,
    padding_of,
    sentences,
)

COUNTS_ITS_PADS = """is = Equal(ids, rare)  f = Cast<to = 1>(is)  pads = ReduceSum(f, tokens)
    first = Gather<axis = 1>(h, zero)  y = Add(first, pads)"""
ABSOLUTE = "t = Slice(places, start, length)  e = Add(words, t)"
COUNTED = "c = CumSum(mask, one)  t = Gather(places, c)  e = Add(words, t)"
# With whether padding may lead and trail, and whether the rest of a row may have holes.
IDLE = {
    "first token": (attention(FIRST), (False, True, True)),
    "last token": (attention(LAST), (True, False, True)),
    "masked sum": (attention(MASKED_SUM), (True, True, True)),
    "absolute positions": (attention(MASKED_MEAN, embedding=ABSOLUTE), (False, True, True)),
    "causal": (attention(LAST, masking=CAUSAL, embedding=COUNTED), (True, False, False)),
}


def skipping(folder, model):
    plan = RunPlan(engine="onnxruntime", padding=padding_of(folder, model, added=False))
    return CpuDevice(1).load(Graph(folder / "in.onnx", plan))


@pytest.mark.parametrize("lengths", [range(3, 19), [24] * 16], ids=["padded samples", "full samples"])
@pytest.mark.parametrize("name", IDLE)
def test_the_graph_tells_which_ends_are_idle(tmp_path, name, lengths):
    model, expected = IDLE[name]
    padding = padding_of(tmp_path, model, sentences(lengths, left=not expected[1]), added=False)
    assert (padding.leading, padding.trailing, padding.holes) == expected


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (attention(EVERY), "a value for every token"),
        (attention(COUNTS_ITS_PADS), "sums over the padding"),
        (attention(LAST, embedding=ABSOLUTE), "picks a place"),
    ],
    ids=["every token", "counts its pads", "last token at an absolute position"],
)
def test_padding_that_counts_is_computed(tmp_path, model, reason):
    with pytest.raises(Reached, match=reason):
        padding_of(tmp_path, model, added=False)


@pytest.mark.parametrize("name", IDLE)
def test_any_mask_gives_the_uploads_answer(tmp_path, name):
    model, rng = IDLE[name][0], np.random.default_rng(0)
    predictor = skipping(tmp_path, model)
    for width in (1, 2, 4, 9, 24):
        for high in (2, 2, 3):  # holes, rows that are all padding, and masks that are not masks
            mask = rng.integers(0, high, (12, width)) * (rng.random((12, 1)) < 0.8)
            feeds = {"ids": rng.integers(0, 50, mask.shape), "mask": mask}
            np.testing.assert_allclose(
                predictor.run(feeds)["y"], evaluate(model, feeds)[0], rtol=0.01, atol=0.01
            )


def test_only_real_tokens_reach_the_engine(tmp_path):
    predictor, shapes = skipping(tmp_path, attention(FIRST)), []
    run = predictor.inner.run
    predictor.inner.run = lambda feeds: shapes.append(feeds["ids"].shape) or run(feeds)
    predictor.run(sentences([4, 20, 3, 24]))
    assert shapes == [(2, 4), (1, 20), (1, 24)]


def test_a_server_computes_the_pad_ids_that_a_model_reads(server):
    model = attention(COUNTS_ITS_PADS)
    server.upload("counting", model, precision="bf16", samples=sentences([24] * 16))
    feeds = sentences([4])
    feeds["ids"][:, 4:] = RARE
    answer = server.client.infer("counting", feeds)
    assert answer.precision == "bf16" and relative(answer["y"], evaluate(model, feeds)[0]) < 0.06


def test_a_server_skips_padding_in_all_but_fp32(server):
    model = attention(FIRST)
    report = server.upload("text", model, precision=["bf16", "fp32"], samples=sentences(range(3, 19))).report
    assert [any("padding" in note for note in one["notes"]) for one in report["variants"]] == [True, False]
    requests = [sentences([length], seed=length) for length in range(1, 25)]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda feeds: server.client.infer("text", feeds), requests))
    for feeds, answer in zip(requests, answers, strict=True):
        assert answer.precision == "bf16" and relative(answer["y"], evaluate(model, feeds)[0]) < 0.06
