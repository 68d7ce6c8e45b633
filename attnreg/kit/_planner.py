"""Turning cases in outline into plans that a backend's report accepts."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from attnreg._errors import ConfigError, PlanError
from attnreg._registry.plugin import Plugin
from attnreg._registry.registry import Registry
from attnreg._resolver.plan import NoBackendError, Plan
from attnreg._resolver.resolve import make_plan
from attnreg._specs.config import Config
from attnreg._specs.device import Device
from attnreg._specs.dtypes import COMPUTE_DTYPES
from attnreg._specs.layers import AttentionSpec, Latent, Spec, StateSpec
from attnreg._specs.modes import GraphMode
from attnreg._specs.recurrences import CausalConv, GatedDelta, Mamba1, Mamba2, Recurrence, Scan
from attnreg._specs.report import Need
from attnreg._specs.state_tensor import StateTensor
from attnreg.kit import _workloads as workloads
from attnreg.kit._batches import BatchSpec, Limits, Values
from attnreg.kit._budget import Budget
from attnreg.kit._cases import LAYOUTS, CaseSpec
from attnreg.kit._situations import SITUATIONS, situation_of
from attnreg.kit._workloads import Geometry, Workload

_SMALL = Limits(max_seqs=4, max_tokens=48, max_seq_len=128)
_CAPTURE_SIZES = ("decode_sizes", "mixed_sizes", "ragged_sizes")
_NARROWEST = (workloads.longest, workloads.long_prompt)
# The caller's options that bear on a backend. The kit chooses the others.
_NOT_THE_CALLERS = {"device", "mode", "backend", "piecewise", "compile", "strict", "variants"}
_NOT_THE_CALLERS |= {"uncapturable", *_CAPTURE_SIZES, *Limits._fields}


@dataclass(frozen=True)
class PlannedCase:
    """A case that the report accepts, with its plan and its steps.

    Attributes:
        situation: The support matrix's column that it bears on.
        note: Says if its steps were made smaller for an interpreter.
    """

    outline: CaseSpec
    situation: str
    plan: Plan
    workload: Workload
    note: str = ""

    @functools.cached_property
    def layers(self) -> tuple[Spec, ...]:
        """This rank's share of each layer."""
        specs = {layer: group.spec for group in self.plan.groups for layer in group.layers}
        return tuple(specs[layer] for layer in sorted(specs))

    @property
    def identity(self) -> tuple[object, ...]:
        """What tells it from other cases. Two that differ only in their default steps are alike."""
        plan, outline = self.plan, self.outline
        small = _small_limits(plan.config.query_len)
        sizes: dict[str, Any] = small._asdict() | dict.fromkeys(_CAPTURE_SIZES)
        sizes |= _limits_of(outline)
        config = replace(plan.config, **sizes)
        return (
            self.layers,
            config,
            SITUATIONS[outline.situation].fallback,
            repr(replace(outline, situation="", spec={}, config={}, narrow=False)),
        )

    @property
    def variant(self) -> str:
        """What a library may compile a kernel for."""
        spec = self.layers[0]
        traits = [spec.kind] * (spec.kind in ("sliding", "chunked")) + [*spec.features]
        return ", ".join([*self._shapes(), *(traits if isinstance(spec, AttentionSpec) else ())])

    def _shapes(self) -> Iterator[str]:
        config, spec = self.plan.config, self.layers[0]
        yield config.dtype
        if config.fp8_kv:
            yield f"{config.kv_dtype} KV"
        if isinstance(spec, AttentionSpec):
            yield f"{spec.num_heads}/{spec.cache_heads} heads of {spec.key_dim}"
            yield f"pages of {self.plan.page_size}"
        elif spec.recurrence:
            shapes = ("x".join(map(str, tensor.shape)) for tensor in spec.unnamed().tensors)
            yield f"{spec.recurrence.name} of {' and '.join(shapes)}"

    def __str__(self) -> str:
        config, spec, choice = self.plan.config, self.layers[0], self.plan.groups[0].served_by
        parts = [*self._shapes()]
        if isinstance(spec, AttentionSpec):
            parts += [f"{spec.kind} window of {spec.window}"] * bool(spec.window) + [*spec.features]
        parts += [f"decodes of {config.query_len} tokens"] * bool(config.speculative_tokens)
        parts += [f"one of {config.tp} ranks"] * (config.tp > 1)
        parts.append(choice.level.name)
        if choice.prefill != choice.decode:
            parts.append(f"prefill by {choice.prefill.backend}")
        extent = "max_seqs {}, max_tokens {}, max_seq_len {}".format(*self.workload.extent)
        return f"{', '.join(parts)}; {extent}{self.note}"


