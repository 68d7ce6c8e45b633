"""Plugin for FlashInfer's FA2 and FA3 kernels."""

from dataclasses import replace

import attnreg
from attnreg import (
    AttentionSpec,
    BackendInfo,
    CacheLayout,
    Config,
    GraphSupport,
    Need,
    Refusal,
    Support,
    hookimpl,
)
from attnreg_backends.flashinfer.sizes import partial_bytes, tree_mask_words
from attnreg_plugins._flashinfer import (
    DISTRIBUTION,
    NO_WINDOWS_ON_TREES,
    library_limits,
    one_of,
    why_unavailable,
)

# The kernel builds whose mixed graphs have passed the kit, all on SM90 with bfloat16 queries:
# head size, cache dtype, window, soft cap.
MIXED_GRAPHS_CHECKED = {
    (64, "bfloat16", False, False),
    (128, "bfloat16", False, False),
    (128, "bfloat16", True, False),
    (128, "bfloat16", False, True),
    (128, "float8_e4m3fn", False, False),
}


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="flashinfer",
        summary="FlashInfer's FA2 kernels, with FA3 for long prefill on Hopper",
        contract=2,
        kinds=("full", "sliding"),
        features=("soft_cap", "fp8_kv", "tensor_scales", "lse", "shared_kv", "tree_drafts"),
        platforms=("cuda",),
        libraries=(DISTRIBUTION,),
    )


@hookimpl
def attnreg_report(config: Config, spec: AttentionSpec) -> Support | Refusal:
    if reasons := [*library_limits(config), *one_of("head_dim", spec.head_dim, (64, 128, 256))]:
        return Refusal(*reasons)
    build = (spec.head_dim, config.kv_dtype, bool(spec.window), bool(spec.soft_cap))
    if (config.device.capability, config.dtype) == (90, "bfloat16") and (
        build in MIXED_GRAPHS_CHECKED
    ):
        level = GraphSupport.ALWAYS
        reason = "its grids depend only on a graph's size, and each replay is planned afresh"
    else:
        level = GraphSupport.UNIFORM_BATCH
        reason = (
            "its mixed graphs are checked only on SM90 in bfloat16, at head size 64 with "
            "no other feature, or at 128 with at most one of a window, a soft cap and an e4m3 cache"
        )
    support = Support(
        level,
        reason,
        priority=50,
        layout=CacheLayout.MATCHED,
        workspace_bytes=partial_bytes(config, spec),
        needs=(Need.HOST_LENGTHS, Need.PAGE_LIST),
    )
    return _with_trees(support, config, spec) if config.tree_drafts else support


def _with_trees(support: Support, config: Config, spec: AttentionSpec) -> Support | Refusal:
    mask_bytes = 4 * config.max_seqs * tree_mask_words(config)
    if spec.window:
        return Refusal(NO_WINDOWS_ON_TREES)
    if mask_bytes >= 2**31:
        return Refusal("its mask for trees would take 2 GiB; lower max_seqs or max_seq_len")
    return replace(
        support,
        level=GraphSupport.UNIFORM_BATCH,
        reason="with trees it only decodes, as its mask has a bit for each query and each key",
        priority=35,
        prefill_with="triton",
        metadata_bytes=mask_bytes + 8 * (config.max_seqs + config.query_len),
    )


@hookimpl
def attnreg_unavailable() -> str | None:
    return why_unavailable(needs_cubins=False)


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.flashinfer.planned import FlashInferBackend

    return FlashInferBackend(context)
