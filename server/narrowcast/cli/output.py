"""The terminal. Text from users and models is never read as markup."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

from narrowcast.logs import printable

if TYPE_CHECKING:
    from rich.console import Console


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    # A pipe has no width, and wrapping would split the names that scripts look for.
    width = None if stream.isatty() else 250
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def say(text: str) -> None:
    print(printable(text), flush=True)


def fail(cause: str) -> NoReturn:
    print("error:", "\n".join(map(printable, cause.splitlines())), file=sys.stderr, flush=True)
    sys.exit(1)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console().print(table)


@contextlib.contextmanager
def progress() -> Iterator[Callable[..., None]]:
    """Yields `show(message, done=0, total=None)`: a bar on a terminal, elsewhere a line a message."""
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    screen = console(stderr=True)
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task("", total=None)
        shown = ""

        def show(message: str, done: int = 0, total: int | None = None) -> None:
            nonlocal shown
            if message != shown and not screen.is_terminal:
                screen.print(printable(message))
            shown = message
            bar.tasks[0].total = total
            bar.update(task, description=printable(message), completed=done)

        yield show
