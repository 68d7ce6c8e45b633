"""The resolver's entry point."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from attnreg._errors import AttnregWarning, ConfigError, PlanError
from attnreg._registry.registry import Registry, registry_or_installed
from attnreg._resolver.candidates import Candidates, CandidateSearch
from attnreg._resolver.downgrades import ModeLimits
from attnreg._resolver.explain import explain_group, explain_shared_refusal
from attnreg._resolver.groups import Choice, Group, TimedChoice, take_ragged_decodes
from attnreg._resolver.measurements import Measurements
from attnreg._resolver.plan import NoBackendError, Plan
from attnreg._resolver.selection import ModeRule, explain_loss, select
from attnreg._resolver.sizes import capture_sizes
from attnreg._specs.config import Config
from attnreg._specs.layers import Layer, Spec, StateSpec, group_layers, kv_sources
from attnreg._specs.recurrences import Scan


def resolve(
    layers: Sequence[Layer],
    config: Config | None = None,
    *,
    registry: Registry | None = None,
    measurements: Measurements | None = None,
) -> Plan:
    """Choose backends, a page size, a graph mode and capture sizes for a model.

    Each of the plan's downgrades and warnings is also issued as an `AttnregWarning`.

    Args:
        layers: One entry for each layer of the model, before any tensor-parallel split.
        config: By default, the defaults on the detected device.
        registry: By default, the installed plugins.
        measurements: What `attnreg.bench.measure` found on this device. Of the backends that give
            the best mode, the fastest is then chosen, for decodes and for other steps apart.

    Raises:
        NoBackendError: No backend can serve some group.
        PlanError: Under `strict`, the mode asked for cannot be had.
    """
    config = Config() if config is None else config
    if not isinstance(config, Config):
        raise ConfigError(f"config must be an attnreg.Config, not {config!r}")
    plan = make_plan(layers, config, registry_or_installed(registry), measurements)
    for downgrade in plan.downgrades:
        message = f"{config.mode} was downgraded to {plan.mode}: {downgrade}"
        warnings.warn(message, AttnregWarning, stacklevel=2)
    for message in plan.warnings:
        warnings.warn(message, AttnregWarning, stacklevel=2)
    return plan


def make_plan(
    layers: Sequence[Layer],
    config: Config,
    registry: Registry,
    measurements: Measurements | None = None,
) -> Plan:
    """`resolve`, for callers that show the plan's downgrades and warnings themselves."""
    groups = model_groups(layers, config)
    if measurements is not None:
        if not isinstance(measurements, Measurements):
            kind = type(measurements).__name__
            raise ConfigError(f"measurements must be an attnreg.Measurements, not {kind}")
        measurements.check_fits(config, [group.spec for group in groups])
    return plan_groups(groups, len(layers), config, registry, measurements)


def model_groups(layers: Sequence[Layer], config: Config) -> list[Group]:
    """One rank's share of a model, with no backends yet."""
    return [
        Group(
            index,
            _as_planned(spec, config),
            tuple(members),
            None,
            (),
            kv_sources=() if isinstance(spec, StateSpec) else kv_sources(layers, members),
        )
        for index, (spec, members) in enumerate(group_layers(layers).items())
    ]


