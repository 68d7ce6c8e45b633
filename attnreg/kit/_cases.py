"""The fixed cases, in outline. The planner leaves out those that a backend's report refuses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

from attnreg._specs.dtypes import COMPUTE_DTYPES
from attnreg._specs.layers import AttentionSpec, Indexer, Spec
from attnreg._specs.report import CacheLayout
from attnreg.kit import _workloads as workloads
from attnreg.kit._situations import DRAFTS, RECURRENCES, SITUATIONS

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
_FAR_LIMIT = {"max_seq_len": 2**17 + 1}


@dataclass(frozen=True, kw_only=True)
class CaseSpec:
    """A case in outline: a situation, and what else differs from the plainest case.

    Attributes:
        layer: The caller's own layer, in place of the situation's.
        spec: Changes to the layer's spec, or to its recurrence.
        config: Changes to the config.
        workload: Its steps. By default, the most that the level and the device afford.
        share: How much of the budget for a step it may use.
        narrow: Whether, on the CPU, to pay for long steps with few and small heads.
        model: `stacked` is two layers of one group. `groups` is three layers in two groups, with
            two variants. In `hybrid` the second group also has other heads and another window.
            In `windows` and `soft_caps`, the layers differ in those alone.
        layout: The cache's strides, from `LAYOUTS`.
        inputs: The strides of a call's tensors: `fused` views of one projection, `separate`
            contiguous tensors, or `transposed` ones whose heads come first in memory.
        table: How page tables are given: `lists`, `array`, `tensor`, or a tensor with `rows`.
        cache: `many_pages` has ids past 16 bits, and `large` has offsets past 32 bits.
        tensor_scales: Whether fp8 scales are tensors, one value a head, set after capture.
        plain_calls: Whether a recurrence is called without its optional weights and steps.
        measures_memory: Whether what the backend keeps and allocates is counted closely.
        restarts: Whether it runs again on a new backend, which must give the same bits.
        keeps_limits: Whether the plan has the caller's own limits, however small the steps are.
    """

    situation: str = "decode"
    layer: Spec | None = None
    spec: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    workload: workloads.WorkloadFactory | None = None
    seed: int = 0
    share: float = 1.0
    narrow: bool = False
    model: Literal["single", "stacked", "groups", "hybrid", "windows", "soft_caps"] = "single"
    layout: str = "contiguous"
    inputs: Literal["fused", "separate", "transposed"] = "fused"
    table: Literal["lists", "array", "tensor", "rows"] = "array"
    cache: Literal["small", "many_pages", "large"] = "small"
    tensor_scales: bool = False
    plain_calls: bool = False
    measures_memory: bool = False
    restarts: bool = False
    keeps_limits: bool = False

    def changed(self, **changes: Any) -> Self:
        """A copy, in which `spec` and `config` add to what this one has."""
        for name in ("spec", "config"):
            changes[name] = {**getattr(self, name), **changes.get(name, {})}
        return replace(self, **changes)


NamedCases: TypeAlias = Iterator[tuple[str, CaseSpec]]

# These run on the plain layer, or on the caller's own, and so need no further kernel.
_QUICK_STRESSES = {
    "numerics": CaseSpec(workload=workloads.numerics, inputs="separate"),
    "shared_prefixes": CaseSpec(workload=workloads.shared_prefixes, narrow=True),
    "large_steps": CaseSpec(workload=workloads.large_steps, narrow=True),
    "many_requests": CaseSpec(workload=workloads.many_requests, narrow=True),
    "longest": CaseSpec(workload=workloads.longest, narrow=True),
    "memory": CaseSpec(workload=workloads.growing, measures_memory=True),
    "many_pages": CaseSpec(workload=workloads.brief, cache="many_pages"),
}
_THOROUGH_STRESSES = {
    "long": CaseSpec(workload=workloads.long),
    "skewed": CaseSpec(workload=workloads.skewed, narrow=True),
    "long_prompt": CaseSpec(workload=workloads.long_prompt, narrow=True),
    "sweep": CaseSpec(workload=workloads.sweep, narrow=True),
    "restart": CaseSpec(workload=workloads.two_paths, restarts=True, narrow=True),
    "large_cache": CaseSpec(workload=workloads.brief, cache="large"),
    **{layout: CaseSpec(layout=layout) for layout in LAYOUTS},
    "transposed_inputs": CaseSpec(inputs="transposed"),
    "list_table": CaseSpec(table="lists"),
    "device_table": CaseSpec(table="tensor"),
}
# Where an accelerator would run these steps in the situation's own case, the CPU has one for each.
_WITH_EACH_SITUATION = ("numerics", "long", "shared_prefixes")


def quick_cases(*, platform: str, on_cpu: bool) -> NamedCases:
    """Few kernel variants: some libraries take minutes to compile each."""
    for name in SITUATIONS:
        yield name, CaseSpec(situation=name, model="stacked" if name == "fp8_kv" else "single")
    yield "head_64", CaseSpec(spec={"head_dim": 64})
    yield "groups", CaseSpec(model="groups")
    yield "resident_table", CaseSpec(table="rows")
    yield "sliding_resident_table", CaseSpec(situation="sliding", table="rows")
    yield "tensor_scales", CaseSpec(situation="fp8_kv", tensor_scales=True)
    if platform == "cpu":
        yield from _dtypes()
    if not on_cpu:
        yield "wide_window", CaseSpec(situation="sliding", spec={"window": 1500})
    yield from _QUICK_STRESSES.items()
    yield "fp8_kv_numerics", _QUICK_STRESSES["numerics"].changed(situation="fp8_kv")


def thorough_cases(*, on_cpu: bool, page_sizes: Sequence[int], plain_page: int) -> NamedCases:
    """`page_sizes` are those of the report, and `plain_page` is the plain case's."""
    yield from _dtypes()
    e5m2 = CaseSpec(situation="fp8_kv", config={"kv_dtype": "float8_e5m2"})
    yield "e5m2_kv", e5m2
    for size in (96, 256):
        yield f"head_{size}", CaseSpec(spec={"head_dim": size})
    for ratio, kv_heads in ((1, 3), (7, 2), (16, 1), (24, 2)):
        heads = {"num_heads": ratio * kv_heads, "num_kv_heads": kv_heads}
        yield f"ratio_{ratio}", CaseSpec(spec=heads)
    for size in page_sizes or ANY_PAGE_SIZES:
        yield f"page_{size}", CaseSpec(config={"page_size": size})
    if page_sizes:
        yield "split_page", CaseSpec(config={"page_size": 3 * plain_page})
        yield "split_device_table", CaseSpec(config={"page_size": 3 * plain_page}, table="tensor")
    yield from _THOROUGH_STRESSES.items()
    yield "far_limit", CaseSpec(workload=workloads.brief, config=_FAR_LIMIT, narrow=True)
    yield "hybrid", CaseSpec(model="hybrid")
    yield "hybrid_windows", CaseSpec(workload=workloads.brief, model="windows")
    yield "whole_pages_window", CaseSpec(situation="sliding", spec={"window": 2 * plain_page})
    yield "speculative_1", CaseSpec(situation="speculative", config={"speculative_tokens": 1})
    for name in ("sliding", "chunked", "fp8_kv", "mla"):
        yield f"{name}_speculative", CaseSpec(situation=name, config=DRAFTS)
    trees = SITUATIONS["tree_drafts"].config
    for name in ("sliding", "chunked", "temperature", "fp8_kv", "mla"):
        yield f"{name}_trees", CaseSpec(situation=name, config=trees)
    yield "narrow_window_trees", CaseSpec(situation="sliding", spec={"window": 2}, config=trees)
    yield "wide_trees", CaseSpec(situation="tree_drafts", config={"speculative_tokens": 39})
    for name in ("sinks", "soft_cap"):
        yield f"{name}_sliding", CaseSpec(situation=name, spec={"window": 21}, model="stacked")
    yield from _feature_cases(on_cpu)
    yield from _recurrence_cases()
    if on_cpu:
        yield "e5m2_kv_numerics", e5m2.changed(workload=workloads.numerics, narrow=True)
        yield from _stressed_situations()


