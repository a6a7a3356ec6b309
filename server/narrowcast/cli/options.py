"""Options that several commands share. Each function is one group of them; see `groups.py`."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from narrowcast.errors import InvalidInput, NarrowcastError

if TYPE_CHECKING:
    from narrowcast.precision.recipe import Recipe
    from narrowcast_client import Client

Connection = contextlib.AbstractContextManager["Client"]
Location = Annotated[str, typer.Argument(metavar="MODEL", help="A path, or an hf://, s3:// or https:// URL.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Samples = Annotated[
    Path | None,
    Option(help="Real inputs to check on: an .npz with an array for each input, or a folder of them."),
]


@dataclass(frozen=True)
class Target:
    name: str
    version: int | None
    precision: str | None


def target(
    name: Annotated[str, typer.Argument(metavar="NAME[:PRECISION]")],
    number: Annotated[int | None, typer.Argument(metavar="VERSION", min=1)] = None,
    # Variables of their own, so that a server's NARROWCAST_PRECISION does not steer commands run beside it.
    version: Annotated[
        int | None, Option(min=1, envvar="NARROWCAST_TARGET_VERSION", help="As VERSION.")
    ] = None,
    precision: Annotated[
        str | None, Option(envvar="NARROWCAST_TARGET_PRECISION", help="As NAME:PRECISION.")
    ] = None,
) -> Target:
    if number and version and number != version:
        raise InvalidInput(f"the version {number} and --version {version} disagree; give one of them")
    return Target(name, number or version, precision)


def recipe(
    precision: Annotated[
        list[str] | None,
        Option(
            metavar="P[,P...]", help="fp32, tf32, fp16, bf16, int8 or auto; the first is the default variant."
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(help="Relative error allowed. [default: fp16 0.01, bf16 and auto 0.02, int8 0.05]"),
    ] = None,
    black_list: Annotated[list[str] | None, Option(metavar="OPS", help="Ops to keep in fp32.")] = None,
    white_list: Annotated[list[str] | None, Option(metavar="OPS", help="Ops to lower.")] = None,
    keep_fp32: Annotated[list[str] | None, Option(metavar="GLOBS", help="Nodes to keep in fp32.")] = None,
    keep_io_types: Annotated[bool, Option(help="Whether inputs and outputs keep their types.")] = True,
    optimize: Annotated[
        bool, Option(help="Whether to fold constants, and let engines rewrite the graph.")
    ] = True,
    shapes: Annotated[
        list[str] | None,
        Option("--shape", metavar="NAME=MIN:OPT:MAX", help="An input's range: x=1x8:4x8:16x8."),
    ] = None,
    engine: Annotated[
        str | None, Option(metavar="NAME", help="The only engine to try: onnxruntime, openvino, tensorrt...")
    ] = None,
) -> "Recipe":
    given = dict(locals())
    from narrowcast.precision.recipe import Recipe

    return Recipe.parse(**given)


@contextlib.contextmanager
def connection(
    server: Annotated[str, Option(metavar="HOST:PORT", help="The server's gRPC address.")] = "127.0.0.1:8001",
    token: Annotated[str | None, Option(help="The admin or inference token.")] = None,
    tls: Annotated[bool, Option("--tls", help="Use TLS, trusting the usual authorities.")] = False,
    tls_ca: Annotated[Path | None, Option(help="Use TLS, trusting this authority.")] = None,
    client_cert: Annotated[Path | None, Option(help="A certificate for mutual TLS.")] = None,
    client_key: Annotated[Path | None, Option(help="Its key.")] = None,
) -> Iterator["Client"]:
    from narrowcast_client import Client, ClientError, Tls

    files = tls_ca, client_cert, client_key
    try:
        with Client(server, token=token, tls=Tls(*files) if any(files) else tls) as client:
            yield client
    except ClientError as error:
        raise NarrowcastError(str(error)) from None
    except ValueError as error:
        raise InvalidInput(str(error)) from None


def size_option(help: str) -> Any:
    return Option(parser=_parse_size, metavar="SIZE", help=help)


def _parse_size(text: str | int) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    if isinstance(text, int):  # a default
        return text
    # pydantic gets only the unit: it would drop the end of 2e+09, and read 2 exabytes.
    if match := re.fullmatch(r"(\d*\.?\d+(?:e[+-]?\d\d?)?)\s*([a-z]*)", text.strip().lower()):
        number, unit = match.groups()
        unit += "b" * unit.endswith("i")  # Kubernetes writes 4Gi for 4GiB
        with contextlib.suppress(ValidationError):
            return int(Decimal(number) * TypeAdapter(ByteSize).validate_python(f"1{unit}"))
    raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 4GB")
