"""Requests of different lengths share batches on a device that asks for it, and get their own answers."""

import json
import os
import shutil
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from benchmarks import exported
from narrowcast.engines.base import Padding
from narrowcast.engines.buckets import bucket
from narrowcast.engines.ort import reference
from narrowcast.engines.padded import Padded
from narrowcast.engines.wrapper import Wrapper
from narrowcast.errors import InvalidInput
from narrowcast.precision.samples import Samples
from narrowcast.serving.lengths import Text, fullest_batch
from narrowcast.serving.padding import padding_holds
from narrowcast.tensors import ShapeRange
from narrowcast_client import ClientError
from tests.engines.helpers import install
from tests.harness import Server
from tests.networks import network, normal, relative
from tests.precision.converting import save
from tests.programs import wait_until
from tests.texts import ADDITIVE, CAUSAL, MASKED_MEAN, POSITIONS, attention, padding_of, sentence, sentences

ABSOLUTE = "t = Slice(places, start, length)  e = Add(words, t)"
SAMPLES = sentences(range(3, 19))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    shutil.copy(Path(__file__).with_name("padding_device.py"), site)
    install(site, "padding-device", {"padding": "padding_device:PaddingDevice"})
    paths = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
    with Server("--device", "padding", env={"PYTHONPATH": paths, "WATCHED_FOLDER": str(site)}) as server:
        server.site = site
        yield server


def together(server, name, requests):
    """Queues them in order behind a run that is held. Gives their answers, and the shapes that then ran."""
    runs, hold = server.site / "runs", server.site / "hold"
    runs.write_text("")
    hold.touch()
    with ThreadPoolExecutor(len(requests) + 1) as threads:
        try:
            threads.submit(server.client.infer, name, requests[0])
            wait_until(runs.read_text)
            calls = []
            for feeds in requests:
                calls.append(threads.submit(server.client.infer, name, feeds))
                wait_until(lambda: server.metric("queue_depth", model=name) == len(calls))
        finally:
            hold.unlink()
    shapes = [tuple(json.loads(line)) for line in runs.read_text().splitlines()]
    return [call.exception() or call.result() for call in calls], shapes[1:]


def assert_each_as_if_alone(model, requests, answers, tolerance=1e-5):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for feeds, answer in zip(requests, answers, strict=True):
        for output, expected in zip(session.get_outputs(), session.run(None, feeds), strict=True):
            assert answer[output.name].shape == expected.shape
            assert relative(answer[output.name], expected) < tolerance


def batching(server, name):
    return server.client.report(name)["batching"]


@pytest.fixture(scope="module")
def text(served):
    model = attention(embedding=ABSOLUTE)
    served.upload("text", model, precision="fp32", samples=SAMPLES)
    return model


def test_similar_lengths_share_a_batch_and_the_oldest_goes_first(served, text):
    requests = [sentence(length, seed) for seed, length in enumerate((37, 3, 12, 40, 16, 26, 7, 13))]
    answers, shapes = together(served, "text", requests)
    assert shapes == [(3, 40), (2, 8), (3, 16)]
    assert_each_as_if_alone(text, requests, answers)
    assert f"lengths up to {POSITIONS} share batches" in batching(served, "text")


def test_a_callers_own_padding_is_answered_too(served, text):
    requests = [sentences([9, 3], 14), sentence(16), sentences([5, 13, 1], 13, left=True)]
    answers, shapes = together(served, "text", requests)
    assert shapes == [(6, 16)]
    assert_each_as_if_alone(text, requests, answers)


def test_no_request_is_padded_past_the_table_of_positions(served, text):
    requests = [sentence(POSITIONS - 3), sentence(POSITIONS + 1), sentence(POSITIONS)]
    (first, too_long, last), shapes = together(served, "text", requests)
    assert shapes == [(2, POSITIONS), (1, POSITIONS + 1)]
    assert isinstance(too_long, ClientError) and too_long.code == "INVALID_ARGUMENT"
    assert_each_as_if_alone(text, requests[::2], [first, last])


def test_a_mask_that_is_no_mask_runs_unpadded(served, text):
    requests = [sentences([0, 5], 5), sentence(5), sentence(6) | {"mask": np.full((1, 6), 2)}]
    answers, shapes = together(served, "text", requests)
    assert shapes == [(2, 5), (1, 8), (1, 6)]
    assert_each_as_if_alone(text, requests, answers)


def test_a_causal_model_is_padded_only_where_its_mask_is_whole(served):
    model = attention(masking=CAUSAL)
    served.upload("causal", model, precision="fp32", samples=SAMPLES)
    requests = [sentence(5), sentences([3], 5, left=True), sentence(7)]
    answers, shapes = together(served, "causal", requests)
    assert shapes == [(2, 8), (1, 5)]
    assert_each_as_if_alone(model, requests, answers)


def test_a_lowered_variant_is_padded_too(served):
    model = attention(MASKED_MEAN)
    served.upload("half", model, precision="fp16", samples=SAMPLES)
    requests = [sentence(length) for length in (13, 16, 15)]
    answers, shapes = together(served, "half", requests)
    assert (3, 16) in shapes and {answer.precision for answer in answers} == {"fp16"}
    assert_each_as_if_alone(model, requests, answers, 0.01)


