"""The commands that manage a running server's models."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from narrowcast.cli import options
from narrowcast.cli.groups import grouped
from narrowcast.cli.options import Connection, Target
from narrowcast.cli.output import console, print_table, progress, say
from narrowcast_client import Model, Progress

if TYPE_CHECKING:
    from narrowcast.precision.recipe import Recipe

_targeted = grouped(target=options.target, connection=options.connection)


@grouped(recipe=options.recipe, connection=options.connection)
def upload(
    *,
    name: Annotated[str, typer.Argument(metavar="NAME")],
    model: options.Location,
    recipe: "Recipe",
    samples: options.Samples = None,
    connection: Connection,
) -> None:
    """Upload a model, and return once the new version serves."""
    from narrowcast.cli.fetch import fetch_model
    from narrowcast.cli.report_view import summary_line

    with fetch_model(model) as path, connection as client, progress() as show:

        def report_progress(step: Progress) -> None:
            show(step.message) if step.message else show("uploading", step.sent, step.total)

        result = client.upload(name, path, samples=samples, progress=report_progress, **recipe.model_dump())
    say(f"{name} version {result.version} serves" + ("" if result.created else " (it was already stored)"))
    for variant in result.report["variants"]:
        say(f"  {summary_line(variant)}")


@_targeted
def report(
    *,
    target: Target,
    as_json: options.AsJson = False,
    as_html: Annotated[bool, typer.Option("--html", help="Print one self-contained page.")] = False,
    output: Annotated[Path | None, typer.Option(help="Write the JSON or the page to this file.")] = None,
    connection: Connection,
) -> None:
    """Show each variant's error and speed, and what stayed in fp32 and why."""
    from narrowcast.cli.report_view import print_report, report_html

    with connection as client:
        found = client.report(target.name, target.version, target.precision)
    if not (as_json or as_html or output):
        print_report(found, console())
        return
    is_page = as_html or (not as_json and output is not None and output.suffix != ".json")
    text = report_html(found) if is_page else json.dumps(found, indent=2)
    if output:
        output.write_text(text, encoding="utf-8")
    else:
        print(text)


@grouped(connection=options.connection)
def models(
    *,
    name: Annotated[str, typer.Argument(metavar="NAME")] = "",
    as_json: options.AsJson = False,
    connection: Connection,
) -> None:
    """List the models, or one model with its signature."""
    with connection as client:
        found = client.models(name)
        # An unloaded or damaged model has no signature to give, and the list says why.
        usable = name and any(
            variant.state in ("READY", "LOADING")
            for version in found[0].versions
            for variant in version.variants
            if version.version == found[0].default_version and variant.precision == version.default_precision
        )
        metadata = client.metadata(name) if usable else None
    tensors = {"inputs": metadata.inputs, "outputs": metadata.outputs} if metadata else {}
    if as_json:
        listed = [dataclasses.asdict(model) | tensors for model in found]
        print(json.dumps(listed, indent=2, default=dataclasses.asdict))
        return
    _print_models(found)
    if tensors:
        print()
        print_table(
            ("", "name", "type", "shape"),
            (
                (role[:-1], tensor.name, tensor.datatype, list(tensor.shape))
                for role, listed_tensors in tensors.items()
                for tensor in listed_tensors
            ),
        )


@_targeted
def load(*, target: Target, connection: Connection) -> None:
    """Load a model, a version or a precision, converting it if need be."""
    with connection as client:
        _print_models(client.load(target.name, target.version, target.precision))


@_targeted
def unload(*, target: Target, connection: Connection) -> None:
    """Stop serving a model, a version or a precision, until it is loaded again."""
    with connection as client:
        _print_models(client.unload(target.name, target.version, target.precision))


@_targeted
def promote(*, target: Target, connection: Connection) -> None:
    """Pick the default version and precision. This also rolls back, and undoes a demotion."""
    with connection as client:
        _print_models(client.promote(target.name, target.version, target.precision))


@_targeted
def delete(*, target: Target, connection: Connection) -> None:
    """Remove a version, or a whole model, and free its disk space."""
    with connection as client:
        left = client.delete(target.name, target.version, target.precision)
    say(f"deleted {target.name}" + (f" version {target.version}" if target.version else ""))
    if left:
        _print_models(left)


def _print_models(found: list[Model]) -> None:
    if not found:
        say("no models yet; `narrowcast upload NAME MODEL` adds one")
        return
    print_table(
        ("model", "version", "precision", "default", "state", ""),
        (
            (
                model.name,
                version.version,
                variant.precision,
                "*"
                * (
                    (version.version, variant.precision) == (model.default_version, version.default_precision)
                ),
                "DEMOTED" if variant.demoted else variant.state,
                variant.reason,
            )
            for model in found
            for version in model.versions
            for variant in version.variants
        ),
    )
