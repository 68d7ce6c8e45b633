"""Deriving a backend's cases from what it reports."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from attnreg._errors import PlanError
from attnreg._registry.plugin import Plugin
from attnreg._registry.registry import Registry
from attnreg._resolver.plan import NoBackendError, Plan
from attnreg._resolver.resolve import make_plan
from attnreg._specs.config import Config
from attnreg._specs.device import Device
from attnreg._specs.dtypes import COMPUTE_DTYPES
from attnreg._specs.layers import AttentionSpec, Latent, Spec, StateSpec
from attnreg._specs.modes import GraphMode
from attnreg._specs.recurrences import CausalConv, GatedDelta, Mamba1, Mamba2, Recurrence
from attnreg._specs.report import CacheLayout
from attnreg._specs.state_tensor import StateTensor
from attnreg.kit._scenes import Script
from attnreg.kit._situations import RECURRENCES, SITUATIONS

STATE_WIDTH = 32
ANY_PAGE_SIZES = (1, 5, 64)
# Each arrangement of the cache, with the promises that cover it.
LAYOUTS = {
    "contiguous": tuple(CacheLayout),
    "interleaved": (CacheLayout.STRIDED, CacheLayout.MATCHED),
    "heads_first": (CacheLayout.STRIDED, CacheLayout.MATCHED),
    "unmatched": (CacheLayout.STRIDED,),
}
# No power of two, and wider than a kernel's likely tile.
_ODD_SIZES: dict[str, dict[str, int]] = {
    "mamba2": {"num_heads": 3, "groups": 1, "head_dim": 72, "state_size": 136, "conv_width": 3},
    "gated_delta": {"num_heads": 3, "num_key_heads": 1, "key_dim": 96, "value_dim": 136},
    "channel_decay": {"num_heads": 1, "num_key_heads": 1, "key_dim": 72, "value_dim": 40},
    "mamba1": {"channels": 70, "state_size": 24, "conv_width": 2},
    "causal_conv": {"channels": 300, "conv_width": 7},
}


@dataclass(frozen=True)
class Recipe:
    """A case in outline: a situation, and what else differs from the plainest case.

    Attributes:
        table: How page tables are given: `lists`, `array`, `tensor`, or a tensor with `rows`.
        tensor_scales: Whether fp8 scales are tensors, one value a head, set after capture.
        groups: Whether the model has three layers in two groups, and two variants.
        long: Whether it has long contexts even on the CPU.
        plain_calls: Whether a recurrence is called without its optional weights and steps.
    """

    situation: str = "decode"
    spec: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    layout: str = "contiguous"
    table: str = "array"
    tensor_scales: bool = False
    groups: bool = False
    long: bool = False
    plain_calls: bool = False


@dataclass(frozen=True)
class Setup:
    """A recipe that the backend's report accepts, with the plan and the steps for it."""

    recipe: Recipe
    layers: tuple[Spec, ...]
    plan: Plan
    script: Script

    @property
    def identity(self) -> tuple[object, ...]:
        """What tells it from other cases: all but how many steps it takes."""
        config = replace(self.plan.config, decode_sizes=None, mixed_sizes=None)
        recipe = self.recipe
        forms = recipe.layout, recipe.table, recipe.tensor_scales, recipe.plain_calls
        return self.layers, config, *forms

    def __str__(self) -> str:
        config, spec, choice = self.plan.config, self.layers[0], self.plan.groups[0].served_by
        parts = [config.dtype]
        if config.fp8_kv:
            parts.append(f"{config.kv_dtype} KV")
        if isinstance(spec, AttentionSpec):
            parts.append(f"{spec.num_heads}/{spec.cache_heads} heads of {spec.key_dim}")
            parts.append(f"pages of {self.plan.page_size}")
        elif spec.recurrence:
            shapes = ("x".join(map(str, tensor.shape)) for tensor in spec.tensors)
            parts.append(f"{spec.recurrence.name} of {' and '.join(shapes)}")
        parts.append(choice.level.name)
        if choice.prefill != choice.decode:
            parts.append(f"prefill by {choice.prefill.backend}")
        return ", ".join(parts)


