import functools
import hashlib
import sys
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import onnx
import pytest

from narrowcast.cli.fetch import default_name, fetch_model
from narrowcast.errors import InvalidInput, NotFound, Refused, Unavailable
from narrowcast.registry.store.bucket import Bucket
from narrowcast_client.files import model_files
from tests.networks import dense
from tests.store.s3_server import BUCKET, S3Server

COMMIT = "c" * 40


def save(path, seed=0):
    (path.parent / "data").mkdir(parents=True, exist_ok=True)
    onnx.save(dense(seed), path, save_as_external_data=True, location=f"data/{seed} w")
    return path


def contents(path):
    return {name: file.read_bytes() for name, file in model_files(path).items()}


def fetched(location):
    with fetch_model(str(location)) as path:
        return contents(path)


@pytest.mark.parametrize(
    "location, name",
    [
        ("/a/resnet50.v2.onnx", "resnet50.v2"),
        ("/a/bert/model.onnx", "bert"),
        ("/a/bert/onnx/", "bert"),
        ("/repository/bert/3/model.onnx", "bert"),
        ("/a/ocr/inference.pdmodel", "ocr"),
        ("/a/ocr/inference", "ocr"),
        ("/a/_my net (1).ONNX", "my-net-1"),
        ("/a/模型.onnx", "model"),
        ("/model.onnx", "model"),
        ("/a/" + "n" * 200, "n" * 128),
        (f"/hub/models--owner--mini-lm/snapshots/{COMMIT}/onnx/model.onnx", "mini-lm"),
        ("hf://owner/mini-lm", "mini-lm"),
        ("hf://owner/mini-lm@refs/pr/3/onnx/model.onnx", "mini-lm"),
        ("hf://owner/whisper@v2/onnx/encoder.onnx", "encoder"),
        ("https://hub.example/owner/mini-lm/resolve/main/onnx/model.onnx?download=true", "mini-lm"),
        ("https://user:secret@files.example:8443/model.onnx", "files.example"),
        ("s3://bucket/nets/bert/", "bert"),
    ],
)
def test_default_name(location, name):
    assert default_name(location) == name


def test_paths_and_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert default_name("model.onnx") == default_name(".") == tmp_path.name
    with pytest.raises(InvalidInput, match=r"holds no \.onnx file"):
        fetched(tmp_path)
    first = contents(save(tmp_path / "a.onnx"))
    (tmp_path / "._a.onnx").write_text("macOS leaves these")
    assert fetched("a.onnx") == fetched(tmp_path) == first
    save(tmp_path / "b.onnx", seed=1)
    with pytest.raises(InvalidInput, match=r"several models; name one: a\.onnx, b\.onnx"):
        fetched(tmp_path)
    usual = save(tmp_path / "onnx" / "model.onnx", seed=2)
    assert fetched(tmp_path) == contents(usual)


@pytest.mark.parametrize(
    "location, cause",
    [
        ("absent.onnx", "absent.onnx does not exist$"),
        ("absent/model.onnx", "does not exist$"),
        ("owner/repository", "write hf://owner/repository"),
        ("ftp://127.0.0.1/model.onnx", "cannot fetch ftp://"),
        ("hf://owner", "expected hf://OWNER/REPOSITORY"),
    ],
)
def test_bad_locations(location, cause):
    with pytest.raises(InvalidInput, match=cause):
        fetched(location)


class Site(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/private"):
            self.send_error(403)
        elif self.path == "/cut.onnx":
            self.send_response(200)
            self.send_header("Content-Length", "100")
            self.end_headers()
        elif self.path.startswith("/moved/"):
            self.send_response(302)
            self.send_header("Location", self.path.removeprefix("/moved"))
            self.end_headers()
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


class Hub(Site):
    """Adds the headers that huggingface_hub reads. Every revision is one commit."""

    def translate_path(self, path):
        return super().translate_path(path.replace(f"/{COMMIT}/", "/main/"))

    def send_response(self, code, message=None):
        super().send_response(code, message)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(self.path.rpartition("/")[2].encode()).hexdigest())
        if code == 404:
            self.send_header(
                "X-Error-Code", "EntryNotFound" if "/owner/net/" in self.path else "RepoNotFound"
            )


