"""Plugin for the TRTLLM kernels in FlashInfer: TRTLLM-gen on SM10x, XQA on SM90 and SM12x."""

from collections.abc import Iterator

import attnreg
from attnreg import (
    AttentionSpec,
    BackendInfo,
    CacheLayout,
    Config,
    GraphSupport,
    Refusal,
    Support,
    hookimpl,
)
from attnreg_backends.flashinfer.sizes import dense_table_bytes, gen_statistics_bytes
from attnreg_plugins._flashinfer import (
    DISTRIBUTION,
    GEN_WORKSPACE_BYTES,
    NO_WINDOWS_ON_TREES,
    has_trtllm_gen,
    library_limits,
    one_of,
    why_unavailable,
)

XQA_SEMAPHORE_BYTES = 8 * 2**20
XQA_TILE_ROWS = 32


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="trtllm",
        summary="TRTLLM-gen on SM10x; XQA decode on SM90 and SM12x",
        contract=2,
        kinds=("full", "sliding"),
        features=("sinks", "fp8_kv", "tensor_scales", "lse", "shared_kv", "tree_drafts"),
        platforms=("cuda",),
        libraries=(DISTRIBUTION,),
    )


@hookimpl
def attnreg_report(config: Config, spec: AttentionSpec) -> Support | Refusal:
    route_limits = _gen_limits if has_trtllm_gen(config) else _xqa_limits
    reasons = [
        *library_limits(config),
        *one_of("head_dim", spec.head_dim, (64, 128, 256)),
        *one_of("kv_dtype", config.kv_dtype, (config.dtype, "float8_e4m3fn")),
        *route_limits(config, spec),
    ]
    if reasons:
        return Refusal(*reasons)
    if has_trtllm_gen(config):
        statistics = gen_statistics_bytes(config, spec, config.max_seqs) * config.lse
        return Support(
            GraphSupport.UNIFORM_BATCH,
            "TRTLLM-gen decodes any one query length in a graph; its context kernel stays outside",
            priority=70,
            page_sizes=(16, 32, 64),
            layout=CacheLayout.MATCHED,
            workspace_bytes=GEN_WORKSPACE_BYTES + statistics,
            metadata_bytes=dense_table_bytes(config, (16, 32, 64)),
            # The context kernels read an fp8 cache only with an fp8 query.
            prefill_with="flashinfer" if config.fp8_kv else None,
        )
    return Support(
        GraphSupport.UNIFORM_BATCH,
        "XQA decodes any one query length in a graph, and serves no other batch",
        priority=45,
        page_sizes=(16, 32, 64, 128),
        layout=CacheLayout.MATCHED,
        workspace_bytes=_xqa_workspace_bytes(config, spec),
        prefill_with="triton" if config.tree_drafts else "flashinfer",
        metadata_bytes=dense_table_bytes(config, (16, 32, 64, 128)),
    )


@hookimpl
def attnreg_unavailable(config: Config) -> str | None:
    return why_unavailable(needs_cubins=has_trtllm_gen(config))


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.flashinfer.trtllm import TrtllmGenBackend, XqaBackend

    return (TrtllmGenBackend if has_trtllm_gen(context.config) else XqaBackend)(context)


def _gen_limits(config: Config, spec: AttentionSpec) -> Iterator[str]:
    group = spec.num_heads // spec.num_kv_heads
    if group > 16 and group not in (32, 64, 128):
        yield f"TRTLLM-gen takes up to 16, or 32, 64 or 128 query heads a KV head, not {group}"
    if config.lse and spec.sinks:
        yield "does not support lse together with sinks"
    if config.tree_drafts:
        yield "TRTLLM-gen takes no mask, and so no trees"
    if config.fp8_kv:
        yield from one_of("with an fp8 cache, dtype", config.dtype, ("bfloat16",))


def _xqa_limits(config: Config, spec: AttentionSpec) -> Iterator[str]:
    capability, group = config.device.capability, spec.num_heads // spec.num_kv_heads
    if capability // 10 not in (9, 12):
        yield f"runs on SM90, SM100, SM103, SM107 and SM12x, not on SM{capability}"
    if group > XQA_TILE_ROWS:
        yield f"XQA takes up to {XQA_TILE_ROWS} query heads a KV head, not {group}"
    if config.tree_drafts and spec.window:
        yield NO_WINDOWS_ON_TREES
    if spec.sinks:
        yield "supports sinks only on SM10x"
    if config.lse:
        yield "supports lse only on SM10x"


def _xqa_workspace_bytes(config: Config, spec: AttentionSpec) -> int:
    """Semaphores, then each multiprocessor's partial output for each tile of a request's rows."""
    rows = config.query_len * (spec.num_heads // spec.num_kv_heads) + XQA_TILE_ROWS
    return XQA_SEMAPHORE_BYTES + config.device.max_sm_count * rows * 2048
