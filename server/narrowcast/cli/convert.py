"""`narrowcast convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from narrowcast.cli import options
from narrowcast.cli.groups import grouped
from narrowcast.cli.output import console, progress, say

if TYPE_CHECKING:
    from narrowcast.precision.recipe import Recipe


@grouped(recipe=options.recipe)
def convert(
    *,
    model: options.Location,
    output: Annotated[Path, typer.Argument(metavar="OUT.onnx")],
    device: Annotated[str, typer.Option(help="cpu, cuda or a plug-in. It need not be present.")] = "cpu",
    recipe: "Recipe",
    samples: options.Samples = None,
    as_json: options.AsJson = False,
) -> None:
    """Convert and check a model, and write it to a file. Needs no server."""
    from narrowcast.cli.fetch import fetch_model
    from narrowcast.cli.report_view import print_report
    from narrowcast.precision.offline import convert as convert_file

    with fetch_model(model) as path, progress() as show:
        given = recipe.model_dump() | {"precision": ",".join(recipe.precision)}
        report = convert_file(path, output, device=device, samples=samples, progress=show, **given)
    if as_json:
        print(report.model_dump_json(indent=2))
        return
    print_report(
        {"model": output.name, "variants": [report.model_dump(mode="json") | {"error": report.error}]},
        console(),
    )
    say(f"wrote {output}; run it with {report.engine} on {report.device}")
