"""Plugin for FlashInfer's latent attention: TRTLLM-gen on SM10x, FA3 on SM90, FA2 elsewhere."""

from collections.abc import Iterator

import attnreg
from attnreg import (
    AttentionSpec,
    BackendInfo,
    Config,
    GraphSupport,
    Need,
    Padding,
    Refusal,
    Support,
    hookimpl,
)
from attnreg_backends.expansion_sizes import can_expand, expansion_bytes
from attnreg_backends.flashinfer.sizes import (
    GEN_RAGGED_REQUESTS,
    MLA_SCHEDULE_BYTES,
    MLA_WORK_ITEMS,
    dense_table_bytes,
    gen_statistics_bytes,
    mla_partial_bytes,
    mla_work_items,
    ragged_schedule_bytes,
)
from attnreg_plugins._flashinfer import (
    DISTRIBUTION,
    GEN_WORKSPACE_BYTES,
    has_trtllm_gen,
    library_limits,
    one_of,
    why_unavailable,
)

PRIORITY = 70
# The widths of keys and values that the kernels for packed sequences are built for.
EXPANDED_HEADS = ((192, 128), (128, 128), (256, 256))


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="flashinfer_mla",
        summary="FlashInfer's kernels for a latent cache",
        contract=2,
        kinds=("mla",),
        features=("fp8_kv", "tensor_scales", "lse", "shared_kv", "expanded_latent"),
        platforms=("cuda",),
        libraries=(DISTRIBUTION,),
    )


@hookimpl
def attnreg_report(config: Config, spec: AttentionSpec) -> Support | Refusal:
    route_limits = _gen_limits if has_trtllm_gen(config) else _planned_limits
    reasons = [
        *library_limits(config),
        *one_of("rank", spec.value_dim, (256, 512)),
        *one_of("rope_dim", spec.key_dim - spec.value_dim, (64,)),
        *route_limits(config, spec),
    ]
    if reasons:
        return Refusal(*reasons)
    # The requests that stay absorbed beside a prompt have metadata of their own.
    expands = _expands(config, spec)
    room, copies = expands * expansion_bytes(config, spec), 1 + expands
    if has_trtllm_gen(config):
        requests = config.max_seqs if config.lse else expands * GEN_RAGGED_REQUESTS
        room += gen_statistics_bytes(config, spec, requests)
        return Support(
            GraphSupport.UNIFORM_BATCH,
            "TRTLLM-gen decodes any one query length in a graph; ragged queries stay outside",
            priority=PRIORITY,
            page_sizes=(64, 32),
            workspace_bytes=GEN_WORKSPACE_BYTES + room,
            needs=(Need.PREFILL_LENGTHS,) * expands,
            metadata_bytes=copies * dense_table_bytes(config, (64, 32)),
        )
    schedules = expands * 2 * ragged_schedule_bytes(config, spec)
    return Support(
        GraphSupport.UNIFORM_BATCH,
        "its grid depends on the mean query length, which only a decode graph fixes",
        priority=PRIORITY,
        padding=Padding.EMPTY,
        workspace_bytes=mla_partial_bytes(config, spec.value_dim) + room,
        needs=(Need.HOST_LENGTHS, Need.PAGE_LIST),
        metadata_bytes=copies * MLA_SCHEDULE_BYTES + schedules,
    )


@hookimpl
def attnreg_unavailable(config: Config) -> str | None:
    return why_unavailable(needs_cubins=has_trtllm_gen(config))


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.flashinfer.expanded import ExpandingMlaBackend, ExpandingTrtllmBackend
    from attnreg_backends.flashinfer.mla import MlaBackend
    from attnreg_backends.flashinfer.trtllm import TrtllmMlaBackend

    assert isinstance(context.spec, AttentionSpec)
    expands = _expands(context.config, context.spec)
    if has_trtllm_gen(context.config):
        return (ExpandingTrtllmBackend if expands else TrtllmMlaBackend)(context)
    return (ExpandingMlaBackend if expands else MlaBackend)(context)


def _expands(config: Config, spec: AttentionSpec) -> bool:
    return can_expand(config, spec) and (spec.head_dim, spec.head_value_dim) in EXPANDED_HEADS


def _gen_limits(config: Config, spec: AttentionSpec) -> Iterator[str]:
    yield from one_of("on SM10x, dtype", config.dtype, ("bfloat16",))
    if spec.num_heads > 64 and spec.num_heads != 128:
        yield f"on SM10x, num_heads must be up to 64, or 128, not {spec.num_heads}"
    if config.fp8_kv:
        yield "on SM10x, reads an fp8 cache only with an fp8 query"


def _planned_limits(config: Config, spec: AttentionSpec) -> Iterator[str]:
    # Where a tile ends in the middle of a token's heads, FA2 and FA3 can leave out a key.
    if 128 % spec.num_heads:
        yield f"num_heads must be a power of two up to 128, not {spec.num_heads}"
    fp8_build = (config.device.capability, config.dtype, config.kv_dtype, spec.value_dim)
    if config.fp8_kv and fp8_build != (90, "bfloat16", "float8_e4m3fn", 512):
        yield "reads an fp8 cache only in e4m3, on SM90, with bfloat16 queries and rank 512"
    if (items := mla_work_items(config, spec)) > MLA_WORK_ITEMS:
        yield (
            f"a step could need {items} work items, and its planner holds {MLA_WORK_ITEMS}; "
            "lower max_tokens or max_seqs"
        )
