"""Holding a model's mixers against the plan."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

from attnreg._contract.backend import Mixer
from attnreg._contract.cache import Cache
from attnreg._errors import AttnregWarning, ConfigError
from attnreg._registry.registry import Registry
from attnreg._resolver.plan import Plan
from attnreg._resolver.resolve import plan_groups
from attnreg._specs.layers import StateSpec


def fit_to_mixers(
    plan: Plan, cache: Cache, mixers: Mapping[int, Mixer], registry: Registry
) -> tuple[Plan, Cache]:
    """Plan again if the model brings mixers for layers whose spec names a recurrence.

    A program that takes its specs from a config and brings its own mixers does just that.
    """
    if not (isinstance(plan, Plan) and isinstance(cache, Cache)):
        return plan, cache  # other checks say so
    groups, state, unnamed = list(plan.groups), dict(cache.state), []
    for at, group in enumerate(groups):
        spec = group.spec
        if isinstance(spec, StateSpec) and spec.recurrence and {*group.layers} <= {*mixers}:
            groups[at], kept = replace(group, spec=spec.unnamed()), len(spec.unnamed().tensors)
            state |= {layer: state[layer][:kept] for layer in group.layers if layer in state}
            unnamed.append(f"{group} names {spec.recurrence.name}")
    if not unnamed:
        return plan, cache
    pinned = replace(plan.config, page_size=plan.page_size)
    plan = replace(plan_groups(groups, plan.num_layers, pinned, registry), config=plan.config)
    warnings.warn(
        f"{'; '.join(unnamed)}, and mixers were given for it. They will be slow, in mode "
        f"{plan.mode}; call attnreg.causal_conv and the scan in place of attnreg.recurrent",
        AttnregWarning,
        stacklevel=3,
    )
    return plan, replace(cache, state=state)


def check_mixers(plan: Plan, mixers: Mapping[int, Mixer]) -> None:
    groups = [g for g in plan.groups if isinstance(g.spec, StateSpec) and not g.spec.recurrence]
    layers = sorted(layer for group in groups for layer in group.layers)
    if set(layers) != set(mixers):
        backends = ", ".join(dict.fromkeys(group.backend for group in groups))
        raise ConfigError(
            f"mixers has layers {list(mixers)}; the plan's state layers are {layers}, of those "
            f"that run through a mixer{f' (in {backends})' if groups else ''}"
        )
