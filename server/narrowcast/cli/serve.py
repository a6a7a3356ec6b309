"""`narrowcast serve`: its options. `startup.py` does the work."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from narrowcast.cli import options
from narrowcast.cli.groups import grouped
from narrowcast.cli.options import size_option
from narrowcast.settings import Settings

if TYPE_CHECKING:
    from narrowcast.precision.recipe import Recipe

_D = Settings()
_Port = Annotated[int, Option(min=0, max=65535, metavar="PORT", help="0 picks a free one.")]


def settings(
    store: Annotated[str, Option(metavar="DIR|URL", help="A folder, or s3://BUCKET/PREFIX.")] = _D.store,
    host: Annotated[str, Option(help="Beyond loopback, changes need --admin-token.")] = _D.host,
    grpc_port: _Port = _D.grpc_port,
    http_port: _Port = _D.http_port,
    metrics_port: _Port = _D.metrics_port,
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N or a plug-in.")] = _D.device,
    admin_token: Annotated[str | None, Option(help="Needed for every change to the registry.")] = None,
    infer_token: Annotated[str | None, Option(help="Needed for every call but health checks.")] = None,
    tls_cert: Annotated[Path | None, Option(help="Serve gRPC and HTTP over TLS.")] = None,
    tls_key: Annotated[Path | None, Option(help="The certificate's key.")] = None,
    tls_client_ca: Annotated[
        Path | None, Option(help="Require client certificates from this authority.")
    ] = None,
    shared_memory: Annotated[
        bool, Option(help="Let callers pass tensors in shared memory.")
    ] = _D.shared_memory,
    convert_on_demand: Annotated[
        bool, Option(help="Whether a request may ask for a precision that no operator did.")
    ] = _D.convert_on_demand,
    conversion_timeout: Annotated[float, Option(min=0, help="Seconds.")] = _D.conversion_timeout,
    conversion_memory: Annotated[
        int | None, size_option("Resident memory that one conversion may use.")
    ] = None,
    replay_share: Annotated[
        float, Option(min=0, max=1, help="Share of lowered answers to check on fp32; 0 turns that off.")
    ] = _D.replay_share,
    threads: Annotated[
        int | None, Option(min=1, help="Cores to use. [default: all that are granted]")
    ] = None,
    memory_budget: Annotated[int | None, size_option("For weights. [default: 3/4 of memory]")] = None,
    worker_memory: Annotated[
        int | None, size_option("For the engines' processes together. [default: 7/8 of memory]")
    ] = None,
    gpu_memory: Annotated[int | None, size_option("The most to use on each GPU.")] = None,
    max_message_size: Annotated[int, size_option("For a request or a response.")] = _D.max_message_size,
    max_upload_size: Annotated[int, size_option("For a model with its samples.")] = _D.max_upload_size,
    max_queue: Annotated[int, Option(min=1, help="Requests that may wait for one variant.")] = _D.max_queue,
    max_queue_size: Annotated[int, size_option("Their inputs together.")] = _D.max_queue_size,
    max_connections: Annotated[int, Option(min=1, help="On each of gRPC and HTTP.")] = _D.max_connections,
    stall_timeout: Annotated[
        float, Option(min=0, help="Seconds that one batch may take before it is stopped.")
    ] = _D.stall_timeout,
    drain_timeout: Annotated[
        float, Option(min=0, help="Seconds to finish calls when stopping.")
    ] = _D.drain_timeout,
    log_format: Annotated[Literal["text", "json"], Option()] = "text",
    otlp_endpoint: Annotated[
        str | None, Option(metavar="URL", help="Send traces here, over OTLP/HTTP.")
    ] = None,
) -> Settings:
    given = dict(locals())
    for name in ("admin_token", "infer_token"):  # the parser takes an empty variable for an unset one
        if given[name] is None:
            given[name] = os.environ.get(f"NARROWCAST_{name.upper()}")
    return Settings(**given)


@grouped(settings=settings, recipe=options.recipe)
def serve(
    *,
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=]MODEL", help="Paths, URLs, or a Triton model repository."),
    ] = None,
    recipe: "Recipe",
    samples: options.Samples = None,
    settings: Settings,
) -> None:
    """Run the server, with the models in its store and any that are named here."""
    from narrowcast.cli.startup import run

    run(settings, models or [], recipe, samples)
