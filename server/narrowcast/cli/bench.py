"""`narrowcast bench`."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from narrowcast.cli import options
from narrowcast.cli.groups import grouped
from narrowcast.cli.output import print_table
from narrowcast.errors import InvalidInput
from narrowcast_client import InvalidArgument, Metadata


@grouped(connection=options.connection)
def bench(
    *,
    name: Annotated[str, typer.Argument(metavar="NAME[:PRECISION]")],
    inputs: Annotated[
        Path | None, typer.Option(help="One request, as for `infer`. [default: generated]")
    ] = None,
    version: Annotated[int | None, typer.Option(min=1)] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="P[,P...]", help="[default: all that are built]")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=512, help="Requests in flight.")] = 4,
    seconds: Annotated[float, typer.Option(min=0, help="For each precision.")] = 3.0,
    as_json: options.AsJson = False,
    connection: options.Connection,
) -> None:
    """Measure a model's throughput and latency in each precision."""
    from narrowcast.cli.input_files import read_inputs
    from narrowcast.cli.timing import measure

    name, _, suffix = name.partition(":")
    with connection as client:
        precisions = [each for each in (precision or suffix).split(",") if each] or [
            variant["precision"]
            for variant in client.report(name, version)["variants"]
            if variant["state"] == "READY" or variant["reason"] == "loads on request"
        ]
        calls: dict[str, Any] = {}
        for each in precisions or [""]:  # with none that serves, the default's error says why
            model = client.metadata(name, version, each)
            feeds = read_inputs(inputs, model) if inputs else _generated(model)
            calls[each] = functools.partial(client.infer, name, feeds, each, version, replay=False)
        try:
            timings = measure(calls, seconds, concurrency)
            answered = {each: call().precision for each, call in calls.items()}
        except InvalidArgument as error:
            raise InvalidInput(
                f"{error}" if inputs else f"generated inputs do not suit the model; give --inputs ({error})"
            ) from None
    if as_json:
        print(
            json.dumps(
                {
                    each: dataclasses.asdict(timing) | {"answered": answered[each]}
                    for each, timing in timings.items()
                },
                indent=2,
            )
        )
        return
    print_table(
        ("precision", "answered", "requests/s", "p50 ms", "p99 ms"),
        (
            (each, answered[each], f"{t.per_second:.1f}", f"{t.p50_ms:.2f}", f"{t.p99_ms:.2f}")
            for each, t in timings.items()
        ),
    )


def _generated(model: Metadata) -> dict[str, Any]:
    """One row. Ones are valid as ids, masks and type ids alike."""
    import numpy as np

    from narrowcast_client.codec import DTYPES

    random = np.random.default_rng(0)
    feeds = {}
    for spec in model.inputs:
        usual = [1, 3, 224, 224] if len(spec.shape) == 4 else [1] + [64] * len(spec.shape)
        shape = [size if size >= 0 else free for size, free in zip(spec.shape, usual, strict=False)]
        if spec.datatype == "BYTES":
            feeds[spec.name] = np.full(shape, "text", object)
        else:
            values = random.standard_normal(shape) if "F" in spec.datatype else np.ones(shape)
            feeds[spec.name] = values.astype(DTYPES[spec.datatype])
    return feeds