class Survey:
    """Finds the cases that a backend's report accepts on a device, installed there or not.

    Args:
        on_cpu: Whether tensors are on the CPU, where cases must be small.

    Attributes:
        asked: Every config and spec that was put to the report.
        refusals: Its reasons, in order.
    """

    def __init__(
        self, plugin: Plugin, registry: Registry, device: Device, *, on_cpu: bool, thorough: bool
    ) -> None:
        self._plugin, self._registry = plugin, registry
        self._device = replace(device, detected=False)
        self._on_cpu, self._thorough = on_cpu, thorough
        self.asked: dict[tuple[Config, Spec], None] = {}
        self.refusals: list[str] = []

    def setups(self) -> dict[str, Setup]:
        """The cases by name. Of two that come to the same, the first is kept."""
        recipes = dict(self._quick())
        if self._thorough:
            recipes |= self._further()
        found: dict[tuple[object, ...], tuple[str, Setup]] = {}
        for name, recipe in recipes.items():
            if setup := self._first_accepted(recipe):
                found.setdefault(setup.identity, (name, setup))
        return dict(found.values())

    def _quick(self) -> Iterator[tuple[str, Recipe]]:
        """Few kernel variants: some libraries take minutes to compile each."""
        for name in SITUATIONS:
            yield name, Recipe(name)
        yield "head_64", Recipe(spec={"head_dim": 64})
        yield "groups", Recipe(groups=True)
        yield "resident_table", Recipe(table="rows")
        if "tensor_scales" in self._plugin.info.features:
            yield "tensor_scales", Recipe("fp8_kv", tensor_scales=True)
        if self._device.platform == "cpu":
            yield from self._dtypes()
        if not self._on_cpu:
            yield "wide_window", Recipe("sliding", spec={"window": 1500})

    def _further(self) -> Iterator[tuple[str, Recipe]]:
        yield from self._dtypes()
        yield "e5m2_kv", Recipe("fp8_kv", config={"kv_dtype": "float8_e5m2"})
        for size in (96, 256):
            yield f"head_{size}", Recipe(spec={"head_dim": size})
        for ratio, kv_heads in ((1, 3), (7, 2), (16, 1), (24, 2)):
            heads = {"num_heads": ratio * kv_heads, "num_kv_heads": kv_heads}
            yield f"ratio_{ratio}", Recipe(spec=heads)
        yield from self._page_sizes()
        for layout in LAYOUTS:
            yield layout, Recipe(layout=layout)
        yield "list_table", Recipe(table="lists")
        yield "device_table", Recipe(table="tensor")
        yield "long", Recipe(long=True)
        yield "far_limit", Recipe(config={"max_seq_len": 2**17 + 1})
        yield "speculative_1", Recipe("speculative", config={"speculative_tokens": 1})
        for name in ("sliding", "chunked", "fp8_kv", "mla"):
            yield f"{name}_speculative", Recipe(name, config={"speculative_tokens": 3})
        for name in ("sinks", "soft_cap"):
            yield f"{name}_sliding", Recipe(name, spec={"window": 21})
        for name in RECURRENCES:
            yield f"{name}_plain", Recipe(name, config={"speculative_tokens": 1}, plain_calls=True)
            yield f"{name}_odd", Recipe(name, spec=_ODD_SIZES[name])
            yield f"{name}_float16", Recipe(name, config={"dtype": "float16"})
        yield "bfloat16_state", Recipe("mamba2", spec={"state_dtype": "bfloat16"})

    def _dtypes(self) -> Iterator[tuple[str, Recipe]]:
        return ((dtype, Recipe(config={"dtype": dtype})) for dtype in COMPUTE_DTYPES)

    def _page_sizes(self) -> Iterator[tuple[str, Recipe]]:
        if not (plain := self._first_accepted(Recipe())):
            return
        offers = plain.plan.groups[0].served_by.offers
        sizes = sorted({size for offer in offers for size in offer.support.page_sizes})
        for size in sizes or ANY_PAGE_SIZES:
            yield f"page_{size}", Recipe(config={"page_size": size})
        if sizes:
            split = {"page_size": 3 * plain.plan.page_size}
            yield "split_page", Recipe(config=split)
            yield "split_device_table", Recipe(config=split, table="tensor")

    def _first_accepted(self, recipe: Recipe) -> Setup | None:
        """What a recipe leaves open takes its usual value, or else one that the backend accepts."""
        # Interpreters are surest in float32, and devices serve in bfloat16.
        dtypes = COMPUTE_DTYPES if self._device.platform == "cpu" else COMPUTE_DTYPES[::-1]
        for dtype, head_dim, window in itertools.product(dtypes, (128, 64, 256), (21, 128)):
            specs = _small_specs(head_dim, window) | _small_recurrences(self._on_cpu)
            layers = self._layers(recipe, specs)
            if not layers:
                return None
            try:
                setup = self._setup(recipe, layers, dtype)
            except NoBackendError as error:
                self.refusals += (r for g in error.groups for e in g.rejected for r in e.reasons)
            except PlanError as error:
                self.refusals.append(str(error))
            else:
                offers = setup.plan.groups[0].served_by.offers
                promised = all(each.support.layout in LAYOUTS[recipe.layout] for each in offers)
                return setup if promised else None
        return None

    def _layers(self, recipe: Recipe, specs: Mapping[str, Spec]) -> tuple[Spec, ...]:
        info = self._plugin.info
        spec = SITUATIONS[recipe.situation].layer(info, specs)
        if spec is None or spec.kind not in info.kinds:
            return ()
        if isinstance(spec, StateSpec):
            paged = (recipe.layout, recipe.table) != (Recipe.layout, Recipe.table)
            resized = recipe.spec and not SITUATIONS[recipe.situation].recurrence
            if resized or paged or "page_size" in recipe.config:
                return ()
            other: Spec = StateSpec((StateTensor((STATE_WIDTH,), "float32"),) * 2)
            if spec.recurrence:
                recurrence = replace(spec.recurrence, **recipe.spec)
                spec, other = map(StateSpec.of, (recurrence, replace(recurrence, conv_width=2)))
        else:
            # A latent cache has one width and one head, whatever the model declares.
            if spec.latent and (recipe.spec.keys() & {"head_dim", "window"}):
                return ()
            spec = replace(spec, **recipe.spec)
            other = replace(spec, scale=None)
        return (spec, other, spec) if recipe.groups else (spec,)

    def _setup(self, recipe: Recipe, layers: tuple[Spec, ...], dtype: str) -> Setup:
        options = {"dtype": dtype, **SITUATIONS[recipe.situation].config, **recipe.config}
        config = Config(
            device=self._device,
            backend=self._plugin.name,
            mode=GraphMode.FULL,
            piecewise=False,  # between pieces, a backend runs as it does in an eager step
            variants=("adapter",) * recipe.groups,
            **options,
        )
        long = recipe.long or not self._on_cpu
        script = Script(
            query_len=config.query_len,
            page_size=self._plan(layers, replace(config, **Script.sizes(long))).page_size,
            window=getattr(layers[0], "window", None) or 0,
            long=long,
            brief=self._on_cpu and not self._thorough and recipe != Recipe(),
            chunks=bool(getattr(layers[0], "recurrence", None)),
        )
        plan = self._plan(layers, replace(config, **{**script.limits, **options}))
        return Setup(recipe, layers, plan, script)

    def _plan(self, layers: tuple[Spec, ...], config: Config) -> Plan:
        self.asked[config, layers[0]] = None
        return make_plan(layers, config, self._registry)


