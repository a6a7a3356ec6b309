import uuid

import numpy as np
import onnx
import pytest

from narrowcast_client import InvalidArgument, NotFound, Variant
from tests.networks import dense, matrix, normal, relative, scaled


@pytest.fixture
def name():
    return f"client-{uuid.uuid4().hex}"


def test_upload_with_external_data_samples_and_progress(client, name, tmp_path):
    onnx.save(dense(width=1024), tmp_path / "net.onnx", save_as_external_data=True, location="weights")
    events = []
    options = {
        "precision": ["fp16", "fp32"],
        "samples": {"x": normal(16, 1024)},
        "tolerance": np.float32(0.125),
    }
    uploaded = client.upload(name, tmp_path / "net.onnx", progress=events.append, **options)
    assert (uploaded.version, uploaded.created) == (1, True)
    assert uploaded.report == client.report(name) | {"variants": uploaded.report["variants"]}
    assert {variant["precision"] for variant in uploaded.report["variants"]} == {"fp16", "fp32"}

    sent = [event.sent for event in events if event.message is None]
    assert sent[0] == 0 and sent[-1] == events[0].total > 4 * 2**20
    assert np.diff(sent).max() == 2**20
    assert events[-1].message

    x = normal(1, 1024, seed=5)
    outputs = client.infer(name, x)
    assert outputs.precision == "fp16"
    assert relative(outputs["y"], x @ matrix(1024, 1024)) < 0.01
    assert client.infer(name, x, precision="fp32").precision == "fp32"

    again = client.upload(name, tmp_path / "net.onnx", **options)
    assert (again.version, again.created) == (1, False)


def test_life_of_a_model(client, name, tmp_path):
    for factor in (1, 2):
        onnx.save(scaled(factor), tmp_path / "net.onnx")
        client.upload(name, tmp_path / "net.onnx")
    (model,) = client.models(name)
    assert (model.name, model.default_version) == (name, 2)
    assert model.versions[1].variants == (Variant("fp32", "READY", "", False),)

    assert client.promote(name, 1)[0].default_version == 1
    assert client.infer(name, [[[1, 1, 1, 1]]]).model_version == 1
    client.unload(name, 1)
    assert not client.ready(name, 1)
    client.load(name, 1)
    assert client.ready(name, 1)

    with pytest.raises(InvalidArgument, match="numbered from 1"):
        client.delete(name, 0)
    assert [version.version for version in client.delete(name, 2)[0].versions] == [1]
    assert client.delete(name) == []
    with pytest.raises(NotFound, match=name):
        client.report(name)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "net.onnx"
    onnx.save(dense(width=4096), path)
    return path


def test_a_refusal_stops_the_upload_and_keeps_its_cause(client, name, large):
    for _ in range(10):  # the refusal races with the chunks
        events = []
        with pytest.raises(InvalidArgument, match="unknown precision 'fp12'"):
            client.upload(name, large, precision="fp12", progress=events.append)
        assert events[-1].sent < events[-1].total


def test_an_upload_that_the_caller_abandons_leaves_nothing(client, name, large):
    def interrupt(event):
        if event.sent > 2**21:
            raise KeyError("enough")

    with pytest.raises(KeyError, match="enough"):
        client.upload(name, large, progress=interrupt)
    assert name not in [model.name for model in client.models()]


def test_local_mistakes_need_no_server(connect, large, tmp_path):
    client = connect("127.0.0.1:0")
    with pytest.raises(InvalidArgument, match="does not exist"):
        client.upload("m", tmp_path / "absent.onnx")
    with pytest.raises(InvalidArgument, match="dict of arrays"):
        client.upload("m", large, samples=[np.ones(2)])
