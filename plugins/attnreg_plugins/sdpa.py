"""Plugin for the cuDNN and FlashAttention kernels that ship inside torch."""

import importlib.util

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
from attnreg_backends.sdpa.sizes import PAGE_SIZES, metadata_bytes, workspace_bytes

MAX_HEAD_DIM = 256


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="sdpa",
        summary="torch's own cuDNN and FlashAttention kernels, for prefills",
        contract=2,
        kinds=("full", "sliding", "chunked"),
        features=("sinks", "fp8_kv", "tensor_scales", "lse", "shared_kv"),
        platforms=("cuda",),
    )


@hookimpl
def attnreg_report(config: Config, spec: AttentionSpec) -> Support | Refusal:
    capability, reasons = config.device.capability, []
    if capability < 80:
        reasons.append(f"needs SM80 or newer, not SM{capability}")
    if capability < 89 and config.kv_dtype == "float8_e4m3fn":
        reasons.append(f"an e4m3 cache needs SM89 or newer, not SM{capability}; e5m2 works")
    if config.dtype == "float32":
        reasons.append("needs float16 or bfloat16, not float32")
    if spec.head_dim % 8 or spec.head_dim > MAX_HEAD_DIM:
        reasons.append(f"head size {spec.head_dim} is not a multiple of 8 up to {MAX_HEAD_DIM}")
    if reasons:
        return Refusal(*reasons)
    return Support(
        GraphSupport.NEVER,
        "the host cuts each step into calls whose shapes depend on its lengths",
        priority=20,
        page_sizes=() if config.page_size else PAGE_SIZES,
        padding=Padding.EMPTY,
        workspace_bytes=workspace_bytes(config, spec),
        needs=(Need.HOST_LENGTHS,),
        metadata_bytes=metadata_bytes(config, spec),
    )


@hookimpl
def attnreg_unavailable() -> str | None:
    import torch

    if not torch.backends.cuda.is_flash_attention_available():
        return "this build of torch has no FlashAttention"
    if not importlib.util.find_spec("triton"):
        return "it writes the cache with Triton: pip install triton"
    return None


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.sdpa.backend import SdpaBackend

    return SdpaBackend(context)