@contextmanager
def serving(handler, folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_web(tmp_path, monkeypatch):
    expected = contents(save(tmp_path / "my nets" / "a.onnx"))
    (save(tmp_path / "lacking" / "a.onnx").parent / "data" / "0 w").unlink()
    (tmp_path / "page.onnx").write_text("<html>")
    escaping = onnx.load(tmp_path / "my nets" / "a.onnx", load_external_data=False)
    escaping.graph.initializer[0].external_data[0].value = "../page.onnx"
    (tmp_path / "lacking" / "escaping.onnx").write_bytes(escaping.SerializeToString())
    with serving(Site, tmp_path, monkeypatch) as site:
        with fetch_model(f"{site}/moved/my%20nets/a.onnx?download=1") as path:
            assert contents(path) == expected
        assert not path.exists()
        for file, error, cause in [
            ("absent.onnx", NotFound, "found no model"),
            ("lacking/a.onnx", NotFound, "needs the file 'data/0 w'"),
            ("lacking/escaping.onnx", InvalidInput, "outside the model's folder"),
            ("page.onnx", InvalidInput, f"{site}/page.onnx is not an ONNX model: it is a web page"),
            ("cut.onnx", Unavailable, "complete message body"),
            ("private.onnx?signature=secret", Unavailable, r"private\.onnx: the server answered 403"),
        ]:
            with pytest.raises(error, match=cause):
                fetched(f"{site}/{file}")


def test_hub(tmp_path, monkeypatch):
    expected = contents(save(tmp_path / "hub/owner/net/resolve/main/onnx/model.onnx"))
    download = huggingface_hub.hf_hub_download
    with serving(Hub, tmp_path / "hub", monkeypatch) as hub:
        mirrored = functools.partial(download, endpoint=hub, cache_dir=tmp_path / "cache", token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", mirrored)
        for place in ("", "/", "/onnx", "@main/onnx/model.onnx", f"@{COMMIT}"):
            assert fetched(f"hf://owner/net{place}") == expected
        with pytest.raises(NotFound, match=r"looked for other\.onnx"):
            fetched("hf://owner/net/other.onnx")
        with pytest.raises(NotFound, match="owner/absent is not on the hub"):
            fetched("hf://owner/absent")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fetched("hf://owner/net") == expected
    with pytest.raises(Unavailable, match="not in the cache"):
        fetched("hf://owner/other")


def test_s3(tmp_path, monkeypatch):
    files = model_files(save(tmp_path / "model" / "model.onnx"))
    with S3Server(tmp_path / "s3") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        for name, file in files.items():
            Bucket(f"s3://{BUCKET}").upload(f"nets/v1.2/{name}", file)
        for key in ("nets/v1.2/model.onnx", "nets/v1.2", "nets/v1.2/"):
            assert fetched(f"s3://{BUCKET}/{key}") == contents(files["model.onnx"])
        with pytest.raises(NotFound, match="found no model"):
            fetched(f"s3://{BUCKET}/absent.onnx")


@pytest.mark.parametrize("given", ["", "net", "net.json", "net.pdmodel", "net.pdiparams"])
def test_paddle_without_its_environment_gives_the_command(tmp_path, monkeypatch, given):
    monkeypatch.delenv("NARROWCAST_PADDLE_PYTHON", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    (tmp_path / "net.json").write_text('{"base_code":{"magic":"pir"}}')
    for name in ("net.pdmodel", "net.pdiparams", "config.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(Refused, match=r"-m venv '.*my cache/narrowcast/paddle' && .* install paddle2onnx"):
        fetched(tmp_path / given)


def test_paddle_mistakes(tmp_path, monkeypatch):
    for name in ("net.pdmodel", "config.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(InvalidInput, match=r"needs its weights beside it, in net\.pdiparams"):
        fetched(tmp_path)
    with pytest.raises(InvalidInput, match="neither an ONNX model nor a Paddle"):
        fetched(tmp_path / "config.json")
    (tmp_path / "net.pdiparams").touch()
    monkeypatch.setenv("NARROWCAST_PADDLE_PYTHON", sys.executable)
    with pytest.raises(Refused, match="cannot import it"):
        fetched(tmp_path)