class Planner:
    """Plans cases for one backend on one device, installed there or not.

    Args:
        config: The caller's own, whose options and limits every case then keeps.

    Attributes:
        asked: Every config and spec that was put to the report.
        refusals: Its reasons, in order.
    """

    def __init__(
        self,
        plugin: Plugin,
        registry: Registry,
        device: Device,
        budget: Budget,
        *,
        thorough: bool,
        config: Config | None,
    ) -> None:
        self._plugin, self._registry, self._budget = plugin, registry, budget
        self._device, self._thorough = replace(device, detected=False), thorough
        self._limits, self._own_options = budget.limits, dict[str, Any]()
        self._own_limits: Limits | None = None
        if config:
            self._own_limits = Limits(config.max_seqs, config.step_tokens, config.max_seq_len)
            self._limits = Limits(*map(min, self._own_limits, budget.own_limits))
            names = (each.name for each in fields(config) if each.name not in _NOT_THE_CALLERS)
            self._own_options = {n: v for n in names if (v := getattr(config, n)) is not None}
        self.asked: dict[tuple[Config, Spec], None] = {}
        self.refusals: list[str] = []

    def accepts(self, outline: CaseSpec) -> bool:
        """Whether the report takes it, and even its smallest steps are within its budget."""
        if not (accepted := self._first_accepted(outline)):
            return False
        plan = accepted[1]
        return self._budget.holds_a_few_pages(plan.groups[0].spec, plan.page_size, outline.share)

    def accepts_as_given(self, layer: Spec) -> bool:
        """Whether the report accepts the caller's layer, with the caller's limits too."""
        if not (accepted := self._first_accepted(CaseSpec(layer=layer))):
            return False
        limits: dict[str, Any] = self._own_limits._asdict() if self._own_limits else {}
        return self._try((layer,), replace(accepted[1].config, **limits)) is not None

    def plan_one_step(
        self, outline: CaseSpec, like: PlannedCase, batch: BatchSpec
    ) -> PlannedCase | None:
        """A case of one step, under the limits and with the graphs of another case."""
        if not (accepted := self._first_accepted(outline)):
            return None
        sizes = {name: getattr(like.plan.config, name) for name in Limits._fields + _CAPTURE_SIZES}
        plan = self._try(accepted[0], replace(accepted[1].config, **sizes))
        workload = replace(like.workload, rounds=((batch,),))
        return replace(like, outline=outline, plan=plan, workload=workload) if plan else None

    def plan(self, outline: CaseSpec) -> PlannedCase | None:
        """The case, with steps as large as the report allows. `None` if it allows none."""
        if not (accepted := self._first_accepted(outline)):
            return None
        layers, small = accepted
        spec, config = small.groups[0].spec, replace(small.config, page_size=small.page_size)
        limits = self._limits
        if not (self._own_limits or self._budget.is_interpreted):
            limits = limits._replace(**_limits_of(outline))
        while True:
            workload = self._workload(outline, spec, config, limits)
            if not workload.rounds:
                return None
            if outline.table in ("tensor", "rows") and _needs_unshared_decodes(small):
                workload = workload.map(functools.partial(_unshared_if_decode, config.query_len))
            sized = self._sized(config, outline, workload)
            if plan := self._try(layers, sized):
                situation = situation_of(self._plugin.info, spec, config)
                is_fixed = outline.layer is None and outline.workload not in workloads.DRAWN
                is_fixed |= bool(SITUATIONS[outline.situation].fallback)
                situation = outline.situation if is_fixed else situation
                return PlannedCase(outline, situation, plan, workload, self._budget.note)
            if not (lower := self._lower_limits(layers, config, workload.extent, limits)):
                return None
            limits = lower

    def _lower_limits(
        self, layers: tuple[Spec, ...], small: Config, extent: Limits, limits: Limits
    ) -> Limits | None:
        """Cut each limit that the report refuses to a power of two, or all if it is their mix."""
        over = {
            name: size for name, size in extent._asdict().items() if size > getattr(small, name)
        }
        refused = [
            name for name in over if not self._try(layers, replace(small, **{name: over[name]}))
        ]
        cuts = {name: 1 << (over[name] - 1).bit_length() - 1 for name in refused or over}
        return limits._replace(**cuts) if cuts else None

    def _workload(self, outline: CaseSpec, spec: Spec, config: Config, limits: Limits) -> Workload:
        geometry = Geometry(
            query_len=config.query_len,
            page_size=config.page_size or 1,
            window=getattr(spec, "window", None) or 0,
            is_paged=isinstance(spec, AttentionSpec),
            is_scan=bool(getattr(spec, "recurrence", None)),
            values=() if outline.situation == "expanded_latent" else _hard_values(spec, config),
            limits=limits,
            seed=outline.seed,
        )
        factory = outline.workload or self._default_workload(outline)
        return self._budget.fit(factory(geometry), spec, geometry, outline.share)

    def _default_workload(self, outline: CaseSpec) -> workloads.WorkloadFactory:
        if outline.situation == "expanded_latent":
            return workloads.prompts
        if not self._budget.on_cpu:
            return workloads.edges_and_long
        changes = {*outline.spec, *outline.config}
        moves_edges = changes <= {"window", "page_size", "speculative_tokens"} and (
            replace(outline, situation="decode", spec={}, config={}, model="single") == CaseSpec()
        )
        is_affordable = self._thorough and not self._budget.is_interpreted
        is_worth_it = is_affordable and moves_edges and outline.model in ("single", "stacked")
        return workloads.edges if is_worth_it or outline == CaseSpec() else workloads.brief

    def _sized(self, config: Config, outline: CaseSpec, workload: Workload) -> Config:
        limits = (outline.keeps_limits and self._own_limits) or workload.extent
        limits = limits._replace(max_tokens=max(limits.max_tokens, config.query_len))
        options: dict[str, Any] = {
            **limits._asdict(),
            **_limits_of(outline),
            "decode_sizes": [count * config.query_len for count in workload.decode_requests],
            "mixed_sizes": workload.mixed_tokens,
            "ragged_sizes": [workload.decode_requests[0] * config.query_len],
        }
        return replace(config, **options)

    def _first_accepted(self, outline: CaseSpec) -> tuple[tuple[Spec, ...], Plan] | None:
        """What an outline leaves open takes its usual value, or else one that the backend takes."""
        added = SITUATIONS[outline.situation].config
        options = {**added, **outline.config}
        if self._own_options:
            # The caller's options stand. A situation may still turn on what they leave off.
            defaults = {
                "speculative_tokens": 0,
                "tree_drafts": False,
                "lse": False,
                "kv_dtype": self._own_options["dtype"],
            }
            own = {k: v for k, v in self._own_options.items() if defaults.get(k) != v}
            options = {**added, **own}
        # Interpreters are surest in float32, and devices serve in bfloat16.
        dtypes = COMPUTE_DTYPES if self._device.platform == "cpu" else COMPUTE_DTYPES[::-1]
        chosen = [options.pop("dtype")] if "dtype" in options else dtypes
        for dtype, layers in itertools.product(chosen, self._candidate_layers(outline)):
            config = self._small_config(outline, dtype=dtype, **options)
            if plan := self._try(layers, config):
                return (layers, plan) if self._is_promised(outline, plan) else None
        return None

    def _small_config(self, outline: CaseSpec, **options: Any) -> Config:
        small = _small_limits(1 + options.get("speculative_tokens", 0))
        return Config(
            device=self._device,
            backend=self._plugin.name,
            mode=GraphMode.FULL,
            piecewise=False,  # between pieces, a backend runs as it does in an eager step
            variants=("adapter",) * (outline.model == "groups"),
            **options | small._asdict(),
        )

    def _is_promised(self, outline: CaseSpec, plan: Plan) -> bool:
        offers = [offer for group in plan.groups for offer in group.served_by.offers]
        features = (self._registry[offer.backend].info.features for offer in offers)
        has_tensor_scales = plan.config.fp8_kv and all("tensor_scales" in f for f in features)
        has_layout = all(offer.support.layout in LAYOUTS[outline.layout] for offer in offers)
        # Only a page whose tokens are evenly spaced can be split into a kernel's pages.
        is_split = any(plan.kernel_page(offer) != plan.page_size for offer in offers)
        has_layout &= outline.layout == "contiguous" or not is_split
        return has_layout and (has_tensor_scales or not outline.tensor_scales)

    def _candidate_layers(self, outline: CaseSpec) -> list[tuple[Spec, ...]]:
        """The model that the outline asks for, and then others to fall back on."""
        info, situation = self._plugin.info, SITUATIONS[outline.situation]
        if situation.fallback and outline.situation not in info.features:
            return []
        specs: list[Spec | None] = [outline.layer]
        if outline.layer is None:
            narrow = [(4, 2, 64)] * (outline.narrow and self._budget.on_cpu)
            narrow[:0] = [(2, 1, 64)] * (bool(narrow) and outline.workload in _NARROWEST)
            shapes = itertools.product([*narrow, (8, 2, 128), (8, 2, 64), (8, 2, 256)], (21, 128))
            layers = (_small_specs(*heads, window, self._budget.on_cpu) for heads, window in shapes)
            specs = [situation.layer(info, each) for each in layers]
        models = []
        for spec in dict.fromkeys(specs):
            if spec and spec.kind in info.kinds and _applies(outline, spec):
                with contextlib.suppress(ConfigError):
                    models.append(self._model(outline, _changed(spec, outline.spec)))
        return list(dict.fromkeys(models))

    def _model(self, outline: CaseSpec, spec: Spec) -> tuple[Spec, ...]:
        if isinstance(spec, AttentionSpec) and spec.indexer:  # here each layer makes its own choice
            spec = replace(spec, indexer=replace(spec.indexer, shared=False))
        if isinstance(spec, AttentionSpec) and outline.situation == "shared_kv":
            return spec, spec, replace(spec, kv_source=0)  # not the layer that wrote last
        if outline.model == "soft_caps":
            return spec, _changed(spec, {"soft_cap": 2 * SITUATIONS["soft_cap"].spec["soft_cap"]})
        if outline.model == "windows":
            return spec, *(_changed(spec, {"window": window}) for window in (21, 50))
        if outline.model in ("single", "stacked"):
            return (spec,) * (1 + (outline.model == "stacked"))
        other: Spec
        if isinstance(spec, AttentionSpec):
            other = replace(spec, scale=spec.softmax_scale * 0.75)
            if outline.model == "hybrid":
                window = 21 if "sliding" in self._plugin.info.kinds and not spec.latent else None
                other = replace(other, num_heads=2 * spec.num_heads, window=window)
        elif spec.recurrence:
            other = _changed(spec, {"conv_width": 2 + (spec.recurrence.conv_width == 2)})
        else:
            other = StateSpec((StateTensor((32,), "float32"),) * 2)
        return spec, other, spec

    def _try(self, layers: tuple[Spec, ...], config: Config) -> Plan | None:
        try:
            self.asked[config, layers[0].shard(config.tp)] = None
            return make_plan(layers, config, self._registry)
        except NoBackendError as error:
            self.refusals += (r for g in error.groups for e in g.rejected for r in e.reasons)
        except (PlanError, ConfigError) as error:
            self.refusals.append(str(error))
        return None


