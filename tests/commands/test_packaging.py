"""The wheels work away from the checkout."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import onnx

from tests.networks import dense

ROOT = Path(__file__).parents[2]
SERVE = """
import sys, numpy, narrowcast
from pathlib import Path
from narrowcast.cli.launch import LocalServer
from narrowcast.cli.report_view import report_html
from narrowcast_client import Client

assert narrowcast.__file__.startswith(sys.prefix)
with LocalServer(["net.onnx", "--precision", "bf16"], Path("log")) as server:
    server.wait_until_ready()
    client = Client(server.addresses["grpc"])
    answer = client.infer("net", [numpy.ones((1, 32), "f")])
    print(answer.precision, "<svg" in report_html(client.report("net")))
"""
CALL = """
import sys, narrowcast_client

assert narrowcast_client.__file__.startswith(sys.prefix)
client = narrowcast_client.Client(sys.argv[1])
client.upload("alone", "net.onnx")
print(client.infer("alone", [[[1.0] * 32]])["y"].shape, {"onnx", "narrowcast", "pydantic"} & set(sys.modules))
"""


def run_installed(project, folder, script, *arguments):
    """Runs a script in an environment that has the project's wheel and borrows this one's libraries."""
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, project]
    subprocess.run(build, check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    packages = next(folder.glob("env/lib/*/site-packages"))
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(packages)
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    onnx.save(dense(), folder / "net.onnx")
    result = subprocess.run(
        [folder / "env/bin/python", "-c", script, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_the_server_serves_from_its_wheel(tmp_path):
    assert run_installed(ROOT, tmp_path, SERVE) == "bf16 True"


def test_the_client_works_alone(server, tmp_path):
    assert run_installed(ROOT / "client", tmp_path, CALL, server.grpc) == "(1, 32) set()"
