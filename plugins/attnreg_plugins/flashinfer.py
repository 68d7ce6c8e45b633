"""Plugin for FlashInfer's FA2 and FA3 kernels."""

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
from attnreg_backends.flashinfer.sizes import partial_bytes
from attnreg_plugins._flashinfer import DISTRIBUTION, library_limits, one_of, why_unavailable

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
        features=("soft_cap", "fp8_kv", "tensor_scales", "lse", "shared_kv"),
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
            "its mixed graphs are checked only on SM90 in bfloat16, at head size 64, "
            "or at 128 with at most one of a window, a soft cap and an e4m3 cache"
        )
    return Support(
        level,
        reason,
        priority=50,
        layout=CacheLayout.MATCHED,
        workspace_bytes=partial_bytes(config, spec),
        needs=(Need.HOST_LENGTHS, Need.PAGE_LIST),
    )


@hookimpl
def attnreg_unavailable() -> str | None:
    return why_unavailable(needs_cubins=False)


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.flashinfer.planned import FlashInferBackend

    return FlashInferBackend(context)