def _small_limits(query_len: int) -> Limits:
    return _SMALL._replace(max_tokens=max(_SMALL.max_tokens, query_len))


def _needs_unshared_decodes(plan: Plan) -> bool:
    """Such a backend's shared decodes are an error where only the device can see the table."""
    offers = (group.served_by.decode for group in plan.groups)
    return any(Need.UNSHARED_DECODES in offer.support.needs for offer in offers)


def _unshared_if_decode(query_len: int, batch: BatchSpec) -> BatchSpec:
    is_decode = max(batch.query_lens, default=0) <= query_len
    return replace(batch, reads_written_page=False) if is_decode else batch


def _limits_of(outline: CaseSpec) -> dict[str, Any]:
    return {name: size for name, size in outline.config.items() if name in Limits._fields}


def _applies(outline: CaseSpec, spec: Spec) -> bool:
    if isinstance(spec, AttentionSpec):
        # A latent cache has one width and one head, whatever the model declares.
        return not (spec.latent and outline.spec.keys() & {"head_dim", "window"})
    if outline.model in ("windows", "soft_caps"):
        return False
    is_paged = outline.layout in ("heads_first", "unmatched") or "page_size" in outline.config
    is_paged |= outline.table != "array" and outline.model == "single"
    is_named = bool(SITUATIONS[outline.situation].recurrence)
    is_drawn_for_attention = outline.workload in workloads.DRAWN and not (is_named or outline.layer)
    return not (is_paged or is_drawn_for_attention) and (is_named or not outline.spec)


