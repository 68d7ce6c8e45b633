"""Plugin for attnreg's own Triton kernels for the named recurrences."""

import attnreg
from attnreg import (
    BackendInfo,
    Config,
    GraphSupport,
    Padding,
    Refusal,
    StateSpec,
    Support,
    hookimpl,
)
from attnreg_backends.triton_state import tiling
from attnreg_plugins import triton


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="triton_state",
        summary="attnreg's kernels for convolutions, Mamba and the gated delta rule",
        contract=2,
        kinds=("state",),
        features=("causal_conv", "mamba1", "mamba2", "gated_delta", "channel_decay", "drafts"),
        platforms=("cuda", "cpu"),
        libraries=("triton",),
        interpreted_on=("cpu",),
        runs_mixers=False,
    )


@hookimpl
def attnreg_report(config: Config, spec: StateSpec) -> Support | Refusal:
    on_gpu, capability = config.device.platform == "cuda", config.device.capability
    layer, reasons = tiling.layer_of(config, spec), []
    if on_gpu and capability < 80:
        reasons.append(f"needs SM80 or newer, not SM{capability}")
    if layer.key_dim > tiling.MAX_KEY_DIM:
        reasons.append(f"a state or key size of {layer.key_dim} is above {tiling.MAX_KEY_DIM}")
    if layer.conv_width > tiling.MAX_CONV_WIDTH:
        reasons.append(f"a convolution of {layer.conv_width} is above {tiling.MAX_CONV_WIDTH}")
    if reasons:
        return Refusal(*reasons)
    return Support(
        GraphSupport.ALWAYS,
        "its grids are fixed, and the device lists the chunks from each step's lengths",
        priority=60 if on_gpu else -100,  # interpreted, it is for tests and not for speed
        padding=Padding.EMPTY,
        workspace_bytes=sum(tiling.prepared_bytes(config, spec)),
        metadata_bytes=4 * sum(tiling.schedule_entries(config, layer)),
    )


@hookimpl
def attnreg_unavailable(config: Config) -> str | None:
    return triton.attnreg_unavailable(config)


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.triton_state.backend import TritonStateBackend

    return TritonStateBackend(context)
