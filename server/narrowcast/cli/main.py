"""The `narrowcast` command. Commands import what they need when they run, so that help starts at once."""

import sys
from typing import Annotated

import typer

from narrowcast import __version__
from narrowcast.cli import bench, convert, demo, infer, manage, serve
from narrowcast.cli.output import fail
from narrowcast.errors import NarrowcastError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _command in (
    serve.serve,
    manage.upload,
    convert.convert,
    manage.report,
    demo.demo,
    manage.models,
    infer.infer,
    bench.bench,
    manage.load,
    manage.unload,
    manage.promote,
    manage.delete,
):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"narrowcast {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve ONNX models at the precision you ask for, with the error measured first.

    Every option is also a variable: --grpc-port is NARROWCAST_GRPC_PORT.
    """


def main() -> None:
    group = typer.main.get_group(app)
    for command in group.commands.values():
        for parameter in command.params:
            if (flag := parameter.opts[0]).startswith("--") and not parameter.envvar:
                parameter.envvar = "NARROWCAST_" + flag[2:].upper().replace("-", "_")
    try:
        group(prog_name="narrowcast")
    except BrokenPipeError:
        sys.exit(1)
    except NarrowcastError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
