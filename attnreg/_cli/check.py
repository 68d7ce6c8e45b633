"""`attnreg check`."""

from typing import Annotated, Any

import typer

from attnreg import kit
from attnreg._cli.options import DEVICE_HELP, Json, OnlyThese
from attnreg._cli.output import note, quietly, show, show_json
from attnreg._errors import PluginError


def check(
    backend: Annotated[str, typer.Argument(help="The backend's name.")],
    device: Annotated[str | None, typer.Option(help=DEVICE_HELP)] = None,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Add dtypes, shapes, page sizes and layouts.")
    ] = False,
    case: OnlyThese = None,
    list_cases: Annotated[bool, typer.Option("--list", help="Name the cases; run none.")] = False,
    as_json: Json = False,
) -> None:
    """Check a backend against its own report. Exits 1 if it fails, and 2 if it cannot run."""
    options: dict[str, Any] = {"device": device, "thorough": thorough, "only": case or ()}
    if list_cases:
        with quietly():
            names = [each.name for each in kit.cases(backend, **options)]
        show_json(names) if as_json else show("\n".join(names))
        return
    with quietly():
        report = kit.check(backend, on_result=_progress, **options)
    if as_json:
        show(report.to_json())
    elif report.status is not kit.Status.NOT_RUN:
        show(str(report))
    if report.status is kit.Status.NOT_RUN:
        reasons = dict.fromkeys(each.not_run for each in report.results if each.not_run)
        raise PluginError(f"{report.backend} was not run: {'; '.join(reasons)}")
    if report.status is kit.Status.FAILED:
        raise typer.Exit(1)


def _progress(result: kit.Result) -> None:
    if result.status is not kit.Status.NOT_RUN:
        note(result.case, result.status)
