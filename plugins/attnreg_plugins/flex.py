"""Plugin for the backend on torch's FlexAttention."""

import importlib.util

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
from attnreg_backends.flex_sizes import PAGE, sizes


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="flex",
        summary="torch's FlexAttention over the paged cache; a worked example",
        contract=2,
        kinds=("full", "sliding", "chunked"),
        features=("soft_cap",),
        platforms=("cpu", "cuda"),
        interpreted_on=("cpu",),
    )


@hookimpl
def attnreg_report(config: Config, spec: AttentionSpec) -> Support | Refusal:
    reasons = []
    if config.device.platform == "cuda" and config.device.capability < 80:
        reasons.append(f"needs SM80 or newer, not SM{config.device.capability}")
    if not 16 <= spec.head_dim <= 256:
        reasons.append(f"head size {spec.head_dim} is not from 16 to 256")
    if reasons:
        return Refusal(*reasons)
    round_tokens, tokens, width = sizes(config, spec)
    query_bytes = spec.num_heads * spec.head_dim * (4 if config.dtype == "float32" else 2)
    return Support(
        GraphSupport.ALWAYS,
        "its shapes are fixed, and the device lists each token's pages",
        priority=-200,
        last_resort=True,  # a prompt's tokens do not share their reads of the keys
        page_sizes=(PAGE,),
        layout=CacheLayout.CONTIGUOUS,
        metadata_bytes=4 * tokens * (width + 3) + round_tokens * query_bytes,
    )


@hookimpl
def attnreg_unavailable(config: Config) -> str | None:
    if config.device.platform == "cuda" and not importlib.util.find_spec("triton"):
        return "torch compiles it with Triton: pip install triton"
    return None


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.flex import FlexBackend

    return FlexBackend(context)
