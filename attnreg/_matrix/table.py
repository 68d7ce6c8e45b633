"""Computing the matrix."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from attnreg._errors import PlanError
from attnreg._matrix.evidence import Evidence, row_for, weigh
from attnreg._registry.plugin import Plugin
from attnreg._registry.registry import Registry
from attnreg._resolver.plan import NoBackendError
from attnreg._resolver.resolve import make_plan
from attnreg._specs.config import Config
from attnreg._specs.device import Device
from attnreg._specs.entry_points import LoadFailure
from attnreg._specs.layers import Spec
from attnreg._specs.modes import GraphMode, GraphSupport
from attnreg._specs.platforms import installed_platforms
from attnreg._specs.typical import TYPICAL_SPECS
from attnreg.kit import Report
from attnreg.kit._situations import SITUATIONS, main_kind, main_layer

SCHEMA = 1


@dataclass(frozen=True)
class Cell:
    """One backend on one device in one situation.

    Attributes:
        support: The declared level, or `None` where the backend refuses.
        mode: What the default mode becomes.
        notes: Why the level is what it is, or every reason for the refusal.
        reports: The files that `evidence` rests on.
    """

    backend: str
    device: str
    situation: str
    notes: tuple[str, ...]
    support: GraphSupport | None = None
    mode: GraphMode | None = None
    evidence: Evidence | None = None
    reports: tuple[str, ...] = ()


@dataclass(frozen=True)
class Matrix:
    """The cells of some plugins, with the reports on them by file name."""

    plugins: Sequence[Plugin]
    cells: Sequence[Cell]
    reports: Mapping[str, Report]
    failures: Sequence[LoadFailure]

    def to_json(self) -> str:
        record = {
            "schema": SCHEMA,
            "backends": [
                {"name": each.name, "summary": each.info.summary, "main_kind": main_kind(each.info)}
                for each in self.plugins
            ],
            "cells": [
                {**asdict(cell), "support": getattr(cell.support, "name", None)}
                for cell in self.cells
            ],
            "reports": {
                name: {
                    "backend": report.backend,
                    "device": report.device.name,
                    "ran_on": report.ran_on,
                    "libraries": report.libraries,
                    "status": report.status,
                }
                for name, report in self.reports.items()
            },
            "failures": [asdict(failure) for failure in self.failures],
        }
        return json.dumps(record, indent=2)


def build_matrix(
    registry: Registry,
    plugins: Sequence[Plugin],
    reports: Mapping[str, Report],
    devices: Sequence[Device] = (),
    *,
    built_in: bool = False,
) -> Matrix:
    """By default, its devices are the named ones and any other that a report comes from."""
    names = [plugin.name for plugin in plugins]
    reports = {file: report for file, report in reports.items() if report.backend in names}
    rows = {file: row_for(report.device) for file, report in reports.items()}
    named = installed_platforms().named_devices(built_in=built_in)
    by_name = {each.name: each for each in devices or (*named, *rows.values())}
    cells: list[Cell] = []
    for plugin in plugins:
        for device in by_name.values():
            own = {
                file: report
                for file, report in reports.items()
                if (report.backend, rows[file].name) == (plugin.name, device.name)
            }
            cells += _row(registry, plugin, replace(device, detected=False), own)
    return Matrix(plugins, cells, reports, registry.failures)


def _row(
    registry: Registry, plugin: Plugin, device: Device, reports: Mapping[str, Report]
) -> Iterator[Cell]:
    for name, situation in SITUATIONS.items():
        spec = situation.layer(plugin.info, TYPICAL_SPECS)
        if spec is None or (spec.kind == "state" and "state" not in plugin.info.kinds):
            continue
        config = Config(device=device, backend={spec.kind: plugin.name}, **situation.config)
        cell = _declared(registry, plugin, name, spec, config)
        if cell.support is not None and situation.fallback and name not in plugin.info.features:
            reason = f"does not support {name}, so {situation.fallback}"
            cell = Cell(plugin.name, device.name, name, (reason,))
        if cell.support is not None:
            # The kit checks the backend's main layer as its plain decode and its speculative one.
            is_main = (situation.recurrence or situation.kind) == main_layer(plugin.info)
            is_main &= not (situation.spec or situation.fallback)
            checked_as = ("speculative" if situation.config else "decode") if is_main else name
            evidence, files = weigh(reports, checked_as, cell.support)
            cell = replace(cell, evidence=evidence, reports=files)
        yield cell


def _declared(
    registry: Registry, plugin: Plugin, situation: str, spec: Spec, config: Config
) -> Cell:
    place = (plugin.name, config.device.name, situation)
    try:
        plan = make_plan([spec], config, registry)
    except NoBackendError as error:
        reasons = error.groups[0].rejected[0].reasons
        # Once the platform or the kind is wrong, the features are beside the point.
        in_bounds = plugin.info.runs_on(config.device) and spec.kind in plugin.info.kinds
        return Cell(*place, reasons if in_bounds else reasons[:1])
    except PlanError as error:
        return Cell(*place, (str(error),))
    choice = plan.groups[0].served_by
    notes = [choice.limit.support.reason]
    if choice.prefill != choice.decode:
        notes.append(f"{choice.prefill.backend} takes the steps that are not decodes")
    if choice.decode.support.last_resort:
        notes.append("it is a last resort")
    return Cell(*place, tuple(notes), choice.level, plan.mode)
