"""`attnreg matrix`."""

import difflib
from pathlib import Path
from typing import Annotated

import typer

from attnreg._cli.options import Json, OnlyThese
from attnreg._cli.output import note, quietly, show, show_json
from attnreg._errors import ConfigError, describe
from attnreg._matrix.evidence import read_reports
from attnreg._matrix.markdown import to_markdown
from attnreg._matrix.table import build_matrix
from attnreg._registry.registry import Registry
from attnreg._specs.device import Device
from attnreg._specs.entry_points import is_built_in

SAVED_REPORTS = Path("docs/verified")


def matrix(
    backend: OnlyThese = None,
    device: OnlyThese = None,
    built_in: Annotated[bool, typer.Option("--built-in", help="No outside plugins.")] = False,
    reports: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help=f"A check report or a folder; {SAVED_REPORTS} by default."
        ),
    ] = None,
    check: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Exit 1 if this copy of it is stale.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print what each backend declares on each device, and what saved reports verify."""
    with quietly():
        registry = Registry.discover()
        plugins = list(dict.fromkeys(registry[name] for name in backend) if backend else registry)
        if built_in:
            plugins = [plugin for plugin in plugins if is_built_in(plugin.origin)]
            registry.failures = [each for each in registry.failures if is_built_in(each.origin)]
        saved = read_reports(reports or [SAVED_REPORTS] * SAVED_REPORTS.is_dir())
        if not saved:
            note("note", "no saved report was found, so nothing is verified; --reports names some")
        devices = [*map(Device.named, device or ())]
        table = build_matrix(registry, plugins, saved, devices, built_in=built_in)
    if check is None:
        show(table.to_json() if as_json else to_markdown(table))
        return
    changes = _changes(check, table.to_json() if check.suffix == ".json" else to_markdown(table))
    if as_json:
        show_json({"file": str(check), "stale": bool(changes), "diff": changes})
    else:
        show("\n".join(changes) or f"{check} is up to date")
    if changes:
        note("stale", f"{check} differs from what attnreg matrix now prints")
        raise typer.Exit(1)


def _changes(file: Path, current: str) -> list[str]:
    try:
        saved = file.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {file}: {describe(error)}") from None
    lines = saved.splitlines(), current.splitlines()
    return list(difflib.unified_diff(*lines, str(file), "now", n=0, lineterm=""))
