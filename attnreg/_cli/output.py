"""Results go to standard output and all else to standard error. Outside text stays text."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from attnreg._text import printable


def show(text: str) -> None:
    print(printable(text))


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def show_table(headings: list[str], rows: list[list[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(table)


def note(label: str, message: str) -> None:
    line = Text.assemble((f"{label}: ", "bold"), printable(message))
    Console(stderr=True, soft_wrap=True).print(line)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A scope for the work, in which nothing that is printed, natively too, can spoil a result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
