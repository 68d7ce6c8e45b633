"""Results go to standard output and all else to standard error. Outside text stays text."""

import contextlib
import json
import sys
from contextlib import AbstractContextManager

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


def quietly() -> AbstractContextManager[object]:
    """A scope for the work, in which whatever libraries and plugins print cannot spoil a result."""
    return contextlib.redirect_stdout(sys.stderr)
