"""A wrong request is told what is wrong, on every engine."""

import numpy as np
import pytest

from tests.harness import Server
from tests.networks import matrix, network, normal, relative
from tests.wire import Wire, request

IDS, X = np.array([[1, 2, 3]]), normal(1, 16)


@pytest.fixture(scope="module")
def server():
    """Not the shared one: an error lists only the first few models, and others' replays add series."""
    with Server() as running:
        yield running


@pytest.fixture(scope="module")
def wire(server):
    model = network(
        """(int64[n, t] ids, float[n, 16] x) => (float[n, t, 16] y) {
            rows = Gather(table, ids)
            mixed = MatMul(rows, w)
            column = Unsqueeze(x, one)
            y = Add(mixed, column)
        }""",
        table=normal(50, 16),
        w=matrix(16, 16),
        one=np.array([1]),
    )
    server.upload("lookup", model, precision=["fp32", "bf16"])
    with Wire(server.grpc) as wire:
        yield wire


def reshaped(message, shape):
    message.inputs[1].shape[:] = shape


FAULTS = {
    "unknown name": ([("ids", IDS), ("z", X)], None, ["'z'", "'ids', 'x'"]),
    "missing": ([("ids", IDS)], None, ["'x'", "missing", "FP32 [-1, 16]"]),
    "duplicate": ([("ids", IDS), ("x", X), ("x", X)], None, ["'x'", "twice"]),
    "type": ([("ids", IDS.astype(np.int32)), ("x", X)], None, ["'ids'", "INT32", "INT64"]),
    "rank": ([("ids", IDS), ("x", X[0])], None, ["'x'", "[16]", "[-1, 16]"]),
    "dimension": ([("ids", IDS), ("x", normal(1, 15))], None, ["'x'", "[1, 15]", "[-1, 16]"]),
    "batch sizes": ([("ids", IDS), ("x", normal(2, 16))], None, ["'x'", "'ids'", "2; expected 1"]),
    "index too high": ([("ids", IDS + 47), ("x", X)], None, ["'ids'", "50", "-50..49"]),
    "index too low": ([("ids", IDS - 52), ("x", X)], None, ["'ids'", "-51", "-50..49"]),
    "index that wraps": ([("ids", IDS + 2**32), ("x", X)], None, ["'ids'", "-50..49"]),
    "byte count": (None, lambda m: reshaped(m, [2, 16]), ["'x'", "64 bytes", "128"]),
    "negative size": (None, lambda m: reshaped(m, [-1, 16]), ["'x'", "-1"]),
    "overflow": (None, lambda m: reshaped(m, [2**62, 16]), ["'x'", "overflows"]),
    "unknown type": (None, lambda m: setattr(m.inputs[1], "datatype", "FLOAT"), ["'x'", "FLOAT", "FP32"]),
    "raw count": (None, lambda m: m.raw_input_contents.pop(), ["raw_input_contents", "'x'"]),
    "mixed forms": (None, lambda m: m.inputs[1].contents.fp32_contents.append(1), ["'x'", "typed"]),
    "unknown output": (None, lambda m: m.outputs.add(name="q"), ["'q'", "'y'"]),
    "output twice": (None, lambda m: [m.outputs.add(name="y") for _ in "12"], ["'y'", "twice"]),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_error_names_the_tensor_and_what_was_expected(server, wire, fault, precision):
    inputs, spoil, words = FAULTS[fault]
    message = request(f"lookup:{precision}", inputs or [("ids", IDS), ("x", X)])
    if spoil:
        spoil(message)
    code, text = wire.error(message)
    assert code == "INVALID_ARGUMENT" and all(word in text for word in words), text


def test_bad_requests_count_against_their_variant(server, wire):
    series = {"model": "lookup", "precision": "bf16", "code": "INVALID_ARGUMENT"}
    before = server.metric("requests_total", **series)
    wire.error(request("lookup:bf16", {}))
    assert server.metric("requests_total", **series) == before + 1


@pytest.mark.parametrize(
    ("model", "version", "expected", "words"),
    [
        ("lookpu", "", "NOT_FOUND", ["'lookpu'", "lookup"]),
        ("lookup", "7", "NOT_FOUND", ["'7'", "versions are 1"]),
        ("lookup", "latest", "NOT_FOUND", ["'latest'", "versions are 1"]),
        ("lookup:fp8", "", "INVALID_ARGUMENT", ["'fp8'", "bf16"]),
        ("x" * 100_000, "", "NOT_FOUND", ["xxx", "lookup"]),
    ],
    ids=["model", "version", "word", "precision", "long name"],
)
def test_what_is_unknown_is_named_with_what_exists_and_makes_no_series(
    server, wire, model, version, expected, words
):
    def series():
        return {(each.name, *each.labels.values()) for each in server.scrape() if "model" in each.labels}

    before = series()
    code, text = wire.error(request(model, {"ids": IDS, "x": X}, model_version=version))
    assert code == expected and all(word in text for word in words), text
    assert series() <= before


def test_two_precisions_in_one_request_are_refused(wire):
    message = request("lookup:bf16", {"ids": IDS, "x": X}, parameters={"precision": {"string_param": "fp32"}})
    assert wire.error(message)[0] == "INVALID_ARGUMENT"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_index_that_the_graph_computes_is_checked_too(server, precision):
    model = network(
        """(int64[n] a, int64[n] b) => (float[n, 16] y) {
            sum = Add(a, b)
            rows = Gather(table, sum)
            y = MatMul(rows, w)
        }""",
        table=normal(50, 16),
        w=matrix(16, 16),
    )
    samples = {"a": np.arange(40) % 25, "b": np.arange(40) % 7}
    server.upload("computed", model, precision=["fp32", "bf16"], samples=samples)
    answer = server.client.infer("computed", [[30], [19]], precision)
    assert (
        answer.precision == precision and relative(answer["y"], normal(50, 16)[49:] @ matrix(16, 16)) < 0.02
    )
    with Wire(server.grpc) as wire:
        code, text = wire.error(request(f"computed:{precision}", {"a": [30], "b": [20]}))
    assert code == "INVALID_ARGUMENT" and "'a'" in text, text


def test_wide_types_stay_exact_in_a_lowered_variant(server):
    for name, kind, value, step in (
        ("int", "int64", 1700000000123, 1),
        ("double", "double", 1 + 2**-40, 1.0),
    ):
        model = network(
            f"""(float[n, 32] x, {kind}[n] v) => (float[n, 32] y, {kind}[n] next) {{
                y = MatMul(x, w)
                next = Add(v, step)
            }}""",
            w=matrix(32, 32),
            step=np.array(step),
        )
        server.upload(f"wide-{name}", model, precision="bf16")
        answer = server.client.infer(f"wide-{name}", [normal(1, 32), np.array([value])])
        assert answer["next"].tolist() == [value + step]


def test_a_shape_range_bounds_requests(server):
    model = network("(float[n, t] x) => (float[n, t] y) { y = Relu(x) }")
    server.upload("ranged", model, shapes="x=1x2:2x4:4x8")
    assert server.client.infer("ranged", [normal(4, 8)])["y"].shape == (4, 8)
    with Wire(server.grpc) as wire:
        for shape in ((5, 8), (1, 1)):
            code, text = wire.error(request("ranged", {"x": normal(*shape)}))
            assert code == "INVALID_ARGUMENT" and "from [1, 2] to [4, 8]" in text


def test_text_that_is_not_utf8_is_refused(server):
    server.upload("text", network("(string[n] x) => (string[n] y) { y = Identity(x) }"))
    with Wire(server.grpc) as wire:
        code, text = wire.error(request("text", {"x": np.array([b"\xff"], object)}))
    assert code == "INVALID_ARGUMENT" and "'x'" in text and "UTF-8" in text