def own_cases(layer: Spec, *, on_cpu: bool, thorough: bool) -> NamedCases:
    """The cases for one of the caller's layers."""
    cases = {
        "decode": CaseSpec(workload=workloads.edges),
        "stacked": CaseSpec(workload=workloads.brief, model="stacked", table="rows"),
        "tensor_scales": CaseSpec(workload=workloads.brief, tensor_scales=True),
        "long": _THOROUGH_STRESSES["long"],
        **_QUICK_STRESSES,
        "longest": _QUICK_STRESSES["longest"].changed(share=2.0),
    }
    if isinstance(layer, AttentionSpec) and _has_heads_to_expand(layer):
        cases["expanded_latent"] = CaseSpec(situation="expanded_latent")
    if not on_cpu:
        cases["limits"] = CaseSpec(workload=workloads.long, keeps_limits=True)
    if thorough:
        cases |= _THOROUGH_STRESSES
        cases |= {f"draw_{n}": CaseSpec(workload=workloads.drawn, seed=n) for n in range(1, 9)}
    return ((name, case.changed(layer=layer)) for name, case in cases.items())


def _has_heads_to_expand(spec: AttentionSpec) -> bool:
    return spec.latent is not None and spec.head_dim > spec.latent.rope_dim and not spec.indexer


def _dtypes() -> NamedCases:
    return ((dtype, CaseSpec(config={"dtype": dtype})) for dtype in COMPUTE_DTYPES)