def plan_groups(
    groups: Sequence[Group],
    num_layers: int,
    config: Config,
    registry: Registry,
    measurements: Measurements | None = None,
) -> Plan:
    """The plan for groups whose specs are already one rank's share."""
    search = CandidateSearch(registry, config, measurements)
    candidates = [search.candidates(group.index, group.spec) for group in groups]
    search.check_names_were_used()

    calls = sum(len(group.layers) * _calls(group.spec) for group in groups)
    limits = ModeLimits(config, calls + len(config.uncapturable))
    options = [found.choices for found in candidates if found.choices]
    selection = select(options, config.page_size, limits.mode_for)
    winners = iter(selection.choices)
    groups = [
        _settle(group, found, next(winners), selection.page_size, limits.mode_for)
        if found.choices
        else replace(group, rejected=tuple(found.rejected))
        for group, found in zip(groups, candidates, strict=True)
    ]
    if unserved := [group for group in groups if group.choice is None]:
        headline = f"no backend can serve this model on {config.device.name}:"
        message = "\n".join([headline, *map(explain_group, unserved), *search.faults])
        summary = "\n  ".join([headline, *map(explain_shared_refusal, unserved)])
        raise NoBackendError(message, tuple(groups), summary=summary, faults=tuple(search.faults))

    groups = [replace(group, shares_kv=_can_share_kv(group, registry)) for group in groups]
    mode = limits.mode_for(selection.level)
    downgrades = tuple(limits.downgrades(groups, candidates))
    if config.strict and downgrades:
        causes = "".join(f"\n  {downgrade}" for downgrade in downgrades)
        raise PlanError(f"strict: {config.mode} would be downgraded to {mode}:{causes}")
    sizes = capture_sizes(config, mode, limits.breaks, take_ragged_decodes(groups))
    return Plan(
        config=config,
        mode=mode,
        page_size=selection.page_size,
        num_layers=num_layers,
        groups=tuple(groups),
        decode_sizes=sizes.decode,
        ragged_sizes=sizes.ragged,
        mixed_sizes=sizes.mixed,
        downgrades=downgrades,
        warnings=(
            *_slow_choices(groups, candidates, config),
            *(_unmeasured(groups, candidates) if measurements else ()),
            *sizes.warnings,
            *search.faults,
        ),
    )


def _as_planned(spec: Spec, config: Config) -> Spec:
    spec = spec.shard(config.tp)
    return spec.with_drafts(config.speculative_tokens) if isinstance(spec, StateSpec) else spec


def _calls(spec: Spec) -> int:
    """A layer's calls to attnreg. A scan follows a convolution, and attention its indexer."""
    if isinstance(spec, StateSpec):
        return 2 if isinstance(spec.recurrence, Scan) else 1
    return 2 if spec.index_dim else 1


def _can_share_kv(group: Group, registry: Registry) -> bool:
    listed = (registry[offer.backend].info.features for offer in group.served_by.offers)
    return bool(group.kv_sources) and all("shared_kv" in features for features in listed)


def _settle(
    group: Group, found: Candidates, winner: Choice, page_size: int, mode_for: ModeRule
) -> Group:
    # A backend's first choice is the one with its own prefill.
    own = {choice.decode: choice for choice in reversed(found.choices)}
    losers = [
        explain_loss(choice, winner, page_size, mode_for)
        for choice in reversed(own.values())
        if choice.decode != winner.decode
    ]
    if isinstance(group.spec, StateSpec) and winner in found.through_mixer:
        group = replace(group, spec=group.spec.unnamed())
    rejected, measured = (*losers, *found.rejected), isinstance(winner, TimedChoice)
    choice = Choice(winner.decode, winner.prefill)
    return replace(group, choice=choice, rejected=rejected, measured=measured)


def _unmeasured(groups: Sequence[Group], candidates: Sequence[Candidates]) -> Iterator[str]:
    for group, found in zip(groups, candidates, strict=True):
        if not (found.named or found.measured) and len(found.choices) > 1:
            yield f"{group} is not in the measurements, so its backend was chosen by priority"


def _slow_choices(
    groups: Sequence[Group], candidates: Sequence[Candidates], config: Config
) -> Iterator[str]:
    for group, found in zip(groups, candidates, strict=True):
        is_unnamed = isinstance(group.spec, StateSpec) and not group.spec.recurrence
        if group.choice in found.through_mixer:
            yield (
                f"{group} may be slow: {group.backend} is given the model's own mixer, "
                "in place of the recurrence that the spec names"
            )
        elif is_unnamed and config.device.platform == "cuda":  # elsewhere all is plain torch
            yield f"{group} will be slow: it names no recurrence, so no kernel can run it"
        for offer in group.served_by.offers:
            if offer.support.last_resort and not group.measured:
                why = "was asked for" if found.named else "is all that can serve it"
                yield f"{group} will be slow: {offer.backend}, a last resort, {why}"
