"""`attnreg explain`."""

from typing import Annotated, Any

import typer

from attnreg._cli.options import (
    Json,
    MeasurementsFile,
    check_before_model,
    read_measurements,
    with_config_options,
)
from attnreg._cli.output import note, quietly, show, show_json
from attnreg._errors import PlanError
from attnreg._registry.registry import Registry
from attnreg._resolver.explain import explain_group
from attnreg._resolver.plan import NoBackendError
from attnreg._resolver.resolve import make_plan
from attnreg._resolver.storage import SCHEMA, group_record
from attnreg._specs.config import Config
from attnreg._specs.layers import Layer


@with_config_options
def explain(
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a config's JSON file.")],
    measurements: MeasurementsFile = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show the plan for a model: its backends, graph mode and capture sizes, and why."""
    try:
        with quietly():
            registry, measured = Registry.discover(), read_measurements(measurements)
            layers, config = read_model(model, options, registry)
            plan = make_plan(layers, config, registry, measured)
    except NoBackendError as error:
        _show_groups(error, config, as_json)
        for fault in error.faults:
            note("warning", fault)
        raise PlanError(error.summary) from None
    show(plan.to_json() if as_json else str(plan))


def read_model(
    model: str, options: dict[str, Any], registry: Registry
) -> tuple[tuple[Layer, ...], Config]:
    config = check_before_model(options, registry)

    from attnreg.hf._configs import read_config

    found = read_config(model)
    for text in found.notes:
        note("note", text)
    defaults = {"device": config.device, "max_seq_len": found.max_seq_len or config.max_seq_len}
    if "dtype" not in options:
        defaults["dtype"] = _default_dtype(found.dtype, config)
    if "max_seq_len" not in options and not found.max_seq_len:
        _assume(config.max_seq_len, "the config gives no longest request", "--max-seq-len")
    config = Config(**{**defaults, **options})
    if found.kv_cache and found.kv_cache.dtype != config.kv_dtype:
        note("note", found.kv_cache.notice(config.kv_dtype))
    return found.layers, config


def _default_dtype(stored: str | None, config: Config) -> str:
    if stored is None:
        _assume(config.dtype, "the config gives no dtype", "--dtype")
    elif stored == "float32" and config.device.platform != "cpu":
        _assume(
            config.dtype, "the config says float32, but accelerators serve in 16 bits", "--dtype"
        )
    else:
        return stored
    return config.dtype


def _assume(value: object, why: str, flag: str) -> None:
    note("note", f"{why}, so {value} is assumed; {flag} changes that")


def _show_groups(error: NoBackendError, config: Config, as_json: bool) -> None:
    if not as_json:
        show("\n\n".join(map(explain_group, error.groups)))
        return
    show_json(
        {
            "schema": SCHEMA,
            "requested_mode": config.mode,
            "mode": None,
            "downgrades": [],
            "decode_sizes": [],
            "ragged_sizes": [],
            "mixed_sizes": [],
            "groups": [group_record(group) for group in error.groups],
        }
    )