def _small_specs(head_dim: int, window: int) -> dict[str, Spec]:
    """One layer of each kind. No scale is the default one, so that a dropped scale shows."""
    full = AttentionSpec(num_heads=8, num_kv_heads=2, head_dim=head_dim, scale=0.15)
    return {
        "full": full,
        "sliding": replace(full, window=window),
        "chunked": replace(full, window=window, chunked=True),
        "mla": replace(full, num_heads=16, num_kv_heads=16, head_dim=192, latent=Latent(512, 64)),
        "state": StateSpec((StateTensor((STATE_WIDTH,)), StateTensor((STATE_WIDTH,), "float32"))),
    }


def _small_recurrences(on_cpu: bool) -> dict[str, Spec]:
    """A few heads, which on a device have the widths of published models."""
    channels, key, value = (24, 16, 12) if on_cpu else (1024, 128, 128)
    delta = GatedDelta(num_heads=4, num_key_heads=2, key_dim=key, value_dim=value)
    recurrences: dict[str, Recurrence] = {
        "mamba2": Mamba2(num_heads=4, groups=2, head_dim=min(value, 80), state_size=key),
        "gated_delta": delta,
        "channel_decay": replace(delta, num_heads=2 if on_cpu else 4, channel_decay=True),
        "mamba1": Mamba1(channels=channels, state_size=16),
        "causal_conv": CausalConv(channels=channels, conv_width=3),
    }
    return {name: StateSpec.of(each) for name, each in recurrences.items()}
