"""Texts of different lengths replay the same few CUDA graphs."""

import pytest

from tests.gpu_sim.ledger import Ledger
from tests.harness import Server
from tests.texts import attention, sentence, sentences


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_length_never_seen_replays_its_buckets_graph(precision, any_results):
    def ask(tokens):
        answer = server.client.infer("text", sentence(tokens))
        assert (answer.precision, answer["y"].shape) == (precision, (1, tokens, 16))

    with Server("--device", "cuda:0", "--replay-share", 0) as server:
        server.upload("text", attention(), precision=precision, samples=sentences(range(3, 19)))
        for tokens in range(97, 105):  # each predictor records the bucket when it meets it again
            ask(tokens)
        with Ledger(*server.workers()).counting() as counts:
            for tokens in range(105, 113):
                ask(tokens)
    assert counts.launches == counts.replays.total() == 8