def _feature_cases(on_cpu: bool) -> NamedCases:
    """Features that meet in a kernel."""
    fp8, lse = {"kv_dtype": "float8_e4m3fn"}, {"lse": True}
    for name in ("spans", "alibi", "value_width", "shared_kv"):
        yield f"{name}_sliding", CaseSpec(situation=name, spec={"window": 21})
    for name in ("sinks", "fp8_kv", "mla", "expanded_latent", "indexer"):
        yield f"{name}_lse", CaseSpec(situation=name, config=lse, narrow=True)
    for name in ("expanded_latent", "indexer"):
        yield f"{name}_fp8_kv", CaseSpec(situation=name, config=fp8, narrow=True)
    yield "indexer_speculative", CaseSpec(situation="indexer", config=DRAFTS, layout="interleaved")
    yield (
        "wider_values",
        CaseSpec(situation="value_width", spec={"head_dim": 64}, layout="unmatched"),
    )
    if not on_cpu:
        indexer = Indexer(num_heads=64, head_dim=128, top_k=2048)
        yield "indexer_2048", CaseSpec(situation="indexer", spec={"indexer": indexer})


def _recurrence_cases() -> NamedCases:
    for name in RECURRENCES:
        case = CaseSpec(situation=name)
        yield f"{name}_plain", case.changed(config={"speculative_tokens": 1}, plain_calls=True)
        yield f"{name}_odd", case.changed(spec=_ODD_SIZES[name])
        yield f"{name}_float16", case.changed(config={"dtype": "float16"})
        case = case.changed(workload=workloads.brief, config=DRAFTS)
        yield f"{name}_groups", case.changed(model="groups", layout="interleaved")
        yield f"{name}_large_cache", case.changed(cache="large")
        yield f"{name}_memory", _QUICK_STRESSES["memory"].changed(situation=name)
        yield f"{name}_many_requests", case.changed(workload=workloads.many_requests, share=0.03)
        yield f"{name}_long_prompt", CaseSpec(situation=name, workload=workloads.long_prompt)
    yield "bfloat16_state", CaseSpec(situation="mamba2", spec={"state_dtype": "bfloat16"})


def _stressed_situations() -> NamedCases:
    """What an accelerator runs within other cases, and more that only the CPU can afford."""
    stresses = _QUICK_STRESSES | _THOROUGH_STRESSES
    for name, situation in SITUATIONS.items():
        if name == "decode" or situation.fallback:
            continue
        wide = {"window": 1500} if situation.kind in ("sliding", "chunked") else {}
        for stress in _WITH_EACH_SITUATION:
            spec = {} if stress == "numerics" else wide
            yield (
                f"{name}_{stress}",
                stresses[stress].changed(situation=name, spec=spec, narrow=True),
            )
    for name in ("sliding", "fp8_kv", "mla"):
        yield f"{name}_large_cache", stresses["large_cache"].changed(situation=name)
    for dtype in COMPUTE_DTYPES:
        for stress in ("numerics", "longest"):
            yield (
                f"{dtype}_{stress}",
                stresses[stress].changed(config={"dtype": dtype}, narrow=True),
            )
        for name in RECURRENCES:
            case = stresses["numerics"].changed(situation=name, config={"dtype": dtype})
            yield f"{name}_{dtype}_numerics", case
    # Without a limit on its time steps, which would hide a softplus that overflows.
    yield (
        "mamba2_plain_numerics",
        stresses["numerics"].changed(situation="mamba2", plain_calls=True),
    )
    for name in ("speculative", "sliding"):
        yield f"{name}_many_requests", stresses["many_requests"].changed(situation=name, share=0.06)
    wide = {"window": 300}
    for name in ("sliding", "chunked"):
        yield f"{name}_large_steps", stresses["large_steps"].changed(situation=name, spec=wide)
    # A window of whole tiles, and spans that are longer than either.
    tiles = stresses["large_steps"].changed(spec={"window": 128}, share=0.25)
    for name in ("sliding", "spans"):
        yield f"{name}_large_tiles", tiles.changed(situation=name)
    offsets = CaseSpec(workload=workloads.every_offset, narrow=True)
    yield "sliding_offsets", offsets.changed(situation="sliding", spec={"window": 128})
    yield "many_rows", offsets.changed(spec={"num_heads": 32, "num_kv_heads": 4})
    past_16_bits = {"max_tokens": 2**16 + 64}
    yield "many_tokens", CaseSpec(workload=workloads.many_tokens, config=past_16_bits, narrow=True)
    caps = CaseSpec(situation="soft_cap", workload=workloads.brief, model="soft_caps")
    yield "hybrid_soft_caps", caps
    yield "interleaved_large_cache", stresses["large_cache"].changed(layout="interleaved")
    trees = CaseSpec(situation="tree_drafts", workload=workloads.drawn_briefly, narrow=True)
    yield "large_trees", trees.changed(config={"speculative_tokens": 69})
    for name in ("sliding", "temperature", "mla"):
        yield f"{name}_longest", stresses["longest"].changed(situation=name, share=0.25)
