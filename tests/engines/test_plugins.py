"""The example plug-in behind a real server, beside some broken ones."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from benchmarks.generated import resnet50, resnet50_inputs
from narrowcast.engines.devices import open_device, place
from narrowcast.engines.ort import reference
from narrowcast.errors import InvalidInput, Refused
from narrowcast_client import ClientError
from tests.engines.helpers import install, model_of, normal
from tests.harness import Server

BROKEN = {
    "lost": ("no_such_module:Device", "No module named 'no_such_module'"),
    "quits": ("sys:exit", "SystemExit"),
    "impostor": ("builtins:dict", "it gave a dict, not a Device"),
    "unfinished": ("narrowcast.engines.base:Device", "abstract"),
}
# The ten digits, five rows of three pixels each.
GLYPHS = "75557 26227 71747 71717 55711 74717 74757 71111 75757 75717"


@pytest.fixture(scope="module", autouse=True)
def broken(site):
    install(site, "broken", {name: target for name, (target, _) in BROKEN.items()})


@pytest.fixture(scope="module")
def server(site, broken):
    with Server("--device", "custom_cpu", env={"PYTHONPATH": str(site)}) as server:
        yield server


def report(server, name):
    return server.client.report(name)["variants"][0]  # the default variant


def test_a_digit_classifier_under_concurrent_load(server):
    glyphs = np.array([[[int(row) >> bit & 1 for bit in (2, 1, 0)] for row in one] for one in GLYPHS.split()])
    templates = (2 * glyphs[:, None] - 1).astype(np.float32)
    body = "{ match = Conv(image, templates) scores = Flatten(match) odds = Softmax(scores) }"
    model = model_of(f"(float[n, 1, 5, 3] image) => (float[n, 10] odds) {body}", templates=templates)
    server.upload("digits", ir.to_proto(model))
    assert report(server, "digits")["device"] == "custom_cpu"

    def classify(seed):
        digits = np.random.default_rng(seed).integers(0, 10, 1 + seed % 3)
        images = templates[digits] + 0.1 * normal(len(digits), 1, 5, 3, seed=seed)
        odds = server.client.infer("digits", {"image": images})["odds"]
        np.testing.assert_array_equal(odds.argmax(axis=1), digits)
        np.testing.assert_allclose(odds, exact.run(None, {"image": images})[0], atol=1e-5)

    exact = ReferenceEvaluator(ir.to_proto(model))
    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(classify, range(120)))) == 120


def test_top_k_with_a_tensor_k(server):
    text = "(float[n, 10] x, int64[1] k) => (float[n, m] top, int64[n, m] where) { top, where = TopK(x, k) }"
    server.upload("top", ir.to_proto(model_of(text)))
    assert report(server, "top")["device"] == "custom_cpu"
    x = normal(1, 10)
    for k in (1, 4, 2):
        outputs = server.client.infer("top", {"x": x, "k": np.array([k])})
        np.testing.assert_array_equal(outputs["where"], np.argsort(-x)[:, :k])
        np.testing.assert_array_equal(outputs["top"], -np.sort(-x)[:, :k])
    with pytest.raises(ClientError, match="'k'") as caught:
        server.client.infer("top", {"x": x, "k": np.array([11])})
    assert caught.value.code == "INVALID_ARGUMENT"


def test_an_op_that_it_lacks_runs_on_the_cpu_and_the_report_says_so(server):
    server.upload("add", ir.to_proto(model_of("(int16[n] a, int16[n] b) => (int16[n] y) { y = Add(a, b) }")))
    a = np.array([1, -300], np.int16)
    np.testing.assert_array_equal(server.client.infer("add", [a, a])["y"], a + a, strict=True)
    facts = report(server, "add")
    assert facts["device"] == "cpu"
    assert any("custom_cpu has no kernel for Add on int16" in note for note in facts["notes"])


def test_resnet50_in_fp16(server):
    path = server.folder / "resnet.onnx"
    path.write_bytes(resnet50(width=8, side=32).SerializeToString())
    server.client.upload("resnet", path, precision=["fp16"])
    facts = report(server, "resnet")
    assert (facts["device"], facts["chosen"]) == ("custom_cpu", "fp16")
    assert facts["lowered_share"] > 0.9
    feeds = resnet50_inputs(3, side=32, seed=9)
    actual, expected = server.client.infer("resnet", feeds)["logits"], reference(path).run(feeds)["logits"]
    assert 0 < np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


def test_a_precision_that_it_lacks_is_refused(server):
    model = model_of("(float[n, 4] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=normal(4, 4))
    with pytest.raises(ClientError, match="runs fp32 and fp16, not bf16"):
        server.upload("brain", ir.to_proto(model), precision=["bf16"])


def test_a_plug_in_that_cannot_be_imported_is_reported_at_start(server):
    assert "'lost' is broken" in server.output()


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plug_in_is_refused_with_the_cause(name):
    with pytest.raises(Refused, match=f"'{name}' is broken.*{BROKEN[name][1]}"):
        open_device(name)


@pytest.mark.parametrize("library", ["./absent.so", "no_such_module"])
def test_a_missing_provider_library_is_refused(library):
    with pytest.raises(Refused, match=library.removeprefix("./")):
        open_device(f"ort:{library}")


def test_an_unknown_device_names_those_that_exist():
    with pytest.raises(InvalidInput, match=r"'tpu'.*cpu, cuda.*custom_cpu"):
        open_device("tpu")


def test_an_op_inside_a_branch_counts_too():
    branch = "g () => (float[2] {0}) {{ {0} = {1}(x) }}".format
    body = f"y = If(c) <then_branch = {branch('p', 'Relu')}, else_branch = {branch('q', 'Cos')}>"
    device, reason = place(
        model_of(f"(bool c, float[2] x) => (float[2] y) {{ {body} }}"), open_device("custom_cpu")
    )
    assert device.name == "cpu"
    assert "Cos on float" in reason
    assert "Relu" not in reason
