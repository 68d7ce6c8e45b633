"""`attnreg backends`."""

from typing import Annotated, Any

import typer

from attnreg._cli.options import DEVICE_HELP, Json
from attnreg._cli.output import quietly, show, show_json, show_table
from attnreg._errors import PluginError
from attnreg._registry.plugin import Plugin
from attnreg._registry.registry import Registry
from attnreg._specs.config import Config
from attnreg._specs.device import Device
from attnreg._specs.dtypes import COMPUTE_DTYPES
from attnreg._specs.report import Refusal
from attnreg._specs.typical import TYPICAL_SPECS
from attnreg.kit._situations import listed_recurrences


def backends(
    device: Annotated[str | None, typer.Option(help=DEVICE_HELP)] = None, as_json: Json = False
) -> None:
    """List every plugin, whether it can run here, and those that failed to load."""
    with quietly():
        where = Device.named(device) if device else Device.detect()
        registry = Registry.discover()
        records = [_record(plugin, where) for plugin in registry]
    failures = [vars(failure) for failure in registry.failures]
    if as_json:
        show_json({"device": where.name, "backends": records, "failures": failures})
        return
    rows = [
        [each["name"], each["summary"], "yes" if each["available"] else f"no: {each['reason']}"]
        for each in records
    ]
    show_table(["backend", "what it is", f"runs on {where.name}"], rows)
    for failure in registry.failures:
        show(f"\n{failure.name} failed to load from {failure.origin}: {failure.cause}")


def _record(plugin: Plugin, device: Device) -> dict[str, Any]:
    reasons = [_obstacle(plugin, Config(device=device, dtype=dtype)) for dtype in COMPUTE_DTYPES]
    available = None in reasons
    return {
        "name": plugin.name,
        "summary": plugin.info.summary,
        "origin": plugin.origin,
        "kinds": plugin.info.kinds,
        "features": plugin.info.features,
        "available": available,
        "reason": None if available else reasons[-1],
    }


def _obstacle(plugin: Plugin, config: Config) -> str | None:
    """What keeps the backend from serving a typical layer of any of its kinds."""
    layers = [*listed_recurrences(plugin.info), *plugin.info.kinds]
    try:
        reports = [plugin.report(config, TYPICAL_SPECS[layer]) for layer in layers]
    except PluginError as error:
        return str(error)
    refusals = [report for report in reports if isinstance(report, Refusal)]
    if len(refusals) == len(reports):
        return "; ".join(refusals[0].reasons) if refusals else "it serves no kind of layer"
    return plugin.unavailable(config) if config.device.detected else None
