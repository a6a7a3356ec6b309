import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from narrowcast_client.files import model_files, sample_files

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9000\n"


def external(location):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, "offset": "4", "length": "8"}.items():
        tensor.external_data.add(key=key, value=value)
    return tensor


def graph(*nodes, weights=(), sparse=()):
    return helper.make_graph(nodes, "g", [], [], weights, sparse_initializer=sparse)


def save(folder, *locations):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "net.onnx"
    path.write_bytes(helper.make_model(graph(weights=map(external, locations))).SerializeToString())
    return path


def test_finds_external_data_wherever_a_tensor_can_be(tmp_path):
    def constant(location):
        return helper.make_node("Constant", [], ["c"], value=external(location))

    def sparse(location):
        return helper.make_sparse_tensor(external(location), external(location + ".indices"), [4])

    inner = helper.make_node("Loop", [], [], body=graph(constant("deep"), weights=[external("sub/body")]))
    lists = helper.make_node("X", [], [], a=[external("list")], b=[graph(constant("graphs"))], c=sparse("s1"))
    function = helper.make_function("d", "f", [], [], [constant("function")], [])
    function.attribute_proto.append(helper.make_attribute("a", external("default")))
    inline = external("unused")
    inline.data_location = TensorProto.DEFAULT
    top = graph(
        helper.make_node("If", [], [], then_branch=graph(inner)),
        lists,
        weights=[external("./top"), external("top"), inline],
        sparse=[sparse("s2")],
    )
    path = tmp_path / "net.onnx"
    path.write_bytes(helper.make_model(top, functions=[function]).SerializeToString())
    names = ["deep", "sub/body", "list", "graphs", "function", "default", "top"]
    names += ["s1", "s1.indices", "s2", "s2.indices"]
    (tmp_path / "sub").mkdir()
    for name in [*names, "unused"]:
        (tmp_path / name).write_bytes(bytes(12))
    assert model_files(str(path)) == {"model.onnx": path} | {name: tmp_path / name for name in names}


def test_reads_what_onnx_writes(tmp_path):
    weights = [onnx.numpy_helper.from_array(np.ones(400, np.float32), name) for name in "ab"]
    model = helper.make_model(graph(weights=weights))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    assert list(model_files(tmp_path / "m.onnx")) == ["model.onnx", "a", "b"]


@pytest.mark.parametrize("location", ["../w", "sub/../../w", "..\\w", "C:w", "", ".", "{folder}/w"])
def test_refuses_paths_out_of_the_folder(tmp_path, location):
    (tmp_path / "w").write_bytes(bytes(12))
    with pytest.raises(ValueError, match="outside the model's folder"):
        model_files(save(tmp_path / "model", location.format(folder=tmp_path)))


def test_links_must_stay_in_the_folder(tmp_path):
    folder = tmp_path / "model"
    path = save(folder, "w")
    for place in (tmp_path, folder):
        (place / "real").write_bytes(bytes(12))
    (folder / "w").symlink_to("real")
    assert "w" in model_files(path)
    (folder / "w").unlink()
    (folder / "w").symlink_to("../real")
    (folder / "up").symlink_to("..")
    for location in ("w", "up/real"):
        with pytest.raises(ValueError, match="link out of the model's folder"):
            model_files(save(folder, location))


def test_hugging_face_snapshot(tmp_path):
    repository = tmp_path / "models--a--b"
    snapshot = repository / "snapshots" / "0123" / "onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(save(repository / "blobs", "own", "shared"))
    (tmp_path / "blobs").mkdir()
    for file in (repository / "blobs" / "1", tmp_path / "blobs" / "2", tmp_path / "private"):
        file.write_bytes(bytes(12))
    (repository / "blobs" / "2").symlink_to("../../blobs/2")
    (snapshot / "own").symlink_to("../../../blobs/1")
    (snapshot / "shared").symlink_to("../../../blobs/2")
    assert list(model_files(snapshot / "model.onnx")) == ["model.onnx", "own", "shared"]
    (snapshot / "own").unlink()
    (snapshot / "own").symlink_to(tmp_path / "private")
    with pytest.raises(ValueError, match="link out"):
        model_files(snapshot / "model.onnx")


@pytest.mark.parametrize(
    "content, cause",
    [(None, "does not exist"), (bytes(11), "truncated: it has 11 bytes"), (LFS_POINTER, "Git LFS pointer")],
)
def test_names_what_is_wrong_with_external_data(tmp_path, content, cause):
    if content:
        (tmp_path / "w").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        model_files(save(tmp_path, "w"))


@pytest.mark.parametrize(
    "content, cause",
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not an ONNX model: it is a web page"),
        (b"PK\x03\x04....", "not an ONNX model: it is a zip"),
        (b"some notes\n", "not an ONNX model"),
        (bytes(100), "not an ONNX model"),
        (external("w").SerializeToString(), "not an ONNX model: it holds no graph"),
        (helper.make_model(graph(weights=[external("w")])).SerializeToString()[:30], "truncated or corrupt"),
        (b"\x08\x09\x3a\x02\x0a\x7f", "is corrupt"),
    ],
)
def test_names_what_is_wrong_with_a_model(tmp_path, content, cause):
    path = tmp_path / "net.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ValueError, match=f"net.onnx .*{cause}"):
        model_files(path)


def test_sample_files(tmp_path):
    with pytest.raises(ValueError, match=r"holds no \.npz"):
        sample_files(tmp_path)
    for name in ("b.npz", "a.npz"):
        np.savez(tmp_path / name, x=np.ones(2))
    (tmp_path / "._a.npz").write_text("macOS leaves these")
    np.save(tmp_path / "x.npy", np.ones(2))
    assert list(sample_files(tmp_path)) == ["a.npz", "b.npz"]
    assert sample_files(tmp_path / "b.npz") == {"samples.npz": tmp_path / "b.npz"}
    with pytest.raises(ValueError, match=r"not a whole \.npz"):
        sample_files(tmp_path / "x.npy")
    with pytest.raises(ValueError, match="does not exist"):
        sample_files(tmp_path / "c.npz")
