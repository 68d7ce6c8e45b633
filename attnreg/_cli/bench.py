"""`attnreg bench`."""

from typing import Annotated, Any

import typer

from attnreg._cli.explain import read_model
from attnreg._cli.options import Json, with_config_options
from attnreg._cli.output import note, quietly, show, show_table
from attnreg._errors import ConfigError
from attnreg._registry.registry import Registry
from attnreg._resolver.explain import describe_spec
from attnreg._resolver.measurements import Measurements, Timing, Untimed


@with_config_options
def bench(
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a config's JSON file.")],
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Time only this backend. Repeatable.")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Time each backend that can run here on a model's layers. Exits 1 if one of them fails."""
    if options.keys() & {"backend", "prefill_backend"}:
        raise ConfigError("bench times every backend; to time only some, name each with --only")
    with quietly():
        registry = Registry.discover()
        names = [registry[name].name for name in only or ()]
        layers, config = read_model(model, options, registry)

        from attnreg.bench import measure

        measured = measure(layers, config, registry=registry, backends=names, on_result=_progress)
    for failure in registry.failures:
        note("warning", str(failure))
    show(measured.to_json()) if as_json else _show_tables(measured)
    if any(each.failed for each in measured.untimed):
        raise typer.Exit(1)


def _progress(outcome: Timing | Untimed) -> None:
    label = f"group {outcome.group}, {outcome.backend}"
    if isinstance(outcome, Timing):
        note(label, f"{outcome.case} takes {outcome.us:,.1f} us")
    elif outcome.failed:
        note(label, f"failed on {outcome.reason}")


def _show_tables(measured: Measurements) -> None:
    config = measured.config
    show(f"Microseconds a layer on {config.device.name}, in {config.dtype}")
    for group, spec in enumerate(measured.specs):
        show(f"\ngroup {group} ({spec.kind}): {describe_spec(spec)}")
        times: dict[str, dict[str, float]] = {}
        for each in measured.results:
            if each.group == group:
                times.setdefault(each.case, {})[each.backend] = each.us
        if names := list(dict.fromkeys(name for row in times.values() for name in row)):
            rows = [
                [case, *(f"{us[name]:,.1f}" if name in us else "" for name in names), _best(us)]
                for case, us in times.items()
            ]
            show_table(["case", *names, "fastest"], rows)
        for left in measured.untimed:
            if left.group == group:
                show(f"  not {left.backend}: {'FAILED on ' * left.failed}{left.reason}")


def _best(us: dict[str, float]) -> str:
    return min(us, key=us.__getitem__)
