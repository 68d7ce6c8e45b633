"""`attnreg check`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from attnreg import kit
from attnreg._cli.explain import read_model
from attnreg._cli.options import Json, OnlyThese, with_these_config_options
from attnreg._cli.output import note, quietly, show, show_json
from attnreg._errors import ConfigError, PluginError
from attnreg._matrix.evidence import read_reports
from attnreg._registry.registry import Registry
from attnreg._specs.config import Config


@with_these_config_options(
    *("device", "prefill_backend", "speculative_tokens", "max_seqs", "max_tokens", "max_seq_len"),
    *("page_size", "dtype", "kv_dtype", "tp"),
)
def check(
    backend: Annotated[str, typer.Argument(help="The backend's name.")],
    model: Annotated[
        str | None,
        typer.Option(help="Check it on this model's layers: a hub id, a folder or a config file."),
    ] = None,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Add dtypes, shapes, layouts and seeded draws.")
    ] = False,
    case: OnlyThese = None,
    fail_fast: Annotated[
        bool, typer.Option("--fail-fast", "-x", help="Stop at the first case that fails.")
    ] = False,
    list_cases: Annotated[bool, typer.Option("--list", help="Name the cases; run none.")] = False,
    variants: Annotated[
        bool, typer.Option("--variants", help="List the cases by the kernels that they need.")
    ] = False,
    merge: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Join the reports in this file or folder; run nothing."),
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Check a backend against its own report. Exits 1 if it fails, and 2 if it cannot run."""
    if sum(map(bool, (list_cases, variants, merge))) > 1:
        raise ConfigError("give only one of --list, --variants and --merge")
    with quietly():
        registry = Registry.discover()
        name = registry[backend].name
        if saved := _saved(name, merge) if merge else None:
            options.setdefault("device", saved.device)  # the cases depend on it
        arguments = _subject(model, options, registry)
        arguments |= {"registry": registry, "thorough": thorough, "only": case or ()}
        cases = kit.cases(name, **arguments) if list_cases or variants or merge else []
    if list_cases or variants:
        _show_cases(cases, variants, as_json)
        return
    if saved:
        report = _completed(saved, [each.name for each in cases])
    else:
        with quietly():
            report = kit.check(name, fail_fast=fail_fast, on_result=_progress, **arguments)
    if as_json:
        show(report.to_json())
    elif report.status is not kit.Status.NOT_RUN:
        show(str(report))
    if report.status is kit.Status.NOT_RUN:
        reasons = dict.fromkeys(each.not_run for each in report.results if each.not_run)
        raise PluginError(f"{report.backend} was not run: {'; '.join(reasons)}")
    if report.status is kit.Status.FAILED:
        raise typer.Exit(1)


def _subject(model: str | None, options: dict[str, Any], registry: Registry) -> dict[str, Any]:
    """The layers, the config and the device, as far as they were given."""
    if model is not None:
        layers, config = read_model(model, options, registry)
        return {"spec": layers, "config": config}
    return {"config": Config(**options)} if options.keys() - {"device"} else options


def _show_cases(cases: list[kit.Case], by_variant: bool, as_json: bool) -> None:
    variants: dict[str, list[str]] = {}
    for case in cases:
        variants.setdefault(case.variant or "no kernel", []).append(case.name)
    if as_json:
        show_json(variants if by_variant else [case.name for case in cases])
    elif by_variant:
        show("\n".join(f"{variant}: {' '.join(names)}" for variant, names in variants.items()))
    else:
        show("\n".join(case.name for case in cases))


def _saved(backend: str, places: list[Path]) -> kit.Report:
    parts = [part for part in read_reports(places).values() if part.backend == backend]
    if not parts:
        raise ConfigError(f"no report of {backend} is in {', '.join(map(str, places))}")
    return kit.Report.merge(parts)


def _completed(report: kit.Report, names: list[str]) -> kit.Report:
    """The results in the level's order. A case that has none did not run."""
    missing = {name: kit.Result(case=name, not_run="no report of it was saved") for name in names}
    results = missing | {result.case: result for result in report.results}
    return replace(report, results=tuple(results.values()))


def _progress(result: kit.Result) -> None:
    if result.status is not kit.Status.NOT_RUN:
        note(result.case, result.status)