def _changed(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    if isinstance(spec, AttentionSpec):
        return replace(spec, **changes)
    return StateSpec.of(replace(spec.recurrence, **changes)) if spec.recurrence else spec


def _hard_values(spec: Spec, config: Config) -> tuple[Values, ...]:
    if isinstance(spec, StateSpec):
        small = (Values.SMALL_UPDATES,) * isinstance(spec.recurrence, Scan)
        return (Values.EXTREME_GATES, *small) if spec.recurrence else ()
    if config.fp8_kv:
        # The subnormal numbers of e5m2 are too small to show in an output.
        small = (Values.SMALL_VALUES,) * (config.kv_dtype == "float8_e4m3fn")
        return Values.LARGE_SCORES, Values.OUT_OF_RANGE, Values.SMALL_WEIGHTS, *small
    if spec.alibi or spec.indexer:  # keys that tie would be told apart by rounding
        return Values.LARGE_SCORES, Values.LARGE_VALUES
    return Values.LARGE_SCORES, Values.EXTREME_SCORES, Values.LARGE_VALUES


@functools.cache
def _small_specs(
    heads: int, kv_heads: int, head_dim: int, window: int, on_cpu: bool
) -> dict[str, Spec]:
    """One layer of each kind. No scale is the default one, so that a dropped scale shows."""
    full = AttentionSpec(num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim, scale=0.15)
    latent_heads = 16 if heads == 8 else heads
    latent = replace(full, num_heads=latent_heads, num_kv_heads=latent_heads, head_dim=192)
    return {
        "full": full,
        "sliding": replace(full, window=window),
        "chunked": replace(full, window=window, chunked=True),
        "mla": replace(latent, latent=Latent(512, 64)),
        "state": StateSpec((StateTensor((32,)), StateTensor((32,), "float32"))),
        **{name: StateSpec.of(each) for name, each in _small_recurrences(on_cpu).items()},
    }


def _small_recurrences(on_cpu: bool) -> dict[str, Recurrence]:
    """A few heads, which on a device have the widths of published models."""
    channels, key, value = (24, 16, 12) if on_cpu else (1024, 128, 128)
    delta = GatedDelta(num_heads=4, num_key_heads=2, key_dim=key, value_dim=value)
    return {
        "mamba2": Mamba2(num_heads=4, groups=2, head_dim=min(value, 80), state_size=key),
        "gated_delta": delta,
        "channel_decay": replace(delta, num_heads=2 if on_cpu else 4, channel_decay=True),
        "mamba1": Mamba1(channels=channels, state_size=16),
        "causal_conv": CausalConv(channels=channels, conv_width=3),
    }