@pytest.mark.parametrize(
    ("name", "ending", "options", "reason"),
    [
        ("mean", "y = ReduceMean(h, tokens)", {}, "works across the tokens"),
        ("untouched", MASKED_MEAN, {"optimize": False}, "optimization is off"),
    ],
)
def test_otherwise_only_equal_lengths_share_a_batch(served, name, ending, options, reason):
    model = attention(ending)
    served.upload(name, model, precision="fp32", samples=SAMPLES, **options)
    requests = [sentence(length, seed) for seed, length in enumerate((5, 7, 5))]
    answers, shapes = together(served, name, requests)
    assert shapes == [(2, 5), (1, 7)] and reason in batching(served, name)
    assert_each_as_if_alone(model, requests, answers)


def test_a_bare_squeeze_runs_alone_at_length_one(served):
    model = network(
        """(float[n,t,8] x) => (float[n,8] y) { score = ReduceMax(x, last)  flat = Squeeze(score)
            weight = Unsqueeze(flat, last)  weighed = Mul(weight, x)
            y = ReduceSum<keepdims = 0>(weighed, steps) }""",
        last=[-1],
        steps=[1],
    )
    served.upload("squeezed", model, precision="fp32", samples={"x": normal(8, 5, 8)})
    requests = [{"x": normal(1, steps, 8, seed=seed)} for seed, steps in enumerate((1, 3, 1, 3))]
    answers, shapes = together(served, "squeezed", requests)
    assert shapes == [(1, 1, 8), (2, 3, 8), (1, 1, 8)]
    assert_each_as_if_alone(model, requests, answers)


@pytest.mark.parametrize("exporter", exported.EXPORTERS)
@pytest.mark.parametrize(
    ("name", "form"),
    [("bert_tiny", "sdpa"), ("bert_tiny", "eager"), ("distilbert_tiny", "sdpa"), ("roberta_tiny", "sdpa")],
)
def test_pytorchs_exports(tmp_path, name, form, exporter):
    model = exported.model(name, exporter, attention=form)
    padding = padding_of(tmp_path, model, exported.inputs(name, 8, 16), added=True)
    assert (padding.mask, padding.longest, padding.holes) == ("attention_mask", 128, True)
    requests = [exported.inputs(name, rows, tokens) for rows, tokens in ((1, 1), (2, 19), (1, 125))]
    assert_each_as_if_alone(
        model, requests, Padded(reference(tmp_path / "in.onnx"), padding).run_each(requests)
    )


PADDING = Padding(mask="mask", inputs=("x", "mask"), longest=64, added=True)
POOLED = "w = Mul(x, mask)  y = ReduceSum(w, tokens)"


def pooling(folder, body):
    model = network(f"(float[n,t] x, float[n,s] mask) => (float[n,1] y) {{ {body} }}", tokens=[1])
    return Padded(reference(save(folder, model)[0]), PADDING)


def test_inputs_that_disagree_in_length_run_unpadded(tmp_path):
    feeds = {"x": np.float32([[1, 2, 4]]), "mask": np.float32([[1]])}
    assert pooling(tmp_path, POOLED).run(feeds)["y"] == 7


def test_an_infinity_in_the_padding_does_not_reach_the_answer(tmp_path):
    parts = [
        {"x": np.float32([row]), "mask": np.ones((1, len(row)), np.float32)} for row in ([np.inf, 1], [2])
    ]
    assert [answer["y"].item() for answer in pooling(tmp_path, POOLED).run_each(parts)] == [np.inf, 2]


@pytest.mark.parametrize(("in_flight", "least_rows"), [(1, 1), (8, 2.5), (32, 9), (128, 32)])
def test_at_most_a_quarter_of_the_tokens_are_wasted(in_flight, least_rows):
    """Callers send again as they are answered, and two batches run at a time."""
    rng = np.random.default_rng(0)

    def texts(count):
        lengths = np.clip(rng.lognormal(3.3, 0.4, count), 4, 128).astype(int).tolist()
        return [Text(1, length, bucket(length, 8), length) for length in lengths]

    waiting, running, batches = texts(in_flight), deque(), []
    while len(batches) < 300:
        while waiting and len(running) < 2:
            chosen = fullest_batch(waiting, 64, 1 << 20)
            assert chosen[0] == 0 and len(chosen) <= 64
            running.append([waiting.pop(position) for position in reversed(chosen)])
        batches.append(running.popleft())
        waiting += texts(len(batches[-1]))
    sent = sum(text.tokens for batch in batches for text in batch)
    computed = sum(bucket(len(batch)) * max(text.length for text in batch) for batch in batches)
    assert sent >= 0.75 * computed and np.mean([*map(len, batches)]) >= least_rows


def test_a_batch_keeps_to_its_rows_and_bytes():
    texts = [Text(3, 24, 8, 10), Text(4, 32, 8, 10), Text(1, 8, 8, 50), Text(2, 16, 8, 10)]
    assert fullest_batch(texts, 6, 40) == [0, 3]


@pytest.mark.parametrize(("masking", "holds"), [(ADDITIVE, True), ("m = Identity(s)", False)])
def test_a_variant_is_tried_within_its_range_of_lengths(tmp_path, masking, holds):
    class Profiled(Wrapper):
        def run(self, feeds):
            if not 16 <= feeds["ids"].shape[1] <= 30:
                raise InvalidInput("outside the engine's profile")
            return self.inner.run(feeds)

    padding = Padding(mask="mask", inputs=("ids", "mask"), longest=30, added=True, outputs={"y": (1,)})
    ranges = {"ids": ShapeRange(min=(1, 16), opt=(1, 16), max=(8, 30))}
    variant = Profiled(reference(save(tmp_path, attention(masking=masking))[0]))
    assert padding_holds(variant, Samples([sentences([9])], "test"), padding, ranges, 0.02) is holds
