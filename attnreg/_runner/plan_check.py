"""Whether a plan, which may have been saved elsewhere or earlier, can run as it stands."""

from dataclasses import replace

from attnreg._contract.driver import Driver
from attnreg._errors import ConfigError, PlanError, PluginError
from attnreg._registry.registry import Registry
from attnreg._resolver.groups import Choice, Group, Offer, take_ragged_decodes
from attnreg._resolver.plan import Plan
from attnreg._specs.device import find_here
from attnreg._specs.modes import GraphMode, resolve_mode
from attnreg._specs.report import Refusal, Support

_REMEDY = "resolve again with plan.config"


def runnable_plan(plan: Plan, registry: Registry, driver: Driver | None) -> Plan:
    """The plan with its backends' present reports, which say what they must now be given."""
    if not isinstance(plan, Plan):
        raise ConfigError(f"plan must be what attnreg.resolve returns, not {plan!r}")
    if not plan.groups:
        raise ConfigError("the plan has no attention or state layer, so there is nothing to run")
    # A driver for another kind of device is a double, and its owner answers for the machine.
    if driver is None or driver.device.type == plan.config.device.torch_type:
        _check_machine(plan, registry, driver)
    plan = replace(plan, groups=tuple(_refresh(plan, group, registry) for group in plan.groups))

    weakest = min(plan.groups, key=lambda group: group.served_by.level)
    level = weakest.served_by.level
    if resolve_mode(plan.mode, level, query_len=plan.config.query_len) is not plan.mode:
        raise PlanError(
            f"the plan's mode, {plan.mode}, does not fit its backends: {weakest} now has "
            f"{level.name} from {weakest.served_by.limit.backend}; {_REMEDY}"
        )
    if plan.ragged_sizes and not take_ragged_decodes(plan.groups):
        raise PlanError(f"the plan has ragged_sizes, which its backends cannot serve; {_REMEDY}")
    stray_decodes = (plan.decode_sizes or plan.ragged_sizes) and not plan.mode.has_decode_graphs
    if stray_decodes or (plan.mixed_sizes and plan.mode.mixed_mode is GraphMode.NONE):
        raise PlanError(f"the plan's mode, {plan.mode}, does not fit its sizes")
    return plan


def _check_machine(plan: Plan, registry: Registry, driver: Driver | None) -> None:
    wanted = plan.config.device
    here = find_here(wanted, "the plan was made for", driver.device if driver else None)
    if wanted.index is not None and here.index not in (None, wanted.index):
        raise ConfigError(f"the plan is for {wanted.torch_device}, not for {here.torch_device}")
    config = replace(plan.config, device=here)
    for name in plan.workspaces:
        if reason := registry[name].unavailable(config):
            raise PluginError(f"{name} cannot run here: {reason}")


def _refresh(plan: Plan, group: Group, registry: Registry) -> Group:
    def report(name: str, prefills: bool) -> Support:
        now = registry[name].report(plan.config, group.spec)
        if isinstance(now, Refusal):
            cause = "; ".join(now.reasons)
        elif not now.kernel_page(plan.page_size):
            cause = f"it cannot take pages of {plan.page_size}"
        elif group.shares_kv and "shared_kv" not in registry[name].info.features:
            cause = "it does not support shared_kv"
        elif prefills and now.prefill_with:
            cause = "it only decodes"
        else:
            return now
        raise PlanError(f"{name} can no longer serve {group} ({cause}); {_REMEDY}")

    decode, prefill = group.served_by.decode.backend, group.served_by.prefill.backend
    offers = Offer(decode, report(decode, False)), Offer(prefill, report(prefill, True))
    return replace(group, choice=Choice(*offers))
