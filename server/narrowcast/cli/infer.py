"""`narrowcast infer`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from narrowcast.cli import options
from narrowcast.cli.groups import grouped
from narrowcast.cli.output import say

if TYPE_CHECKING:
    from narrowcast.tensors import Array


@grouped(connection=options.connection)
def infer(
    *,
    name: Annotated[str, typer.Argument(metavar="NAME[:PRECISION]")],
    inputs: Annotated[
        Path, typer.Argument(metavar="INPUTS", help="An .npz, .npy or JSON file; - reads JSON.")
    ],
    version: Annotated[int | None, typer.Option(min=1)] = None,
    precision: Annotated[str | None, typer.Option(help="The same as NAME:PRECISION.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write an .npz here, in place of printing JSON.")
    ] = None,
    connection: options.Connection,
) -> None:
    """Send one request, and print the answer as JSON."""
    import numpy as np

    from narrowcast.cli.input_files import read_inputs

    with connection as client:
        feeds = read_inputs(inputs, client.metadata(name, version, precision))
        answer = client.infer(name, feeds, precision, version)
    outputs: dict[str, Any] = {key: _portable(array) for key, array in answer.items()}
    if output:
        with output.open("wb") as file:
            np.savez(file, **outputs)
        say(f"wrote {output}: version {answer.model_version} answered, in {answer.precision}")
    else:
        listed = {key: array.tolist() for key, array in outputs.items()}
        print(
            json.dumps(
                {"model_version": answer.model_version, "precision": answer.precision, "outputs": listed}
            )
        )


def _portable(array: "Array") -> "Array":
    """Neither format has bfloat16 or bytes. Both changes are exact."""
    import numpy as np

    if array.dtype.hasobject:
        return np.array([item.decode() for item in array.flat], str).reshape(array.shape)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
