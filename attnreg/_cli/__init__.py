"""The `attnreg` command."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import attnreg
from attnreg._cli.backends import backends
from attnreg._cli.bench import bench
from attnreg._cli.check import check
from attnreg._cli.explain import explain
from attnreg._cli.generate import generate
from attnreg._cli.matrix import matrix
from attnreg._cli.output import note
from attnreg._errors import AttnregError

app = typer.Typer(
    help="Attention backends and graph modes for LLM inference.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.callback(invoke_without_command=True)
def _options(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if show_version:
        print(attnreg.__version__)
        raise typer.Exit


app.command()(backends)
app.command()(explain)
app.command()(generate)
app.command()(bench)
app.command()(check)
app.command()(matrix)


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. A refusal exits with status 2 and its cause."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note("warning", str(message))
            app(args, prog_name="attnreg")
    except AttnregError as error:
        note("error", str(error))
        sys.exit(2)
