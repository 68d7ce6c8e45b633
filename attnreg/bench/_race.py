"""Racing the backends on each group of a model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import torch

from attnreg._errors import AttnregError, ConfigError, PlanError
from attnreg._registry.registry import Registry, registry_or_installed
from attnreg._resolver.groups import Group
from attnreg._resolver.measurements import Measurements, Timing, Untimed
from attnreg._resolver.plan import NoBackendError, Plan
from attnreg._resolver.resolve import model_groups, plan_groups
from attnreg._specs.config import Config
from attnreg._specs.device import find_here
from attnreg._specs.layers import AttentionSpec, Layer, StateSpec
from attnreg._specs.validate import check_strings
from attnreg.bench._attention import AttentionWorkload
from attnreg.bench._cases import (
    Prefix,
    Requests,
    cached_tokens,
    is_decode,
    prefixes_of,
    typical_steps,
)
from attnreg.bench._latent import LatentWorkload, SparseWorkload
from attnreg.bench._recurrence import RecurrenceWorkload
from attnreg.bench._workload import Workload

# A step's layers should together read this much, which no L2 holds, in at most so many layers.
_BYTES_TO_CYCLE, _MOST_COPIES = 2**28, 64


def measure(
    layers: Sequence[Layer],
    config: Config | None = None,
    *,
    registry: Registry | None = None,
    backends: Sequence[str] = (),
    on_result: Callable[[Timing | Untimed], object] | None = None,
) -> Measurements:
    """Time each backend that can run here on each of a model's groups, over typical steps.

    A step runs in the graph that the backend would get under `config.mode`. Its output is checked
    first, and a backend that raises or is wrong once gets no time for that group.

    Args:
        layers: As for `resolve`.
        config: Its device must be this machine's. Its limits bound the steps.
        registry: By default, the installed plugins.
        backends: Time only these. By default, all.
        on_result: Called with each result as it comes.

    Raises:
        PlanError: No backend could be timed on any group.
    """
    config, registry = _on_this_machine(config or Config()), registry_or_installed(registry)
    named = dict.fromkeys(registry[name] for name in check_strings("backends", backends))
    plugins = list(named or registry)
    groups, outcomes = model_groups(layers, config), list[Timing | Untimed]()
    for group in groups:
        is_state = isinstance(group.spec, StateSpec)
        names = [each.name for each in plugins if is_state in _serves_states(each.info.kinds)]
        for outcome in _Race(group, config, registry).run(names):
            outcomes.append(outcome)
            if on_result:
                on_result(outcome)
    untimed = tuple(each for each in outcomes if isinstance(each, Untimed))
    failed = {(each.group, each.backend) for each in untimed}
    results = tuple(
        each
        for each in outcomes
        if isinstance(each, Timing) and (each.group, each.backend) not in failed
    )
    if not results:
        reasons = "".join(f"\n  {groups[e.group]}, {e.backend}: {e.reason}" for e in untimed)
        reasons = reasons or ": none of them serves this model's kinds of layer"
        raise PlanError(f"no backend could be timed on {config.device.name}{reasons}")
    specs = tuple(group.spec for group in groups)
    return Measurements(config=config, specs=specs, results=results, untimed=untimed)


def _serves_states(kinds: Collection[str]) -> set[bool]:
    return {kind == "state" for kind in kinds}


def _on_this_machine(config: Config) -> Config:
    if not isinstance(config, Config):
        raise ConfigError(f"config must be an attnreg.Config, not {config!r}")
    if config.backend or config.prefill_backend:
        raise ConfigError("the config names a backend; list those to time in `backends` instead")
    return replace(config, device=find_here(config.device, "the device is"))


class _Race:
    """One group's. Backends take turns on each step, so that they meet the device in one state."""

    def __init__(self, group: Group, config: Config, registry: Registry) -> None:
        self._group, self._registry = group, registry
        self._config = replace(config, compile=False, strict=False, variants=(), uncapturable=())

    def run(self, names: Sequence[str]) -> Iterator[Timing | Untimed]:
        index, spec = self._group.index, self._group.spec
        reasons = {name: self._why_not(name) for name in names}
        yield from (Untimed(group=index, backend=n, reason=r) for n, r in reasons.items() if r)
        racing = [name for name in names if not reasons[name]]
        steps = typical_steps(self._config, has_context=isinstance(spec, AttentionSpec))
        for case, requests in steps.items():
            decode, load = is_decode(requests, self._config), None
            prefixes = prefixes_of(case, requests)
            for name in list(racing):
                plan = self._plan(name, self._copies(requests, prefixes))
                if not decode and plan.groups[0].served_by.prefill.backend != name:
                    continue
                if load is None or getattr(load, "page_size", plan.page_size) != plan.page_size:
                    load = None  # makes room for the next
                    load = self._workload(plan, requests, prefixes)
                try:
                    us = load.time(plan, self._registry)
                except (AttnregError, torch.OutOfMemoryError) as error:
                    racing.remove(name)
                    load = None  # it may have spoilt the cache
                    yield Untimed(group=index, backend=name, reason=f"{case}: {error}", failed=True)
                else:
                    yield Timing(group=index, backend=name, case=case, decode=decode, us=us)

    def _why_not(self, name: str) -> str | None:
        try:
            spec = self._plan(name, 1).groups[0].spec
        except NoBackendError as error:
            return "; ".join(why for each in error.groups[0].rejected for why in each.reasons)
        except PlanError as error:
            return str(error)
        if isinstance(spec, StateSpec) and not spec.recurrence:
            return "it would run the model's own mixer, which is not at hand"
        if isinstance(spec, AttentionSpec) and spec.indexer and spec.indexer.shared:
            return "its layers attend to what another group's indexer chose"
        return None

    def _plan(self, backend: str, copies: int) -> Plan:
        group = replace(self._group, index=0, layers=tuple(range(copies)), kv_sources=())
        return plan_groups([group], copies, replace(self._config, backend=backend), self._registry)

    def _copies(self, requests: Requests, prefixes: Sequence[Prefix]) -> int:
        """As many layers as the model has or as it takes to outgrow the L2, if they fit."""
        config, spec = self._config, self._group.spec
        if config.device.platform == "cpu":
            return 1
        if isinstance(spec, StateSpec):
            size = len(requests) * spec.bytes_per_slot(config.dtype)
        else:
            size = cached_tokens(requests, prefixes) * spec.bytes_per_token(config.kv_dtype)
        device = torch.device(config.device.torch_device)
        _, total = torch.get_device_module(device).mem_get_info(device)
        wanted = max(len(self._group.layers), _BYTES_TO_CYCLE // size)
        return max(1, min(wanted, _MOST_COPIES, total // 8 // size))

    def _workload(self, plan: Plan, requests: Requests, prefixes: Sequence[Prefix]) -> Workload:
        spec = self._group.spec
        if isinstance(spec, StateSpec):
            return RecurrenceWorkload(plan, requests)
        if spec.indexer:
            return SparseWorkload(plan, requests, prefixes)
        if spec.latent and not is_decode(requests, self._config):
            return LatentWorkload(plan, requests, prefixes)
        return AttentionWorkload(plan, requests, prefixes)
