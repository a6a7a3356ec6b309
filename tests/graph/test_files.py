import os
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from narrowcast.errors import InvalidInput
from narrowcast.graph.files import load_model, save_model, weight_bytes
from narrowcast.graph.signature import read_signature
from tests.graph.building import floats, loaded, on_onnxruntime, proto, saved

X = floats(2, 32)
W = floats(32, 32, seed=1)


def dense():
    return proto("(float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }", w=W)


def with_external(folder, location="w.bin"):
    source = dense()
    (folder / "w.bin").write_bytes(W.tobytes())
    onnx.external_data_helper.set_external_data(source.graph.initializer[0], "w.bin", 0, W.nbytes)
    source.graph.initializer[0].external_data[0].value = location
    source.graph.initializer[0].ClearField("raw_data")
    return saved(folder, source)


def refusal(path):
    with pytest.raises(InvalidInput) as caught:
        load_model(path)
    assert str(path.parent) not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "Git LFS"),
        (b"PK\x03\x04" + bytes(40), "export it to ONNX"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "model.onnx")


def test_a_saved_file_cut_anywhere_is_refused(tmp_path):
    source = proto("(float[N, 300] x) => (float[N, 300] y) { y = Add(x, w) }", w=floats(300))
    del source.opset_import[1:]
    save_model(loaded(tmp_path, source), path := tmp_path / "cut.onnx")
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        refusal(path)


def test_damage_is_refused_or_harmless_but_never_a_crash(tmp_path):
    text = "(int64[N] i) => (float[N, 2] y) {"
    text += "c = Constant<value_int=1>() j = Add(i, c) y = Gather<axis=0>(w, j) }"
    data = proto(text, w=floats(3, 2)).SerializeToString()
    rng, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.integers(256)
        (tmp_path / "model.onnx").write_bytes(damaged)
        try:
            read_signature(load_model(tmp_path / "model.onnx"))
        except InvalidInput:
            refused += 1
    assert refused > 500


def test_a_tensor_shorter_than_its_shape_is_named(tmp_path):
    source = dense()
    source.graph.initializer[0].raw_data = bytes(100)
    assert "'w' holds 100 bytes" in refusal(saved(tmp_path, source))


def test_external_data_stays_on_disk(tmp_path):
    model = load_model(with_external(tmp_path))
    assert isinstance(model.graph.initializers["w"].const_value, ir.ExternalTensor)
    assert weight_bytes(model) == W.nbytes


def test_bad_external_data_is_refused(tmp_path):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "other.bin").write_bytes(W.tobytes())
    (home / "link.bin").symlink_to(tmp_path / "other.bin")
    for location in ("../other.bin", "a/../../other.bin", str(tmp_path / "other.bin"), "link.bin"):
        assert "outside the model's folder" in refusal(with_external(home, location))
    assert "'gone.bin' of tensor 'w' is missing" in refusal(with_external(home, "gone.bin"))
    path = with_external(home)
    os.truncate(home / "w.bin", 10)
    assert "truncated: 10 bytes, where 4096 are needed" in refusal(path)


def test_external_data_in_a_function_default_is_checked_too(tmp_path):
    function = '<domain: "local", opset_import: ["": 18]> f () => (r) { r = Constant<value: tensor = @v>() }'
    source = proto(f"() => (float[1] y) {{ y = local.f() }} {function}")
    tensor = onnx.TensorProto(name="v", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="../other.bin")
    source.functions[0].attribute_proto.append(helper.make_attribute("v", tensor))
    assert "outside the model's folder" in refusal(saved(tmp_path, source))


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_files_linked_out_of_a_cache_load(tmp_path, link):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    with_external(tmp_path / "blobs")
    for name in ("model.onnx", "w.bin"):
        link(tmp_path / "blobs" / name, tmp_path / "snapshot" / name)
    tensor = load_model(tmp_path / "snapshot/model.onnx").graph.initializers["w"].const_value
    np.testing.assert_array_equal(tensor.numpy(), W)


@pytest.mark.parametrize("depth", [25, 40])
def test_deep_nesting_is_refused(tmp_path, depth):
    source = proto("(bool c) => (bool y) { y = Identity(c) }")
    graph = source.graph
    for level in range(depth):
        node = graph.node[0]
        node.op_type = "If"
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.node.add(op_type="Identity", input=["c"], output=[f"y{level}"])
        graph.output.add(name=f"y{level}")
    assert "the limit is 24" in refusal(saved(tmp_path, source))


def test_functions_that_never_end_are_refused(tmp_path):
    main = "(float[1] x) => (float[1] y) { y = local.f0(x) }"
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    assert "calls itself" in refusal(
        saved(tmp_path, proto(f"{main} {head} f0 (a) => (b) {{ b = local.f0(a) }}"))
    )
    doubling = "".join(
        f"{head} f{n} (a) => (c) {{ b = local.f{n + 1}(a) c = local.f{n + 1}(b) }}" for n in range(21)
    )
    assert "expand to" in refusal(saved(tmp_path, proto(f"{main} {doubling}")))


@pytest.mark.parametrize(
    ("body", "cause"),
    [("y = Add(x, ghost)", "'ghost'"), ("a = Add(x, y) y = Relu(a)", "cycle"), ("a = Relu(x)", "'y'")],
)
def test_broken_wiring_is_refused(tmp_path, body, cause):
    assert cause in refusal(saved(tmp_path, proto(f"(float[1] x) => (float[1] y) {{ {body} }}")))


def test_what_onnxruntime_forgives_loads(tmp_path):
    source = proto("(float[3] x) => (float[3] y) { y = Neg(a) a = Add(x, w) }")
    values, places = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.int64([1]))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3]))
    model = loaded(tmp_path, source)
    assert [node.op_type for node in model.graph] == ["Add", "Neg"]
    assert on_onnxruntime(model)({"x": np.zeros(3, np.float32)})["y"].tolist() == [0, -5, 0]


@pytest.mark.parametrize("limit", [1 << 30, 0])
def test_a_model_saved_over_its_own_files_still_works(tmp_path, limit):
    path = with_external(tmp_path)
    for _ in range(3):
        model = load_model(path)
        save_model(model, path, single_file_bytes=limit)
        onnx.checker.check_model(path, full_check=True)
        np.testing.assert_array_equal(model.graph.initializers["w"].const_value.numpy(), W)
        np.testing.assert_allclose(on_onnxruntime(path)({"x": X})["y"], X @ W, atol=1e-4)
    assert (tmp_path / "model.onnx.data").exists() == (limit == 0)


def test_a_light_model_is_one_plain_file(tmp_path):
    save_model(loaded(tmp_path, dense()), tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph.initializer == dense().graph.initializer
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "out.onnx"]


def test_saving_copies_one_weight_at_a_time(tmp_path):
    model = loaded(tmp_path, dense())
    for index in range(32):
        model.graph.register_initializer(
            ir.val(f"w{index}", const_value=ir.tensor(np.zeros(1 << 18, np.float32)))
        )
    tracemalloc.start()
    save_model(model, tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight_bytes(model) / 8
