"""Whether a plan, which may have been saved elsewhere or earlier, can run as it stands."""

from dataclasses import replace

from attnreg._contract.driver import Driver
from attnreg._errors import ConfigError, PlanError, PluginError
from attnreg._registry.registry import Registry
from attnreg._resolver.plan import Plan
from attnreg._specs.device import Device
from attnreg._specs.modes import GraphMode, resolve_mode
from attnreg._specs.report import Refusal

_BINDING = ("level", "page_sizes", "layout", "padding", "workspace_bytes")


def check_plan(plan: Plan, registry: Registry, driver: Driver | None) -> None:
    if not plan.groups:
        raise ConfigError("the plan has no attention or state layer, so there is nothing to run")
    # A driver for another kind of device is a double, and its owner answers for the machine.
    if driver is None or driver.device.type == plan.config.device.platform:
        _check_machine(plan, registry, driver)
    _check_reports(plan, registry)

    level = min(group.served_by.level for group in plan.groups)
    allowed = resolve_mode(plan.mode, level, query_len=plan.config.query_len)
    stray_decodes = plan.decode_sizes and not plan.mode.has_decode_graphs
    stray_mixed = plan.mixed_sizes and plan.mode.mixed_mode is GraphMode.NONE
    if allowed is not plan.mode or stray_decodes or stray_mixed:
        raise PlanError(f"the plan's mode, {plan.mode}, does not fit its backends or its sizes")


def _check_machine(plan: Plan, registry: Registry, driver: Driver | None) -> None:
    wanted = plan.config.device
    here = Device.detect(driver.device if driver else wanted.platform)
    if not wanted.matches(here):
        raise ConfigError(f"the plan was made for {wanted.name}, and this machine has {here.name}")
    config = replace(plan.config, device=here)
    for name in plan.workspaces:
        if reason := registry[name].unavailable(config):
            raise PluginError(f"{name} cannot run here: {reason}")


def _check_reports(plan: Plan, registry: Registry) -> None:
    for group in plan.groups:
        for offer in group.served_by.offers:
            now, then = registry[offer.backend].report(plan.config, group.spec), offer.support
            if isinstance(now, Refusal):
                changes = list(now.reasons)
            else:
                changes = [
                    f"{name} was {getattr(then, name)} and is {getattr(now, name)}"
                    for name in _BINDING
                    if getattr(then, name) != getattr(now, name)
                ]
            if changes:
                raise PlanError(
                    f"{offer.backend} has changed for {group} since the plan was made "
                    f"({'; '.join(changes)}); resolve again with plan.config"
                )
