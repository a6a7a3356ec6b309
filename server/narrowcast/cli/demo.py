"""`narrowcast demo`: the whole product in a minute, with nothing to download."""

import functools
import itertools
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from narrowcast.cli.output import print_table, progress, say

_WIDTHS = (512, 2048, 2048, 2048, 512)
_ROWS = 64  # in each request


def demo(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or a plug-in.")] = "auto",
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each precision.")] = 2.0,
) -> None:
    """Serve a generated network in each precision, and print the measured speed and error."""
    import numpy as np

    from narrowcast.cli.launch import LocalServer
    from narrowcast.cli.timing import measure
    from narrowcast.precision.compare import relative_error
    from narrowcast_client import Client, FailedPrecondition

    with tempfile.TemporaryDirectory(prefix="narrowcast-demo-") as scratch:
        folder = Path(scratch)
        weights = _write_network(folder / "demo.onnx")
        say(f"Generated a dense network of {weights / 1e6:.1f}M random weights; it is not a trained model.")
        arguments = ["--store", str(folder / "store"), "--host", "127.0.0.1", "--device", device]
        with (
            LocalServer(arguments, folder / "log", _plain_environment()) as server,
            Client(server.addresses["grpc"]) as client,
        ):
            server.wait_until_ready()
            say(
                f"Started a server on {server.addresses['grpc']}, device {server.wait_for('device: (.*)')[1]}"
            )
            refusals = []
            with progress() as show:
                show("uploading")
                client.upload("demo", folder / "demo.onnx")
                for precision in ("fp16", "bf16", "int8"):
                    show(f"converting to {precision} and checking it against fp32")
                    try:
                        client.load("demo", precision=precision)
                    except FailedPrecondition as refusal:
                        refusals.append(str(refusal))
                reports = {
                    each["precision"]: each
                    for each in client.report("demo")["variants"]
                    if "executed" in each
                }
                show("calling each precision over gRPC")
                feeds = {"x": np.random.default_rng(1).standard_normal((_ROWS, _WIDTHS[0]), np.float32)}
                calls: dict[str, Any] = {
                    name: functools.partial(client.infer, "demo", feeds, name) for name in reports
                }
                answers = {name: call()["y"] for name, call in calls.items()}
                timings = measure(calls, seconds, concurrency=2)

    say(f"{_ROWS} rows a request, 2 in flight. The error is relative L2, on inputs that no check saw.")
    print_table(
        ("precision", "executed", "engine", "requests/s", "speed-up", "error", "tolerance"),
        (
            (
                name,
                report["executed"],
                report["engine"],
                f"{timings[name].per_second:.0f}",
                f"{timings[name].per_second / timings['fp32'].per_second:.2f}x",
                f"{relative_error(answers['fp32'], answers[name]):.4f}",
                "" if name == "fp32" else report["tolerance"],
            )
            for name, report in reports.items()
        ),
    )
    if widened := [name for name, report in reports.items() if name != report["executed"] == "fp32"]:
        say(f"This hardware has no {' or '.join(widened)} arithmetic, so it computes in fp32 instead.")
    for refusal_text in refusals:
        say(refusal_text)


def _plain_environment() -> dict[str, str]:
    """Variables meant for a real server, such as its tokens, must not reach the demo's."""
    return {name: value for name, value in os.environ.items() if not name.startswith("NARROWCAST_")}


def _write_network(path: Path) -> int:
    """Returns the number of weights."""
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    random = np.random.default_rng(0)
    nodes, weights, value = [], [], "x"
    for layer, (rows, columns) in enumerate(itertools.pairwise(_WIDTHS)):
        if layer:
            nodes.append(helper.make_node("Relu", [value], [value := f"relu{layer}"], f"relu{layer}"))
        matrix = random.standard_normal((rows, columns), np.float32) * (2 / rows) ** 0.5
        weights.append(numpy_helper.from_array(matrix, f"w{layer}"))
        nodes.append(
            helper.make_node("MatMul", [value, f"w{layer}"], [value := f"dense{layer}"], f"dense{layer}")
        )
    nodes[-1].output[0] = "y"
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", width])
        for name, width in (("x", _WIDTHS[0]), ("y", _WIDTHS[-1]))
    )
    graph = helper.make_graph(nodes, "demo", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return sum(rows * columns for rows, columns in itertools.pairwise(_WIDTHS))
