import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from narrowcast.errors import Cancelled
from narrowcast.serving.answer import Answer
from narrowcast.serving.request import Response

RESPONSE = Response("m", "1", "fp32", {})


def test_the_first_outcome_stands():
    cancelled, answered = Answer(), Answer(RESPONSE)
    cancelled.cancel()
    cancelled.settle(RESPONSE)
    answered.cancel()
    assert answered.result() is RESPONSE
    with pytest.raises(Cancelled):
        cancelled.result()


def test_racing_threads_call_each_callback_once_with_one_outcome():
    pairs = [(Answer(), []) for _ in range(5000)]
    steps = (
        lambda answer, seen: answer.then(seen.append),
        lambda answer, _: answer.cancel(),
        lambda answer, _: answer.settle(RESPONSE),
    )
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda step: [step(*pair) for pair in pairs], (*steps, steps[0])))
    finally:
        sys.setswitchinterval(interval)
    assert all(seen == [answer.outcome] * 2 for answer, seen in pairs)
