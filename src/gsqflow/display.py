"""Numbers and errors as people read them."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from rich.console import Console
from rich.table import Table

from gsqflow.errors import GsqflowError


def console(stderr: bool = False) -> Console:
    """Return a console on which paths and users' text stay as they are."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def warn(message: str) -> None:
    console(stderr=True).print(message, style="yellow")


def exit_with(message: str) -> NoReturn:
    console(stderr=True).print(f"Error: {message}", style="red")
    sys.exit(1)


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with a GsqflowError's message alone, where Python would print a traceback."""
    try:
        yield
    except GsqflowError as error:
        exit_with(str(error))


def table(*headings: str, rows: Iterable[Sequence[str]] = ()) -> Table:
    """Return a plain table whose columns, after the first, are aligned right."""
    result = Table(box=None, pad_edge=False, show_header=any(headings))
    for number, heading in enumerate(headings):
        result.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
